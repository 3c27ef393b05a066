"""Work with preemptionPolicy: Never evicts and moves nobody, and still gets its turn."""

import pytest

from moorage.model.config import PriorityClass
from tests.support.budget_builders import HOUR, budgeted, funding, lab_of, work
from tests.support.builders import HIGH, RECLAIM, WITHIN, job, nodes, team
from tests.support.lab import Lab

POLITE = PriorityClass("PriorityClass/polite", HIGH, never_preempts=True)
URGENT = PriorityClass("WorkloadPriorityClass/urgent", HIGH)
EITHER_WAY = pytest.mark.parametrize("never", [False, True])


@pytest.mark.parametrize(
    "fields",
    [
        {"priority_class": POLITE.name},
        {"priority": HIGH, "never_preempts": True},
        {"priority_class": URGENT.name, "pod_priority_classes": (POLITE.name,)},
    ],
)
def test_it_goes_first_in_line_and_evicts_nobody(fields):
    lab = Lab(nodes(1), POLITE, URGENT, *team("a", preemption=WITHIN))
    lab.run(job("low"))
    lab.submit(job("older"), job("polite", **fields))
    lab.wait(HOUR)
    assert lab.evictions() == {}
    assert any("preemptionPolicy: Never" in each for each in lab.explain("polite").advice)
    lab.finish("low")
    assert lab.admitted() == ["polite"]


def test_it_does_not_keep_an_equal_from_preempting():
    lab = Lab(nodes(1), POLITE, URGENT, *team("a", preemption=WITHIN))
    lab.run(job("low"))
    lab.submit(job("polite", priority_class=POLITE.name), job("urgent", priority_class=URGENT.name))
    assert lab.status("low").stop.by == "urgent"


def test_the_default_class_counts_for_pods_that_name_none_for_as_long_as_it_says_never():
    default = PriorityClass("PriorityClass/default", 0, global_default=True, never_preempts=True)
    lab = Lab(nodes(1), default, URGENT, *team("a", preemption=WITHIN))
    lab.run(job("low"))
    lab.submit(job("urgent", priority_class=URGENT.name))
    assert lab.evictions() == {}
    lab.apply(PriorityClass(default.name, 0, global_default=True))
    assert lab.state_of("low") == "STOPPING"


@EITHER_WAY
def test_it_reclaims_no_lent_quota(never):
    lab = Lab(nodes(1), *team("a", 8, cohort="c", preemption=RECLAIM), *team("b", 0, cohort="c"))
    lab.run(job("borrower", queue="b"))
    lab.submit(job("owner", never_preempts=never))
    assert bool(lab.evictions()) != never


def test_lower_work_does_not_backfill_its_held_nodes():
    lab = Lab(nodes(2), *team("a", preemption=WITHIN))
    lab.run(job("low"))
    lab.submit(job("polite", "2x8", priority=HIGH, never_preempts=True))
    lab.wait(HOUR)
    lab.submit(job("filler"))
    lab.finish("low")
    assert lab.admitted() == ["polite"]


@EITHER_WAY
@pytest.mark.parametrize(("victim", "fields"), [("a1", {}), ("n1", {}), ("n1", {"min_runtime_ms": 900_000})])
def test_under_budgets_it_evicts_by_no_promise_and_through_no_fast_lane(never, victim, fields):
    lab = lab_of(1, budgeted("a", 1), budgeted("b", 1), budgeted("n"))
    lab.submit(*(work(f"{victim}-{number}", "1x1") for number in range(8)))
    lab.wait(HOUR)
    lab.submit(work("b1", "1x1", never_preempts=never, **fields))
    lab.wait(9 * HOUR)
    assert bool(lab.evictions()) != never


@EITHER_WAY
def test_it_moves_nobody_to_make_room(never):
    lab = lab_of(2, min_runtime_s=60)
    lab.submit(work("a1", "1x4"), work("a2", "1x4"), work("a3", "1x4"))
    lab.finish("a2")
    lab.wait(HOUR)
    lab.submit(work("a4", never_preempts=never))
    assert (lab.state_of("a4") == "PENDING", lab.status("a1").attempt + lab.status("a3").attempt == 2) == (never, never)


def test_under_budgets_unfunded_work_does_not_starve_it():
    lab = lab_of(2, budgeted("a", 1), budgeted("n"))
    lab.submit(work("n1"), work("n2"), work("n3"), work("n4"))
    lab.submit(work("a1", "2x8", never_preempts=True))
    lab.finish("n1")
    lab.finish("n2")
    assert (lab.admitted(), funding(lab, "a1"), lab.evictions()) == (["a1"], "FUNDED", {})
