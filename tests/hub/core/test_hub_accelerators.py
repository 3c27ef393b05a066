"""The hub counts every accelerator with its worth in GPUs."""

from moorage.model.overview import Census, Domain
from moorage_hub.core import aggregate, losses
from tests.hub.core.test_budgets import HOUR_S, budgeted, of
from tests.support.builders import node, settings, with_resource

AMD, MIG, NPU = "amd.com/gpu", "nvidia.com/mig-1g.10gb", "example.com/npu"


def world_with(resource):
    return budgeted(**{name: [with_resource(resource, node(f"{name}-n1"))] for name in ("c1", "c2")})


def test_amd_time_in_one_cluster_counts_in_another():
    world = world_with(AMD)
    world.submit(with_resource(AMD, of("a", "spent", "c1")))
    world.wait(20 * HOUR_S, every=HOUR_S)
    world.wait(2)
    world.members["c2"].submit(with_resource(AMD, of("a", "older")), with_resource(AMD, of("b", "newer")))
    assert world.members["c2"].admitted() == ["newer"]


def test_slices_are_dispatched_to_where_they_are_free():
    world = world_with(MIG)
    world.submit(*(with_resource(MIG, of("a", name)) for name in ("w1", "w2")))
    assert {world.where(name) for name in ("w1", "w2")} == {("c1", "ADMITTED"), ("c2", "ADMITTED")}
    status = losses.status_of(world.state, world.state.members["c1"])
    assert (world.status("w1").milli_gpus, status.milli_gpus, status.gpus) == (1_136, 1_136, 2)


def test_a_change_of_the_list_reaches_work_in_every_member():
    world = world_with(NPU)
    world.submit(with_resource(NPU, of("a", "runs", "c1")), with_resource(NPU, of("a", "waits", "c1")))
    world.wait(10)
    world.apply(settings(accelerators={NPU: 0.5}))
    world.wait(10)
    assert [world.status(uid).milli_gpus for uid in ("runs", "waits")] == [4_000, 4_000]
    assert world.gpu_seconds("runs") == 40


def test_members_are_summed_before_they_are_rounded():
    member = Domain(gpus=Census(held=1), teams={"a": 1}, milli_gpus=Census(held=142), milli_teams={"a": 142})
    whole = aggregate.domain_of([member] * 3)
    assert (whole.milli_gpus.held, whole.gpus.held, whole.milli_teams, whole.teams) == (426, 1, {"a": 426}, {"a": 1})
