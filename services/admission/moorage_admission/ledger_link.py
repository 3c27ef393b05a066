"""Admission's calls to the ledger, each repeated until the ledger answers."""

import logging
import os
import socket
from collections.abc import Awaitable, Callable
from typing import TypeVar

import grpc
import tenacity

from moorage import parts
from moorage.model.errors import Reason
from moorage.model.ledger import Record
from moorage.statuses import error_of
from moorage.v1 import ledger_pb2, ledger_pb2_grpc
from moorage.wire import decode

log = logging.getLogger(__name__)

T = TypeVar("T")
_TIMEOUT_S = 120


class LedgerLink:
    def __init__(self, channel: grpc.aio.Channel, set_reachable: Callable[[bool], Awaitable[None]]) -> None:
        self._stub = ledger_pb2_grpc.LedgerStub(channel)
        self._set_reachable = set_reachable
        self._epoch = 0
        self._sequence = 0

    async def lead(self) -> list[Record]:
        """Becomes the writer, and only then reads the state, so that no earlier leader can add to it."""
        request = ledger_pb2.LeadRequest(holder=f"{socket.gethostname()}/{os.getpid()}")
        self._epoch = (await self._patiently(lambda: self._stub.Lead(request, timeout=_TIMEOUT_S))).epoch
        return await self._patiently(self._load)

    async def _load(self) -> list[Record]:
        chunks = self._stub.Load(ledger_pb2.LoadRequest(in_parts=True), timeout=_TIMEOUT_S)
        return [decode(chunk.record, Record) async for chunk in parts.joined(chunks)]

    async def commit(self, record: ledger_pb2.Record) -> None:
        self._sequence += 1
        request = ledger_pb2.CommitRequest(epoch=self._epoch, sequence=self._sequence, record=record)
        await self._patiently(lambda: self._stub.Commit(request, timeout=_TIMEOUT_S))

    async def _patiently(self, call: Callable[[], Awaitable[T]]) -> T:
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(_is_outage),
            wait=tenacity.wait_exponential(multiplier=0.05, max=1),
            before_sleep=self._report_outage,
        )

        async def attempt() -> T:
            return await call()

        try:
            response: T = await retrying(attempt)
        except grpc.RpcError as failure:
            raise error_of(failure) from None
        await self._set_reachable(True)
        return response

    async def _report_outage(self, attempt: tenacity.RetryCallState) -> None:
        if attempt.attempt_number == 5:
            log.warning("the ledger cannot be reached, so nothing starts or stops")
        await self._set_reachable(False)


def _is_outage(error: BaseException) -> bool:
    return isinstance(error, grpc.RpcError) and error_of(error).reason == Reason.UNAVAILABLE
