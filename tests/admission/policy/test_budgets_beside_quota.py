"""Budgets and quota compose, and work that waits holds back only work that wants the same nodes."""

import pytest

from moorage.model.config import Drain, Preemption, Queue, Reach
from moorage.model.fleet import Requirement, Selector
from moorage.model.value import replace
from tests.support.budget_builders import HOUR, budgeted, fleet, funding, work
from tests.support.builders import HIGH, RECLAIM, WITHIN, cohort, node, nodes, quota, with_resource
from tests.support.lab import Lab


def pool(preemption, node_count=4):
    owner = fleet(parent="Cohort/c", resource_groups=quota(8 * node_count), preemption=preemption)
    lane = Queue("Queue/spot", "Cohort/c", quota(0))
    return Lab(nodes(node_count), cohort("c"), owner, lane, budgeted("a", 1), budgeted("b", 1), budgeted("n"))


def spot(count):
    return [work(f"spot{n}", queue="spot") for n in range(count)]


@pytest.mark.parametrize(("queue", "paid"), [("a", "FUNDED"), ("n", "UNFUNDED")])
def test_a_pool_with_budgets_takes_back_what_it_lent_at_once(queue, paid):
    lab = pool(RECLAIM)
    lab.run(*spot(4))
    lab.submit(work("own", "2x8", queue))
    assert (funding(lab, "own"), sum(lab.evictions().values())) == (paid, 2)


def test_a_gang_takes_back_lent_quota_and_evicts_unfunded_work_in_one_plan():
    lab = pool(RECLAIM)
    lab.run(*(work(f"n{n}") for n in range(3)), *spot(1))
    lab.submit(work("a-all", "4x8"))
    assert lab.admitted() == ["a-all"]


def test_without_reclaim_it_waits_and_the_advice_works():
    lab = pool(Preemption())
    lab.run(*spot(4))
    lab.submit(work("a1"))
    assert any("reclaimWithinCohort: Any" in each for each in lab.explain("a1").advice)
    lab.apply(replace(lab.state.catalog.queues["Queue/lab"], preemption=RECLAIM))
    assert "a1" in lab.admitted()


@pytest.mark.parametrize("preemption", [WITHIN, Preemption(within=Reach.LOWER_OR_NEWER)])
def test_an_urgent_job_evicts_its_own_queues_low_run_once_that_is_unprotected(preemption):
    lab = pool(preemption, 2)
    lab.run(work("a-low"), work("b-low"))
    lab.submit(work("a-urgent", priority=HIGH))
    lab.wait(7.9 * HOUR)
    assert lab.admitted() == ["a-low", "b-low"]
    lab.wait(0.2 * HOUR)
    assert lab.admitted() == ["a-urgent", "b-low"]


def by_selector(name, kind):
    return work(name, select={"gpu": kind})


def by_affinity(name, kind):
    spec, terms = work(name), (Selector((Requirement("gpu", "In", (kind,)),)),)
    return replace(spec, pod_sets=(replace(spec.pod_sets[0], node_affinity=terms),))


def two_kinds():
    fleet_of = [node("h", labels={"gpu": "h100"}), node("b", labels={"gpu": "b200"})]
    return Lab(fleet_of, fleet(), budgeted("a", 1), budgeted("b", 1), budgeted("n"))


@pytest.mark.parametrize("choosing", [by_selector, by_affinity])
@pytest.mark.parametrize("b200_is", ["idle", "used unfunded"])
def test_a_team_that_waits_for_one_kind_of_node_is_funded_on_another(choosing, b200_is):
    lab = two_kinds()
    lab.run(choosing("b1", "h100"), *[choosing("n1", "b200")] * (b200_is != "idle"))
    lab.submit(choosing("a-waits", "h100"), choosing("a-runs", "b200"))
    assert (funding(lab, "a-runs"), lab.status("a-runs").protected_until_ms > 0) == ("FUNDED", True)


def test_a_team_that_waits_for_one_accelerator_is_funded_on_another():
    lab = Lab([node("n"), with_resource("amd.com/gpu", node("m"))], fleet(), budgeted("a", 1), budgeted("b", 1))
    lab.run(work("b1"))
    lab.submit(work("a-waits"), with_resource("amd.com/gpu", work("a-runs")))
    assert funding(lab, "a-runs") == "FUNDED"


def test_draining_busy_nodes_of_one_kind_leaves_work_on_another_funded():
    kinds = [*nodes(2, "h", labels={"gpu": "h100"}), *nodes(2, "x", labels={"gpu": "a100"})]
    lab = Lab(kinds, fleet(reserve_gpus=1), budgeted("a", 1), budgeted("b", 1))
    lab.run(by_selector("b1", "h100"), by_selector("b2", "h100"))
    lab.apply(Drain("d", nodes=("h1", "h2")))
    lab.submit(by_selector("a-waits", "h100"), by_selector("a-runs", "a100"))
    assert (funding(lab, "a-runs"), lab.why("a-waits")) == ("FUNDED", "FULL_NOW")


def test_backfill_goes_to_the_queue_that_has_had_the_least_time_funded_or_not():
    lab = Lab(nodes(3), fleet(), budgeted("a", 1), budgeted("s", 1))
    lab.run(work("a1", "1x1"))
    lab.submit(work("s-blocked", "3x8"), work("s1"), work("s2"))
    lab.wait(7 * HOUR)
    lab.submit(work("s3"), work("a2"))
    lab.finish("s1")
    assert lab.admitted() == ["a1", "a2", "s2"]


def pool_beside_a_quota(node_count):
    budgets = fleet(parent="Cohort/c", resource_groups=quota(16))
    plain = Queue("Queue/q", "Cohort/c", quota(8 * node_count - 16), preemption=RECLAIM)
    return Lab(nodes(node_count), cohort("c"), budgets, plain, budgeted("a", 1), budgeted("b", 1))


def test_a_promise_under_budgets_does_not_keep_a_plain_quota_from_reserving_other_nodes():
    lab = pool_beside_a_quota(4)
    lab.submit(work("a1", "2x8"), *(work(f"q{number}", "1x4") for number in range(4)))
    lab.finish("q1", "q3")
    lab.wait(5 * HOUR)
    lab.submit(work("b1"), work("q-big"))
    lab.wait(HOUR)
    promise, hold = lab.status("b1").reservation, lab.status("q-big").reservation
    assert promise.promised_at_ms and hold.nodes and set(hold.nodes).isdisjoint(promise.nodes)


def test_a_gang_within_a_plain_quota_moves_unprotected_budgeted_runs_to_get_a_whole_node():
    lab = pool_beside_a_quota(3)
    lab.submit(*(work(f"a{number}", "1x4") for number in range(6)))
    lab.finish("a1", "a3", "a5")
    lab.submit(work("q1"))
    lab.wait(HOUR)
    assert lab.state_of("q1") == "PENDING"
    lab.wait(8 * HOUR)
    assert lab.admitted() == ["a0", "a2", "a4", "q1"]


def test_a_plain_quota_is_promised_the_nodes_that_a_pool_borrowed_for_when_their_protection_ends():
    lab = pool_beside_a_quota(4)
    lab.run(*(work(f"a{number}") for number in range(4)))
    lab.submit(work("q1", "2x8"))
    lab.wait(HOUR)
    promised_at_ms = lab.status("q1").reservation.promised_at_ms
    assert lab.status("a0").protected_until_ms <= promised_at_ms
    lab.wait(8 * HOUR)
    assert 0 < lab.status("q1").admitted_at_ms <= promised_at_ms
