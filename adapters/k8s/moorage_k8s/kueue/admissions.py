"""Writes running work as the admitted Workload that Kueue needs in order to leave it alone and count it."""

from collections import Counter
from collections.abc import Mapping
from copy import deepcopy

from moorage.manifests import keys
from moorage.manifests.pods import pod_requests
from moorage.model.config import ConfigObject, Flavor, PriorityClass, Queue, Topology
from moorage.model.fleet import HOSTNAME, PODS
from moorage.model.quantities import shown
from moorage_k8s.cache.definitions import KUEUE
from moorage_k8s.client.metadata import Json, annotations_of, labels_of, number
from moorage_k8s.core import label_names
from moorage_k8s.core.model.job_objects import workload_name
from moorage_k8s.kinds import INTEGRATIONS
from moorage_k8s.kinds.job import own_labels
from moorage_k8s.kinds.pod import integration_of
from moorage_k8s.kueue.edits import ROLE, finalizer_for

_REQUESTS = {keys.REQUIRED: "required", keys.PREFERRED: "preferred"}
_WHY = "Moorage handed it back."


def _without_duplicate_env(spec: Json) -> Json:
    """A pod may set a variable twice, and a Workload may not."""
    spec = deepcopy(spec)
    for container in (*spec["containers"], *spec.get("initContainers", ())):
        if "env" in container:
            container["env"] = list({each["name"]: each for each in container["env"]}.values())
    return spec


def _pod_set(name: str, count: int, template: Json) -> Json:
    labels = own_labels(template)
    annotations = template.get("metadata", {}).get("annotations", {})
    request: Json = {field: annotations[key] for key, field in _REQUESTS.items() if key in annotations}
    request = request or ({"unconstrained": True} if annotations.get(keys.UNCONSTRAINED) == "true" else {})
    spec = _without_duplicate_env(template["spec"])
    template = {"metadata": {"labels": labels, "annotations": annotations}, "spec": spec}
    return {"name": name, "count": count, "template": template} | ({"topologyRequest": request} if request else {})


def pod_sets_of(owner: Json) -> list[Json]:
    # Kueue admits only a Job in part.
    least = owner["kind"] == "Job" and number(annotations_of(owner).get(keys.MIN_PARALLELISM))
    return [_pod_set(*each) | ({"minCount": least} if least else {}) for each in integration_of(owner).pod_sets(owner)]


def stands_for(workload: Json, new: Json) -> bool:
    """Whether Kueue would match the Workload with the owner that `new` was made from. If not, it stops the owner."""

    def gist(spec: Json) -> object:
        pods = ((each.get("minCount"), each["template"]["spec"]) for each in spec["podSets"])
        shapes = [(least, pod["containers"], pod.get("initContainers")) for least, pod in pods]
        return spec.get("queueName"), spec.get("maximumExecutionTimeSeconds"), shapes

    pairs = zip(workload["spec"]["podSets"], new["spec"]["podSets"], strict=False)
    sized = all(was.get("minCount", was["count"]) <= now["count"] <= was["count"] for was, now in pairs)
    return sized and gist(workload["spec"]) == gist(new["spec"])


def _is_in_pod_set(pod: Json, name: str) -> bool:
    labelled = any(labels_of(pod).get(each.pod_set_label) == name for each in INTEGRATIONS.values())
    return labelled or labels_of(pod).get(label_names.KUEUE_POD_SET) == name or annotations_of(pod).get(ROLE) == name


def _conditions(workload: Json, stamp: str, **reasons: str) -> list[Json]:
    common = {"status": "True", "message": _WHY, "lastTransitionTime": stamp}
    generation = {"observedGeneration": workload["metadata"].get("generation", 1)}
    return [common | generation | {"type": kind, "reason": reason} for kind, reason in reasons.items()]


def evict(stamp: str, workload: Json) -> None:
    """Kueue then takes its own additions out of the Job, and puts it back in line at once, as after a preemption."""
    status = workload.get("status", {})
    others = [each for each in status.get("conditions", ()) if each["type"] != "Evicted" or each["status"] == "True"]
    if status.get("admission") and all(each["type"] != "Evicted" for each in others):
        status["conditions"] = others + _conditions(workload, stamp, Evicted="Preempted")


class KueueConfig:
    """Kueue's configuration, and the labels of each node."""

    def __init__(self, version: str, config: list[ConfigObject], nodes: Mapping[str, Mapping[str, str]]) -> None:
        self._version, self._nodes = version, nodes
        self._config = {(type(each), each.name): each for each in config}

    def cluster_queue(self, namespace: str, local_queue: str) -> Queue | None:
        local = self._config.get((Queue, f"LocalQueue/{namespace}/{local_queue}"))
        found = self._config.get((Queue, local.parent)) if isinstance(local, Queue) else None
        return found if isinstance(found, Queue) else None

    def _priority(self, owner: Json, pod_sets: list[Json]) -> Json:
        names = (each["template"]["spec"].get("priorityClassName") for each in pod_sets)
        for group, kind, name in (
            (KUEUE, "WorkloadPriorityClass", labels_of(owner).get(keys.PRIORITY_CLASS)),
            ("scheduling.k8s.io", "PriorityClass", next(filter(None, names), None)),
        ):
            if isinstance(found := self._config.get((PriorityClass, f"{kind}/{name}")), PriorityClass):
                older = {"priorityClassName": name, "priorityClassSource": f"{group}/{kind.lower()}"}
                newer = {"priorityClassRef": {"group": group, "kind": kind, "name": name}}
                return {"priority": found.value} | (older if self._version == "v1beta1" else newer)
        return {"priority": 0}

    def workload_for(self, owner: Json) -> Json:
        meta, pod_sets = owner["metadata"], pod_sets_of(owner)
        reference = {key: owner[key] for key in ("apiVersion", "kind")} | {key: meta[key] for key in ("name", "uid")}
        head = {
            "namespace": meta["namespace"],
            "name": workload_name(owner["kind"], meta["name"], meta["uid"]),
            "labels": {f"{keys.KUEUE}job-uid": meta["uid"]},
            "ownerReferences": [reference | {"controller": True, "blockOwnerDeletion": True}],
            "finalizers": [finalizer_for({"kind": "Workload"})],
        }
        spec = {"queueName": labels_of(owner)[keys.LOCAL_QUEUE], "podSets": pod_sets} | self._priority(owner, pod_sets)
        if limit_s := number(labels_of(owner).get(keys.MAX_EXEC)):
            spec["maximumExecutionTimeSeconds"] = limit_s
        return {"apiVersion": f"{KUEUE}/{self._version}", "kind": "Workload", "metadata": head, "spec": spec}

    def _flavor(self, names: list[str], nodes: list[str]) -> Flavor:
        flavors = [each for name in names if isinstance(each := self._config.get((Flavor, name)), Flavor)]
        labels = [self._nodes[name].items() for name in set(nodes) & self._nodes.keys()]
        fitting = (each for each in flavors if all(each.node_labels.items() <= theirs for theirs in labels))
        return next(fitting, Flavor(names[0]))

    def _topology(self, levels: list[str], nodes: list[str]) -> Json:
        levels = [HOSTNAME] if levels[-1] == HOSTNAME else levels
        counts = Counter(
            tuple(self._nodes.get(name, {}).get(level, name) for level in levels) for name in sorted(nodes)
        )
        if self._version == "v1beta1":
            return {"levels": levels, "domains": [{"values": path, "count": pods} for path, pods in counts.items()]}
        whole = {
            "domainCount": len(counts),
            "valuesPerLevel": [{"individual": {"roots": list(values)}} for values in zip(*counts, strict=True)],
            "podCounts": {"individual": list(counts.values())},
        }
        return {"levels": levels, "slices": [whole]}

    def _assignment(self, queue: Queue, pod_set: Json, count: int, pods: list[Json]) -> Json:
        nodes = [each["spec"]["nodeName"] for each in pods]
        requests = pod_requests((pods[0] if pods else pod_set["template"])["spec"]) | {PODS: 1}
        given: Json = {"name": pod_set["name"], "count": count, "flavors": {}, "resourceUsage": {}}
        # Kueue finds any other pod's room on its node, and would count it twice.
        by_topology = pods and not annotations_of(pods[0]).keys().isdisjoint(keys.TOPOLOGY)
        for group in queue.resource_groups:
            flavor = self._flavor([each.flavor for each in group.flavors], nodes)
            for resource in requests.keys() & {each.resource for each in group.flavors[0].quotas}:
                given["flavors"][resource] = flavor.name
                given["resourceUsage"][resource] = shown(requests[resource] * count, resource)
                if by_topology and isinstance(topology := self._config.get((Topology, flavor.topology)), Topology):
                    given["topologyAssignment"] = self._topology(list(topology.levels), nodes)
        return given

    def admit(self, queue: Queue, counts: list[int], pods: list[Json], stamp: str, workload: Json) -> None:
        """A Job that was admitted in part has lower `counts` than its Workload."""
        pod_sets = workload["spec"]["podSets"]

        def members(name: str) -> list[Json]:
            return [pod for pod in pods if len(pod_sets) == 1 or _is_in_pod_set(pod, name)]

        assignments = [
            self._assignment(queue, each, n, members(each["name"])) for each, n in zip(pod_sets, counts, strict=True)
        ]
        workload["status"] = {
            "admission": {"clusterQueue": queue.name.partition("/")[2], "podSetAssignments": assignments},
            # Kueue corrects the last if need be. Without it, a Kueue that is slow to start finds its timeout passed.
            "conditions": _conditions(
                workload, stamp, QuotaReserved="QuotaReserved", Admitted="Admitted", PodsReady="Started"
            ),
        }
        # For a provisioning check that is not ready, Kueue would order the nodes a second time.
        flavors = {flavor for each in assignments for flavor in each["flavors"].values()}
        checks = {each.check for each in queue.checks if not each.flavors or flavors.intersection(each.flavors)}
        if checks:
            passed = {"state": "Ready", "message": _WHY, "lastTransitionTime": stamp}
            workload["status"]["admissionChecks"] = [passed | {"name": name} for name in sorted(checks)]
