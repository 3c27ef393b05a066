"""Commits a core's decisions in as few writes as it can, and only then shows them to readers."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from prometheus_client import Histogram

from moorage.leadership.ledger_link import LedgerLink, request_for
from moorage.leadership.read_cache import ReadCache
from moorage.model.ledger import Record
from moorage.store.journal import Journal

# How long a commit waits for a placement or an offer that is due, so that an arrival and its start share one write.
_BATCH_WAIT_S = 0.05
# A record of more objects is encoded off the event loop.
_SMALL_RECORD = 1_000


class Commits:
    def __init__(
        self, ledger: LedgerLink, read_cache: ReadCache, seconds: Histogram, count: Callable[[Record], None]
    ) -> None:
        self._ledger, self._published, self._seconds, self._count = ledger, read_cache, seconds, count
        self._uncommitted = Journal()
        self._committing = 0
        self._deferred_removals: set[str] = set()
        self._has_changes, self._batch_complete = asyncio.Event(), asyncio.Event()
        # The first is set once all decisions so far are in the ledger, and the second once the next commit is.
        self.all_committed, self._next_commit = asyncio.Event(), asyncio.Event()
        self.all_committed.set()

    @property
    def backlog_size(self) -> int:
        """How many changed workloads have yet to reach the ledger."""
        return len(self._uncommitted.workloads) + self._committing

    def add(self, journal: Journal, more_to_come: bool) -> None:
        if journal:
            self._uncommitted.defer_removals(journal, self._deferred_removals)
            self._uncommitted.extend(journal)
            self.all_committed = self._next_commit
            self._has_changes.set()
        if self._has_changes.is_set() and not more_to_come:
            self._batch_complete.set()

    async def run(self) -> None:
        """One commit is under way at a time, and all that is decided meanwhile shares the next."""
        try:
            while True:
                await self._has_changes.wait()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_BATCH_WAIT_S):
                        await self._batch_complete.wait()
                await self._commit()
        finally:
            self._ledger.close()

    async def _commit(self) -> None:
        self._has_changes.clear()
        self._batch_complete.clear()
        record, committed = self._uncommitted.record(), self._next_commit
        self._uncommitted, self._next_commit = Journal(), asyncio.Event()
        if self._deferred_removals:
            self._uncommitted.workloads, self._deferred_removals = dict.fromkeys(self._deferred_removals), set()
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
