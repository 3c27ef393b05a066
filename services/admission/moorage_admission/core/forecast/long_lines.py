"""Start times for the jobs that a play did not reach: the work ahead of each, divided by its queue's rate."""

from collections.abc import Iterable, Iterator
from random import Random
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from moorage.store.queue_tree import QueueNode
from moorage_admission.core.forecast.budget_periods import BudgetPeriod
from moorage_admission.core.forecast.run_history import Likeness
from moorage_admission.core.forecast.run_lengths import Draws
from moorage_admission.core.forecast.scenario import Job, Kind, Scenario

_DRAWS_FOR_A_MEAN = 32


class _Work:
    """For how long each job would keep all its nodes busy, and all its quota."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario, self._draws = scenario, Draws(scenario.lengths, Random(0))
        self._means_ms: dict[Likeness, float] = {}
        self._parts: dict[Kind | None, tuple[float, float]] = {}

    def _parts_of(self, kind: Kind) -> tuple[float, float]:
        gang, most = kind.gang, kind.quota_queue.potential
        at_once = self._scenario.slots.empty.pods_that_fit(gang.amount, kind.slots) // max(1, gang.pods)
        of_quota = (1 / max(1, most.get(each, 0) // amount) for each, amount in gang.demand.items() if amount)
        return 1 / at_once if at_once else 0.0, max(of_quota, default=0.0)

    def of(self, job: Job) -> tuple[float, float]:
        if (likeness := job.sweep.likeness) not in self._means_ms:
            draws = (self._draws.length_ms(job.sweep) for _ in range(_DRAWS_FOR_A_MEAN))
            self._means_ms[likeness] = fmean(draws)
        if job.kind and job.kind not in self._parts:
            self._parts[job.kind] = self._parts_of(job.kind)
        length_ms, (of_nodes, of_quota) = min(self._means_ms[likeness], job.limit_ms), self._parts[job.kind]
        return length_ms * of_nodes, length_ms * of_quota


def _pools(jobs: Iterable[Job]) -> list[dict[QueueNode, list[Job]]]:
    """The lines that compete for the same nodes. Outside budgets, the queues that use one quota are one line."""
    by_kind: dict[Kind | None, list[Job]] = {}
    for job in jobs:
        by_kind.setdefault(job.kind, []).append(job)
    pools: dict[int, dict[QueueNode, list[Job]]] = {}
    for kind in sorted(filter(None, by_kind), key=lambda each: -each.slots.bit_count()):
        lines = pools.setdefault(next((slots for slots in pools if slots & kind.slots), kind.slots), {})
        lines.setdefault(kind.queue if kind.quota_queue.has_budgets else kind.quota_queue, []).extend(by_kind[kind])
    return list(pools.values())


def _progress(
    totals_ms: dict[QueueNode, float], periods: list[BudgetPeriod], from_ms: float
) -> tuple[list[float], NDArray[np.float64]]:
    """The times at which a line empties or the budgets change, and each line's work done by each of them."""
    totals = np.array(list(totals_ms.values()))
    times_ms, left = [from_ms], [totals]
    for period in periods:
        # A queue with no budget gets what the others leave.
        weights = np.array([max(period.fractions[queue], 1e-6) for queue in totals_ms])
        while times_ms[-1] < period.end_ms and (busy := left[-1] > 0).any():
            rates = weights / weights[busy].sum()
            empty_in_ms = left[-1] / rates
            step_ms = min(empty_in_ms[busy].min(), period.end_ms - times_ms[-1])
            left.append(np.maximum(0, empty_in_ms - step_ms) * rates)
            times_ms.append(times_ms[-1] + step_ms)
    return times_ms, totals - np.array(left)


class LongLines:
    def __init__(self, scenario: Scenario) -> None:
        self._work, self._periods = _Work(scenario), scenario.budget_periods

    def waits_ms(self, jobs: Iterable[Job], from_ms: float) -> Iterator[tuple[str, float]]:
        """By uid, from that time. A pool's lines are served at once, in proportion to their budgets."""
        for lines in _pools(jobs):
            totals = {
                queue: np.cumsum([self._work.of(job) for job in sorted(line)], axis=0) for queue, line in lines.items()
            }
            times_ms, done = _progress({queue: each[-1, 0] for queue, each in totals.items()}, self._periods, from_ms)
            for (queue, line), own_done in zip(lines.items(), done.T, strict=True):
                of_nodes, of_quota = np.vstack([[0.0, 0.0], totals[queue][:-1]]).T
                # Once the line is empty, its work done stays the same.
                emptied = own_done.argmax() + 1
                for_nodes_ms = np.interp(of_nodes, own_done[:emptied], times_ms[:emptied]) - from_ms
                uids = (job.order.uid for job in sorted(line))
                yield from zip(uids, np.maximum(for_nodes_ms, of_quota).tolist(), strict=True)
