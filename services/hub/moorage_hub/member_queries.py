"""Answers the reads that only members can, such as nodes and maps. Unreachable members are left out."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import TypeVar

from moorage.leadership.listings import named_page
from moorage.model.admission import ExplainResponse, QueueStatus, Standing, WorkloadRef
from moorage.model.advice import for_wait
from moorage.model.calendar import MAX_CALENDAR_SPANS, GetCalendarRequest, GetCalendarResponse
from moorage.model.errors import MoorageError, Reason
from moorage.model.federation import CLUSTER_LEVEL
from moorage.model.overview import (
    MAX_FOUND,
    Domain,
    GetFleetRequest,
    GetFleetResponse,
    Location,
    SearchWorkloadsRequest,
)
from moorage.model.value import replace
from moorage.model.workload import Wait, WaitCause, Workload
from moorage.rpc import paging
from moorage.rpc.wire import decode, encode
from moorage.store import edits
from moorage.store.search import Search
from moorage.store.transitions import changed
from moorage.v1 import admission_pb2 as pb
from moorage.v1 import calendar_pb2, overview_pb2
from moorage_hub import calendars
from moorage_hub.core import aggregate
from moorage_hub.core.state import dispatch_of
from moorage_hub.engine import Engine
from moorage_hub.member_link import MemberLink

T = TypeVar("T")
P = TypeVar("P", pb.ListNodesResponse, calendar_pb2.ListBookingsResponse, calendar_pb2.ListDrainsResponse)
_ListRequest = pb.ListNodesRequest | calendar_pb2.ListBookingsRequest | calendar_pb2.ListDrainsRequest
_QUERY_TIMEOUT_S = 10


class MemberQueries:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._state = engine, engine.state

    def link_to(self, name: str) -> MemberLink:
        if name not in self._state.members:
            raise MoorageError(Reason.NOT_FOUND, "is no member.", subject=name)
        if link := next((each for each in self._engine.reachable() if each.name == name), None):
            return link
        raise MoorageError(Reason.UNAVAILABLE, "cannot be reached.", subject=name)

    async def _from_each(self, ask: Callable[[MemberLink], Awaitable[T]]) -> list[T]:
        """Leaves out the members that fail. Raises for a bug, or if all fail and not just by being unavailable."""
        links = self._engine.reachable()
        results = await asyncio.gather(*map(ask, links), return_exceptions=True)
        failures = [each for each in results if isinstance(each, BaseException)]
        all_failed = len(failures) == len(links)
        for failure in failures:
            if not isinstance(failure, MoorageError) or (all_failed and failure.reason != Reason.UNAVAILABLE):
                raise failure
        return [each for each in results if not isinstance(each, BaseException)]

    async def _page_in_turn(self, call: str, request: _ListRequest, field: str, empty: P) -> P:
        """Lists what one member has after another, with its cluster set."""
        name, token = paging.position_in(request.page_token, tuple[str, str]) if request.page_token else ("", "")
        links = [each for each in self._engine.reachable() if each.name >= name]
        if not links:
            return empty
        asked = deepcopy(request)
        asked.page_token = token if links[0].name == name else ""
        page: P = await links[0].call(call, asked)
        for each in getattr(page, field):
            each.cluster = links[0].name
        if page.next_page_token or links[1:]:
            next_link = links[0] if page.next_page_token else links[1]
            page.next_page_token = paging.token_for((next_link.name, page.next_page_token))
        return page

    async def nodes(self, request: pb.ListNodesRequest) -> pb.ListNodesResponse:
        return await self._page_in_turn("ListNodes", request, "nodes", pb.ListNodesResponse())

    async def bookings(self, request: calendar_pb2.ListBookingsRequest) -> calendar_pb2.ListBookingsResponse:
        return await self._page_in_turn("ListBookings", request, "bookings", calendar_pb2.ListBookingsResponse())

    async def drains(self, request: calendar_pb2.ListDrainsRequest) -> calendar_pb2.ListDrainsResponse:
        return await self._page_in_turn("ListDrains", request, "drains", calendar_pb2.ListDrainsResponse())

    async def queues(self, request: pb.ListQueuesRequest) -> pb.ListQueuesResponse:
        async def all_of(link: MemberLink) -> list[QueueStatus]:
            call = partial(link.call, "ListQueues", timeout_s=_QUERY_TIMEOUT_S)
            return await paging.all_pages(
                call, pb.ListQueuesRequest(page_size=paging.MAX_PAGE_SIZE), "queues", QueueStatus
            )

        answers = await self._from_each(all_of)
        by_name = aggregate.queues_of((each for found in answers for each in found), self._state.catalog.queues)

        def view(name: str) -> QueueStatus:
            return replace(by_name[name], budgets_version=edits.budgets_version(self._state, name))

        queues, token = named_page(sorted(by_name), request, view, pb.QueueStatus)
        return pb.ListQueuesResponse(queues=queues, next_page_token=token)

    async def _map_of(self, link: MemberLink, request: GetFleetRequest) -> GetFleetResponse:
        response = await link.call("GetFleet", encode(request, overview_pb2.GetFleetRequest), _QUERY_TIMEOUT_S)
        found = decode(response, GetFleetResponse)
        domain = found.domain if found.path else replace(found.domain, name=link.name)
        located = [replace(each, path=(link.name, *each.path)) for each in found.found]
        if request.text and not found.path and request.text.casefold() in link.name.casefold():
            located.insert(0, Location((link.name,), domain.nodes, CLUSTER_LEVEL))
        found = replace(found, found=tuple(located))
        return replace(found, levels=(CLUSTER_LEVEL, *found.levels), path=(link.name, *found.path), domain=domain)

    async def fleet(self, request: GetFleetRequest) -> GetFleetResponse:
        cluster, _, node = request.node.rpartition("/")
        if request.uid:
            workload = self._state.find(WorkloadRef(request.uid))
            if (
                workload.status.cluster not in [each.name for each in self._engine.reachable()]
                or not dispatch_of(workload).uid
            ):
                return GetFleetResponse((CLUSTER_LEVEL,))
            request = replace(request, uid=dispatch_of(workload).uid)
            if not (request.path or request.node):
                member_map = await self._map_of(self.link_to(workload.status.cluster), request)
                return _merged_map([member_map], bool(request.max_parts))
        if cluster or (request.path and not node):
            inner = replace(request, node=node, path=request.path[1:])
            return await self._map_of(self.link_to(cluster or request.path[0]), inner)
        share = replace(request, max_parts=request.max_parts // max(1, len(self._engine.reachable())), page_token="")
        maps = await self._from_each(lambda link: self._map_of(link, share))
        return maps[0] if node and maps else _merged_map(maps, bool(request.max_parts))

    async def _calendar_of(self, link: MemberLink, request: GetCalendarRequest) -> GetCalendarResponse:
        response = await link.call("GetCalendar", encode(request, calendar_pb2.GetCalendarRequest), _QUERY_TIMEOUT_S)
        found = decode(response, GetCalendarResponse)
        if not request.period_ms:
            return found
        return calendars.in_cluster(found, link.name, self._hub_uids(link.name))

    async def calendar(self, request: GetCalendarRequest) -> GetCalendarResponse:
        request.check()
        if request.path:
            return await self._calendar_of(self.link_to(request.path[0]), replace(request, path=request.path[1:]))
        members = max(1, len(self._engine.reachable()))
        max_spans = max(1, (request.max_spans or MAX_CALENDAR_SPANS) // members)
        share = replace(request, max_rows=request.max_rows // members, max_spans=max_spans, page_token="")

        async def whole(link: MemberLink) -> GetCalendarResponse:
            """A member whose first level does not fit its share of the rows is one row."""
            found = await self._calendar_of(link, share)
            return await self._calendar_of(link, replace(share, max_rows=0)) if found.next_page_token else found

        return calendars.merged(await self._from_each(whole))

    async def search(self, request: SearchWorkloadsRequest) -> overview_pb2.SearchWorkloadsResponse:
        cluster, _, node = request.node.rpartition("/")
        members = (each for each in self._state.members.values() if node and cluster in ("", each.name))
        held = ((uid, self._state.workloads[uid].status) for member in members for uid in member.workloads)
        on_node = [uid for uid, status in held if any(node in each.nodes for each in status.assignments)]
        search = Search(self._state, request, on_node)
        await self._engine.committed()
        return await self._engine.listings.search(search, request)

    async def ranks(self, request: pb.ListRanksRequest) -> pb.ListRanksResponse:
        workload = self._state.find(WorkloadRef(request.uid))
        request.uid = dispatch_of(workload).uid
        if not request.uid:
            raise MoorageError(Reason.STALE_ATTEMPT, "is not an attempt that has nodes.", field="attempt")
        page: pb.ListRanksResponse = await self.link_to(workload.status.cluster).call("ListRanks", request)
        return page

    async def explanation(self, ref: WorkloadRef) -> ExplainResponse:
        workload = self._state.find(ref)
        await self._engine.committed()
        status, uid = workload.status, dispatch_of(workload).uid
        if uid and not status.state.finished:
            with suppress(MoorageError):
                asked = pb.ExplainRequest(workload=pb.WorkloadRef(uid=uid))
                response = await self.link_to(status.cluster).call("Explain", asked, _QUERY_TIMEOUT_S)
                explained = decode(response, ExplainResponse)
                # The member's explanation is more recent than the wait reason that it last reported.
                at_member, advice = explained.workload.status, explained.advice
                latest = at_member if at_member.state is status.state else status
                if self._state.class_of(workload.spec.uid):
                    advice += ("It moves to another cluster as soon as one could start it.",)
                workload = changed(workload, wait=latest.wait, forecast=latest.forecast)
                return ExplainResponse(workload, self._with_hub_uids(status.cluster, explained.standings), advice)
        return ExplainResponse(workload, advice=_advice(workload))

    def _hub_uids(self, cluster: str) -> dict[str, str]:
        """By the uid at that member."""
        member = self._state.members.get(cluster)
        return {dispatch_of(self._state.workloads[uid]).uid: uid for uid in member.workloads} if member else {}

    def _with_hub_uids(self, cluster: str, standings: tuple[Standing, ...]) -> tuple[Standing, ...]:
        at_hub = self._hub_uids(cluster) if any(each.ahead for each in standings) else {}
        return tuple(
            replace(each, ahead_uids=tuple(at_hub.get(uid, "") for uid in each.ahead_uids)) for each in standings
        )


def _merged_map(maps: list[GetFleetResponse], with_parts: bool) -> GetFleetResponse:
    """A member whose first level does not fit its part of the map is shown as one domain."""
    parts: list[Domain] = [replace(each.domain, parts=()) if each.next_page_token else each.domain for each in maps]
    levels = max((each.levels for each in maps), key=len, default=(CLUSTER_LEVEL,))
    teams = tuple(sorted({team for each in maps for team in each.teams}))
    whole = replace(aggregate.domain_of(parts), parts=tuple(parts) if with_parts else ())
    found = sorted((place for each in maps for place in each.found), key=lambda place: len(place.path))
    more = len(found[MAX_FOUND:]) + sum(each.more_found for each in maps)
    return GetFleetResponse(levels, (), whole, teams, found=tuple(found[:MAX_FOUND]), more_found=more)


def _advice(workload: Workload) -> tuple[str, ...]:
    status = workload.status
    if status.unreachable_since_ms:
        return (f"It starts nowhere else until {status.cluster} returns, or an admin runs `moorage declare-lost`.",)
    if not status.wait:
        return ()
    if status.held or workload.spec.held:
        return tuple(for_wait(workload, Wait(WaitCause.HELD)))
    return *for_wait(workload, status.wait), "It is offered again whenever a cluster or the configuration changes."
