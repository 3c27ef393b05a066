"""Counts the rest of each node on which a queue has put a small pod, by choosing the node or keeping pods apart.

Placement packs small pods so that other nodes stay whole. It cannot pack these, and one of them on every node would
keep all whole-node gangs out for as long as they run.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

from moorage.model.accelerators import Accelerators
from moorage.model.fleet import DEFAULT_LEVELS, HOSTNAME, PodSet, Requirement
from moorage.model.matching import NODE_NAME_FIELD
from moorage.model.workload import Workload
from moorage_admission.core.cluster.stranding import NodeShape

# Pairs of a node's name and the thousandths of a GPU that such pods hold there.
Scattered = tuple[tuple[str, int], ...]
# A pod that only keeps off so many nodes, such as broken ones, is packed on the others.
_FEW_NODES = 8


def _names_its_places(requirement: Requirement) -> bool:
    return requirement.operator != "NotIn" or len(requirement.values) > _FEW_NODES


def cannot_be_packed(pod_set: PodSet, levels: tuple[str, ...]) -> bool:
    """Whether it names nodes or domains below the widest level, or keeps away from other pods. Preferences count."""
    if pod_set.one_per or pod_set.host_ports:
        return True
    if not (pod_set.node_selector or pod_set.node_affinity or pod_set.preferences):
        return False
    if any(each.spread_key or each.token for each in pod_set.preferences):
        return True
    selectors = (*pod_set.node_affinity, *(each.nodes for each in pod_set.preferences if each.nodes))
    requirements = (each for selector in selectors for each in selector.requirements)
    keys = {*pod_set.node_selector, *(each.key for each in requirements if _names_its_places(each))}
    return not keys.isdisjoint((NODE_NAME_FIELD, HOSTNAME, *(levels or DEFAULT_LEVELS)[1:]))


def scattered_by(workload: Workload, shapes: Mapping[str, NodeShape], accelerators: Accelerators) -> Scattered:
    """Leaves out the nodes that the workload fills."""
    pod_sets, status = workload.spec.pod_sets, workload.status
    if not any(cannot_be_packed(each, status.levels) for each in pod_sets):
        return ()
    held: Counter[str] = Counter()
    for pod_set, assignment in zip(pod_sets, status.assignments, strict=True):
        if milli_gpus := accelerators.milli_gpus(pod_set.requests):
            for name in assignment.nodes:
                held[name] += milli_gpus
    return tuple([(name, part) for name, part in held.items() if name in shapes and part < shapes[name].milli_gpus])


def could_scatter(
    pod_sets: Iterable[PodSet], levels: tuple[str, ...], shapes: Iterable[NodeShape], accelerators: Accelerators
) -> bool:
    """Whether a gang has such pods, and they are smaller than some node that has their accelerators."""
    return any(
        0 < accelerators.milli_gpus(pod_set.requests) < shape.milli_gpus
        for pod_set in pod_sets
        if cannot_be_packed(pod_set, levels)
        for shape in shapes
        if set(accelerators.among(pod_set.requests)).issubset(shape.accelerators)
    )


class Scattering:
    """Of one queue. A node counts once, however many of its runs share it."""

    def __init__(self) -> None:
        self.held_on: dict[str, int] = {}
        self._rest_on: dict[str, int] = {}
        # On those nodes, what such pods do not hold themselves.
        self.rest_milli_gpus = 0

    def count(self, scattered: Scattered, shapes: Mapping[str, NodeShape], sign: int) -> None:
        for name, milli_gpus in scattered:
            self.rest_milli_gpus -= self._rest_on.pop(name, 0)
            if held := self.held_on.pop(name, 0) + sign * milli_gpus:
                self.held_on[name] = held
                self._rest_on[name] = max(0, shapes[name].milli_gpus - held) if name in shapes else 0
                self.rest_milli_gpus += self._rest_on[name]

    def held_on_emptiest(self, milli_gpus: int) -> int:
        """What its pods hold on the fewest nodes that have this much in all, taking those with the least first."""
        held = 0
        for name in sorted(self.held_on, key=self.held_on.__getitem__):
            if milli_gpus <= 0:
                break
            held += self.held_on[name]
            milli_gpus -= self.held_on[name] + self._rest_on[name]
        return held
