"""Assigns one pod set to the fewest and tightest domains: a knapsack on the tree, solved greedily or exactly."""

from collections import Counter
from itertools import accumulate, groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from moorage_placement.core.fit.pruning import pruned
from moorage_placement.core.fit.topology_cost import BITS
from moorage_placement.core.index.arrays import Ints
from moorage_placement.core.index.gang import PodCounts, PodSetInfo
from moorage_placement.core.index.view import View
from moorage_placement.core.index.work_limit import OutOfTimeError, WorkLimit

_MS_PER_STEP = 0.0004
# Below this, looking for equivalent domains costs more than it saves.
_FEW_CHILDREN = 16
_MS_PER_NODE = 0.003


class Packed(NamedTuple):
    cost: int
    counts: PodCounts


# These are plain tuples for speed. Room is negated in all of them, so that the roomiest sorts first.
# A domain: its room, its own cost, its number (a node's is its position), its unit and its children.
_Subtree = tuple[int, int, int, int, list["_Subtree"]]
# Which children a choice uses, as a linked list: a child's index, the choice inside it, and the rest.
_Picks = tuple[int, "_Choice", "_Picks"] | None
# Some nodes under one domain: their cost, their room, how many children they lie in, and which.
_Choice = tuple[int, int, int, _Picks]
_BY_COST = itemgetter(0, 1)


def _root(view: View, pod_set: PodSetInfo, at: Ints, rooms: Ints) -> _Subtree | None:
    """Builds the tree of the domains that have room, from the nodes up. None if the pod set does not fit."""
    tree, free, count = view.tree, view.free(), pod_set.count
    domains = at
    totals = rooms.tolist()
    child_lists: list[list[_Subtree]] = [[]] * len(totals)
    for depth in range(tree.leaf, 0, -1):
        unit = pod_set.count if depth == pod_set.required else pod_set.units[depth]
        if pod_set.one_per and (alone := view.limited_to_one(pod_set, depth, domains)) is not None:
            totals = np.where(alone, np.minimum(totals, 1), totals).tolist()
        if depth in pod_set.one_slice_at:
            totals = np.minimum(totals, unit).tolist()
        # A domain's own cost: one in the digit that counts this depth's domains, and its free GPUs in another.
        one, shift = 1 << BITS * (2 * tree.leaf - depth), BITS * (depth - 1)
        columns = (tree.parent[depth][domains].tolist(), totals, free[depth][domains].tolist(), domains.tolist())
        subtrees = [
            (parent, (total % unit - total if total < count else -count, one + (gpus << shift), domain, unit, children))
            for parent, total, gpus, domain, children in zip(*columns, child_lists, strict=True)
            if total >= unit
        ]
        grouped = {parent: sorted(map(itemgetter(1), group)) for parent, group in groupby(subtrees, itemgetter(0))}
        domains, child_lists = np.array(list(grouped), np.int64), list(grouped.values())
        totals = [-sum(map(itemgetter(0), siblings)) for siblings in child_lists]
    return (-pod_set.count, 0, 0, 1, child_lists[0]) if totals and totals[0] >= pod_set.count else None


def _greedy(subtree: _Subtree, pods: int, counts: PodCounts | None) -> int:
    """Fills the roomiest children, then the cheapest that takes the rest. Returns the cost, and fills `counts`."""
    _, cost, position, _, children = subtree
    if not children and counts is not None:
        counts[position] = pods
    for index, child in enumerate(children):
        if (room := -child[0]) >= pods:
            enough = [other for other in children[index:] if -other[0] >= pods]
            if not child[4]:
                # Nodes have no children, so their own cost decides.
                enough = [min(enough, key=itemgetter(1))]
            if len(enough) > 1:
                costs = [_greedy(other, pods, None) for other in enough]
                if counts is None:
                    return cost + min(costs)
                enough = [enough[costs.index(min(costs))]]
            return cost + _greedy(enough[0], pods, counts)
        cost += _greedy(child, room, counts)
        pods -= room
    return cost


def _undominated(choices: list[_Choice]) -> list[_Choice]:
    kept: list[_Choice] = []
    for choice in sorted(choices, key=_BY_COST):
        if not kept or choice[1] < kept[-1][1]:
            kept.append(choice)
    return kept


def _cheapest_nodes(subtree: _Subtree, least: int) -> list[_Choice]:
    """Of nodes with equal room, the best few are the first few."""
    minus_full, cost, _, _, nodes = subtree
    choices: list[_Choice] = []
    room = 0
    picks: _Picks = None
    for index, (node_room, node_cost, _, _, _) in enumerate(nodes):
        cost, room = cost + node_cost, max(room + node_room, minus_full)
        picks = (index, (node_cost, node_room, 0, None), picks)
        if -room >= least:
            choices.append((cost, room, 0, picks))
        if room == minus_full:
            break
    return choices


class _Exact:
    """Dynamic programming over each domain's undominated pairs of room and cost. Equivalent domains share the work."""

    def __init__(self, work: WorkLimit) -> None:
        self._work = work
        self._classes: dict[tuple[int, ...], int] = {}
        self._class_of: dict[int, int] = {}
        self._known: dict[tuple[int, int], list[_Choice]] = {}

    def _class(self, subtree: _Subtree) -> int:
        if id(subtree) not in self._class_of:
            signature = (subtree[0], subtree[1], *map(self._class, subtree[4]))
            self._class_of[id(subtree)] = self._classes.setdefault(signature, len(self._classes))
        return self._class_of[id(subtree)]

    def choices(self, subtree: _Subtree, least: int) -> list[_Choice]:
        """The best ways to take `least` pods or more, cheapest first."""
        minus_full, own_cost, _, unit, children = subtree
        if not children:
            return [(own_cost, minus_full, 0, None)]
        # Children are sorted by room, so these are nodes that all have the same.
        if not children[0][4] and children[0][0] == children[-1][0] and unit == 1:
            return _cheapest_nodes(subtree, least)
        key = (self._class(subtree) if minus_full < -_FEW_CHILDREN else -id(subtree), least)
        if key not in self._known:
            trimmed = [(cost, room + -room % unit, 0, picks) for cost, room, _, picks in self._combine(subtree, least)]
            self._known[key] = _undominated([choice for choice in trimmed if -choice[1] >= least])
        return self._known[key]

    def _combine(self, subtree: _Subtree, least: int) -> list[_Choice]:
        """The knapsack step: adds one child at a time to each choice so far, and keeps the undominated results."""
        minus_full, cost, _, _, children = subtree
        room_before = list(accumulate((-child[0] for child in children), initial=0))
        # Fewer children always wins, so no best choice uses more than the roomiest ones need.
        most = next(count for count, room in enumerate(room_before) if room >= -minus_full)
        room_before += [room_before[-1]] * most
        child_least = max(1, least - room_before[most - 1])
        seen: Counter[int] = Counter()
        states: list[_Choice] = [(cost, 0, 0, None)]
        for index, child in enumerate(children):
            if -child[0] < child_least:
                break
            if len(children) > _FEW_CHILDREN:
                seen[class_id := self._class(child)] += 1
                if seen[class_id] > most:
                    continue
            # Keep the states that could still reach `least` with the roomiest children that are left.
            states = [s for s in states if room_before[index + most - s[2]] - room_before[index] - s[1] >= least]
            if all(used == most or room == minus_full for _, room, used, _ in states):
                break
            options = self.choices(child, child_least)
            if not self._work.spend(len(states) * (len(options) + 1) * _MS_PER_STEP):
                raise OutOfTimeError
            states += [
                (so_far + option[0], max(room + option[1], minus_full), used + 1, (index, option, picks))
                for so_far, room, used, picks in states
                if used < most and room > minus_full
                for option in options
            ]
            states = _undominated(states)
        return states


def _fill(subtree: _Subtree, choice: _Choice, pods: int, counts: PodCounts) -> None:
    _, _, position, _, children = subtree
    if not children:
        counts[position] = pods
    picked, picks = [], choice[3]
    while picks:
        index, inner, picks = picks
        picked.append((children[index], inner))
    for child, inner in reversed(picked):
        taken = min(pods, -inner[1])
        _fill(child, inner, taken, counts)
        pods -= taken


class Packer:
    """Packs a pod set onto given nodes. `at` is in ascending order, and `rooms` is what each node takes."""

    def __init__(self, view: View, pod_set: PodSetInfo, at: Ints, rooms: Ints, work: WorkLimit) -> None:
        live = pruned(view, pod_set, at, rooms)
        work.spend(0.03 + len(live) * _MS_PER_NODE)
        self._count = pod_set.count
        self._root = _root(view, pod_set, at[live], rooms[live])

    def greedy(self) -> Packed | None:
        """None only if the pod set does not fit."""
        if not self._root:
            return None
        counts: PodCounts = {}
        return Packed(_greedy(self._root, self._count, counts), counts)

    def exact(self, work: WorkLimit) -> Packed | None:
        """None if time runs out."""
        assert self._root
        try:
            best = _Exact(work).choices(self._root, self._count)[0]
        except OutOfTimeError:
            return None
        counts: PodCounts = {}
        _fill(self._root, best, self._count, counts)
        return Packed(best[0], counts)
