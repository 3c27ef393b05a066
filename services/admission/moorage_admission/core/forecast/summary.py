"""Turns a workload's waits in the plays into an expected and a likely wait, with the help of recent real waits."""

from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from math import hypot, sqrt
from operator import attrgetter
from statistics import NormalDist, fmean, median
from typing import NamedTuple

from moorage_admission.core.forecast.calibration import LIKELY
from moorage_admission.core.forecast.log_waits import log_wait, wait_ms_of
from moorage_admission.core.forecast.run_history import Likeness, PastWait, PastWaits

# Of the similar waits: how many give the precedent, and how many show how steady it is.
_PRECEDENT_WAITS, _STEADINESS_WAITS = 8, 12
# The scatter of a precedent with only one wait, and what is added to every scatter.
_FIRST_SCATTER, _LEAST_SCATTER = 0.2, 0.05
# How far the precedent may move the expected wait, in standard deviations of the plays. Long waits in the past say
# little once the line that caused them has gone.
_MOST_DOWN, _MOST_UP = 3, 1
_LIKELY_DEVIATIONS = NormalDist().inv_cdf(LIKELY)
# The plays know nothing of what the history has never seen. For that, the likely wait starts at about twice the
# expected one, and `calibration.py` corrects it.
_UNFORESEEN = 0.65


class Precedent(NamedTuple):
    """What similar workloads have waited of late."""

    wait_ms: float
    # The usual difference between the logarithms of two such waits in a row.
    scatter: float
    # How much longer the wait is if those that still wait are counted too. It shows early that a line has slowed.
    rise_ms: float = 0

    def after(self, waited_ms: float) -> "Precedent | None":
        """For the rest of a wait. It says less as it runs out."""
        left_ms = self.wait_ms - waited_ms
        return Precedent(left_ms, self.scatter * self.wait_ms / left_ms, self.rise_ms) if left_ms > 0 else None


def _is_similar(theirs: Likeness, likeness: Likeness) -> bool:
    same_terms = (theirs.priority, theirs.min_runtime_ms) == (likeness.priority, likeness.min_runtime_ms)
    return same_terms and likeness.milli_gpus / 2 <= theirs.milli_gpus <= likeness.milli_gpus * 2


class Precedents:
    def __init__(self, past: Iterable[PastWaits], ongoing: Iterable[PastWait]) -> None:
        """`ongoing` has the waits so far of the workloads that have yet to start."""
        self._by_queue = dict(past)
        self._longest_ongoing: dict[str, list[PastWait]] = {}
        seen = Counter[tuple[str, int, int | None, int]]()
        for each in sorted(ongoing, key=attrgetter("wait_ms"), reverse=True):
            queue, _, milli_gpus, min_runtime_ms, priority = each.likeness
            seen[key := (queue, milli_gpus, min_runtime_ms, priority)] += 1
            if seen[key] <= _PRECEDENT_WAITS:
                self._longest_ongoing.setdefault(queue, []).append(each)
        self._known: dict[Likeness, Precedent | None] = {}

    def of(self, likeness: Likeness) -> Precedent | None:
        if likeness not in self._known:
            self._known[likeness] = self._find(likeness)
        return self._known[likeness]

    def _find(self, likeness: Likeness) -> Precedent | None:
        def similar_ms(waits: Iterable[PastWait]) -> list[int]:
            return [each.wait_ms for each in waits if _is_similar(each.likeness, likeness)]

        if not (waits_ms := similar_ms(self._by_queue.get(likeness.queue, ()))):
            return None
        steps = [abs(one - other) for one, other in pairwise(map(log_wait, waits_ms[-_STEADINESS_WAITS:]))]
        recent_ms = waits_ms[-_PRECEDENT_WAITS:]
        usual_ms = median(recent_ms)
        ongoing_ms = similar_ms(self._longest_ongoing.get(likeness.queue, ()))[:_PRECEDENT_WAITS]
        rise_ms = median([*recent_ms, *(each for each in ongoing_ms if each > usual_ms)]) - usual_ms
        return Precedent(usual_ms, median([*steps, _FIRST_SCATTER]) + _LEAST_SCATTER, rise_ms)


def expected_and_likely_ms(
    waits_ms: Iterable[float], precedent: Precedent | None = None, stretch: float = 0
) -> tuple[float, float]:
    """The more the plays scatter, the more the precedent counts. It never brings the likely wait forward."""
    logs = sorted(map(log_wait, waits_ms))
    outliers = len(logs) // 5
    expected = cautious = played = fmean(logs[outliers : len(logs) - outliers])
    deviation = sqrt(fmean([(each - played) ** 2 for each in logs]))
    if precedent:
        weight = deviation**4 / (deviation**4 + precedent.scatter**2)
        pull = weight * (log_wait(precedent.wait_ms) - played)
        expected += min(max(pull, -_MOST_DOWN * deviation), _MOST_UP * deviation)
        cautious = max(played, min(log_wait(precedent.wait_ms + precedent.rise_ms), played + _MOST_UP * deviation))
    likely = cautious + hypot(_LIKELY_DEVIATIONS * deviation, _UNFORESEEN) + stretch
    return wait_ms_of(expected), wait_ms_of(max(expected, likely))
