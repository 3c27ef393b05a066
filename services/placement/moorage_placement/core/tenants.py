"""What one allocation takes from each of its nodes."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from moorage.model.fleet import GPU
from moorage.model.matching import ports_clash
from moorage.model.placement import DEFAULT_RESTART_COST_MS, DEFAULT_UNSAVED_CAP_MS, Allocation
from moorage.model.validation import MAX_QUANTITY

# A host port is a resource of which each node has one. No real resource's name has a control character.
PORT = "\0"
# More than any node has. Larger amounts are cut to this, so that sums stay within 64 bits.
PLENTY = 2 * MAX_QUANTITY


def ports_held(ports: Iterable[str], resource: str) -> int:
    return int(any(ports_clash(port, resource[1:]) for port in ports))


class Tenant:
    __slots__ = ("_rows", "_rows_of", "allocation", "gpus", "seats")

    def __init__(self, allocation: Allocation, slot_of: Callable[[str], int]) -> None:
        self.allocation = allocation
        self.seats = [
            (pod_set.footprint(), pod_set.host_ports, Counter(map(slot_of, filter(None, ranks.nodes))))
            for pod_set, ranks in zip(allocation.pod_sets, allocation.ranks, strict=True)
        ]
        self.gpus = sum(footprint.get(GPU, 0) * pods.total() for footprint, _, pods in self.seats)
        self._rows_of: tuple[str, ...] = ()
        self._rows: list[int] = []

    def slots(self) -> Iterator[int]:
        for _, _, pods in self.seats:
            yield from pods

    def use(self, resource: str) -> Iterator[tuple[int, int]]:
        """Pairs of slot and amount. A slot comes once per pod set on it."""
        for footprint, ports, pods in self.seats:
            if amount := ports_held(ports, resource) if resource[0] == PORT else footprint.get(resource):
                for slot, count in pods.items():
                    yield slot, min(amount * count, PLENTY)

    def rows(self, resources: tuple[str, ...]) -> list[int]:
        """A flat table with one row per node: its slot, then the use of each resource."""
        if resources != self._rows_of:
            table = {slot: [slot] + [0] * len(resources) for slot in self.slots()}
            for column, resource in enumerate(resources, 1):
                for slot, amount in self.use(resource):
                    table[slot][column] += amount
            self._rows_of, self._rows = resources, [cell for row in table.values() for cell in row]
        return self._rows

    def lost_gpu_seconds(self, now_ms: int) -> int:
        held = self.allocation
        if held.leaving:
            return 0
        lost_ms = held.restart_cost_ms or DEFAULT_RESTART_COST_MS
        if 0 < held.saved_at_ms < now_ms:
            lost_ms += min(now_ms - held.saved_at_ms, held.unsaved_cap_ms or DEFAULT_UNSAVED_CAP_MS)
        return min(self.gpus * -(-lost_ms // 1000), 1 << 40)
