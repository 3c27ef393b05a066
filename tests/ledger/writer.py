"""A ledger on real Postgres behind real gRPC, as its writer sees it."""

import asyncio
from contextlib import asynccontextmanager

import asyncpg
import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from moorage.model.ledger import HistoryEntry, Record
from moorage.model.workload import Interval
from moorage.rpc.serving import Server
from moorage.rpc.statuses import error_of
from moorage.rpc.wire import decode, encode
from moorage.v1 import ledger_pb2 as pb
from moorage.v1.ledger_pb2_grpc import LedgerStub
from moorage_ledger.service import LedgerService


class Writer:
    def __init__(self, link):
        self.stub = LedgerStub(link)
        self._health = health_pb2_grpc.HealthStub(link)
        self.epoch = self.sequence = 0

    async def until_health_is(self, serving):
        wanted = health_pb2.HealthCheckResponse.SERVING if serving else health_pb2.HealthCheckResponse.NOT_SERVING
        async for response in self._health.Watch(health_pb2.HealthCheckRequest(), timeout=60):
            if response.status == wanted:
                return

    async def lead(self, holder="test"):
        self.epoch, self.sequence = (await self.stub.Lead(pb.LeadRequest(holder=holder))).epoch, 0

    async def send(self, epoch, sequence, **parts):
        record = encode(Record(**parts), pb.Record)
        await self.stub.Commit(pb.CommitRequest(epoch=epoch, sequence=sequence, record=record))

    async def commit(self, **parts):
        await self.send(self.epoch, self.sequence + 1, **parts)
        self.sequence += 1

    async def chunks(self):
        return [chunk.record async for chunk in self.stub.Load(pb.LoadRequest())]

    async def state(self):
        whole = pb.Record()
        for chunk in await self.chunks():
            whole.MergeFrom(chunk)
        return decode(whole, Record)

    async def pages(self, method, request):
        pages = [await method(request)]
        while pages[-1].next_page_token:
            request.page_token = pages[-1].next_page_token
            pages.append(await method(request))
        return pages

    async def history(self, **asked):
        pages = await self.pages(self.stub.ListHistory, pb.ListHistoryRequest(**asked))
        return [decode(each, HistoryEntry) for page in pages for each in page.entries]

    async def intervals(self, **asked):
        pages = await self.pages(self.stub.ListIntervals, pb.ListIntervalsRequest(**asked))
        return [decode(each, Interval) for page in pages for each in page.intervals]

    async def usage(self, start=0, end=0, by=()):
        response = await self.stub.GetUsage(pb.GetUsageRequest(start_at_ms=start, end_at_ms=end, group_by=by))
        return [(each.queue, each.submitter, each.flavor, each.gpu_ms) for each in response.usage]

    async def total(self, start=0, end=0):
        return sum(group[-1] for group in await self.usage(start, end))


@asynccontextmanager
async def ledger(url, healthy=True, **options):
    """The channel has gRPC's default limits, so an oversized response fails."""
    server, stop = Server("127.0.0.1:0"), asyncio.Event()
    started = asyncio.Event()

    async def serve():
        async with server.serving(LedgerService(url, **options)):
            started.set()
            await stop.wait()

    task = asyncio.create_task(serve())
    await started.wait()
    try:
        async with grpc.aio.insecure_channel(server.address, options=[("grpc.enable_http_proxy", 0)]) as link:
            writer = Writer(link)
            await writer.until_health_is(healthy)
            yield writer
    finally:
        stop.set()
        await task


@asynccontextmanager
async def connected(url):
    connection = await asyncpg.connect(url)
    try:
        yield connection
    finally:
        await connection.close()


async def refusal(call):
    try:
        await call
    except grpc.RpcError as failure:
        return error_of(failure)
    raise AssertionError("the call succeeded")
