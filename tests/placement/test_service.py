"""Placement over real gRPC: its stream, its limits, and hard or odd requests."""

import asyncio
from random import Random

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from moorage.model.errors import MoorageError, Reason
from moorage.model.fleet import GPU, SUBBLOCK, PodSet
from moorage.model.placement import (
    FleetChange,
    GangRequest,
    PlaceRequest,
    PlaceResponse,
    ProposeRequest,
    ProposeResponse,
    RefusalCause,
)
from moorage.model.value import replace
from moorage.rpc.channels import channel
from moorage.rpc.serving import Server
from moorage.rpc.statuses import error_of
from moorage.rpc.wire import decode, encode
from moorage.v1 import placement_pb2, placement_pb2_grpc
from moorage_placement.core.replica import Replica
from moorage_placement.service import PlacementService
from tests.placement.builders import LOW, NOW, answers, ask, grid, node, nodes_of, pods, running

ONE_NODE = GangRequest((pods(),))


def with_server(test):
    async def run():
        server = Server("127.0.0.1:0")
        async with server.serving(PlacementService()), channel(server.address) as line:
            await test(line)

    return run


async def call(line, request):
    response = await placement_pb2_grpc.PlacementStub(line).Place(encode(request, placement_pb2.PlaceRequest))
    return decode(response, PlaceResponse).answers


def hard_instance(time_limit_ms):
    """Bin packing with next to no slack: 96 pods of 32 odd sizes on 24 nodes."""
    rng = Random(3)
    sizes = [rng.randint(100_000, 250_000) for _ in range(32)]
    nodes = tuple(node(f"n{n}", allocatable={"units": sum(sizes) * 3 // 24 + 2}) for n in range(24))
    pod_sets = tuple(PodSet(f"s{n}", 3, {"units": size}) for n, size in enumerate(sizes))
    return PlaceRequest(nodes, (), (GangRequest(pod_sets, time_limit_ms=time_limit_ms),))


@with_server
async def test_a_stream_keeps_the_fleet_and_no_plan(line):
    messages = [
        ProposeRequest(FleetChange(1, tuple(grid(1, 1, 2)))),
        ProposeRequest(None, (ONE_NODE,) * 4, stop_at_refusal=True),
        ProposeRequest(FleetChange(2, allocations=(running("a", "n0"),)), (ONE_NODE,)),
    ]
    stream = placement_pb2_grpc.PlacementStub(line).Propose(
        encode(each, placement_pb2.ProposeRequest) for each in messages
    )
    first, second = [decode(each, ProposeResponse) async for each in stream]
    assert (first.version, [bool(answer.plan) for answer in first.answers]) == (1, [True, True, False])
    assert (second.version, nodes_of(second.answers[0])) == (2, ["n1"])


@with_server
async def test_a_skipped_version_ends_the_stream(line):
    message = encode(ProposeRequest(FleetChange(2)), placement_pb2.ProposeRequest)
    with pytest.raises(grpc.RpcError) as failure:
        await placement_pb2_grpc.PlacementStub(line).Propose(iter([message])).read()
    assert error_of(failure.value).reason == Reason.REPLICA_OUT_OF_STEP


@with_server
async def test_a_hard_instance_holds_up_nobody_and_ends_at_its_limit(line):
    hard = asyncio.create_task(call(line, hard_instance(3_000)))
    await asyncio.sleep(0.2)
    for _ in range(3):
        health = await health_pb2_grpc.HealthStub(line).Check(health_pb2.HealthCheckRequest())
        assert health.status == health_pb2.HealthCheckResponse.SERVING
        assert nodes_of((await call(line, PlaceRequest(tuple(grid(1, 1, 1)), (), (ONE_NODE,))))[0]) == ["n0"]
    assert not hard.done()
    assert (await hard)[0].refusal.cause == RefusalCause.OUT_OF_TIME


@with_server
async def test_a_bad_node_fails_the_call_and_is_named(line):
    with pytest.raises(grpc.RpcError) as failure:
        await call(line, PlaceRequest((node("n", gpus=-8),), (), (ONE_NODE,)))
    assert (error_of(failure.value).subject, error_of(failure.value).field) == ("n", f"allocatable[{GPU}]")


def test_odd_objects_each_get_their_own_error_and_stall_nothing():
    nodes = grid(5, 10, 10)
    beside = [running("orphan", "deleted")]
    for index, each in enumerate(nodes):
        beside += [
            running(f"{each.name}-{n}", each.name, 1, groups=("low",) * bool(n or index % 10))
            for n in range(8 - (index == 499))
        ]
    whole_subblock, small = pods(10, required=SUBBLOCK), pods(1, 1)
    gangs = whole_subblock, pods(0), pods(4, slices=[(SUBBLOCK, 0)]), small
    wide, no_pods, no_slice, fitting = answers(nodes, beside, *(GangRequest((each,), victims=LOW) for each in gangs))
    assert wide.refusal.cause == RefusalCause.FULL_NOW
    assert no_pods.refusal.message.startswith("pod_sets[0].count")
    assert no_slice.refusal.message.startswith("pod_sets[0].topology.slices[0].size")
    assert (nodes_of(fitting), fitting.plan.victims) == (["n499"], ())


@pytest.mark.parametrize(
    ("request_", "field"),
    [
        (GangRequest((pods(cpu=10**13),)), "pod_sets[0].requests[cpu]"),
        (GangRequest((PodSet(count=1, requests={"memory": 5 * 10**18}),) * 2), "pod_sets[0].requests[memory]"),
        (GangRequest((pods(gpus=-8),)), f"pod_sets[0].requests[{GPU}]"),
        (GangRequest((pods(1_000_001),)), "pod_sets"),
        (GangRequest((pods(),) * 33), "pod_sets"),
        (GangRequest((pods(),), tuple(f"level{n}" for n in range(17))), "levels"),
        (GangRequest((pods(required="rack"),)), "pod_sets[0].topology"),
        (GangRequest((pods(),), time_limit_ms=60_001), "time_limit_ms"),
    ],
)
def test_a_request_past_a_limit_is_refused_by_name_and_the_next_one_runs(request_, field):
    refused, next_one = answers(grid(1, 1, 1), (), request_, GangRequest((pods(1, 8),)))
    assert (refused.refusal.cause, refused.refusal.message.split(": ")[0]) == (RefusalCause.INVALID, field)
    assert nodes_of(next_one) == ["n0"]


def test_the_largest_quantities_neither_wrap_nor_round():
    most = 2**50
    nodes = [node(f"n{n}", allocatable={"memory": most}) for n in range(3)]
    beside = [
        replace(running(f"job{n}", f"n{n}"), pod_sets=(PodSet(count=1, requests={"memory": n + 1}),)) for n in range(3)
    ]
    assert nodes_of(ask(nodes, PodSet(count=1, requests={"memory": most - 1, "unlisted": 0}), beside=beside)) == ["n0"]
    plan = ask(nodes, PodSet(count=2, requests={"memory": most - 1}), beside=beside, victims=LOW).plan
    assert (len(plan.victims), plan.optimal) == (1, True)


def test_a_refused_change_changes_nothing():
    replica = Replica()
    with pytest.raises(MoorageError):
        replica.apply(FleetChange(1, (node("good"), node("bad", gpus=-1))))
    assert replica.propose(ProposeRequest(FleetChange(1), (ONE_NODE,), NOW)).answers[0].plan is None


def test_nodes_that_come_and_go_leave_running_work_counted():
    replica = Replica()
    replica.apply(
        FleetChange(1, (node("kept"), node("free")), allocations=(running("a", "kept"), running("b", "back")))
    )
    for wave in range(3):
        names = tuple(f"spot{wave}-{n}" for n in range(600))
        replica.apply(FleetChange(2 + 2 * wave, tuple(map(node, names))))
        replica.apply(FleetChange(3 + 2 * wave, removed_nodes=names))
    first, second = replica.propose(ProposeRequest(FleetChange(8, (node("back"),)), (ONE_NODE,) * 2)).answers
    assert (nodes_of(first), second.plan) == (["free"], None)


def test_a_gang_of_130_000_large_pods_is_within_the_limits():
    giant = PodSet(count=130_000, requests={GPU: 8, "memory": 2944 << 30})
    assert ask(grid(1, 1, 1), giant).refusal.cause == RefusalCause.NEVER_FITS
