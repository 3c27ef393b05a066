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
from moorage_admission.reads import Reads

T = TypeVar("T")

# An answer that took longer than this is given again for some times as long, so that pages that refresh themselves
# take only a part of the interpreter.
_COSTLY_S, _KEPT_TIMES = 0.25, 10


class SlowQueries:
    def __init__(self) -> None:
        self._one_at_a_time = asyncio.Lock()
        self._kept: dict[Hashable, tuple[float, Any]] = {}

    async def _answer(self, request: Hashable, work: Callable[[], Awaitable[T]]) -> T:
        async with self._one_at_a_time:
            began = time.monotonic()
            self._kept = {key: each for key, each in self._kept.items() if each[0] > began}
            answer: T = self._kept[request][1] if request in self._kept else await work()
            if (cost_s := time.monotonic() - began) > _COSTLY_S:
                self._kept[request] = began + cost_s * _KEPT_TIMES, answer
            return answer

    async def fleet(self, engine: Engine, request: GetFleetRequest) -> pb.GetFleetResponse:
        def draw(atlas: FleetMap) -> pb.GetFleetResponse:
            response, skipped = atlas.draw(paging.skipped(request.page_token))
            token = paging.token_for(skipped) if skipped else ""
            return encode(replace(response, next_page_token=token), pb.GetFleetResponse)

        async def work() -> pb.GetFleetResponse:
            return await asyncio.to_thread(draw, await engine.look(partial(FleetMap, engine.scheduler.state, request)))

        # Whoever has just set a brake must not be told that it is off.
        return await self._answer((request, engine.scheduler.state.brakes.in_force), work)

    async def search(self, engine: Engine, request: SearchWorkloadsRequest) -> pb.SearchWorkloadsResponse:
        async def work() -> pb.SearchWorkloadsResponse:
            return await Reads(engine).found(
                await engine.look(partial(QueuePositions, engine.scheduler, request)), request
            )

        return await self._answer(request, work)
