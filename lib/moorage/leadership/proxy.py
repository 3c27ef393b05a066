"""Passes a standby's calls on to the leader, so that a client may call any replica."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import nullcontext
from functools import partial
from typing import Any

from moorage.rpc.auth import AUTHORIZATION
from moorage.rpc.calls import Context
from moorage.rpc.channels import channel
from moorage.rpc.statuses import as_moorage_errors
from moorage.rpc.streams import feeding
from moorage.rpc.tls import Tls
from moorage.v1 import admission_pb2_grpc

_PROXIED = "moorage-relayed"
_LONGEST_CALL_S = 600


def was_proxied(context: Context) -> bool:
    return any(key == _PROXIED for key, _ in tuple(context.invocation_metadata() or ()))


def _metadata(context: Context) -> tuple[tuple[str, Any], ...]:
    """The leader checks the caller's token itself."""
    return ((_PROXIED, "1"), *(each for each in tuple(context.invocation_metadata() or ()) if each[0] == AUTHORIZATION))


class LeaderProxy:
    def __init__(self, leader: str, tls: Tls | None) -> None:
        self._channel = channel(leader, tls, replica=True)
        self._stub = admission_pb2_grpc.AdmissionStub(self._channel)

    async def call(self, method: str, request: object, context: Context) -> object:
        timeout_s = min(context.time_remaining() or _LONGEST_CALL_S, _LONGEST_CALL_S)
        with as_moorage_errors():
            return await getattr(self._stub, method)(request, metadata=_metadata(context), timeout=timeout_s)

    async def stream(self, method: str, request: object, context: Context) -> AsyncIterator[object]:
        start = partial(getattr(self._stub, method), metadata=_metadata(context))
        call = start() if isinstance(request, AsyncIterable) else start(request)
        # A caller that vanishes cancels this task, possibly while it is suspended outside this generator.
        task = asyncio.current_task()
        assert task is not None
        task.add_done_callback(lambda _: call.cancel())
        with as_moorage_errors(), feeding(call, request) if isinstance(request, AsyncIterable) else nullcontext():
            async for response in call:
                yield response

    async def close(self) -> None:
        """The grace lets calls end with their own status. Closing at once would cancel them with none."""
        await self._channel.close(grace=1)
