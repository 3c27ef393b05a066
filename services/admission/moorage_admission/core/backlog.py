"""Keeps waiting workloads so that finding the next one costs what changed, not what waits.

Workloads that would get the same answer share a bucket. A bucket that cannot start waits at gates. A gate opens when
its gauge, such as a queue's free quota, reaches the level that the bucket needs. Only buckets at open gates are tried.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from sortedcontainers import SortedDict, SortedList

from moorage.model.workload import Wait
from moorage_admission.core.flavors import Option
from moorage_admission.core.tree import Branch, Slot


class Signal(Enum):
    # Always open: the gate of buckets that have not been tried.
    READY = auto()
    # Rises when anything leaves a node. Its level is the fleet's free GPUs.
    ROOM = auto()
    # Rises when a node joins or changes.
    NODES = auto()
    CLOCK = auto()


Gauge = Signal | tuple[Branch, Slot]


class Obstacle(NamedTuple):
    """Names a gate. The tag keeps apart buckets that need the same level but may still get different answers."""

    gauge: Gauge
    level: int = 0
    tag: bytes = b""


class Ticket(NamedTuple):
    """A workload's place in line. The lowest goes first."""

    minus_priority: int
    queued_at_ms: int
    # Orders a batch, whose members all have the same time.
    arrival: int
    uid: str


class Bucket:
    """Waiting workloads of one queue, priority and shape."""

    def __init__(self, key: Hashable, branch: Branch, holder: Branch, options: tuple[Option, ...]) -> None:
        self.key = key
        self.branch = branch
        self.holder = holder
        self.options = options
        self.tickets: SortedList[Ticket] = SortedList()
        self.gates: tuple[Gate, ...] = ()
        self.wait: Wait | None = None
        # Members whose stored status gives no reason yet.
        self.untold: dict[str, None] = {}


class Gate:
    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle
        # The first ticket of each bucket that waits here.
        self.heads: SortedList[Ticket] = SortedList()


_READY = Obstacle(Signal.READY)


class Backlog:
    def __init__(self, read: Callable[[Gauge], int]) -> None:
        self._read = read
        self.buckets: dict[Hashable, Bucket] = {}
        self._filed: dict[str, tuple[Bucket, Ticket]] = {}
        self._gates: dict[Gauge, SortedDict[tuple[int, bytes], Gate]] = {}
        self._open: dict[Gate, None] = {}

    def __len__(self) -> int:
        return len(self._filed)

    def bucket_of(self, uid: str) -> Bucket | None:
        filed = self._filed.get(uid)
        return filed[0] if filed else None

    def add(self, bucket: Bucket, ticket: Ticket) -> None:
        self._filed[ticket.uid] = bucket, ticket
        if not bucket.tickets:
            self.buckets[bucket.key] = bucket
            bucket.tickets.add(ticket)
            self._join(bucket, [_READY])
            return
        head = bucket.tickets[0]
        bucket.tickets.add(ticket)
        if ticket < head:
            self._change_head(bucket, head)

    def remove(self, uid: str) -> Ticket | None:
        if uid not in self._filed:
            return None
        bucket, ticket = self._filed.pop(uid)
        was_head = ticket == bucket.tickets[0]
        if len(bucket.tickets) == 1:
            self._leave(bucket)
            del self.buckets[bucket.key]
        bucket.tickets.remove(ticket)
        if was_head and bucket.tickets:
            self._change_head(bucket, ticket)
        return ticket

    def park(self, bucket: Bucket, obstacles: Iterable[Obstacle]) -> None:
        """Sets the bucket aside until one of the obstacles clears. Others at the same gates would fare no better."""
        self._leave(bucket)
        self._join(bucket, obstacles)
        for gate in bucket.gates:
            self._open.pop(gate, None)

    def rose(self, gauge: Gauge) -> None:
        if gates := self._gates.get(gauge):
            for key in gates.irange(maximum=(self._read(gauge) + 1, b""), inclusive=(True, False)):
                self._open[gates[key]] = None

    def lowest_level(self, gauge: Gauge) -> int | None:
        """The level at which the first of the gauge's shut gates opens."""
        shut = (level for (level, _), gate in self._gates.get(gauge, {}).items() if gate not in self._open)
        return next(shut, None)

    def next(self) -> Bucket | None:
        """The first bucket in line among those that are worth trying."""
        first = min((gate.heads[0] for gate in self._open_gates()), default=None)
        return self._filed[first.uid][0] if first else None

    def _open_gates(self) -> Iterator[Gate]:
        for gate in list(self._open):
            if self._read(gate.obstacle.gauge) >= gate.obstacle.level:
                yield gate
            else:
                del self._open[gate]

    def _change_head(self, bucket: Bucket, before: Ticket) -> None:
        for gate in bucket.gates:
            gate.heads.remove(before)
            gate.heads.add(bucket.tickets[0])

    def _join(self, bucket: Bucket, obstacles: Iterable[Obstacle]) -> None:
        bucket.gates = tuple(self._gate(obstacle) for obstacle in dict.fromkeys(obstacles))
        for gate in bucket.gates:
            gate.heads.add(bucket.tickets[0])

    def _gate(self, obstacle: Obstacle) -> Gate:
        if obstacle.gauge not in self._gates:
            self._gates[obstacle.gauge] = SortedDict()
        gates = self._gates[obstacle.gauge]
        key = obstacle.level, obstacle.tag
        if key not in gates:
            gates[key] = Gate(obstacle)
        if obstacle is _READY:
            self._open[gates[key]] = None
        return gates[key]

    def _leave(self, bucket: Bucket) -> None:
        for gate in bucket.gates:
            gate.heads.remove(bucket.tickets[0])
            if not gate.heads:
                del self._gates[gate.obstacle.gauge][gate.obstacle.level, gate.obstacle.tag]
                self._open.pop(gate, None)
        bucket.gates = ()
