"""Budgets: who gets how much, and that no trick gets more."""

import pytest

from moorage.model.admission import SubmitRequest
from moorage.model.config import Budget, BudgetChange, Queue, Terms
from moorage.model.errors import MoorageError
from moorage.model.value import replace
from tests.support.budget_builders import HOUR, budgeted, fleet, funding, gpu_hours, lab_of, share_of, work
from tests.support.builders import flavor, group, node, nodes, quota, settings
from tests.support.lab import Lab

WEEK = 168 * HOUR


def endless(queue, count, size="1x8", **fields):
    return [work(f"{queue}-{number}", size, queue, **fields) for number in range(count)]


def contended(lab, *specs, weeks=2):
    lab.audit = False
    lab.submit(*specs)
    lab.wait(weeks * WEEK)
    return lab


@pytest.mark.parametrize("rivals", [1, 6])
def test_a_project_with_35_percent_gets_it_however_many_others_queue(rivals):
    others = [f"r{number}" for number in range(rivals)]
    lab = lab_of(10, budgeted("p", percent=35), *(budgeted(name, 1) for name in others))
    contended(lab, *endless("p", 10), *(spec for name in others for spec in endless(name, 10)))
    assert share_of(lab, "p") == pytest.approx(0.35, abs=0.025)


def test_a_project_gains_nothing_by_adding_people():
    people = [f"a{number}" for number in range(5)]
    lab = lab_of(8, budgeted("a", 1), budgeted("b", 1), *(budgeted(name, 1, parent="a") for name in people))
    contended(lab, *(spec for name in people for spec in endless(name, 4)), *endless("b", 8))
    assert share_of(lab, "b") == pytest.approx(0.5, abs=0.025)


def test_unused_time_goes_to_siblings_first():
    queues = budgeted("a", 1), budgeted("b", 1), budgeted("busy", 1, parent="a"), budgeted("idle", 3, parent="a")
    lab = contended(lab_of(8, *queues), *endless("busy", 8), *endless("b", 8))
    assert share_of(lab, "busy") == pytest.approx(0.5, abs=0.025)


def test_marking_every_job_high_priority_gains_nothing():
    lab = contended(lab_of(8), *endless("a", 8, priority=1_000_000), *endless("b", 8))
    assert share_of(lab, "a") == pytest.approx(0.5, abs=0.025)


def test_splitting_work_into_many_jobs_gains_nothing():
    lab = contended(lab_of(4), *endless("a", 32, "1x1"), *endless("b", 4))
    assert share_of(lab, "a") == pytest.approx(0.5, abs=0.025)


def test_squatting_gains_nothing():
    """One team parks jobs on every GPU for two days. The other is owed that time, and gets it."""
    lab = lab_of(4)
    lab.submit(*endless("a", 4))
    lab.wait(48 * HOUR)
    lab.submit(*endless("b", 4))
    assert lab.admitted() == [f"b-{number}" for number in range(4)]
    lab.wait(96 * HOUR)
    assert share_of(lab, "a") == pytest.approx(0.5, abs=0.05)


def test_old_use_leaves_the_window_and_decays_under_a_half_life():
    for extra, after_three_days in (
        ({"budget_window_ms": 48 * HOUR * 1000}, 0),
        ({"budget_half_life_ms": 24 * HOUR * 1000}, 1),
    ):
        lab = lab_of(1)
        lab.apply(settings(**extra))
        lab.submit(work("a1"))
        lab.wait(HOUR)
        lab.finish("a1")
        assert lab.queue("Queue/a").budget.used_gpu_ms / 3.6e6 == pytest.approx(8, rel=0.02)
        lab.wait(72 * HOUR)
        assert lab.queue("Queue/a").budget.used_gpu_ms / 3.6e6 == pytest.approx(after_three_days, abs=0.03)


def test_use_survives_a_restart_and_a_late_report():
    lab = lab_of(1)
    lab.run(work("a1", source="runner"))
    lab.wait(HOUR)
    ended_ms = lab.now_ms + HOUR * 1000
    lab.down_for(3 * HOUR)
    lab.see("SUCCEEDED", "a1", at_ms=ended_ms)
    lab.restart()
    assert lab.queue("Queue/a").budget.used_gpu_ms == pytest.approx(16 * 3.6e6)


def test_a_queue_is_owed_the_lesser_of_its_budget_and_its_demand():
    lab = lab_of(2)
    lab.submit(work("a1", "2x8"), work("b1", "1x2"))
    lab.wait(HOUR)
    assert [lab.queue(f"Queue/{name}").budget.owed_gpu_ms / 3.6e6 for name in "ab"] == pytest.approx([8, 2])


def test_a_gpu_type_counts_with_its_weight():
    machines = [node("x1", labels={"pool": "x"}), node("y1", labels={"pool": "y"})]
    lab = Lab(
        machines,
        flavor("x"),
        flavor("y"),
        fleet(resource_groups=(group(x=8, y=8),)),
        budgeted("a", 1),
        budgeted("b", 1),
        settings(gpu_weights={"x": 3}),
    )
    lab.submit(work("a1", select={"pool": "x"}), work("b1", select={"pool": "y"}))
    lab.wait(HOUR)
    assert [lab.queue(f"Queue/{name}").budget.used_gpu_ms / 3.6e6 for name in "ab"] == pytest.approx([24, 8])


def test_work_with_no_budget_runs_unfunded_and_free_and_gives_way_at_once():
    lab = lab_of(1, budgeted("a", 1), budgeted("n"))
    lab.submit(work("n1"))
    lab.wait(HOUR)
    assert (funding(lab, "n1"), lab.queue("Queue/n").budget.used_gpu_ms) == ("UNFUNDED", 0)
    lab.submit(work("a1"))
    assert lab.admitted() == ["a1"]
    assert gpu_hours(lab, funded_only=True)["n"] == 0


def test_work_in_a_queue_whose_children_have_the_budgets_is_unfunded():
    lab = lab_of(1)
    lab.submit(work("direct", queue="lab"))
    assert funding(lab, "direct") == "UNFUNDED"
    lab.submit(work("a1"))
    assert lab.admitted() == ["a1"]


def test_a_change_of_budget_survives_its_manifest_and_expires():
    lab = lab_of(1)
    lab.apply(BudgetChange("Queue/a", Budget(percent=90), lab.now_ms + HOUR * 1000, "ops"))
    lab.apply(replace(budgeted("a", 1), weight=2))
    lab.restart()
    assert lab.queue("Queue/a").budget.share == pytest.approx(0.9)
    assert any(entry.message.startswith("ops set the budget to 90%") for entry in lab.stored.history)
    lab.wait(HOUR)
    assert lab.queue("Queue/a").budget.share == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("item", "words"),
    [
        (budgeted("b", percent=101), "not between 0% and 100%"),
        (budgeted("b", percent=41), "add up to 101%"),
        (BudgetChange("Queue/b", Budget(percent=41)), "add up to 101%"),
        (BudgetChange("Queue/nobody", Budget(percent=1)), "no queue has this name"),
        (Queue("Queue/lab", terms=Terms(2_000, 1_000)), "2s is above the cap of 1s"),
    ],
)
def test_bad_budgets_are_refused_with_the_cause(item, words):
    lab = lab_of(1, budgeted("a", percent=60), budgeted("b", percent=40))
    with pytest.raises(MoorageError, match=words):
        lab.apply(item)
    assert lab.queue("Queue/b").budget.share == pytest.approx(0.4)


def test_a_minimum_runtime_above_the_cap_is_refused():
    [submission] = lab_of(1).send(SubmitRequest(workloads=(work("a1", min_runtime_ms=9 * HOUR * 1000),))).submissions
    assert "9h is above the cap of 8h" in submission.problem.message


def test_budgets_work_below_a_quota_that_is_smaller_than_the_fleet():
    lab = Lab(nodes(8), fleet(resource_groups=quota(32)), budgeted("a", 3), budgeted("b", 1))
    contended(lab, *endless("a", 6), *endless("b", 6))
    assert (len(lab.admitted()), share_of(lab, "a")) == (4, pytest.approx(0.75, abs=0.025))


def test_evicting_in_the_second_flavor_now_goes_before_a_promise_in_the_first():
    pools = [node(name, labels={"pool": name}) for name in "xy"]
    root = fleet(resource_groups=(group(x=8, y=8),))
    lab = Lab(pools, flavor("x"), flavor("y"), root, budgeted("a", 1), budgeted("b", 1))
    lab.submit(work("a-protected"), work("a-exposed", min_runtime_ms=1_000))
    lab.wait(4 * 3_600)
    lab.submit(work("b1"))
    assert (lab.nodes_of("b1"), lab.state_of("a-exposed")) == (["y"], "PENDING")
