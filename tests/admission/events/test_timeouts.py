"""No zombies: starts that hang, gangs that stay short, time limits, and finished work that lingers."""

import pytest

from tests.support.builders import HIGH, WITHIN, job, nodes, settings, team
from tests.support.lab import Lab


def timed(count=1, **fields):
    return Lab(nodes(count), *team("a", preemption=WITHIN), settings(**{"start_timeout_ms": 300_000} | fields))


def seconds_until(lab, uid, state):
    for seconds in range(4_000):
        if lab.state_of(uid) == state:
            return seconds
        lab.wait(1)
    return None


def fail_to_start(lab, uid):
    assert lab.state_of(uid) == "ADMITTED"
    lab.wait(300)
    lab.see("STOPPED", uid)


@pytest.mark.parametrize(("timeout_ms", "seconds"), [(None, 1_800), (300_000, 300), (0, None)])
def test_a_gang_that_does_not_start_is_stopped_at_the_start_timeout(timeout_ms, seconds):
    lab = timed(start_timeout_ms=timeout_ms)
    lab.submit(job("one"))
    assert seconds_until(lab, "one", "STOPPING") == seconds
    assert seconds is None or lab.status("one").stop.cause.name == "NOT_READY"


def test_neither_started_work_nor_work_that_nobody_reports_on_times_out():
    lab = timed(2)
    lab.submit(job("started"), job("by-hand", source=""))
    lab.wait(299)
    lab.see("STARTED", "started")
    lab.wait(1_000_000)
    assert (lab.admitted(), lab.status("by-hand").attempt) == (["by-hand", "started"], 1)


def test_the_start_timeout_counts_from_admission_and_not_from_the_claim():
    lab = timed()
    lab.run(job("low"))
    lab.submit(job("high", priority=HIGH))
    lab.wait(200)
    lab.see("STOPPED", "low")
    assert seconds_until(lab, "high", "STOPPING") == 300


def test_a_restart_does_not_reset_a_timeout_or_a_backoff():
    lab = timed()
    lab.submit(job("one"))
    lab.down_for(200)
    assert seconds_until(lab, "one", "STOPPING") == 100
    lab.see("STOPPED", "one")
    lab.down_for(20)
    assert (lab.why("one"), seconds_until(lab, "one", "ADMITTED")) == ("BACKING_OFF", 40)


def test_a_changed_timeout_applies_to_work_that_is_already_starting():
    lab = timed(start_timeout_ms=0)
    lab.submit(job("one"))
    lab.wait(100)
    lab.apply(settings(start_timeout_ms=300_000))
    assert seconds_until(lab, "one", "STOPPING") == 200


@pytest.mark.parametrize(
    ("fields", "waits"),
    [
        ({"backoff_limit": 8}, [60, 120, 240, 480, 960, 1_920, 3_600, 3_600]),
        ({"backoff_base_ms": 10_000, "backoff_max_ms": 25_000}, [10, 20, 25]),
    ],
)
def test_the_backoff_doubles_up_to_its_cap(fields, waits):
    lab = timed(**fields)
    lab.submit(job("one"))
    for wait in waits:
        fail_to_start(lab, "one")
        assert (lab.status("one").retry_at_ms, lab.used("a")) == (lab.now_ms + wait * 1000, 0)
        assert seconds_until(lab, "one", "ADMITTED") == wait


def test_failures_are_not_in_a_row_if_an_attempt_between_them_ran_well():
    lab = timed()
    lab.submit(job("one"))
    fail_to_start(lab, "one")
    lab.wait(60)
    lab.see("STARTED", "one")
    lab.wait(3_600)
    lab.submit(job("high", priority=HIGH))
    lab.obey()
    lab.finish("high")
    fail_to_start(lab, "one")
    assert (lab.status("one").failures, seconds_until(lab, "one", "ADMITTED")) == (1, 60)


def test_after_too_many_failures_it_is_held_until_it_is_released():
    lab = timed(backoff_limit=1)
    lab.submit(job("one"))
    fail_to_start(lab, "one")
    lab.wait(60)
    fail_to_start(lab, "one")
    lab.wait(100_000)
    assert (lab.why("one"), lab.status("one").attempt) == ("HELD", 2)
    lab.release("one")
    fail_to_start(lab, "one")
    assert lab.why("one") == "BACKING_OFF"


def test_release_ends_a_backoff():
    lab = timed()
    lab.submit(job("one"))
    fail_to_start(lab, "one")
    lab.release("one")
    assert lab.admitted() == ["one"]


@pytest.mark.parametrize(("keep", "order"), [(False, ["third", "flaky"]), (True, ["flaky", "third"])])
def test_a_failure_goes_to_the_back_of_the_line_unless_it_keeps_its_age(keep, order):
    lab = timed(failures_keep_age=keep)
    lab.submit(job("flaky"), job("second"), job("third"))
    fail_to_start(lab, "flaky")
    lab.wait(60)
    assert (lab.admitted(), lab.order_of_starts()) == (["second"], order)


def test_work_that_is_backing_off_does_not_block_a_strict_queue():
    lab = timed()
    lab.apply(*team("a", strict_fifo=True), settings(start_timeout_ms=300_000, failures_keep_age=True))
    lab.submit(job("flaky"), job("next"))
    fail_to_start(lab, "flaky")
    assert lab.admitted() == ["next"]


@pytest.mark.parametrize(("timeout_ms", "seconds"), [(None, 300), (50_000, 50), (0, None)])
def test_a_gang_that_stays_short_of_a_pod_is_stopped_at_the_recovery_timeout(timeout_ms, seconds):
    lab = timed(recovery_timeout_ms=timeout_ms)
    lab.run(job("gang", "2x4"))
    lab.wait(1_000)
    lab.see("SHORT", "gang")
    assert seconds_until(lab, "gang", "STOPPING") == seconds


def test_the_recovery_timeout_runs_from_the_first_report_and_ends_when_the_gang_is_whole():
    lab = timed()
    lab.run(job("gang", "2x4"))
    for kind in "SHORT", "STARTED", "SHORT":
        lab.wait(299)
        lab.see(kind, "gang")
    lab.wait(100)
    lab.see("SHORT", "gang")
    lab.restart()
    assert seconds_until(lab, "gang", "STOPPING") == 200
    lab.see("STOPPED", "gang")
    assert lab.why("gang") == "BACKING_OFF"


def test_work_fails_at_its_time_limit_and_is_not_requeued():
    lab = timed()
    lab.run(job("one", max_exec_ms=100_000))
    lab.submit(job("next"))
    assert (seconds_until(lab, "one", "STOPPING"), lab.status("one").stop.cause.name) == (100, "TIME_LIMIT")
    lab.see("STOPPED", "one")
    assert (lab.state_of("one"), lab.admitted()) == ("FAILED", ["next"])


def test_the_time_limit_sums_all_attempts_and_leaves_out_the_waits():
    lab = timed()
    lab.run(job("one", max_exec_ms=100_000))
    lab.wait(30)
    lab.submit(job("high", priority=HIGH))
    lab.obey()
    lab.down_for(1_000)
    lab.finish("high")
    lab.obey()
    assert seconds_until(lab, "one", "STOPPING") == 70


def test_a_time_limit_that_passed_in_an_outage_holds_at_the_restart():
    lab = timed()
    lab.submit(job("one", max_exec_ms=100_000, source=""))
    lab.down_for(500)
    assert (lab.state_of("one"), lab.used("a")) == ("FAILED", 0)


def test_the_time_that_evicted_pods_take_to_leave_does_not_count_towards_the_limit():
    lab = timed()
    lab.run(job("one", max_exec_ms=100_000))
    lab.wait(90)
    lab.submit(job("high", priority=HIGH))
    lab.wait(20)
    lab.obey()
    lab.finish("high")
    assert seconds_until(lab, "one", "STOPPING") == 10


@pytest.mark.parametrize(("keep_ms", "seconds"), [(None, 86_400), (60_000, 60)])
@pytest.mark.parametrize("source", ["", "runner"])
def test_finished_work_leaves_the_live_state_and_keeps_its_account(source, keep_ms, seconds):
    lab = timed(keep_finished_ms=keep_ms)
    lab.run(job("one", source=source))
    lab.wait(10)
    lab.finish("one")
    lab.down_for(seconds - 1)
    assert list(lab.state.workloads) == ["one"]
    lab.wait(2)
    assert (lab.state.workloads, lab.stored.record().workloads) == ({}, ())
    assert (lab.gpu_seconds("one"), "SUCCEEDED" in lab.events("one")) == (80, True)


def test_unfinished_work_is_never_forgotten():
    lab = timed(keep_finished_ms=1_000)
    lab.run(job("running"))
    lab.submit(job("waiting"), job("held", held=True))
    lab.wait(10_000_000)
    assert sorted(lab.state.workloads) == ["held", "running", "waiting"]


def test_six_failed_starts_in_a_row_end_in_a_hold_by_default():
    lab = Lab(nodes(1))
    lab.submit(job("one"))
    for _ in range(6):
        lab.wait(1_000)
        lab.see("BROKEN", "one", message="its pods cannot be created.")
        lab.see("STOPPED", "one")
    lab.wait(86_400)
    assert (lab.why("one"), lab.status("one").attempt) == ("HELD", 6)
    assert "cannot be created" in lab.status("one").wait.message
    lab.release("one")
    assert lab.admitted() == ["one"]


@pytest.mark.parametrize("has_run", [False, True])
def test_a_start_that_the_node_is_still_at_work_on_is_not_timed_out_by_default(has_run):
    lab = Lab(nodes(1))
    lab.submit(job("one"))
    if has_run:
        lab.see("STARTED", "one")
        lab.see("SHORT", "one")
    for _ in range(24):
        lab.wait(300)
        lab.see("STARTING", "one")
    lab.restart()
    lab.wait(1_799)
    assert lab.admitted() == ["one"]
    lab.wait(1)
    assert lab.status("one").stop.cause.name == "NOT_READY"


def test_a_start_timeout_that_somebody_set_is_kept_to_the_letter():
    lab = timed(start_timeout_ms=600_000)
    lab.submit(job("one"))
    lab.wait(599)
    lab.see("STARTING", "one")
    lab.wait(1)
    assert lab.state_of("one") == "STOPPING"
