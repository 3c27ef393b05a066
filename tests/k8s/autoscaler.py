"""A stand-in for the cluster autoscaler, written from the ProvisioningRequest API. A test says how it answers."""

import asyncio
import json
import math

from moorage_k8s.cache.definitions import definition
from moorage_k8s.controllers.provisioning import REQUESTS
from moorage_sandbox.nodes import gke_nodes
from tests.support import k8s_objects
from tests.support.system import eventually

# The label that new nodes get, and the detail of the answer that gives its value.
LABEL, DETAIL = "example.com/request", "RequestKey"

_NAME = {
    "type": "string",
    "maxLength": 253,
    "pattern": r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$",
}


def _object(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def define(cluster):
    pod_set = _object(count={"type": "integer", "minimum": 1}, podTemplateRef=_object(name=_NAME))
    pod_sets = {"type": "array", "minItems": 1, "maxItems": 32, "items": pod_set}
    spec = _object(provisioningClassName=_NAME, podSets=pod_sets)
    spec["properties"]["parameters"] = {"type": "object", "additionalProperties": {"type": "string", "maxLength": 255}}
    schema = _object(spec=spec)
    schema["properties"]["status"] = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    made = definition(REQUESTS)
    made["spec"]["scope"] = "Namespaced"
    for version in made["spec"]["versions"]:
        version["schema"] = {"openAPIV3Schema": schema}
    k8s_objects.apply(cluster, made)
    cluster.kubectl("wait", "--for=condition=Established", f"crd/{made['metadata']['name']}")


class Autoscaler:
    def __init__(self, system):
        self._system = system
        self._taken = set()

    async def requests(self):
        return (await self._system.get("provisioningrequests"))["items"]

    async def next_request(self):
        async def new():
            return [each for each in await self.requests() if each["metadata"]["uid"] not in self._taken]

        [request] = await eventually(new)
        self._taken.add(request["metadata"]["uid"])
        return request

    async def pod_sets(self, request):
        """Each one's count and pod spec."""
        return [
            (each["count"], (await self._system.get("podtemplate", each["podTemplateRef"]["name"]))["template"]["spec"])
            for each in request["spec"]["podSets"]
        ]

    async def provide(self, request):
        """Makes just enough nodes, with the labels that the templates select. Returns their names."""
        name, nodes = request["metadata"]["name"], []
        for count, spec in await self.pod_sets(request):
            gpus = int(spec["containers"][0]["resources"]["requests"][k8s_objects.GPU])
            for node in gke_nodes(1, 1, math.ceil(count / (8 // gpus))):
                node["metadata"]["name"] = f"{name}-node-{len(nodes)}"
                own = {LABEL: name, "kubernetes.io/hostname": node["metadata"]["name"]}
                node["metadata"]["labels"] |= spec["nodeSelector"] | own
                nodes.append(node)
        await asyncio.to_thread(self._system.cluster.add_nodes, nodes)
        await self.say(request, "Provisioned")
        return {node["metadata"]["name"] for node in nodes}

    async def say(self, request, *kinds, message=""):
        name = request["metadata"]["name"]
        conditions = [{"type": kind, "status": "True", "reason": kind, "message": message} for kind in kinds]
        change = json.dumps({"status": {"conditions": conditions, "provisioningClassDetails": {DETAIL: name}}})
        await self._system.kubectl(
            "patch", "provisioningrequest", name, "--subresource=status", "--type=merge", "-p", change
        )
