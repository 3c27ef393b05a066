"""Forecasts the starts of some jobs of a replay as they arrive, and scores those forecasts."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from statistics import fmean, median
from typing import NamedTuple

from moorage.model.value import Value, replace
from moorage.store.journal import Journal
from moorage_admission.core.forecast.calibration import Calibration
from moorage_admission.core.forecast.estimate import estimate
from moorage_admission.core.forecast.outlook import Outlook
from moorage_admission.core.forecast.run_history import RunHistory
from moorage_simulator.cluster import EPOCH_MS, Cluster
from moorage_simulator.replay import Player, uid_of
from moorage_simulator.runs import Forecast, Replay
from moorage_simulator.setups import Setup
from moorage_simulator.trace import Job

# The forecasts are compared with the median of so many of the queue's latest waits.
BASELINE_WAITS = 20
_KEPT_PER_FORECAST = 4


class Score(Value, frozen=True):
    """The errors and the part in time are of the jobs that got a forecast and then started."""

    jobs: int
    with_a_time: int
    mean_error_s: float | None = None
    baseline_error_s: float | None = None
    in_time: float | None = None


class _Arrival(NamedTuple):
    uid: str
    job: Job
    # Taken once the scheduler had done all that it could at that moment.
    outlook: Outlook

    def forecast(self, calibration: Calibration) -> Forecast:
        outlook = self.outlook._replace(stretch=calibration.stretch(self.outlook.now_ms))
        if not (found := estimate(outlook, [self.uid]).get(self.uid)):
            return Forecast(self.job)
        calibration.note(next(each for each in outlook.workloads if each.spec.uid == self.uid), found)
        return Forecast(self.job, found.expected_at_ms - EPOCH_MS, found.likely_by_ms - EPOCH_MS)


class Sample:
    """So many of the jobs that wait in a replay, spread evenly. Give `player` to the replay."""

    def __init__(self, count: int) -> None:
        self._count = count
        # How many jobs will wait is not known, so every second one is dropped whenever too many are kept.
        self._kept: list[_Arrival] = []
        self._offered, self._stride = 0, 1

    def player(self, jobs: Sequence[Job], setup: Setup) -> Player:
        return _Sampler(jobs, setup, self)

    def offer(self, uid: str, job: Job, outlook: Callable[[], Outlook]) -> None:
        if self._offered % self._stride == 0:
            self._kept.append(_Arrival(uid, job, outlook()))
        self._offered += 1
        if len(self._kept) > _KEPT_PER_FORECAST * self._count:
            self._kept, self._stride = self._kept[::2], 2 * self._stride

    def forecasts(self, starts_ms: Mapping[Job, int]) -> Iterator[Forecast]:
        """Each is calibrated on the sample's earlier forecasts, and on what had become of their jobs by then."""
        kept, count = self._kept, min(self._count, len(self._kept))
        calibration, waiting = Calibration(), dict[str, Job]()
        for arrival in (kept[(2 * number + 1) * len(kept) // (2 * count)] for number in range(count)):
            now_ms = arrival.job.submit_ms
            for uid, job in list(waiting.items()):
                if job in starts_ms and starts_ms[job] <= now_ms:
                    calibration.note_start(uid, EPOCH_MS + starts_ms[waiting.pop(uid)])
                elif job.withdrawn_ms is not None and job.withdrawn_ms <= now_ms:
                    calibration.forget(uid)
                    del waiting[uid]
            yield arrival.forecast(calibration)
            waiting[arrival.uid] = arrival.job


class _Sampler(Player):
    def __init__(self, jobs: Sequence[Job], setup: Setup, sample: Sample) -> None:
        super().__init__(jobs, setup)
        self._history, self._sample = RunHistory(), sample
        self._started_just_now: set[str] = set()

    def _follow(self, journal: Journal) -> None:
        super()._follow(journal)
        self._history.observe(journal, EPOCH_MS + self._now_ms)
        self._started_just_now.update(each.uid for each in journal.history if each.event == "ADMITTED")

    def _play_moment(self) -> None:
        assert isinstance(self._cluster, Cluster)
        first, self._started_just_now = self._arrived, set()
        super()._play_moment()
        outlook = cache(partial(self._cluster.outlook, self._history))
        for number in range(first, self._arrived):
            if (uid := uid_of(number)) not in self._started_just_now:
                self._sample.offer(uid, self._jobs[number], outlook)


def _first_starts_ms(played: Replay) -> dict[Job, int]:
    """In order of the starts."""
    starts_ms: dict[Job, int] = {}
    for run in played.runs:
        starts_ms.setdefault(run.job, run.start_ms)
    return starts_ms


def with_forecasts(played: Replay, sample: Sample, on_progress: Callable[[int], None] = lambda _: None) -> Replay:
    forecasts: list[Forecast] = []
    for each in sample.forecasts(_first_starts_ms(played)):
        forecasts.append(each)
        on_progress(len(forecasts))
    return replace(played, forecasts=forecasts)


def score(played: Replay) -> Score | None:
    if played.forecasts is None:
        return None
    starts_ms, by_queue = _first_starts_ms(played), dict[str, list[tuple[int, int]]]()
    for job, start_ms in starts_ms.items():
        by_queue.setdefault(job.queue, []).append((start_ms, start_ms - job.submit_ms))

    def baseline_ms(job: Job) -> float:
        known = bisect_right(by_queue[job.queue], job.submit_ms, key=lambda each: each[0])
        latest = by_queue[job.queue][max(0, known - BASELINE_WAITS) : known]
        return job.submit_ms + median([wait_ms for _, wait_ms in latest] or [0])

    errors_ms, baseline_errors_ms, in_time = [], [], []
    for each in played.forecasts:
        if each.expected_ms is not None and each.likely_by_ms is not None and each.job in starts_ms:
            errors_ms.append(abs(starts_ms[each.job] - each.expected_ms))
            baseline_errors_ms.append(abs(starts_ms[each.job] - baseline_ms(each.job)))
            in_time.append(starts_ms[each.job] <= each.likely_by_ms)
    counts = len(played.forecasts), sum(each.expected_ms is not None for each in played.forecasts)
    if not errors_ms:
        return Score(*counts)
    return Score(*counts, fmean(errors_ms) / 1000, fmean(baseline_errors_ms) / 1000, fmean(in_time))
