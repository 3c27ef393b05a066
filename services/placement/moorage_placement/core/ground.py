"""A fleet seen through one topology: what each node and domain has room for.

Everything here is computed once and then follows the fleet's logs, so a request pays for what changed since a
request like it, and not for the size of the fleet.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

import numpy as np

from moorage.model.fleet import DEFAULT_LEVELS, GPU, PodSet
from moorage.model.value import fingerprint
from moorage_placement.core.arrays import Bools, Ints
from moorage_placement.core.fleet import Fleet
from moorage_placement.core.gang import Crew, Gang, gang_of
from moorage_placement.core.rollup import Rollup, Trim
from moorage_placement.core.rules import Rules, Sieve
from moorage_placement.core.tree import Tree

K = TypeVar("K")
V = TypeVar("V")

# What is left of each resource at some positions.
Left = Mapping[str, Ints]

_MOST_PER_NODE = 1 << 20
_KEPT_TREES = 8
_KEPT_SIEVES = 128
_KEPT_ROLLUPS = 64
_KEPT_GANGS = 1_024


def _recent(cache: dict[K, V], key: K, make: Callable[[], V], limit: int) -> V:
    value = cache[key] = cache.pop(key) if key in cache else make()
    if len(cache) > limit:
        del cache[next(iter(cache))]
    return value


class _Follower:
    """A rollup that follows the fleet."""

    def __init__(self, fleet: Fleet, tree: Tree, on_nodes: Callable[[Ints], Ints], trim: Trim | None) -> None:
        self._fleet, self._tree, self._on_nodes, self._trim = fleet, tree, on_nodes, trim
        self._start()

    def _start(self) -> None:
        self._mark = self._fleet.touched.end
        self._rollup = Rollup(self._tree, self._on_nodes(np.arange(len(self._tree))), self._trim)

    def room(self) -> list[Ints]:
        log = self._fleet.touched
        if self._mark != log.end:
            changed = log.since(self._mark)
            if changed is None:
                self._start()
            else:
                positions = self._tree.position_of[np.fromiter(changed, np.int64, len(changed))]
                self._rollup.update(positions, self._on_nodes(positions))
                self._mark = log.end
        return self._rollup.room


class Ground:
    def __init__(self, index: "Index", tree: Tree, empty: bool = False) -> None:
        self.index = index
        self.fleet = index.fleet
        self.tree = tree
        # As if every pod had left and no node were held.
        self.empty = empty
        self._rooms: dict[bytes, _Follower] = {}
        self._gangs: dict[bytes, Gang] = {}
        self._free: _Follower | None = None

    def gang(self, pod_sets: tuple[PodSet, ...]) -> Gang:
        return _recent(self._gangs, fingerprint(pod_sets), partial(gang_of, pod_sets, self.tree), _KEPT_GANGS)

    def left(self, resources: Mapping[str, int] | tuple[str, ...], at: Ints) -> dict[str, Ints]:
        column = self.fleet.capacity if self.empty else self.fleet.left
        slots = self.tree.slots[at]
        return {resource: column(resource)[slots] for resource in resources}

    def _open(self, slots: Ints) -> Bools:
        return self.fleet.ready[slots] if self.empty else self.fleet.ready[slots] > self.fleet.held[slots]

    def _passes(self, rules: tuple[Rules, ...], slots: Ints) -> Bools:
        passes: Bools = self.index.sieve(rules[0]).verdicts[slots] == 0
        return passes | self._passes(rules[1:], slots) if len(rules) > 1 else passes

    def alone(self, crew: Crew, depth: int, domains: Ints) -> Bools | None:
        """Which of these domains one_per limits to a single pod."""
        tree = self.tree
        keys = tuple(Rules((key,)) for key in crew.one_per if tree.depth_of.get(key, tree.leaf) <= depth)
        return self._passes(keys, tree.slots[tree.first[depth][domains]]) if keys else None

    def _trim(self, crew: Crew, depth: int, domains: Ints, room: Ints) -> Ints:
        if crew.one_per and (alone := self.alone(crew, depth, domains)) is not None:
            room = np.where(alone, np.minimum(room, 1), room)
        return room - room % crew.units[depth] if crew.units[depth] > 1 else room

    def _trimmer(self, crew: Crew) -> Trim | None:
        return partial(self._trim, crew) if crew.one_per or crew.sliced else None

    def on_nodes(self, crew: Crew, at: Ints, left: Left | None = None) -> Ints:
        """How many of the crew's pods each of these nodes takes."""
        left = left or self.left(crew.needs, at)
        slots = self.tree.slots[at]
        room = (self._open(slots) & self._passes(crew.rules, slots)) * _MOST_PER_NODE
        if crew.fence is not None:
            room *= crew.fence[at]
        for resource, amount in crew.needs.items():
            np.minimum(room, left[resource] // amount, out=room)
        return self._trim(crew, self.tree.leaf, at, np.maximum(room, 0, out=room))

    def room(self, crew: Crew, left: Left | None = None) -> list[Ints]:
        """How many of the crew's pods each domain takes, by depth: now, or given what is left at every position."""
        if left or crew.fence is not None:
            return Rollup(self.tree, self.on_nodes(crew, np.arange(len(self.tree)), left), self._trimmer(crew)).room

        def follow() -> _Follower:
            return _Follower(self.fleet, self.tree, partial(self.on_nodes, crew), self._trimmer(crew))

        return _recent(self._rooms, crew.kind(), follow, _KEPT_ROLLUPS).room()

    def _free_on_nodes(self, at: Ints) -> Ints:
        slots = self.tree.slots[at]
        gpus = self.fleet.capacity(GPU) if self.empty else self.fleet.left(GPU)
        return np.minimum(np.maximum(gpus[slots], 0), _MOST_PER_NODE) * self._open(slots)

    def free(self) -> list[Ints]:
        """The free GPUs of each domain, by depth, on nodes that take pods."""
        self._free = self._free or _Follower(self.fleet, self.tree, self._free_on_nodes, None)
        return self._free.room()


class Index:
    """Keeps the grounds and sieves that recent requests used."""

    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self._mark = fleet.relabelled.end
        self._trees: dict[tuple[str, ...], Tree] = {}
        self._grounds: dict[tuple[tuple[str, ...], bool], Ground] = {}
        self._sieves: dict[bytes, Sieve] = {}

    def sieve(self, rules: Rules) -> Sieve:
        sieve = _recent(self._sieves, fingerprint(rules), partial(Sieve, rules, self.fleet), _KEPT_SIEVES)
        sieve.catch_up()
        return sieve

    def ground(self, levels: tuple[str, ...], empty: bool = False) -> Ground:
        """The fleet must have at least one slot."""
        levels, fleet = levels or DEFAULT_LEVELS, self.fleet
        if self._mark != fleet.relabelled.end:
            changed = fleet.relabelled.since(self._mark)
            self._trees = {
                key: tree for key, tree in self._trees.items() if changed and all(map(tree.still_places, changed))
            }
            self._grounds.clear()
            self._mark = fleet.relabelled.end

        def make() -> Ground:
            tree = _recent(self._trees, levels, partial(Tree, levels, fleet.nodes, fleet.names), _KEPT_TREES)
            return Ground(self, tree, empty)

        return _recent(self._grounds, (levels, empty), make, 2 * _KEPT_TREES)
