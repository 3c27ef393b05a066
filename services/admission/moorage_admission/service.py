"""The gRPC face of admission."""

import asyncio
import logging
from collections.abc import AsyncIterator
from functools import partial
from typing import TypeVar

import grpc
from google.protobuf.message import Message

from moorage.model import admission as model
from moorage.model.errors import MoorageError, Reason
from moorage.model.validation import at_most
from moorage.serving import Context, SetHealth, channel, rpc
from moorage.v1 import admission_pb2 as pb
from moorage.v1 import admission_pb2_grpc
from moorage.wire import decode, encode
from moorage_admission.core.requests import MAX_SUBMIT
from moorage_admission.core.scheduler import Event, Link
from moorage_admission.engine import Engine
from moorage_admission.ledger_link import LedgerLink
from moorage_admission.reads import Reads

log = logging.getLogger(__name__)

M = TypeVar("M", bound=Message)


class AdmissionService(admission_pb2_grpc.AdmissionServicer):
    name = "moorage.v1.Admission"

    def __init__(self, placement: str, ledger: str) -> None:
        self._placement_address = placement
        self._ledger_address = ledger
        self._engine: Engine | None = None
        self._ledger_reachable = False
        self._sync_stream: object = None

    def register(self, server: grpc.aio.Server) -> None:
        admission_pb2_grpc.add_AdmissionServicer_to_server(self, server)

    async def run(self, set_health: SetHealth) -> None:
        async def set_reachable(reachable: bool) -> None:
            if self._engine and reachable != self._ledger_reachable:
                self._ledger_reachable = reachable
                await set_health(reachable)

        async with channel(self._ledger_address) as to_ledger, channel(self._placement_address) as to_placement:
            ledger = LedgerLink(to_ledger, set_reachable)
            self._engine = engine = await asyncio.to_thread(Engine, await ledger.lead(), ledger, to_placement)
            state = engine.scheduler.state
            log.info("admission leads, with %d nodes and %d workloads", len(state.fleet.nodes), len(state.workloads))
            await set_reachable(True)
            try:
                await engine.run()
            finally:
                self._engine = None

    def _leading(self, writing: bool = False) -> Engine:
        if self._engine is None or (writing and not self._ledger_reachable):
            raise MoorageError(Reason.UNAVAILABLE, "admission is waiting for the ledger. Try again.")
        return self._engine

    async def _call(self, event: Event, response_type: type[M]) -> M:
        return encode(await self._leading(writing=True).call(event), response_type)

    @rpc
    async def Submit(self, request: pb.SubmitRequest, context: Context) -> pb.SubmitResponse:
        at_most(len(request.workloads), MAX_SUBMIT, "workloads", "workloads in one call")
        self._leading(writing=True).check_room(request.request_id, request.workloads)
        return await self._call(decode(request, model.SubmitRequest), pb.SubmitResponse)

    @rpc
    async def Apply(self, request: pb.ApplyRequest, context: Context) -> pb.ApplyResponse:
        large = len(request.nodes) + len(request.workloads) > MAX_SUBMIT
        read = partial(decode, request, model.ApplyRequest)
        change = await asyncio.to_thread(read) if large else read()
        if change.dry_run:
            return encode(await self._leading().rehearse(change), pb.ApplyResponse)
        self._leading(writing=True).check_room(change.request_id, change.workloads)
        return await self._call(change, pb.ApplyResponse)

    @rpc
    async def Report(self, request: pb.ReportRequest, context: Context) -> pb.ReportResponse:
        return await self._call(decode(request, model.ReportRequest), pb.ReportResponse)

    @rpc
    async def Cancel(self, request: pb.CancelRequest, context: Context) -> pb.CancelResponse:
        return await self._call(decode(request, model.CancelRequest), pb.CancelResponse)

    @rpc
    async def Hold(self, request: pb.HoldRequest, context: Context) -> pb.HoldResponse:
        return await self._call(decode(request, model.HoldRequest), pb.HoldResponse)

    @rpc
    async def Release(self, request: pb.ReleaseRequest, context: Context) -> pb.ReleaseResponse:
        return await self._call(decode(request, model.ReleaseRequest), pb.ReleaseResponse)

    @rpc
    async def Explain(self, request: pb.ExplainRequest, context: Context) -> pb.ExplainResponse:
        engine = self._leading(writing=True)
        return await engine.look(partial(Reads(engine).explanation, decode(request.workload, model.WorkloadRef)))

    @rpc
    async def Sync(self, requests: AsyncIterator[pb.SyncRequest], context: Context) -> AsyncIterator[pb.SyncResponse]:
        engine = self._leading(writing=True)
        stream = self._sync_stream = object()

        def closed(_: object = None) -> None:
            if self._sync_stream is stream and self._engine:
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
                yield encode(await engine.call(decode(request, model.SyncRequest)), pb.SyncResponse)
        finally:
            closed()

    @rpc
    async def GetWorkload(self, request: pb.GetWorkloadRequest, context: Context) -> pb.GetWorkloadResponse:
        return Reads(self._leading()).workload(decode(request.workload, model.WorkloadRef))

    @rpc
    async def ListWorkloads(self, request: pb.ListWorkloadsRequest, context: Context) -> pb.ListWorkloadsResponse:
        return Reads(self._leading()).workloads(request)

    @rpc
    async def ListRanks(self, request: pb.ListRanksRequest, context: Context) -> pb.ListRanksResponse:
        return Reads(self._leading()).ranks(request)

    @rpc
    async def ListNodes(self, request: pb.ListNodesRequest, context: Context) -> pb.ListNodesResponse:
        engine = self._leading(writing=True)
        return await engine.look(partial(Reads(engine).nodes, request))

    @rpc
    async def ListQueues(self, request: pb.ListQueuesRequest, context: Context) -> pb.ListQueuesResponse:
        engine = self._leading(writing=True)
        return await engine.look(partial(Reads(engine).queues, request))

    @rpc
    async def Watch(self, request: pb.WatchRequest, context: Context) -> AsyncIterator[pb.WatchResponse]:
        async for response in Reads(self._leading()).watch(request):
            yield response
