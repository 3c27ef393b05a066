"""Fair sharing: the queue that borrows least goes first, and may evict one that borrows more."""

import math

import pytest

from moorage.model.config import FlavorQuota, Preemption, Queue, Quota, Reach, ResourceGroup, ShareRule, Sharing
from moorage.model.fleet import GPU
from tests.support.builders import HIGH, RECLAIM, cohort, job, jobs, nodes, settings, team
from tests.support.lab import Lab

FAIR = settings(fair_sharing=True)
FINAL, INITIAL = ShareRule.FINAL, ShareRule.INITIAL


def pool(count, rules=(), preemption=RECLAIM, **weights):
    """Teams with no quota of their own, in a cohort that has all of it."""
    teams = (
        queue
        for name, weight in (weights or {"a": 1, "b": 1}).items()
        for queue in team(name, 0, cohort="c", weight=weight, preemption=preemption)
    )
    return Lab(nodes(count), cohort("c", 8 * count), *teams, settings(fair_sharing=True, share_rules=rules))


def share(lab, name):
    return lab.queue(f"ClusterQueue/{name}").share


def test_a_share_is_what_is_borrowed_over_all_that_can_be_and_over_the_weight():
    teams = *team("a", 8, cohort="c"), *team("b", 8, cohort="c", weight=2), *team("zero", 8, cohort="c", weight=0)
    lab = Lab(nodes(8), cohort("c", 40), *teams, FAIR)
    lab.run(*jobs(1, "a"), *jobs(1, "zero"))
    assert (share(lab, "a"), share(lab, "zero")) == (0, 0)
    lab.run(job("more", "2x8"), job("b1", "3x8", "b"), job("zero2", queue="zero"))
    assert (share(lab, "a"), share(lab, "b"), share(lab, "zero")) == (0.25, 0.125, math.inf)


@pytest.mark.parametrize(("weight", "split"), [(1, (32, 32)), (3, (16, 48)), (0, (64, 0))])
def test_idle_quota_is_divided_by_weight_and_not_by_age_or_priority(weight, split):
    lab = pool(8, preemption=Preemption(), a=1, b=weight)
    lab.submit(*jobs(8, "b", priority=HIGH), *jobs(8, "a"))
    assert (lab.used("a"), lab.used("b")) == split


def test_without_fair_sharing_the_oldest_takes_all_unless_the_cohort_asks_for_shares():
    for sharing, split in (Sharing.UNSPECIFIED, (32, 0)), (Sharing.DOMINANT_SHARE, (16, 16)):
        lab = Lab(nodes(4), cohort("c", 32, sharing=sharing), *team("a", 0, cohort="c"), *team("b", 0, cohort="c"))
        lab.submit(*jobs(4, "a"), *jobs(4, "b"))
        assert (lab.used("a"), lab.used("b")) == split


def test_the_resource_of_which_most_is_borrowed_decides():
    def both(gpus, cpu):
        return (ResourceGroup((FlavorQuota("any", (Quota(GPU, gpus), Quota("cpu", cpu))),)),)

    teams = (queue for name in "ab" for queue in team(name, groups=both(0, 0), cohort="c"))
    lab = Lab(nodes(1), Queue("Cohort/c", "", both(8, 8_000)), *teams, FAIR)
    lab.run(job("cores", "1x1", cpu=6_000), job("gpus", "1x3", "b"))
    assert (share(lab, "a"), share(lab, "b")) == (0.75, 0.375)
    lab.submit(job("a1", "1x4", cpu=2_000, priority=HIGH), job("b1", "1x4", "b"))
    assert lab.admitted() == ["b1", "cores", "gpus"]


def test_shares_are_compared_level_by_level_so_more_queues_gain_nothing():
    many = (queue for name in ("a", "b", "d") for queue in team(name, 0, cohort="many"))
    tree = cohort("root", 48), cohort("many", parent="root"), cohort("one", parent="root")
    lab = Lab(nodes(6), *tree, *many, *team("e", 0, cohort="one"), FAIR)
    lab.submit(*(spec for name in "abde" for spec in jobs(6, name)))
    assert [lab.used(name) for name in "abde"] == [8, 8, 8, 24]


@pytest.mark.parametrize("rules", [(), (FINAL,), (INITIAL,), (FINAL, INITIAL)])
@pytest.mark.parametrize(("count", "weight", "taken"), [(4, 1, 2), (5, 1, 2), (4, 3, 3), (1, 1, 0)])
def test_a_latecomer_evicts_its_way_to_a_fair_share_and_no_further(rules, count, weight, taken):
    lab = pool(count, rules, a=1, b=weight)
    lab.run(*jobs(count, "a"))
    lab.submit(*jobs(count, "b"))
    lab.cycles(20)
    assert (lab.used("b"), lab.used("a"), sum(lab.evictions().values())) == (8 * taken, 8 * (count - taken), taken)


@pytest.mark.parametrize(("rules", "running"), [((FINAL,), "big"), ((INITIAL,), "small"), ((), "small")])
def test_only_the_initial_share_justifies_leaving_the_victim_with_less_than_the_preemptor(rules, running):
    lab = pool(3, rules)
    lab.run(job("big", "3x8"))
    lab.submit(job("small", queue="b"))
    lab.cycles(20)
    assert (lab.admitted(), lab.evictions()) == ([running], {"big": 1} if running == "small" else {})


@pytest.mark.parametrize(("rules", "victim"), [((FINAL, INITIAL), "small"), ((INITIAL,), "big")])
def test_the_rules_are_tried_in_order(rules, victim):
    lab = pool(4, rules, a=1, b=0.5)
    lab.run(job("big", "3x8"), job("small", priority=1))
    lab.submit(job("new", queue="b"))
    assert lab.victims() == [victim]


def test_among_the_queues_that_can_spare_it_the_lowest_priority_is_evicted():
    lab = pool(7, a=1, b=1, d=1)
    lab.run(*jobs(4, "a", priority=HIGH), *jobs(3, "b"))
    lab.submit(job("new", queue="d"))
    assert [uid[0] for uid in lab.victims()] == ["b"]


def test_equal_teams_that_arrive_one_by_one_end_with_equal_shares():
    lab = pool(6, a=1, b=1, d=1)
    for name in "abd":
        lab.submit(*jobs(6, name))
        lab.cycles(20)
    assert ([lab.used(name) for name in "abd"], sum(lab.evictions().values())) == ([16, 16, 16], 5)


@pytest.mark.parametrize(("reach", "victims"), [(Reach.UNSPECIFIED, []), (Reach.LOWER, ["low"])])
def test_a_share_evicts_only_whom_the_reclaim_policy_reaches(reach, victims):
    lab = pool(4, preemption=Preemption(reclaim=reach))
    lab.run(job("low"), *jobs(3, priority=5))
    lab.submit(*jobs(2, "b", priority=5))
    assert lab.victims() == victims


def test_an_owner_reclaims_its_quota_whatever_the_weights():
    teams = *team("a", 16, cohort="c", weight=0, preemption=RECLAIM), *team("b", 8, cohort="c", weight=1_000)
    lab = Lab(nodes(3), *teams, FAIR)
    lab.run(*jobs(3, "b"))
    lab.submit(*jobs(3, "a"))
    lab.cycles(20)
    assert (lab.used("a"), lab.used("b"), sum(lab.evictions().values())) == (16, 8, 2)


def test_a_share_is_reclaimed_between_subtrees():
    teams = (queue for name in "ab" for queue in team(name, 0, cohort="left", preemption=RECLAIM))
    tree = cohort("root", 32), cohort("left", parent="root"), cohort("right", parent="root")
    lab = Lab(nodes(4), *tree, *teams, *team("e", 0, cohort="right", preemption=RECLAIM), FAIR)
    lab.run(*jobs(2, "a"), *jobs(2, "b"))
    lab.submit(*jobs(4, "e"))
    lab.cycles(20)
    assert ([lab.used(name) for name in "abe"], sum(lab.evictions().values())) == ([8, 8, 16], 2)


def test_priority_does_not_evict_a_queue_that_would_then_go_first():
    greedy = Preemption(reclaim=Reach.ANY, while_borrowing=True)
    teams = *team("a", 12, cohort="c", preemption=greedy), *team("b", 12, cohort="c"), *team("e", 0, cohort="c")
    lab = Lab(nodes(3), *teams, FAIR)
    lab.run(*jobs(5, size="1x4", priority=HIGH), job("low", "1x4", "e"))
    lab.submit(job("sixth", "1x4", priority=HIGH))
    lab.cycles(100)
    assert (lab.evictions(), lab.used("a"), lab.used("e")) == ({}, 20, 4)


def test_two_queues_of_weight_zero_do_not_evict_each_other():
    lab = pool(1, a=0, b=0)
    lab.submit(job("one"), job("two", queue="b"))
    lab.cycles(100)
    assert (lab.evictions(), len(lab.admitted())) == ({}, 1)
