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
from moorage.store.queue_tree import FlavorResource, OrderKey, QueueNode, SharedKey, TournamentGroup
from moorage_admission.core.accounting import quota
from moorage_admission.core.queue.flavors import FlavorOption


class FleetEvent(Enum):
    # Always open: the gate of lanes that have not been tried.
    READY = auto()
    # Rises when anything leaves a node. Its level is the fleet's free GPUs.
    ROOM = auto()
    # Rises when a node joins or changes.
    NODES = auto()
    CLOCK = auto()


# A queue and a slot read as minus the queue's use of it, and with True also less what is kept for reservations.
# A queue alone rises when the first in its line changes.
RequeueEvent = FleetEvent | tuple[QueueNode, FlavorResource, bool] | QueueNode


class QueueingHint(NamedTuple):
    """Names a gate. The tag keeps apart lanes that need the same level but may still get different answers."""

    event: RequeueEvent
    level: int = 0
    tag: bytes = b""


class EquivalenceClass:
    """Waiting workloads of the same queues, priority and shape."""

    __slots__ = (
        "entries",
        "evicted_before",
        "excluded_nodes",
        "key",
        "limit_ms",
        "members",
        "on_trial",
        "preempts",
        "unexplained",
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
        self.entries: list[QueueEntry] = []
        self.members: list[OrderKey] = []
        self.wait: Wait | None = None
        # Members whose stored status gives no reason yet.
        self.unexplained: dict[str, None] = {}

    def set_reason(self, wait: Wait) -> Iterable[str]:
        """Returns the members that must store it: those with no reason yet, and the first if the cause is new."""
        if self.wait is None or self.wait.cause != wait.cause:
            self.unexplained[self.members[0].uid] = None
        self.wait, uids, self.unexplained = wait, self.unexplained, {}
        return uids


class QueueEntry:
    """A bucket in one of its queues."""

    __slots__ = (
        "equivalents",
        "fast",
        "leaving_ms",
        "number",
        "options",
        "protection_ms",
        "queue",
        "quota_queue",
        "refused",
        "wait",
        "wait_lists",
    )

    def __init__(
        self, equivalents: EquivalenceClass, queue: QueueNode, quota_queue: QueueNode, options: tuple[FlavorOption, ...]
    ) -> None:
        self.equivalents = equivalents
        self.number = len(equivalents.entries)
        self.queue = queue
        self.quota_queue = quota_queue
        self.options = options
        # How long a run is protected, how long it takes to leave, and whether it may use the fast lane.
        self.protection_ms = 0
        self.leaving_ms = 0
        self.fast = False
        self.wait_lists: tuple[WaitList, ...] = ()
        self.wait: Wait | None = None
        # The ways of evicting in which placement found no room, with its reasons.
        self.refused: dict[Hashable, Wait] = {}

    @property
    def first(self) -> OrderKey:
        """The workload that this entry would start next."""
        return self.equivalents.members[0]

    def head(self) -> "Head":
        return self.equivalents.members[0], self.number, self


Head = tuple[OrderKey, int, QueueEntry]
_Front = tuple[list[SharedKey], int, Head]


def turn(quota_queue: QueueNode, steps: int) -> tuple[list[SharedKey], int]:
    """A holder's shares, and the height in the tree of its lender, if it must go this many steps up to borrow."""
    if not steps:
        return quota_queue.cohort_order, 0
    path, shares = quota_queue.path, quota_queue.cohort_order
    for queue in path[:steps]:
        # With no weight, the first thing that it borrows makes its share infinite.
        if not queue.weight:
            shares = [[inf] if cell is queue.share else cell for cell in shares]
    return shares, path[steps].height if steps < len(path) else path[-1].height + 1


class WaitList:
    __slots__ = ("_best", "_fronts", "hint", "lines", "stale")

    def __init__(self, hint: QueueingHint) -> None:
        self.hint = hint
        # By holder and queue: the queue's standing, and the heads of its lanes that wait here, in order.
        self.lines: dict[QueueNode, dict[QueueNode, tuple[list[SharedKey], list[Head]]]] = {}
        # By heat: each holder's first, and the best of those. Only a heat that has changed is run again.
        self._fronts: dict[TournamentGroup, dict[QueueNode, _Front]] = {}
        self._best: dict[TournamentGroup, _Front] = {}
        self.stale: dict[QueueNode, None] = {}

    def add(self, entry: QueueEntry) -> None:
        lines = self.lines.setdefault(entry.quota_queue, {})
        insort(lines.setdefault(entry.queue, (entry.queue.local_order, []))[1], entry.head())
        self.stale[entry.quota_queue] = None

    def remove(self, entry: QueueEntry, head: Head) -> None:
        lines = self.lines[entry.quota_queue]
        heads = lines[entry.queue][1]
        del heads[bisect_left(heads, head)]
        self.stale[entry.quota_queue] = None
        if not heads:
            del lines[entry.queue]
        if not lines:
            del self.lines[entry.quota_queue]

    def first_of(self, quota_queue: QueueNode) -> tuple[list[SharedKey], Head]:
        standing, heads = min(self.lines[quota_queue].values())
        return standing, heads[0]

    def front(self) -> _Front:
        """Holders go by their shares from the root down, then by how far they must borrow, then by their first."""
        for quota_queue in self.stale:
            fronts = self._fronts.setdefault(quota_queue.tournament_group, {})
            if quota_queue in self.lines:
                head = self.first_of(quota_queue)[1]
                steps = (
                    min([quota.height(quota_queue, each.demand) for each in head[2].options])
                    if quota_queue.parent
                    else 0
                )
                fronts[quota_queue] = *turn(quota_queue, steps), head
            else:
                fronts.pop(quota_queue, None)
        for tournament_group in {quota_queue.tournament_group for quota_queue in self.stale}:
            if self._fronts[tournament_group]:
                self._best[tournament_group] = min(self._fronts[tournament_group].values())
            else:
                self._best.pop(tournament_group, None)
        self.stale = {}
        return min(self._best.values())


_READY = QueueingHint(FleetEvent.READY)


class Backlog:
    def __init__(self, read: Callable[[RequeueEvent], int]) -> None:
        self._read = read
        self.classes: dict[Hashable, EquivalenceClass] = {}
        # Every lane waits here too. It never opens.
        self.everyone = WaitList(_READY)
        # By holder: parked lanes that may evict, and so can be helped by more than their gates show.
        self.may_preempt: dict[QueueNode, dict[QueueEntry, None]] = {}
        self.fast: dict[QueueNode, dict[QueueEntry, None]] = {}
        # How many workloads of each priority wait.
        self.priorities: dict[int, int] = {}
        self._filed: dict[str, tuple[EquivalenceClass, OrderKey]] = {}
        self._wait_lists: dict[RequeueEvent, SortedDict[tuple[int, bytes], WaitList]] = {}
        self._wait_lists_of: dict[QueueNode, dict[WaitList, None]] = {}
        self._open: dict[WaitList, None] = {}

    def __len__(self) -> int:
        return len(self._filed)

    def class_of(self, uid: str) -> EquivalenceClass | None:
        filed = self._filed.get(uid)
        return filed[0] if filed else None

    def order_key_of(self, uid: str) -> OrderKey:
        return self._filed[uid][1]

    def entries_of(self, quota_queue: QueueNode) -> Iterator[QueueEntry]:
        return (head[2] for _, heads in self.everyone.lines.get(quota_queue, {}).values() for head in heads)

    def entries_in(self, leaf: QueueNode) -> Iterator[QueueEntry]:
        """In queue order."""
        line = self.everyone.lines.get(leaf.quota_queue or leaf, {}).get(leaf)
        return (head[2] for head in (line[1] if line else ()))

    def add(self, equivalents: EquivalenceClass, order_key: OrderKey) -> None:
        self._filed[order_key.uid] = equivalents, order_key
        self.priorities[-order_key.minus_priority] = self.priorities.get(-order_key.minus_priority, 0) + 1
        before = equivalents.members[0] if equivalents.members else None
        insort(equivalents.members, order_key)
        if before is None:
            self.classes[equivalents.key] = equivalents
            for entry in equivalents.entries:
                self.everyone.add(entry)
                if entry.fast:
                    self.fast.setdefault(entry.quota_queue, {})[entry] = None
                self._join(entry, [_READY])
        elif order_key < before:
            self._change_head(equivalents, before)

    def remove(self, uid: str) -> None:
        equivalents, order_key = self._filed.pop(uid)
        self.priorities[-order_key.minus_priority] -= 1
        if not self.priorities[-order_key.minus_priority]:
            del self.priorities[-order_key.minus_priority]
        if len(equivalents.members) == 1:
            for entry in equivalents.entries:
                if entry.fast:
                    del self.fast[entry.quota_queue][entry]
                self._leave(entry)
                self.everyone.remove(entry, entry.head())
                self._first_changed(entry.quota_queue)
            del self.classes[equivalents.key]
        place = bisect_left(equivalents.members, order_key)
        del equivalents.members[place]
        if place == 0 and equivalents.members:
            self._change_head(equivalents, order_key)

    def park(self, entry: QueueEntry, hints: Iterable[QueueingHint]) -> None:
        """Sets the lane aside until one of the obstacles clears. Others at the same gates would fare no better."""
        self._leave(entry)
        self._join(entry, hints)
        for wait_list in entry.wait_lists:
            self._open.pop(wait_list, None)
        preemption = entry.quota_queue.config.preemption
        if (preemption.within or preemption.reclaim) and not entry.quota_queue.has_budgets:
            self.may_preempt.setdefault(entry.quota_queue, {})[entry] = None

    def wake(self, entry: QueueEntry) -> None:
        self._leave(entry)
        self._join(entry, [_READY])

    def is_open(self, entry: QueueEntry) -> bool:
        return any(wait_list in self._open for wait_list in entry.wait_lists)

    def ask_for_reason(self, equivalents: EquivalenceClass, uid: str) -> None:
        """Has the class tried again, so that this member is given a reason."""
        equivalents.unexplained[uid] = None
        for entry in equivalents.entries:
            if entry.wait_lists[0].hint is not _READY:
                self.wake(entry)

    def rose(self, event: RequeueEvent) -> None:
        if wait_lists := self._wait_lists.get(event):
            for key in wait_lists.irange(maximum=(self._read(event) + 1, b""), inclusive=(True, False)):
                self._open[wait_lists[key]] = None

    def reorder(self, quota_queue: QueueNode) -> None:
        """The holder's use of quota has changed, or the standing of a queue in it."""
        for queue in quota_queue.path:
            for wait_list in self._wait_lists_of.get(queue, ()):
                wait_list.stale[queue] = None
        self._first_changed(quota_queue)

    def lowest_level(self, event: RequeueEvent) -> int | None:
        """The level at which the first of the gauge's shut gates opens."""
        wait_lists = self._wait_lists.get(event)
        return (
            next((level for (level, _), wait_list in wait_lists.items() if wait_list not in self._open), None)
            if wait_lists
            else None
        )

    def next(self) -> QueueEntry | None:
        """The first lane in line among those that are worth trying."""
        measured = (wait_list for wait_list in self._open if wait_list.hint is not _READY)
        for wait_list in [
            wait_list for wait_list in measured if self._read(wait_list.hint.event) < wait_list.hint.level
        ]:
            del self._open[wait_list]
        if not self._open:
            return None
        entry = min([wait_list.front() for wait_list in self._open])[2][2]
        if len(self._open) > 1:
            # Inside a queue its own order holds, whichever of its lanes won it the turn.
            entry = min(
                [
                    wait_list.first_of(entry.quota_queue)
                    for wait_list in self._open
                    if entry.quota_queue in wait_list.lines
                ]
            )[1][2]
        return entry

    def _first_changed(self, quota_queue: QueueNode) -> None:
        if quota_queue.config.strict_fifo:
            self.rose(quota_queue)

    def _change_head(self, equivalents: EquivalenceClass, before: OrderKey) -> None:
        for entry in equivalents.entries:
            for wait_list in (self.everyone, *entry.wait_lists):
                wait_list.remove(entry, (before, entry.number, entry))
                wait_list.add(entry)
            self._first_changed(entry.quota_queue)

    def _join(self, entry: QueueEntry, hints: Iterable[QueueingHint]) -> None:
        entry.wait_lists = tuple([self._wait_list(hint) for hint in dict.fromkeys(hints)])
        for wait_list in entry.wait_lists:
            wait_list.add(entry)
            self._wait_lists_of.setdefault(entry.quota_queue, {})[wait_list] = None

    def _wait_list(self, hint: QueueingHint) -> WaitList:
        if hint.event not in self._wait_lists:
            self._wait_lists[hint.event] = SortedDict()
        wait_lists = self._wait_lists[hint.event]
        key = hint.level, hint.tag
        if key not in wait_lists:
            wait_lists[key] = WaitList(hint)
        if hint is _READY:
            self._open[wait_lists[key]] = None
        return wait_lists[key]

    def _leave(self, entry: QueueEntry) -> None:
        for wait_list in entry.wait_lists:
            wait_list.remove(entry, entry.head())
            if entry.quota_queue not in wait_list.lines:
                del self._wait_lists_of[entry.quota_queue][wait_list]
            if not wait_list.lines:
                del self._wait_lists[wait_list.hint.event][wait_list.hint.level, wait_list.hint.tag]
                self._open.pop(wait_list, None)
        entry.wait_lists = ()
        if entry.quota_queue in self.may_preempt:
            self.may_preempt[entry.quota_queue].pop(entry, None)
