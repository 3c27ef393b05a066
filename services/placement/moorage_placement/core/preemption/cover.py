"""Victims that make room for a seating that is already chosen."""

from collections.abc import Iterable, Sequence

import numpy as np

from moorage_placement.core.index.arrays import Bools, Ints
from moorage_placement.core.index.gang import Gang, Seating
from moorage_placement.core.index.view import Ground
from moorage_placement.core.preemption.candidates import Occupancy


def _shortfall(ground: Ground, gang: Gang, seating: Seating, table: Occupancy) -> tuple[Ints, Ints]:
    """The seating's positions, and what each lacks of each resource."""
    at = np.array(sorted({position for seats in seating for position in seats}))
    asked = np.zeros((len(at), len(table.resources)), np.int64)
    for crew, seats in zip(gang.crews, seating, strict=True):
        needs = [crew.needs.get(resource, 0) for resource in table.resources]
        asked[at.searchsorted(list(seats))] += np.outer(list(seats.values()), needs)
    left = np.column_stack(list(ground.left(table.resources, at).values()))
    return at, np.where(asked > 0, asked - left, 0)


def vital_victims(
    ground: Ground, gang: Gang, seating: Seating, table: Occupancy, among: Bools
) -> tuple[set[int], bool]:
    """The victims without which the seating cannot fit, and whether they are enough."""
    at, short = _shortfall(ground, gang, seating, table)
    rows = table.rows_at(at, among)
    node, use = at.searchsorted(table.position[rows]), table.use[rows]
    spare = -short
    np.add.at(spare, node, use)
    vital = (spare[node] < use).any(axis=1)
    np.subtract.at(short, node[vital], use[vital])
    return set(table.victim[rows[vital]].tolist()), bool((short <= 0).all())


class Cover:
    """Keeps count of what the seating's nodes are still short of, as victims are taken and spared."""

    def __init__(self, ground: Ground, gang: Gang, seating: Seating, table: Occupancy, among: Bools) -> None:
        at, short = _shortfall(ground, gang, seating, table)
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

    def _help(self, victim: int) -> float:
        """How many nodes' shortfalls it makes up, counting parts."""
        return sum(
            max(
                (min(amount / lacking, 1) for lacking, amount in zip(short, use, strict=True) if lacking > 0), default=0
            )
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
                    helpful = [min(helpful, key=lambda victim: weights[victim] / self._help(victim))]
                self.take((helpful[0],))
