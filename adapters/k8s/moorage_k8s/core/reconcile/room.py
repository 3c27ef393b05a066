"""Checks a pod against what its node has left at this moment, as the kubelet will."""

from collections.abc import Callable, Iterable

from moorage.model.fleet import PODS, Node, PodSet
from moorage.model.matching import ports_clash
from moorage_k8s.core.model.objects import Pod


def asks_for_more(needs: PodSet, admitted: PodSet) -> bool:
    if needs.host_ports and not set(needs.host_ports).issubset(admitted.host_ports):
        return True
    return needs.requests != admitted.requests and any(
        amount > admitted.requests.get(resource, 0) for resource, amount in needs.requests.items()
    )


def shortage(node: Node, pod: Pod, neighbours: Iterable[Pod]) -> str:
    """What the node lacks for the pod, if anything."""
    others = [each.needs for each in neighbours if each.uid != pod.uid]
    if len(others) >= node.capacity(PODS):
        return PODS
    for resource, amount in pod.needs.requests.items():
        if amount and amount + sum([each.requests.get(resource, 0) for each in others]) > node.capacity(resource):
            return resource
    for port in pod.needs.host_ports:
        if any(ports_clash(port, taken) for each in others for taken in each.host_ports):
            return f"the host port {port}"
    return ""


class CapacityCheck:
    """The nodes as they will be once the binds that are being planned have been made."""

    def __init__(self, pods_on: Callable[[str], Iterable[Pod]]) -> None:
        self._pods_on = pods_on
        self._pods: dict[str, list[Pod]] = {}

    def take(self, node: Node, pod: Pod) -> str:
        """Counts the pod against the node, or else says why it does not fit."""
        if node.name not in self._pods:
            self._pods[node.name] = list(self._pods_on(node.name))
        if lacking := shortage(node, pod, self._pods[node.name]):
            return f"node {node.name} no longer has room for its pod: it lacks {lacking}."
        self._pods[node.name].append(pod)
        return ""
