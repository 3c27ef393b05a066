"""The one entry point to admission's core: events and the time go in, records and effects come out."""

from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from moorage.model.admission import SyncRequest
from moorage.model.config import ADMISSIONS, Brake, ref_of
from moorage.model.errors import MoorageError, Reason
from moorage.model.federation import FederateRequest, FederateResponse
from moorage.model.ledger import RESTORED_NOTE, Record
from moorage.model.placement import ProposeRequest, ProposeResponse
from moorage.model.value import Value
from moorage.store import overload
from moorage.store.authorization import Request, Signed
from moorage.store.journal import Journal
from moorage.store.problems import Reply, reply_to
from moorage.store.store import HUB_NOTE
from moorage.store.transitions import changed
from moorage_admission.core.bookings import keeping
from moorage_admission.core.cycle import Cycle
from moorage_admission.core.events import samples, timeouts
from moorage_admission.core.events.cluster_sync import ClusterSync
from moorage_admission.core.events.requests import ClusterRequests
from moorage_admission.core.federation.member import Membership
from moorage_admission.core.planning import reserving
from moorage_admission.core.shadow.follow import IDLE, ShadowPreview
from moorage_admission.core.state.deadlines import CATCH_UP_MS
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import migration, owner_resizes, starting
from moorage_admission.core.workloads.deferred_evictions import DeferredEvictions


class Link(Enum):
    """A stream to another party opened or closed."""

    PLACEMENT_UP = auto()
    PLACEMENT_DOWN = auto()
    # The second stream to placement, for idle pools. Nothing depends on there being one.
    SECOND_UP = auto()
    SECOND_DOWN = auto()
    ADAPTER_RESET = auto()
    LEDGER_UP = auto()
    LEDGER_DOWN = auto()


class SecondResponse(NamedTuple):
    """An answer on the second stream to placement."""

    response: ProposeResponse


# A step that comes this much after it was due follows a freeze, or a jump of the clock.
_LATE_MS = 5_000

Event = (
    Request
    | Signed
    | SyncRequest
    | FederateRequest
    | ProposeResponse
    | SecondResponse
    | Link
    | samples.TakeSample
    | ShadowPreview
)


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
        self.cluster_sync = ClusterSync(self.state)
        if RESTORED_NOTE in self.state.notes:
            self._follow_restore()
        self.shadow = self.cluster_sync.shadow
        self.requests = ClusterRequests(self.state, self.cluster_sync, stored)
        self._cycle = Cycle(self.state)
        self._deferred_evictions = DeferredEvictions(self.state)
        self.refusals, self.spare_time = self._cycle.refusals, self._cycle.spare_time
        self.membership = Membership(self.state, self.cluster_sync, self.requests, self.refusals)
        self._placement_up = False
        self._ledger_up = True
        self._trusted_at_ms = self.state.now_ms
        self._wake_at_ms: int | None = None

    def _follow_restore(self) -> None:
        """Work may have started since the backup. An adapter would report it before anything is decided."""
        self.state.set_note(RESTORED_NOTE, None)
        if self.state.fleet.nodes and not self.cluster_sync.adapter:
            brake = Brake(ADMISSIONS, by="a restore of the ledger")
            self.state.set_config(ref_of(brake), brake)
            self.state.settle_config()

    @property
    def stalled(self) -> str:
        """Why nothing can be decided, or empty."""
        if not self.cluster_sync.trusted:
            adapter = self.cluster_sync.adapter
            return f'Nothing is admitted until the "{adapter}" adapter has a full view of the cluster.'
        return "" if self._placement_up else "Nothing is admitted until the placement service can be reached."

    def step(self, events: Iterable[Event], now_ms: int) -> Outcome:
        state = self.state
        state.now_ms = max(state.now_ms, now_ms)
        late = self._wake_at_ms is not None and state.now_ms > self._wake_at_ms + _LATE_MS
        in_outage, was_trusted = late or not self._ledger_up, self.cluster_sync.trusted
        replies = [reply_to(event, self._handle) for event in events]
        if in_outage or not self._ledger_up:
            state.timers.note_outage(state.now_ms, CATCH_UP_MS)
        if was_trusted:
            self._trusted_at_ms = state.now_ms
        else:
            # Only as long as it was away, or a stream that keeps breaking would put deadlines off for ever.
            state.timers.note_outage(state.now_ms, min(state.now_ms - self._trusted_at_ms, CATCH_UP_MS))
        if not self.cluster_sync.trusted:
            return self._outcome(replies, [], None)
        self._attend_to_what_is_due()
        overload.forget_surplus(state)
        proposals = self._propose()
        times = (
            state.timers.deadlines.first_at_ms(),
            state.health.reviews.first_at_ms(),
            state.timers.config_expires_at_ms,
            self._deferred_evictions.wake_at_ms,
            keeping.wake_at_ms(state),
            self.membership.wake_at_ms(),
            self.membership.limits_lapse_at_ms(),
            min(state.drains.timed.values(), default=None),
            self._cycle.wake_at_ms() if self._placement_up else None,
        )
        self._wake_at_ms = min(filter(None, times), default=None)
        return self._outcome(replies, proposals, self._wake_at_ms)

    def _propose(self) -> list[ProposeRequest]:
        if not self._placement_up:
            self.shadow.catch_up()
            return []
        return self._cycle.propose(self.shadow if self.state.shadow else self.membership)

    def _outcome(self, replies: list[Reply], proposals: list[ProposeRequest], wake_at_ms: int | None) -> Outcome:
        revision = self.state.revision
        for_hub = self.membership.answer(self.stalled or (IDLE if self.state.shadow else ""))
        if self.state.revision != revision and not self.stalled:
            # What went back to the hub may have held others up.
            proposals += self._propose()
        self.membership.dispatched.record_changes()
        return Outcome(replies, self.state.take_journal(), proposals, wake_at_ms, for_hub)

    def second_proposals(self) -> list[ProposeRequest]:
        """For the second stream to placement. Call it after each step."""
        return [] if self.stalled else self._cycle.propose_for_idle_pools()

    def _attend_to_what_is_due(self) -> None:
        state = self.state
        if (at_ms := self.membership.limits_lapse_at_ms()) and at_ms <= state.now_ms:
            state.set_extra_limits(())
        while True:
            timeouts.expire(state)
            keeping.settle(state)
            self._deferred_evictions.take()
            if not state.brakes.admissions_paused:
                starting.settle(state)
                migration.settle(state)
            owner_resizes.settle(state)
            reserving.follow_changes(state)
            for uid in state.namespace_quotas.take_woken(state.now_ms):
                state.put(changed(state.workloads[uid], wait=None))
            # A start can be overdue at once, on a node that is about to close.
            if not (state.timers.deadlines.any_due(state.now_ms) or keeping.is_unsettled(state)):
                return

    def _handle(self, event: Event) -> Value | None:
        match event:
            case SyncRequest():
                return self.cluster_sync.sync(event)
            case FederateRequest():
                return self.membership.hear(event)
            case ProposeResponse():
                # Plans made before the view became partial are dropped, and asked for again.
                self._cycle.settle(event if self.cluster_sync.trusted else ProposeResponse(more=event.more))
            case SecondResponse(response):
                self._cycle.idle_pools.settle(response if self.cluster_sync.trusted else ProposeResponse())
            case Link.SECOND_UP | Link.SECOND_DOWN:
                self._cycle.idle_pools.set_stream(event is Link.SECOND_UP)
            case samples.TakeSample():
                if self.cluster_sync.trusted and self._ledger_up:
                    samples.take(self.state, event)
            case ShadowPreview():
                self.shadow.foresee(event)
            case Link.ADAPTER_RESET:
                self.cluster_sync.reset()
            case Link.LEDGER_UP | Link.LEDGER_DOWN:
                self._ledger_up = event is Link.LEDGER_UP
            case Link():
                self._placement_up = event is Link.PLACEMENT_UP
                self._cycle.restart()
            case _:
                return self.requests.serve(event)
        return None
