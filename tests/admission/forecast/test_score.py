"""Each workload's first forecast against its real start."""

import pytest

from moorage.model.calendar import ForecastScore
from moorage.model.workload import StartForecast
from moorage.store.journal import Journal
from moorage_admission.core.forecast.calibration import Calibration
from moorage_admission.core.forecast.score import Scorer
from moorage_admission.core.state.state import State
from tests.support.builders import job, jobs, nodes
from tests.support.lab import Lab


class ScoredLab(Lab):
    def restart(self):
        self.calibration = Calibration()
        self.scorer = Scorer(State([self.stored.record()], self.now_ms).notes, self.now_ms, self.calibration)
        super().restart()

    def step(self, *events):
        stored, self.stored = self.stored, Journal()
        replies = super().step(*events)
        self.scorer.observe(self.stored)
        stored.extend(self.stored)
        self.stored = stored
        return replies

    def forecast(self, uid, expected_s, likely_s):
        forecast = StartForecast(self.now_ms + expected_s * 1000, self.now_ms + likely_s * 1000, made_at_ms=self.now_ms)
        self.scorer.note(self.state.workloads[uid], forecast)


def lab_with_a_line(*names):
    lab = ScoredLab(nodes(1), audit=False)
    lab.run(job("running"))
    lab.submit(*map(job, names))
    return lab


def test_only_the_first_forecast_counts_and_the_score_outlasts_a_restart():
    lab = lab_with_a_line("early", "late")
    lab.forecast("early", 120, 200)
    lab.forecast("late", 140, 150)
    lab.wait(100)
    lab.forecast("late", 100, 100)
    lab.finish("running")
    lab.wait(100)
    lab.finish("early")
    lab.restart()
    assert lab.scorer.score() == ForecastScore(scored=2, mean_error_ms=40_000, in_time=0.5)


def test_work_that_is_cancelled_or_held_is_not_scored():
    lab = lab_with_a_line("cancelled", "held")
    lab.forecast("cancelled", 1, 1)
    lab.forecast("held", 1, 1)
    lab.cancel("cancelled")
    lab.hold("held")
    lab.finish("running")
    lab.release("held")
    assert (lab.admitted(), lab.scorer.score()) == (["held"], ForecastScore())


def test_work_whose_first_forecast_was_lost_in_a_restart_is_not_scored():
    lab = lab_with_a_line("old")
    lab.down_for(100)
    lab.forecast("old", 0, 1)
    lab.finish("running")
    assert (lab.admitted(), lab.scorer.score()) == (["old"], ForecastScore())


@pytest.mark.parametrize(("fate", "stretches"), [("waits", True), ("starts", False), ("is cancelled", False)])
def test_only_work_that_waits_past_its_likely_time_stretches_later_ones(fate, stretches):
    lab = ScoredLab(nodes(1, gpus=10), audit=False)
    lab.run(job("running", "1x10"))
    lab.submit(*(line := jobs(10, size="1x1")))
    for each in line:
        lab.forecast(each.uid, 100, 200)
    lab.wait(100)
    if fate == "starts":
        lab.finish("running")
    for each in line if fate == "is cancelled" else ():
        lab.cancel(each.uid)
    lab.wait(1_000)
    assert (lab.calibration.stretch(lab.now_ms) > 0) == stretches


def test_old_starts_leave_the_score():
    lab = ScoredLab(nodes(1, gpus=100), audit=False)
    for turn, error_s in enumerate([1_000] + [1] * 10):
        lab.run(job(f"blocker{turn}", "1x100"))
        line = jobs(100, size="1x1", prefix=f"turn{turn}-")
        lab.submit(*line)
        for each in line:
            lab.forecast(each.uid, error_s, error_s)
        lab.finish(f"blocker{turn}")
        lab.finish(*lab.admitted())
    assert lab.scorer.score() == ForecastScore(scored=1_000, mean_error_ms=1_000, in_time=1)
