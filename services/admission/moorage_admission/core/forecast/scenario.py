"""Derives from an outlook the coarse model's starting point. Its times are milliseconds from now."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from math import inf
from operator import or_
from typing import NamedTuple

import msgspec

from moorage.model.calendar import CalendarKind
from moorage.model.config import NEVER, Config, Queue
from moorage.model.fleet import Node
from moorage.model.forecasts import awaits_its_booking
from moorage.model.ledger import Note, Record
from moorage.model.sizes import minimum_nodes
from moorage.model.value import replace
from moorage.model.workload import Funding, StopCause, Wait, WaitCause, Workload, WorkloadState, WorkloadStatus
from moorage.store import quota
from moorage.store.queue_tree import Demand, OrderKey, QueueNode
from moorage_admission.core.accounting.accounts import order_key_for
from moorage_admission.core.cluster.allocations import held_above_minimum, held_by, less, under_quota
from moorage_admission.core.forecast.budget_periods import budget_periods
from moorage_admission.core.forecast.outlook import Outlook
from moorage_admission.core.forecast.room import Gang, Place, Slots
from moorage_admission.core.forecast.run_history import Likeness, executed_ms, likeness_of
from moorage_admission.core.forecast.run_lengths import Observed, RunLengths, Sweep
from moorage_admission.core.policy.budget.budget_scores import fast_lane_is_open
from moorage_admission.core.queue.backlog import EquivalenceClass, QueueEntry
from moorage_admission.core.state.booked_work import entries_in
from moorage_admission.core.state.calendar import Entry
from moorage_admission.core.state.deadlines import UNTIMED_RESERVATION_MS
from moorage_admission.core.state.state import State

# A workload that is stopped for one of these reasons does not go back in line.
_LAST_STOPS = (StopCause.CANCELLED, StopCause.TIME_LIMIT, StopCause.HELD)
# With fewer finished runs, each run is taken to last until its protection ends.
_ENOUGH_RUNS = 10
# No play reaches the end of a line that is longer than this.
_LONG_LINE = 2_000
# Stands in for a queue that was deleted while its work ran.
_NO_QUEUE = Queue("")


class Choice(NamedTuple):
    """One way to start: a queue of the route, and a choice of its flavors."""

    queue: QueueNode
    quota_queue: QueueNode
    gang: Gang


@dataclass(slots=True, eq=False)
class Kind:
    """Workloads that the model cannot tell apart, but for their place in line and their length."""

    choices: tuple[Choice, ...]
    protection_ms: int
    fast: bool
    preempts: bool
    booking: str
    # What it becomes when its booking is over.
    afterwards: "Kind | None"
    # Those of the first choice, in whose line it waits.
    queue: QueueNode = field(init=False)
    quota_queue: QueueNode = field(init=False)
    gang: Gang = field(init=False)
    # All that it could use.
    slots: int = field(init=False)

    def __post_init__(self) -> None:
        self.queue, self.quota_queue, self.gang = self.choices[0]
        self.slots = reduce(or_, (slots for each in self.choices for slots in each.gang.domains))

    @property
    def reserves_after_ms(self) -> float:
        after_ms = self.queue.run_terms.reserve_after_ms
        return inf if after_ms == NEVER else after_ms


class Job(NamedTuple):
    order: OrderKey
    # None for a run that could not start again.
    kind: Kind | None
    sweep: Sweep
    executed_ms: float = 0
    # The longest that it may yet run.
    limit_ms: float = inf
    # Set once its length has been drawn.
    left_ms: float | None = None


@dataclass(slots=True, eq=False)
class Run:
    job: Job
    queue: QueueNode
    quota_queue: QueueNode
    place: Place
    gpus: float
    demand: Demand
    funded: bool
    protected_until_ms: float
    start_ms: float = 0
    end_ms: float = inf

    def copy(self) -> "Run":
        held = self.place, self.gpus, self.demand
        return Run(self.job, self.queue, self.quota_queue, *held, self.funded, self.protected_until_ms, self.start_ms)


class Closure(NamedTuple):
    """Nodes that are kept for a promise or a booking, or from everyone."""

    slots: int
    start_ms: float
    end_ms: float
    # A uid or a booking's name. A maintenance window has none.
    owner: str = ""


def _ends_by_itself(wait: Wait) -> bool:
    if wait.cause is WaitCause.HELD:
        return awaits_its_booking(wait)
    return wait.cause is WaitCause.BACKING_OFF or (wait.cause.is_transient and wait.cause is not WaitCause.NEVER_FITS)


def _nodes_of(outlook: Outlook) -> tuple[Node, ...]:
    """A node that is down during its maintenance window is taken to be back when that ends."""
    windows = (each for each in outlook.calendar if each.kind is CalendarKind.WINDOW)
    back = {name for each in windows if each.start_at_ms <= outlook.now_ms < each.end_at_ms for name in each.nodes}
    return tuple(
        replace(each, cordoned=False, not_ready=False) if each.name in back else each for each in outlook.nodes
    )


def sweep_of(workload: Workload) -> Sweep:
    return Sweep.of(likeness_of(workload), workload.status.submitted_at_ms)


class Scenario:
    def __init__(self, outlook: Outlook) -> None:
        self.now_ms = outlook.now_ms
        notes = tuple(Note(key, value) for key, value in outlook.notes.items())
        # It has no workloads. It is there for its tree, its past use and its classifier.
        self.state = State(
            [Record(config=Config.of(outlook.config), nodes=_nodes_of(outlook), notes=notes)], self.now_ms
        )
        self.slots = Slots(self.state.fleet)
        self.budget_periods = budget_periods(self.state)
        self.windows: list[Closure] = []
        self.bookings: dict[str, Closure] = {}
        self.promises: dict[str, Closure] = {}
        for entry in outlook.calendar:
            self._add_entry(entry)
        if quarantined := self.slots.of_nodes(self.state.health.quarantined):
            self.windows.append(Closure(quarantined, 0, inf))
        self._kinds: dict[Hashable, Kind | None] = {}
        self._coarse_kinds: dict[Hashable, Kind] = {}

        # Each line is in order.
        self.lines: dict[Kind, list[Job]] = {}
        # Those that join a line later, each after the time at which it does.
        self.returning: list[tuple[float, Job]] = []
        self.runs: list[Run] = []
        # Each with the slots that it holds, until it would lapse.
        self.untimed_reservations: list[tuple[Job, Closure]] = []
        # For those that may not reserve yet.
        self.reserve_again_ms: dict[OrderKey, float] = {}
        self.unfinished = [each for each in outlook.workloads if not each.status.state.finished]
        self.stopping = {each.spec.uid for each in self.unfinished if each.status.state is WorkloadState.STOPPING}
        self.promised_ms = {
            each.spec.uid: max(0, terms.promised_at_ms - self.now_ms)
            for each in self.unfinished
            if (terms := each.status.reservation) and terms.promised_at_ms
        }
        self.has_history = sum(len(each.lengths_ms) for each in outlook.past_runs) >= _ENOUGH_RUNS
        for workload in self.unfinished:
            if workload.status.state.holds_nodes:
                self._add_run(workload)
            elif job := self.waiting_job(workload):
                self._add_waiting(job, self.ready_ms(workload))
                self._add_untimed_reservation(job, workload.status)
        for line in self.lines.values():
            line.sort()
        self.has_long_line = sum(map(len, self.lines.values())) > _LONG_LINE
        self.sweeps = Counter(job.sweep for line in self.lines.values() for job in line)
        self.lengths = RunLengths(outlook.past_runs, self._unfinished_lengths(), self.sweeps, sum(self.slots.gpus))

    def waiting(self) -> Iterator[Job]:
        for line in self.lines.values():
            yield from line
        yield from (job for _, job in self.returning)

    def _add_entry(self, entry: Entry) -> None:
        end_ms = entry.end_at_ms - self.now_ms if entry.end_at_ms else inf
        closure = Closure(self.slots.of_nodes(entry.nodes), max(0, entry.start_at_ms - self.now_ms), end_ms)
        if entry.kind is CalendarKind.WINDOW:
            self.windows.append(closure)
        elif entry.kind is CalendarKind.BOOKING:
            self.bookings[entry.owner] = closure._replace(owner=entry.owner)
        elif entry.kind is CalendarKind.PROMISE:
            self.promises[entry.owner] = closure._replace(owner=entry.owner)

    def _add_untimed_reservation(self, job: Job, status: WorkloadStatus) -> None:
        if (terms := status.reservation) and not terms.promised_at_ms:
            lapses_ms = terms.progress_at_ms + UNTIMED_RESERVATION_MS - self.now_ms
            self.untimed_reservations.append((job, Closure(self.slots.of_nodes(terms.nodes), 0, lapses_ms)))
        elif status.reserve_again_at_ms > self.now_ms:
            self.reserve_again_ms[job.order] = status.reserve_again_at_ms - self.now_ms

    def _unfinished_lengths(self) -> Iterator[tuple[Likeness, Observed]]:
        for each in self.unfinished:
            if each.status.attempt and (length_ms := executed_ms(each, self.now_ms)):
                yield likeness_of(each), Observed(each.status.submitted_at_ms, length_ms, False)

    def kind_of(self, workload: Workload) -> Kind | None:
        """None if something other than time keeps it from starting."""
        spec, status = workload.spec, workload.status
        booking = self.state.bookings.wanted_by(workload) if spec.labels else ""
        asked = spec.pod_sets, spec.labels if spec.route else None, spec.growth, booking
        terms = spec.priority_class, spec.min_runtime_ms, spec.never_preempts, spec.source, spec.grace_ms
        key = spec.queue, spec.route, spec.namespace, terms, not status.attempt, msgspec.msgpack.encode(asked)
        if key not in self._kinds:
            self._kinds[key] = self._classify(workload, booking)
        return self._kinds[key]

    def _classify(self, workload: Workload, booking: str) -> Kind | None:
        spec = replace(workload.spec, origin=None, held=False, awaits="", unsupported=())
        status = WorkloadStatus(WorkloadState.PENDING, attempt=workload.status.attempt)
        found = self.state.classifier.classify_apart(Workload(spec, status))
        if not isinstance(found, EquivalenceClass) or (booking and booking not in self.bookings):
            return None
        state = self.state
        entries = entries_in(state, state.bookings.by_name[booking], found) if booking else found.entries
        if not (choices := tuple(choice for entry in entries for choice in self._choices(entry, booking))):
            return None
        first, afterwards = entries[0], self._classify(workload, "") if booking else None
        terms = (
            first.protection_ms,
            first.fast and not booking and fast_lane_is_open(state, first.queue),
            found.preempts,
            booking,
        )
        shapes = ((queue, gang.pods, gang.amount, gang.domains, *gang.demand.items()) for queue, _, gang in choices)
        return self._coarse_kinds.setdefault((terms, *shapes), Kind(choices, *terms, afterwards))

    def _choices(self, entry: QueueEntry, booking: str) -> Iterator[Choice]:
        """Those in which it could start on an empty fleet."""
        closed_for_good = 0
        for each in self.windows:
            closed_for_good |= each.slots if (each.start_ms, each.end_ms) == (0, inf) else 0
        for option in entry.options:
            gang = self.slots.gang_of(option, self.bookings[booking].slots if booking else -1)
            has_quota = booking or quota.could_ever_hold(entry.quota_queue, gang.demand)
            if has_quota and self.slots.empty.find(gang, closed_for_good) is not None:
                yield Choice(entry.queue, entry.quota_queue, gang)

    def job_of(self, workload: Workload) -> Job:
        done_ms, most_ms = executed_ms(workload, self.now_ms), workload.spec.max_exec_ms
        order = order_key_for(workload, workload.status.priority)
        limit_ms = max(0, most_ms - done_ms) if most_ms else inf
        return Job(order, self.kind_of(workload), sweep_of(workload), done_ms, limit_ms)

    def waiting_job(self, workload: Workload) -> Job | None:
        """None if it is held, or can never start."""
        if (wait := workload.status.wait) and not _ends_by_itself(wait):
            return None
        job = self.job_of(workload)
        return job if job.kind else None

    def hypothetical_job(self, workload: Workload) -> Job | None:
        spec = workload.spec
        queue, priority, _ = self.state.classifier.classify(workload, apart=True)
        milli_gpus = self.state.catalog.accelerators.of_gang(spec.pod_sets)
        status = replace(workload.status, queue=queue, priority=priority, milli_gpus=milli_gpus)
        return None if spec.held or spec.awaits or spec.unsupported else self.waiting_job(Workload(spec, status))

    def ready_ms(self, workload: Workload) -> int:
        """When its backoff is over."""
        status = workload.status
        if status.wait is None or status.wait.cause is not WaitCause.BACKING_OFF:
            return 0
        at_ms = status.retry_at_ms or min((each.retry_at_ms for each in status.setbacks if each.retry_at_ms), default=0)
        return max(0, at_ms - self.now_ms)

    def _add_waiting(self, job: Job, ready_ms: float) -> None:
        assert job.kind
        if ready_ms:
            self.returning.append((ready_ms, job))
        else:
            self.lines.setdefault(job.kind, []).append(job)

    def gone_ms(self, workload: Workload) -> int:
        """When a run that is stopping will have left its nodes."""
        stop = workload.status.stop
        told_at_ms = (stop.leave_at_ms or stop.at_ms) if stop else 0
        return max(0, told_at_ms + self.state.terms_of(workload).grace_for(workload.spec) - self.now_ms)

    def _add_run(self, workload: Workload) -> None:
        spec, status, job = workload.spec, workload.status, self.job_of(workload)
        queue, quota_queue = self.state.tree.get(status.queue), self.state.tree.get(status.quota_queue)
        is_stopping = status.state is WorkloadState.STOPPING
        if is_stopping and job.kind and status.stop and status.stop.cause not in _LAST_STOPS and not spec.once:
            self._add_waiting(job, self.gone_ms(workload))
        if not (queue and quota_queue):
            queue = quota_queue = QueueNode(_NO_QUEUE)
        job = job._replace(limit_ms=self.gone_ms(workload)) if is_stopping else job
        job = job._replace(kind=None) if is_stopping or spec.once else job
        place = self.slots.place_of(spec.pod_sets, [minimum_nodes(each) for each in status.assignments])
        demand = under_quota(less(held_by(workload), held_above_minimum(workload)))
        funded, protected_until_ms = status.funding is not Funding.UNFUNDED, status.protected_until_ms - self.now_ms
        gpus, start_ms = status.milli_gpus / 1000, (status.admitted_at_ms or self.now_ms) - self.now_ms
        self.runs.append(Run(job, queue, quota_queue, place, gpus, demand, funded, protected_until_ms, start_ms))
