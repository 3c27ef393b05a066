"""An exact shortcut for the commonest eviction: groups of nodes that share no victims are items of a knapsack."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from moorage_placement.core.index.arrays import Bools, Ints
from moorage_placement.core.preemption.problem import Problem

# By the victims that some nodes need gone: those nodes, as indexes into `at`.
_ByVictims = dict[tuple[int, ...], list[int]]


class Item(NamedTuple):
    """Nodes that take no pod until all of some victims are gone, and those victims matter on no other node."""

    weight: int
    positions: list[int]
    pods: int


def _by_essential_victims(problem: Problem, at: Ints, among: Bools) -> tuple[_ByVictims, list[int], list[int]]:
    """Groups the nodes that only their essential victims block. Also gives the other nodes' victims, and all rooms."""
    view, pod_set, table = problem.view, problem.gang.pod_sets[0], problem.table
    rows = table.rows_at(at, among)
    node, use = at.searchsorted(table.position[rows]), table.use[rows]
    now = np.column_stack(list(view.left(table.resources, at).values()))
    at_best = now.copy()
    np.add.at(at_best, node, use)
    essential = (at_best[node] - use < [pod_set.needs[resource] for resource in table.resources]).any(axis=1)
    np.add.at(now, node[essential], use[essential])
    rooms, enough = (
        view.room_on_nodes(pod_set, at, dict(zip(table.resources, left.T, strict=True))) for left in (at_best, now)
    )
    plain = np.minimum(rooms, pod_set.count) == np.minimum(enough, pod_set.count)

    victims = table.victim[rows[essential]].tolist()
    first = node[essential].searchsorted(np.arange(len(at) + 1)).tolist()
    alike: _ByVictims = {}
    for index in plain.nonzero()[0].tolist():
        alike.setdefault(tuple(victims[first[index] : first[index + 1]]), []).append(index)
    return alike, table.victim[rows[~plain[node]]].tolist(), rooms.tolist()


def independent_items(problem: Problem, at: Ints, among: Bools) -> tuple[list[Item], Ints]:
    """For a gang of one pod set: the items that a cheapest choice could include, and the positions in no item."""
    pod_set, weights = problem.gang.pod_sets[0], problem.weights
    alike, elsewhere, rooms = _by_essential_victims(problem, at, among)
    appearances = Counter([*elsewhere, *(victim for victims in alike for victim in victims)])
    shared = {victim for victim, count in appearances.items() if count > 1}
    coupled = np.ones(len(at), bool)
    by_size: dict[int, list[tuple[int, list[int]]]] = {}
    alone: list[int] = []
    for victims, indexes in alike.items():
        if shared.isdisjoint(victims):
            alone += indexes
            pods = min(pod_set.count, sum([rooms[index] for index in indexes]))
            by_size.setdefault(pods, []).append((sum([weights[victim] for victim in victims]), indexes))
    coupled[alone] = False
    positions = at.tolist()
    items = [
        Item(weight, [positions[index] for index in indexes], pods)
        for pods, same in by_size.items()
        for weight, indexes in sorted(same)[: -(-pod_set.count // pods)]
    ]
    return sorted(items, key=lambda item: item.positions[0]), at[coupled]


def cheapest_items(items: Sequence[Item], count: int) -> list[Item] | None:
    """The least weight that takes `count` pods. Among equals it leans to early positions, which lie together."""
    least = np.full(count + 1, np.inf)
    least[0] = 0
    taken = np.zeros((len(items), count + 1), bool)
    for item, better in zip(items, taken, strict=True):
        with_item = np.concatenate((np.zeros(item.pods), least[: count + 1 - item.pods])) + item.weight
        np.less(with_item, least, out=better)
        np.minimum(least, with_item, out=least)
    if np.isinf(least[count]):
        return None
    chosen = []
    for item, better in zip(reversed(items), taken[::-1], strict=True):
        if count > 0 and better[count]:
            chosen.append(item)
            count -= item.pods
    return chosen
