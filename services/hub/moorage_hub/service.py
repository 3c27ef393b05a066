"""The gRPC face of the hub, which is that of admission."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from functools import partial
from typing import Any, NoReturn, TypeVar

import grpc
from google.protobuf.message import Message

from moorage.leadership.election import Leadership
from moorage.leadership.servicers import LedServicer, led
from moorage.model import admission as model
from moorage.model.errors import MoorageError, Reason
from moorage.model.federation import DeclareLostRequest
from moorage.model.overview import GetFleetRequest, SearchWorkloadsRequest
from moorage.model.validation import at_most
from moorage.model.value import replace
from moorage.model.workload import Interval
from moorage.rpc.auth import CALLER
from moorage.rpc.calls import Context, rpc
from moorage.rpc.serving import SetHealth
from moorage.rpc.statuses import error_of
from moorage.rpc.tls import Tls
from moorage.rpc.wire import decode, encode
from moorage.store import authorization
from moorage.store.authorization import Request, Signed
from moorage.store.overload import MAX_SUBMIT
from moorage.v1 import admission_pb2 as pb
from moorage.v1 import federation_pb2, ledger_pb2, overview_pb2, shadow_pb2
from moorage_hub import dry_runs, metrics
from moorage_hub.core import losses
from moorage_hub.core.hub import Lose
from moorage_hub.core.state import dispatch_of
from moorage_hub.engine import Engine
from moorage_hub.member_queries import Surveys

M = TypeVar("M", bound=Message)

_LEDGER_S = 60


def _follow(engine: Engine | None) -> None:
    metrics.follow(engine.state if engine else None)


def _refuse() -> NoReturn:
    raise MoorageError(
        Reason.INVALID_FIELD, "this is a hub, and no cluster. Give the address of a cluster's admission."
    )


async def _open_intervals(engine: Engine, cluster: str) -> list[Interval]:
    request, found = ledger_pb2.ListIntervalsRequest(open_in_cluster=cluster), []
    await engine.stored()
    try:
        while True:
            page = await engine.ledger.ListIntervals(request, timeout=_LEDGER_S)
            found += [decode(each, Interval) for each in page.intervals]
            if not page.next_page_token:
                return found
            request.page_token = page.next_page_token
    except grpc.RpcError as failure:
        raise error_of(failure) from None


async def _pass_on(engine: Engine, request: model.ReportRequest) -> list[model.Problem]:
    """Observations go to the members that have their workloads."""
    by_member, uids = defaultdict[str, list[model.Observation]](list), {}
    for seen in request.observations:
        workload = engine.state.workloads.get(seen.uid)
        if workload and not workload.status.state.finished and (uid := dispatch_of(workload).uid):
            by_member[workload.status.cluster].append(replace(seen, uid=uid))
            uids[uid] = seen.uid
    links, problems = [Surveys(engine).link_to(name) for name in by_member], list[model.Problem]()
    passed = (encode(model.ReportRequest(observations=tuple(each)), pb.ReportRequest) for each in by_member.values())
    for response in await asyncio.gather(
        *(link.call("Report", each) for link, each in zip(links, passed, strict=True))
    ):
        problems += decode(response, model.ReportResponse).problems
    return [replace(each, subject=uids.get(each.subject, each.subject)) for each in problems]


class HubService(LedServicer):
    def __init__(
        self, members: Mapping[str, str], ledger: str, address: str = "", tls: Tls | None = None, listener: str = ""
    ) -> None:
        """`members` are the addresses of their admission services, by name. The rest is as for admission."""
        leadership: Leadership[Engine] = Leadership("the hub", ledger, address, tls, listener or address, _follow)
        self.leadership, self._leading = leadership, leadership.engine
        self._start = partial(Engine, members=members, tls=tls)

    async def run(self, set_health: SetHealth) -> None:
        await self.leadership.run(set_health, self._start)

    async def _call(self, request: Request) -> Any:
        return await self._leading(writing=True).call(Signed(caller, request) if (caller := CALLER.get()) else request)

    async def _change(self, request: Request, response_type: type[M]) -> M:
        response = await self._call(request)
        await self._leading().confirmed(response.uid)
        return encode(response, response_type)

    def _check_rights(self, request: Request) -> None:
        if caller := CALLER.get():
            authorization.check(self._leading(writing=True).state, caller, request)

    @property
    def _surveys(self) -> Surveys:
        return Surveys(self._leading(writing=True))

    @led
    async def Submit(self, request: pb.SubmitRequest, context: Context) -> pb.SubmitResponse:
        at_most(len(request.workloads), MAX_SUBMIT, "workloads", "workloads in one call")
        self._leading(writing=True).check_room(request.request_id, request.workloads)
        return encode(await self._call(decode(request, model.SubmitRequest)), pb.SubmitResponse)

    @led
    async def Apply(self, request: pb.ApplyRequest, context: Context) -> pb.ApplyResponse:
        engine, change = self._leading(writing=True), decode(request, model.ApplyRequest)
        if not change.dry_run:
            engine.check_room(change.request_id, change.workloads)
            return encode(await self._call(change), pb.ApplyResponse)
        change = authorization.stamped(caller, change) if (caller := CALLER.get()) else change
        self._check_rights(change)
        return encode(await dry_runs.run(engine.state, self._surveys.reachable(), change), pb.ApplyResponse)

    @led
    async def Report(self, request: pb.ReportRequest, context: Context) -> pb.ReportResponse:
        engine, report, problems = self._leading(writing=True), decode(request, model.ReportRequest), []
        if not engine.has_answered(report.request_id):
            self._check_rights(report)
            problems = await _pass_on(engine, report)
        own = (await self._call(report)).problems
        return encode(model.ReportResponse(tuple(dict.fromkeys([*own, *problems]))), pb.ReportResponse)

    @led
    async def Cancel(self, request: pb.CancelRequest, context: Context) -> pb.CancelResponse:
        return await self._change(decode(request, model.CancelRequest), pb.CancelResponse)

    @led
    async def Hold(self, request: pb.HoldRequest, context: Context) -> pb.HoldResponse:
        return await self._change(decode(request, model.HoldRequest), pb.HoldResponse)

    @led
    async def Release(self, request: pb.ReleaseRequest, context: Context) -> pb.ReleaseResponse:
        return await self._change(decode(request, model.ReleaseRequest), pb.ReleaseResponse)

    @led
    async def DeclareLost(
        self, request: federation_pb2.DeclareLostRequest, context: Context
    ) -> federation_pb2.DeclareLostResponse:
        engine, caller = self._leading(writing=True), CALLER.get()
        still_open = await _open_intervals(engine, request.cluster) if request.cluster else []
        event = Lose(decode(request, DeclareLostRequest), still_open, caller.name if caller else "")
        return encode(await engine.call(event), federation_pb2.DeclareLostResponse)

    @led
    async def ListClusters(
        self, request: federation_pb2.ListClustersRequest, context: Context
    ) -> federation_pb2.ListClustersResponse:
        state = self._leading().state
        statuses = (losses.status_of(state, each) for each in state.members.values())
        return federation_pb2.ListClustersResponse(
            clusters=[encode(each, federation_pb2.ClusterStatus) for each in statuses]
        )

    @led
    async def Explain(self, request: pb.ExplainRequest, context: Context) -> pb.ExplainResponse:
        return encode(await self._surveys.explanation(decode(request.workload, model.WorkloadRef)), pb.ExplainResponse)

    @led
    async def GetWorkload(self, request: pb.GetWorkloadRequest, context: Context) -> pb.GetWorkloadResponse:
        return self._leading().listings.workload(decode(request.workload, model.WorkloadRef))

    @led
    async def ListWorkloads(self, request: pb.ListWorkloadsRequest, context: Context) -> pb.ListWorkloadsResponse:
        return self._leading().listings.workloads(request)

    @led
    async def ListRanks(self, request: pb.ListRanksRequest, context: Context) -> pb.ListRanksResponse:
        return await self._surveys.ranks(request)

    @led
    async def ListNodes(self, request: pb.ListNodesRequest, context: Context) -> pb.ListNodesResponse:
        return await self._surveys.nodes(request)

    @led
    async def ListQueues(self, request: pb.ListQueuesRequest, context: Context) -> pb.ListQueuesResponse:
        return await self._surveys.queues(request)

    @led
    async def GetFleet(self, request: overview_pb2.GetFleetRequest, context: Context) -> overview_pb2.GetFleetResponse:
        return encode(await self._surveys.fleet(decode(request, GetFleetRequest)), overview_pb2.GetFleetResponse)

    @led
    async def SearchWorkloads(
        self, request: overview_pb2.SearchWorkloadsRequest, context: Context
    ) -> overview_pb2.SearchWorkloadsResponse:
        return await self._surveys.search(decode(request, SearchWorkloadsRequest))

    @led
    async def Watch(self, request: pb.WatchRequest, context: Context) -> AsyncIterator[pb.WatchResponse]:
        async for response in self._leading().listings.watch(request):
            yield response

    @rpc
    async def GetShadowReport(self, request: shadow_pb2.GetShadowReportRequest, context: Context) -> NoReturn:
        raise MoorageError(Reason.INVALID_FIELD, "this is a hub, which has no shadow mode. Call one of its members.")

    @rpc
    async def Sync(self, requests: AsyncIterator[pb.SyncRequest], context: Context) -> AsyncIterator[pb.SyncResponse]:
        yield _refuse()

    @rpc
    async def Federate(
        self, requests: AsyncIterator[federation_pb2.FederateRequest], context: Context
    ) -> AsyncIterator[federation_pb2.FederateResponse]:
        yield _refuse()

    @rpc
    async def Recount(self, request: federation_pb2.RecountRequest, context: Context) -> NoReturn:
        _refuse()
