"""Which member gets a workload, and when it moves."""

import pytest

from moorage.model.admission import SubmitRequest
from moorage.model.config import Budget, Queue, Terms
from moorage.model.errors import MoorageError
from moorage.model.value import replace
from moorage.model.workload import Origin
from tests.hub.core.world import World
from tests.support.builders import HIGH, WITHIN, job, node, nodes, team

BUDGETS = [Queue("Queue/lab"), *(Queue(f"Queue/{name}", "Queue/lab", budget=Budget(weight=1)) for name in "ab")]


def only(cluster, *args, **fields):
    return job(*args, clusters=(cluster,), **fields)


def full_of_low_work(**sizes):
    world = World(*team("a", preemption=WITHIN), **sizes)
    world.submit(only("c1", "small", "1x1"), only("c1", "rest", "1x7", priority=HIGH), only("c2", "large"))
    world.obey()
    return world


def test_a_workload_goes_where_there_is_room():
    world = World(c1=1, c2=1)
    world.members["c1"].run(job("local"))
    world.submit(job("w"))
    assert world.where("w") == ("c2", "ADMITTED")
    assert world.events("w") == ["SUBMITTED", "DISPATCHED", "ADMITTED"]


def test_a_batch_fills_every_member_before_anything_is_evicted():
    world = World(*team("a", preemption=WITHIN), c1=1, c2=2, c3=2)
    world.submit(only("c1", "low"))
    world.submit(*(job(f"w{number}", priority=HIGH) for number in range(4)))
    assert (
        sorted(world.where(f"w{number}") for number in range(4)) == [("c2", "ADMITTED")] * 2 + [("c3", "ADMITTED")] * 2
    )
    assert world.evictions() == {}


def test_free_gpus_that_do_not_fit_are_passed_over():
    world = World(c1=[node("n1", 4), node("n2", 4), node("n3", 4)], c2=1)
    world.submit(job("w"))
    assert world.where("w") == ("c2", "ADMITTED")


def test_only_the_member_with_the_cheapest_victims_evicts():
    world = full_of_low_work(c1=1, c2=1)
    world.submit(job("p", "1x1", priority=HIGH))
    assert world.evictions() == {"c1": {"small": 1}}
    world.obey()
    world.wait(60, every=5)
    assert (world.where("p"), world.evictions()) == (("c1", "RUNNING"), {"c1": {"small": 1}})


def test_none_evicts_if_a_third_has_room():
    world = full_of_low_work(c1=1, c2=1, c3=1)
    world.submit(job("p", "1x1", priority=HIGH))
    assert (world.where("p"), world.evictions()) == (("c3", "ADMITTED"), {})


def test_two_preemptors_do_not_count_on_the_same_victims():
    world = full_of_low_work(c1=1, c2=1)
    world.submit(job("p", "1x1", priority=HIGH), job("q", "1x1", priority=HIGH))
    assert [world.where(each) for each in "pq"] == [("c1", "CLAIMED"), ("c2", "CLAIMED")]
    assert "WITHDRAWN" not in world.events("q")


def test_the_lowest_priority_goes_before_the_least_work():
    world = World(*team("a", preemption=WITHIN), c1=[node("n1", 1)], c2=1)
    world.submit(only("c1", "middling", "1x1", priority=5), only("c2", "lowest"))
    world.submit(job("p", "1x1", priority=HIGH))
    assert world.evictions() == {"c2": {"lowest": 1}}


@pytest.mark.parametrize("sooner", ["c1", "c2"])
def test_with_no_start_to_be_had_the_earliest_promise_wins(sooner):
    world = World(*team("a", terms=Terms(reserve_after_ms=0)), c1=1, c2=1)
    world.submit(*(only(each, each, max_exec_ms=600_000 if each == sooner else 900_000) for each in ("c1", "c2")))
    world.submit(job("w"))
    assert world.where("w") == (sooner, "PENDING")
    assert world.status("w").reservation.promised_at_ms


def test_work_that_can_only_wait_is_spread_by_the_size_of_the_members():
    world = World(c1=1, c2=3)
    world.submit(*(job(f"w{number}") for number in range(12)))
    assert [len(each.named("PENDING")) for each in world.members.values()] == [2, 6]


def test_waiting_work_moves_to_a_member_that_comes_free_and_keeps_its_age():
    world = World(c1=1, c2=1)
    world.submit(only("c1", "one"), only("c2", "two"), job("w"))
    home, created_at_ms = world.status("w").cluster, world.now_ms
    other, blocker = ("c2", "two") if home == "c1" else ("c1", "one")
    world.wait(5)
    world.finish(blocker)
    assert (world.where("w"), world.starts("w")) == ((other, "ADMITTED"), [other])
    assert world.members[other].state.workloads["w"].spec.created_at_ms == created_at_ms
    assert "CANCELLED" not in world.events("w")


def test_no_more_is_moved_than_there_is_room_for():
    world = World(c1=1, c2=1)
    world.submit(only("c1", "one"), only("c2", "two"))
    world.cut("c2")
    world.wait(4)
    world.submit(*(job(f"w{number}") for number in range(5)))
    world.members["c2"].finish("two")
    world.heal("c2")
    world.wait(5)
    assert [world.where(f"w{number}") for number in range(5)] == [("c2", "ADMITTED")] + [("c1", "PENDING")] * 4
    assert sum(each.event == "WITHDRAWN" for each in world.stored.history) == 1


def test_a_victim_moves_and_comes_back_with_every_attempt_charged():
    world = World(*team("a", preemption=WITHIN), c1=1, c2=1)
    world.submit(only("c2", "two", priority=HIGH), job("w"))
    for evictor, cluster, blocker in (("p", "c1", "two"), ("q", "c2", "p")):
        world.wait(10)
        world.submit(only(cluster, evictor, priority=HIGH))
        world.obey()
        world.finish(blocker)
    assert (world.where("w"), world.status("w").attempt, world.status("w").preemptions) == (("c1", "ADMITTED"), 3, 2)
    assert [each.cluster for each in world.stored.intervals.values() if each.uid == "w"] == ["c1", "c2", "c1"]
    assert world.gpu_seconds("w") == 160


def test_a_workload_keeps_to_the_clusters_that_it_names_and_leaves_one_that_it_comes_to_exclude():
    world = World(c1=1, c2=1, c3=1)
    world.submit(only("c1", "one"), only("c1", "w"), job("x", excluded_clusters=("c1", "c2")))
    world.wait(120, every=30)
    assert [world.where(each) for each in "wx"] == [("c1", "PENDING"), ("c3", "ADMITTED")]
    world.submit(job("w", excluded_clusters=("c1",)))
    assert world.where("w") == ("c2", "ADMITTED")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"clusters": ("c9",)}, '"c9" is no member. Use one of c1, c2.'),
        ({"excluded_clusters": ("c9",)}, '"c9" is no member'),
        ({"clusters": ("c1",), "excluded_clusters": ("c1",)}, "leaves no cluster"),
        ({"origin": Origin("x", 1)}, "set by a hub alone"),
    ],
)
def test_a_workload_that_names_clusters_wrongly_is_refused(fields, words):
    [submission] = World(c1=1, c2=1).send(SubmitRequest(workloads=(job("w", **fields),))).submissions
    assert words in submission.problem.message


def test_what_no_member_could_ever_run_gets_each_reason_and_runs_once_one_can():
    world = World(c1=[node("n1", 4)], c2=1)
    world.members["c1"].apply(*team("b", 64))
    world.members["c2"].apply(*team("b", 2))
    world.submit(job("w", queue="b"))
    wait = world.status("w").wait
    assert (world.where("w"), wait.cause.name) == (("", "PENDING"), "NEVER_FITS")
    assert wait.message.startswith("No cluster could ever run it. c1: ")
    assert "c2: It needs 8 nvidia.com/gpu" in wait.message and "can never hold more than 2" in wait.message
    world.members["c1"].apply(nodes=nodes(1, "large"))
    world.wait(1)
    assert world.where("w") == ("c1", "ADMITTED")


def test_a_member_that_is_over_quota_now_and_could_never_fit_it_is_not_chosen():
    world = World(*team("a", 8), c1=[node("n1", 4), node("n2", 4)], c2=1)
    world.submit(only("c1", "one", "2x4"), only("c2", "two"), *(only("c2", f"x{number}") for number in range(3)))
    world.submit(job("w"))
    assert world.where("w") == ("c2", "PENDING")


def test_hold_release_and_cancel_reach_the_member():
    world = World(c1=1)
    world.submit(job("w", source=""), job("held", held=True, source=""))
    assert (world.where("held"), world.status("held").wait.cause.name) == (("", "PENDING"), "HELD")
    world.hold("w")
    assert (world.members["c1"].why("w"), world.status("w").held) == ("HELD", True)
    world.release("w")
    world.release("held")
    assert [world.where(each) for each in ("w", "held")] == [("c1", "ADMITTED"), ("c1", "PENDING")]
    world.cancel("w")
    assert [world.where(each) for each in ("w", "held")] == [("c1", "CANCELLED"), ("c1", "ADMITTED")]
    assert world.events("w").count("HELD") == 1


def test_a_members_client_cannot_rewrite_the_hubs_workload_or_queue():
    world = World(c1=1)
    world.submit(spec := job("w"))
    member = world.members["c1"]
    [submission] = member.send(SubmitRequest(workloads=(replace(spec, priority=HIGH),))).submissions
    assert "the hub's" in submission.problem.message
    with pytest.raises(MoorageError, match="the hub has sent this"):
        member.apply(*team("a", 1))


def test_nodes_are_not_applied_at_the_hub():
    with pytest.raises(MoorageError, match="belong to a member"):
        World(c1=1).apply(nodes=tuple(nodes(1)))


@pytest.mark.parametrize("config", [team("a", preemption=WITHIN), BUDGETS], ids=["quota", "budgets"])
def test_a_speculative_dispatch_evicts_nothing_and_goes_on_to_a_member_with_room(config):
    world = World(*config, c1=[node("n1", 8), node("n2", 4), node("n3", 4), node("n4", 4)], c2=1)
    world.submit(job("low", queue=config[-1].name, min_runtime_ms=0))
    world.submit(job("p", queue=config[1].name, priority=HIGH))
    assert (world.where("low"), world.where("p"), world.evictions()) == (("c1", "ADMITTED"), ("c2", "ADMITTED"), {})
    assert world.members["c1"].events("p")[-1] == "WITHDRAWN"
    assert not world.members["c1"].state.reservations.by_uid
