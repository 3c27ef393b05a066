"""Does kube-proxy's job without iptables: listens at each Service's address, and relays to one of its ready pods.

Every node routes those addresses to the control plane's network, where this runs.
"""

import asyncio
import json
import random
from contextlib import suppress
from functools import partial
from http.client import HTTPException
from typing import NamedTuple

from moorage.model.errors import MoorageError
from moorage_sandbox.cluster_access import ClusterAccess
from moorage_sandbox.real import network
from moorage_sandbox.real.relay import Address, carry

_POLL_S = 1


class _ServicePort(NamedTuple):
    namespace: str
    service: str
    name: str
    address: Address


def _service_ports(cluster: ClusterAccess) -> set[_ServicePort]:
    return {
        _ServicePort(each["metadata"]["namespace"], each["metadata"]["name"], port.get("name", ""), (ip, port["port"]))
        for each in json.loads(cluster.read("/api/v1/services?resourceVersion=0"))["items"]
        if (ip := each["spec"].get("clusterIP", "None")) != "None"
        for port in each["spec"]["ports"]
        if port["protocol"] == "TCP"
    }


def _a_ready_backend(cluster: ClusterAccess, wanted: _ServicePort) -> Address:
    if (wanted.namespace, wanted.service) == ("default", "kubernetes"):
        return cluster.endpoint.host, cluster.endpoint.port
    slices = f"/apis/discovery.k8s.io/v1/namespaces/{wanted.namespace}/endpointslices"
    backends = [
        (endpoint["addresses"][0], port["port"])
        for each in json.loads(cluster.read(f"{slices}?labelSelector=kubernetes.io/service-name={wanted.service}"))[
            "items"
        ]
        for endpoint in each["endpoints"] or ()
        for port in each["ports"] or ()
        if endpoint["conditions"]["ready"] and port.get("name", "") == wanted.name
    ]
    if not backends:
        raise ConnectionRefusedError(f"{wanted.service} has no ready pod")
    return random.choice(backends)


async def proxy_services(cluster: ClusterAccess) -> None:
    servers: dict[_ServicePort, asyncio.Server] = {}
    while True:
        with suppress(OSError, HTTPException, MoorageError):
            ports = await asyncio.to_thread(_service_ports, cluster)
            for gone in servers.keys() - ports:
                servers.pop(gone).close()
            for new in ports - servers.keys():
                network.take_address(new.address[0])
                find_backend = partial(asyncio.to_thread, _a_ready_backend, cluster, new)
                servers[new] = await asyncio.start_server(partial(carry, find_backend), *new.address)
        await asyncio.sleep(_POLL_S)
