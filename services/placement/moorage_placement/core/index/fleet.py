"""The nodes and their tenants, with what is left of each resource as an array. A node's index is its slot."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from moorage.model.fleet import Node
from moorage.model.placement import Allocation
from moorage_placement.core.index.allocations import PLENTY, PORT, Tenant, port_capacity, ports_held
from moorage_placement.core.index.arrays import Ints

_NO_NODE = Node(not_ready=True)
_MAX_COLUMNS = 64


class Log:
    """The slots that changed, for readers that each remember how far they have read."""

    def __init__(self) -> None:
        self.end = 0
        self._dropped = 0
        self._slots: list[int] = []

    def add(self, slots: Iterable[int]) -> None:
        if len(self._slots) > 16_384:
            self._dropped += len(self._slots) - 4_096
            del self._slots[:-4_096]
        self._slots += slots
        self.end = self._dropped + len(self._slots)

    def since(self, mark: int) -> set[int] | None:
        """None if the reader is so far behind that it must start again."""
        return set(self._slots[mark - self._dropped :]) if mark >= self._dropped else None


def _capacity(node: Node, resource: str) -> int:
    return port_capacity(resource) if resource[0] == PORT else node.capacity(resource)


def _unmanaged(node: Node, resource: str) -> int:
    if resource[0] == PORT:
        return ports_held(node.unmanaged_ports, resource)
    return min(node.unmanaged.get(resource, 0), PLENTY)


class Fleet:
    def __init__(self) -> None:
        self.names: list[str] = []
        # A node that has left, or that only an allocation names, is a nameless node that is not ready.
        self.nodes: list[Node] = []
        self.slot_of: dict[str, int] = {}
        self.tenants: dict[str, Tenant] = {}
        self.groups: dict[str, dict[str, Tenant]] = {}
        self.spread_groups: dict[str, dict[str, Tenant]] = {}
        # The slots of the nodes that have a PreferNoSchedule taint.
        self.softly_tainted: set[int] = set()
        self.ready = np.zeros(0, bool)
        # Ready, and not held against the request at hand.
        self.open = np.zeros(0, bool)
        self.touched = Log()
        self.relabelled = Log()
        self.departures = 0
        # Built for a resource when a gang first asks for it. Below zero where a node is overcommitted.
        self._left: dict[str, Ints] = {}
        self._capacity: dict[str, Ints] = {}

    def _slot(self, name: str) -> int:
        slot = self.slot_of.get(name)
        if slot is None:
            slot = self.slot_of[name] = len(self.names)
            self.names.append(name)
            self.nodes.append(_NO_NODE)
            self.relabelled.add((slot,))
            if slot == len(self.ready):
                self._grow()
        return slot

    def _grow(self) -> None:
        more = (0, max(64, len(self.ready) // 2))
        self.ready, self.open = np.pad(self.ready, more), np.pad(self.open, more)
        self._left.clear()
        self._capacity.clear()

    def has(self, name: str) -> bool:
        return name in self.slot_of and self.nodes[self.slot_of[name]] is not _NO_NODE

    def set_node(self, name: str, node: Node = _NO_NODE) -> None:
        slot = self._slot(name)
        before, self.nodes[slot] = self.nodes[slot], node
        self.ready[slot] = self.open[slot] = not (node.cordoned or node.not_ready)
        for resource, left in self._left.items():
            capacity = self._capacity[resource][slot] = _capacity(node, resource)
            left[slot] += capacity - _capacity(before, resource) - _unmanaged(node, resource)
            left[slot] += _unmanaged(before, resource)
        self.touched.add((slot,))
        if (node.name, node.labels, node.taints) != (before.name, before.labels, before.taints):
            self.relabelled.add((slot,))
            self.softly_tainted.discard(slot)
            if any(taint.effect == "PreferNoSchedule" for taint in node.taints):
                self.softly_tainted.add(slot)

    def remove_node(self, name: str) -> None:
        if self.has(name):
            self.set_node(name)
            self.departures += 1

    def left(self, resource: str) -> Ints:
        if resource not in self._left:
            self._track(resource)
        return self._left[resource]

    def capacity(self, resource: str) -> Ints:
        if resource not in self._left:
            self._track(resource)
        return self._capacity[resource]

    def _track(self, resource: str) -> None:
        if len(self._left) >= _MAX_COLUMNS:
            self._left.clear()
            self._capacity.clear()
        default = _capacity(_NO_NODE, resource)
        capacity = [node.allocatable.get(resource, default) for node in self.nodes]
        capacity += [default] * (len(self.ready) - len(self.nodes))
        left = capacity.copy()
        for slot, node in enumerate(self.nodes):
            if node.unmanaged or node.unmanaged_ports:
                left[slot] -= _unmanaged(node, resource)
        for tenant in self.tenants.values():
            for slot, amount in tenant.use(resource):
                left[slot] -= amount
        self._capacity[resource], self._left[resource] = np.array(capacity, np.int64), np.array(left, np.int64)

    def tenant(self, allocation: Allocation) -> Tenant:
        return Tenant(allocation, self._slot)

    def add(self, tenant: Tenant) -> None:
        held = tenant.allocation
        self.remove(held.id)
        self.tenants[held.id] = tenant
        for group in held.groups:
            self.groups.setdefault(group, {})[held.id] = tenant
        for group in tenant.spread_groups:
            self.spread_groups.setdefault(group, {})[held.id] = tenant
        self._count(tenant, -1)

    def remove(self, allocation_id: str) -> Tenant | None:
        tenant = self.tenants.pop(allocation_id, None)
        if tenant:
            for group in set(tenant.allocation.groups):
                del self.groups[group][allocation_id]
                if not self.groups[group]:
                    del self.groups[group]
            for group in tenant.spread_groups:
                del self.spread_groups[group][allocation_id]
                if not self.spread_groups[group]:
                    del self.spread_groups[group]
            self._count(tenant, +1)
        return tenant

    def _count(self, tenant: Tenant, sign: int) -> None:
        for resource, left in self._left.items():
            # Changing one cell through a memoryview takes a third of the time that it takes through numpy.
            cells = left.data
            for slot, amount in tenant.use(resource):
                cells[slot] += sign * amount
        self.touched.add(tenant.slots())

    @contextmanager
    def supposing(self, gone: Iterable[Tenant] = (), come: Iterable[Tenant] = ()) -> Iterator[None]:
        """Inside the block, these tenants have gone and come."""
        changes = [*((tenant, +1) for tenant in gone), *((tenant, -1) for tenant in come)]
        for tenant, sign in changes:
            self._swap(tenant, sign)
        try:
            yield
        finally:
            for tenant, sign in reversed(changes):
                self._swap(tenant, -sign)

    def _swap(self, tenant: Tenant, sign: int) -> None:
        if sign > 0:
            self.remove(tenant.allocation.id)
        else:
            self.add(tenant)

    def hold(self, names: Iterable[str], held: bool) -> None:
        slots = [self.slot_of[name] for name in names if name in self.slot_of]
        self.open[slots] = False if held else self.ready[slots]
        self.touched.add(slots)
