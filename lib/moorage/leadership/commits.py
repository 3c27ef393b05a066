"""Commits what a core decides, in as few writes as it can, and only then lets anyone hear of it."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from prometheus_client import Histogram

from moorage.leadership.ledger_link import LedgerLink, request_for
from moorage.leadership.read_cache import Published
from moorage.model.ledger import Record
from moorage.store.journal import Journal

# How long a commit waits for news that is on its way, so that an arrival and its admission are stored once.
_NEWS_WAIT_S = 0.05
# A record of more objects is encoded off the event loop.
_SMALL_RECORD = 1_000


class Commits:
    def __init__(
        self, ledger: LedgerLink, published: Published, seconds: Histogram, count: Callable[[Record], None]
    ) -> None:
        self._ledger, self._published, self._seconds, self._count = ledger, published, seconds, count
        self._uncommitted = Journal()
        self._committing = 0
        self._put_off: set[str] = set()
        self._has_changes, self._worth_committing = asyncio.Event(), asyncio.Event()
        # Set when all that has been decided so far is in the ledger, and when the next commit will be.
        self.settled, self._next_commit = asyncio.Event(), asyncio.Event()
        self.settled.set()

    @property
    def unstored(self) -> int:
        """The workloads that have yet to reach the ledger."""
        return len(self._uncommitted.workloads) + self._committing

    def add(self, journal: Journal, more_to_come: bool) -> None:
        if journal:
            self._uncommitted.put_off_removals(journal, self._put_off)
            self._uncommitted.extend(journal)
            self.settled = self._next_commit
            self._has_changes.set()
        if self._has_changes.is_set() and not more_to_come:
            self._worth_committing.set()

    async def run(self) -> None:
        """One commit is under way at a time, and all that is decided meanwhile shares the next."""
        try:
            while True:
                await self._has_changes.wait()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_NEWS_WAIT_S):
                        await self._worth_committing.wait()
                await self._commit()
        finally:
            self._ledger.close()

    async def _commit(self) -> None:
        self._has_changes.clear()
        self._worth_committing.clear()
        record, committed = self._uncommitted.record(), self._next_commit
        self._uncommitted, self._next_commit = Journal(), asyncio.Event()
        if self._put_off:
            self._uncommitted.workloads, self._put_off = dict.fromkeys(self._put_off), set()
            self._has_changes.set()
        self._committing = len(record.workloads)
        with self._seconds.time():
            large = len(record.nodes) + len(record.workloads) > _SMALL_RECORD
            message = await asyncio.to_thread(request_for, record) if large else request_for(record)
            await self._ledger.commit(message)
        self._committing = 0
        self._published.update(record.workloads, record.removed_workloads, message.commit.record.workloads)
        self._count(record)
        committed.set()
