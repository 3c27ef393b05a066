"""Learns how far to stretch the likely waits, so that nine in ten workloads start by their likely time."""

from collections.abc import Iterable
from itertools import islice
from statistics import NormalDist
from typing import NamedTuple

from moorage.model.workload import StartForecast, Workload
from moorage_admission.core.forecast.log_waits import log_wait

# The part of the workloads that should start by their likely time.
LIKELY = 0.9
_MOST_FORECASTS = 5_000
_RENEW_MS = 60_000
# A pause of admissions, or one sweep of like jobs, would otherwise move it without limit.
_WIDEST_STRETCH = 1.5
# It begins as if it had seen so many forecasts, with errors of this spread, that needed no stretch.
_PRIOR_FORECASTS, _PRIOR_SPREAD = 20, 0.5


class _Need(NamedTuple):
    """The stretch with which a workload would have started just at its likely time."""

    stretch: float
    # If so, the stretch is only a lower bound.
    still_waits: bool = False


def _prior() -> list[_Need]:
    quantile = NormalDist(0, _PRIOR_SPREAD).inv_cdf
    parts = ((number + 0.5) / _PRIOR_FORECASTS for number in range(_PRIOR_FORECASTS))
    return [_Need(quantile(part) - quantile(LIKELY + 0.5 / _PRIOR_FORECASTS)) for part in parts]


def _enough_for_most(needs: Iterable[_Need]) -> float:
    """By Kaplan and Meier's estimator. The long waits end last, so the starts alone would flatter the forecasts."""
    ascending, late = sorted(needs), 1.0
    for number, need in enumerate(ascending):
        if not need.still_waits:
            late *= 1 - 1 / (len(ascending) - number)
        if late < 1 - LIKELY - 1e-9:
            return need.stretch
    return ascending[-1].stretch


class _Told(NamedTuple):
    at_ms: int
    # The logarithm of the likely wait, with no stretch.
    unstretched: float

    def need(self, until_ms: int, still_waits: bool = False) -> _Need:
        return _Need(log_wait(max(0, until_ms - self.at_ms)) - self.unstretched, still_waits)


class Calibration:
    """A stretch is added to the logarithm of a wait."""

    def __init__(self) -> None:
        # By uid, oldest first. A need takes the place of a forecast once its workload has started.
        self._forecasts: dict[str, _Told | _Need] = {}
        self._stretch, self._renew_at_ms = 0.0, 0

    def note(self, workload: Workload, forecast: StartForecast) -> None:
        """For a first forecast, made with the present stretch. A likely time that is a promise says nothing of that."""
        promise = workload.status.reservation
        if not (promise and 0 < promise.promised_at_ms <= forecast.likely_by_ms):
            likely = log_wait(forecast.likely_by_ms - forecast.made_at_ms)
            self._forecasts[workload.spec.uid] = _Told(forecast.made_at_ms, likely - self._stretch)
        if len(self._forecasts) > _MOST_FORECASTS:
            self._forecasts = dict(islice(self._forecasts.items(), _MOST_FORECASTS // 10, None))

    def note_start(self, uid: str, at_ms: int) -> None:
        if isinstance(told := self._forecasts.get(uid), _Told):
            self._forecasts[uid] = told.need(at_ms)

    def forget(self, uid: str) -> None:
        self._forecasts.pop(uid, None)

    def stretch(self, now_ms: int) -> float:
        if now_ms >= self._renew_at_ms:
            needs = (each.need(now_ms, True) if isinstance(each, _Told) else each for each in self._forecasts.values())
            stretch = _enough_for_most([*_prior(), *needs])
            self._stretch = min(max(stretch, -_WIDEST_STRETCH), _WIDEST_STRETCH)
            self._renew_at_ms = now_ms + _RENEW_MS
        return self._stretch
