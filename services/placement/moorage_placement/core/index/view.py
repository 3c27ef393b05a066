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
from moorage_placement.core.index.domain_capacity import DomainCapacity, Trim
from moorage_placement.core.index.filters import NodeFilter, NodeRules
from moorage_placement.core.index.fleet import Fleet
from moorage_placement.core.index.free_gpus import MOST_PER_NODE, FreeGpus
from moorage_placement.core.index.gang import Gang, PodSetInfo, gang_of
from moorage_placement.core.index.topology import Tree

K = TypeVar("K")
V = TypeVar("V")

# What is left of each resource at some positions.
Left = Mapping[str, Ints]

_KEPT_TREES = 8
_KEPT_FILTERS = 128
_KEPT_CAPACITIES = 64
_KEPT_GANGS = 1_024


def _lru_get(cache: dict[K, V], key: K, make: Callable[[], V], limit: int) -> V:
    value = cache[key] = cache.pop(key) if key in cache else make()
    if len(cache) > limit:
        del cache[next(iter(cache))]
    return value


class _LiveCapacity:
    """A DomainCapacity that catches up from the fleet's change log whenever it is read."""

    def __init__(self, fleet: Fleet, tree: Tree, on_nodes: Callable[[Ints], Ints], trim: Trim | None) -> None:
        self._fleet, self._tree, self._on_nodes, self._trim = fleet, tree, on_nodes, trim
        self._start()

    def _start(self) -> None:
        self._cursor = self._fleet.touched.end
        self._capacity = DomainCapacity(self._tree, self._on_nodes(np.arange(len(self._tree))), self._trim)

    def room(self) -> list[Ints]:
        log = self._fleet.touched
        if self._cursor != log.end:
            changed = log.since(self._cursor)
            if changed is None:
                self._start()
            else:
                positions = self._tree.position_of[np.fromiter(changed, np.int64, len(changed))]
                self._capacity.update(positions, self._on_nodes(positions))
                self._cursor = log.end
        return self._capacity.room


class View:
    def __init__(self, cache: "ViewCache", tree: Tree, empty: bool = False) -> None:
        self.cache = cache
        self.fleet = cache.fleet
        self.tree = tree
        # As if every pod had left and no node were held.
        self.empty = empty
        self._rooms: dict[bytes, _LiveCapacity] = {}
        self._allows_all: dict[PodSetInfo, bool] = {}
        self._gangs: dict[bytes, Gang] = {}
        self._free: FreeGpus | None = None
        self._label_codes: dict[str, Ints] = {}

    def gang(self, specs: tuple[PodSet, ...]) -> Gang:
        make = partial(gang_of, specs, self.tree, self.fleet.accelerators)
        return _lru_get(self._gangs, fingerprint(specs), make, _KEPT_GANGS)

    def left(self, resources: Mapping[str, int] | tuple[str, ...], at: Ints) -> dict[str, Ints]:
        column = self.fleet.capacity if self.empty else self.fleet.left
        node_ids = self.tree.node_ids[at]
        return {resource: column(resource)[node_ids] for resource in resources}

    def label_codes(self, key: str) -> Ints:
        """By position, a number that is equal for nodes with the same value of a label. It is 0 without the label."""

        def number() -> Ints:
            code_of: dict[str | None, int] = {None: 0}
            codes = [code_of.setdefault(node.labels.get(key), len(code_of)) for node in self.fleet.nodes]
            return np.array(codes, np.int64)[self.tree.node_ids]

        return _lru_get(self._label_codes, key, number, _KEPT_CAPACITIES)

    def allows_all(self, pod_set: PodSetInfo) -> bool:
        if pod_set not in self._allows_all:
            if len(self._allows_all) > _KEPT_GANGS:
                self._allows_all.clear()
            self._allows_all[pod_set] = pod_set.mask is None and any(
                len(self.cache.node_filter(each).code_of) == 1 for each in pod_set.rules
            )
        return self._allows_all[pod_set]

    def allowed(self, pod_set: PodSetInfo, at: Ints) -> Ints:
        """Those of some positions that the pod set's rules allow."""
        return at if self.allows_all(pod_set) else at.compress(self._passes(pod_set.rules, self.tree.node_ids[at]))

    def room_on_node(self, pod_set: PodSetInfo, position: int) -> int:
        """How many pods one allowed node takes, for a pod set without slices, one_per or a mask."""
        fleet, node_id = self.fleet, self.tree.node_ids.item(position)
        if not (fleet.ready if self.empty else fleet.open)[node_id]:
            return 0
        column = fleet.capacity if self.empty else fleet.left
        return max(0, min([column(resource).item(node_id) // amount for resource, amount in pod_set.needs.items()]))

    def _passes(self, rules: tuple[NodeRules, ...], node_ids: Ints) -> Bools:
        passes: Bools = self.cache.node_filter(rules[0]).codes[node_ids] == 0
        return passes | self._passes(rules[1:], node_ids) if len(rules) > 1 else passes

    def limited_to_one(self, pod_set: PodSetInfo, depth: int, domains: Ints) -> Bools | None:
        """Which of these domains one_per limits to a single pod."""
        tree = self.tree
        decided_here = (key for key in pod_set.one_per if tree.depth_of.get(key, tree.leaf) <= depth)
        keys = tuple(NodeRules((key,), tolerations=(Toleration(operator="Exists"),)) for key in decided_here)
        return self._passes(keys, tree.node_ids[tree.starts[depth][domains]]) if keys else None

    def _trim(self, pod_set: PodSetInfo, depth: int, domains: Ints, room: Ints) -> Ints:
        """Cuts the room of some domains to what one_per and whole slices allow."""
        if pod_set.one_per and (alone := self.limited_to_one(pod_set, depth, domains)) is not None:
            room = np.where(alone, np.minimum(room, 1), room)
        if depth in pod_set.one_slice_at:
            room = np.minimum(room, pod_set.units[depth])
        return room - room % pod_set.units[depth] if pod_set.units[depth] > 1 else room

    def _trimmer(self, pod_set: PodSetInfo) -> Trim | None:
        return partial(self._trim, pod_set) if pod_set.one_per or pod_set.sliced else None

    def room_on_nodes(self, pod_set: PodSetInfo, at: Ints, left: Left | None = None) -> Ints:
        """How many pods each of these nodes takes."""
        fleet, node_ids = self.fleet, self.tree.node_ids[at]
        usable = (fleet.ready if self.empty else fleet.open)[node_ids]
        if not self.allows_all(pod_set):
            usable &= self._passes(pod_set.rules, node_ids)
            if pod_set.mask is not None:
                usable &= pod_set.mask[at]
        room = usable * MOST_PER_NODE
        column = fleet.capacity if self.empty else fleet.left
        for resource, amount in pod_set.needs.items():
            amounts = left[resource] if left else column(resource)[node_ids]
            np.minimum(room, amounts // amount if amount > 1 else amounts, out=room)
        return self._trim(pod_set, self.tree.leaf, at, np.maximum(room, 0, out=room))

    def room(self, pod_set: PodSetInfo, left: Left | None = None) -> list[Ints]:
        """How many pods each domain takes, by depth: now, or given what is left at every position."""
        if left or pod_set.mask is not None:
            on_nodes = self.room_on_nodes(pod_set, np.arange(len(self.tree)), left)
            return DomainCapacity(self.tree, on_nodes, self._trimmer(pod_set)).room

        limits = pod_set.units, pod_set.one_per, pod_set.one_slice_at
        key = fingerprint((pod_set.needs, self.allows_all(pod_set) or pod_set.rules, limits))

        def follow() -> _LiveCapacity:
            return _LiveCapacity(self.fleet, self.tree, partial(self.room_on_nodes, pod_set), self._trimmer(pod_set))

        return _lru_get(self._rooms, key, follow, _KEPT_CAPACITIES).room()

    def gpus(self) -> FreeGpus:
        free = self._free = self._free or FreeGpus(self.fleet, self.tree, self.empty)
        free.catch_up()
        return free

    def free(self) -> list[Ints]:
        """The free GPUs of each domain, by depth, on nodes that take pods."""
        return self.gpus().by_depth


class ViewCache:
    """Keeps the views and node filters that recent requests used."""

    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self._cursor = fleet.relabelled.end
        self._trees: dict[tuple[str, ...], Tree] = {}
        self._views: dict[tuple[tuple[str, ...], bool], View] = {}
        self._filters: dict[bytes, NodeFilter] = {}

    def node_filter(self, rules: NodeRules) -> NodeFilter:
        node_filter = _lru_get(self._filters, fingerprint(rules), partial(NodeFilter, rules, self.fleet), _KEPT_FILTERS)
        node_filter.catch_up()
        return node_filter

    def view(self, levels: tuple[str, ...], empty: bool = False) -> View:
        """The fleet must know of at least one node."""
        levels, fleet = levels or DEFAULT_LEVELS, self.fleet
        if self._cursor != fleet.relabelled.end:
            changed = fleet.relabelled.since(self._cursor)
            self._trees = {
                key: tree for key, tree in self._trees.items() if changed and all(map(tree.is_current, changed))
            }
            self._views.clear()
            self._cursor = fleet.relabelled.end

        def make() -> View:
            tree = _lru_get(self._trees, levels, partial(Tree, levels, fleet.nodes, fleet.names), _KEPT_TREES)
            return View(self, tree, empty)

        return _lru_get(self._views, (levels, empty), make, 2 * _KEPT_TREES)
