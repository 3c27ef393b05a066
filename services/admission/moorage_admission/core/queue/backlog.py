"""Keeps waiting workloads so that finding the next one costs what changed, not what waits.

Workloads that would get the same answer share a bucket, which has a lane in each queue that it may use. A lane that
cannot start waits at gates. A gate opens when its gauge, such as a queue's free quota, reaches the level that the lane
needs. Only lanes at open gates are tried.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Hashable, Iterable, Iterator
from enum import Enum, auto
from math import inf
from typing import NamedTuple

from sortedcontainers import SortedDict

from moorage.model.workload import Wait
from moorage.store.queue_tree import Branch, Cell, Heat, Slot, Ticket
from moorage_admission.core.accounting import quota
from moorage_admission.core.queue.flavors import Option


class Signal(Enum):
    # Always open: the gate of lanes that have not been tried.
    READY = auto()
    # Rises when anything leaves a node. Its level is the fleet's free GPUs.
    ROOM = auto()
    # Rises when a node joins or changes.
    NODES = auto()
    CLOCK = auto()


# A queue and a slot read as minus the queue's use of it, and with True also less what is kept for reservations.
# A queue alone rises when the first in its line changes.
Gauge = Signal | tuple[Branch, Slot, bool] | Branch


class Obstacle(NamedTuple):
    """Names a gate. The tag keeps apart lanes that need the same level but may still get different answers."""

    gauge: Gauge
    level: int = 0
    tag: bytes = b""


class Bucket:
    """Waiting workloads of the same queues, priority and shape."""

    __slots__ = (
        "evicted_before",
        "excluded_nodes",
        "key",
        "lanes",
        "limit_ms",
        "on_trial",
        "preempts",
        "tickets",
        "untold",
        "wait",
    )

    def __init__(self, key: Hashable, evicted_before: bool, limit_ms: int) -> None:
        self.key = key
        # The longest that a run can take, or 0 if that is not known.
        self.limit_ms = limit_ms
        self.evicted_before = evicted_before
        # They start at once or go back to a hub, so they evict and reserve nothing.
        self.on_trial = False
        # False if their preemption policy forbids them to evict or move anyone. They still reserve.
        self.preempts = True
        # Where its workloads' pods have failed. Its lanes' options leave these out.
        self.excluded_nodes: tuple[str, ...] = ()
        self.lanes: list[Lane] = []
        self.tickets: list[Ticket] = []
        self.wait: Wait | None = None
        # Members whose stored status gives no reason yet.
        self.untold: dict[str, None] = {}


class Lane:
    """A bucket in one of its queues."""

    __slots__ = (
        "branch",
        "bucket",
        "fast",
        "gates",
        "holder",
        "leaving_ms",
        "number",
        "options",
        "protection_ms",
        "refused",
        "wait",
    )

    def __init__(self, bucket: Bucket, branch: Branch, holder: Branch, options: tuple[Option, ...]) -> None:
        self.bucket = bucket
        self.number = len(bucket.lanes)
        self.branch = branch
        self.holder = holder
        self.options = options
        # How long a run is protected, how long it takes to leave, and whether it may use the fast lane.
        self.protection_ms = 0
        self.leaving_ms = 0
        self.fast = False
        self.gates: tuple[Gate, ...] = ()
        self.wait: Wait | None = None
        # The ways of evicting in which placement found no room, with its reasons.
        self.refused: dict[Hashable, Wait] = {}

    def head(self) -> "Head":
        return self.bucket.tickets[0], self.number, self


Head = tuple[Ticket, int, Lane]
_Front = tuple[list[Cell], int, Head]


def turn(holder: Branch, steps: int) -> tuple[list[Cell], int]:
    """A holder's shares, and the height in the tree of its lender, if it must go this many steps up to borrow."""
    if not steps:
        return holder.outer, 0
    path, shares = holder.path, holder.outer
    for branch in path[:steps]:
        # With no weight, the first thing that it borrows makes its share infinite.
        if not branch.weight:
            shares = [[inf] if cell is branch.share else cell for cell in shares]
    return shares, path[steps].height if steps < len(path) else path[-1].height + 1


class Gate:
    __slots__ = ("_best", "_fronts", "lines", "obstacle", "stale")

    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle
        # By holder and queue: the queue's standing, and the heads of its lanes that wait here, in order.
        self.lines: dict[Branch, dict[Branch, tuple[list[Cell], list[Head]]]] = {}
        # By heat: each holder's first, and the best of those. Only a heat that has changed is run again.
        self._fronts: dict[Heat, dict[Branch, _Front]] = {}
        self._best: dict[Heat, _Front] = {}
        self.stale: dict[Branch, None] = {}

    def add(self, lane: Lane) -> None:
        lines = self.lines.setdefault(lane.holder, {})
        insort(lines.setdefault(lane.branch, (lane.branch.inner, []))[1], lane.head())
        self.stale[lane.holder] = None

    def remove(self, lane: Lane, head: Head) -> None:
        lines = self.lines[lane.holder]
        heads = lines[lane.branch][1]
        del heads[bisect_left(heads, head)]
        self.stale[lane.holder] = None
        if not heads:
            del lines[lane.branch]
        if not lines:
            del self.lines[lane.holder]

    def first_of(self, holder: Branch) -> tuple[list[Cell], Head]:
        standing, heads = min(self.lines[holder].values())
        return standing, heads[0]

    def front(self) -> _Front:
        """Holders go by their shares from the root down, then by how far they must borrow, then by their first."""
        for holder in self.stale:
            fronts = self._fronts.setdefault(holder.heat, {})
            if holder in self.lines:
                head = self.first_of(holder)[1]
                steps = min([quota.height(holder, each.demand) for each in head[2].options]) if holder.parent else 0
                fronts[holder] = *turn(holder, steps), head
            else:
                fronts.pop(holder, None)
        for heat in {holder.heat for holder in self.stale}:
            if self._fronts[heat]:
                self._best[heat] = min(self._fronts[heat].values())
            else:
                self._best.pop(heat, None)
        self.stale = {}
        return min(self._best.values())


_READY = Obstacle(Signal.READY)


class Backlog:
    def __init__(self, read: Callable[[Gauge], int]) -> None:
        self._read = read
        self.buckets: dict[Hashable, Bucket] = {}
        # Every lane waits here too. It never opens.
        self.everyone = Gate(_READY)
        # By holder: parked lanes that may evict, and so can be helped by more than their gates show.
        self.hopeful: dict[Branch, dict[Lane, None]] = {}
        self.fast: dict[Branch, dict[Lane, None]] = {}
        # How many workloads of each priority wait.
        self.priorities: dict[int, int] = {}
        self._filed: dict[str, tuple[Bucket, Ticket]] = {}
        self._gates: dict[Gauge, SortedDict[tuple[int, bytes], Gate]] = {}
        self._gates_of: dict[Branch, dict[Gate, None]] = {}
        self._open: dict[Gate, None] = {}

    def __len__(self) -> int:
        return len(self._filed)

    def bucket_of(self, uid: str) -> Bucket | None:
        filed = self._filed.get(uid)
        return filed[0] if filed else None

    def ticket_of(self, uid: str) -> Ticket:
        return self._filed[uid][1]

    def lanes_of(self, holder: Branch) -> Iterator[Lane]:
        return (head[2] for _, heads in self.everyone.lines.get(holder, {}).values() for head in heads)

    def add(self, bucket: Bucket, ticket: Ticket) -> None:
        self._filed[ticket.uid] = bucket, ticket
        self.priorities[-ticket.minus_priority] = self.priorities.get(-ticket.minus_priority, 0) + 1
        before = bucket.tickets[0] if bucket.tickets else None
        insort(bucket.tickets, ticket)
        if before is None:
            self.buckets[bucket.key] = bucket
            for lane in bucket.lanes:
                self.everyone.add(lane)
                if lane.fast:
                    self.fast.setdefault(lane.holder, {})[lane] = None
                self._join(lane, [_READY])
        elif ticket < before:
            self._change_head(bucket, before)

    def remove(self, uid: str) -> None:
        bucket, ticket = self._filed.pop(uid)
        self.priorities[-ticket.minus_priority] -= 1
        if not self.priorities[-ticket.minus_priority]:
            del self.priorities[-ticket.minus_priority]
        if len(bucket.tickets) == 1:
            for lane in bucket.lanes:
                if lane.fast:
                    del self.fast[lane.holder][lane]
                self._leave(lane)
                self.everyone.remove(lane, lane.head())
                self._first_changed(lane.holder)
            del self.buckets[bucket.key]
        place = bisect_left(bucket.tickets, ticket)
        del bucket.tickets[place]
        if place == 0 and bucket.tickets:
            self._change_head(bucket, ticket)

    def park(self, lane: Lane, obstacles: Iterable[Obstacle]) -> None:
        """Sets the lane aside until one of the obstacles clears. Others at the same gates would fare no better."""
        self._leave(lane)
        self._join(lane, obstacles)
        for gate in lane.gates:
            self._open.pop(gate, None)
        preemption = lane.holder.queue.preemption
        if (preemption.within or preemption.reclaim) and not lane.holder.sliced:
            self.hopeful.setdefault(lane.holder, {})[lane] = None

    def wake(self, lane: Lane) -> None:
        self._leave(lane)
        self._join(lane, [_READY])

    def is_open(self, lane: Lane) -> bool:
        return any(gate in self._open for gate in lane.gates)

    def ask_again(self, bucket: Bucket) -> None:
        for lane in bucket.lanes:
            if lane.gates[0].obstacle is not _READY:
                self.wake(lane)

    def rose(self, gauge: Gauge) -> None:
        if gates := self._gates.get(gauge):
            for key in gates.irange(maximum=(self._read(gauge) + 1, b""), inclusive=(True, False)):
                self._open[gates[key]] = None

    def reorder(self, holder: Branch) -> None:
        """The holder's use of quota has changed, or the standing of a queue in it."""
        for branch in holder.path:
            for gate in self._gates_of.get(branch, ()):
                gate.stale[branch] = None
        self._first_changed(holder)

    def lowest_level(self, gauge: Gauge) -> int | None:
        """The level at which the first of the gauge's shut gates opens."""
        gates = self._gates.get(gauge)
        return next((level for (level, _), gate in gates.items() if gate not in self._open), None) if gates else None

    def next(self) -> Lane | None:
        """The first lane in line among those that are worth trying."""
        measured = (gate for gate in self._open if gate.obstacle is not _READY)
        for gate in [gate for gate in measured if self._read(gate.obstacle.gauge) < gate.obstacle.level]:
            del self._open[gate]
        if not self._open:
            return None
        lane = min([gate.front() for gate in self._open])[2][2]
        if len(self._open) > 1:
            # Inside a queue its own order holds, whichever of its lanes won it the turn.
            lane = min([gate.first_of(lane.holder) for gate in self._open if lane.holder in gate.lines])[1][2]
        return lane

    def _first_changed(self, holder: Branch) -> None:
        if holder.queue.strict_fifo:
            self.rose(holder)

    def _change_head(self, bucket: Bucket, before: Ticket) -> None:
        for lane in bucket.lanes:
            for gate in (self.everyone, *lane.gates):
                gate.remove(lane, (before, lane.number, lane))
                gate.add(lane)
            self._first_changed(lane.holder)

    def _join(self, lane: Lane, obstacles: Iterable[Obstacle]) -> None:
        lane.gates = tuple([self._gate(obstacle) for obstacle in dict.fromkeys(obstacles)])
        for gate in lane.gates:
            gate.add(lane)
            self._gates_of.setdefault(lane.holder, {})[gate] = None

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

    def _leave(self, lane: Lane) -> None:
        for gate in lane.gates:
            gate.remove(lane, lane.head())
            if lane.holder not in gate.lines:
                del self._gates_of[lane.holder][gate]
            if not gate.lines:
                del self._gates[gate.obstacle.gauge][gate.obstacle.level, gate.obstacle.tag]
                self._open.pop(gate, None)
        lane.gates = ()
        if lane.holder in self.hopeful:
            self.hopeful[lane.holder].pop(lane, None)
