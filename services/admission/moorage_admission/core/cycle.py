"""The scheduling cycle: propose a batch to placement, then settle its answers against the state of that moment."""

from typing import NamedTuple

from moorage.model.placement import Answer, ProposeRequest, ProposeResponse, Refusal, RefusalCause
from moorage_admission.core import lifecycle
from moorage_admission.core.backlog import Bucket, Signal, Ticket
from moorage_admission.core.flavors import Option
from moorage_admission.core.fleet import CHANGES_PER_MESSAGE
from moorage_admission.core.plan_check import flaw_in
from moorage_admission.core.state import State
from moorage_admission.core.verdicts import Blocked, Refusals, verdict

MAX_BATCH = 256


class _Ask(NamedTuple):
    bucket: Bucket
    ticket: Ticket
    option: Option


class Cycle:
    def __init__(self, state: State) -> None:
        self._state = state
        self._refusals = Refusals()
        self._in_flight: list[_Ask] = []
        # What follows a refusal in a batch is wasted, so batches grow only while they succeed.
        self._batch_size = 1
        self._cut_short = False

    def restart(self) -> None:
        """The replica is gone, and so are the answers that it owed."""
        self._in_flight = []
        self._state.fleet.forget_replica()

    def propose(self) -> list[ProposeRequest]:
        if self._in_flight:
            return []
        state = self._state
        # Those behind a refused gang get their turn before it is tried again, or steady churn would starve them.
        self._open_gates(room=not self._cut_short)
        asks = self._gather()
        if not asks and self._cut_short:
            self._cut_short = False
            self._open_gates(room=True)
            asks = self._gather()
        if not asks and state.fleet.unsent < CHANGES_PER_MESSAGE:
            return []
        self._in_flight = asks
        earlier = list(state.fleet.take_changes())
        last = earlier.pop() if earlier else None
        gangs = tuple(ask.option.gang for ask in asks)
        return [*map(ProposeRequest, earlier), ProposeRequest(last, gangs, state.now_ms, stop_at_refusal=True)]

    def _open_gates(self, room: bool) -> None:
        state = self._state
        state.risen[Signal.CLOCK] = None
        for gauge in [gauge for gauge in state.risen if room or gauge is not Signal.ROOM]:
            del state.risen[gauge]
            if isinstance(gauge, Signal):
                self._refusals.expire(gauge, state.read(gauge))
            state.backlog.rose(gauge)

    def _gather(self) -> list[_Ask]:
        """The next workloads in line, each with quota left after those before it. The state ends as it began."""
        state = self._state
        asks: list[_Ask] = []
        while len(asks) < self._batch_size and (bucket := state.backlog.next()):
            outcome = verdict(bucket, self._refusals)
            if isinstance(outcome, Blocked):
                if asks:
                    # It may be short only of the quota that this batch has pencilled in.
                    break
                state.backlog.park(bucket, outcome.obstacles)
                state.tell(bucket, outcome.wait)
                continue
            ticket = bucket.tickets[0]
            state.backlog.remove(ticket.uid)
            state.charge(bucket.branch, outcome.demand, +1)
            asks.append(_Ask(bucket, ticket, outcome))
        for bucket, ticket, option in asks:
            state.charge(bucket.branch, option.demand, -1)
            state.backlog.add(bucket, ticket)
        return asks

    def settle(self, response: ProposeResponse) -> None:
        asks, self._in_flight = self._in_flight, []
        fleet_moved = self._state.fleet.unsent > 0
        self._cut_short = False
        for ask, answer in zip(asks, response.answers, strict=False):
            if not self._settle_one(ask, answer, fleet_moved):
                # Each answer assumed that all before it would be admitted.
                self._batch_size = 1
                return
        if len(asks) == self._batch_size:
            self._batch_size = min(2 * self._batch_size, MAX_BATCH)

    def _settle_one(self, ask: _Ask, answer: Answer, fleet_moved: bool) -> bool:
        state, (bucket, ticket, option) = self._state, ask
        if state.backlog.bucket_of(ticket.uid) is not bucket or bucket.holder.short_of(option.demand):
            return False
        refusal = answer.refusal
        if answer.plan:
            flaw = flaw_in(answer.plan, option.gang, state.fleet)
            if flaw is None:
                lifecycle.admit(state, state.workloads[ticket.uid], bucket.holder.name, option, answer.plan)
                bucket.wait = None
                return True
            if fleet_moved:
                return False
            refusal = Refusal(RefusalCause.OUT_OF_TIME, f"Placement's plan was not used, because {flaw}.")
        self._refusals.add(option, refusal or Refusal(RefusalCause.OUT_OF_TIME), state.now_ms)
        self._cut_short = True
        return False
