"""Keeps waiting workloads so that finding the next one costs what changed, not what waits.

Workloads that would get the same answer form an equivalence class, which has a queue entry in each queue that it may
use. An entry that cannot start is parked on one wait list for each of its queueing hints. A wait list opens when its
requeue event, such as a queue's free quota, reaches the hint's level. Only entries on open wait lists are tried.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf
from operator import attrgetter
from typing import NamedTuple

from sortedcontainers import SortedDict

from moorage.model.workload import Wait
from moorage.store import quota
from moorage.store.queue_tree import FlavorResource, OrderKey, QueueNode, SharedKey, TournamentGroup
from moorage_admission.core.accounting.accounts import QueueRuns
from moorage_admission.core.accounting.unusable import UnusableGpus
from moorage_admission.core.queue.flavors import FlavorOption
from moorage_admission.core.queue.reach import Pool


class FleetEvent(Enum):
    # Always open: for entries that have not been tried.
    READY = auto()
    # Rises when anything leaves a node. Its level is the fleet's free thousandths of a GPU.
    ROOM = auto()
    # Rises when a node joins or changes.
    NODES = auto()
    CLOCK = auto()
    # Never rises. When a reservation is made, moves or ends, each entry gets an answer of its own.
    RESERVATIONS = auto()

    # Enum's own hash is written in Python, and these are keys in every cycle.
    __hash__ = object.__hash__


# The level of (queue, flavor resource, deferring) is the queue's ceiling less its use. With `deferring`, what is
# reserved counts as used. A queue by itself stands for a change of its first workload, under strict order.
RequeueEvent = FleetEvent | tuple[QueueNode, FlavorResource, bool] | QueueNode


class QueueingHint(NamedTuple):
    """Names a wait list. The tag keeps apart entries that need the same level but may get different answers."""

    event: RequeueEvent
    level: int = 0
    tag: bytes = b""


def until_a_reservation_changes(quota_queue: QueueNode) -> QueueingHint:
    """In its cohort."""
    return QueueingHint(FleetEvent.RESERVATIONS, 0, quota_queue.path[-1].name.encode())


@dataclass(slots=True, eq=False, repr=False)
class EquivalenceClass:
    """Waiting workloads of the same queues, priority and shape."""

    key: Hashable
    evicted_before: bool
    # False if they may evict only to start within their queue's own quota.
    evicts_to_borrow: bool
    # If so, they evict other queues' work only by a plain reclaim.
    often_evicted: bool
    # The longest that a run can take, or 0 if that is not known.
    limit_ms: int
    # They start at once or go back to a hub, so they evict and reserve nothing.
    on_trial: bool
    # False if their preemption policy forbids them to evict or move anyone. They still reserve.
    preempts: bool
    # Where its workloads' pods have failed. Its entries' options leave these out.
    excluded_nodes: tuple[str, ...]
    pool: Pool
    entries: list["QueueEntry"] = field(default_factory=list)
    members: list[OrderKey] = field(default_factory=list)
    wait: Wait | None = None
    # Members whose stored status gives no reason yet.
    unexplained: dict[str, None] = field(default_factory=dict)

    def set_reason(self, wait: Wait) -> Iterable[str]:
        """Returns the members that must store it: those with no reason yet, and the first if the cause is new."""
        if self.wait is None or self.wait.cause != wait.cause:
            self.unexplained[self.members[0].uid] = None
        self.wait, uids, self.unexplained = wait, self.unexplained, {}
        return uids


@dataclass(slots=True, eq=False, repr=False)
class QueueEntry:
    """An equivalence class in one of its queues."""

    equivalents: EquivalenceClass
    # Which of its route's queues this is.
    route_index: int
    queue: QueueNode
    quota_queue: QueueNode
    options: tuple[FlavorOption, ...]
    # How long a run is protected, how long it takes to leave, and whether it may use the fast lane.
    protection_ms: int
    leaving_ms: int
    fast: bool
    unusable: UnusableGpus
    wait_lists: tuple["WaitList", ...] = ()
    wait: Wait | None = None
    # Why placement refused each of its nominations with victims, by their keys.
    refused: dict[Hashable, Wait] = field(default_factory=dict)

    @property
    def first(self) -> OrderKey:
        """The workload that this entry would start next."""
        return self.equivalents.members[0]

    @property
    def is_evicting_gang(self) -> bool:
        """Whether it has several pods with accelerators, and may evict."""
        option, may_evict = self.options[0], self.equivalents.preempts and not self.equivalents.on_trial
        return may_evict and option.milli_gpus > 0 and sum([each.count for each in option.gang.pod_sets]) > 1

    def borrows_unusable_gpus(self, option: FlavorOption) -> bool:
        """Whether it passes the quota with the GPUs that it and the queue's runs keep from others counted as held."""
        if not (self.quota_queue.has_rivals and option.accelerator):
            return False
        owner, was_evicted = QueueRuns(self.quota_queue, option.accelerator), self.equivalents.evicted_before
        return self.unusable.would_pass_quota(owner, option.gang.pod_sets, option.milli_gpus, was_evicted)

    def borrows(self, option: FlavorOption) -> bool:
        """Counts the runs that are leaving too, which `height` does not."""
        return any(quota.above_own_quota_firmly(self.quota_queue, option.demand)) or self.borrows_unusable_gpus(option)

    def height(self, option: FlavorOption) -> int:
        """How far up the tree it must go for quota. 0 means that it borrows nothing."""
        return quota.height(self.quota_queue, option.demand) or int(self.borrows_unusable_gpus(option))

    def steps_to_borrow(self) -> int:
        """In the best of its flavors."""
        return min(map(self.height, self.options))

    def head(self) -> "Head":
        return Head(self.equivalents.members[0], self.route_index, self)


class Head(NamedTuple):
    """An entry with its sort key. The index keeps two entries of one class from being compared themselves."""

    order_key: OrderKey
    route_index: int
    entry: QueueEntry


class Line(NamedTuple):
    """One leaf queue's entries on a wait list, in order. Lines sort as their queues do."""

    local_order: list[SharedKey]
    heads: list[Head]


# What orders a quota queue among the others: the two parts of `cohort_rank`, and then its first entry.
_Front = tuple[list[SharedKey], int, Head]


def cohort_rank(quota_queue: QueueNode, steps: int) -> tuple[list[SharedKey], int]:
    """Its dominant shares, and the height in the tree of its lender, if it must go this many steps up to borrow."""
    if not steps:
        return quota_queue.cohort_order, 0
    path, shares = quota_queue.path, quota_queue.cohort_order
    for queue in path[:steps]:
        # With no weight, the first thing that it borrows makes its share infinite.
        if not queue.weight:
            shares = [[inf] if key is queue.share else key for key in shares]
    return shares, path[steps].height if steps < len(path) else path[-1].height + 1


class WaitList:
    __slots__ = ("_best", "_fronts", "_order_of", "hint", "lines", "stale")

    def __init__(self, hint: QueueingHint, order_of: Callable[[QueueNode], list[SharedKey]]) -> None:
        self.hint, self._order_of = hint, order_of
        # By quota queue, and then by leaf queue.
        self.lines: dict[QueueNode, dict[QueueNode, Line]] = {}
        # By tournament group: each quota queue's front, and the best of those. Only a stale group is compared again.
        self._fronts: dict[TournamentGroup, dict[QueueNode, _Front]] = {}
        self._best: dict[TournamentGroup, _Front] = {}
        self.stale: dict[QueueNode, None] = {}

    def add(self, entry: QueueEntry) -> None:
        lines = self.lines.setdefault(entry.quota_queue, {})
        line = lines.get(entry.queue) or lines.setdefault(entry.queue, Line(self._order_of(entry.queue), []))
        insort(line.heads, entry.head())
        self.stale[entry.quota_queue] = None

    def remove(self, entry: QueueEntry, head: Head) -> None:
        lines = self.lines[entry.quota_queue]
        heads = lines[entry.queue].heads
        del heads[bisect_left(heads, head)]
        self.stale[entry.quota_queue] = None
        if not heads:
            del lines[entry.queue]
        if not lines:
            del self.lines[entry.quota_queue]

    def forget_order(self) -> None:
        self._fronts, self._best, self.stale = {}, {}, dict.fromkeys(self.lines)

    def first_line_of(self, quota_queue: QueueNode) -> Line:
        return min(self.lines[quota_queue].values())

    def first_of(self, quota_queue: QueueNode) -> Head:
        return min(self.lines[quota_queue].values()).heads[0]

    def front(self) -> _Front:
        """Quota queues go by their shares from the root down, by how far they must borrow, and by their first entry."""
        for quota_queue in self.stale:
            fronts = self._fronts.setdefault(quota_queue.tournament_group, {})
            if quota_queue in self.lines:
                head = self.first_of(quota_queue)
                steps = head.entry.steps_to_borrow() if quota_queue.parent else 0
                fronts[quota_queue] = *cohort_rank(quota_queue, steps), head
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
        self.by_pool: dict[Pool, dict[EquivalenceClass, None]] = {}
        # Every entry waits here too. It never opens.
        self.everyone = WaitList(_READY, attrgetter("local_order"))
        # By quota queue: parked entries that may evict, and so can be helped by more than their hints show.
        self.may_preempt: dict[QueueNode, dict[QueueEntry, None]] = {}
        self.fast: dict[QueueNode, dict[QueueEntry, None]] = {}
        # The entries of gangs that may evict wait here too. It never opens either.
        self.gangs = WaitList(_READY, attrgetter("local_order"))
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
        return (head.entry for _, heads in self.everyone.lines.get(quota_queue, {}).values() for head in heads)

    def line_of(self, leaf: QueueNode) -> Line | None:
        lines = self.everyone.lines.get(leaf.quota_queue or leaf)
        return lines.get(leaf) if lines else None

    def entries_in(self, leaf: QueueNode) -> Iterator[QueueEntry]:
        """In queue order."""
        line = self.line_of(leaf)
        return (head.entry for head in (line.heads if line else ()))

    def add(self, equivalents: EquivalenceClass, order_key: OrderKey) -> None:
        self._filed[order_key.uid] = equivalents, order_key
        self.priorities[-order_key.minus_priority] = self.priorities.get(-order_key.minus_priority, 0) + 1
        before = equivalents.members[0] if equivalents.members else None
        insort(equivalents.members, order_key)
        if before is None:
            self.classes[equivalents.key] = equivalents
            self.by_pool.setdefault(equivalents.pool, {})[equivalents] = None
            for entry in equivalents.entries:
                self.everyone.add(entry)
                if entry.fast:
                    self.fast.setdefault(entry.quota_queue, {})[entry] = None
                if entry.is_evicting_gang:
                    self.gangs.add(entry)
                self._join(entry, [_READY])
        elif order_key < before:
            self._change_head(equivalents, before)

    def discard(self, uid: str) -> None:
        """Takes a workload out if it is here, and no longer owes it a reason."""
        if equivalents := self.class_of(uid):
            equivalents.unexplained.pop(uid, None)
            self.remove(uid)

    def remove(self, uid: str) -> None:
        equivalents, order_key = self._filed.pop(uid)
        self.priorities[-order_key.minus_priority] -= 1
        if not self.priorities[-order_key.minus_priority]:
            del self.priorities[-order_key.minus_priority]
        if len(equivalents.members) == 1:
            for entry in equivalents.entries:
                if entry.fast:
                    del self.fast[entry.quota_queue][entry]
                if entry.is_evicting_gang:
                    self.gangs.remove(entry, entry.head())
                self._leave(entry)
                self.everyone.remove(entry, entry.head())
                self._first_changed(entry.quota_queue)
            del self.classes[equivalents.key], self.by_pool[equivalents.pool][equivalents]
            if not self.by_pool[equivalents.pool]:
                del self.by_pool[equivalents.pool]
        place = bisect_left(equivalents.members, order_key)
        del equivalents.members[place]
        if place == 0 and equivalents.members:
            self._change_head(equivalents, order_key)

    def park(self, entry: QueueEntry, hints: Iterable[QueueingHint], may_preempt: bool) -> None:
        """Sets the entry aside until one of its hints is met. Others on the same wait lists would fare no better."""
        self._leave(entry)
        self._join(entry, hints)
        for wait_list in entry.wait_lists:
            self._open.pop(wait_list, None)
        if may_preempt:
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
        """Call it when its use of quota has changed, or the score of a queue in it."""
        for queue in quota_queue.path:
            for wait_list in self._wait_lists_of.get(queue, ()):
                wait_list.stale[queue] = None
        self._first_changed(quota_queue)

    def follow_edit(self, edited: Container[QueueNode]) -> None:
        """Call it when the tree has been built again from the same nodes, of which these have other limits."""
        for event, wait_lists in list(self._wait_lists.items()):
            for wait_list in list(wait_lists.values()):
                wait_list.forget_order()
                # At a root, every hint is relative to its ceiling.
                if isinstance(event, tuple) and event[0].parent and event[0] in edited:
                    self._wake_all_on(wait_list)
            if isinstance(event, tuple):
                self.rose(event)

    def wake_all(self, hint: QueueingHint) -> None:
        if hint.event in self._wait_lists and (wait_list := self._wait_lists[hint.event].get((hint.level, hint.tag))):
            self._wake_all_on(wait_list)

    def _wake_all_on(self, wait_list: WaitList) -> None:
        lines = [line for of_quota_queue in wait_list.lines.values() for line in of_quota_queue.values()]
        for entry in [head.entry for line in lines for head in line.heads]:
            self.wake(entry)

    def wake_refused(self) -> None:
        """Wakes the entries that were refused their victims, and has them ask again."""
        for entry in [each for equivalents in self.classes.values() for each in equivalents.entries if each.refused]:
            entry.refused.clear()
            self.wake(entry)

    def lowest_level(self, event: RequeueEvent) -> int | None:
        """The level at which the first of the event's closed wait lists opens."""
        wait_lists = self._wait_lists[event].values() if event in self._wait_lists else ()
        return next((each.hint.level for each in wait_lists if each not in self._open), None)

    def next(self) -> QueueEntry | None:
        """The first entry in queue order among those that are worth trying."""
        measured = (wait_list for wait_list in self._open if wait_list.hint is not _READY)
        for wait_list in [each for each in measured if self._read(each.hint.event) < each.hint.level]:
            del self._open[wait_list]
        if not self._open:
            return None
        *_, head = min([wait_list.front() for wait_list in self._open])
        if len(self._open) == 1:
            return head.entry
        # That chose the quota queue. Inside it, its own order decides between the open wait lists.
        quota_queue = head.entry.quota_queue
        first_line = min([each.first_line_of(quota_queue) for each in self._open if quota_queue in each.lines])
        return first_line.heads[0].entry

    def _first_changed(self, quota_queue: QueueNode) -> None:
        if quota_queue.config.strict_fifo:
            self.rose(quota_queue)

    def _change_head(self, equivalents: EquivalenceClass, before: OrderKey) -> None:
        for entry in equivalents.entries:
            gangs = (self.gangs,) if entry.is_evicting_gang else ()
            for wait_list in (self.everyone, *gangs, *entry.wait_lists):
                wait_list.remove(entry, Head(before, entry.route_index, entry))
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
            # Under budgets, what starts from these lists starts unfunded.
            wait_lists[key] = WaitList(hint, attrgetter("backfill_order"))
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
