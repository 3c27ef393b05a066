"""Keeps the forecasts of waiting workloads fresh, beside the cycle. Its failures stop no decision."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

import grpc

from moorage.leadership.forecast_cache import ForecastCache
from moorage.leadership.ledger_link import LedgerLink
from moorage.model.forecasts import awaits_start
from moorage.model.workload import Interval, StartForecast, WorkloadSpec, WorkloadState
from moorage.rpc.statuses import error_of
from moorage.rpc.streams import raise_if_cancelled
from moorage.rpc.wire import decode
from moorage.store.journal import Journal
from moorage.v1 import ledger_pb2
from moorage_admission import metrics
from moorage_admission.core.forecast.outlook import Outlook, outlook_of
from moorage_admission.core.forecast.published import last_alike_in_line
from moorage_admission.core.forecast.run_history import RunHistory
from moorage_admission.core.forecast.score import Scorer
from moorage_admission.core.state.state import State
from moorage_admission.estimator import Estimator

log = logging.getLogger(__name__)

# Runs a function between two steps, and gives its result.
BetweenSteps = Callable[[Callable[[], Any]], Awaitable[Any]]

# Most arrivals start within this time, and need no forecast.
_SETTLE_S = 0.2
# The pause after a round grows with the CPU time that the round took from admission's own process, and with the line.
_SHORTEST_PAUSE_S, _PAUSE_PER_OWN_COST, _PAUSE_PER_FORECAST_S, _LONGEST_PAUSE_S = 0.3, 10, 0.0004, 5
# No pause lets a forecast grow older than this. One is read until the end of the round after its own.
_OLDEST_S = 8
# While more workloads than this change in the settling time, a forecast would be out of date before it was made.
_BUSY_CHANGES = 20
# Runs grow older even if nothing changes.
_REFRESH_S = 30
_RETRY_S = 10
_PUBLISHED_AT_ONCE = 200
# A restart learns from the runs in so many of the ledger's latest history entries.
_REFILL_ENTRIES, _PAGE, _READ_S = 100_000, 500, 30
_LAST_SEQUENCE = 2**62
_LONGEST_FOR_HUB_S, _LONGEST_FOR_DRY_RUN_S = 5, 20


async def _latest_intervals(ledger: LedgerLink) -> list[Interval]:
    """Oldest first."""

    async def page_after(sequence: int) -> ledger_pb2.ListHistoryResponse:
        request = ledger_pb2.ListHistoryRequest(page_size=_PAGE, after_sequence=sequence, with_intervals=True)
        page: ledger_pb2.ListHistoryResponse = await ledger.stub.ListHistory(request, timeout=_READ_S)
        return page

    last = (await page_after(_LAST_SEQUENCE)).sequence
    sequence, found = max(0, last - _REFILL_ENTRIES), dict[tuple[str, int, int], Interval]()
    while sequence < last:
        page = await page_after(sequence)
        found |= {(each.uid, each.attempt, each.part): decode(each, Interval) for each in page.intervals}
        sequence = page.sequence if page.entries else last
    return sorted(found.values(), key=lambda each: each.start_at_ms)


def _longest_pause_s(round_s: float) -> float:
    return min(_LONGEST_PAUSE_S, _OLDEST_S - 2 * round_s)


def pause_s(round_s: float, own_cost_s: float, forecasts: int) -> float:
    """Even in another process, a round slows the decisions that are made during it. So most must fall between two."""
    wanted_s = max(own_cost_s * _PAUSE_PER_OWN_COST, forecasts * _PAUSE_PER_FORECAST_S)
    return max(_SHORTEST_PAUSE_S, min(wanted_s, _longest_pause_s(round_s)))


class Forecaster:
    def __init__(self, state: State, cache: ForecastCache, ledger: LedgerLink, between_steps: BetweenSteps) -> None:
        self._state, self._cache, self._ledger, self._between_steps = state, cache, ledger, between_steps
        self._history, self._estimator = RunHistory(), Estimator()
        self.scorer = Scorer(state.notes, state.now_ms, self._history.calibration)
        self._began_at_ms = state.now_ms
        self._unfinished_then = {uid for uid, each in state.workloads.items() if not each.status.state.finished}
        self._waiting = {uid for uid, each in state.workloads.items() if awaits_start(each.status)}
        self._changed = asyncio.Event()
        self._changed.set()
        self._last_round_s = 0.0
        self._workloads_changed = 0

    def observe(self, journal: Journal) -> None:
        """Call it after each step, before the journal is committed."""
        if not (journal.workloads or journal.config or journal.nodes):
            return
        self._workloads_changed += len(journal.workloads)
        self._history.observe(journal, self._state.now_ms)
        self.scorer.observe(journal)
        for uid, workload in journal.workloads.items():
            if workload and awaits_start(workload.status):
                self._waiting.add(uid)
            else:
                self._waiting.discard(uid)
        if self._has_work() or self._cache:
            self._changed.set()

    def _has_work(self) -> bool:
        """Nobody can tell when a pause will end, or what Kueue will do."""
        state = self._state
        return bool(self._waiting or len(state.backlog)) and not (state.shadow or state.brakes.admissions_paused)

    async def run(self) -> None:
        with closing(self._estimator):
            await self._refill()
            paused_s = 0.0
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_REFRESH_S if self._has_work() else None):
                        await self._changed.wait()
                await self._let_changes_settle(_longest_pause_s(self._last_round_s) - paused_s)
                self._changed.clear()
                await asyncio.sleep(paused_s := await self._refresh())

    async def _let_changes_settle(self, at_most_s: float) -> None:
        until_s = time.monotonic() + at_most_s
        while True:
            self._workloads_changed = 0
            await asyncio.sleep(_SETTLE_S)
            if self._workloads_changed <= _BUSY_CHANGES or time.monotonic() >= until_s:
                return

    async def _refill(self) -> None:
        while True:
            try:
                intervals = await _latest_intervals(self._ledger)
                break
            except grpc.RpcError as failure:
                raise_if_cancelled()
                log.warning("forecasts wait for the ledger's history: %s", error_of(failure))
                await asyncio.sleep(_RETRY_S)
        # The others are observed as they end.
        if earlier := [each for each in intervals if each.start_at_ms < self._began_at_ms]:
            await self._between_steps(partial(self._history.refill, earlier, self._unfinished_then))
        self._unfinished_then = set()

    async def _refresh(self) -> float:
        """Returns how long to pause."""
        if not self._has_work():
            await self._publish({})
            self._last_round_s = 0
            return 0
        began_s = time.monotonic()
        forecasts = await self._estimate(partial(outlook_of, self._state, self._history))
        await self._publish(forecasts or {})
        self._last_round_s = time.monotonic() - began_s
        if forecasts is None:
            self._changed.set()
            return _RETRY_S
        metrics.FORECAST_SECONDS.observe(self._last_round_s)
        return pause_s(self._last_round_s, self._estimator.own_cost_s, len(forecasts))

    async def _estimate(
        self, copy: Callable[[], Outlook], only: Collection[str] | None = None
    ) -> dict[str, StartForecast] | None:
        """None if it fails."""
        try:
            return await self._estimator.estimate(await self._between_steps(copy), only)
        except Exception:
            log.exception("forecasts could not be made")
            metrics.FORECAST_FAILURES.inc()
            return None

    async def _publish(self, forecasts: dict[str, StartForecast]) -> None:
        """Decisions go on meanwhile, so each workload is looked up as it is by now."""
        for number, uid in enumerate([*self._cache.without(forecasts), *forecasts], 1):
            workload = self._state.workloads.get(uid)
            if workload and workload.status.state in (WorkloadState.PENDING, WorkloadState.CLAIMED):
                self._cache.put(uid, forecasts.get(uid))
                self.scorer.note(workload, forecasts.get(uid))
            else:
                self._cache.forget(uid)
            if number % _PUBLISHED_AT_ONCE == 0:
                await asyncio.sleep(0.001)

    async def in_dry_run(self, state: State, uids: Collection[str]) -> dict[str, StartForecast]:
        """`state` is a dry run's copy."""
        if state.brakes.admissions_paused or self._state.shadow:
            return {}
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_FOR_DRY_RUN_S):
                return await self._estimate(partial(outlook_of, state, self._history), uids) or {}
        return {}

    async def if_submitted(self, specs: Sequence[WorkloadSpec]) -> dict[str, StartForecast]:
        """For a hub's questions. Where a forecast takes too long, each gets that of the last one like it in line."""

        def copy() -> Outlook:
            return outlook_of(self._state, self._history).with_hypothetical(specs)

        # The estimate may have to wait for a round to end, and then takes about as long as one.
        if 2 * self._last_round_s < _LONGEST_FOR_HUB_S:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_FOR_HUB_S):
                    return await self._estimate(copy, [each.uid for each in specs]) or {}
        last_alike: dict[str, str] = await self._between_steps(partial(last_alike_in_line, self._state, specs))
        return {uid: found for uid, alike in last_alike.items() if (found := self._cache.by_uid.get(alike))}
