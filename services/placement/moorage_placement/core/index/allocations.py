"""What one allocation takes from each of its nodes."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from struct import Struct

from moorage.model.fleet import GPU
from moorage.model.matching import is_token_side, ports_clash
from moorage.model.placement import DEFAULT_RESTART_COST_MS, DEFAULT_UNSAVED_CAP_MS, Allocation
from moorage.model.validation import MAX_QUANTITY
from moorage.model.value import Resources

# A host port is a resource of which each node has one. No real resource's name has a control character.
PORT = "\0"
# More than any node has. Larger amounts are cut to this, so that sums stay within 64 bits.
PLENTY = 2 * MAX_QUANTITY
# Of one side of a token a node has enough for all its pods, and a pod that clashes with that side takes it all.
_SHARES = 1 << 20
TERMS = 8
_TERMS = Struct(f"{TERMS}q")


def port_capacity(resource: str) -> int:
    return _SHARES if is_token_side(resource[1:]) else 1


def ports_held(ports: Iterable[str], resource: str) -> int:
    return port_capacity(resource) if any(ports_clash(port, resource[1:]) for port in ports) else 0


def spread_groups(allocation: Allocation) -> set[str]:
    return {each.spread_group for pod_set in allocation.pod_sets for each in pod_set.preferences if each.spread_group}


class Tenant:
    __slots__ = ("_rows", "_rows_of", "allocation", "gpus", "seats", "spread_groups", "terms")

    def __init__(self, allocation: Allocation, slot_of: Callable[[str], int]) -> None:
        self.allocation = allocation
        self.seats: list[tuple[Resources, tuple[str, ...], dict[int, int]]] = []
        self.gpus = 0
        self.spread_groups: Iterable[str] = ()
        for pod_set, ranks in zip(allocation.pod_sets, allocation.ranks, strict=True):
            pods: dict[int, int] = {}
            for slot in map(slot_of, filter(None, ranks.nodes)):
                pods[slot] = pods.get(slot, 0) + 1
            self.seats.append((pod_set.footprint(), pod_set.host_ports, pods))
            self.gpus += pod_set.requests.get(GPU, 0) * sum(pods.values())
            if pod_set.preferences:
                self.spread_groups = spread_groups(allocation)
        slots = self.slots()
        # What its eviction costs and where it lies, packed so that thousands of these join into one array at once.
        self.terms = _TERMS.pack(
            min(self.gpus, 1 << 30),
            allocation.restart_cost_ms or DEFAULT_RESTART_COST_MS,
            allocation.saved_at_ms,
            allocation.unsaved_cap_ms or DEFAULT_UNSAVED_CAP_MS,
            allocation.evictable_at_ms,
            allocation.leaving,
            min(slots, default=0),
            max(slots, default=0),
        )
        self._rows_of: tuple[str, ...] = ()
        self._rows = b""

    def slots(self) -> list[int]:
        return [slot for _, _, pods in self.seats for slot in pods]

    def use(self, resource: str) -> Iterator[tuple[int, int]]:
        """Pairs of slot and amount. A slot comes once per pod set on it."""
        for footprint, ports, pods in self.seats:
            if amount := ports_held(ports, resource) if resource[0] == PORT else footprint.get(resource):
                for slot, count in pods.items():
                    yield slot, amount if count == 1 else min(amount * count, PLENTY)

    def rows(self, resources: tuple[str, ...]) -> bytes:
        """A table of 64-bit integers with one row per node: its slot, then the use of each resource."""
        if resources != self._rows_of:
            table = {slot: [slot] + [0] * len(resources) for slot in self.slots()}
            for column, resource in enumerate(resources, 1):
                for slot, amount in self.use(resource):
                    table[slot][column] += amount
            self._rows_of, self._rows = resources, array("q", chain.from_iterable(table.values())).tobytes()
        return self._rows
