"""A leader's calls to the ledger, each repeated until the ledger answers."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import grpc
import tenacity

from moorage.model.errors import Reason
from moorage.model.ledger import Record
from moorage.rpc import chunks
from moorage.rpc.statuses import as_moorage_errors, error_of
from moorage.rpc.streams import raise_if_cancelled
from moorage.rpc.wire import decode, fields_of, message_of
from moorage.v1 import ledger_pb2, ledger_pb2_grpc

log = logging.getLogger(__name__)

T = TypeVar("T")
_TIMEOUT_S = 120
_Commits = grpc.aio.StreamStreamCall[ledger_pb2.StreamCommitsRequest, ledger_pb2.StreamCommitsResponse]


def request_for(record: Record) -> ledger_pb2.StreamCommitsRequest:
    return message_of(ledger_pb2.StreamCommitsRequest, commit={"record": fields_of(record)})


class LedgerLink:
    def __init__(self, channel: grpc.aio.Channel, epoch: int, set_reachable: Callable[[bool], Awaitable[None]]) -> None:
        self.stub = ledger_pb2_grpc.LedgerStub(channel)
        self._set_reachable = set_reachable
        self._epoch = epoch
        self._sequence = 0
        self._commits: _Commits | None = None

    async def load(self) -> list[Record]:
        """The epoch has begun, so no earlier leader can add to what this reads."""
        return await self._with_retries(self._load)

    def close(self) -> None:
        if self._commits:
            self._commits.cancel()

    async def _load(self) -> list[Record]:
        stream = self.stub.Load(ledger_pb2.LoadRequest(in_parts=True), timeout=_TIMEOUT_S)
        return [decode(chunk.record, Record) async for chunk in chunks.joined(stream)]

    async def commit(self, request: ledger_pb2.StreamCommitsRequest) -> None:
        """Numbers the request, and returns once it is stored."""
        self._sequence += 1
        request.commit.epoch, request.commit.sequence = self._epoch, self._sequence
        try:
            await self._send(request)
        except (grpc.RpcError, TimeoutError):
            await self._with_retries(lambda: self._send(request))

    async def _send(self, request: ledger_pb2.StreamCommitsRequest) -> None:
        call, self._commits = self._commits or self.stub.StreamCommits(), None
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                # A write to a stream that has ended fails with no cause, which the read then gives.
                with suppress(asyncio.InvalidStateError):
                    await call.write(request)
                if not isinstance(await call.read(), ledger_pb2.StreamCommitsResponse):
                    raise TimeoutError
            self._commits = call
        finally:
            if self._commits is None:
                call.cancel()

    async def _with_retries(self, call: Callable[[], Awaitable[T]]) -> T:
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(is_outage),
            wait=tenacity.wait_exponential(multiplier=0.05, max=1),
            before_sleep=self._report_outage,
        )

        async def attempt() -> T:
            raise_if_cancelled()
            return await call()

        with as_moorage_errors():
            response: T = await retrying(attempt)
        await self._set_reachable(True)
        return response

    async def _report_outage(self, attempt: tenacity.RetryCallState) -> None:
        if attempt.attempt_number == 5:
            log.warning("the ledger cannot be reached, so nothing starts or stops")
        await self._set_reachable(False)


def is_outage(error: BaseException) -> bool:
    if not isinstance(error, grpc.RpcError):
        return isinstance(error, TimeoutError)
    return error_of(error).reason == Reason.UNAVAILABLE
