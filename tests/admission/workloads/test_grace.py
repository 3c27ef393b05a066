"""However long a workload takes to leave, it gains its team nothing and breaks no promise."""

import pytest

from moorage.model.config import Queue, Terms
from moorage.model.value import replace
from tests.support.budget_builders import HOUR, budgeted, fleet, funding, lab_of, work
from tests.support.builders import job, jobs, nodes, team
from tests.support.lab import Lab

MINUTE_MS, HOUR_MS, DAY_MS = 60_000, 3_600_000, 86_400_000


def pods_take_their_whole_grace(lab, hours):
    for _ in range(hours * 120):
        lab.wait(30)
        for uid in lab.named("STOPPING"):
            workload = lab.state.workloads[uid]
            stop = workload.status.stop
            if lab.now_ms >= max(stop.at_ms, stop.leave_at_ms) + min(workload.spec.grace_ms, stop.grace_limit_ms):
                lab.see("STOPPED", uid)
        lab.see("STARTED", *lab.named("ADMITTED"))


def test_a_grace_above_the_longest_waits_and_is_told_why_until_the_queue_allows_it():
    lab = Lab(nodes(1))
    lab.submit(job("slow", grace_ms=30 * DAY_MS))
    assert lab.why("slow") == "NOT_ALLOWED"
    assert "maxGrace of 1h" in lab.status("slow").wait.message
    lab.apply(*team("a", terms=Terms(max_grace_ms=30 * DAY_MS)))
    assert lab.admitted() == ["slow"]


def test_pods_that_do_not_leave_keep_their_quota_and_are_charged():
    lab = Lab(nodes(8), *team("a", 8))
    lab.submit(*jobs(8, grace_ms=HOUR_MS))
    lab.see("STARTED", "a1")
    lab.hold("a1")
    lab.wait(24 * HOUR)
    lab.restart()
    assert (lab.status("a1").stop.stuck, lab.admitted(), lab.used("a")) == (True, [], 8)
    assert lab.gpu_seconds("a1") == 8 * 24 * HOUR


def test_an_unfunded_run_pays_for_a_slow_exit():
    lab = lab_of(1, budgeted("a", 1), budgeted("n"))
    lab.run(work("n1", source="runner", grace_ms=HOUR_MS))
    lab.submit(work("a1"))
    assert funding(lab, "n1") == "UNFUNDED"
    lab.wait(HOUR)
    assert lab.queue("Queue/n").budget.used_gpu_ms == 8 * 59 * MINUTE_MS


@pytest.fixture
def promised():
    """One of two nodes is free, and both are promised for seven hours from now."""

    def make(grace_ms=30_000):
        lab = Lab(nodes(2), fleet(notice_s=60), budgeted("a", 1), budgeted("b", 99), budgeted("n"))
        lab.run(work("a1", source="runner", grace_ms=grace_ms))
        lab.wait(3_600)
        lab.submit(work("b-big", "2x8", source="runner"))
        return lab, lab.status("b-big").reservation.promised_at_ms

    return make


def test_a_victim_within_its_grace_is_not_stuck_and_the_promise_is_kept(promised):
    lab, promised_at_ms = promised(20 * MINUTE_MS)
    pods_take_their_whole_grace(lab, 9)
    assert ("STUCK" in lab.events("a1"), lab.status("b-big").admitted_at_ms) == (False, promised_at_ms)


def test_raising_the_notice_makes_no_promise_late(promised):
    lab, promised_at_ms = promised()
    lab.apply(Queue("Queue/lab", terms=replace(fleet().terms, notice_ms=HOUR_MS)))
    pods_take_their_whole_grace(lab, 9)
    assert 0 < lab.status("b-big").admitted_at_ms <= promised_at_ms


@pytest.mark.parametrize("restart", [False, True])
def test_work_that_is_slow_to_leave_backfills_promised_nodes_and_is_told_earlier(promised, restart):
    lab, promised_at_ms = promised()
    lab.run(work("n1", source="runner", grace_ms=20 * MINUTE_MS))
    if restart:
        lab.restart()
    pods_take_their_whole_grace(lab, 9)
    assert lab.status("n1").stop.leave_at_ms == promised_at_ms - 20 * MINUTE_MS
    assert lab.status("b-big").admitted_at_ms == promised_at_ms


def test_backfill_under_a_disruption_budget_must_go_in_time_for_the_promise(promised):
    lab, promised_at_ms = promised()
    lab.run(work("n1", source="runner", grace_ms=30_000, disruption_budgets={"default/shield": 1}))
    lab.wait(7.5 * HOUR)
    assert lab.status("n1").stop.force_at_ms == promised_at_ms - 30_000


def test_a_declared_checkpoint_interval_moves_no_eviction_to_another_team():
    lab = lab_of(2, budgeted("a", 1), budgeted("m"), budgeted("n"))
    lab.run(work("m1", checkpoint_interval_ms=10 * MINUTE_MS), work("n1"))
    lab.wait(HOUR)
    lab.submit(work("a1"))
    assert lab.evictions() == {"m1": 1}


def test_a_promised_workload_takes_no_other_nodes_whose_runs_would_leave_too_late():
    lab = Lab(nodes(2), fleet(notice_s=60), budgeted("a", 1), budgeted("b", 99))
    lab.run(work("a-quick", source="runner", grace_ms=30_000))
    lab.wait(600)
    lab.run(work("a-slow", source="runner", grace_ms=HOUR_MS))
    lab.wait(HOUR)
    lab.submit(work("b1", source="runner"))
    promised_at_ms = lab.status("b1").reservation.promised_at_ms
    lab.wait(6.5 * HOUR)
    lab.hold("a-slow")
    pods_take_their_whole_grace(lab, 2)
    assert lab.status("b1").admitted_at_ms == promised_at_ms
