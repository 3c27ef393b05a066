"""An exact shortcut for the commonest eviction: nodes that come free in independent lots, which is a knapsack."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from moorage_placement.core.index.arrays import Ints
from moorage_placement.core.index.gang import Crew
from moorage_placement.core.index.view import Ground
from moorage_placement.core.preemption.candidates import Occupancy


class Lot(NamedTuple):
    """Nodes that take no pod until all of some victims are gone, and those victims matter on no other node."""

    weight: int
    positions: list[int]
    pods: int


def _by_vital_victims(
    ground: Ground, crew: Crew, at: Ints, table: Occupancy, rows: Ints
) -> tuple[dict[tuple[int, ...], list[int]], list[int], list[int]]:
    """Indexes into `at` by the victims that they need, then the victims on the other nodes, and each node's room."""
    node, use = at.searchsorted(table.position[rows]), table.use[rows]
    now = np.column_stack(list(ground.left(table.resources, at).values()))
    at_best = now.copy()
    np.add.at(at_best, node, use)
    vital = (at_best[node] - use < [crew.needs[resource] for resource in table.resources]).any(axis=1)
    np.add.at(now, node[vital], use[vital])
    rooms, enough = (
        ground.on_nodes(crew, at, dict(zip(table.resources, left.T, strict=True))) for left in (at_best, now)
    )
    plain = np.minimum(rooms, crew.count) == np.minimum(enough, crew.count)

    victims = table.victim[rows[vital]].tolist()
    first = node[vital].searchsorted(np.arange(len(at) + 1)).tolist()
    alike: dict[tuple[int, ...], list[int]] = {}
    for index in plain.nonzero()[0].tolist():
        alike.setdefault(tuple(victims[first[index] : first[index + 1]]), []).append(index)
    return alike, table.victim[rows[~plain[node]]].tolist(), rooms.tolist()


def split(
    ground: Ground, crew: Crew, at: Ints, table: Occupancy, rows: Ints, weights: Sequence[int]
) -> tuple[list[Lot], Ints]:
    """The lots that a cheapest choice could include, and the positions that are in no lot at all."""
    alike, elsewhere, rooms = _by_vital_victims(ground, crew, at, table, rows)
    appearances = Counter([*elsewhere, *(victim for victims in alike for victim in victims)])
    shared = {victim for victim, count in appearances.items() if count > 1}
    tangled = np.ones(len(at), bool)
    by_size: dict[int, list[tuple[int, list[int]]]] = {}
    alone: list[int] = []
    for victims, indexes in alike.items():
        if shared.isdisjoint(victims):
            alone += indexes
            pods = min(crew.count, sum([rooms[index] for index in indexes]))
            by_size.setdefault(pods, []).append((sum([weights[victim] for victim in victims]), indexes))
    tangled[alone] = False
    positions = at.tolist()
    lots = [
        Lot(weight, [positions[index] for index in indexes], pods)
        for pods, same in by_size.items()
        for weight, indexes in sorted(same)[: -(-crew.count // pods)]
    ]
    return sorted(lots, key=lambda lot: lot.positions[0]), at[tangled]


def cheapest_lots(lots: Sequence[Lot], count: int) -> list[Lot] | None:
    """The least weight that takes `count` pods. Among equals it leans to early positions, which lie together."""
    least = np.full(count + 1, np.inf)
    least[0] = 0
    taken = np.zeros((len(lots), count + 1), bool)
    for lot, better in zip(lots, taken, strict=True):
        with_lot = np.concatenate((np.zeros(lot.pods), least[: count + 1 - lot.pods])) + lot.weight
        np.less(with_lot, least, out=better)
        np.minimum(least, with_lot, out=least)
    if np.isinf(least[count]):
        return None
    chosen = []
    for lot, better in zip(reversed(lots), taken[::-1], strict=True):
        if count > 0 and better[count]:
            chosen.append(lot)
            count -= lot.pods
    return chosen
