"""Acquires the leader's lease from the ledger, and renews it."""

import asyncio
import logging
import secrets
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import grpc

from moorage.leadership.ledger_link import is_outage
from moorage.rpc.statuses import error_of
from moorage.rpc.streams import raise_if_cancelled
from moorage.v1 import ledger_pb2, ledger_pb2_grpc

log = logging.getLogger(__name__)

LEASE_S = 5
_RENEW_S, _RETRY_S, _ASK_S = 1, 0.1, 0.25
_RELEASE_S = 1


class Lease:
    def __init__(self, ledger: grpc.aio.Channel, address: str, listener: str) -> None:
        self._stub = ledger_pb2_grpc.LedgerStub(ledger)
        # Only one process of a host can listen on an address, so a restart need not wait for its own old lease.
        holder = f"{socket.gethostname()}/{listener or secrets.token_hex(4)}"
        self._request = ledger_pb2.LeadRequest(holder=holder, lease_ms=LEASE_S * 1000, address=address)
        self.epoch = 0
        self._until = 0.0

    @property
    def is_certain(self) -> bool:
        """The lease is timed from before its request was sent, so it ends here no later than in the ledger."""
        return time.monotonic() < self._until

    async def acquire(self, on_standby: Callable[[ledger_pb2.LeadResponse | None], Awaitable[None]]) -> None:
        """Waits for the lease. Meanwhile `on_standby` is told who leads, or None while the ledger is unreachable."""
        failures = 0
        while True:
            began, response = time.monotonic(), None
            try:
                response, failures = await self._stub.Lead(self._request, timeout=LEASE_S), 0
            except grpc.RpcError as failure:
                raise_if_cancelled()
                if not is_outage(failure):
                    raise error_of(failure, "--ledger") from None
                if (failures := failures + 1) == 10:
                    log.warning("the ledger cannot be reached, and this service keeps trying")
            if response and response.epoch:
                self.epoch, self._until = response.epoch, began + LEASE_S
                return
            await on_standby(response)
            await asyncio.sleep(_ASK_S if response else _RETRY_S)

    async def keep_renewing(self, on_change: Callable[[], Awaitable[None]]) -> None:
        """Raises STALE_EPOCH once another replica leads. Calls `on_change` whenever `is_certain` may have changed."""
        request = ledger_pb2.RenewRequest(epoch=self.epoch, lease_ms=LEASE_S * 1000)
        failures = 0
        while True:
            began, pause_s = time.monotonic(), float(_RENEW_S)
            try:
                await self._stub.Renew(request, timeout=LEASE_S / 2)
                await on_change()
                self._until, failures = began + LEASE_S, 0
            except grpc.RpcError as failure:
                raise_if_cancelled()
                if not is_outage(failure):
                    raise error_of(failure) from None
                if (failures := failures + 1) == 10:
                    log.warning("the ledger cannot be reached, so this leader's lease is running out")
                pause_s = _RETRY_S
            await on_change()
            await asyncio.sleep(pause_s)

    async def release(self) -> None:
        self._until = 0.0
        with suppress(grpc.RpcError):
            await self._stub.Renew(ledger_pb2.RenewRequest(epoch=self.epoch), timeout=_RELEASE_S)
