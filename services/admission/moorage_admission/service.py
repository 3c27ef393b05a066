"""Admission's gRPC service."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import grpc

from moorage.leadership.election import Leadership
from moorage.leadership.servicers import ReplicatedServicer, leader_only
from moorage.model import admission as model
from moorage.model.calendar import GetCalendarRequest, PreviewDrainsRequest
from moorage.model.config import Booking
from moorage.model.errors import MoorageError, Reason
from moorage.model.overview import GetFleetRequest, SearchWorkloadsRequest
from moorage.rpc.auth import CALLER
from moorage.rpc.calls import Context, rpc
from moorage.rpc.channels import channel
from moorage.rpc.serving import SetHealth
from moorage.rpc.tls import Tls
from moorage.rpc.wire import decode, encode
from moorage.v1 import admission_pb2 as pb
from moorage.v1 import calendar_pb2, federation_pb2, overview_pb2, shadow_pb2
from moorage_admission import hub_link, metrics, reads
from moorage_admission.core.scheduler import Link, Scheduler
from moorage_admission.engine import Engine
from moorage_admission.slow_queries import SlowQueries

T = TypeVar("T")
R = TypeVar("R")

# If the cycle has no time to spare for so long, `Explain` leaves out the advice that it could not try.
_TRY_ADVICE_S = 2


async def _follow_placement(link: grpc.aio.Channel, set_health: SetHealth) -> None:
    while True:
        state = link.get_state(try_to_connect=True)
        await set_health(state is grpc.ChannelConnectivity.READY, "placement")
        await link.wait_for_state_change(state)


def _export(engine: Engine | None) -> None:
    metrics.export(engine.scheduler if engine else None)


class AdmissionService(ReplicatedServicer[Engine]):
    def __init__(
        self, placement: str, ledger: str, address: str = "", tls: Tls | None = None, listener: str = ""
    ) -> None:
        """Other replicas reach this one at `address`. Its own `listener` is the same unless it is given."""
        super().__init__(Leadership("admission", ledger, address, tls, listener, _export))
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

    async def _read(self, read: Callable[[Scheduler, R], T], request: R) -> T:
        engine = self._engine(writing=True)
        return await engine.read_state(partial(read, engine.scheduler, request))

    @leader_only
    async def Explain(self, request: pb.ExplainRequest, context: Context) -> pb.ExplainResponse:
        explained, tried = await self._read(reads.explanation, decode(request.workload, model.WorkloadRef))
        if tried:
            # The trials begin at the next step, which a read brings about.
            self._engine(writing=True).post(None, read=lambda: None)
            with suppress(TimeoutError):
                explained = await asyncio.wait_for(asyncio.wrap_future(tried), _TRY_ADVICE_S)
        return encode(explained, pb.ExplainResponse)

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
    async def ListRanks(self, request: pb.ListRanksRequest, context: Context) -> pb.ListRanksResponse:
        return reads.ranks(self._engine().listings.committed(model.WorkloadRef(request.uid)).status, request)

    @leader_only
    async def ListNodes(self, request: pb.ListNodesRequest, context: Context) -> pb.ListNodesResponse:
        return await self._read(reads.nodes, request)

    @leader_only
    async def ListQueues(self, request: pb.ListQueuesRequest, context: Context) -> pb.ListQueuesResponse:
        return await self._read(reads.queues, request)

    @leader_only
    async def GetFleet(self, request: overview_pb2.GetFleetRequest, context: Context) -> overview_pb2.GetFleetResponse:
        return await self._slow_queries.fleet(self._engine(writing=True), decode(request, GetFleetRequest))

    @leader_only
    async def GetCalendar(
        self, request: calendar_pb2.GetCalendarRequest, context: Context
    ) -> calendar_pb2.GetCalendarResponse:
        return await self._slow_queries.calendar(self._engine(writing=True), decode(request, GetCalendarRequest))

    @leader_only
    async def ListBookings(
        self, request: calendar_pb2.ListBookingsRequest, context: Context
    ) -> calendar_pb2.ListBookingsResponse:
        return await self._read(reads.bookings, request)

    @leader_only
    async def PreviewBooking(
        self, request: calendar_pb2.PreviewBookingRequest, context: Context
    ) -> calendar_pb2.PreviewBookingResponse:
        return await self._read(partial(reads.booking_preview, CALLER.get()), decode(request.booking, Booking))

    @leader_only
    async def ListDrains(
        self, request: calendar_pb2.ListDrainsRequest, context: Context
    ) -> calendar_pb2.ListDrainsResponse:
        return await self._slow_queries.drains(self._engine(writing=True), request)

    @leader_only
    async def PreviewDrains(
        self, request: calendar_pb2.PreviewDrainsRequest, context: Context
    ) -> calendar_pb2.PreviewDrainsResponse:
        return await self._slow_queries.preview(self._engine(writing=True), decode(request, PreviewDrainsRequest))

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
