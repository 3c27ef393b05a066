"""What a crew's soft constraints hold against each node: preferences, and PreferNoSchedule taints."""

from collections.abc import Iterable

import numpy as np

from moorage.model.fleet import Node, PodSet, Preference, Toleration
from moorage.model.matching import tolerates
from moorage.model.validation import MAX_PREFERENCE_WEIGHT
from moorage_placement.core.index.allocations import PORT
from moorage_placement.core.index.arrays import Ints
from moorage_placement.core.index.filters import Rules
from moorage_placement.core.index.gang import Crew, Seats
from moorage_placement.core.index.view import Ground

_EVERY_TAINT = (Toleration(operator="Exists"),)


def soft_taints_against(pod_set: PodSet, node: Node) -> int:
    soft = (taint for taint in node.taints if taint.effect == "PreferNoSchedule")
    return sum(not any(tolerates(each, taint) for each in pod_set.tolerations) for taint in soft)


def _group_members(ground: Ground, group: str) -> Iterable[tuple[int, int]]:
    """Pairs of a slot, and how many pods of a spread group run there."""
    for tenant in ground.fleet.spread_groups.get(group, {}).values():
        for pod_set, (_, _, pods) in zip(tenant.allocation.pod_sets, tenant.seats, strict=True):
            if any(each.spread_group == group for each in pod_set.preferences):
                yield from pods.items()


def _times_broken(ground: Ground, preference: Preference) -> Ints:
    tree = ground.tree
    if preference.nodes is not None:
        sieve = ground.index.sieve(Rules(node_affinity=(preference.nodes,), tolerations=_EVERY_TAINT))
        return np.array(sieve.verdicts[tree.slots] != 0, np.int64)
    if preference.token:
        return np.array(ground.fleet.left(PORT + preference.token)[tree.slots] <= 0, np.int64)
    codes, pods_by_code = ground.label_codes(preference.spread_key), np.zeros(len(tree) + 1, np.int64)
    for slot, pods in _group_members(ground, preference.spread_group):
        pods_by_code[codes[tree.position_of[slot]]] += pods
    pods_by_code[0] = 0
    return pods_by_code[codes]


class Penalties:
    def __init__(self, ground: Ground, crew: Crew) -> None:
        fleet, pod_set = ground.fleet, crew.pod_set
        # By position, for the crew's first pod.
        self.by_node: Ints = np.zeros(len(ground.tree), np.int64)
        for slot in fleet.softly_tainted:
            taints = soft_taints_against(pod_set, fleet.nodes[slot])
            self.by_node[ground.tree.position_of[slot]] = MAX_PREFERENCE_WEIGHT * taints
        for preference in pod_set.preferences:
            self.by_node += preference.weight * _times_broken(ground, preference)
        spreads = (each for each in pod_set.preferences if each.spread_key)
        self._spreads = [(each.weight, ground.label_codes(each.spread_key)) for each in spreads]

    @property
    def spreads(self) -> bool:
        return bool(self._spreads)

    def added_by(self, position: int, at: Ints) -> Ints:
        """What one pod of the crew adds to the penalties of some nodes, for the pods after it."""
        added = np.zeros(len(at), np.int64)
        for weight, codes in self._spreads:
            if codes[position]:
                added[codes[at] == codes[position]] += weight
        return added

    def total(self, seats: Seats) -> int:
        at, pods = np.array(list(seats)), np.array(list(seats.values()))
        total = int(self.by_node[at] @ pods)
        for weight, codes in self._spreads:
            together = np.bincount(codes[at], pods)[1:]
            total += weight * int((together * (together - 1)).sum()) // 2
        return total
