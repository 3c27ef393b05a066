"""Answers a dry run, on a placement stream of its own and off the event loop."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

import grpc

from moorage.model.admission import ApplyRequest
from moorage.model.errors import MoorageError, Reason
from moorage.model.placement import ProposeResponse
from moorage.rpc.statuses import error_of
from moorage.rpc.wire import decode, encode
from moorage.v1 import placement_pb2, placement_pb2_grpc
from moorage_admission.core.queries.dry_run import DryRun, Snapshot

T = TypeVar("T")
_Copy = Callable[[], Awaitable[Snapshot]]

_TIMEOUT_S = 300


class DryRuns:
    def __init__(self, placement: grpc.aio.Channel) -> None:
        self._stub = placement_pb2_grpc.PlacementStub(placement)
        # Each holds a copy of the whole state.
        self._one_at_a_time = asyncio.Lock()

    async def play(self, copy: _Copy, request: ApplyRequest, now_ms: int, read: Callable[[DryRun], T]) -> T:
        async with self._one_at_a_time:
            dry_run = await asyncio.to_thread(DryRun, await copy(), request, now_ms)
            call = self._stub.Propose(timeout=_TIMEOUT_S)
            try:
                while any(proposal.requests for proposal in dry_run.proposals):
                    for proposal in dry_run.proposals:
                        await call.write(encode(proposal, placement_pb2.ProposeRequest))
                    response = await call.read()
                    if not isinstance(response, placement_pb2.ProposeResponse):
                        raise MoorageError(Reason.UNAVAILABLE, "placement ended the stream.")
                    await asyncio.to_thread(dry_run.answer, decode(response, ProposeResponse))
            except grpc.RpcError as failure:
                raise error_of(failure) from None
            finally:
                call.cancel()
            return await asyncio.to_thread(read, dry_run)
