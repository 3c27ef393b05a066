"""The stretch that makes nine in ten workloads start by their likely time."""

from heapq import heappop, heappush
from math import exp
from random import Random

import pytest
from pytest import approx

from moorage.model.workload import Reservation, StartForecast, Workload, WorkloadStatus
from moorage_admission.core.forecast.calibration import Calibration
from tests.support.builders import job

HOUR_MS = 3_600_000


@pytest.mark.parametrize(("usual_hours", "spread"), [(4, 0.3), (20, 0.5), (10, 1.2)])
def test_nine_in_ten_start_in_time_whatever_the_plays_get_wrong(usual_hours, spread):
    """Unstretched, each is told that it is likely to start within 15 hours."""
    rng, calibration, starts, in_time = Random(1), Calibration(), [], []
    for number in range(600):
        now_ms = number * HOUR_MS
        while starts and starts[0][0] <= now_ms:
            at_ms, uid = heappop(starts)
            calibration.note_start(uid, at_ms)
        likely_by_ms = now_ms + round(15 * HOUR_MS * exp(calibration.stretch(now_ms)))
        calibration.note(Workload(job(f"w{number}")), StartForecast(now_ms, likely_by_ms, made_at_ms=now_ms))
        at_ms = now_ms + round(usual_hours * HOUR_MS * rng.lognormvariate(0, spread))
        heappush(starts, (at_ms, f"w{number}"))
        in_time.append(at_ms <= likely_by_ms)
    assert sum(in_time[100:]) / 500 == approx(0.9, abs=0.04)


def told_an_hour(count, status=None):
    calibration = Calibration()
    for number in range(count):
        calibration.note(Workload(job(f"w{number}"), status or WorkloadStatus()), StartForecast(0, HOUR_MS))
    return calibration


def test_it_begins_with_no_stretch_and_a_long_pause_cannot_stretch_it_without_limit():
    assert Calibration().stretch(0) == approx(0)
    assert told_an_hour(100).stretch(1_000 * HOUR_MS) == 1.5


def test_a_likely_time_that_is_a_promise_is_not_learned_from():
    calibration = told_an_hour(100, WorkloadStatus(reservation=Reservation(promised_at_ms=HOUR_MS)))
    for number in range(100):
        calibration.note_start(f"w{number}", 1)
    assert calibration.stretch(HOUR_MS) == approx(0)


def test_old_forecasts_are_forgotten():
    calibration = told_an_hour(11_000)
    for number in range(6_000, 11_000):
        calibration.note_start(f"w{number}", 1)
    assert calibration.stretch(1_000 * HOUR_MS) < 0
