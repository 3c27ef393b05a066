"""Admission's gRPC service."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from typing import TypeVar

import grpc
from google.protobuf.message import Message

from moorage.leadership.election import Leadership
from moorage.leadership.servicers import ReplicatedServicer, leader_only
from moorage.model import admission as model
from moorage.model.errors import MoorageError, Reason
from moorage.model.overview import GetFleetRequest, SearchWorkloadsRequest
from moorage.model.validation import at_most
from moorage.rpc.auth import CALLER
from moorage.rpc.calls import Context, rpc
from moorage.rpc.channels import channel
from moorage.rpc.serving import SetHealth
from moorage.rpc.tls import Tls
from moorage.rpc.wire import decode, encode
from moorage.store.authorization import Request, Signed
from moorage.store.overload import MAX_SUBMIT
from moorage.v1 import admission_pb2 as pb
from moorage.v1 import federation_pb2, overview_pb2, shadow_pb2
from moorage_admission import hub_link, metrics
from moorage_admission.core.scheduler import Link
from moorage_admission.engine import Engine
from moorage_admission.reads import Reads
from moorage_admission.slow_queries import SlowQueries

M = TypeVar("M", bound=Message)


async def _follow_placement(link: grpc.aio.Channel, set_health: SetHealth) -> None:
    while True:
        state = link.get_state(try_to_connect=True)
        await set_health(state is grpc.ChannelConnectivity.READY, "placement")
        await link.wait_for_state_change(state)


def _export(engine: Engine | None) -> None:
    metrics.export(engine.scheduler if engine else None)


class AdmissionService(ReplicatedServicer):
    def __init__(
        self, placement: str, ledger: str, address: str = "", tls: Tls | None = None, listener: str = ""
    ) -> None:
        """Other replicas reach this one at `address`. Its own `listener` is the same unless it is given."""
        leadership: Leadership[Engine] = Leadership("admission", ledger, address, tls, listener or address, _export)
        self.leadership, self._engine = leadership, leadership.engine
        self._placement, self._tls = placement, tls
        self._sync_stream: object = None
        self._slow_queries = SlowQueries()

    async def run(self, set_health: SetHealth) -> None:
        async with channel(self._placement, self._tls) as placement:
            following = asyncio.create_task(_follow_placement(placement, set_health))
            try:
                await self.leadership.run(set_health, partial(Engine, placement=placement))
            finally:
                following.cancel()

    async def _call(self, request: Request, response_type: type[M]) -> M:
        event = Signed(caller, request) if (caller := CALLER.get()) else request
        return encode(await self._engine(writing=True).call(event), response_type)

    @leader_only
    async def Submit(self, request: pb.SubmitRequest, context: Context) -> pb.SubmitResponse:
        at_most(len(request.workloads), MAX_SUBMIT, "workloads", "workloads in one call")
        self._engine(writing=True).check_overload(request.request_id, request.workloads)
        return await self._call(decode(request, model.SubmitRequest), pb.SubmitResponse)

    @leader_only
    async def Apply(self, request: pb.ApplyRequest, context: Context) -> pb.ApplyResponse:
        large = len(request.nodes) + len(request.workloads) > MAX_SUBMIT
        read = partial(decode, request, model.ApplyRequest)
        change = await asyncio.to_thread(read) if large else read()
        if change.dry_run:
            return encode(await self._engine().dry_run(change, CALLER.get()), pb.ApplyResponse)
        self._engine(writing=True).check_overload(change.request_id, change.workloads)
        return await self._call(change, pb.ApplyResponse)

    @leader_only
    async def Report(self, request: pb.ReportRequest, context: Context) -> pb.ReportResponse:
        return await self._call(decode(request, model.ReportRequest), pb.ReportResponse)

    @leader_only
    async def Cancel(self, request: pb.CancelRequest, context: Context) -> pb.CancelResponse:
        return await self._call(decode(request, model.CancelRequest), pb.CancelResponse)

    @leader_only
    async def Hold(self, request: pb.HoldRequest, context: Context) -> pb.HoldResponse:
        return await self._call(decode(request, model.HoldRequest), pb.HoldResponse)

    @leader_only
    async def Release(self, request: pb.ReleaseRequest, context: Context) -> pb.ReleaseResponse:
        return await self._call(decode(request, model.ReleaseRequest), pb.ReleaseResponse)

    @leader_only
    async def Explain(self, request: pb.ExplainRequest, context: Context) -> pb.ExplainResponse:
        engine = self._engine(writing=True)
        return await engine.read_state(partial(Reads(engine).explanation, decode(request.workload, model.WorkloadRef)))

    @leader_only
    async def Sync(self, requests: AsyncIterator[pb.SyncRequest], context: Context) -> AsyncIterator[pb.SyncResponse]:
        engine = self._engine(writing=True)
        stream = self._sync_stream = object()

        def closed(_: object = None) -> None:
            if self._sync_stream is stream:
                self._sync_stream = None
                engine.post(Link.ADAPTER_RESET)

        engine.post(Link.ADAPTER_RESET)
        # A peer that vanishes cancels this task, possibly while it is suspended outside this generator.
        task = asyncio.current_task()
        assert task is not None
        task.add_done_callback(closed)
        try:
            async for request in requests:
                if self._sync_stream is not stream:
                    raise MoorageError(Reason.SUPERSEDED, "a newer Sync stream has opened.")
                response = encode(await engine.call(decode(request, model.SyncRequest)), pb.SyncResponse)
                response.revision = engine.read_cache.revision if request.complete else 0
                yield response
        finally:
            closed()

    @leader_only
    async def GetWorkload(self, request: pb.GetWorkloadRequest, context: Context) -> pb.GetWorkloadResponse:
        return Reads(self._engine()).workload(decode(request.workload, model.WorkloadRef))

    @leader_only
    async def ListWorkloads(self, request: pb.ListWorkloadsRequest, context: Context) -> pb.ListWorkloadsResponse:
        return Reads(self._engine()).workloads(request)

    @leader_only
    async def ListRanks(self, request: pb.ListRanksRequest, context: Context) -> pb.ListRanksResponse:
        return Reads(self._engine()).ranks(request)

    @leader_only
    async def ListNodes(self, request: pb.ListNodesRequest, context: Context) -> pb.ListNodesResponse:
        engine = self._engine(writing=True)
        return await engine.read_state(partial(Reads(engine).nodes, request))

    @leader_only
    async def ListQueues(self, request: pb.ListQueuesRequest, context: Context) -> pb.ListQueuesResponse:
        engine = self._engine(writing=True)
        return await engine.read_state(partial(Reads(engine).queues, request))

    @leader_only
    async def GetFleet(self, request: overview_pb2.GetFleetRequest, context: Context) -> overview_pb2.GetFleetResponse:
        return await self._slow_queries.fleet(self._engine(writing=True), decode(request, GetFleetRequest))

    @leader_only
    async def SearchWorkloads(
        self, request: overview_pb2.SearchWorkloadsRequest, context: Context
    ) -> overview_pb2.SearchWorkloadsResponse:
        return await self._slow_queries.search(self._engine(writing=True), decode(request, SearchWorkloadsRequest))

    @leader_only
    async def GetShadowReport(
        self, request: shadow_pb2.GetShadowReportRequest, context: Context
    ) -> shadow_pb2.GetShadowReportResponse:
        engine = self._engine(writing=True)
        report = await engine.read_state(engine.scheduler.shadow.findings.report)
        return encode(report, shadow_pb2.GetShadowReportResponse)

    @leader_only
    async def Watch(self, request: pb.WatchRequest, context: Context) -> AsyncIterator[pb.WatchResponse]:
        async for response in Reads(self._engine()).watch(request):
            yield response

    @leader_only
    async def Federate(
        self, requests: AsyncIterator[federation_pb2.FederateRequest], context: Context
    ) -> AsyncIterator[federation_pb2.FederateResponse]:
        async for response in hub_link.federate(self._engine(writing=True), requests):
            yield response

    @leader_only
    async def Recount(self, request: federation_pb2.RecountRequest, context: Context) -> federation_pb2.RecountResponse:
        return await hub_link.read_history(self._engine(), request)

    @rpc
    async def ListClusters(
        self, request: federation_pb2.ListClustersRequest, context: Context
    ) -> federation_pb2.ListClustersResponse:
        return federation_pb2.ListClustersResponse()

    @rpc
    async def DeclareLost(
        self, request: federation_pb2.DeclareLostRequest, context: Context
    ) -> federation_pb2.DeclareLostResponse:
        raise MoorageError(Reason.INVALID_FIELD, "this is a single cluster, which has no members. Call its hub.")
