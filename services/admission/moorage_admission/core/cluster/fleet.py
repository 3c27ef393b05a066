"""Admission's view of the nodes, and of what is allocated on them."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from moorage.model.accelerators import DEFAULT_ACCELERATORS, Accelerators
from moorage.model.fleet import PODS, Node, Ranks, Taint
from moorage.model.placement import Allocation
from moorage.model.sizes import index_with_minimum
from moorage.model.topologies import counted_labels, recognised_levels
from moorage.model.value import Resources, count, replace
from moorage_admission.core.cluster.allocations import NOWHERE
from moorage_admission.core.cluster.stranding import NodeShape, shape_of

_KEPT_LABELS = 64
_NOTHING: Resources = {}
_SUSPECT = Taint("moorage.dev/suspect", "", "PreferNoSchedule")


def pods_by_node(ranks: Ranks) -> Mapping[str, int]:
    once = dict.fromkeys(ranks.nodes, 1)
    return once if len(once) == len(ranks.nodes) else Counter(ranks.nodes)


class ChangeLog(NamedTuple):
    nodes: dict[str, None]
    # Each with what it was before it first changed.
    allocations: dict[str, Allocation | None]


class Fleet:
    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.allocations: dict[str, Allocation] = {}
        # By node name. A node that has left stays here for as long as an allocation names it.
        self.used: dict[str, Resources] = {}
        self.ports: dict[str, list[str]] = {}
        self.allocations_on: dict[str, set[str]] = {}
        # Nodes that take nothing more, as they are being drained or are in quarantine.
        self.closed: set[str] = set()
        # Nodes on which pods have failed, and that placement is to use only if no other is as good.
        self._suspect: set[str] = set()
        self.accelerators = DEFAULT_ACCELERATORS
        # Of the nodes with accelerators: each one's shape, and how many have each shape and each accelerator.
        self.shape_of: dict[str, NodeShape] = {}
        self.shapes: Counter[NodeShape] = Counter()
        self.accelerator_nodes: Counter[str] = Counter()
        # For each label that is known to describe the network: how many nodes have it.
        self._nodes_by_level: dict[str, int] = {}
        self._levels: tuple[str, ...] = ()
        self.free_milli_gpus = 0
        self.total_milli_gpus = 0
        # Rises with each change after which placement could answer a request differently.
        self.changes = 0
        self._names_in_order: list[str] | None = None
        # For the label keys that have been asked about: how many nodes with accelerators have each set of values.
        self._label_values: dict[tuple[str, ...], dict[tuple[str | None, ...], int]] = {}
        # One for each replica of the fleet that placement keeps.
        self.change_logs: list[ChangeLog] = []

    def note_change(self) -> None:
        self.changes += 1

    def names_in_order(self) -> list[str]:
        self._names_in_order = self._names_in_order or sorted(self.nodes)
        return self._names_in_order

    def levels(self) -> tuple[str, ...]:
        """The topology that the nodes' labels show."""
        self._levels = self._levels or recognised_levels(self._nodes_by_level)
        return self._levels

    def groups_by_labels(self, keys: tuple[str, ...]) -> int:
        """Into how many groups the values of these labels divide the nodes with accelerators."""
        if keys not in self._label_values:
            if len(self._label_values) == _KEPT_LABELS:
                self._label_values.clear()
            self._label_values[keys] = Counter(tuple(map(self.nodes[each].labels.get, keys)) for each in self.shape_of)
        return len(self._label_values[keys])

    def nodes_with(self, key: str) -> int:
        """How many nodes with accelerators have this label."""
        self.groups_by_labels((key,))
        return len(self.shape_of) - self._label_values[key,].get((None,), 0)

    def _count_labels(self, name: str, sign: int) -> None:
        for level in counted_labels(self.nodes[name]) if name in self.nodes else ():
            count(self._nodes_by_level, level, sign)
            self._levels = ()
        for keys, values in self._label_values.items() if name in self.shape_of else ():
            count(values, tuple(map(self.nodes[name].labels.get, keys)), sign)

    def left(self, node: Node, resource: str) -> int:
        """Below zero where a node is overcommitted."""
        used = self.used.get(node.name, _NOTHING).get(resource, 0)
        return node.capacity(resource) - node.unmanaged.get(resource, 0) - used

    def free(self, node: Node) -> Resources:
        return {resource: max(0, self.left(node, resource)) for resource in (*node.allocatable, PODS)}

    def label_values(self, key: str, names: Iterable[str]) -> set[str]:
        """Those that these nodes have, as far as they exist."""
        return {node.labels[key] for node in map(self.nodes.get, names) if node and key in node.labels}

    def takes_pods(self, name: str) -> bool:
        node = self.nodes.get(name)
        return node is not None and not (node.cordoned or node.not_ready or name in self.closed)

    def usable_milli_gpus(self, name: str) -> int:
        if not self.takes_pods(name):
            return 0
        node, worth = self.nodes[name], self.accelerators.worth
        return sum([max(0, self.left(node, each)) * worth(each) for each in node.allocatable if worth(each)])

    def _count_node(self, name: str, sign: int) -> None:
        if self.takes_pods(name):
            self.free_milli_gpus += sign * self.usable_milli_gpus(name)
            self.total_milli_gpus += sign * self.shape_of[name].milli_gpus if name in self.shape_of else 0

    def _set_shape(self, name: str, node: Node | None) -> None:
        before, after = self.shape_of.pop(name, None), shape_of(node, self.accelerators) if node else None
        if after:
            self.shape_of[name] = after
        for shape, sign in ((before, -1), (after, +1)) if before != after else ():
            if shape:
                count(self.shapes, shape, sign)
                for resource in shape.accelerators:
                    count(self.accelerator_nodes, resource, sign)

    def set_accelerators(self, accelerators: Accelerators) -> None:
        if accelerators == self.accelerators:
            return
        self.accelerators = accelerators
        self.free_milli_gpus = self.total_milli_gpus = 0
        self._label_values.clear()
        for name, node in self.nodes.items():
            self._set_shape(name, node)
            self._count_node(name, +1)

    def set_node(self, name: str, node: Node | None, closed: bool = False, suspect: bool = False) -> None:
        self._count_node(name, -1)
        self._count_labels(name, -1)
        if not (node and name in self.nodes):
            self._names_in_order = None
        self._set_shape(name, node)
        if node:
            self.nodes[name] = node
        else:
            del self.nodes[name]
        (self.closed.add if closed else self.closed.discard)(name)
        (self._suspect.add if suspect else self._suspect.discard)(name)
        self._count_node(name, +1)
        self._count_labels(name, +1)
        for each in self.change_logs:
            each.nodes[name] = None

    def as_sent(self, name: str) -> Node:
        node = self.nodes[name]
        if name in self.closed:
            return replace(node, cordoned=True)
        return replace(node, taints=(*node.taints, _SUSPECT)) if name in self._suspect else node

    def set_allocation(self, uid: str, allocation: Allocation | None) -> None:
        before = self.allocations.get(uid)
        if allocation == before:
            return
        if not (before and allocation and (before.ranks, before.pod_sets) == (allocation.ranks, allocation.pod_sets)):
            if before:
                self._count(before, -1)
            if allocation:
                self._count(allocation, +1)
        if allocation:
            self.allocations[uid] = allocation
        else:
            del self.allocations[uid]
        for each in self.change_logs:
            each.allocations.setdefault(uid, before)

    @contextmanager
    def without(self, uids: Collection[str], parts: Collection[Allocation] = ()) -> Iterator[None]:
        """Inside the block, the nodes are as if these allocations, and these parts of others, had left."""
        gone = [*map(self.allocations.__getitem__, uids), *parts]
        for each in gone:
            self._count(each, -1)
        try:
            yield
        finally:
            for each in gone:
                self._count(each, +1)

    def minimums_on(self, name: str) -> Iterator[str]:
        """The allocations on a node that could not leave it by shrinking."""
        for uid in self.allocations_on.get(name, ()):
            held = self.allocations[uid]
            pairs = zip(held.pod_sets, held.ranks, strict=True)
            if index_with_minimum(held.pod_sets) is None or any(
                name in ranks.nodes[: each.min_count or None] for each, ranks in pairs
            ):
                yield uid

    def _count(self, allocation: Allocation, sign: int) -> None:
        worth = self.accelerators.worth
        for pod_set, ranks in zip(allocation.pod_sets, allocation.ranks, strict=True):
            footprint = pod_set.footprint().items()
            devices = [(resource, amount, worth(resource)) for resource, amount in footprint if worth(resource)]
            for name, pods in pods_by_node(ranks).items():
                if not name or name == NOWHERE:
                    continue
                if name not in self.used:
                    self.used[name], self.allocations_on[name] = {}, set()
                used, node, change = self.used[name], self.nodes.get(name), sign * pods
                if devices and node and not (node.cordoned or node.not_ready or name in self.closed):
                    for resource, amount, each in devices:
                        left = node.allocatable.get(resource, 0) - node.unmanaged.get(resource, 0)
                        left -= used.get(resource, 0)
                        self.free_milli_gpus += (max(0, left - change * amount) - max(0, left)) * each
                for resource, amount in footprint:
                    used[resource] = used.get(resource, 0) + change * amount
                if sign > 0:
                    self.allocations_on[name].add(allocation.id)
                elif used[PODS]:
                    self.allocations_on[name].discard(allocation.id)
                else:
                    del self.used[name], self.allocations_on[name]
                if pod_set.host_ports:
                    self._count_ports(name, pod_set.host_ports * pods, sign)

    def _count_ports(self, name: str, ports: tuple[str, ...], sign: int) -> None:
        held = self.ports.setdefault(name, [])
        if sign > 0:
            held += ports
            return
        for port in ports:
            held.remove(port)
        if not held:
            del self.ports[name]
