"""A coarse model of starts in queue order: all of those under quota, and the unfunded ones under budgets."""

from collections.abc import Iterable, Iterator
from heapq import heappop, heappush
from typing import NamedTuple

from moorage.model.config import Reach, Sharing
from moorage.store import quota
from moorage.store.queue_tree import QueueNode
from moorage_admission.core.forecast import starts
from moorage_admission.core.forecast.future import Future, Leaf
from moorage_admission.core.forecast.holds import Holds
from moorage_admission.core.forecast.scenario import Choice, Job, Kind, Run


class _Turn(NamedTuple):
    rank: list[float]
    job: Job
    leaf: Leaf
    # A heap, with the first job of each other kind.
    untried: list[Job]
    scores: list[float]


def _may_evict(kind: Kind) -> bool:
    policy = kind.quota_queue.config.preemption
    return kind.preempts and bool(policy.within or policy.reclaim)


def _is_in_reach(run: Run, job: Job, reach: Reach) -> bool:
    if reach is Reach.LOWER:
        return run.job.order.minus_priority > job.order.minus_priority
    return run.job.order > job.order


class QueuePass:
    def __init__(self, future: Future) -> None:
        self._future, self._holds = future, Holds(future)
        self._reserves = any(each.reserves for each in future.scenario.state.tree.values())
        # The strict queues whose first job could not start.
        self._stopped: set[QueueNode] = set()
        self._has_evicted = False

    def run(self) -> None:
        """Queues take turns, each with its first untried job. One that need not borrow passes none of its own queue."""
        future, turns = self._future, list[_Turn]()
        self._stopped, self._has_evicted = set(), False
        if self._reserves:
            self._holds.renew()
        for leaf in future.leaves.values():
            if untried := sorted([line[0] for kind, line in leaf.lines.items() if self._is_worth_a_turn(kind)]):
                heappush(turns, self._turn(leaf, untried, leaf.backfill_scores(future.now_ms)))
            future.effort += len(leaf.lines) // 8 + len(untried)
        while turns and not self._has_evicted:
            _, job, leaf, untried, scores = heappop(turns)
            kind = job.kind
            assert kind
            if self._start(leaf.lines[kind][0], kind):
                scores = leaf.backfill_scores(future.now_ms)
                if kind in leaf.lines:
                    heappush(untried, leaf.lines[kind][0])
            if untried:
                heappush(turns, self._turn(leaf, untried, scores))

    def _turn(self, leaf: Leaf, untried: list[Job], scores: list[float]) -> _Turn:
        job = heappop(untried)
        assert job.kind
        return _Turn(self._rank(job.kind, scores), job, leaf, untried, scores)

    def _rank(self, kind: Kind, scores: list[float]) -> list[float]:
        if not kind.quota_queue.parent:
            return [0, *scores]
        shares = [share for [share] in kind.quota_queue.cohort_order]
        return [*shares, all(map(self._future.borrows, kind.choices)), *scores]

    def _is_worth_a_turn(self, kind: Kind) -> bool:
        own = kind.quota_queue.config
        if kind.booking or len(kind.choices) > 1 or own.strict_fifo or self._future.could_fit(kind.gang):
            return True
        return kind.preempts and (bool(own.preemption.within) or self._may_reclaim(kind.choices[0]))

    def _may_reclaim(self, choice: Choice) -> bool:
        own = choice.quota_queue
        if not (own.parent and own.config.preemption.reclaim):
            return False
        return own.parent.sharing is Sharing.DOMINANT_SHARE or not self._future.borrows(choice)

    def _start(self, job: Job, kind: Kind) -> bool:
        if kind.booking:
            return self._start_in_booking(job, kind)
        choices = [each for each in kind.choices if each.quota_queue not in self._stopped]
        attempts = [(each, self._reserves) for each in choices]
        if self._reserves:
            attempts += [(each, False) for each in choices if self._holds.may_pass(each)]
        if self._start_in_one_of(job, kind, attempts):
            if self._holds.release(job):
                # The next in line reserves before those behind it get their turn.
                self._holds.renew()
            return True
        if kind.quota_queue.config.strict_fifo:
            self._stopped.add(kind.quota_queue)
        return False

    def _start_in_one_of(self, job: Job, kind: Kind, attempts: list[tuple[Choice, bool]]) -> bool:
        """Each is a choice, and whether it heeds the holds. It evicts only if none of them finds free room."""
        future, funded = self._future, not kind.quota_queue.has_budgets
        for choice, heeds_holds in attempts:
            if future.could_fit(choice.gang) and starts.start_in_free_room(
                future, job, (choice,), self._barred(job, choice, heeds_holds), funded
            ):
                return True
        for choice, heeds_holds in attempts if _may_evict(kind) else ():
            borrowed = [*self._borrowed_runs(job, choice)]
            victims = (borrowed and self._cheapest_first(borrowed, choice)) + self._own_runs(job, choice)
            if victims and starts.start_over(future, job, choice, victims, self._barred(job, choice, heeds_holds)):
                # The victims have kept their places in line, so the pass begins again with them.
                self._has_evicted = True
                future.expect(future.now_ms + 1)
                return True
        return False

    def _barred(self, job: Job, choice: Choice, heeds_holds: bool) -> int:
        future, kind = self._future, job.kind
        assert kind
        slots = self._holds.kept_from(job, choice) if heeds_holds else 0
        if choice.quota_queue.has_budgets:
            return slots | future.barred(job, 0)
        # Outside budgets nobody may evict it for a promise, so it must end in time.
        for promise in future.promises:
            if promise.job is not job and future.now_ms + job.limit_ms > promise.closure.start_ms:
                slots |= promise.closure.slots
        return slots | future.barred(job, kind.protection_ms)

    def _start_in_booking(self, job: Job, kind: Kind) -> bool:
        future = self._future
        if future.now_ms < future.scenario.bookings[kind.booking].start_ms:
            return False
        barred = future.barred(job, 0)
        if starts.start_in_free_room(future, job, kind.choices, barred, True):
            return True
        others = (run for run in future.runs_on(kind.slots) if not (run.job.kind and run.job.kind.booking))
        return starts.start_over(future, job, kind.choices[0], others, barred)

    def _cheapest_first(self, runs: Iterable[Run], choice: Choice) -> list[Run]:
        """The lowest priority first, then those that free a whole pod's place, and then the least lost work."""
        now_ms, amount = self._future.now_ms, choice.gang.amount

        def price(run: Run) -> tuple[int, bool, float]:
            terms = run.queue.run_terms
            lost_ms = terms.restart_cost_ms + min(now_ms - run.start_ms, terms.unsaved_cap_ms)
            is_narrow = not run.place or run.place[0][1] < amount
            return -run.job.order.minus_priority, is_narrow, run.gpus * lost_ms

        return sorted(runs, key=price)

    def _evictable(self, quota_queue: QueueNode, job: Job, choice: Choice, reach: Reach) -> list[Run]:
        future = self._future
        leaves = filter(None, map(future.leaves.get, quota_queue.subtree()))
        runs = [run for leaf in leaves for run in (*leaf.unfunded, *leaf.funded)]
        future.effort += 1 + len(runs) // 4
        runs = [run for run in runs if run.protected_until_ms <= future.now_ms]
        if reach is not Reach.ANY:
            runs = [run for run in runs if _is_in_reach(run, job, reach)]
        return self._cheapest_first(runs, choice)

    def _own_runs(self, job: Job, choice: Choice) -> list[Run]:
        own = choice.quota_queue
        reach = own.config.preemption.within
        return self._evictable(own, job, choice, reach) if reach and not own.has_budgets else []

    def _borrowed_runs(self, job: Job, choice: Choice) -> Iterator[Run]:
        """As many as take each other queue down to its quota, or under fair sharing down to this queue's share."""
        if not self._may_reclaim(choice):
            return
        own = choice.quota_queue
        share, reach = quota.share(own, choice.gang.demand), own.config.preemption.reclaim
        rivals = {leaf.queue.quota_queue: None for leaf in self._future.leaves.values()}
        for rival in filter(None, rivals):
            if rival is not own and rival.path[-1] is own.path[-1] and rival.share[0] > share:
                above = {each: rival.usage.used.get(each, 0) - rival.quota.get(each, 0) for each in choice.gang.demand}
                spare = {each: amount * (1 - share / rival.share[0]) for each, amount in above.items()}
                for run in self._evictable(rival, job, choice, reach):
                    if not (spare := {each: amount for each, amount in spare.items() if amount > 0}):
                        break
                    if not spare.keys().isdisjoint(run.demand):
                        spare = {each: amount - run.demand.get(each, 0) for each, amount in spare.items()}
                        yield run
