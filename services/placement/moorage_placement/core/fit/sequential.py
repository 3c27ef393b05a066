"""Assigns a gang one pod set after another. It is quick, but its failure proves nothing."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from moorage_placement.core.fit.best_fit import fill_fullest
from moorage_placement.core.fit.packing import Packer
from moorage_placement.core.index.arrays import Bools, Ints
from moorage_placement.core.index.gang import Assignment, Gang, PodCounts, PodSetInfo
from moorage_placement.core.index.view import Left, View
from moorage_placement.core.index.work_limit import WorkLimit

# A pod set's index, a one_per key and a value of that label.
_OnePerValue = tuple[int, str, str]


def one_per_values(view: View, pod_set: PodSetInfo, position: int) -> Iterator[_OnePerValue]:
    labels = view.tree.node(position).labels if pod_set.one_per else {}
    return ((pod_set.spec_index, key, labels[key]) for key in pod_set.one_per if key in labels)


def breaks_one_per(view: View, pod_set: PodSetInfo, counts: PodCounts) -> bool:
    """Whether two pods share a one_per value. Room per domain misses that when their domains differ."""
    if not pod_set.one_per:
        return False
    uses = Counter(value for position in counts for value in one_per_values(view, pod_set, position))
    return any(count > 1 for count in uses.values())


class _Sequence:
    def __init__(self, view: View, gang: Gang, at: Ints, left: Left, work: WorkLimit) -> None:
        self._view, self._gang, self._at, self._work = view, gang, at, work
        self._left = {resource: amounts.copy() for resource, amounts in left.items()}
        self._taken: set[_OnePerValue] = set()
        self._domain_of_group: dict[str | int, int] = {}

    def _rooms(self, pod_set: PodSetInfo) -> Ints:
        rooms = self._view.room_on_nodes(pod_set, self._at, self._left)
        if pod_set.group in self._domain_of_group:
            rooms *= self._view.tree.domain_of[pod_set.required][self._at] == self._domain_of_group[pod_set.group]
        if pod_set.one_per and self._taken:
            rooms *= [self._taken.isdisjoint(one_per_values(self._view, pod_set, each)) for each in self._at.tolist()]
        return rooms

    def _one_node_per_value(self, pod_set: PodSetInfo, rooms: Ints) -> Ints:
        rooms, seen = rooms.copy(), set[_OnePerValue]()
        for index in rooms.nonzero()[0]:
            own = set(one_per_values(self._view, pod_set, int(self._at[index])))
            if own & seen:
                rooms[index] = 0
            else:
                seen |= own
        return rooms

    def _assign(self, pod_set: PodSetInfo, rooms: Ints) -> PodCounts | None:
        view, at = self._view, self._at
        if not self._gang.wants_topology:
            everywhere = np.zeros(len(view.tree), np.int64)
            everywhere[at] = rooms
            return fill_fullest(view, pod_set, at[rooms > 0], everywhere, pod_set.one_per)
        packed = Packer(view, pod_set, at, rooms, self._work).greedy()
        if packed and breaks_one_per(view, pod_set, packed.counts):
            packed = Packer(view, pod_set, at, self._one_node_per_value(pod_set, rooms), self._work).greedy()
        return packed.counts if packed else None

    def _nearest_first(self, used: Bools) -> Iterator[Bools | bool]:
        """Masks of the nodes in use, then of their domains from the narrowest up, then of every node."""
        if self._gang.wants_topology and used.any():
            yield used
            for domain_of in self._view.tree.domain_of[-2:0:-1]:
                yield np.isin(domain_of[self._at], domain_of[self._at[used]])
        yield True

    def take(self, pod_set: PodSetInfo, used: Bools) -> PodCounts | None:
        rooms = self._rooms(pod_set)
        counts = next(filter(None, (self._assign(pod_set, rooms * near) for near in self._nearest_first(used))), None)
        if counts:
            indexes, pods = self._at.searchsorted(list(counts)), np.array(list(counts.values()))
            used[indexes] = True
            for resource, amount in pod_set.needs.items():
                self._left[resource][indexes] -= pods * amount
            if pod_set.one_per:
                self._taken.update(value for each in counts for value in one_per_values(self._view, pod_set, each))
            self._domain_of_group[pod_set.group] = int(self._view.tree.domain_of[pod_set.required][next(iter(counts))])
        return counts


def _largest_first(pod_set: PodSetInfo) -> tuple[int, int, int]:
    return -pod_set.devices, -pod_set.count, -pod_set.needs.get("cpu", 0)


def sequential_fit(
    view: View, gang: Gang, at: Ints, left: Left, work: WorkLimit, near: PodCounts | None = None
) -> Assignment | None:
    """Each pod set goes as close as it can to `near` and to the pod sets before it."""
    work.spend(len(gang.pod_sets) * (0.05 + len(at) * 0.0001))
    sequence = _Sequence(view, gang, at, left, work)
    used = np.zeros(len(at), bool)
    used[at.searchsorted(list(near or ()))] = True
    assigned: dict[PodSetInfo, PodCounts] = {}
    for pod_set in sorted(gang.pod_sets, key=_largest_first):
        counts = sequence.take(pod_set, used)
        if not counts:
            return None
        assigned[pod_set] = counts
    return [assigned[pod_set] for pod_set in gang.pod_sets]
