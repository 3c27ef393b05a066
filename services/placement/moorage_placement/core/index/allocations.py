"""What one allocation takes from each of its nodes."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from struct import Struct

from moorage.model.accelerators import Accelerators
from moorage.model.matching import is_token_side, ports_clash
from moorage.model.placement import DEFAULT_RESTART_COST_MS, DEFAULT_UNSAVED_CAP_MS, Allocation
from moorage.model.validation import MAX_QUANTITY
from moorage.model.value import Resources

# A host port is a resource of which each node has one. No real resource's name has a control character.
PORT = "\0"
# More than any node has. Larger amounts are cut to this, so that sums stay within 64 bits.
MAX_AMOUNT = 2 * MAX_QUANTITY
# The capacity of one side of a token. Pods on that side take one share each, and a pod that clashes takes them all.
_SHARES = 1 << 20
COST_TERMS = 9
_KEPT_TABLES = 4
_COST_STRUCT = Struct(f"{COST_TERMS}q")


def port_capacity(resource: str) -> int:
    return _SHARES if is_token_side(resource[1:]) else 1


def ports_held(ports: Iterable[str], resource: str) -> int:
    return port_capacity(resource) if any(ports_clash(port, resource[1:]) for port in ports) else 0


def spread_groups(spec: Allocation) -> set[str]:
    return {each.spread_group for pod_set in spec.pod_sets for each in pod_set.preferences if each.spread_group}


class AllocationInfo:
    __slots__ = ("_rows", "cost_terms", "devices", "extra_ranks", "parts", "pod_sets", "spec", "spread_groups", "whole")

    def __init__(self, spec: Allocation, id_of: Callable[[str], int], accelerators: Accelerators) -> None:
        self.spec = spec
        # `parts.py` splits one with a `min_count` into its minimum and its extra slices. Each of those names the whole.
        self.parts: list[AllocationInfo] = []
        self.whole: AllocationInfo | None = None
        self.extra_ranks: Sequence[int] = ()
        # For each pod set: what one pod takes, its host ports, and its pods by node id.
        self.pod_sets: list[tuple[Resources, tuple[str, ...], dict[int, int]]] = []
        self.devices = milli_gpus = 0
        self.spread_groups: Iterable[str] = ()
        for pod_set, ranks in zip(spec.pod_sets, spec.ranks, strict=True):
            pods: dict[int, int] = {}
            for node_id in map(id_of, filter(None, ranks.nodes)):
                pods[node_id] = pods.get(node_id, 0) + 1
            self.pod_sets.append((pod_set.footprint(), pod_set.host_ports, pods))
            placed = sum(pods.values())
            self.devices += accelerators.devices(pod_set.requests) * placed
            milli_gpus += accelerators.milli_gpus(pod_set.requests) * placed
            if pod_set.preferences:
                self.spread_groups = spread_groups(spec)
        node_ids = self.node_ids()
        # What its eviction costs and where it lies, packed so that thousands of these join into one array at once.
        self.cost_terms = _COST_STRUCT.pack(
            min(self.devices, 1 << 30),
            min(milli_gpus, 1 << 36),
            spec.restart_cost_ms or DEFAULT_RESTART_COST_MS,
            spec.saved_at_ms,
            spec.unsaved_cap_ms or DEFAULT_UNSAVED_CAP_MS,
            spec.evictable_at_ms,
            spec.leaving,
            min(node_ids, default=0),
            max(node_ids, default=0),
        )
        self._rows: dict[tuple[str, ...], bytes] = {}

    def take_cost_of(self, whole: "AllocationInfo") -> None:
        terms = list(_COST_STRUCT.unpack(self.cost_terms))
        terms[1] = _COST_STRUCT.unpack(whole.cost_terms)[1]
        self.cost_terms = _COST_STRUCT.pack(*terms)

    def node_ids(self) -> list[int]:
        return [node_id for _, _, pods in self.pod_sets for node_id in pods]

    def use(self, resource: str) -> Iterator[tuple[int, int]]:
        """Pairs of node id and amount. A node comes once per pod set on it."""
        for footprint, ports, pods in self.pod_sets:
            if amount := ports_held(ports, resource) if resource[0] == PORT else footprint.get(resource):
                for node_id, count in pods.items():
                    yield node_id, amount if count == 1 else min(amount * count, MAX_AMOUNT)

    def rows(self, resources: tuple[str, ...]) -> bytes:
        """A table of 64-bit integers with one row per node: its id, then the use of each resource."""
        if resources not in self._rows:
            if len(self._rows) == _KEPT_TABLES:
                self._rows.clear()
            table = {node_id: [node_id] + [0] * len(resources) for node_id in self.node_ids()}
            for column, resource in enumerate(resources, 1):
                for node_id, amount in self.use(resource):
                    table[node_id][column] += amount
            self._rows[resources] = array("q", chain.from_iterable(table.values())).tobytes()
        return self._rows[resources]
