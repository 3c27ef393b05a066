"""Each figure and check, on runs that are few enough to work out on paper."""

from pytest import approx

from moorage_simulator.report import Report
from moorage_simulator.runs import LeftOut, Promise, Replay, Run
from tests.support.traces import HOUR, job, setup_for

WEEK = 7 * 24 * HOUR


def run(of, start, end, *nodes, funded=False, finished=True):
    return Run(of, start * 1000, end * 1000, tuple(f"node-{n}" for n in nodes or [0]), funded, finished)


def report_on(runs, nodes=2, **rest):
    jobs = [each.job for each in (*runs, *rest.get("unfinished", ()))]
    return Report.of("", setup_for(jobs, nodes), Replay(runs, **rest))


def test_occupancy_and_fragmentation_count_contended_time_up_to_the_last_arrival():
    small, big, last = job("small", 0, 100, gpus=2), job("big", 40, 100, pods=2, queue="b"), job("last", 120, 80)
    summary = report_on([run(small, 0, 100), run(big, 100, 200, 0, 1), run(last, 200, 280)]).summary
    assert summary.contended_s == 80
    assert summary.overall.occupancy == approx((2 * 60 + 16 * 20) / (16 * 80))
    assert summary.queues["b"].occupancy == approx(16 * 20 / (16 * 80))
    assert summary.overall.fragmentation == approx(6 * 60 / (16 * 80))
    assert summary.overall.mean_wait_s == approx((0 + 60 + 80) / 3)


def test_a_fleet_that_is_never_contended_has_no_occupancy():
    overall = report_on([run(job("only"), 0, 100)]).summary.overall
    assert (overall.occupancy, overall.fragmentation, overall.debug_wait_s) == (None, None, None)


def test_a_week_of_plenty_does_not_make_up_for_a_week_of_nothing():
    first, second = job("first", 0, WEEK, pods=2), job("second", 0, WEEK, pods=2, queue="b")
    summary = report_on([run(first, 0, WEEK, 0, 1), run(second, WEEK, 2 * WEEK, 0, 1)]).summary
    assert [each.owed_delivered for each in summary.queues.values()] == approx([1, 1 / 2])
    assert summary.overall.owed_delivered == approx(2 / 3)


def test_lost_work_is_the_start_of_each_resumed_run():
    it = job("it", 0, 1000)
    runs = [run(it, 10, 610, finished=False), run(it, 700, 800, finished=False), run(it, 900, 1600)]
    overall = report_on(runs).summary.overall
    assert overall.lost_work == approx((100 + 300) / 1400)
    assert (overall.preemptions, overall.hero_wait_s, overall.hero_delay_s) == (2, 10, 600)


def test_heroes_are_the_largest_hundredth_and_debug_jobs_are_short_and_of_one_gpu():
    debug = [run(job(f"d{n}", 0, 900, gpus=1), n, n + 900) for n in range(198)]
    longer = run(job("longer", 0, 901, gpus=1), 5000, 5901)
    heroes = [run(job(f"h{wait}", 0, 10, pods=2), wait, wait + 10, 0, 1) for wait in (7000, 9000, 11000)]
    summary = report_on([*debug, longer, *heroes]).summary
    assert (summary.hero_gpus, summary.overall.hero_wait_s, summary.overall.debug_wait_s) == (16, 9000, 178)


def test_a_job_that_never_started_waited_to_the_end():
    report = report_on([run(job("ran"), 0, 100)], unfinished=[LeftOut(job("stuck", at=20), "why")])
    assert report.summary.overall.mean_wait_s == 40


def test_only_a_funded_run_preempted_inside_its_minimum_runtime_is_cut_short():
    runs = [
        run(job("early"), 0, 8 * HOUR - 1, funded=True, finished=False),
        run(job("on time"), 0, 8 * HOUR, funded=True, finished=False),
        run(job("unfunded"), 0, 1, finished=False),
        run(job("done"), 0, 1, funded=True),
        run(job("asked for less", min_runtime_ms=60_000), 0, 60, funded=True, finished=False),
    ]
    assert [each.job.name for each in report_on(runs).cut_short] == ["early"]


def test_a_promise_is_kept_by_a_start_at_or_before_its_time():
    promises = [Promise(job("it"), 5_000, started_ms) for started_ms in (4_000, 5_000, 5_001, None)]
    checks = report_on([run(job("it"), 0, 100)], promises=promises).checks
    assert (checks["promises_made"], checks["promises_kept"], checks["promises_broken"]) == (4, 2, 2)
