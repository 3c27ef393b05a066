"""Gives each waiting workload an expected start, and a time by which it is likely to have started.

It plays a coarse model of the scheduler through several possible futures, with run lengths and arrivals drawn from
the history. `summary.py` makes a forecast of a workload's starts in them.
"""

from collections.abc import Collection, Iterator
from math import inf

from moorage.model.workload import ForecastBasis, StartForecast, WorkloadState
from moorage_admission.core.forecast.arrivals import Arrivals
from moorage_admission.core.forecast.closed_times import ClosedTimes
from moorage_admission.core.forecast.future import ORDER_MS
from moorage_admission.core.forecast.long_lines import LongLines
from moorage_admission.core.forecast.outlook import Outlook
from moorage_admission.core.forecast.play import Played, Player
from moorage_admission.core.forecast.run_history import PastWait
from moorage_admission.core.forecast.scenario import Job, Scenario
from moorage_admission.core.forecast.summary import Precedents, expected_and_likely_ms

_FEWEST_PLAYS, _MOST_PLAYS = 6, 16
# In the model's steps, which take a few microseconds each. The hypothetical workloads share as much again.
_EFFORT = 200_000
# Most of a long line gets the rough estimate whatever the effort, and its forecasts must still be fresh.
_PART_FOR_A_LONG_LINE = 1 / 3


class _Estimator:
    def __init__(self, scenario: Scenario, outlook: Outlook) -> None:
        self._scenario, self._player = scenario, Player(scenario, Arrivals(scenario, outlook.past_runs))
        unstarted = (job for job in scenario.waiting() if not job.executed_ms)
        ongoing = (PastWait(job.sweep.likeness, scenario.now_ms - job.order.queued_at_ms) for job in unstarted)
        self._precedents, self._closed = Precedents(outlook.past_waits, ongoing), ClosedTimes(scenario)
        self._long_lines, self._stretch = LongLines(scenario), outlook.stretch

    def forecasts(
        self, jobs: list[Job], effort: float, added: Job | None = None
    ) -> Iterator[tuple[str, StartForecast]]:
        scenario, uids = self._scenario, [each.order.uid for each in jobs]
        for job, waits_ms in zip(jobs, self._waits_ms(uids, effort, added), strict=True):
            yield job.order.uid, _forecast(scenario, job.order.uid, *self._expected_and_likely_ms(job, waits_ms))

    def _expected_and_likely_ms(self, job: Job, waits_ms: list[float]) -> tuple[float, float]:
        """Only what follows the job's first open time is uncertain, and so gets a margin."""
        fixed_ms = min(self._closed.next_open_ms(job), *waits_ms)
        waited_ms = max(0, self._scenario.now_ms - job.order.queued_at_ms)
        precedent = None if job.executed_ms else self._precedents.of(job.sweep.likeness)
        precedent = precedent.after(waited_ms + fixed_ms) if precedent else None
        uncertain_ms = [each - fixed_ms for each in waits_ms]
        expected_ms, likely_ms = expected_and_likely_ms(uncertain_ms, precedent, self._stretch)
        next_open_ms = self._closed.next_open_ms
        return next_open_ms(job, fixed_ms + expected_ms), next_open_ms(job, fixed_ms + likely_ms)

    def _waits_ms(self, uids: list[str], effort: float, added: Job | None) -> Iterator[list[float]]:
        """Each one's wait in each play."""
        plays, spent = list[dict[str, float]](), 0
        while not plays or (len(plays) < _MOST_PLAYS and spent < effort):
            played = self._player.play(len(plays), uids, effort / _FEWEST_PLAYS, added)
            plays.append(played.starts if all(uid in played.starts for uid in uids) else self._completed(played, added))
            spent += played.effort + len(plays[-1]) - len(played.starts)
        return ([starts[uid] for starts in plays] for uid in uids)

    def _completed(self, played: Played, added: Job | None) -> dict[str, float]:
        """With rough times for the jobs that it did not reach."""
        left = [
            job for job in (*self._scenario.waiting(), *filter(None, [added])) if job.order.uid not in played.starts
        ]
        ready_ms = {job.order.uid: max(played.until_ms, self._closed.next_open_ms(job)) for job in left}
        waits_ms = self._long_lines.waits_ms(left, played.until_ms)
        return played.starts | {uid: ready_ms[uid] + more_ms for uid, more_ms in waits_ms}


def _claims(scenario: Scenario) -> Iterator[tuple[str, int]]:
    """A claim has its nodes, and waits only for its victims to leave them or for them to be made."""
    gone_ms: dict[str, int] = {}
    for each in scenario.unfinished:
        if each.status.state is WorkloadState.STOPPING and (stop := each.status.stop):
            gone_ms[stop.by] = max(gone_ms.get(stop.by, 0), scenario.gone_ms(each))
    for each in scenario.unfinished:
        if each.status.state is WorkloadState.CLAIMED:
            order = each.status.provisioning
            # An order that is late is taken to need as long again.
            ordered_ms = scenario.now_ms - order.ordered_at_ms if order and order.ordered_at_ms else 0
            order_ms = max(ORDER_MS - ordered_ms, ordered_ms) if order else 0
            yield each.spec.uid, max(gone_ms.get(each.spec.uid, 0), order_ms)


def _forecast(scenario: Scenario, uid: str, expected_ms: float, likely_ms: float) -> StartForecast:
    now_ms, latest_ms = scenario.now_ms, scenario.promised_ms.get(uid, inf)
    basis = ForecastBasis.HISTORY if scenario.has_history else ForecastBasis.LITTLE_HISTORY
    return StartForecast(
        now_ms + round(min(expected_ms, latest_ms)), now_ms + round(min(likely_ms, latest_ms)), basis, now_ms
    )


def estimate(outlook: Outlook, only: Collection[str] | None = None) -> dict[str, StartForecast]:
    """By uid. It is pure and deterministic. With `only`, it answers for those uids alone, and sooner."""
    scenario = Scenario(outlook)
    if scenario.state.brakes.admissions_paused:
        return {}

    def is_asked(uid: str) -> bool:
        return (only is None or uid in only) and uid not in scenario.stopping

    claims = (
        (uid, expected_and_likely_ms([wait_ms], None, outlook.stretch))
        for uid, wait_ms in _claims(scenario)
        if is_asked(uid)
    )
    forecasts = {uid: _forecast(scenario, uid, *waits_ms) for uid, waits_ms in claims}
    estimator = _Estimator(scenario, outlook)
    effort = _EFFORT * _PART_FOR_A_LONG_LINE if scenario.has_long_line else _EFFORT
    if waiting := [job for job in scenario.waiting() if is_asked(job.order.uid)]:
        forecasts.update(estimator.forecasts(waiting, effort))
    hypothetical = (scenario.hypothetical_job(each) for each in outlook.hypothetical if is_asked(each.spec.uid))
    for job in (added := list(filter(None, hypothetical))):
        forecasts.update(estimator.forecasts([job], effort / len(added), job))
    for uid in filter(is_asked, scenario.promised_ms.keys() - forecasts.keys()):
        # The model has found no place for it, but placement has.
        forecasts[uid] = _forecast(scenario, uid, scenario.promised_ms[uid], scenario.promised_ms[uid])
    return forecasts
