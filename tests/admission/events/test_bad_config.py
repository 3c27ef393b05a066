"""A fault in the tree is refused or stops only its own subtree, and no edit loses running work."""

import pytest

from moorage.model.config import Flavor, ObjectRef, Preemption, Queue, Reach, Route, RouteRule
from moorage.model.errors import MoorageError
from tests.support.builders import WITHIN, cohort, group, job, jobs, nodes, queue_refs, quota, settings, team
from tests.support.lab import Lab


@pytest.mark.parametrize("length", [1, 2, 5])
def test_a_cycle_stops_only_the_queues_in_and_below_it(length):
    lab = Lab(nodes(3), *team("a", 16, cohort="c0"), *team("b", 8, cohort="sound"))
    lab.run(job("running"))
    warnings = lab.apply(*(cohort(f"c{n}", parent=f"c{(n + 1) % length}") for n in range(length))).warnings
    lab.submit(job("inside"), job("outside", queue="b"))
    lab.restart()
    assert (lab.admitted(), lab.why("inside"), lab.used("a")) == (["outside", "running"], "MISCONFIGURED", 8)
    assert ("INACTIVE", "Cohort/c0") in [(each.reason, each.subject) for each in warnings]
    assert "cycle" in lab.queue("ClusterQueue/a").inactive
    lab.apply(cohort("c0"))
    assert (lab.admitted(), lab.used("c0", "Cohort")) == (["inside", "outside", "running"], 16)


def test_a_queue_that_is_too_deep_is_inactive_and_its_ancestors_are_not():
    chain = [Queue(f"Queue/q{n}", f"Queue/q{n - 1}" if n > 1 else "") for n in range(1, 2_001)]
    lab = Lab(nodes(2), *chain)
    lab.submit(job("deepest", queue="Queue/q30"), job("too-deep", queue="Queue/q31"))
    assert (lab.admitted(), "30 queues deep" in lab.status("too-deep").wait.message) == (["deepest"], True)


def test_a_missing_flavor_stops_its_queue_and_not_the_rest_of_the_cohort():
    lab = Lab(nodes(2), *team("b", 8, cohort="c"))
    warnings = lab.apply(*team("a", groups=[group(any=8, absent=8)], cohort="c")).warnings
    lab.submit(job("one"), job("two", queue="b"))
    assert (lab.admitted(), lab.status("one").wait.object) == (["two"], ObjectRef("flavors", "absent"))
    assert "absent" in warnings[0].message
    assert "absent" in lab.queue("ClusterQueue/a").inactive
    lab.apply(Flavor("absent"))
    assert lab.admitted() == ["one", "two"]


def test_a_native_queues_missing_parent_stops_its_subtree():
    lab = Lab(nodes(2))
    warnings = lab.apply(Queue("Queue/lab", "Queue/absent", quota(8)), Queue("Queue/ada", "Queue/lab")).warnings
    lab.submit(job("one", queue="Queue/ada"), job("two"))
    assert (lab.admitted(), (lab.status("one").wait.object,)) == (["two"], queue_refs("Queue/absent"))
    assert "Queue/absent" in warnings[0].message
    lab.apply(Queue("Queue/absent"))
    assert lab.admitted() == ["one", "two"]


def test_a_cohort_that_is_named_and_not_defined_is_implicit():
    lab = Lab(nodes(2), *team("unused"))
    applied = lab.apply(cohort("c", parent="unnamed"), *team("a", 0, cohort="c"), *team("b", 8, cohort="unnamed"))
    lab.submit(*jobs(2))
    assert (applied.warnings, lab.admitted()) == ((), ["a1"])


@pytest.mark.parametrize(
    ("item", "field"),
    [
        (team("b", 8, cohort="c", limits={"borrowing_limit": -1})[0], "borrowing_limit"),
        (team("b", 8, cohort="c", limits={"lending_limit": 9})[0], "lending_limit"),
        (team("b", 8, limits={"borrowing_limit": 1})[0], "borrowing_limit"),
        (cohort("root", 8, limits={"lending_limit": 1}), "lending_limit"),
        (team("b", weight=-1)[0], "weight"),
        (team("b", weight=float("nan"))[0], "weight"),
        (team("b", preemption=Preemption(within=Reach.ANY))[0], "preemption.within"),
        (team("b", preemption=Preemption(while_borrowing=True))[0], "preemption.while_borrowing"),
        (Queue("Queue/q", "ClusterQueue/a", preemption=WITHIN), "preemption"),
        (Route("r", (RouteRule(),)), "queues"),
        (settings(start_timeout_ms=-1), "start_timeout_ms"),
    ],
)
def test_a_bad_limit_or_policy_is_refused_by_name_and_changes_nothing(item, field):
    lab = Lab(nodes(1))
    before = lab.stored.record()
    with pytest.raises(MoorageError) as refused:
        lab.apply(*team("good"), item)
    assert (refused.value.subject, refused.value.field.endswith(field)) == (item.name, True)
    assert lab.stored.record() == before


def test_lowering_a_quota_stops_nothing_and_admits_nothing_until_usage_is_under_it():
    lab = Lab(nodes(4), *team("a", 24, preemption=WITHIN))
    lab.run(*jobs(3))
    lab.apply(*team("a", 16, preemption=WITHIN))
    lab.submit(job("new"))
    lab.finish("a1")
    assert (lab.admitted(), lab.status("new").wait.shortfall.available) == (["a2", "a3"], 0)
    lab.finish("a2")
    assert lab.admitted() == ["a3", "new"]


@pytest.mark.parametrize(
    "removed",
    [
        queue_refs("LocalQueue/default/a"),
        queue_refs("ClusterQueue/a"),
        queue_refs("LocalQueue/default/a", "ClusterQueue/a", "Cohort/c"),
        (ObjectRef("flavors", "any"),),
    ],
    ids=["local queue", "cluster queue", "whole tree", "flavor"],
)
def test_deleting_what_running_work_depends_on_loses_neither_the_work_nor_its_account(removed):
    config = Flavor("any"), cohort("c"), *team("a", 8, cohort="c")
    lab = Lab(nodes(2), *config[1:])
    lab.run(job("running"))
    lab.submit(job("waiting"))
    lab.apply(removed_config=removed)
    lab.down_for(10)
    assert (lab.admitted(), lab.why("waiting")) == (["running"], "MISCONFIGURED")
    lab.apply(*config)
    assert (lab.used("a"), lab.used("c", "Cohort"), lab.why("waiting")) == (8, 8, "OVER_QUOTA")
    lab.finish("running")
    assert (lab.admitted(), lab.gpu_seconds("running"), lab.used("c", "Cohort")) == (["waiting"], 80, 8)


def test_work_may_end_while_its_queue_is_gone():
    lab = Lab(nodes(1), *team("a", 8, cohort="c"))
    lab.run(job("one"))
    lab.apply(removed_config=queue_refs("LocalQueue/default/a", "ClusterQueue/a"))
    lab.wait(10)
    lab.finish("one")
    lab.apply(*team("a", 8, cohort="c"))
    assert (lab.gpu_seconds("one"), lab.used("a"), lab.used("c", "Cohort")) == (80, 0, 0)
