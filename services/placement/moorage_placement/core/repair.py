"""Turns the lost pods of a running gang into a gang of their own, fenced in by the pods that stay."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from moorage.model.fleet import Ranks
from moorage.model.placement import Allocation
from moorage_placement.core.fit.sequential import marks
from moorage_placement.core.index.arrays import Bools
from moorage_placement.core.index.gang import Crew, Gang, Seating, gang_of
from moorage_placement.core.index.view import Ground

_LOST, _FINISHED = -1, -2
# The depth and domain that some ranks must stay in, and the depth from which their slices are wholly lost.
_Pin = tuple[int, int, int]


class Repairing:
    def __init__(self, ground: Ground, allocation: Allocation, lost_nodes: Sequence[str]) -> None:
        self._ground, self._allocation = ground, allocation
        fleet, lost = ground.fleet, set(lost_nodes)

        def position(name: str) -> int:
            if not name:
                return _FINISHED
            return int(ground.tree.position_of[fleet.slot_of[name]]) if fleet.has(name) and name not in lost else _LOST

        self._positions = [[position(name) for name in ranks.nodes] for ranks in allocation.ranks]
        self.kept = [each for positions in self._positions for each in positions if each >= 0]
        whole = gang_of(allocation.pod_sets, ground.tree)
        self._ranks_of: dict[Crew, list[int]] = {}
        for crew in whole.crews:
            mates = (self._positions[other.origin] for other in whole.crews if other.group == crew.group)
            anchor = next((each for positions in mates for each in positions if each >= 0), None)
            self._split(crew, anchor)
        self.gang = Gang(tuple(self._ranks_of), whole.close)

    def _pins(self, crew: Crew, ranks: range, depth: int, pin: tuple[int, int]) -> Iterator[tuple[_Pin, list[int]]]:
        positions = self._positions[crew.origin]
        inner = next((d for d in range(depth, len(crew.units)) if crew.units[d] > 1), None)
        if inner is None:
            yield (*pin, len(crew.units)), [rank for rank in ranks if positions[rank] == _LOST]
            return
        for first in ranks[:: crew.units[inner]]:
            run = range(first, first + crew.units[inner])
            anchor = next((positions[rank] for rank in run if positions[rank] >= 0), None)
            if anchor is None:
                yield (*pin, inner), [rank for rank in run if positions[rank] == _LOST]
            else:
                yield from self._pins(crew, run, inner + 1, (inner, int(self._ground.tree.above[inner][anchor])))

    def _split(self, crew: Crew, anchor: int | None) -> None:
        above = self._ground.tree.above
        home = (0, 0) if anchor is None else (crew.required, int(above[crew.required][anchor]))
        parts: dict[tuple[_Pin, int], list[int]] = {}
        for pin, ranks in self._pins(crew, range(crew.count), 1, home):
            # A lost slice in which some ranks had finished is smaller than its unit, so it is a crew of its own.
            partial = pin[2] < len(crew.units) and len(ranks) < crew.units[pin[2]]
            if ranks:
                parts.setdefault((pin, ranks[0] if partial else -1), []).extend(ranks)
        apart = self._apart(crew)
        for ((depth, domain, lost_from), alone), ranks in parts.items():
            units = tuple(unit if d >= lost_from else 1 for d, unit in enumerate(crew.units))
            part = replace(crew, count=len(ranks), units=units, fence=apart & (above[depth] == domain))
            if alone >= 0:
                narrowest = max(d for d, unit in enumerate(units) if unit > 1)
                required = max(lost_from, crew.required) if anchor is not None else narrowest
                required = narrowest if narrowest > lost_from else required
                part = replace(part, units=(1,) * len(units), required=required, group=f"\0{crew.origin}/{alone}")
            self._ranks_of[part] = ranks

    def _apart(self, crew: Crew) -> Bools:
        """The nodes that one_per leaves open, given the pods that stay."""
        ground = self._ground
        taken = {mark for each in self._positions[crew.origin] if each >= 0 for mark in marks(ground, crew, each)}
        if not taken:
            return np.ones(len(ground.tree), bool)
        return np.array([taken.isdisjoint(marks(ground, crew, each)) for each in range(len(ground.tree))])

    def nearest_first(self) -> Iterator[Gang]:
        """The lost pods within the domains that the gang uses already, from the narrowest level up."""
        for above in self._ground.tree.above[-2:0:-1] if self.kept and self.gang.close else ():
            near = np.isin(above, above[self.kept])
            crews = (replace(crew, fence=near if crew.fence is None else near & crew.fence) for crew in self.gang.crews)
            yield replace(self.gang, crews=tuple(crews))

    def ranks(self, seating: Seating) -> tuple[Ranks, ...]:
        """The whole gang's ranks, with the gaps filled."""
        nodes = [list(ranks.nodes) for ranks in self._allocation.ranks]
        for (crew, ranks), seats in zip(self._ranks_of.items(), seating, strict=True):
            names = [self._ground.tree.node(each).name for each in sorted(seats) for _ in range(seats[each])]
            for rank, name in zip(ranks, names, strict=True):
                nodes[crew.origin][rank] = name
        return tuple(Ranks(tuple(names)) for names in nodes)
