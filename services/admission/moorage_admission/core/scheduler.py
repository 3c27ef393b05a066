"""The one entry point to admission's core: events and the time go in, records and effects come out."""

from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from moorage.deciding import overload, rights
from moorage.deciding.books import HUB_NOTE, changed
from moorage.deciding.journal import Journal
from moorage.deciding.receipts import R, Receipts
from moorage.deciding.rights import Request, Signed
from moorage.model.access import Caller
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
from moorage.model.errors import MoorageError, Reason
from moorage.model.federation import FederateRequest, FederateResponse
from moorage.model.ledger import Record
from moorage.model.placement import ProposeRequest, ProposeResponse
from moorage.model.value import Value
from moorage_admission.core import claims, moves, requests, reserving, timeouts, vitals
from moorage_admission.core.cycle import Cycle
from moorage_admission.core.deadlines import CATCH_UP_MS
from moorage_admission.core.membership import Membership
from moorage_admission.core.mirror import Mirror
from moorage_admission.core.shadow.following import IDLE, Outlook
from moorage_admission.core.state import State
from moorage_admission.core.turns import Turns


class Link(Enum):
    """A stream to another party opened or closed."""

    PLACEMENT_UP = auto()
    PLACEMENT_DOWN = auto()
    ADAPTER_RESET = auto()
    LEDGER_UP = auto()
    LEDGER_DOWN = auto()


# A step that comes this much after it was due follows a freeze, or a jump of the clock.
_LATE_MS = 5_000

Event = Request | Signed | SyncRequest | FederateRequest | ProposeResponse | Link | vitals.TakeSample | Outlook
Reply = Value | MoorageError | None


class Outcome(NamedTuple):
    # One per event. Nobody may hear of them, or of anything in the journal, until the journal is committed.
    replies: list[Reply]
    journal: Journal
    # For the placement stream, in order. The answer comes back as an event.
    proposals: list[ProposeRequest]
    # Step again at this time, even with no event.
    wake_at_ms: int | None
    # The answer to the last FederateRequest, which can come some steps after it.
    for_hub: FederateResponse | None = None


class Scheduler:
    def __init__(self, stored: Sequence[Record], now_ms: int) -> None:
        self.state = State(stored, now_ms)
        if HUB_NOTE in self.state.notes:
            raise MoorageError(Reason.INVALID_FIELD, "this ledger is a hub's. Give the cluster a database of its own.")
        self.mirror = Mirror(self.state)
        self.shadow = self.mirror.shadow
        self.receipts = Receipts(self.state, (each for record in stored for each in record.receipts))
        self._cycle = Cycle(self.state)
        self._turns = Turns(self.state)
        self.refusals = self._cycle.refusals
        self.membership = Membership(self.state, self.mirror, self.refusals)
        self._placement_up = False
        self._ledger_up = True
        self._trusted_at_ms = self.state.now_ms
        self._wake_at_ms: int | None = None

    @property
    def stalled(self) -> str:
        """Why nothing can be decided, or empty."""
        if not self.mirror.trusted:
            return f'Nothing is admitted until the "{self.mirror.adapter}" adapter has a full view of the cluster.'
        return "" if self._placement_up else "Nothing is admitted until the placement service can be reached."

    def step(self, events: Iterable[Event], now_ms: int) -> Outcome:
        state = self.state
        state.now_ms = max(state.now_ms, now_ms)
        late = self._wake_at_ms is not None and state.now_ms > self._wake_at_ms + _LATE_MS
        was_deaf, was_trusted = late or not self._ledger_up, self.mirror.trusted
        replies = [self._reply_to(event) for event in events]
        if was_deaf or not self._ledger_up:
            self._allow_for_outage(CATCH_UP_MS)
        if was_trusted:
            self._trusted_at_ms = state.now_ms
        else:
            # Only as long as it was away, or a stream that keeps breaking would put deadlines off for ever.
            self._allow_for_outage(min(state.now_ms - self._trusted_at_ms, CATCH_UP_MS))
        if not self.mirror.trusted:
            return self._outcome(replies, [], None)
        self._attend_to_what_is_due()
        overload.forget_surplus(state)
        proposals = self._propose()
        times = (
            state.deadlines.first_at_ms(),
            state.health.reviews.first_at_ms(),
            min(state.health.awaited.values(), default=None),
            state.config_expires_at_ms,
            self._turns.wake_at_ms,
            self.membership.wake_at_ms(),
            min(state.drains.timed.values(), default=None),
            self._cycle.wake_at_ms() if self._placement_up else None,
        )
        self._wake_at_ms = min(filter(None, times), default=None)
        return self._outcome(replies, proposals, self._wake_at_ms)

    def _propose(self) -> list[ProposeRequest]:
        if not self._placement_up:
            self.shadow.catch_up()
            return []
        return self._cycle.propose(self.shadow.next_errand if self.state.shadow else self.membership.next_errand)

    def _outcome(self, replies: list[Reply], proposals: list[ProposeRequest], wake_at_ms: int | None) -> Outcome:
        revision = self.state.revision
        for_hub = self.membership.answer(self.stalled or IDLE * self.state.shadow)
        if self.state.revision != revision and not self.stalled:
            # What went back to the hub may have held others up.
            proposals += self._propose()
        self.membership.follow()
        return Outcome(replies, self.state.take_journal(), proposals, wake_at_ms, for_hub)

    def _allow_for_outage(self, catch_up_ms: int) -> None:
        state = self.state
        state.deaf_until_ms = state.now_ms
        state.caught_up_at_ms = max(state.caught_up_at_ms, state.now_ms + catch_up_ms)

    def _attend_to_what_is_due(self) -> None:
        state = self.state
        while True:
            timeouts.expire(state)
            self._turns.take()
            if not state.brakes.admissions_paused:
                claims.settle(state)
                moves.settle(state)
            reserving.tend(state)
            for uid in state.namespace_quotas.take_woken(state.now_ms):
                state.put(changed(state.workloads[uid], wait=None))
            # A start can be overdue at once, on a node that is about to close.
            if (state.deadlines.first_at_ms() or state.now_ms + 1) > state.now_ms:
                return

    def _reply_to(self, event: Event) -> Reply:
        try:
            return self._handle(event)
        except MoorageError as error:
            return error

    def _handle(self, event: Event) -> Value | None:
        match event:
            case Signed(caller, request):
                return self._serve(rights.stamped(caller, request), caller)
            case SyncRequest():
                return self.mirror.sync(event)
            case FederateRequest():
                return self.membership.hear(event)
            case ProposeResponse():
                # Plans made before the view became partial are dropped, and asked for again.
                self._cycle.settle(event if self.mirror.trusted else ProposeResponse())
            case vitals.TakeSample():
                if self.mirror.trusted and self._ledger_up:
                    vitals.take(self.state, event)
            case Outlook():
                self.shadow.foresee(event)
            case Link.ADAPTER_RESET:
                self.mirror.reset()
            case Link.LEDGER_UP | Link.LEDGER_DOWN:
                self._ledger_up = event is Link.LEDGER_UP
            case Link():
                self._placement_up = event is Link.PLACEMENT_UP
                self._cycle.restart()
            case _:
                return self._serve(event)
        return None

    def _serve(self, request: Request, caller: Caller | None = None) -> Value:
        state, mirror, by = self.state, self.mirror, caller.name if caller else ""

        def once(response_type: type[R], act: Callable[[], R]) -> R:
            return self.receipts.once_if_allowed(caller, request, response_type, act)

        if state.shadow and (not isinstance(request, ApplyRequest) or request.workloads):
            raise MoorageError(Reason.OWNED_BY_SOURCE, f"{IDLE} Change the work in the cluster.")
        match request:
            case SubmitRequest():
                return once(SubmitResponse, lambda: requests.submit(state, mirror, request))
            case ApplyRequest():
                return once(ApplyResponse, lambda: requests.apply(state, mirror, request, by))
            case ReportRequest():
                return once(ReportResponse, lambda: requests.report(state, request))
            case CancelRequest():
                return once(CancelResponse, lambda: requests.cancel(state, request, by))
            case HoldRequest():
                return once(HoldResponse, lambda: requests.hold(state, request, by))
            case ReleaseRequest():
                return once(ReleaseResponse, lambda: requests.release(state, request, by))
