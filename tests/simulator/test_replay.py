"""Replays through the real admission and placement code."""

from collections import Counter

import pytest

from moorage.manifests.node_tables import uniform_nodes
from moorage.model.config import (
    Budget,
    Flavor,
    FlavorQuota,
    Preemption,
    Queue,
    Quota,
    Reach,
    ResourceGroup,
    Settings,
    StopPolicy,
    Terms,
)
from moorage.model.fleet import GPU, SUBBLOCK
from moorage_simulator.policies import Policy
from moorage_simulator.replay import replay
from moorage_simulator.setups import set_up
from moorage_simulator.trace import read_trace
from tests.support.traces import HOUR, busy_days, job, played, spans

POLICIES = ["budgets", "fifo", "strict"]
QUOTA = (ResourceGroup((FlavorQuota("any", (Quota(GPU, 8),)),)),)
BY_PRIORITY = [Flavor("any"), Queue("Queue/a", resource_groups=QUOTA, preemption=Preemption(Reach.LOWER))]
PASSABLE = [job("first", 0, 100, gpus=4), job("wide", 1, 100, queue="b"), job("small", 2, 1000, gpus=4, queue="c")]


def test_fifo_starts_whatever_fits():
    assert spans(played(PASSABLE, policy="fifo")) == [("first", 0, 100), ("small", 2, 1002), ("wide", 1002, 1102)]


def test_strict_never_passes_the_oldest():
    assert spans(played(PASSABLE, policy="strict")) == [("first", 0, 100), ("wide", 100, 200), ("small", 200, 1200)]


@pytest.mark.parametrize("config", [(), BY_PRIORITY])
@pytest.mark.parametrize("policy", ["fifo", "strict"])
def test_arrival_order_ignores_priority(policy, config):
    jobs = [job("first"), job("low", 1), job("high", 2, priority=9)]
    assert spans(played(jobs, 1, policy, config)) == [("first", 0, 100), ("low", 100, 200), ("high", 200, 300)]


def test_a_preempted_job_keeps_its_progress_and_pays_for_each_restart():
    jobs = [job("low", 0, 1000), job("high", 400, 100, priority=1), job("again", 600, 100, priority=1)]
    report = played(jobs, config=BY_PRIORITY)
    assert [each for each in spans(report) if each[0] == "low"] == [
        ("low", 0, 400),
        ("low", 500, 600),
        ("low", 700, 1600),
    ]
    assert [run.finished for run in report.replay.runs] == [False, True, False, True, True]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_job_that_can_never_fit_is_reported_and_blocks_nobody(policy):
    never = [job("fat", gpus=9), job("many", pods=18), job("spread", pods=17, level=SUBBLOCK)]
    report = played([*never, job("fine", at=1, pods=17)], nodes=17, policy=policy)
    assert spans(report) == [("fine", 1, 101)]
    assert [each.job for each in report.replay.never_fit] == never
    assert all(each.why for each in report.replay.never_fit)


def test_a_job_above_its_quota_or_in_a_stopped_queue_is_reported():
    config = [*BY_PRIORITY, Queue("Queue/stopped", stop_policy=StopPolicy.HOLD)]
    report = played([job("big", pods=2), job("held", queue="stopped")], nodes=2, config=config)
    big, held = (each.why for each in report.replay.never_fit)
    assert "can never hold more than 8" in big
    assert "is on hold" in held
    assert (report.summary.overall.jobs, report.summary.overall.mean_wait_s) == (0, None)


def test_a_required_level_keeps_a_job_in_one_domain():
    jobs = [job("a", pods=10, level=SUBBLOCK), job("b", pods=10, level=SUBBLOCK), job("c", pods=10, level=SUBBLOCK)]
    assert spans(played(jobs, nodes=32, policy="fifo")) == [("a", 0, 100), ("b", 0, 100), ("c", 100, 200)]


@pytest.mark.parametrize("policy", POLICIES)
def test_queues_and_jobs_may_have_any_name(policy):
    names = ["fleet", "a/b", "a%2Fb", "Queue/fleet", "é\t", "x" * 5_000, "x" * 5_001]
    report = played([job(name, gpus=1, queue=name) for name in names], policy=policy)
    assert {name: each.runs for name, each in report.summary.queues.items()} == dict.fromkeys(names, 1)
    assert len({line.queue for line in report.setup.lines.values()}) == len(names)


def test_more_jobs_than_one_call_takes_may_arrive_at_once_and_take_no_time():
    report = played([job(f"j{n}", lasts=0) for n in range(1_100)], nodes=100, policy="fifo")
    assert spans(report) == [(f"j{n}", 0, 0) for n in range(1_100)]


@pytest.mark.parametrize("policy", POLICIES)
def test_every_job_does_all_its_work_and_no_node_is_overfilled(policy):
    jobs = busy_days(seed=1)
    report = played(jobs, nodes=4, policy=policy)
    worked, changes = {}, []
    for run in report.replay.runs:
        name, length = run.job.name, run.end_ms - run.start_ms
        worked[name] = worked[name] + max(0, length - 300_000) if name in worked else length
        assert run.start_ms >= run.job.submit_ms
        assert len(run.nodes) == run.job.pods
        for node in run.nodes:
            changes += [(run.start_ms, run.job.gpus_per_pod, node), (run.end_ms, -run.job.gpus_per_pod, node)]
    assert worked == {each.name: each.duration_ms for each in jobs}
    used = Counter()
    for _, gpus, node in sorted(changes):
        used[node] += gpus
        assert used[node] <= 8
    assert (report.checks["funded_runs_cut_short"], report.checks["promises_broken"]) == (0, 0)


def test_under_budgets_a_run_is_safe_for_eight_hours_and_the_next_start_is_promised():
    report = played([job("long", 0, 20 * HOUR), job("other", 60, HOUR, queue="b")])
    assert spans(report) == [("long", 0, 8 * HOUR), ("other", 8 * HOUR, 9 * HOUR), ("long", 9 * HOUR, 21 * HOUR + 300)]
    assert [run.funded for run in report.replay.runs] == [True, True, True]
    promise = report.replay.promises[0]
    assert (promise.job.name, promise.promised_ms, promise.kept) == ("other", 8 * HOUR * 1000, True)


def test_slices_too_short_to_make_up_for_a_restart_do_not_hang_the_replay(monkeypatch):
    monkeypatch.setattr("moorage_simulator.replay.PATIENCE_MS", HOUR * 1000)
    config = [
        Settings("default", budget_window_ms=240_000),
        Queue("Queue/lab", terms=Terms(min_runtime_ms=60_000)),
        *(Queue(f"Queue/{name}", "Queue/lab", budget=Budget(weight=1)) for name in "ab"),
    ]
    report = played([job("one", 0, 2 * HOUR), job("other", 0, 2 * HOUR, queue="b")], config=config)
    assert [each.job.name for each in report.replay.unfinished] == ["one", "other"]
    assert not any(run.finished for run in report.replay.runs)


def test_an_elastic_job_makes_progress_in_proportion_to_its_size_and_pays_for_each_resize(tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text(
        "name,queue,submit_s,duration_s,pods,gpus_per_pod,min_pods\nwide,a,0,1000,2,8,1\nrigid,b,100,260,1,8,\n"
    )
    jobs, _ = read_trace(trace)
    runs = replay(jobs, set_up(jobs, uniform_nodes("2", "nodes"), Policy.BUDGETS)).runs
    # 100 s at full speed, 200 s at half, and 800 s at full speed again, with 60 s after each resize.
    assert [(run.start_ms, run.end_ms, run.gpus) for run in runs if run.job.name == "wide"] == [
        (0, 100_000, 16),
        (100_000, 360_000, 8),
        (360_000, 1_220_000, 16),
    ]
