"""Work whose GPUs are measured as idle is warned and then evicted. What is not measured is not idle."""

import pytest

from moorage.model.config import Terms
from tests.support.builders import job, nodes, team
from tests.support.lab import Lab


def measure(lab, minutes, busy=0.0, uid="run"):
    for _ in range(minutes):
        lab.wait(60)
        lab.see("UTILISATION", uid, busy=busy, period_ms=60_000)


def running(**terms):
    lab = Lab(nodes(2), *team("a", terms=Terms(**terms)))
    lab.run(job("run", "2x4", submitter="ada"))
    return lab


@pytest.fixture
def warned():
    lab = running(idle_after_ms=600_000, idle_grace_ms=300_000, min_runtime_ms=3_600_000)
    measure(lab, 9)
    assert not lab.status("run").idle_evict_at_ms
    measure(lab, 1)
    assert (lab.events("run")[-1], lab.status("run").idle_evict_at_ms) == ("IDLE", lab.now_ms + 300_000)
    return lab


def test_each_measured_period_goes_to_the_ledger_once():
    lab = running()
    measure(lab, 1, busy=0.25)
    lab.see("UTILISATION", "run", busy=0.25, period_ms=60_000)
    lab.wait(30)
    lab.see("UTILISATION", "run", busy=1.0, period_ms=60_000)
    stored = lab.stored.record().utilisation
    assert [(each.measured_gpu_ms, each.busy_gpu_ms) for each in stored] == [(480_000, 120_000), (240_000, 240_000)]
    assert {(each.queue, each.submitter, each.flavor) for each in stored} == {("LocalQueue/default/a", "ada", "any")}


def test_time_before_the_admission_is_not_measured():
    lab = running(idle_after_ms=600_000)
    lab.wait(60)
    lab.see("UTILISATION", "run", period_ms=3_600_000)
    assert ([each.measured_gpu_ms for each in lab.stored.utilisation], lab.events("run")[-1]) == ([480_000], "RUNNING")


def test_a_queue_that_does_not_ask_for_it_evicts_nothing():
    lab = running()
    measure(lab, 30)
    assert (lab.state_of("run"), lab.status("run").idle_since_ms) == ("RUNNING", 0)


def test_work_that_stays_idle_is_evicted_and_held_even_within_its_minimum_runtime(warned):
    lab = warned
    assert "idle" in lab.explain("run").advice[0]
    measure(lab, 4)
    assert lab.state_of("run") == "RUNNING"
    measure(lab, 1)
    assert lab.status("run").stop.cause.name == "IDLE"
    lab.see("STOPPED", "run")
    lab.wait(3_600)
    assert (lab.why("run"), "idle for 15m" in lab.status("run").wait.message) == ("HELD", True)
    lab.release("run")
    assert (lab.admitted(), lab.status("run").idle_since_ms) == (["run"], 0)


def test_one_busy_period_lifts_the_warning(warned):
    measure(warned, 1, busy=0.01)
    measure(warned, 9)
    assert (warned.events("run")[-1], warned.status("run").idle_evict_at_ms) == ("NOT_IDLE", 0)


def test_the_queue_says_what_counts_as_idle():
    lab = running(idle_after_ms=60_000, idle_below=0.3)
    measure(lab, 1, busy=0.29)
    assert lab.status("run").idle_evict_at_ms == lab.now_ms + 600_000


@pytest.mark.parametrize("restart", [False, True])
def test_missing_metrics_evict_nothing_and_start_the_count_again(warned, restart):
    (warned.down_for if restart else warned.wait)(3_600)
    assert warned.state_of("run") == "RUNNING"
    measure(warned, 1)
    status = warned.status("run")
    assert (status.state.name, status.idle_since_ms, status.idle_evict_at_ms) == ("RUNNING", warned.now_ms - 60_000, 0)


def test_work_without_gpus_is_never_idle():
    lab = running(idle_after_ms=60_000, idle_grace_ms=0)
    lab.run(job("loader", "1x0", cpu=1))
    measure(lab, 3, uid="loader")
    assert (lab.state_of("loader"), lab.stored.utilisation) == ("RUNNING", [])
