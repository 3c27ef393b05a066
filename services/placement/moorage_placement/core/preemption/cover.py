"""Victims that make room for an assignment that is already chosen."""

from collections.abc import Iterable, Sequence

import numpy as np

from moorage_placement.core.index.arrays import Bools, Ints
from moorage_placement.core.index.gang import Assignment, Gang
from moorage_placement.core.index.view import View
from moorage_placement.core.preemption.candidates import Occupancy


def _shortfall(view: View, gang: Gang, assignment: Assignment, table: Occupancy) -> tuple[Ints, Ints]:
    """The assignment's positions, and what each lacks of each resource."""
    at = np.array(sorted({position for counts in assignment for position in counts}))
    asked = np.zeros((len(at), len(table.resources)), np.int64)
    for pod_set, counts in zip(gang.pod_sets, assignment, strict=True):
        needs = [pod_set.needs.get(resource, 0) for resource in table.resources]
        asked[at.searchsorted(list(counts))] += np.outer(list(counts.values()), needs)
    left = np.column_stack(list(view.left(table.resources, at).values()))
    return at, np.where(asked > 0, asked - left, 0)


def essential_victims(
    view: View, gang: Gang, assignment: Assignment, table: Occupancy, among: Bools
) -> tuple[set[int], bool]:
    """The victims without which the assignment cannot fit, and whether they are enough."""
    at, short = _shortfall(view, gang, assignment, table)
    rows = table.rows_at(at, among)
    node, use = at.searchsorted(table.position[rows]), table.use[rows]
    spare = -short
    np.add.at(spare, node, use)
    essential = (spare[node] < use).any(axis=1)
    np.subtract.at(short, node[essential], use[essential])
    return set(table.victim[rows[essential]].tolist()), bool((short <= 0).all())


class Cover:
    """Keeps count of what the assignment's nodes are still short of, as victims are taken and spared."""

    def __init__(self, view: View, gang: Gang, assignment: Assignment, table: Occupancy, among: Bools) -> None:
        at, short = _shortfall(view, gang, assignment, table)
        self._short: dict[int, list[int]] = dict(zip(at.tolist(), short.tolist(), strict=True))
        self._on_node = table.on_nodes(table.rows_at(at, among))
        self._frees: dict[int, list[tuple[list[int], list[int]]]] = {}
        for position, pairs in self._on_node.items():
            for victim, use in pairs:
                self._frees.setdefault(victim, []).append((self._short[position], use))
        self.chosen: set[int] = set()

    def _count(self, victim: int, sign: int) -> None:
        for short, use in self._frees.get(victim, ()):
            short[:] = [lacking + sign * amount for lacking, amount in zip(short, use, strict=True)]

    def take(self, victims: Iterable[int]) -> None:
        for victim in set(victims) - self.chosen:
            self.chosen.add(victim)
            self._count(victim, -1)

    def spare(self, victim: int) -> None:
        self.chosen.remove(victim)
        self._count(victim, +1)

    def needs(self, victim: int) -> bool:
        return any(
            lacking + amount > 0
            for short, use in self._frees.get(victim, ())
            for lacking, amount in zip(short, use, strict=True)
        )

    def _benefit(self, victim: int) -> float:
        """How many nodes' shortfalls it makes up, counting parts."""
        return sum(
            max((min(amount / lack, 1) for lack, amount in zip(short, use, strict=True) if lack > 0), default=0)
            for short, use in self._frees[victim]
        )

    def complete(self, weights: Sequence[int]) -> None:
        """Takes, node by node, the victims that give the most help for their weight."""
        for position, short in self._short.items():
            while max(short) > 0:
                helpful = [
                    victim
                    for victim, use in self._on_node[position]
                    if victim not in self.chosen and any(a > 0 < b for a, b in zip(short, use, strict=True))
                ]
                if len(helpful) > 1:
                    helpful = [min(helpful, key=lambda victim: weights[victim] / self._benefit(victim))]
                self.take((helpful[0],))
