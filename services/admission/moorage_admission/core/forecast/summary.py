"""Turns a workload's waits in the plays into an expected and a likely wait, with the help of recent real waits."""

from collections.abc import Iterable
from itertools import pairwise
from math import hypot, sqrt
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

    def after(self, waited_ms: float) -> "Precedent | None":
        """For the rest of a wait. It says less as it runs out."""
        left_ms = self.wait_ms - waited_ms
        return Precedent(left_ms, self.scatter * self.wait_ms / left_ms) if left_ms > 0 else None


def _is_similar(wait: PastWait, likeness: Likeness) -> bool:
    theirs = wait.likeness
    same_terms = (theirs.priority, theirs.min_runtime_ms) == (likeness.priority, likeness.min_runtime_ms)
    return same_terms and likeness.milli_gpus / 2 <= theirs.milli_gpus <= likeness.milli_gpus * 2


class Precedents:
    def __init__(self, past: Iterable[PastWaits]) -> None:
        self._by_queue = dict(past)
        self._known: dict[Likeness, Precedent | None] = {}

    def of(self, likeness: Likeness) -> Precedent | None:
        if likeness not in self._known:
            waits_ms = [each.wait_ms for each in self._by_queue.get(likeness.queue, ()) if _is_similar(each, likeness)]
            steps = [abs(one - other) for one, other in pairwise(map(log_wait, waits_ms[-_STEADINESS_WAITS:]))]
            scatter = median([*steps, _FIRST_SCATTER]) + _LEAST_SCATTER
            self._known[likeness] = Precedent(median(waits_ms[-_PRECEDENT_WAITS:]), scatter) if waits_ms else None
        return self._known[likeness]


def expected_and_likely_ms(
    waits_ms: Iterable[float], precedent: Precedent | None = None, stretch: float = 0
) -> tuple[float, float]:
    """The more the plays scatter, the more the precedent counts. It never brings the likely wait forward."""
    logs = sorted(map(log_wait, waits_ms))
    outliers = len(logs) // 5
    expected = played = fmean(logs[outliers : len(logs) - outliers])
    deviation = sqrt(fmean([(each - played) ** 2 for each in logs]))
    if precedent:
        weight = deviation**4 / (deviation**4 + precedent.scatter**2)
        pull = weight * (log_wait(precedent.wait_ms) - played)
        expected += min(max(pull, -_MOST_DOWN * deviation), _MOST_UP * deviation)
    likely = max(expected, played) + hypot(_LIKELY_DEVIATIONS * deviation, _UNFORESEEN) + stretch
    return wait_ms_of(expected), wait_ms_of(max(expected, likely))
