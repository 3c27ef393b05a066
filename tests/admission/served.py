"""Admission, placement and the ledger behind real gRPC, for clients with its default limits."""

import asyncio
from contextlib import asynccontextmanager

import grpc

from moorage.model.admission import ApplyRequest, SubmitRequest
from moorage.model.config import Config, Flavor
from moorage.rpc.serving import Server
from moorage.rpc.statuses import error_of
from moorage.rpc.wire import encode
from moorage.v1 import admission_pb2 as pb
from moorage.v1 import workload_pb2
from moorage.v1.admission_pb2_grpc import AdmissionStub
from moorage_admission.service import AdmissionService
from tests.support.builders import team


def plain_channel(address, *options):
    return grpc.aio.insecure_channel(address, options=[("grpc.enable_http_proxy", 0), *options])


@asynccontextmanager
async def running(*services, listen="127.0.0.1:0"):
    server = Server(listen)
    async with server.serving(*services):
        yield server.address


@asynccontextmanager
async def admission(placement, ledger):
    async with running(AdmissionService(placement, ledger)) as address, plain_channel(address) as link:
        stub = AdmissionStub(link)
        stub.address, stub.channel = address, link
        while await reason_of(stub.ListQueues(pb.ListQueuesRequest())):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        yield stub


async def reason_of(call):
    try:
        await call
    except grpc.RpcError as failure:
        return error_of(failure).reason
    return None


def setup(fleet, **queue):
    config = Config.of([Flavor("any"), *team("a", **queue)])
    return encode(ApplyRequest(config=config, nodes=tuple(fleet)), pb.ApplyRequest)


def submit(*specs, request_id=""):
    return encode(SubmitRequest(request_id, specs), pb.SubmitRequest)


async def admitted(stub, uid, revision=0):
    """Watches until the workload is admitted. Returns it, every uid seen on the way, and where to resume."""
    seen = set()
    async for response in stub.Watch(pb.WatchRequest(revision=revision)):
        seen |= {each.spec.uid for each in response.workloads}
        for each in response.workloads:
            if each.spec.uid == uid and each.status.state == workload_pb2.WORKLOAD_STATE_ADMITTED:
                return each, seen, response.revision
    raise AssertionError("the watch ended")
