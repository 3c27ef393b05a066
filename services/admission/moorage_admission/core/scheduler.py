"""The one entry point to admission's core: events and the time go in, records and effects come out."""

from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from moorage.model.admission import (
    ApplyRequest,
    ApplyResponse,
    CancelRequest,
    CancelResponse,
    HoldRequest,
    HoldResponse,
    ReleaseRequest,
    ReleaseResponse,
    ReportRequest,
    ReportResponse,
    SubmitRequest,
    SubmitResponse,
    SyncRequest,
)
from moorage.model.errors import MoorageError
from moorage.model.ledger import Record
from moorage.model.placement import ProposeRequest, ProposeResponse
from moorage.model.value import Value
from moorage_admission.core import claims, moves, overload, requests, reserving, timeouts
from moorage_admission.core.cycle import Cycle
from moorage_admission.core.journal import Journal
from moorage_admission.core.mirror import Mirror
from moorage_admission.core.receipts import Receipts
from moorage_admission.core.state import State


class Link(Enum):
    """A stream to another party opened or closed."""

    PLACEMENT_UP = auto()
    PLACEMENT_DOWN = auto()
    ADAPTER_RESET = auto()


Event = (
    SubmitRequest
    | ApplyRequest
    | ReportRequest
    | CancelRequest
    | HoldRequest
    | ReleaseRequest
    | SyncRequest
    | ProposeResponse
    | Link
)
Reply = Value | MoorageError | None


class Outcome(NamedTuple):
    # One per event. Nobody may hear of them, or of anything in the journal, until the journal is committed.
    replies: list[Reply]
    journal: Journal
    # For the placement stream, in order. The answer comes back as an event.
    proposals: list[ProposeRequest]
    # Step again at this time, even with no event.
    wake_at_ms: int | None


class Scheduler:
    def __init__(self, stored: Sequence[Record], now_ms: int) -> None:
        self.state = State(stored, now_ms)
        self.mirror = Mirror(self.state)
        self.receipts = Receipts(self.state, (each for record in stored for each in record.receipts))
        self._cycle = Cycle(self.state)
        self.refusals = self._cycle.refusals
        self._placement_up = False

    @property
    def stalled(self) -> str:
        """Why nothing can be decided, or empty."""
        if not self.mirror.trusted:
            return f'Nothing is admitted until the "{self.mirror.adapter}" adapter has a full view of the cluster.'
        return "" if self._placement_up else "Nothing is admitted until the placement service can be reached."

    def step(self, events: Iterable[Event], now_ms: int) -> Outcome:
        state = self.state
        state.now_ms = max(state.now_ms, now_ms)
        replies = [self._reply_to(event) for event in events]
        if not self.mirror.trusted:
            return Outcome(replies, state.take_journal(), [], None)
        self._attend_to_what_is_due()
        overload.forget_surplus(state)
        proposals = self._cycle.propose() if self._placement_up else []
        times = (
            state.deadlines.first_at_ms(),
            state.config_expires_at_ms,
            min(state.drains.timed.values(), default=None),
            self._cycle.wake_at_ms() if self._placement_up else None,
        )
        return Outcome(replies, state.take_journal(), proposals, min(filter(None, times), default=None))

    def _attend_to_what_is_due(self) -> None:
        state = self.state
        while True:
            timeouts.expire(state)
            claims.settle(state)
            moves.settle(state)
            reserving.tend(state)
            # A start can be overdue at once, on a node that is about to close.
            if (state.deadlines.first_at_ms() or state.now_ms + 1) > state.now_ms:
                return

    def _reply_to(self, event: Event) -> Reply:
        try:
            return self._handle(event)
        except MoorageError as error:
            return error

    def _handle(self, event: Event) -> Value | None:
        state, mirror, once = self.state, self.mirror, self.receipts.once
        match event:
            case SubmitRequest():
                return once(event, SubmitResponse, lambda: requests.submit(state, mirror, event))
            case ApplyRequest():
                return once(event, ApplyResponse, lambda: requests.apply(state, mirror, event))
            case ReportRequest():
                return once(event, ReportResponse, lambda: requests.report(state, event))
            case CancelRequest():
                return once(event, CancelResponse, lambda: requests.cancel(state, event))
            case HoldRequest():
                return once(event, HoldResponse, lambda: requests.hold(state, event))
            case ReleaseRequest():
                return once(event, ReleaseResponse, lambda: requests.release(state, event))
            case SyncRequest():
                return mirror.sync(event)
            case ProposeResponse():
                # Plans made before the view became partial are dropped, and asked for again.
                self._cycle.settle(event if mirror.trusted else ProposeResponse())
            case Link.ADAPTER_RESET:
                mirror.reset()
            case Link():
                self._placement_up = event is Link.PLACEMENT_UP
                self._cycle.restart()
        return None
