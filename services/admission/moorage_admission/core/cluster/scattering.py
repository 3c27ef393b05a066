"""Finds the small pods that placement cannot pack, and counts the GPUs beside them.

Packing keeps other nodes whole. One such pod on every node would keep all whole-node gangs out for as long as it runs.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

from moorage.model.fleet import HOSTNAME, SELECTED_DEVICES_LABEL, Node, PodSet, Preference, Selector
from moorage.model.matching import NODE_NAME_FIELD
from moorage.model.value import count, replace
from moorage.model.workload import Workload
from moorage_admission.core.cluster.fleet import Fleet
from moorage_admission.core.cluster.stranding import HOST_RESOURCES

K = TypeVar("K", bound=Hashable)
# Pairs of a node's name and the thousandths of a GPU that a run holds there.
Scattered = tuple[tuple[str, int], ...]
# Choosing between so many kinds of node, or keeping off so many nodes, leaves pods packed.
_FEW = 8
_SMALL_DOMAIN_NODES = 16


def _tell_nodes_apart(keys: set[str], fleet: Fleet) -> bool:
    if not keys or HOSTNAME in keys or NODE_NAME_FIELD in keys:
        return bool(keys)
    # A selector of devices makes a label of its own, and could match the devices of one node alone.
    few = min(_SMALL_DOMAIN_NODES, len(fleet.shape_of) // _FEW)
    if any(key.startswith(SELECTED_DEVICES_LABEL) and fleet.nodes_with(key) <= few for key in keys):
        return True
    groups = fleet.groups_by_labels(tuple(sorted(keys)))
    return groups > _FEW and len(fleet.shape_of) <= groups * _SMALL_DOMAIN_NODES


def _chooses_nodes(keys: Iterable[str], selectors: Iterable[Selector], fleet: Fleet) -> bool:
    requirements = [each for selector in selectors for each in selector.requirements]
    avoids_many = sum(len(each.values) for each in requirements if each.operator == "NotIn") > _FEW
    choosing = (each.key for each in requirements if avoids_many or each.operator != "NotIn")
    return _tell_nodes_apart({*keys, *choosing}, fleet)


def _scatters(preference: Preference, fleet: Fleet) -> bool:
    return _chooses_nodes((), (preference.nodes,), fleet) if preference.nodes else True


def is_pinned(pod_set: PodSet, fleet: Fleet) -> bool:
    """Whether its selector or affinity picks out particular nodes, and not merely a kind of node."""
    selects = pod_set.node_selector or pod_set.node_affinity
    return bool(selects) and _chooses_nodes(pod_set.node_selector, pod_set.node_affinity, fleet)


def cannot_be_packed(pod_set: PodSet, fleet: Fleet, with_preferences: bool = True) -> bool:
    """Whether it chooses its nodes or keeps away from other pods."""
    if pod_set.one_per or pod_set.host_ports or pod_set.topology.exclusive:
        return True
    if with_preferences and pod_set.preferences and any(_scatters(each, fleet) for each in pod_set.preferences):
        return True
    return is_pinned(pod_set, fleet)


def without_scattering_preferences(pod_set: PodSet, fleet: Fleet) -> PodSet:
    return replace(pod_set, preferences=tuple(each for each in pod_set.preferences if not _scatters(each, fleet)))


def _left_on_largest_node(pod_set: PodSet, fleet: Fleet) -> int:
    if not (own := fleet.accelerators.milli_gpus(pod_set.requests)):
        return 0
    asked = set(fleet.accelerators.among(pod_set.requests))
    return max(0, max((each.milli_gpus for each in fleet.shapes if asked.issubset(each.accelerators)), default=0) - own)


def most_beside(pod_sets: Iterable[PodSet], fleet: Fleet, with_preferences: bool) -> int:
    """The thousandths of a GPU that a gang could leave idle, with each pod that cannot be packed alone on a node."""
    unpackable = (each for each in pod_sets if cannot_be_packed(each, fleet, with_preferences))
    return sum([each.count * _left_on_largest_node(each, fleet) for each in unpackable])


def scatters_as_it_shrinks(pod_sets: tuple[PodSet, ...], fleet: Fleet) -> bool:
    """Its small pods go close together, and not into gaps. Once some have finished, each may be alone on a node."""
    has_topology = any(each.topology.named_levels() for each in pod_sets)
    several = has_topology and sum(each.count for each in pod_sets) > 1
    return several and any(_left_on_largest_node(each, fleet) for each in pod_sets)


def _takes_more_than_its_part(pod_set: PodSet, others: list[str], node: Node, own: int, whole: int) -> bool:
    return any(pod_set.requests[each] * whole > node.capacity(each) * own for each in others)


def scattered_by(workload: Workload, fleet: Fleet) -> Scattered:
    """Also pods that take more of a node's disk or network cards than of its GPUs. Full nodes are left out."""
    held: Counter[str] | None = None
    worth, shape_of = fleet.accelerators.worth, fleet.shape_of
    for pod_set, assignment in zip(workload.spec.pod_sets, workload.status.assignments, strict=True):
        others = [each for each in pod_set.requests if each not in HOST_RESOURCES and not worth(each)]
        if (assignment.scattered or others) and (own := fleet.accelerators.milli_gpus(pod_set.requests)):
            held = held or Counter()
            for name in filter(shape_of.__contains__, assignment.nodes):
                whole = shape_of[name].milli_gpus
                if assignment.scattered or _takes_more_than_its_part(pod_set, others, fleet.nodes[name], own, whole):
                    held[name] += own
    return tuple([(name, part) for name, part in held.items() if part < shape_of[name].milli_gpus]) if held else ()


class Scattering(Generic[K]):
    """By owner: its scattered pods, and the GPUs beside them that `measure` counts on each of their nodes."""

    def __init__(self, measure: Callable[[K, str], int]) -> None:
        self._measure = measure
        self.held_on: dict[K, dict[str, int]] = {}
        self.beside: dict[K, int] = {}
        self.beside_on: dict[str, dict[K, int]] = {}

    def count(self, owner: K, scattered: Scattered, sign: int) -> None:
        held_on, total = self.held_on.setdefault(owner, {}), self.beside.pop(owner, 0)
        for name, milli_gpus in scattered:
            by_owner = self.beside_on.setdefault(name, {})
            total -= by_owner.pop(owner, 0)
            count(held_on, name, sign * milli_gpus)
            if name in held_on:
                by_owner[owner] = self._measure(owner, name)
                total += by_owner[owner]
            elif not by_owner:
                del self.beside_on[name]
        if held_on:
            self.beside[owner] = total
        else:
            del self.held_on[owner]

    def follow(self, names: Iterable[str]) -> None:
        """Call it when these nodes have changed, or what runs on them."""
        for name in filter(self.beside_on.__contains__, names):
            by_owner = self.beside_on[name]
            for owner, before in by_owner.items():
                by_owner[owner] = self._measure(owner, name)
                self.beside[owner] += by_owner[owner] - before
