"""Answers the calls that go over the whole fleet or backlog, beside the scheduler's steps and not between them."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable
from functools import partial
from typing import Any, TypeVar

from moorage.model.overview import GetFleetRequest, SearchWorkloadsRequest
from moorage.model.value import replace
from moorage.rpc import paging
from moorage.rpc.wire import encode
from moorage.v1 import overview_pb2 as pb
from moorage_admission.core.queries.fleet_map import FleetMap
from moorage_admission.core.queries.positions import QueuePositions
from moorage_admission.engine import Engine

T = TypeVar("T")

# A slow query is cached for ten times as long as it took, so that pages that refresh themselves cannot hog the CPU.
_SLOW_S, _CACHE_FOR_TIMES_COST = 0.25, 10


class SlowQueries:
    def __init__(self) -> None:
        self._one_at_a_time = asyncio.Lock()
        self._cache: dict[Hashable, tuple[float, Any]] = {}

    async def _answer(self, request: Hashable, work: Callable[[], Awaitable[T]]) -> T:
        async with self._one_at_a_time:
            began = time.monotonic()
            self._cache = {key: each for key, each in self._cache.items() if each[0] > began}
            answer: T = self._cache[request][1] if request in self._cache else await work()
            if (cost_s := time.monotonic() - began) > _SLOW_S:
                self._cache[request] = began + cost_s * _CACHE_FOR_TIMES_COST, answer
            return answer

    async def fleet(self, engine: Engine, request: GetFleetRequest) -> pb.GetFleetResponse:
        def draw(fleet_map: FleetMap) -> pb.GetFleetResponse:
            response, skipped = fleet_map.draw(paging.skipped(request.page_token))
            token = paging.token_for(skipped) if skipped else ""
            return encode(replace(response, next_page_token=token), pb.GetFleetResponse)

        async def work() -> pb.GetFleetResponse:
            fleet_map = await engine.read_state(partial(FleetMap, engine.scheduler.state, request))
            return await asyncio.to_thread(draw, fleet_map)

        # The brakes are part of the cache key, so that whoever has just set one is not told that it is off.
        return await self._answer((request, engine.scheduler.state.brakes.in_force), work)

    async def search(self, engine: Engine, request: SearchWorkloadsRequest) -> pb.SearchWorkloadsResponse:
        async def work() -> pb.SearchWorkloadsResponse:
            positions = await engine.read_state(partial(QueuePositions, engine.scheduler, request))
            return await engine.listings.search(positions, request)

        return await self._answer(request, work)
