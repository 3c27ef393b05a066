"""Turns the lost or new pods of a running gang into a gang of their own, kept to the domains of the pods that stay."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from moorage.model.fleet import Ranks
from moorage.model.placement import Allocation, Repair
from moorage.model.sizes import index_with_minimum
from moorage_placement.core.fit.sequential import one_per_values
from moorage_placement.core.index.arrays import Bools
from moorage_placement.core.index.gang import Assignment, Gang, PodSetInfo, gang_of
from moorage_placement.core.index.view import View

_LOST, _FINISHED = -1, -2
# The depth and domain that some ranks must stay in, and the depth from which their slices are wholly lost.
_Pin = tuple[int, int, int]
_PinnedRanks = tuple[_Pin, list[int]]


class GangRepair:
    def __init__(self, view: View, allocation: Allocation, repair: Repair) -> None:
        self._view, self._allocation = view, allocation
        fleet, lost = view.fleet, set(repair.lost_nodes)

        def position(name: str) -> int:
            if not name:
                return _FINISHED
            if fleet.has(name) and name not in lost:
                return int(view.tree.position_of[fleet.id_of[name]])
            return _FINISHED if repair.new_ranks else _LOST

        self._positions = [[position(name) for name in ranks.nodes] for ranks in allocation.ranks]
        for rank in repair.new_ranks:
            self._positions[index_with_minimum(allocation.pod_sets) or 0][rank] = _LOST
        self.kept = [each for positions in self._positions for each in positions if each >= 0]
        whole = gang_of(allocation.pod_sets, view.tree, fleet.accelerators)
        self._ranks_of: dict[PodSetInfo, list[int]] = {}
        for pod_set in whole.pod_sets:
            group = (self._positions[other.spec_index] for other in whole.pod_sets if other.group == pod_set.group)
            anchor = next((each for positions in group for each in positions if each >= 0), None)
            self._split(pod_set, anchor)
        self.gang = Gang(tuple(self._ranks_of), whole.wants_topology)

    def _pins(self, pod_set: PodSetInfo, ranks: range, depth: int, pin: tuple[int, int]) -> Iterator[_PinnedRanks]:
        """Walks down the slices. One with a surviving pod pins its lost ranks to that pod's domain."""
        positions = self._positions[pod_set.spec_index]
        inner = next((d for d in range(depth, len(pod_set.units)) if pod_set.units[d] > 1), None)
        if inner is None:
            yield (*pin, len(pod_set.units)), [rank for rank in ranks if positions[rank] == _LOST]
            return
        for first in ranks[:: pod_set.units[inner]]:
            run = range(first, first + pod_set.units[inner])
            anchor = next((positions[rank] for rank in run if positions[rank] >= 0), None)
            if anchor is None:
                yield (*pin, inner), [rank for rank in run if positions[rank] == _LOST]
            else:
                yield from self._pins(pod_set, run, inner + 1, (inner, int(self._view.tree.domain_of[inner][anchor])))

    def _split(self, pod_set: PodSetInfo, anchor: int | None) -> None:
        """Makes one pod set of the lost ranks under each pin. `anchor` is a surviving pod's position in its group."""
        domain_of = self._view.tree.domain_of
        required_pin = (0, 0) if anchor is None else (pod_set.required, int(domain_of[pod_set.required][anchor]))
        parts: dict[tuple[_Pin, int], list[int]] = {}
        for pin, ranks in self._pins(pod_set, range(pod_set.count), 1, required_pin):
            # A lost slice in which some ranks had finished is smaller than its unit, so it is a pod set of its own.
            partial = pin[2] < len(pod_set.units) and len(ranks) < pod_set.units[pin[2]]
            if ranks:
                parts.setdefault((pin, ranks[0] if partial else -1), []).extend(ranks)
        allowed = self._allowed_by_one_per(pod_set)
        for ((depth, domain, lost_from), partial_at), ranks in parts.items():
            units = tuple(unit if d >= lost_from else 1 for d, unit in enumerate(pod_set.units))
            apart = tuple(each for each in pod_set.one_slice_at if each >= lost_from)
            mask = allowed & (domain_of[depth] == domain) & self._outside_own_domains(pod_set, apart)
            part = replace(pod_set, count=len(ranks), units=units, mask=mask, one_slice_at=apart)
            if partial_at >= 0:
                narrowest = max(d for d, unit in enumerate(units) if unit > 1)
                required = max(lost_from, pod_set.required) if anchor is not None else narrowest
                required = narrowest if narrowest > lost_from else required
                group = f"\0{pod_set.spec_index}/{partial_at}"
                part = replace(part, units=(1,) * len(units), required=required, group=group, one_slice_at=())
            self._ranks_of[part] = ranks

    def _outside_own_domains(self, pod_set: PodSetInfo, depths: Sequence[int]) -> Bools:
        """An exclusive slice that is wholly lost may not join one that stays."""
        tree, kept = self._view.tree, [each for each in self._positions[pod_set.spec_index] if each >= 0]
        outside = np.ones(len(tree), bool)
        for domain_of in (tree.domain_of[depth] for depth in depths):
            outside &= ~np.isin(domain_of, domain_of[kept])
        return outside

    def _allowed_by_one_per(self, pod_set: PodSetInfo) -> Bools:
        """The nodes that one_per leaves open, given the pods that stay."""
        view, positions = self._view, self._positions[pod_set.spec_index]
        taken = {value for each in positions if each >= 0 for value in one_per_values(view, pod_set, each)}
        if not taken:
            return np.ones(len(view.tree), bool)
        return np.array([taken.isdisjoint(one_per_values(view, pod_set, each)) for each in range(len(view.tree))])

    def nearest_first(self) -> Iterator[Gang]:
        """The lost pods within the domains that the gang uses already, from the narrowest level up."""
        for domain_of in self._view.tree.domain_of[-2:0:-1] if self.kept and self.gang.wants_topology else ():
            near = np.isin(domain_of, domain_of[self.kept])
            yield replace(self.gang, pod_sets=tuple(pod_set.within(near) for pod_set in self.gang.pod_sets))

    def ranks(self, assignment: Assignment) -> tuple[Ranks, ...]:
        """The whole gang's ranks, with the gaps filled."""
        nodes = [list(ranks.nodes) for ranks in self._allocation.ranks]
        for (pod_set, ranks), counts in zip(self._ranks_of.items(), assignment, strict=True):
            names = [self._view.tree.node(each).name for each in sorted(counts) for _ in range(counts[each])]
            for rank, name in zip(ranks, names, strict=True):
                nodes[pod_set.spec_index][rank] = name
        return tuple(Ranks(tuple(names)) for names in nodes)
