"""A fleet seen through one topology: what each node and domain has room for.

Everything here is computed once and then follows the fleet's logs, so a request pays for what changed since a
request like it, and not for the size of the fleet.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

import numpy as np

from moorage.model.fleet import DEFAULT_LEVELS, PodSet, Toleration
from moorage.model.value import fingerprint
from moorage_placement.core.index.arrays import Bools, Ints
from moorage_placement.core.index.domain_capacity import Rollup, Trim
from moorage_placement.core.index.filters import Rules, Sieve
from moorage_placement.core.index.fleet import Fleet
from moorage_placement.core.index.free_gpus import MOST_PER_NODE, FreeGpus
from moorage_placement.core.index.gang import Crew, Gang, gang_of
from moorage_placement.core.index.topology import Tree

K = TypeVar("K")
V = TypeVar("V")

# What is left of each resource at some positions.
Left = Mapping[str, Ints]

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
        self._lenient: dict[Crew, bool] = {}
        self._gangs: dict[bytes, Gang] = {}
        self._free: FreeGpus | None = None
        self._label_codes: dict[str, Ints] = {}

    def gang(self, pod_sets: tuple[PodSet, ...]) -> Gang:
        return _recent(self._gangs, fingerprint(pod_sets), partial(gang_of, pod_sets, self.tree), _KEPT_GANGS)

    def left(self, resources: Mapping[str, int] | tuple[str, ...], at: Ints) -> dict[str, Ints]:
        column = self.fleet.capacity if self.empty else self.fleet.left
        slots = self.tree.slots[at]
        return {resource: column(resource)[slots] for resource in resources}

    def label_codes(self, key: str) -> Ints:
        """By position, a number that is equal for nodes with the same value of a label. It is 0 without the label."""

        def number() -> Ints:
            code_of: dict[str | None, int] = {None: 0}
            codes = [code_of.setdefault(node.labels.get(key), len(code_of)) for node in self.fleet.nodes]
            return np.array(codes, np.int64)[self.tree.slots]

        return _recent(self._label_codes, key, number, _KEPT_ROLLUPS)

    def allows_all(self, crew: Crew) -> bool:
        if crew not in self._lenient:
            if len(self._lenient) > _KEPT_GANGS:
                self._lenient.clear()
            self._lenient[crew] = crew.fence is None and any(
                len(self.index.sieve(each).number_of) == 1 for each in crew.rules
            )
        return self._lenient[crew]

    def allowed(self, crew: Crew, at: Ints) -> Ints:
        """Those of some positions that the crew's rules allow."""
        return at if self.allows_all(crew) else at.compress(self._passes(crew.rules, self.tree.slots[at]))

    def on_node(self, crew: Crew, position: int) -> int:
        """How many pods of a plain crew one allowed node takes."""
        fleet, slot = self.fleet, self.tree.slots.item(position)
        if not (fleet.ready if self.empty else fleet.open)[slot]:
            return 0
        column = fleet.capacity if self.empty else fleet.left
        return max(0, min([column(resource).item(slot) // amount for resource, amount in crew.needs.items()]))

    def _passes(self, rules: tuple[Rules, ...], slots: Ints) -> Bools:
        passes: Bools = self.index.sieve(rules[0]).verdicts[slots] == 0
        return passes | self._passes(rules[1:], slots) if len(rules) > 1 else passes

    def alone(self, crew: Crew, depth: int, domains: Ints) -> Bools | None:
        """Which of these domains one_per limits to a single pod."""
        tree = self.tree
        decided_here = (key for key in crew.one_per if tree.depth_of.get(key, tree.leaf) <= depth)
        keys = tuple(Rules((key,), tolerations=(Toleration(operator="Exists"),)) for key in decided_here)
        return self._passes(keys, tree.slots[tree.first[depth][domains]]) if keys else None

    def _trim(self, crew: Crew, depth: int, domains: Ints, room: Ints) -> Ints:
        if crew.one_per and (alone := self.alone(crew, depth, domains)) is not None:
            room = np.where(alone, np.minimum(room, 1), room)
        return room - room % crew.units[depth] if crew.units[depth] > 1 else room

    def _trimmer(self, crew: Crew) -> Trim | None:
        return partial(self._trim, crew) if crew.one_per or crew.sliced else None

    def on_nodes(self, crew: Crew, at: Ints, left: Left | None = None) -> Ints:
        """How many of the crew's pods each of these nodes takes."""
        fleet, slots = self.fleet, self.tree.slots[at]
        usable = (fleet.ready if self.empty else fleet.open)[slots]
        if not self.allows_all(crew):
            usable &= self._passes(crew.rules, slots)
            if crew.fence is not None:
                usable &= crew.fence[at]
        room = usable * MOST_PER_NODE
        column = fleet.capacity if self.empty else fleet.left
        for resource, amount in crew.needs.items():
            amounts = left[resource] if left else column(resource)[slots]
            np.minimum(room, amounts // amount if amount > 1 else amounts, out=room)
        return self._trim(crew, self.tree.leaf, at, np.maximum(room, 0, out=room))

    def room(self, crew: Crew, left: Left | None = None) -> list[Ints]:
        """How many of the crew's pods each domain takes, by depth: now, or given what is left at every position."""
        if left or crew.fence is not None:
            return Rollup(self.tree, self.on_nodes(crew, np.arange(len(self.tree)), left), self._trimmer(crew)).room

        kind = fingerprint((crew.needs, self.allows_all(crew) or crew.rules, crew.units, crew.one_per))

        def follow() -> _Follower:
            return _Follower(self.fleet, self.tree, partial(self.on_nodes, crew), self._trimmer(crew))

        return _recent(self._rooms, kind, follow, _KEPT_ROLLUPS).room()

    def gpus(self) -> FreeGpus:
        free = self._free = self._free or FreeGpus(self.fleet, self.tree, self.empty)
        free.catch_up()
        return free

    def free(self) -> list[Ints]:
        """The free GPUs of each domain, by depth, on nodes that take pods."""
        return self.gpus().by_depth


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
