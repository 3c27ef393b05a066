"""A workload that waits on one obstacle moves when that obstacle goes, with no other event."""

import pytest

from moorage.model.admission import SyncRequest
from moorage.model.config import Flavor, PriorityClass, Route, RouteRule
from moorage.model.fleet import GPU, Taint
from tests.support.builders import HIGH, RECLAIM, WITHIN, cohort, job, node, nodes, settings, team
from tests.support.lab import Lab

LENDER = team("b", 8, cohort="c")


def test_a_foreign_pod_exits():
    lab = Lab([node("n1", unmanaged={GPU: 1})])
    lab.submit(job("p"))
    assert lab.why("p") == "FULL_NOW"
    lab.apply(nodes=nodes(1))
    assert lab.admitted() == ["p"]


@pytest.mark.parametrize(
    ("before", "edit"),
    [
        ([*team("a"), Flavor("any", node_taints=(Taint("spot", effect="NoSchedule"),))], [Flavor("any")]),
        (team("a", 4), team("a", 8)),
        (team("b"), team("a")),
        ([*team("a", 0, cohort="c"), *team("b", 4, cohort="c")], LENDER),
        ([*team("a", 0, cohort="c"), *team("b", 8, cohort="c", limits={"lending_limit": 4})], LENDER),
        ([*team("a", 0, cohort="c", limits={"borrowing_limit": 4}), *LENDER], team("a", 0, cohort="c")),
        (team("a", 0, cohort="c"), LENDER),
        (team("a", 0, cohort="c"), [cohort("c", 8)]),
        ([*team("a", 0, cohort="c"), cohort("root", 8)], [cohort("c", parent="root")]),
    ],
    ids=[
        "a flavor's taint is removed",
        "quota is raised",
        "the missing queue is created",
        "a lender's quota is raised",
        "a lending limit is lifted",
        "a borrowing limit is lifted",
        "a lender joins",
        "the cohort gets quota",
        "the cohort joins a tree",
    ],
)
def test_the_configuration_changes(before, edit):
    lab = Lab(nodes(1), *team("unused"))
    lab.apply(*before)
    lab.submit(job("p"))
    assert lab.admitted() == []
    lab.apply(*edit)
    assert lab.admitted() == ["p"]


def test_the_missing_route_is_created():
    lab = Lab(nodes(1))
    lab.submit(job("p", queue="", route="r"))
    lab.apply(Route("r", (RouteRule(queues=("a",)),)))
    assert lab.admitted() == ["p"]


def test_work_ends_in_a_distant_part_of_the_tree():
    tree = cohort("left", parent="root"), cohort("right", parent="root")
    lab = Lab(nodes(2), *tree, *team("a", 0, cohort="left"), *team("b", 8, cohort="right"))
    lab.run(job("far", queue="b"))
    lab.submit(job("p"))
    lab.finish("far")
    assert lab.admitted() == ["p"]


@pytest.mark.parametrize(
    "change",
    [
        lambda lab: lab.submit(job("running", priority=-1)),
        lambda lab: lab.submit(job("p", priority=HIGH)),
        lambda lab: lab.apply(PriorityClass("PriorityClass/p", HIGH)),
    ],
    ids=["the victim's falls", "its own rises", "its class is raised"],
)
def test_a_priority_changes(change):
    lab = Lab(nodes(1), *team("a", preemption=WITHIN), PriorityClass("PriorityClass/p", 0))
    lab.run(job("running"))
    lab.submit(job("p", priority_class="PriorityClass/p"))
    change(lab)
    assert lab.victims() == ["running"]


def test_preemption_is_switched_on():
    lab = Lab(nodes(1))
    lab.run(job("low"))
    lab.submit(job("p", priority=HIGH))
    lab.apply(*team("a", preemption=WITHIN))
    assert lab.victims() == ["low"]


def test_fair_sharing_is_switched_on():
    lab = Lab(nodes(2), cohort("c", 16), *team("a", 0, cohort="c", preemption=RECLAIM), *team("b", 0, cohort="c"))
    lab.run(job("one", queue="b"), job("two", queue="b", priority=HIGH))
    lab.submit(job("p"))
    lab.apply(settings(fair_sharing=True))
    assert lab.victims() == ["one"]


def test_the_work_in_its_way_becomes_a_borrower():
    lab = Lab(nodes(1), *team("a", 8, cohort="c", preemption=RECLAIM), *LENDER)
    lab.run(job("running", queue="b"))
    lab.submit(job("p"))
    lab.apply(*team("b", 0, cohort="c"))
    assert lab.victims() == ["running"]


def test_the_queue_in_its_way_starts_to_borrow():
    fleet = [node("n1"), node("small", gpus=4)]
    lab = Lab(fleet, *team("a", 8, cohort="c", preemption=RECLAIM), *LENDER)
    lab.run(job("whole", queue="b"))
    lab.submit(job("p"))
    lab.submit(job("extra", "1x4", "b"))
    assert lab.victims() == ["whole"]


def test_the_last_work_that_it_may_not_evict_ends():
    lab = Lab(nodes(1), *team("a", preemption=WITHIN))
    lab.run(job("safe", "1x1", priority=HIGH), job("low", "1x7"))
    lab.submit(job("p", priority=HIGH))
    lab.finish("safe")
    assert lab.victims() == ["low"]


def test_heartbeats_ask_the_solver_nothing():
    lab = Lab([], *team("a", preemption=WITHIN))
    lab.send(SyncRequest("runner", nodes=tuple(nodes(1)), workloads=(job("running"), job("p")), complete=True))
    lab.see("STARTED", "running")
    # By then it has reserved its node.
    lab.wait(601)
    before = lab.placements
    for _ in range(1_000):
        lab.wait(10)
        lab.send(SyncRequest("runner", nodes=tuple(nodes(1))))
    assert (lab.placements, lab.why("p")) == (before, "FULL_NOW")
