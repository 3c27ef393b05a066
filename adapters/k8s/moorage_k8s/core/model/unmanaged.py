"""Counts against a node what its pods use and admission does not already count."""

from collections import Counter
from collections.abc import Iterable, Mapping

from moorage.model.fleet import PODS, Node, PodSet
from moorage.model.matching import affinity_allows, unmatched_label, untolerated
from moorage.model.value import replace
from moorage.model.workload import Assignment, Workload
from moorage_k8s.core.model.objects import Pod


def _counted_as(pod: Pod, node: Node, workloads: Mapping[str, Workload]) -> PodSet | None:
    assignment, workload = pod.assignment, workloads.get(pod.key)
    if not (assignment and workload):
        return None
    status = workload.status
    in_this_attempt = status.state.holds_nodes and assignment.attempt == status.attempt
    if not in_this_attempt or assignment.pod_set >= len(status.assignments):
        return None
    given, pod_set = status.assignments[assignment.pod_set], workload.spec.pod_sets[assignment.pod_set]
    if given.nodes[assignment.rank : assignment.rank + 1] != (node.name,):
        return None
    # Its rank is about to be reported lost, which frees the node in admission's count.
    return None if pod.terminating and why_node_closed(node.name, node, pod_set, given) else pod_set


def counted_on(node: Node, occupants: Iterable[Pod], workloads: Mapping[str, Workload]) -> dict[str, PodSet]:
    """By uid, the pod set as which admission counts each of a node's pods."""
    return {pod.uid: pod_set for pod in occupants if (pod_set := _counted_as(pod, node, workloads))}


def with_unmanaged(node: Node, occupants: Iterable[Pod], workloads: Mapping[str, Workload]) -> Node:
    used: Counter[str] = Counter()
    ports: set[str] = set()
    for pod in occupants:
        counted = _counted_as(pod, node, workloads)
        if counted is None:
            used.update(pod.requests | {PODS: 1})
            ports.update(pod.needs.host_ports)
        elif pod.requests != counted.requests:
            # It may have been resized where it runs.
            used += Counter(pod.requests) - Counter(counted.requests)
    return replace(node, unmanaged=dict(+used), unmanaged_ports=tuple(sorted(ports))) if used else node


def why_node_closed(name: str, node: Node | None, pod_set: PodSet, given: Assignment) -> str:
    """Why the pods that were placed on a node may no longer use it, or "" if they may."""
    if node is None:
        return f"node {name} is gone."
    if node.cordoned or node.not_ready:
        return f"node {name} is {'cordoned' if node.cordoned else 'not ready'}."
    if node.taints and (taint := untolerated(node.taints, pod_set.tolerations + given.tolerations)):
        return f"node {name} has the taint {taint.key}."
    unselected = unmatched_label(pod_set.node_selector | given.node_labels, node.labels)
    if unselected or not affinity_allows(pod_set.node_affinity, node):
        return f"node {name} no longer has the labels that its pods select."
    return ""
