"""One replica's part: it stands by, leads when the lease comes free, and stands by again if it loses that."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from functools import partial
from typing import Any, Generic, Protocol, TypeVar
from uuid import uuid4

import grpc

from moorage.leadership.lease import Lease
from moorage.leadership.ledger_link import LedgerLink
from moorage.leadership.proxy import Relay, was_relayed
from moorage.leadership.term import Spell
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
_DEPOSED = (Reason.STALE_EPOCH, Reason.COMMIT_OUT_OF_STEP)


class Engine(Protocol):
    """What a replica runs while it leads."""

    async def run(self) -> None: ...

    def set_writable(self, writable: bool) -> None: ...


E = TypeVar("E", bound=Engine)
# Makes an engine of what the ledger has stored. It may take long, and runs on a thread of its own.
Start = Callable[[list[Record], LedgerLink], E]


class Leadership(Generic[E]):
    def __init__(
        self, name: str, ledger: str, address: str, tls: Tls | None, listener: str, follow: Callable[[E | None], None]
    ) -> None:
        """`follow` hears of each engine, and of its end."""
        self._name, self._listener, self._follow = name, listener, follow
        self._ledger, self._address, self._tls = ledger, address, tls
        self._engine: E | None = None
        self._lease: Lease | None = None
        self._relay: Relay | None = None
        # That of the last leader known, which may be this replica.
        self._epoch = 0
        self._spell = Spell()
        self._commits_pass = self._writable = False

    def _waiting(self) -> MoorageError:
        return MoorageError(Reason.UNAVAILABLE, f"{self._name} is waiting for the ledger. Try again.")

    def engine(self, writing: bool = False) -> E:
        """Without a certain lease, even an answer that needs no commit could be out of date."""
        if not (self._engine and self._lease) or (writing and not (self._commits_pass and self._lease.is_certain)):
            raise self._waiting()
        return self._engine

    async def run(self, set_health: SetHealth, start: Start[E]) -> None:
        async with channel(self._ledger, self._tls) as ledger:
            lease = self._lease = Lease(ledger, self._address, self._listener)
            try:
                while True:
                    await lease.win(partial(self._stand_by, set_health))
                    try:
                        await self._turn_to(lease.epoch)
                        await self._lead(lease, ledger, start, set_health)
                    except MoorageError as error:
                        if error.reason not in _DEPOSED:
                            raise
                        log.warning("%s no longer leads: %s", self._name, error)
                    finally:
                        await self._turn_to(lease.epoch)
                        await lease.release()
            finally:
                await self._turn_to(0)

    async def _turn_to(self, epoch: int, engine: E | None = None, leader: str = "") -> None:
        relay, spell = self._relay, self._spell
        self._epoch, self._engine, self._spell = epoch, engine, Spell()
        self._relay = Relay(leader, self._tls) if leader else None
        self._follow(engine)
        spell.end()
        if relay:
            await relay.close()

    async def _stand_by(self, set_health: SetHealth, heard: LeadResponse | None) -> None:
        if heard and heard.leader_epoch != self._epoch:
            leader = heard.leader_address
            log.info("%s stands by", self._name, extra={"leader": leader, "epoch": heard.leader_epoch})
            await self._turn_to(heard.leader_epoch, leader="" if leader == self._address else leader)
        await set_health(bool(heard and self._relay))

    async def _lead(self, lease: Lease, to_ledger: grpc.aio.Channel, start: Start[E], set_health: SetHealth) -> None:
        async def review(commits_pass: bool | None = None) -> None:
            self._commits_pass = self._commits_pass if commits_pass is None else commits_pass
            writable = bool(self._engine) and self._commits_pass and lease.is_certain
            if self._engine and writable != self._writable:
                self._writable = writable
                self._engine.set_writable(writable)
                await set_health(writable)

        self._writable, ledger = False, LedgerLink(to_ledger, lease.epoch, review)

        async def decide() -> None:
            engine = await asyncio.to_thread(start, await ledger.load(), ledger)
            log.info("%s leads, with %s", self._name, engine, extra={"epoch": lease.epoch})
            await self._turn_to(lease.epoch, engine)
            await review(True)
            await engine.run()

        # Not a TaskGroup, which drops a cancellation that comes together with a failure.
        tasks = asyncio.create_task(lease.hold(review)), asyncio.create_task(decide())
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        done.pop().result()

    async def answer(self, method: str, here: Callable[[], Any], request: Any, context: Context) -> object:
        """From this replica if it leads, and otherwise from whichever comes to lead in the next seconds."""
        give_up_at, error = time.monotonic() + _TAKEOVER_S, self._waiting()
        while self._engine is None:
            if not self._epoch or time.monotonic() > give_up_at or was_relayed(context):
                if self._relay:
                    log.warning("a call could not be passed on, so check the leader's --advertise: %s", error)
                raise error
            if not getattr(request, "request_id", True):
                # It may be sent to one leader and then to the next.
                request.request_id = str(uuid4())
            try:
                if self._relay:
                    async with self._spell.lasting():
                        return await self._relay.call(method, request, context)
            except MoorageError as failure:
                if failure.reason != Reason.UNAVAILABLE:
                    raise
                error = MoorageError(Reason.UNAVAILABLE, f"this replica stands by, and its leader fails: {failure}")
            await asyncio.sleep(_RETRY_S)
        async with self._spell.lasting():
            return await here()

    async def stream(
        self, method: str, here: Callable[[], Any], request: object, context: Context
    ) -> AsyncIterator[object]:
        """It ends when the leader changes, and its caller opens another."""
        spell, relay = self._spell, self._relay
        if not (self._engine or (relay and not was_relayed(context))):
            raise self._waiting()
        responses: Any = relay.stream(method, request, context) if relay else here()
        async with aclosing(responses):
            while True:
                async with spell.lasting():
                    response = await anext(responses, None)
                if response is None:
                    return
                yield response
