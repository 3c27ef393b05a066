"""Keeps one Propose stream to placement open, and turns what happens on it into events."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable

import grpc

from moorage.model.placement import ProposeRequest, ProposeResponse
from moorage.model.value import replace
from moorage.rpc import chunks
from moorage.rpc.statuses import error_of
from moorage.rpc.streams import feeding, raise_if_cancelled
from moorage.rpc.wire import decode, encode
from moorage.v1 import placement_pb2, placement_pb2_grpc
from moorage_admission.core.scheduler import Event, Link, SecondResponse

log = logging.getLogger(__name__)

_RECONNECT_S = 0.2
_EVICTIONS_PER_STEP = 10
# Far above any solver limit. The timeout catches a service that is frozen with its connection alive.
_ANSWER_TIMEOUT_S = 120


class PlacementLink:
    def __init__(
        self,
        channel: grpc.aio.Channel,
        post: Callable[[Event], Awaitable[tuple[object, asyncio.Event]]],
        is_second: bool = False,
    ) -> None:
        """What `post` returns is done once the core has taken the event. Its second part is set at the commit."""
        self._is_second = is_second
        self._up, self._down = (
            (Link.SECOND_UP, Link.SECOND_DOWN) if is_second else (Link.PLACEMENT_UP, Link.PLACEMENT_DOWN)
        )
        self._channel = channel
        self._post = post
        self._outbox: asyncio.Queue[ProposeRequest] = asyncio.Queue()
        self._deadline: asyncio.Timeout | None = None

    def send(self, proposal: ProposeRequest) -> None:
        self._outbox.put_nowait(proposal)
        if proposal.requests and self._deadline and not self._deadline.expired():
            self._deadline.reschedule(asyncio.get_running_loop().time() + _ANSWER_TIMEOUT_S)

    async def run(self) -> None:
        while True:
            await self._channel.channel_ready()
            try:
                await self._run_stream()
            except grpc.RpcError as failure:
                log.warning("the stream to placement broke: %s", error_of(failure))
            except TimeoutError:
                log.warning("placement did not answer within %d s", _ANSWER_TIMEOUT_S)
            raise_if_cancelled()
            # No proposal that was meant for this stream may reach the next.
            await self._post(self._down)
            await asyncio.sleep(_RECONNECT_S)

    async def _hand_over(self, response: ProposeResponse) -> None:
        """Many evictions take long to carry out, so other events and commits get a turn between them."""
        answers = response.answers
        while len(answers) > _EVICTIONS_PER_STEP and answers[0].plan and answers[0].plan.victims:
            _, committed = await self._post(ProposeResponse(response.version, answers[:_EVICTIONS_PER_STEP], more=True))
            await committed.wait()
            answers = answers[_EVICTIONS_PER_STEP:]
        last = ProposeResponse(response.version, answers)
        self._post(SecondResponse(last) if self._is_second else last)

    async def _run_stream(self) -> None:
        outbox = self._outbox = asyncio.Queue()

        async def messages() -> AsyncIterator[placement_pb2.ProposeRequest]:
            while True:
                yield encode(replace(await outbox.get(), in_parts=True), placement_pb2.ProposeRequest)

        call = placement_pb2_grpc.PlacementStub(self._channel).Propose()
        try:
            with feeding(call, messages()):
                async with asyncio.timeout(None) as self._deadline:
                    self._post(self._up)
                    async for response in chunks.joined(call):
                        self._deadline.reschedule(None)
                        await self._hand_over(decode(response, ProposeResponse))
        finally:
            self._deadline = None
