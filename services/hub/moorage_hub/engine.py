"""Drives the hub's core with the real clock, and commits what it decides before anyone hears of it."""

import asyncio
import logging
import secrets
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from moorage.leadership.commits import Commits
from moorage.leadership.ledger_link import LedgerLink
from moorage.leadership.listings import Listings
from moorage.leadership.read_cache import Published
from moorage.leadership.sampling import sample_forever
from moorage.model.errors import MoorageError
from moorage.model.ledger import Record
from moorage.model.value import Value
from moorage.rpc.tls import Tls
from moorage.store import overload
from moorage_hub import metrics
from moorage_hub.core import accounts
from moorage_hub.core.hub import Event, Heard, Hub, Reply, TakeSample, only_asks
from moorage_hub.core.state import dispatch_of
from moorage_hub.member_link import MemberLink

log = logging.getLogger(__name__)

_RECOUNT_S = 1
# How long a call that changes a workload waits for its member to have done so.
_CONFIRM_S = 2


def _now_ms() -> int:
    return time.time_ns() // 1_000_000


class Engine:
    def __init__(
        self, stored: Sequence[Record], ledger: LedgerLink, members: Mapping[str, str], tls: Tls | None
    ) -> None:
        self._hub = Hub(stored, members, _now_ms(), secrets.token_hex())
        self.state, self.ledger = self._hub.state, ledger.stub
        self.published = Published(self.state.workloads.values(), self.state.forgotten)
        self.listings = Listings(self.state, self.published, metrics.SLOW_WATCHERS)
        self.links = {name: MemberLink(name, address, tls, self._step) for name, address in members.items()}
        self._commits = Commits(ledger, self.published, metrics.COMMIT_SECONDS, metrics.count)
        self._timer: asyncio.TimerHandle | None = None
        self._wake_at_ms: int | None = None
        self._fault: asyncio.Queue[Exception] = asyncio.Queue()

    def __str__(self) -> str:
        return f"{len(self.links)} members and {len(self.state.workloads)} workloads"

    def set_writable(self, writable: bool) -> None:
        """Nothing is needed, as no member hears of a choice that is not in the ledger."""

    async def run(self) -> None:
        """A fault in a step ends this, as the state may be half changed. A restart resumes from the ledger."""
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._commits.run())
                group.create_task(sample_forever(lambda period_ms: self._step(TakeSample(period_ms))))
                for link in self.links.values():
                    group.create_task(link.run())
                    group.create_task(self._recount_forever(link))
                self._step()
                raise await self._fault.get()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            if self._timer:
                self._timer.cancel()

    def has_answered(self, request_id: str) -> bool:
        return self._hub.receipts.has(request_id)

    def check_room(self, request_id: str, workloads: Sequence[overload.Named]) -> None:
        receipts = self._hub.receipts
        if workloads and not receipts.has(request_id):
            overload.check(
                self.state, workloads, overload.Load(0, self._commits.unstored, receipts.lasting_bytes(_now_ms()))
            )

    async def call(self, event: Event) -> Value:
        [reply] = self._step(event)
        await self.stored()
        if isinstance(reply, MoorageError):
            raise reply
        assert reply is not None
        return reply

    async def stored(self) -> None:
        await self._commits.settled.wait()

    async def confirmed(self, uid: str) -> None:
        """Lets the caller's next read show what it asked for, if the member is quick."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_CONFIRM_S):
                while (workload := self.published.by_uid.get(uid)) and not workload.status.unreachable_since_ms:
                    if dispatch_of(workload).confirmed == dispatch_of(workload).edition:
                        return
                    await self.published.wait_past(self.published.revision)

    def _step(self, *events: Event) -> list[Reply]:
        try:
            replies, journal, requests, wake_at_ms = self._hub.step(events, _now_ms())
        except Exception as fault:
            self._fault.put_nowait(fault)
            raise
        # An arrival is stored together with the choice of its member.
        self._commits.add(journal, more_to_come=bool(self.state.unplaced) and all(map(only_asks, requests.values())))
        for name, request in requests.items():
            self.links[name].send(request, None if only_asks(request) else self._commits.settled)
        if wake_at_ms is not None and (self._wake_at_ms is None or wake_at_ms < self._wake_at_ms):
            if self._timer:
                self._timer.cancel()
            self._wake_at_ms = wake_at_ms
            self._timer = asyncio.get_running_loop().call_later((wake_at_ms + 1 - _now_ms()) / 1000, self._wake)
        return replies

    def _wake(self) -> None:
        self._wake_at_ms = None
        self._step()

    async def _recount_forever(self, link: MemberLink) -> None:
        member, trouble, recounted = self.state.members[link.name], "", None
        while True:
            more, cursor, mark = False, accounts.cursor(self.state, member), (member.stream, member.last.revision)
            try:
                if member.listed and mark != recounted:
                    page = await link.recount(cursor)
                    self._step(Heard(link.name, page))
                    more, trouble, recounted = page.more, "", None if page.more else mark
                    await self.stored()
            except MoorageError as error:
                if str(error) != trouble:
                    log.warning("a member's history cannot be read: %s", trouble := str(error))
            await asyncio.sleep(0 if more else _RECOUNT_S)
