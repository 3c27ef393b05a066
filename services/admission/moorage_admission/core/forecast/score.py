"""Scores the first forecast that each workload gets against its real start."""

from collections.abc import Mapping

import msgspec

from moorage.model.calendar import ForecastScore
from moorage.model.forecasts import awaits_start
from moorage.model.value import Value
from moorage.model.workload import StartForecast, Workload
from moorage.store.journal import Journal
from moorage_admission.core.forecast.calibration import Calibration

_NOTE = "forecast-score"
# Starts are summed in batches, and the oldest batch leaves whole. So the score is over the last 900 to 1,000.
_BATCH, _BATCHES = 100, 10


class _Sums(Value, frozen=True, array_like=True):
    scored: int = 0
    error_ms: int = 0
    in_time: int = 0


class Scorer:
    def __init__(self, notes: Mapping[str, bytes], now_ms: int, calibration: Calibration) -> None:
        stored = notes.get(_NOTE)
        self._batches = msgspec.msgpack.decode(stored, type=tuple[_Sums, ...]) if stored else ()
        self._since_ms, self._calibration = now_ms, calibration
        self._first: dict[str, StartForecast] = {}

    def note(self, workload: Workload, forecast: StartForecast | None) -> None:
        """Two kinds would flatter the score: work that has yet to be tried, and work that an earlier leader saw."""
        status = workload.status
        is_new = not status.attempt and status.submitted_at_ms >= self._since_ms
        if forecast and is_new and status.wait and awaits_start(status) and workload.spec.uid not in self._first:
            self._first[workload.spec.uid] = forecast
            self._calibration.note(workload, forecast)

    def observe(self, journal: Journal) -> None:
        """Scores the starts of one step, and adds the sums to its journal so that they outlast a restart."""
        before = self._batches
        for uid in [uid for uid in journal.workloads if uid in self._first]:
            workload = journal.workloads[uid]
            if workload and awaits_start(workload.status):
                continue
            forecast = self._first.pop(uid)
            if workload and workload.status.attempt and workload.status.admitted_at_ms:
                self._add(forecast, workload.status.admitted_at_ms)
                self._calibration.note_start(uid, workload.status.admitted_at_ms)
            else:
                self._calibration.forget(uid)
        if self._batches is not before:
            journal.note(_NOTE, msgspec.msgpack.encode(self._batches))

    def _add(self, forecast: StartForecast, started_at_ms: int) -> None:
        batches = list(self._batches)
        last = batches.pop() if batches and batches[-1].scored < _BATCH else _Sums()
        error_ms, in_time = abs(started_at_ms - forecast.expected_at_ms), started_at_ms <= forecast.likely_by_ms
        batches.append(_Sums(last.scored + 1, last.error_ms + error_ms, last.in_time + in_time))
        self._batches = tuple(batches[-_BATCHES:])

    def score(self) -> ForecastScore:
        batches = self._batches
        if not (scored := sum(each.scored for each in batches)):
            return ForecastScore()
        error_ms, in_time = sum(each.error_ms for each in batches), sum(each.in_time for each in batches)
        return ForecastScore(scored, error_ms // scored, in_time / scored)
