"""The state of one possible future: what waits, what runs where, and what comes next."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import NamedTuple

from moorage.store import quota
from moorage.store.queue_tree import QueueNode
from moorage_admission.core.forecast.budget_periods import BudgetPeriod
from moorage_admission.core.forecast.room import Gang, Place, Room, members
from moorage_admission.core.forecast.run_lengths import Draws
from moorage_admission.core.forecast.scenario import Choice, Closure, Job, Kind, Run, Scenario
from moorage_admission.core.forecast.scores import Account, Scores

# For how long nodes that are made on demand are taken to be on order.
ORDER_MS = 300_000


@dataclass(slots=True, eq=False)
class Leaf:
    """The work of one queue."""

    queue: QueueNode
    accounts: list[Account]
    # Each is a heap, and none is empty.
    lines: dict[Kind, list[Job]] = field(default_factory=dict)
    funded: dict[Run, None] = field(default_factory=dict)
    unfunded: dict[Run, None] = field(default_factory=dict)

    def scores(self, at_ms: float) -> list[float]:
        return [each.score(at_ms) for each in self.accounts]

    def backfill_scores(self, at_ms: float) -> list[float]:
        return [each.backfill_score(at_ms) for each in self.accounts]

    def first(self) -> Job | None:
        return min([line[0] for line in self.lines.values()], default=None)


class Promise(NamedTuple):
    job: Job
    choice: Choice
    closure: Closure


class Future:
    def __init__(self, scenario: Scenario, scores: Scores, draws: Draws, arrivals: Iterator[tuple[float, Job]]) -> None:
        self.scenario, self._scores, self._draws, self._arrivals = scenario, scores, draws, arrivals
        self.now_ms = 0.0
        self.room = Room(scenario.slots.capacities)
        self.free_gpus = sum(scenario.slots.gpus)
        self.leaves: dict[QueueNode, Leaf] = {}
        self.runs: dict[Run, None] = {}
        self.promises: list[Promise] = []
        # When each uid first started.
        self.starts: dict[str, float] = {}
        # A count of the steps that it has taken, which stands in for a clock.
        self.effort = len(scenario.runs) + len(scenario.lines)
        # A run that ends, a job that joins its line, or only a time at which to look again.
        self._events: list[tuple[float, int, Run | Job | None]] = []
        self._numbers = count()
        self._closures = [*scenario.windows, *scenario.bookings.values()]
        self._barred: dict[float, int] = {}
        # Answers that hold until a run begins or ends.
        self._borrows: dict[Choice, bool] = {}
        self._lacks_quota: dict[Choice, bool] = {}
        for kind, line in scenario.lines.items():
            self.leaf(kind.queue).lines[kind] = line.copy()
        for run in scenario.runs:
            self._begin(run.copy())
        for at_ms, job in scenario.returning:
            self.expect(at_ms, job)
        for closure in self._closures:
            self.expect(closure.start_ms)
            self.expect(closure.end_ms)
        for period in scenario.budget_periods:
            self.expect(period.end_ms)
        self._next_arrival = next(arrivals, None)

    @property
    def budgets(self) -> BudgetPeriod:
        return self._scores.budgets

    def leaf(self, queue: QueueNode) -> Leaf:
        if queue not in self.leaves:
            self.leaves[queue] = Leaf(queue, self._scores.path_of(queue))
        return self.leaves[queue]

    def expect(self, at_ms: float, event: Run | Job | None = None) -> None:
        if at_ms < inf:
            heappush(self._events, (at_ms, next(self._numbers), event))

    def next_event_ms(self) -> float:
        return min(self._events[0][0] if self._events else inf, self._next_arrival[0] if self._next_arrival else inf)

    def advance(self, at_ms: float, events_until_ms: float) -> None:
        """Moves the clock. Events up to the second time happen at once."""
        before_ms, self.now_ms, self._barred = self.now_ms, at_ms, {}
        while self._events and self._events[0][0] <= events_until_ms:
            event_ms, _, event = heappop(self._events)
            if isinstance(event, Job):
                self.now_ms = max(self.now_ms, event_ms)
                self.enqueue(event)
            elif event is None:
                self.now_ms = max(self.now_ms, event_ms)
            elif event in self.runs:
                self._end(event)
        while self._next_arrival and self._next_arrival[0] <= events_until_ms:
            self.enqueue(self._next_arrival[1])
            self._next_arrival = next(self._arrivals, None)
        if self.budgets.end_ms <= self.now_ms:
            self._scores.change_budgets(
                next(each for each in self.scenario.budget_periods if self.now_ms < each.end_ms)
            )
        for booking in self.scenario.bookings.values():
            if before_ms < booking.end_ms <= self.now_ms:
                self._end_booking(booking.owner)
        for window in self.scenario.windows:
            if before_ms < window.start_ms <= self.now_ms:
                self.evict(self.runs_on(window.slots))

    def _end_booking(self, name: str) -> None:
        """The work that still waits for it becomes ordinary work."""
        for leaf in list(self.leaves.values()):
            for kind in [each for each in leaf.lines if each.booking == name]:
                for job in leaf.lines.pop(kind):
                    self.enqueue(job)

    def enqueue(self, job: Job) -> None:
        if job.kind and job.kind.booking and self.scenario.bookings[job.kind.booking].end_ms <= self.now_ms:
            job = job._replace(kind=job.kind.afterwards)
        if job.kind:
            self.effort += 1
            heappush(self.leaf(job.kind.queue).lines.setdefault(job.kind, []), job)

    def dequeue(self, job: Job) -> None:
        assert job.kind
        lines = self.leaves[job.kind.queue].lines
        if (line := lines[job.kind])[0] is job:
            heappop(line)
        else:
            line.remove(job)
            line.sort()
        if not line:
            del lines[job.kind]

    def promise(self, job: Job, choice: Choice, closure: Closure) -> None:
        self.promises.append(Promise(job, choice, closure))
        self._barred = {}
        self.expect(closure.start_ms)

    def barred(self, job: Job, protection_ms: float) -> int:
        """The slots that others need before a run with this protection could be evicted."""
        assert job.kind
        if job.kind.booking:
            return self._needed(self.scenario.windows, 0)
        if self.promises and any(each.job is job for each in self.promises):
            others = (each.closure for each in self.promises if each.job is not job)
            return self._needed((*self._closures, *others), protection_ms)
        if protection_ms not in self._barred:
            promised = (each.closure for each in self.promises)
            self._barred[protection_ms] = self._needed((*self._closures, *promised), protection_ms)
        return self._barred[protection_ms]

    def _needed(self, closures: Iterable[Closure], protection_ms: float) -> int:
        slots = 0
        for each in closures:
            # Work with no protection may use nodes that are kept for someone, who can evict it.
            if each.start_ms <= self.now_ms + protection_ms and self.now_ms < each.end_ms:
                slots |= each.slots if protection_ms or not each.owner else 0
        return slots

    def runs_on(self, slots: int) -> list[Run]:
        self.effort += len(self.runs) // 8
        wanted = set(members(slots))
        return list({run: None for run in self.runs for slot, _ in run.place if slot in wanted})

    def has_gpus_for(self, gang: Gang) -> bool:
        # Parts of GPUs do not add up exactly.
        return gang.gpus <= self.free_gpus + 0.001 or gang.orders_nodes

    def borrows(self, choice: Choice) -> bool:
        if (known := self._borrows.get(choice)) is None:
            queue = choice.quota_queue
            known = self._borrows[choice] = bool(queue.parent) and quota.height(queue, choice.gang.demand) > 0
        return known

    def lacks_quota(self, choice: Choice) -> bool:
        if (known := self._lacks_quota.get(choice)) is None:
            known = self._lacks_quota[choice] = any(quota.shortages(choice.quota_queue, choice.gang.demand))
        return known

    def could_fit(self, gang: Gang) -> bool:
        """With no victims, if no slot were barred to it and it had the quota."""
        return self.has_gpus_for(gang) and self.room.pods_that_fit(gang.amount, -1) >= gang.pods

    def find(self, job: Job, choice: Choice, barred: int) -> Place | None:
        """Where it can start with no victims."""
        gang = choice.gang
        if not self.has_gpus_for(gang):
            return None
        if gang.demand and job.kind and not job.kind.booking and self.lacks_quota(choice):
            return None
        self.effort += len(gang.domains) // 4
        return self.room.find(gang, barred)

    def start(self, job: Job, choice: Choice, place: Place, funded: bool, delay_ms: float = 0) -> None:
        assert job.kind
        queue, quota_queue, gang = choice
        self.dequeue(job)
        self.starts.setdefault(job.order.uid, self.now_ms + (ORDER_MS if gang.orders_nodes else delay_ms))
        if self.promises:
            self.promises, self._barred = [each for each in self.promises if each.job is not job], {}
        protected_until_ms = self.now_ms + job.kind.protection_ms if funded else self.now_ms
        if job.kind.booking:
            protected_until_ms = self.scenario.bookings[job.kind.booking].end_ms
        self._begin(
            Run(job, queue, quota_queue, place, gang.gpus, gang.demand, funded, protected_until_ms, self.now_ms)
        )

    def promote(self, run: Run, protection_ms: float) -> None:
        self._charge(run, -1)
        run.funded, run.protected_until_ms = True, self.now_ms + protection_ms
        self._charge(run, +1)

    def evict(self, runs: Iterable[Run]) -> list[Job]:
        """Returns their jobs, which are back in line."""
        jobs = []
        for run in runs:
            self._end(run)
            left_ms = max(0.0, run.end_ms - self.now_ms) + run.queue.run_terms.restart_cost_ms
            jobs.append(run.job._replace(left_ms=left_ms))
            self.enqueue(jobs[-1])
        return jobs

    def close(self) -> None:
        """Gives back the quota, which the scenario's tree holds for one future at a time."""
        for run in self.runs:
            quota.use(run.quota_queue, run.demand, -1)

    def _begin(self, run: Run) -> None:
        job = run.job
        if job.left_ms is not None:
            left_ms = job.left_ms
        elif run.protected_until_ms > self.now_ms and not self.scenario.has_history:
            left_ms = run.protected_until_ms - self.now_ms
        else:
            left_ms = self._draws.left_ms(job.sweep, job.executed_ms)
        run.end_ms = self.now_ms + min(left_ms, job.limit_ms)
        self.expect(run.end_ms, run)
        self.runs[run] = None
        self._hold(run, +1)

    def _end(self, run: Run) -> None:
        del self.runs[run]
        self._hold(run, -1)

    def _hold(self, run: Run, sign: int) -> None:
        self.effort += 2 + len(run.place) // 4
        self.room.change(run.place, -sign)
        self.free_gpus -= sign * run.gpus if run.place else 0
        if run.demand:
            quota.use(run.quota_queue, run.demand, sign)
            self._borrows, self._lacks_quota = {}, {}
        self._charge(run, sign)

    def _charge(self, run: Run, sign: int) -> None:
        leaf, gpus = self.leaf(run.queue), sign * run.gpus
        runs = leaf.funded if run.funded else leaf.unfunded
        if sign > 0:
            runs[run] = None
        else:
            del runs[run]
        for account in leaf.accounts:
            if run.funded:
                account.funded.hold(gpus, self.now_ms)
                account.running_charge += gpus * run.queue.run_terms.min_runtime_ms / 2
            else:
                account.unfunded.hold(gpus, self.now_ms)
