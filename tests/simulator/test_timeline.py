from pytest import approx

from moorage_simulator.timeline import edges_for, samples_of
from tests.support.traces import busy_days, job, played


def totals(report):
    samples = samples_of(report.replay, report.setup, edges_for([report.replay]))
    return {
        name: sum(getattr(each, f"{name}_gpu_ms") for each in samples) / 1000
        for name in ("held", "waiting", "stranded", "lost")
    }


def test_the_steps_add_up_to_what_happened():
    report = played([job("half", gpus=4), job("whole", at=10)], policy="fifo")
    assert totals(report) == approx({"held": 1_200, "waiting": 8 * 90, "stranded": 400, "lost": 0})


def test_the_charts_agree_with_the_table():
    report = played(busy_days(1, 60), nodes=3)
    found, figures = totals(report), report.summary.overall
    assert (found["held"] / 3600, found["lost"] / found["held"]) == approx((figures.gpu_hours, figures.lost_work))
    assert figures.lost_work > 0
