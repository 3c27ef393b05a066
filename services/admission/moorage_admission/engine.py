"""Drives the core with the real clock, and commits what it decides before anyone hears of it."""

import asyncio
import time
from collections.abc import Sequence

import grpc

from moorage.model.admission import ApplyRequest, ApplyResponse
from moorage.model.errors import MoorageError
from moorage.model.ledger import Record
from moorage.model.value import Value
from moorage_admission import metrics
from moorage_admission.core.journal import Journal
from moorage_admission.core.scheduler import Event, Reply, Scheduler
from moorage_admission.dry_runs import DryRuns
from moorage_admission.ledger_link import LedgerLink
from moorage_admission.placement_link import PlacementLink
from moorage_admission.published import Published


def _now_ms() -> int:
    return time.time_ns() // 1_000_000


class Engine:
    def __init__(self, stored: Sequence[Record], ledger: LedgerLink, placement: grpc.aio.Channel) -> None:
        self.scheduler = Scheduler(stored, _now_ms())
        self.published = Published(
            (each for record in stored for each in record.workloads), self.scheduler.state.forgotten
        )
        self._ledger = ledger
        self._placement = PlacementLink(placement, self.post)
        self._dry_runs = DryRuns(placement)
        self._uncommitted = Journal()
        self._has_work = asyncio.Event()
        # Set when all that has been decided so far is in the ledger, and when the next commit will be.
        self._settled = asyncio.Event()
        self._settled.set()
        self._next_commit = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._fault: Exception | None = None
        metrics.follow(self.scheduler.state)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._placement.run())
                group.create_task(self._commit_forever())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            if self._timer:
                self._timer.cancel()

    def post(self, event: Event) -> None:
        self._step([event])

    def catch_up(self) -> None:
        """Brings the core's clock to the present, for a reader of what changes with time alone."""
        self._step([])

    async def call(self, event: Event) -> Value:
        [reply] = self._step([event])
        await self.settled()
        if isinstance(reply, MoorageError):
            raise reply
        assert reply is not None
        return reply

    async def rehearse(self, request: ApplyRequest) -> ApplyResponse:
        return await self._dry_runs.run(self.scheduler, request, _now_ms())

    async def settled(self) -> None:
        await self._settled.wait()

    def _step(self, events: list[Event]) -> list[Reply]:
        try:
            with metrics.STEP_SECONDS.time():
                outcome = self.scheduler.step(events, _now_ms())
        except Exception as fault:
            # The state may be half changed. Stopping before it is committed lets a restart resume from the ledger.
            self._fault = fault
            self._has_work.set()
            raise
        for proposal in outcome.proposals:
            self._placement.send(proposal)
        if outcome.journal:
            self._uncommitted.extend(outcome.journal)
            self._settled = self._next_commit
            self._has_work.set()
        self._wake_at(outcome.wake_at_ms)
        return outcome.replies

    def _wake_at(self, at_ms: int | None) -> None:
        if self._timer:
            self._timer.cancel()
        if at_ms is not None:
            self._timer = asyncio.get_running_loop().call_later((at_ms + 1 - _now_ms()) / 1000, self._step, [])

    async def _commit_forever(self) -> None:
        """One commit is under way at a time, and all that is decided meanwhile shares the next."""
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            if self._fault:
                raise self._fault
            record, committed = self._uncommitted.record(), self._next_commit
            self._uncommitted, self._next_commit = Journal(), asyncio.Event()
            with metrics.COMMIT_SECONDS.time():
                await self._ledger.commit(record)
            self.published.update(record.workloads, record.removed_workloads)
            metrics.count(record)
            committed.set()
