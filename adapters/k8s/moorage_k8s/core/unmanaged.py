"""Counts against a node the pods that admission does not already count."""

from collections import Counter
from collections.abc import Iterable, Mapping

from moorage.model.fleet import PODS, Node
from moorage.model.value import replace
from moorage.model.workload import Workload
from moorage_k8s.core.objects import Pod


def with_unmanaged(node: Node, occupants: Iterable[Pod], workloads: Mapping[str, Workload]) -> Node:
    used: Counter[str] = Counter()
    ports: set[str] = set()
    for pod in occupants:
        workload = workloads.get(pod.member.owner)
        if not (workload and workload.status.state.holds_nodes and pod.seated_in(workload.status.attempt)):
            used.update(pod.requests | {PODS: 1})
            ports.update(pod.host_ports)
    return replace(node, unmanaged=dict(+used), unmanaged_ports=tuple(sorted(ports)))
