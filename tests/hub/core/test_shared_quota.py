"""A queue's quota holds over all members together."""

import pytest

from moorage.model.config import Budget, BudgetChange
from moorage.model.fleet import HOSTNAME
from tests.hub.core.world import World
from tests.support.budget_builders import budgeted, fleet
from tests.support.builders import RECLAIM, elastic, job, jobs, team


def running(world):
    return sorted(uid for uid, each in world.state.workloads.items() if each.status.state.holds_nodes)


def used(world, queue="a"):
    return sum(member.used(queue) for member in world.members.values())


@pytest.mark.parametrize("at_once", [False, True])
def test_a_team_stays_within_its_quota_over_all_members_and_gets_all_of_it(at_once):
    world, specs = World(*team("a", 24), c1=2, c2=2, c3=2), jobs(9)
    for batch in [specs] if at_once else [[each] for each in specs]:
        world.submit(*batch)
        assert used(world) <= 24
    for _ in range(7):
        world.wait(30)
        assert used(world) == 24
        world.finish(running(world)[0])
        assert used(world) <= 24


def test_freed_quota_goes_to_one_of_two_members_that_wait_for_it():
    world = World(*team("a", 8), c1=1, c2=1, c3=1)
    world.submit(job("first", clusters=("c1",)))
    world.submit(job("second", clusters=("c2",)), job("third", clusters=("c3",)))
    world.finish("first")
    world.wait(30)
    assert running(world) in (["second"], ["third"])


def test_the_limit_outlasts_a_restart_of_a_member_and_of_the_hub():
    world = World(*team("a", 8), c1=1, c2=1)
    world.submit(job("first", clusters=("c1",)), job("second", clusters=("c2",)))
    [started] = running(world)
    for member in world.members.values():
        member.restart()
    assert used(world) == 8
    world.start_hub()
    world.wait(30)
    assert running(world) == [started]


def test_what_is_borrowed_over_all_members_is_reclaimed():
    world = World(*team("a", 8, cohort="c", preemption=RECLAIM), *team("b", 8, cohort="c"), c1=1, c2=1)
    world.submit(*jobs(2, "b"))
    world.wait(10)
    world.submit(job("a1"))
    world.obey()
    world.wait(10)
    assert (used(world, "a"), used(world, "b")) == (8, 8)


def test_the_lasting_budget_beneath_a_temporary_one_returns_in_every_member():
    world = World(fleet(), budgeted("a", percent=70), c1=1)
    world.apply(BudgetChange("Queue/a", Budget(50)))
    world.apply(BudgetChange("Queue/a", Budget(45), world.now_ms + 5_000))
    world.wait(10)
    assert world.members["c1"].queue("Queue/a").budget.budget == Budget(50)


def test_work_that_is_submitted_to_the_members_themselves_shares_the_quota_too():
    world = World(*team("a", 8), c1=1, c2=1, c3=1)
    world.members["c1"].submit(job("local1"))
    world.wait(3)
    world.members["c2"].submit(job("local2"))
    world.submit(job("through-the-hub"))
    world.apply(*team("unrelated"))
    world.start_hub()
    world.wait(30)
    assert used(world) == 8
    world.members["c2"].cancel("local2")
    world.members["c1"].finish("local1")
    world.wait(30)
    assert running(world) == ["through-the-hub"]


def test_of_local_starts_that_race_for_the_same_quota_only_the_first_runs_on():
    world = World(*team("a", 16), c1=2, c2=2, c3=2)
    world.members["c3"].run(job("old"))
    world.wait(120)
    for name, member in world.members.items():
        member.run(job(f"in-{name}", grace_ms=3_600_000))
    assert used(world) == 32
    world.wait(10)
    stops = [member.status(uid).stop for member in world.members.values() for uid in member.named("STOPPING")]
    assert [(each.grace_limit_ms, each.force_at_ms > 0) for each in stops] == [(5_000, True)] * 2
    for _ in range(3):
        for member in world.members.values():
            member.obey()
        world.wait(10)
    assert (used(world), world.members["c3"].status("old").attempt) == (16, 1)


def test_a_lowered_quota_stops_no_local_run():
    world = World(*team("a", 16), c1=1, c2=1)
    for name, member in world.members.items():
        member.run(job(f"in-{name}"))
    world.wait(10)
    world.apply(*team("a", 8))
    world.wait(10)
    assert [member.named("RUNNING") for member in world.members.values()] == [["in-c1"], ["in-c2"]]


def sweep(queue="a", pods=4, **fields):
    return elastic(job("sweep", f"{pods}x8", queue, **fields), 1)


def let_pods_leave(member):
    for uid, workload in list(member.state.workloads.items()):
        if ranks := tuple(rank for each in workload.status.shrinks for rank in each.ranks):
            member.see("RANKS_FINISHED", uid, ranks=ranks)


@pytest.mark.parametrize("through_hub", [False, True])
def test_extra_pods_give_their_quota_to_a_minimum_in_another_member_and_it_is_never_passed(through_hub):
    world = World(*team("a", 32), c1=4, c2=4)
    c1, c2 = world.members.values()
    world.submit(sweep(clusters=("c1",))) if through_hub else c1.submit(sweep())
    world.wait(10)
    world.submit(job("rigid", "2x8", clusters=("c2",))) if through_hub else c2.submit(job("rigid", "2x8"))
    world.wait(30)
    assert (c1.used("a"), c2.used("a")) == (32, 0)
    let_pods_leave(c1)
    world.wait(120)
    assert (c1.used("a"), c2.used("a"), world.evictions()) == (16, 16, {})
    world.finish("rigid") if through_hub else c2.finish("rigid")
    world.wait(10)
    assert c1.used("a") == 32


@pytest.mark.parametrize(("size", "nodes"), [("4x8", 4), ("2x8", 1)], ids=["too much quota", "too few nodes"])
def test_extra_pods_stay_if_their_quota_would_not_start_it(size, nodes):
    world = World(*team("a", 32), c1=4, c2=nodes)
    world.members["c1"].submit(sweep(source=""))
    world.wait(10)
    world.members["c2"].submit(job("rigid", size))
    world.wait(120)
    assert "SHRINKING" not in world.members["c1"].events("sweep")


def test_a_borrower_leaves_another_queue_the_extra_pods_within_its_quota():
    world = World(*team("a", 24, cohort="c"), *team("b", 8, cohort="c"), c1=4, c2=4)
    world.members["c1"].submit(sweep(source=""))
    world.wait(10)
    world.members["c2"].submit(*jobs(3, "b"))
    world.wait(120)
    assert (used(world, "a"), used(world, "b")) == (24, 8)


def test_extra_pods_elsewhere_go_before_work_that_is_within_its_quota():
    world = World(*team("a", 16, cohort="c"), *team("b", 16, cohort="c", preemption=RECLAIM), c1=4, c2=4)
    world.members["c2"].submit(job("firm"))
    world.wait(10)
    world.members["c1"].submit(sweep(source=""))
    world.wait(10)
    world.members["c2"].submit(job("owner", "2x8", "b"))
    world.wait(30)
    assert (used(world, "a"), used(world, "b"), world.evictions()) == (16, 16, {})


def test_members_that_grow_into_the_same_quota_shrink_back_and_lose_no_run():
    world = World(*team("a", 32), c1=4, c2=4)
    for member in world.members.values():
        member.submit(sweep(source=""))
    assert used(world) == 64
    world.wait(200)
    assert used(world) == 32
    assert [each.status("sweep").attempt for each in world.members.values()] == [1, 1]


def test_extra_pods_stay_while_the_free_gpus_elsewhere_make_no_whole_node():
    world = World(*team("a", 32), *team("b"), c1=4, c2=2)
    c1, c2 = world.members.values()
    c1.submit(sweep(source=""))
    c2.submit(*(job(f"half-{name}", "1x4", "b", select={HOSTNAME: name}) for name in ("n1", "n2")))
    world.wait(10)
    c2.submit(job("rigid"))
    for number in range(3):
        c2.submit(job(f"cpu{number}", "1x0", "b", cpu=1))
        world.wait(70)
        c2.finish(f"cpu{number}")
    assert "SHRINKING" not in c1.events("sweep")


def test_limits_on_extra_pods_lapse_once_the_hub_is_gone():
    world = World(*team("a", 32), c1=4, c2=4)
    c1, c2 = world.members.values()
    c1.submit(sweep())
    world.wait(10)
    c2.submit(job("rigid"))
    world.wait(10)
    world.cut("c1")
    c1.finish("sweep")
    c1.submit(elastic(job("next", "3x8"), 1))
    c1.wait(120)
    assert c1.status("next").size == 3
