"""Seats one crew in the fewest and tightest domains: a knapsack on the tree, solved greedily or exactly."""

from collections import Counter
from itertools import accumulate, groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from moorage_placement.core.fit.pruning import thinned
from moorage_placement.core.fit.topology_cost import BITS
from moorage_placement.core.index.arrays import Ints
from moorage_placement.core.index.gang import Crew, Seats
from moorage_placement.core.index.view import Ground
from moorage_placement.core.index.work_limit import Budget, OutOfTimeError

_MS_PER_STEP = 0.0004
# Below this, looking for alike domains costs more than it saves.
_FEW_CHILDREN = 16
_MS_PER_NODE = 0.003


class Packed(NamedTuple):
    cost: int
    seats: Seats


# A domain: its room (negated, so that the roomiest sorts first), its cost, its number, its unit and its children.
_Part = tuple[int, int, int, int, list["_Part"]]
# Which children a choice uses, as a linked list: a child's index, the choice inside it, and the rest.
_Picks = tuple[int, "_Choice", "_Picks"] | None
# Some nodes under one domain: their cost, their room (negated), how many children they lie in, and which.
_Choice = tuple[int, int, int, _Picks]
_BY_COST = itemgetter(0, 1)


def _root(ground: Ground, crew: Crew, at: Ints, rooms: Ints) -> _Part | None:
    tree, free, count = ground.tree, ground.free(), crew.count
    domains = at
    totals = rooms.tolist()
    families: list[list[_Part]] = [[]] * len(totals)
    for depth in range(tree.leaf, 0, -1):
        unit = crew.count if depth == crew.required else crew.units[depth]
        if crew.one_per and (alone := ground.alone(crew, depth, domains)) is not None:
            totals = np.where(alone, np.minimum(totals, 1), totals).tolist()
        one, shift = 1 << BITS * (2 * tree.leaf - depth), BITS * (depth - 1)
        columns = (tree.parent[depth][domains].tolist(), totals, free[depth][domains].tolist(), domains.tolist())
        parts = [
            (parent, (total % unit - total if total < count else -count, one + (gpus << shift), domain, unit, children))
            for parent, total, gpus, domain, children in zip(*columns, families, strict=True)
            if total >= unit
        ]
        grouped = {parent: sorted(map(itemgetter(1), kin)) for parent, kin in groupby(parts, itemgetter(0))}
        domains, families = np.array(list(grouped), np.int64), list(grouped.values())
        totals = [-sum(map(itemgetter(0), family)) for family in families]
    return (-crew.count, 0, 0, 1, families[0]) if totals and totals[0] >= crew.count else None


def _greedy(part: _Part, pods: int, seats: Seats | None) -> int:
    """Fills the roomiest children, and the cheapest one that takes the rest. Without seats, it only prices that."""
    _, cost, number, _, children = part
    if not children and seats is not None:
        seats[number] = pods
    for index, child in enumerate(children):
        if -child[0] >= pods:
            enough = [other for other in children[index:] if -other[0] >= pods]
            if not child[4]:
                # A node's price is its own cost.
                enough = [min(enough, key=itemgetter(1))]
            if len(enough) > 1:
                prices = [_greedy(other, pods, None) for other in enough]
                if seats is None:
                    return cost + min(prices)
                enough = [enough[prices.index(min(prices))]]
            return cost + _greedy(enough[0], pods, seats)
        cost += _greedy(child, -child[0], seats)
        pods += child[0]
    return cost


def _undominated(choices: list[_Choice]) -> list[_Choice]:
    kept: list[_Choice] = []
    for choice in sorted(choices, key=_BY_COST):
        if not kept or choice[1] < kept[-1][1]:
            kept.append(choice)
    return kept


def _cheapest_nodes(part: _Part, least: int) -> list[_Choice]:
    """Of nodes with equal room, the best few are the first few."""
    full, cost, _, _, nodes = part
    choices: list[_Choice] = []
    room = 0
    picks: _Picks = None
    for index, node in enumerate(nodes):
        cost, room = cost + node[1], max(room + node[0], full)
        picks = (index, (node[1], node[0], 0, None), picks)
        if -room >= least:
            choices.append((cost, room, 0, picks))
        if room == full:
            break
    return choices


class _Exact:
    """Dynamic programming over each domain's undominated pairs of room and cost. Alike domains share the work."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._kinds: dict[tuple[int, ...], int] = {}
        self._kind_of: dict[int, int] = {}
        self._known: dict[tuple[int, int], list[_Choice]] = {}

    def _kind(self, part: _Part) -> int:
        if id(part) not in self._kind_of:
            looks = (part[0], part[1], *map(self._kind, part[4]))
            self._kind_of[id(part)] = self._kinds.setdefault(looks, len(self._kinds))
        return self._kind_of[id(part)]

    def choices(self, part: _Part, least: int) -> list[_Choice]:
        """The best ways to take `least` pods or more, cheapest first."""
        if not part[4]:
            return [(part[1], part[0], 0, None)]
        if not part[4][0][4] and part[4][0][0] == part[4][-1][0] and part[3] == 1:
            return _cheapest_nodes(part, least)
        key = (self._kind(part) if part[0] < -_FEW_CHILDREN else -id(part), least)
        if key not in self._known:
            unit = part[3]
            trimmed = [(cost, room + -room % unit, 0, picks) for cost, room, _, picks in self._combine(part, least)]
            self._known[key] = _undominated([choice for choice in trimmed if -choice[1] >= least])
        return self._known[key]

    def _combine(self, part: _Part, least: int) -> list[_Choice]:
        full, cost, _, _, children = part
        ahead = list(accumulate((-child[0] for child in children), initial=0))
        # Fewer children always wins, so no best choice uses more than the roomiest ones need.
        most = next(count for count, room in enumerate(ahead) if room >= -full)
        ahead += [ahead[-1]] * most
        child_least = max(1, least - ahead[most - 1])
        seen: Counter[int] = Counter()
        states: list[_Choice] = [(cost, 0, 0, None)]
        for index, child in enumerate(children):
            if -child[0] < child_least:
                break
            if len(children) > _FEW_CHILDREN:
                seen[kind := self._kind(child)] += 1
                if seen[kind] > most:
                    continue
            states = [s for s in states if ahead[index + most - s[2]] - ahead[index] - s[1] >= least]
            if all(used == most or room == full for _, room, used, _ in states):
                break
            options = self.choices(child, child_least)
            if not self._budget.spend(len(states) * (len(options) + 1) * _MS_PER_STEP):
                raise OutOfTimeError
            states += [
                (so_far + option[0], max(room + option[1], full), used + 1, (index, option, picks))
                for so_far, room, used, picks in states
                if used < most and room > full
                for option in options
            ]
            states = _undominated(states)
        return states


def _fill(part: _Part, choice: _Choice, pods: int, seats: Seats) -> None:
    if not part[4]:
        seats[part[2]] = pods
    picked = []
    picks = choice[3]
    while picks:
        index, inner, picks = picks
        picked.append((part[4][index], inner))
    for child, inner in reversed(picked):
        _fill(child, inner, min(pods, -inner[1]), seats)
        pods -= min(pods, -inner[1])


class Packer:
    """The ways to seat a crew on given nodes. `at` is in ascending order, and `rooms` is what each node takes."""

    def __init__(self, ground: Ground, crew: Crew, at: Ints, rooms: Ints, budget: Budget) -> None:
        live = thinned(ground, crew, at, rooms)
        budget.spend(0.03 + len(live) * _MS_PER_NODE)
        self._count = crew.count
        self._root = _root(ground, crew, at[live], rooms[live])

    def greedy(self) -> Packed | None:
        """None only if the crew does not fit."""
        if not self._root:
            return None
        seats: Seats = {}
        return Packed(_greedy(self._root, self._count, seats), seats)

    def exact(self, budget: Budget) -> Packed | None:
        """None if time runs out."""
        assert self._root
        try:
            best = _Exact(budget).choices(self._root, self._count)[0]
        except OutOfTimeError:
            return None
        seats: Seats = {}
        _fill(self._root, best, self._count, seats)
        return Packed(best[0], seats)
