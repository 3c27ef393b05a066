"""Remembers when workloads arrived, how long they waited and how long they ran."""

from collections import Counter, deque
from collections.abc import Callable, Container, Hashable, Iterable
from typing import NamedTuple

from moorage.model.workload import Interval, WaitCause, Workload, WorkloadSpec, WorkloadState
from moorage.store.journal import Journal
from moorage_admission.core.forecast.calibration import Calibration

# Each group keeps its own runs, so a flood of short jobs displaces only its submitter's history.
RUNS_PER_GROUP = 256
MOST_GROUPS = 1_024
_WAITS_PER_QUEUE, _MOST_QUEUES = 256, 1_024
# A workload that starts sooner than this has not had to wait.
_SHORTEST_WAIT_MS = 10_000
# Time spent for these reasons says nothing of how a line moves.
_OUT_OF_LINE = frozenset(each.name for each in WaitCause if not each.is_transient or each is WaitCause.NEVER_FITS)
_ENDS = frozenset(each.name for each in WorkloadState if each.finished)


class Likeness(NamedTuple):
    """What similar workloads have in common."""

    queue: str
    submitter: str
    milli_gpus: int
    min_runtime_ms: int | None = None
    priority: int = 0


class PastRuns(NamedTuple):
    """The latest finished workloads of one likeness, in the order in which they ended."""

    likeness: Likeness
    # The spec of one of them. The ledger's intervals have none.
    example: WorkloadSpec | None
    arrived_at_ms: tuple[int, ...]
    # Over all its attempts.
    lengths_ms: tuple[int, ...]


class PastWait(NamedTuple):
    likeness: Likeness
    wait_ms: int


class PastWaits(NamedTuple):
    """A queue's latest waits for a first start, in the order in which they ended."""

    queue: str
    waits: tuple[PastWait, ...]


def likeness_of(workload: Workload) -> Likeness:
    spec, status = workload.spec, workload.status
    return Likeness(status.queue, spec.submitter, status.milli_gpus, spec.min_runtime_ms, status.priority)


def executed_ms(workload: Workload, now_ms: int) -> int:
    """For how long it has run, over all its attempts."""
    status = workload.status
    is_admitted = status.admitted_at_ms and status.state is not WorkloadState.CLAIMED
    return status.executed_ms + (max(0, now_ms - status.admitted_at_ms) if is_admitted else 0)


class _Group:
    __slots__ = ("arrived_at_ms", "example", "lengths_ms")

    def __init__(self) -> None:
        self.example: WorkloadSpec | None = None
        self.arrived_at_ms: deque[int] = deque(maxlen=RUNS_PER_GROUP)
        self.lengths_ms: deque[int] = deque(maxlen=RUNS_PER_GROUP)


def _in_turns(likenesses: Iterable[Likeness], owner: Callable[[Likeness], Hashable]) -> list[Likeness]:
    """Every owner's first, then every owner's second, and so on."""
    seen, turn_of = Counter[Hashable](), {}
    for each in likenesses:
        seen[owner(each)] += 1
        turn_of[each] = seen[owner(each)]
    return sorted(turn_of, key=turn_of.__getitem__)


class RunHistory:
    def __init__(self) -> None:
        # The group that changed last comes last.
        self._groups: dict[Likeness, _Group] = {}
        self._copies: dict[Likeness, PastRuns] = {}
        # A workload can be forgotten in the step in which it ends, and the journal then has nothing of it.
        self._started: dict[str, Workload] = {}
        # By queue. The one that changed last comes last.
        self._waits: dict[str, deque[PastWait]] = {}
        self._wait_copies: dict[str, PastWaits] = {}
        self._was_out_of_line: set[str] = set()
        # Whoever scores the forecasts feeds it.
        self.calibration = Calibration()

    def observe(self, journal: Journal, now_ms: int) -> None:
        """Call it with the journal of each step."""
        started = self._started
        for entry in journal.history:
            if entry.event == "WAITING" and entry.cause in _OUT_OF_LINE:
                self._was_out_of_line.add(entry.uid)
            elif entry.event == "ADMITTED" and entry.attempt == 1 and (workload := journal.workloads.get(entry.uid)):
                self._add_wait(workload, entry.at_ms - workload.status.submitted_at_ms)
            elif entry.event in _ENDS and (workload := journal.workloads.get(entry.uid) or started.get(entry.uid)):
                length_ms = executed_ms(workload, workload.status.finished_at_ms or now_ms)
                if length_ms and not workload.spec.growth:
                    self._add(likeness_of(workload), workload.spec, workload.status.submitted_at_ms, length_ms)
        for uid, workload in journal.workloads.items():
            if workload is None or workload.status.finished_at_ms:
                started.pop(uid, None)
                self._was_out_of_line.discard(uid)
            elif workload.status.attempt:
                started[uid] = workload

    def refill(self, intervals: Iterable[Interval], unfinished: Container[str]) -> None:
        """Learns from the ledger's intervals, oldest first, after a restart. `unfinished` has the uids to leave out."""
        by_uid: dict[str, list[Interval]] = {}
        for each in intervals:
            if each.end_at_ms and each.uid not in unfinished:
                by_uid.setdefault(each.uid, []).append(each)
        for parts in by_uid.values():
            # A workload with several flavors has an interval in each at the same time.
            first, spans = parts[0], {(each.start_at_ms, each.end_at_ms) for each in parts}
            milli_gpus = sum(each.milli_gpus for each in parts if each.start_at_ms == first.start_at_ms)
            if length_ms := sum(end_ms - start_ms for start_ms, end_ms in spans):
                self._add(Likeness(first.queue, first.submitter, milli_gpus), None, first.start_at_ms, length_ms)

    def past_runs(self) -> tuple[PastRuns, ...]:
        """An immutable copy. Only the groups that have changed since the last one are copied again."""
        for likeness in self._groups.keys() - self._copies.keys():
            group = self._groups[likeness]
            self._copies[likeness] = PastRuns(
                likeness, group.example, tuple(group.arrived_at_ms), tuple(group.lengths_ms)
            )
        return tuple(map(self._copies.__getitem__, self._groups))

    def past_waits(self) -> tuple[PastWaits, ...]:
        for queue in self._waits.keys() - self._wait_copies.keys():
            self._wait_copies[queue] = PastWaits(queue, tuple(self._waits[queue]))
        return tuple(map(self._wait_copies.__getitem__, self._waits))

    def _add_wait(self, workload: Workload, wait_ms: int) -> None:
        if wait_ms < _SHORTEST_WAIT_MS or workload.spec.uid in self._was_out_of_line:
            return
        queue = workload.status.queue
        waits = self._waits.pop(queue, None) or deque[PastWait](maxlen=_WAITS_PER_QUEUE)
        self._waits[queue] = waits
        waits.append(PastWait(likeness_of(workload), wait_ms))
        self._wait_copies.pop(queue, None)
        if len(self._waits) > _MOST_QUEUES:
            stalest = next(iter(self._waits))
            del self._waits[stalest]
            self._wait_copies.pop(stalest, None)

    def _add(self, likeness: Likeness, spec: WorkloadSpec | None, arrived_at_ms: int, length_ms: int) -> None:
        group = self._groups.pop(likeness, None) or _Group()
        self._groups[likeness] = group
        group.example = spec or group.example
        group.arrived_at_ms.append(arrived_at_ms)
        group.lengths_ms.append(length_ms)
        self._copies.pop(likeness, None)
        if len(self._groups) > MOST_GROUPS:
            self._forget_a_quarter()

    def _forget_a_quarter(self) -> None:
        """The queues with the most groups lose their oldest, and within them the submitters with the most."""
        fair_in_queue = _in_turns(reversed(self._groups), lambda each: (each.queue, each.submitter))
        for likeness in _in_turns(fair_in_queue, lambda each: each.queue)[MOST_GROUPS * 3 // 4 :]:
            del self._groups[likeness]
            self._copies.pop(likeness, None)
