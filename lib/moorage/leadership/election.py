"""Leader election for one replica: it stands by, leads once it has the lease, and stands by again if it loses it."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from functools import partial
from typing import Any, Generic, TypeVar
from uuid import uuid4

import grpc

from moorage.leadership.engine import BaseEngine
from moorage.leadership.lease import Lease
from moorage.leadership.ledger_link import LedgerLink
from moorage.leadership.proxy import LeaderProxy, was_proxied
from moorage.leadership.term import Term
from moorage.model.errors import MoorageError, Reason
from moorage.model.ledger import Record
from moorage.rpc.calls import Context
from moorage.rpc.channels import channel
from moorage.rpc.serving import SetHealth
from moorage.rpc.tls import Tls
from moorage.v1.ledger_pb2 import LeadResponse

log = logging.getLogger(__name__)

# How long a standby keeps a call while leaders change.
_TAKEOVER_S = 15
_RETRY_S = 0.1
_DEPOSED = (Reason.STALE_EPOCH, Reason.COMMIT_OUT_OF_STEP, Reason.SUPERSEDED)


E = TypeVar("E", bound=BaseEngine)
# Makes an engine of what the ledger has stored. It may take long, and runs on a thread of its own.
Start = Callable[[list[Record], LedgerLink], E]
# Gets the engine when this replica starts to lead, and None when it stops.
OnEngine = Callable[[E | None], None]


class Leadership(Generic[E]):
    def __init__(
        self, name: str, ledger: str, address: str, tls: Tls | None, listener: str, on_engine: OnEngine[E]
    ) -> None:
        self._name, self._listener, self._on_engine = name, listener or address, on_engine
        self._ledger, self._address, self._tls = ledger, address, tls
        self._engine: E | None = None
        self._lease: Lease | None = None
        self._proxy: LeaderProxy | None = None
        # The epoch of the last known leader, which may be this replica.
        self._epoch = 0
        self._term = Term()
        self._ledger_reachable = self._writable = False

    def _not_ready(self) -> MoorageError:
        return MoorageError(Reason.UNAVAILABLE, f"{self._name} is waiting for the ledger. Try again.")

    def engine(self, writing: bool = False) -> E:
        """The leader's engine. `writing` also needs a certain lease, without which even a read could be out of date."""
        if not (self._engine and self._lease) or (writing and not (self._ledger_reachable and self._lease.is_certain)):
            raise self._not_ready()
        return self._engine

    async def run(self, set_health: SetHealth, start: Start[E]) -> None:
        async with channel(self._ledger, self._tls) as ledger:
            lease = self._lease = Lease(ledger, self._address, self._listener)
            try:
                while True:
                    await lease.acquire(partial(self._stand_by, set_health))
                    try:
                        await self._set_leader(lease.epoch)
                        await self._lead(lease, ledger, start, set_health)
                    except MoorageError as error:
                        if error.reason not in _DEPOSED:
                            raise
                        log.warning("%s no longer leads: %s", self._name, error)
                    finally:
                        await self._set_leader(lease.epoch)
                        await lease.release()
            finally:
                await self._set_leader(0)

    async def _set_leader(self, epoch: int, engine: E | None = None, leader: str = "") -> None:
        proxy, term = self._proxy, self._term
        self._epoch, self._engine, self._term = epoch, engine, Term()
        self._proxy = LeaderProxy(leader, self._tls) if leader else None
        self._on_engine(engine)
        term.end()
        if proxy:
            await proxy.close()

    async def _stand_by(self, set_health: SetHealth, response: LeadResponse | None) -> None:
        if response and response.leader_epoch != self._epoch:
            leader = response.leader_address
            log.info("%s stands by", self._name, extra={"leader": leader, "epoch": response.leader_epoch})
            await self._set_leader(response.leader_epoch, leader="" if leader == self._address else leader)
        await set_health(bool(response and self._proxy))

    async def _lead(self, lease: Lease, to_ledger: grpc.aio.Channel, start: Start[E], set_health: SetHealth) -> None:
        async def update_writable(ledger_reachable: bool | None = None) -> None:
            self._ledger_reachable = self._ledger_reachable if ledger_reachable is None else ledger_reachable
            writable = bool(self._engine) and self._ledger_reachable and lease.is_certain
            if self._engine and writable != self._writable:
                self._writable = writable
                self._engine.set_writable(writable)
                await set_health(writable)

        self._writable, ledger = False, LedgerLink(to_ledger, lease.epoch, update_writable)

        async def run_engine() -> None:
            engine = await asyncio.to_thread(start, await ledger.load(), ledger)
            log.info("%s leads, with %s", self._name, engine, extra={"epoch": lease.epoch})
            await self._set_leader(lease.epoch, engine)
            await update_writable(True)
            await engine.run()

        # Not a TaskGroup, which drops a cancellation that comes together with a failure.
        tasks = asyncio.create_task(lease.keep_renewing(update_writable)), asyncio.create_task(run_engine())
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        done.pop().result()

    async def answer(self, method: str, serve_locally: Callable[[], Any], request: Any, context: Context) -> object:
        """Serves a call here if this replica leads, or else proxies it to whichever leads in the next seconds."""
        give_up_at, error = time.monotonic() + _TAKEOVER_S, self._not_ready()
        while self._engine is None:
            if not self._epoch or time.monotonic() > give_up_at or was_proxied(context):
                if self._proxy:
                    log.warning("a call could not be passed on, so check the leader's --advertise: %s", error)
                raise error
            if not getattr(request, "request_id", True):
                # A request id makes it safe to send the call to one leader and then to the next.
                request.request_id = str(uuid4())
            try:
                if self._proxy:
                    async with self._term.until_ended():
                        return await self._proxy.call(method, request, context)
            except MoorageError as failure:
                if failure.reason != Reason.UNAVAILABLE:
                    raise
                error = MoorageError(Reason.UNAVAILABLE, f"this replica stands by, and its leader fails: {failure}")
            await asyncio.sleep(_RETRY_S)
        async with self._term.until_ended():
            return await serve_locally()

    async def stream(
        self, method: str, serve_locally: Callable[[], Any], request: object, context: Context
    ) -> AsyncIterator[object]:
        """Serves or proxies a stream. It ends when the leader changes, and its caller then opens another."""
        term, proxy = self._term, self._proxy
        if not (self._engine or (proxy and not was_proxied(context))):
            raise self._not_ready()
        responses: Any = proxy.stream(method, request, context) if proxy else serve_locally()
        async with aclosing(responses):
            while True:
                async with term.until_ended():
                    response = await anext(responses, None)
                if response is None:
                    return
                yield response
