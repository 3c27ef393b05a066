"""A workload runs in one cluster at a time, whatever happens to the hub and to its links."""

import pytest

from moorage.model.admission import CancelRequest, SubmitRequest, WorkloadRef
from moorage.model.errors import MoorageError
from moorage.model.federation import COPIED, FederateRequest, Fence
from moorage.model.value import replace
from moorage.model.workload import Origin
from moorage.store.journal import Journal
from moorage_admission.core.scheduler import Scheduler
from moorage_hub.core.hub import Hub, Poll
from tests.hub.core.world import World
from tests.support.builders import job, nodes, settings, team

DAY_S = 86_400
SUBMIT = SubmitRequest("once", (job("w"),))


def about_to_dispatch():
    world = World(c1=1, c2=1)
    world.post(SUBMIT)
    return world


def about_to_try():
    world = World(c1=2, c2=1)
    world.submit(job("first"))
    world.post(SUBMIT)
    assert world.status("w").dispatch.wish.name == "TRY"
    return world


def about_to_move():
    world = World(c1=1, c2=1)
    world.submit(job("one", clusters=("c1",)), job("two", clusters=("c2",)))
    world.send(SUBMIT)
    assert world.where("w") == ("c1", "PENDING")
    world.wait(1)
    world.members["c2"].finish("two")
    world.post(Poll("c2"))
    return world


def steps_of(scene):
    world, count = scene(), 1
    while world.advance(1):
        count += 1
    return count


FAULTS = {
    "hub": lambda world: world.start_hub(),
    "c1": lambda world: world.cut("c1"),
    "c2": lambda world: world.cut("c2"),
    "all": lambda world: (world.cut("c1"), world.cut("c2"), world.start_hub()),
    "restart": lambda world: [(world.cut(name), member.restart()) for name, member in world.members.items()],
}


@pytest.mark.parametrize("late_first", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("scene", [about_to_dispatch, about_to_try, about_to_move])
def test_a_fault_at_any_step_neither_loses_nor_doubles_a_workload(scene, fault, late_first):
    steps = steps_of(scene)
    assert steps > 3
    for step in range(steps + 1):
        world = scene()
        world.advance(step)
        FAULTS[fault](world)
        if late_first:
            world.deliver_late()
        # The client heard no answer, and asks again.
        world.send(SUBMIT)
        world.wait(20, every=2)
        if "one" in world.members["c1"].state.workloads:
            world.members["c1"].finish("one")
        world.wait(2)
        for name in list(world.cut_off):
            world.heal(name)
        world.wait(2)
        world.deliver_late()
        world.wait(10, every=2)
        assert world.starts("w") == [world.status("w").cluster], step
        assert (world.status("w").state.name, world.status("w").unreachable_since_ms) == ("ADMITTED", 0), step


def test_the_faults_would_double_a_workload_if_members_took_old_streams(monkeypatch):
    monkeypatch.setattr("moorage_admission.core.federation.member.Membership._is_stale", lambda *_: False)
    with pytest.raises(AssertionError, match="'w': 2"):
        world = about_to_dispatch()
        while not any(kind == "deliver" and message.stays for kind, _, message in list(world.steps)[:1]):
            world.advance(1)
        chosen = world.steps[0][1]
        world.start_hub()
        world.members[chosen].submit(job("local"))
        world.settle()
        world.deliver_late()


def test_work_that_starts_at_home_as_it_is_withdrawn_stays_there():
    for step in range(steps_of(about_to_move) + 1):
        world = about_to_move()
        world.advance(step)
        world.members["c1"].finish("one")
        world.wait(5)
        assert world.starts("w") == [world.status("w").cluster], step


def test_a_cancel_at_any_step_is_the_end():
    for scene in (about_to_dispatch, about_to_try, about_to_move):
        for step in range(steps_of(scene) + 1):
            world = scene()
            world.advance(step)
            world.send(CancelRequest(workload=WorkloadRef("w")))
            world.obey()
            world.wait(2)
            assert world.status("w").state.name == "CANCELLED", step
            assert not any("w" in each.named("PENDING", "RUNNING") for each in world.members.values()), step


def running_in_c1(**fields):
    world = World(*team("a"), settings(keep_finished_ms=60_000), c1=1, c2=2)
    world.submit(job("w", excluded_clusters=("c2",), **fields))
    world.submit(job("w", **fields))
    world.obey()
    world.wait(DAY_S, every=DAY_S)
    return world


def test_a_member_that_is_cut_off_keeps_its_work_through_a_restart_of_the_hub():
    world = running_in_c1()
    world.cut("c1")
    world.wait(20)
    world.heal("c1")
    world.wait(1)
    assert (world.evictions(), world.where("w"), world.status("w").unreachable_since_ms) == ({}, ("c1", "RUNNING"), 0)

    world.cut("c1")
    cut_at_ms = world.now_ms
    for moment, passing in (("before", 500), ("after", 700)):
        world.wait(passing, every=20)
        assert (world.where("w"), world.status("w").unreachable_since_ms) == (("c1", "RUNNING"), cut_at_ms)
        world.submit(job(moment))
        assert world.where(moment) == ("c2", "ADMITTED")
        world.start_hub()
    world.heal("c1")
    world.wait(1)
    assert (world.where("w"), world.status("w").unreachable_since_ms) == (("c1", "RUNNING"), 0)
    assert (world.starts("w"), world.evictions()) == (["c1"], {})
    world.members["c1"].finish("w")
    world.settle()
    assert world.gpu_seconds("w") == 8 * (DAY_S + 21 + 1_201)


def test_an_end_that_the_member_has_long_forgotten_still_reaches_the_hub():
    world = running_in_c1()
    world.cut("c1")
    world.members["c1"].finish("w")
    world.wait(600, every=100)
    world.members["c1"].restart()
    assert not world.members["c1"].state.workloads
    world.heal("c1")
    world.wait(2)
    assert (world.where("w"), world.starts("w")) == (("c1", "SUCCEEDED"), ["c1"])
    assert not [key for key in world.members["c1"].state.notes if key.startswith("stay/")]


def test_the_work_of_a_lost_member_starts_elsewhere_and_is_stopped_there_if_it_returns():
    world = running_in_c1()
    with pytest.raises(MoorageError, match="not out of reach"):
        world.lose("c1")
    world.cut("c1")
    world.wait(100, every=10)
    assert world.lose("c1").workloads == 1
    assert (world.where("w"), world.status("w").attempt) == (("c2", "ADMITTED"), 2)
    world.wait(50, every=10)
    world.heal("c1")
    world.settle()
    world.obey()
    assert (world.members["c1"].state_of("w"), world.where("w")) == ("CANCELLED", ("c2", "RUNNING"))
    assert (world.gpu_seconds("w"), "CANCELLED" in world.events("w")) == (8 * (DAY_S + 50), False)


def test_what_cannot_be_started_again_fails_with_its_cluster():
    world = running_in_c1(once=True)
    world.cut("c1")
    world.wait(10)
    world.lose("c1")
    assert (world.where("w"), world.starts("w")) == (("", "FAILED"), ["c1"])


def test_a_member_that_the_hub_is_started_without_keeps_its_work_until_it_is_declared_lost():
    world = running_in_c1()
    del world.members["c1"]
    world.start_hub()
    world.wait(10)
    assert world.status("w").unreachable_since_ms and world.where("w") == ("c1", "RUNNING")
    world.lose("c1")
    assert world.where("w") == ("c2", "ADMITTED")


def test_a_hub_that_is_restored_from_a_backup_is_obeyed_again():
    world = running_in_c1()
    backup = Journal()
    backup.extend(world.stored)
    for _ in range(3):
        world.start_hub()
        world.settle()
    world.stored = backup
    world.start_hub()
    world.settle()
    for name in world.members:
        world.heal(name)
    world.submit(job("next"))
    assert [world.where(each) for each in ("w", "next")] == [("c1", "RUNNING"), ("c2", "ADMITTED")]


def test_one_cluster_is_not_two_members_nor_the_member_of_two_hubs():
    world = World(c1=1)
    member, fence = world.members["c1"], Fence(world.state.identity, world.state.term, 9)
    with pytest.raises(MoorageError, match='same cluster as the member "c1"'):
        member.send(FederateRequest(fence, "c2", ("c1", "c2")))
    rival = FederateRequest(Fence("another", 1, 1), "east", ("east",))
    with pytest.raises(MoorageError, match='member "c1" of another hub'):
        member.send(rival)
    member.wait(61)
    assert member.send(rival) is None


def test_a_hub_and_a_cluster_refuse_each_others_ledgers():
    world = World(c1=1)
    with pytest.raises(MoorageError, match="is a cluster's"):
        Hub([world.members["c1"].stored.record()], {}, world.now_ms)
    with pytest.raises(MoorageError, match="is a hub's"):
        Scheduler([world.stored.record()], world.now_ms)


def test_a_copy_starts_only_under_the_name_and_the_visit_that_the_hub_gave():
    world = World(c1=1)
    member = world.members["c1"]
    member.sync(nodes=tuple(nodes(4)), complete=True)
    world.submit(job("w", source=COPIED, submitter="ada"))

    def copy(uid, name, visit):
        return replace(job(name, submitter="courier"), uid=uid, origin=Origin("w", visit))

    member.sync(workloads=(copy("forged", "other", 1), copy("stale", "w", 0), copy("true", "w", 1)))
    world.settle()
    assert (member.admitted(), world.where("w")) == (["true"], ("c1", "ADMITTED"))
    assert [(each.uid, each.submitter) for each in world.stored.intervals.values()] == [("w", "ada")]
