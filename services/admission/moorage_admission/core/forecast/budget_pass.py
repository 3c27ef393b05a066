"""A coarse model of funded starts: the fast lane, and then each queue's head, lowest score first."""

from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from itertools import chain
from math import inf

from moorage_admission.core.forecast import starts
from moorage_admission.core.forecast.future import Future, Leaf
from moorage_admission.core.forecast.scenario import Choice, Job, Run
from moorage_admission.core.planning.reserving import MOST_PROMISES
from moorage_admission.core.policy.budget.victim_rules import MARGIN

# Behind so many blocked heads, no more are tried.
_MOST_BLOCKED = 12


class BudgetPass:
    def __init__(self, future: Future) -> None:
        self._future = future
        self._scores: dict[Leaf, list[float]] = {}
        # The slots of an untimed reservation.
        self._kept = 0

    def run(self) -> None:
        future, self._kept = self._future, 0
        leaves = [
            each for each in future.leaves.values() if each.queue.quota_queue and each.queue.quota_queue.has_budgets
        ]
        self._scores = {
            each: each.scores(future.now_ms) for each in leaves if each.lines or each.funded or each.unfunded
        }
        future.effort += len(self._scores)
        funded = future.budgets.funded
        turns = [
            (score, number, leaf)
            for number, (leaf, score) in enumerate(self._scores.items())
            if leaf.queue in funded and (leaf.lines or leaf.unfunded)
        ]
        for _, _, leaf in turns:
            self._serve_fast_lane(leaf)
        heapify(turns)
        blocked = 0
        while turns and blocked < _MOST_BLOCKED:
            _, number, leaf = heappop(turns)
            if self._serve(leaf):
                self._scores[leaf] = leaf.scores(future.now_ms)
                heappush(turns, (self._scores[leaf], number, leaf))
            elif leaf.lines:
                blocked += 1
                if (quota_queue := leaf.queue.quota_queue) and quota_queue.config.strict_fifo:
                    turns = sorted(each for each in turns if each[2].queue.quota_queue is not quota_queue)

    def _serve_fast_lane(self, leaf: Leaf) -> None:
        future = self._future
        for kind in [each for each in leaf.lines if each.fast]:
            while kind in leaf.lines:
                job = leaf.lines[kind][0]
                barred = future.barred(job, kind.protection_ms)
                if not (
                    starts.start_in_free_room(future, job, kind.choices, barred, True)
                    or starts.start_over(future, job, kind.choices[0], self._fast_lane_victims(leaf), barred)
                ):
                    break

    def _fast_lane_victims(self, leaf: Leaf) -> Iterator[Run]:
        unfunded = (run for each in self._scores for run in each.unfunded)
        funded = (run for each, score in self._scores.items() if score >= self._scores[leaf] for run in each.funded)
        now_ms = self._future.now_ms
        return (run for run in chain(unfunded, funded) if len(run.place) == 1 and run.protected_until_ms <= now_ms)

    def _serve(self, leaf: Leaf) -> bool:
        """Says whether it started or promoted something."""
        heads, wanted = list[Job](), 0
        for job in sorted([line[0] for kind, line in leaf.lines.items() if not kind.booking]):
            if job.kind and not job.kind.slots & wanted:
                heads.append(job)
                wanted |= job.kind.slots
        self._future.effort += 1 + len(leaf.lines) // 4
        return self._promote(leaf, heads) or any(self._start(leaf, job) for job in heads)

    def _promote(self, leaf: Leaf, heads: list[Job]) -> bool:
        future = self._future
        for run in sorted(leaf.unfunded, key=lambda each: each.job.order):
            if kind := run.job.kind:
                barred = future.barred(run.job, kind.protection_ms) | self._kept
                for head in heads:
                    barred |= head.kind.slots if head.kind and head.order < run.job.order else 0
                if not any(barred >> slot & 1 for slot, _ in run.place):
                    future.promote(run, kind.protection_ms)
                    return True
        return False

    def _start(self, leaf: Leaf, job: Job) -> bool:
        future, kind = self._future, job.kind
        assert kind
        barred = future.barred(job, kind.protection_ms) | self._kept
        if starts.start_in_free_room(future, job, kind.choices, barred, True):
            return True
        if not kind.preempts:
            return False
        unfunded, funded = self._victims(leaf, job)
        unprotected = [run for run in funded if run.protected_until_ms <= future.now_ms]
        could_fit = future.free_gpus + sum([run.gpus for run in unfunded + unprotected]) >= kind.gang.gpus
        for choice in kind.choices if could_fit else ():
            victims = starts.cheapest_first(unfunded, choice) + starts.cheapest_first(unprotected, choice)
            if starts.start_over(future, job, choice, victims, barred):
                return True
        if future.has_gpus_for(kind.gang) and self._start_by_moving(job, kind.choices[0], barred):
            return True
        if kind.reserves_after_ms < inf:
            self._reserve(job, unfunded + funded)
        return False

    def _start_by_moving(self, job: Job, choice: Choice, barred: int) -> bool:
        """There are GPUs enough, in the wrong places. Runs that are smaller than its pods go to the gaps."""
        future, amount = self._future, choice.gang.amount
        future.effort += len(future.runs) // 16
        small = [run for run in future.runs if len(run.place) == 1 and run.place[0][1] < amount]
        movable = [run for run in small if run.protected_until_ms <= future.now_ms and run.job.kind]
        movable.sort(key=lambda run: -future.room.free[run.place[0][0]])
        if not (victims := starts.victims_among(future, movable, choice, barred)):
            return False
        moved = future.evict(victims)
        started = starts.start_in_free_room(future, job, (choice,), barred, True)
        for each in moved:
            assert each.kind
            starts.start_in_free_room(future, each, each.kind.choices, future.barred(each, 0), False)
        return started

    def _reserve(self, job: Job, victims: list[Run]) -> None:
        future, kind = self._future, job.kind
        assert kind
        rivals = [each for each in future.promises if each.closure.slots & kind.slots]
        if len(rivals) >= MOST_PROMISES or any(each.job is job for each in rivals):
            return
        # Nodes that are needed only once its own protection would be over can be promised to it first.
        free_in_ms = max([1, *(run.protected_until_ms - future.now_ms for run in victims)])
        barred = future.barred(job, free_in_ms + kind.protection_ms)
        near_ms = future.now_ms + kind.queue.run_terms.min_runtime_ms
        could_fit = future.free_gpus + sum([run.gpus for run in victims]) >= kind.gang.gpus
        if could_fit and starts.promise_over(future, job, kind.choices[0], victims, barred):
            self._kept &= ~kind.slots
        elif not self._kept & kind.slots and all(each.closure.start_ms > near_ms for each in rivals):
            self._kept |= starts.untimed_reservation(future, kind.choices[0], barred)

    def _victims(self, leaf: Leaf, job: Job) -> tuple[list[Run], list[Run]]:
        """The unfunded runs that it may evict, and the funded ones once their protection has ended."""
        assert job.kind
        unfunded, funded = [run for run in leaf.unfunded if run.job.order > job.order], list[Run]()
        charge, mine = job.kind.gang.gpus * leaf.queue.run_terms.min_runtime_ms / 2, self._scores[leaf]
        for rival, theirs in self._scores.items():
            if theirs > mine and rival.queue.quota_queue is leaf.queue.quota_queue:
                unfunded += rival.unfunded
                for level, (account, other) in enumerate(zip(leaf.accounts, rival.accounts, strict=False)):
                    if account is not other:
                        if theirs[level] > (mine[level] + charge / account.fraction) * MARGIN:
                            funded += rival.funded
                        break
        self._future.effort += (len(self._scores) + len(funded) + len(unfunded)) // 16
        return unfunded, funded
