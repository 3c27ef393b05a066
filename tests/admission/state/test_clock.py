"""A clock that was ahead for a while leaves no trace in the account or in any protection."""

import pytest

from moorage.leadership.clock import Clock
from tests.support.budget_builders import HOUR, lab_of, work

DAY_MS, HOUR_MS, MINUTE_MS = 86_400_000, 3_600_000, 60_000


def test_a_leap_ahead_is_believed_only_if_it_lasts():
    times = {"wall": 10 * DAY_MS, "steady": 0}
    clock = Clock(lambda: times["wall"], lambda: times["steady"])

    def after(minutes, leap_ms=0):
        times["wall"] += minutes * MINUTE_MS + leap_ms
        times["steady"] += minutes * MINUTE_MS
        return (clock.now_ms() - 10 * DAY_MS) / MINUTE_MS

    assert [after(1, 30 * DAY_MS), after(2), after(1, -30 * DAY_MS)] == [1, 3, 4]
    assert [after(1, DAY_MS), after(9), after(1)] == [5, 14, 15 + 24 * 60]


def test_after_two_minutes_that_were_thirty_days_ahead_time_counts_and_protection_is_as_long_as_ever():
    lab = lab_of(2)
    lab.run(work("a1"))
    lab.wait(HOUR)
    lab.down_for(30 * 24 * HOUR)
    lab.run(work("b1"))
    lab.wait(120)
    lab.see("CHECKPOINTED", "b1")
    lab.down_for(-30 * 24 * HOUR)
    assert lab.stored.clock_correction.by_ms == 30 * DAY_MS
    assert lab.status("b1").protected_until_ms == lab.now_ms - 2 * MINUTE_MS + 8 * HOUR_MS
    assert lab.status("b1").usage[0].start_at_ms == lab.now_ms - 2 * MINUTE_MS
    used_before = lab.queue("Queue/b").budget.used_gpu_ms
    lab.wait(HOUR)
    assert lab.queue("Queue/b").budget.used_gpu_ms - used_before == pytest.approx(8 * HOUR_MS)


def test_a_clock_that_is_behind_rewrites_nothing():
    lab = lab_of(1)
    for number in range(6):
        lab.wait(HOUR / 2)
        lab.run(work(f"a{number}", "1x1"))
    stored = dict(lab.state.workloads)
    lab.down_for(-2 * HOUR)
    assert (lab.stored.clock_correction, lab.state.workloads) == (None, stored)
