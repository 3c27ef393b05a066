"""Who may be evicted for whom, and which of them is."""

import pytest

from moorage.model.config import Preemption, PriorityClass, Reach
from tests.support.builders import HIGH, RECLAIM, WITHIN, cohort, job, jobs, node, nodes, team
from tests.support.lab import Lab

BOTH = Preemption(Reach.LOWER, Reach.ANY)


@pytest.mark.parametrize(("nominal", "count"), [(8, 2), (99, 1)], ids=["short of quota", "short of nodes"])
@pytest.mark.parametrize(
    ("reach", "evicted_at"), [(Reach.UNSPECIFIED, []), (Reach.LOWER, [4]), (Reach.LOWER_OR_NEWER, [4])]
)
def test_within_a_queue_only_lower_priority_is_evicted_for_a_newcomer(reach, evicted_at, nominal, count):
    def evicts(priority):
        lab = Lab(nodes(count), *team("a", nominal, preemption=Preemption(within=reach)))
        lab.run(job("running", priority=priority))
        lab.submit(job("new", priority=5))
        return lab.victims()

    assert [priority for priority in (4, 5, 6) if evicts(priority)] == evicted_at


@pytest.mark.parametrize(("reach", "running"), [(Reach.LOWER, ["newer"]), (Reach.LOWER_OR_NEWER, ["older"])])
def test_a_gang_may_evict_equals_that_passed_it_in_line(reach, running):
    lab = Lab(nodes(2), *team("a", 16, preemption=Preemption(within=reach)))
    lab.run(job("oldest"))
    lab.wait(1)
    lab.submit(job("older", "2x8"))
    lab.wait(1)
    lab.run(job("newer"))
    lab.finish("oldest")
    lab.cycles(20)
    assert (lab.admitted(), sum(lab.evictions().values())) == (running, int(running == ["older"]))


def test_priority_classes_order_eviction():
    classes = PriorityClass("PriorityClass/usual", 5, global_default=True), PriorityClass("WorkloadPriorityClass/x", 1)
    lab = Lab(nodes(2), *team("a", preemption=WITHIN), *classes)
    lab.run(job("usual"), job("spare", priority_class="WorkloadPriorityClass/x"))
    lab.submit(job("new"), job("newer"))
    assert lab.victims() == ["spare"]


def test_a_queues_own_policy_reaches_no_other_queue():
    lab = Lab(nodes(1), *team("a", 8, cohort="c", preemption=WITHIN), *team("b", 0, cohort="c"))
    lab.run(job("borrower", queue="b"))
    lab.submit(job("owner", priority=HIGH))
    assert lab.admitted() == ["borrower"]


@pytest.mark.parametrize(("reach", "evicted_at"), [(Reach.UNSPECIFIED, []), (Reach.LOWER, [4]), (Reach.ANY, [4, 5, 6])])
def test_an_owner_reclaims_from_the_borrowers_that_its_policy_reaches(reach, evicted_at):
    def evicts(priority):
        lab = Lab(nodes(2), *team("a", 8, cohort="c", preemption=Preemption(reclaim=reach)), *team("b", 0, cohort="c"))
        lab.run(job("borrower", queue="b", priority=priority))
        lab.submit(job("owner", priority=5))
        return lab.victims()

    assert [priority for priority in (4, 5, 6) if evicts(priority)] == evicted_at


def test_work_within_its_queues_quota_is_never_reclaimed():
    lab = Lab(nodes(1), *team("a", 8, cohort="c", preemption=RECLAIM), *team("b", 8, cohort="c"))
    lab.run(job("guaranteed", queue="b"))
    lab.submit(job("owner", priority=HIGH))
    assert (lab.admitted(), lab.why("owner")) == (["guaranteed"], "FULL_NOW")


def test_reclaim_takes_from_each_queue_no_more_than_it_borrowed():
    teams = *team("a", 16, cohort="c", preemption=RECLAIM), *team("b", 8, cohort="c"), *team("d", 8, cohort="c")
    lab = Lab(nodes(4), *teams)
    lab.run(*jobs(2, "b"), *jobs(2, "d", priority=HIGH))
    lab.submit(job("owner", "2x8"))
    lab.obey()
    assert (lab.used("a"), lab.used("b"), lab.used("d")) == (16, 8, 8)


def test_a_gang_that_borrows_in_part_is_reclaimed_whole():
    lab = Lab(nodes(2), *team("a", 8, cohort="c", preemption=RECLAIM), *team("b", 8, cohort="c", preemption=RECLAIM))
    lab.run(job("gang", "2x8", "b"))
    lab.submit(job("owner"))
    lab.cycles(20)
    assert (lab.admitted(), lab.evictions()) == (["owner"], {"gang": 1})


def test_a_queue_of_another_tree_is_never_evicted():
    teams = *team("a", 8, cohort="c", preemption=BOTH), *team("b", 0, cohort="other")
    lab = Lab(nodes(1), cohort("other", 8), *teams)
    lab.run(job("stranger", queue="b"))
    lab.submit(job("owner", priority=HIGH))
    assert lab.admitted() == ["stranger"]


@pytest.mark.parametrize("depth", [1, 2, 4, 25])
def test_a_guarantee_holds_at_any_depth(depth):
    chains = [cohort(f"{side}{n}", parent=f"{side}{n - 1}" if n else "root") for side in "lr" for n in range(depth)]
    teams = *team("a", 16, cohort=f"l{depth - 1}", preemption=RECLAIM), *team("b", 8, cohort=f"r{depth - 1}")
    lab = Lab(nodes(3), *chains, *teams)
    lab.run(*jobs(3, "b", priority=HIGH))
    lab.submit(*jobs(3, "a"))
    lab.cycles(20)
    assert (lab.used("a"), lab.used("b"), sum(lab.evictions().values())) == (16, 8, 2)


def test_a_borrower_reclaims_its_cohorts_quota_from_outsiders():
    inside = *team("a", 0, cohort="c", preemption=RECLAIM), *team("sibling", 0, cohort="c")
    lab = Lab(nodes(2), cohort("c", 16, "root"), *inside, *team("out", 0, cohort="root"))
    lab.run(job("sibling", queue="sibling"), job("outsider", queue="out", priority=HIGH))
    lab.submit(*jobs(2))
    lab.cycles(20)
    assert (lab.admitted(), lab.evictions()) == (["a1", "sibling"], {"outsider": 1})


def test_a_queue_that_borrows_inside_its_own_cohort_is_safe_from_outsiders():
    inside = *team("in", 0, cohort="c"), *team("idle", 8, cohort="c")
    outside = *team("a", 8, cohort="root", preemption=RECLAIM), *team("out", 0, cohort="root")
    lab = Lab(nodes(2), cohort("c", parent="root"), *inside, *outside)
    lab.run(job("insider", queue="in"), job("outsider", queue="out", priority=HIGH))
    lab.submit(job("owner"))
    assert lab.victims() == ["outsider"]


@pytest.mark.parametrize(
    ("fields", "evicted_at"),
    [({}, []), ({"while_borrowing": True}, [2, 3, 4]), ({"while_borrowing": True, "max_borrowing_victim": 3}, [2, 3])],
)
def test_a_borrower_evicts_lower_borrowers_only_if_allowed_and_up_to_the_threshold(fields, evicted_at):
    def evicts(priority):
        mine = team("a", 0, cohort="c", preemption=Preemption(reclaim=Reach.ANY, **fields))
        lab = Lab(nodes(2), cohort("c", 8), *mine, *team("b", 0, cohort="c"))
        lab.run(job("running", queue="b", priority=priority))
        lab.submit(job("new", priority=5))
        return lab.victims()

    assert [priority for priority in range(2, 7) if evicts(priority)] == evicted_at


def test_a_borrower_never_evicts_guaranteed_work():
    mine = team("a", 0, cohort="c", preemption=Preemption(reclaim=Reach.ANY, while_borrowing=True))
    lab = Lab(nodes(1), *mine, *team("b", 8, cohort="c"))
    lab.run(job("guaranteed", queue="b"))
    lab.submit(job("new", priority=HIGH))
    assert lab.admitted() == ["guaranteed"]


def test_a_borrower_may_replace_its_own_lower_work():
    lab = Lab(nodes(1), cohort("c", 8), *team("a", 0, cohort="c", preemption=WITHIN))
    lab.run(job("low"))
    lab.submit(job("high", priority=HIGH))
    assert lab.victims() == ["low"]


def test_borrowing_goes_before_evicting():
    lab = Lab(nodes(2), *team("a", 8, cohort="c", preemption=BOTH), *team("b", 8, cohort="c"))
    lab.run(job("low"))
    lab.submit(job("high", priority=HIGH))
    assert lab.admitted() == ["high", "low"]


def test_other_queues_are_evicted_before_ones_own_whatever_their_priority():
    lab = Lab(nodes(2), *team("a", 16, cohort="c", preemption=BOTH), *team("b", 0, cohort="c"))
    lab.run(job("own"), job("borrower", queue="b", priority=5))
    lab.submit(job("new", priority=HIGH))
    assert lab.victims() == ["borrower"]


def test_a_queue_at_its_quota_evicts_its_own_work_and_not_a_borrower_of_others():
    teams = *team("a", 8, cohort="c", preemption=BOTH), *team("b", 0, cohort="c"), *team("idle", 8, cohort="c")
    lab = Lab(nodes(2), *teams)
    lab.run(job("own"), job("borrower", queue="b"))
    lab.submit(job("new", priority=HIGH))
    assert lab.victims() == ["own"]


def test_own_work_and_borrowers_are_evicted_together_where_neither_is_enough():
    lab = Lab(nodes(2), *team("a", 16, cohort="c", preemption=BOTH), *team("b", 0, cohort="c"))
    lab.run(job("own"), job("borrower", queue="b"))
    lab.submit(job("new", "2x8", priority=HIGH))
    assert lab.victims() == ["borrower", "own"]


def test_the_lowest_priority_goes_first_even_if_it_loses_more_work():
    lab = Lab(nodes(2), *team("a", preemption=WITHIN))
    lab.run(job("lowest", priority=1))
    lab.wait(3_000)
    lab.run(job("lower", priority=2))
    lab.submit(job("new", priority=HIGH))
    assert lab.victims() == ["lowest"]


def test_among_equals_the_least_work_is_lost():
    lab = Lab(nodes(4), *team("a", preemption=WITHIN))
    lab.run(job("long"))
    lab.wait(3_000)
    lab.run(job("short"))
    lab.wait(10)
    lab.run(job("wide", "2x8"))
    lab.submit(job("new", priority=HIGH))
    assert lab.victims() == ["short"]


def test_one_victim_is_evicted_once_however_long_it_takes_to_leave():
    lab = Lab(nodes(1), *team("a", preemption=WITHIN))
    lab.run(*jobs(8, size="1x1"))
    lab.submit(job("high", "1x1", priority=HIGH))
    for _ in range(30):
        lab.wait(2)
        lab.restart()
    assert (len(lab.victims()), len(lab.admitted()), list(lab.evictions().values())) == (1, 7, [1])


def test_nobody_is_evicted_if_the_preemptor_would_still_not_fit():
    lab = Lab([], *team("a", preemption=WITHIN))
    for name in "n1", "n2":
        lab.apply(nodes=[node(name)])
        lab.run(job(f"safe-{name}", "1x2", priority=HIGH), job(f"low-{name}", "1x6"))
    lab.submit(job("whole", priority=HIGH))
    assert (lab.evictions(), lab.why("whole")) == ({}, "FULL_NOW")


def test_nobody_is_evicted_for_work_that_its_quota_can_never_hold():
    lab = Lab(nodes(2), *team("a", 8, preemption=WITHIN))
    lab.run(job("low"))
    lab.submit(job("big", "2x8", priority=HIGH))
    assert (lab.evictions(), lab.why("big")) == ({}, "OVER_QUOTA")


def test_two_preemptors_do_not_share_a_victim():
    lab = Lab(nodes(2), *team("a", preemption=WITHIN))
    lab.run(*jobs(2))
    lab.submit(*jobs(3, prefix="high", priority=HIGH))
    assert sorted(lab.status(uid).stop.by for uid in lab.victims()) == ["high1", "high2"]
    lab.obey()
    assert (lab.admitted(), lab.evictions()) == (["high1", "high2"], {"a1": 1, "a2": 1})


def test_a_victim_keeps_its_place_in_line_and_owes_no_backoff():
    lab = Lab(nodes(1), *team("a", preemption=WITHIN))
    lab.run(job("victim"))
    lab.wait(10)
    lab.submit(job("younger"))
    lab.wait(10)
    lab.submit(job("high", priority=HIGH))
    lab.obey()
    lab.restart()
    assert (lab.status("victim").failures, lab.order_of_starts()) == (0, ["victim", "younger"])


def test_every_eviction_records_its_cause_and_its_preemptor():
    lab = Lab(nodes(1), *team("a", preemption=WITHIN))
    lab.run(job("low"))
    for spec in jobs(3, prefix="high", priority=HIGH):
        lab.submit(spec)
        lab.obey()
        lab.finish(spec.uid)
        lab.obey()
    stops = [each for each in lab.stored.history if each.uid == "low" and each.cause == "PREEMPTED" and each.related]
    assert list(dict.fromkeys(each.related for each in stops)) == [("high1",), ("high2",), ("high3",)]
    assert (lab.evictions(), lab.admitted(), lab.status("low").attempt) == ({"low": 3}, ["low"], 4)


def test_work_that_arrives_together_is_not_admitted_only_to_be_evicted():
    teams = *team("a", 8, cohort="c", preemption=BOTH), *team("b", 0, cohort="c")
    lab = Lab(nodes(1), *teams)
    lab.submit(job("borrower", queue="b", priority=99), job("low"), job("high", priority=HIGH))
    assert (lab.admitted(), lab.status("low").attempt, lab.status("borrower").attempt) == (["high"], 0, 0)
