"""Placement over real gRPC: its stream, its errors and hard requests."""

import asyncio
from random import Random

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from moorage.model.errors import Reason
from moorage.model.fleet import GPU, PodSet
from moorage.model.placement import (
    FleetChange,
    GangRequest,
    PlaceRequest,
    PlaceResponse,
    ProposeRequest,
    ProposeResponse,
    RefusalCause,
)
from moorage.rpc.channels import channel
from moorage.rpc.serving import Server
from moorage.rpc.statuses import error_of
from moorage.rpc.wire import decode, encode
from moorage.v1 import placement_pb2, placement_pb2_grpc
from moorage_placement.service import PlacementService
from tests.placement.builders import grid, node, nodes_of, pods, running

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
