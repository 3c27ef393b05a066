"""Finds the small pods that placement cannot pack, and counts the GPUs that stand idle beside them.

Packing keeps other nodes whole. One such pod on every node would keep all whole-node gangs out for as long as it runs.
"""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

from moorage.model.fleet import HOSTNAME, Node, PodSet, Preference, Requirement, Selector
from moorage.model.matching import NODE_NAME_FIELD
from moorage.model.value import replace
from moorage.model.workload import Workload
from moorage_admission.core.cluster.fleet import Fleet
from moorage_admission.core.cluster.stranding import HOST_RESOURCES

K = TypeVar("K", bound=Hashable)
# Pairs of a node's name and the thousandths of a GPU that a run holds there.
Scattered = tuple[tuple[str, int], ...]
# Choosing between so many kinds of node, or keeping off so many nodes, leaves pods packed.
_FEW = 8
_SMALL_DOMAIN_NODES = 16


def _tells_nodes_apart(key: str, fleet: Fleet) -> bool:
    if key in (HOSTNAME, NODE_NAME_FIELD):
        return True
    values = fleet.values_of_label(key)
    return values > _FEW and len(fleet.nodes) <= values * _SMALL_DOMAIN_NODES


def _chooses_nodes(selectors: Iterable[Selector], fleet: Fleet) -> bool:
    requirements = (each for selector in selectors for each in selector.requirements)
    narrow: list[Requirement] = [each for each in requirements if _tells_nodes_apart(each.key, fleet)]
    return any(each.operator != "NotIn" for each in narrow) or sum(len(each.values) for each in narrow) > _FEW


def _scatters(preference: Preference, fleet: Fleet) -> bool:
    return _chooses_nodes((preference.nodes,), fleet) if preference.nodes else True


def cannot_be_packed(pod_set: PodSet, fleet: Fleet) -> bool:
    """Whether it chooses its nodes or keeps away from other pods, even if only by preference."""
    if not (pod_set.node_selector or pod_set.node_affinity or pod_set.preferences):
        return bool(pod_set.one_per or pod_set.host_ports)
    return (
        bool(pod_set.one_per or pod_set.host_ports)
        or any(_tells_nodes_apart(key, fleet) for key in pod_set.node_selector)
        or _chooses_nodes(pod_set.node_affinity, fleet)
        or any(_scatters(each, fleet) for each in pod_set.preferences)
    )


def without_scattering_preferences(pod_set: PodSet, fleet: Fleet) -> PodSet:
    return replace(pod_set, preferences=tuple(each for each in pod_set.preferences if not _scatters(each, fleet)))


def most_idle_beside(pod_sets: Iterable[PodSet], fleet: Fleet) -> int:
    """The thousandths of a GPU that a gang could leave idle, with each pod that cannot be packed alone on a node."""
    total = 0
    for pod_set in pod_sets:
        if cannot_be_packed(pod_set, fleet) and (own := fleet.accelerators.milli_gpus(pod_set.requests)):
            asked = set(fleet.accelerators.among(pod_set.requests))
            largest = max((each.milli_gpus for each in fleet.shapes if asked.issubset(each.accelerators)), default=0)
            total += pod_set.count * max(0, largest - own)
    return total


def _takes_more_than_its_part(pod_set: PodSet, others: list[str], node: Node, own: int, whole: int) -> bool:
    return any(pod_set.requests[each] * whole > node.capacity(each) * own for each in others)


def scattered_by(workload: Workload, fleet: Fleet) -> Scattered:
    """Also pods that take more of a node's disk or network cards than of its GPUs. Full nodes are left out."""
    held: Counter[str] | None = None
    worth, shape_of = fleet.accelerators.worth, fleet.shape_of
    for pod_set, assignment in zip(workload.spec.pod_sets, workload.status.assignments, strict=True):
        others = [each for each in pod_set.requests if each not in HOST_RESOURCES and not worth(each)]
        unpackable = cannot_be_packed(pod_set, fleet)
        if (unpackable or others) and (own := fleet.accelerators.milli_gpus(pod_set.requests)):
            held = held or Counter()
            for name in filter(shape_of.__contains__, assignment.nodes):
                whole = shape_of[name].milli_gpus
                if unpackable or _takes_more_than_its_part(pod_set, others, fleet.nodes[name], own, whole):
                    held[name] += own
    return tuple([(name, part) for name, part in held.items() if part < shape_of[name].milli_gpus]) if held else ()


class Scattering(Generic[K]):
    """By owner: its scattered pods, and the GPUs that are idle on their nodes. A node counts once for each owner."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.held_on: dict[K, dict[str, int]] = {}
        self.idle_milli_gpus: dict[K, int] = {}
        self._owners_on: dict[str, dict[K, None]] = {}
        self._idle_on: dict[str, int] = {}

    def count(self, owner: K, scattered: Scattered, sign: int) -> None:
        held_on, idle = self.held_on.setdefault(owner, {}), self.idle_milli_gpus.pop(owner, 0)
        for name, milli_gpus in scattered:
            owners = self._owners_on.setdefault(name, {})
            if owner not in owners:
                owners[owner] = None
                idle += self._idle_on.setdefault(name, self._fleet.usable_milli_gpus(name))
            held_on[name] = held_on.get(name, 0) + sign * milli_gpus
            if not held_on[name]:
                idle -= self._idle_on[name]
                del held_on[name], owners[owner]
            if not owners:
                del self._owners_on[name], self._idle_on[name]
        if held_on:
            self.idle_milli_gpus[owner] = idle
        else:
            del self.held_on[owner]

    def follow(self, names: Iterable[str]) -> None:
        """Call it when what is free on these nodes has changed."""
        for name in filter(self._owners_on.__contains__, names):
            change = self._fleet.usable_milli_gpus(name) - self._idle_on[name]
            self._idle_on[name] += change
            for owner in self._owners_on[name]:
                self.idle_milli_gpus[owner] += change

    def held_on_emptiest(self, owner: K, milli_gpus: int) -> int:
        """What its pods hold on the nodes where it holds least, as many as free this much with their idle GPUs."""
        held, held_on = 0, self.held_on[owner]
        for name in sorted(held_on, key=held_on.__getitem__):
            if milli_gpus <= 0:
                break
            held += held_on[name]
            milli_gpus -= held_on[name] + self._idle_on[name]
        return held
