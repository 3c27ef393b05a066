"""Drives the hub's core with the real clock, and commits its decisions before any member or client is told of them."""

import asyncio
import logging
import secrets
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from moorage.leadership.commits import Commits
from moorage.leadership.ledger_link import LedgerLink
from moorage.leadership.listings import Listings
from moorage.leadership.read_cache import ReadCache
from moorage.leadership.sampling import sample_forever
from moorage.model.errors import MoorageError
from moorage.model.ledger import Record
from moorage.model.value import Value
from moorage.rpc.tls import Tls
from moorage.store import overload
from moorage_hub import metrics
from moorage_hub.core import accounting
from moorage_hub.core.hub import Event, Heard, Hub, Reply, TakeSample, is_read_only
from moorage_hub.core.state import dispatch_of
from moorage_hub.member_link import MemberLink

log = logging.getLogger(__name__)

_REPLICATE_EVERY_S = 1
_CONFIRM_TIMEOUT_S = 2


def _now_ms() -> int:
    return time.time_ns() // 1_000_000


class Engine:
    def __init__(
        self, stored: Sequence[Record], ledger: LedgerLink, members: Mapping[str, str], tls: Tls | None
    ) -> None:
        self._hub = Hub(stored, members, _now_ms(), secrets.token_hex())
        self.state, self.ledger = self._hub.state, ledger.stub
        self.read_cache = ReadCache(self.state.workloads.values(), self.state.forgotten)
        self.listings = Listings(self.state, self.read_cache, metrics.SLOW_WATCHERS)
        self.links = {name: MemberLink(name, address, tls, self._step) for name, address in members.items()}
        self._commits = Commits(ledger, self.read_cache, metrics.COMMIT_SECONDS, metrics.count)
        self._timer: asyncio.TimerHandle | None = None
        self._wake_at_ms: int | None = None
        self._fault: asyncio.Queue[Exception] = asyncio.Queue()

    def __str__(self) -> str:
        return f"{len(self.links)} members and {len(self.state.workloads)} workloads"

    def set_writable(self, writable: bool) -> None:
        """The hub needs no pause, as no member is told of a decision that is not in the ledger."""

    async def run(self) -> None:
        """A fault in a step ends this, as the state may be half changed. A restart resumes from the ledger."""
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._commits.run())
                group.create_task(sample_forever(lambda period_ms: self._step(TakeSample(period_ms))))
                for link in self.links.values():
                    group.create_task(link.run())
                    group.create_task(self._replicate_history_forever(link))
                self._step()
                raise await self._fault.get()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            if self._timer:
                self._timer.cancel()

    def has_answered(self, request_id: str) -> bool:
        return self._hub.idempotency.has(request_id)

    def check_overload(self, request_id: str, workloads: Sequence[overload.SpecIdentity]) -> None:
        idempotency = self._hub.idempotency
        if workloads and not idempotency.has(request_id):
            load = overload.Load(0, self._commits.backlog_size, idempotency.lasting_bytes(_now_ms()))
            overload.check(self.state, workloads, load)

    async def call(self, event: Event) -> Value:
        [reply] = self._step(event)
        await self.committed()
        if isinstance(reply, MoorageError):
            raise reply
        assert reply is not None
        return reply

    async def committed(self) -> None:
        await self._commits.all_committed.wait()

    async def confirmed(self, uid: str) -> None:
        """Waits briefly for the member to confirm a change, so that the caller's next read shows it."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_CONFIRM_TIMEOUT_S):
                while (workload := self.read_cache.by_uid.get(uid)) and not workload.status.unreachable_since_ms:
                    if dispatch_of(workload).confirmed == dispatch_of(workload).edition:
                        return
                    await self.read_cache.wait_past(self.read_cache.revision)

    def _step(self, *events: Event) -> list[Reply]:
        try:
            replies, journal, requests, wake_at_ms = self._hub.step(events, _now_ms())
        except Exception as fault:
            self._fault.put_nowait(fault)
            raise
        # Delay the commit while offers are awaited, so that an arrival is stored together with its dispatch.
        awaits_offers = bool(self.state.undispatched) and all(map(is_read_only, requests.values()))
        self._commits.add(journal, more_to_come=awaits_offers)
        for name, request in requests.items():
            self.links[name].send(request, None if is_read_only(request) else self._commits.all_committed)
        if wake_at_ms is not None and (self._wake_at_ms is None or wake_at_ms < self._wake_at_ms):
            if self._timer:
                self._timer.cancel()
            self._wake_at_ms = wake_at_ms
            self._timer = asyncio.get_running_loop().call_later((wake_at_ms + 1 - _now_ms()) / 1000, self._wake)
        return replies

    def _wake(self) -> None:
        self._wake_at_ms = None
        self._step()

    async def _replicate_history_forever(self, link: MemberLink) -> None:
        member, trouble, replicated_version = self.state.members[link.name], "", None
        while True:
            more, version = False, (member.stream, member.last_response.revision)
            try:
                if member.in_sync and version != replicated_version:
                    page = await link.read_history(accounting.cursor(self.state, member))
                    self._step(Heard(link.name, page))
                    more, trouble, replicated_version = page.more, "", None if page.more else version
                    await self.committed()
            except MoorageError as error:
                if str(error) != trouble:
                    log.warning("a member's history cannot be read: %s", trouble := str(error))
            await asyncio.sleep(0 if more else _REPLICATE_EVERY_S)
