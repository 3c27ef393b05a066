"""Draws future arrivals by playing a stretch of the recent past again, which keeps its bursts."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from heapq import merge
from itertools import count, islice
from math import ceil
from operator import itemgetter
from statistics import median_low
from typing import NamedTuple

from moorage.model.workload import Workload, WorkloadSpec
from moorage.store.queue_tree import OrderKey
from moorage_admission.core.forecast.run_history import MOST_GROUPS, RUNS_PER_GROUP, Likeness, PastRuns, likeness_of
from moorage_admission.core.forecast.run_lengths import Sweep
from moorage_admission.core.forecast.scenario import Job, Kind, Scenario

_DAY_MS = 86_400_000
# The stretch is at least so long, so that one burst is not taken for a steady rate.
_SHORTEST_MS, _LONGEST_MS = _DAY_MS, 28 * _DAY_MS
_MOST_PER_GROUP = 4 * RUNS_PER_GROUP


def _could_have_started(workload: Workload) -> bool:
    wait = workload.status.wait
    return bool(workload.status.attempt) or wait is None or wait.cause.is_transient


class _Stream(NamedTuple):
    """The arrivals of one group in a period that ends now."""

    kind: Kind
    likeness: Likeness
    period_ms: int
    # In ascending order.
    arrived_at_ms: list[int]

    def replayed(self, now_ms: int, back_ms: int) -> Iterator[tuple[float, Job]]:
        """From so long ago, round and round."""
        from_ms = now_ms - back_ms % self.period_ms
        for number in count(bisect_left(self.arrived_at_ms, from_ms)):
            rounds, index = divmod(number, len(self.arrived_at_ms))
            in_ms = self.arrived_at_ms[index] + rounds * self.period_ms - from_ms
            order = OrderKey(-self.likeness.priority, now_ms + in_ms + 1, 0, "")
            yield in_ms, Job(order, self.kind, Sweep.of(self.likeness, self.arrived_at_ms[index]))


class Arrivals:
    def __init__(self, scenario: Scenario, past: Iterable[PastRuns]) -> None:
        self._now_ms = now_ms = scenario.now_ms
        times: dict[Likeness, list[int]] = {}
        examples: dict[Likeness, WorkloadSpec] = {}
        # For the groups that have forgotten their earlier runs.
        known_since_ms: dict[Likeness, int] = {}
        for likeness, example, arrived_at_ms, _ in past:
            times[likeness] = list(arrived_at_ms)
            if example:
                examples[likeness] = example
            if len(arrived_at_ms) == RUNS_PER_GROUP:
                known_since_ms[likeness] = median_low(arrived_at_ms[: RUNS_PER_GROUP // 8])
        for workload in filter(_could_have_started, scenario.unfinished):
            times.setdefault(likeness := likeness_of(workload), []).append(workload.status.submitted_at_ms)
            examples.setdefault(likeness, workload.spec)
        first_at_ms = min(map(min, times.values()), default=now_ms)
        self._streams: list[_Stream] = []
        for likeness, example in islice(examples.items(), MOST_GROUPS):
            period_ms = min(max(now_ms - known_since_ms.get(likeness, first_at_ms), _SHORTEST_MS), _LONGEST_MS)
            recent = sorted(each for each in times[likeness] if each >= now_ms - period_ms)[-_MOST_PER_GROUP:]
            if recent and (kind := scenario.kind_of(Workload(example))) and not kind.booking:
                self._streams.append(_Stream(kind, likeness, period_ms, recent))

    def draw(self, part: float) -> Iterator[tuple[float, Job]]:
        """Each after its time from now, in order and without end. `part`, from 0 to 1, says how long ago it begins."""
        # Whole days keep the time of day.
        back_ms = ceil(part * _LONGEST_MS / _DAY_MS) * _DAY_MS
        replayed = merge(*(each.replayed(self._now_ms, back_ms) for each in self._streams), key=itemgetter(0))
        for number, (in_ms, job) in enumerate(replayed):
            yield in_ms, job._replace(order=job.order._replace(arrival=number))
