"""Drives the core with the real clock, and commits what it decides before anyone hears of it."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import grpc

from moorage.leadership.commits import Commits
from moorage.leadership.ledger_link import LedgerLink
from moorage.leadership.read_cache import Published
from moorage.leadership.sampling import sample_forever
from moorage.model.access import Caller
from moorage.model.admission import ApplyRequest, ApplyResponse, ReportRequest, SubmitRequest
from moorage.model.errors import MoorageError, Reason
from moorage.model.federation import FederateRequest, FederateResponse
from moorage.model.ledger import Record
from moorage.model.placement import ProposeResponse
from moorage.model.value import Value
from moorage.store import authorization, overload
from moorage.store.authorization import Signed
from moorage_admission import metrics
from moorage_admission.core.events.samples import TakeSample
from moorage_admission.core.queries.dry_run import DryRun, snapshot, without_brakes
from moorage_admission.core.scheduler import Event, Link, Outcome, Scheduler
from moorage_admission.dry_runs import DryRuns
from moorage_admission.placement_link import PlacementLink
from moorage_admission.worker import Worker

T = TypeVar("T")

_FEW_PODS = 500
# In shadow mode. An outlook plays the whole backlog through, so the pause after it grows with its cost.
_OUTLOOK_S, _REST_PER_OUTLOOK = 2, 10


def _now_ms() -> int:
    return time.time_ns() // 1_000_000


def _unsigned(event: Event | None) -> Event | None:
    return event.request if isinstance(event, Signed) else event


class _Task(NamedTuple):
    event: Event | None = None
    # Runs after the step, while nothing changes the state.
    look: Callable[[], object] | None = None
    done: "asyncio.Future[Any] | None" = None
    # For a FederateRequest that the core takes.
    answer: "asyncio.Future[Any] | None" = None


class Engine:
    def __init__(self, stored: Sequence[Record], ledger: LedgerLink, placement: grpc.aio.Channel) -> None:
        self.scheduler = Scheduler(stored, _now_ms())
        self.published = Published(
            (each for record in stored for each in record.workloads), self.scheduler.state.forgotten
        )
        self._worker = Worker()
        self.ledger = ledger.stub
        self._commits = Commits(ledger, self.published, metrics.COMMIT_SECONDS, metrics.count)
        self._placement = PlacementLink(placement, self._decide)
        self._dry_runs = DryRuns(placement)
        self._inbox: list[_Task] = []
        self._has_tasks = asyncio.Event()
        # Workloads that are on their way to the core.
        self._arriving = 0
        self._for_hub: asyncio.Future[Any] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def __str__(self) -> str:
        return f"{len(self.scheduler.state.fleet.nodes)} nodes and {len(self.scheduler.state.workloads)} workloads"

    def set_writable(self, writable: bool) -> None:
        self.post(Link.LEDGER_UP if writable else Link.LEDGER_DOWN)

    @property
    def deciding(self) -> bool:
        """Whether a long step is changing the state, which only `look` may then read."""
        return self._worker.busy

    async def run(self) -> None:
        """A fault in a step ends this, as the state may be half changed. A restart resumes from the ledger."""
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._placement.run())
                group.create_task(self._step_forever())
                group.create_task(self._commits.run())
                group.create_task(self._look_ahead_forever())
                group.create_task(sample_forever(lambda period_ms: self.post(TakeSample(period_ms))))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            self._worker.close()
            if self._timer:
                self._timer.cancel()

    def post(self, event: Event) -> None:
        self._add(_Task(event))

    def check_room(self, request_id: str, workloads: Sequence[overload.Named]) -> None:
        """Raises if these workloads would overload admission."""
        receipts = self.scheduler.receipts
        if workloads and not receipts.has(request_id):
            load = overload.Load(self._arriving, self._commits.unstored, receipts.lasting_bytes(_now_ms()))
            overload.check(self.scheduler.state, workloads, load)

    async def call(self, event: Event) -> Value:
        request = _unsigned(event)
        arriving = len(request.workloads) if isinstance(request, SubmitRequest | ApplyRequest) else 0
        self._arriving += arriving
        deciding = self._decide(event)
        deciding.add_done_callback(lambda _: self._arrived(arriving))
        # A caller that gives up leaves its event in line, where it must still be counted.
        reply: Value = await self._once_stored(asyncio.shield(deciding))
        return reply

    async def federate(self, request: FederateRequest) -> FederateResponse:
        answer: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        refusal, settled = await self._decide(request, answer)
        if refusal:
            answer.set_result((refusal, settled))
        response: FederateResponse = await self._once_stored(answer)
        return response

    async def look(self, read: Callable[[], T]) -> T:
        """Reads the state with the core's clock brought to the present, and answers once all that it saw is stored."""
        done = asyncio.get_running_loop().create_future()
        self._add(_Task(None, read, done))
        seen: T = await self._once_stored(done)
        return seen

    async def rehearse(self, request: ApplyRequest, caller: Caller | None) -> ApplyResponse:
        def copy() -> Record:
            if caller:
                authorization.check(self.scheduler.state, caller, request)
            if self.scheduler.stalled:
                raise MoorageError(Reason.UNAVAILABLE, self.scheduler.stalled)
            return snapshot(self.scheduler.state)

        request = authorization.stamped(caller, request) if caller else request
        return await self._dry_runs.run(partial(self.look, copy), request, _now_ms())

    async def _look_ahead_forever(self) -> None:
        scheduler, pause_s = self.scheduler, float(_OUTLOOK_S)
        copy = partial(self.look, partial(without_brakes, scheduler.state))
        while True:
            await asyncio.sleep(pause_s)
            began = time.monotonic()
            if scheduler.state.shadow and not scheduler.stalled:
                # Placement is away, which `stalled` is about to say.
                with suppress(MoorageError, asyncio.InvalidStateError):
                    self.post(await self._dry_runs.play(copy, ApplyRequest(), _now_ms(), DryRun.outlook))
            pause_s = max(_OUTLOOK_S, (time.monotonic() - began) * _REST_PER_OUTLOOK)

    def _arrived(self, workloads: int) -> None:
        self._arriving -= workloads

    def _add(self, task: _Task) -> None:
        self._inbox.append(task)
        self._has_tasks.set()

    def _decide(self, event: Event, answer: "asyncio.Future[Any] | None" = None) -> "asyncio.Future[Any]":
        done = asyncio.get_running_loop().create_future()
        self._add(_Task(event, None, done, answer))
        return done

    @staticmethod
    async def _once_stored(done: "asyncio.Future[Any]") -> Any:
        result, settled = await done
        await settled.wait()
        if isinstance(result, Exception):
            raise result
        return result

    def _step(self, tasks: list[_Task]) -> tuple[Outcome, list[object]]:
        with metrics.STEP_SECONDS.time():
            outcome = self.scheduler.step([task.event for task in tasks if task.event is not None], _now_ms())
        replies = iter(outcome.replies)
        return outcome, [_attempt(task.look) if task.look else next(replies) for task in tasks]

    def _are_light(self, tasks: list[_Task]) -> bool:
        """Whether the step is sure to be about a few pods, so that handing it to a thread would double its cost."""
        pods, known = 0, self.scheduler.state.workloads
        for event in (_unsigned(task.event) for task in tasks):
            match event:
                case SubmitRequest():
                    pods += len(event.workloads)
                case FederateRequest(config=None, elsewhere=None):
                    pods += 1 + len(event.dropped) + len(event.stays) + len(event.questions) + len(event.candidates)
                case ReportRequest():
                    pods += sum(known[each.uid].spec.pods if each.uid in known else 1 for each in event.observations)
                case ProposeResponse() if all(each.plan and not each.plan.victims for each in event.answers):
                    pods += sum(len(ranks.nodes) for each in event.answers if each.plan for ranks in each.plan.ranks)
                case _:
                    return False
        return 0 < pods <= _FEW_PODS

    async def _step_forever(self) -> None:
        """Events that arrive together share a step."""
        while True:
            await self._has_tasks.wait()
            self._has_tasks.clear()
            tasks, self._inbox = self._inbox, []
            step = partial(self._step, tasks)
            outcome, results = step() if self._are_light(tasks) else await self._worker.run(step)
            self._take(outcome, answered=any(isinstance(task.event, ProposeResponse) for task in tasks))
            for task, result in zip(tasks, results, strict=True):
                if task.done and not task.done.cancelled():
                    task.done.set_result((result, self._commits.settled))
                if task.answer and result is None:
                    self._hub_waits(task.answer)
            if outcome.for_hub and self._for_hub and not self._for_hub.done():
                self._for_hub.set_result((outcome.for_hub, self._commits.settled))

    def _hub_waits(self, answer: "asyncio.Future[Any]") -> None:
        if self._for_hub and not self._for_hub.done():
            ended = MoorageError(Reason.SUPERSEDED, "a newer Federate request has come.")
            self._for_hub.set_result((ended, self._commits.settled))
        self._for_hub = answer

    def _take(self, outcome: Outcome, answered: bool) -> None:
        for proposal in outcome.proposals:
            self._placement.send(proposal)
        asks = any(each.requests for each in outcome.proposals)
        self._commits.add(outcome.journal, asks and (not answered or self.scheduler.membership.is_answering))
        if self._timer:
            self._timer.cancel()
        if outcome.wake_at_ms is not None:
            wait_s = (outcome.wake_at_ms + 1 - _now_ms()) / 1000
            self._timer = asyncio.get_running_loop().call_later(wait_s, self._has_tasks.set)


def _attempt(read: Callable[[], object]) -> object:
    """A read changes nothing, so its failure is its caller's alone."""
    try:
        return read()
    except Exception as error:
        return error
