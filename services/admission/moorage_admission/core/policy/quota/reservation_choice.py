"""Outside budgets, chooses who reserves: the first in each queue's line, and of those one per pool of nodes."""

from collections.abc import Iterator
from functools import partial
from heapq import merge
from itertools import repeat
from typing import NamedTuple

from moorage.model.config import NEVER
from moorage.model.placement import Answer
from moorage.model.value import replace
from moorage.store.queue_tree import Branch, Ticket
from moorage_admission.core.accounting import quota
from moorage_admission.core.planning import reserving
from moorage_admission.core.planning.nominate import Refusals, can_ever_start
from moorage_admission.core.planning.placement_request import Errand
from moorage_admission.core.policy.quota.preemption import ways_for
from moorage_admission.core.queue.backlog import Lane
from moorage_admission.core.queue.flavors import Option
from moorage_admission.core.state.reservations import borrows
from moorage_admission.core.state.state import State

# About fifty times what it takes to look at one queue. A few queues are looked at with no pause at all.
_PAUSE_MS_PER_QUEUE = 20
_FREE_MS = 400
_FORECAST_EVERY_MS = 600_000


class _Candidate(NamedTuple):
    # It has not waited long enough to bind any but lower priorities.
    young: bool
    ticket: Ticket
    lane: Lane
    option: Option
    # It is short of its own queue's quota, which holding nodes would not help.
    self_limited: bool

    @property
    def claim(self) -> tuple[bool, bool, int]:
        return _claim(self.young, self.lane, self.option, self.ticket)

    def turn(self) -> tuple[object, ...]:
        return self.claim[:2], self.lane.holder.outer, self.ticket


def _claim(young: bool, lane: Lane, option: Option, ticket: Ticket) -> tuple[bool, bool, int]:
    """The lower is the stronger. A borrower's hold would come to nothing while owners keep taking their quota back."""
    return young, borrows(lane.holder, option.demand), ticket.minus_priority


class Elections:
    def __init__(self, state: State, refusals: Refusals) -> None:
        self._state, self._refusals = state, refusals
        self._revision = -1
        self._lowest_priority = 0
        self._not_before_ms = 0
        self._ripens_at_ms: int | None = None
        self._forecast_at_ms: dict[str, int] = {}

    def wake_at_ms(self) -> int | None:
        if self._state.revision != self._revision and self._state.backlog.everyone.lines:
            return self._not_before_ms
        return max(self._ripens_at_ms, self._not_before_ms) if self._ripens_at_ms else None

    @property
    def has_new_rivals(self) -> bool:
        """Whether work of a lower priority than any before is about to be tried."""
        return min(self._state.backlog.priorities, default=self._lowest_priority) < self._lowest_priority

    def is_first(self, lane: Lane) -> bool:
        holder = lane.holder
        return holder.reserves and not holder.sliced and self._state.backlog.everyone.first_of(holder)[1][2] is lane

    def _later(self, at_ms: int) -> None:
        self._ripens_at_ms = min(at_ms, self._ripens_at_ms or at_ms)

    def _in_order(self, holder: Branch) -> Iterator[Lane]:
        lines = self._state.backlog.everyone.lines[holder].values()
        return (
            head[2]
            for _, head in merge(*(zip(repeat(standing), heads) for standing, heads in lines))
            if not head[2].bucket.on_trial
        )

    def _first_of(self, holder: Branch) -> _Candidate | None:
        """One that has reserved stays the candidate, until one of higher priority has waited long enough too."""
        state = self._state
        own = state.reservations.by_holder.get(holder)
        for lane in (own.lane,) if own and own.promised else self._in_order(holder):
            ticket, after_ms = lane.bucket.tickets[0], lane.branch.contract.reserve_after_ms
            if own and state.now_ms >= own.aged_at_ms:
                outranks = (
                    ticket.minus_priority < own.ticket.minus_priority and state.now_ms >= ticket.queued_at_ms + after_ms
                )
                lane, ticket = (lane, ticket) if outranks else (own.lane, own.ticket)
            option = next((each for each in lane.options if can_ever_start(lane, each, self._refusals)), None)
            elsewhere = ticket.uid in state.reservations.by_uid and not (own and own.lane is lane)
            if (option is None or elsewhere or after_ms == NEVER) and not holder.queue.strict_fifo:
                continue
            if option is None or elsewhere or after_ms == NEVER:
                return None
            if lane.wait is None or self._state.backlog.is_open(lane):
                # It has yet to be tried, and may simply start.
                return None
            young = state.now_ms < ticket.queued_at_ms + after_ms
            if young:
                self._later(ticket.queued_at_ms + after_ms)
            self_limited = any(each.branch is holder for each in quota.shortages(holder, option.demand))
            return _Candidate(young, ticket, lane, option, self_limited)
        return None

    def next_errand(self) -> Errand | None:
        state = self._state
        due_at_ms = self.wake_at_ms()
        if due_at_ms is None or state.now_ms < due_at_ms:
            return None
        self._ripens_at_ms = None
        holders = [each for each in state.backlog.everyone.lines if each.reserves and not each.sliced]
        candidates = sorted(filter(None, map(self._first_of, holders)), key=_Candidate.turn)
        self._not_before_ms = state.now_ms + max(0, len(holders) * _PAUSE_MS_PER_QUEUE - _FREE_MS)
        errand = None
        for candidate in candidates:
            errand = self._serve(candidate, may_ask=errand is None) or errand
        if errand:
            return errand
        self._revision = state.revision
        self._lowest_priority = min(state.backlog.priorities, default=0)
        return None

    def _pool_is_taken(self, candidate: _Candidate) -> bool:
        state = self._state
        standing = state.reservations.in_pool(candidate.option.pool)
        if not standing or standing.ticket.uid == candidate.ticket.uid:
            return False
        young = state.now_ms < standing.aged_at_ms
        return standing.promised or _claim(young, standing.lane, standing.option, standing.ticket) <= candidate.claim

    def _serve(self, candidate: _Candidate, may_ask: bool) -> Errand | None:
        state, (young, ticket, lane, option, self_limited) = self._state, candidate
        standing = state.reservations.by_uid.get(ticket.uid)
        if standing and (standing.promised or standing.lane is not lane):
            return None
        if not lane.bucket.tickets or (young and min(state.backlog.priorities) >= -ticket.minus_priority):
            return None
        taken = self._pool_is_taken(candidate)
        if standing and not (young or taken or self_limited):
            state.reservations.keep_from_borrowers(standing)
        may_forecast = may_ask and state.known_ends and not (taken or option.order)
        if may_forecast and self._forecast_at_ms.get(ticket.uid, 0) <= state.now_ms:
            return self._forecast_errand(lane, option)
        if (rest_ms := state.reservations.resting.get(ticket.uid, 0)) > state.now_ms:
            self._later(rest_ms)
        elif not (self_limited or option.order or taken or (standing and standing.terms.nodes)):
            return reserving.hold_errand(state, lane, option) if may_ask else None
        elif (self_limited or (option.order and not taken)) and not standing:
            reserving.keep_quota(state, lane, option)
        return None

    def _forecast_errand(self, lane: Lane, option: Option) -> Errand:
        """Asks when it would fit, if the time limits run out and it evicts whom it may."""
        state, uid = self._state, lane.bucket.tickets[0].uid
        if len(self._forecast_at_ms) > 10_000:
            self._forecast_at_ms.clear()
        self._forecast_at_ms[uid] = state.now_ms + _FORECAST_EVERY_MS
        way = next(ways_for(state, lane, option), None)
        request = way.request() if way else replace(option.gang, needs=reserving.quota_needs(lane, option))
        request = replace(request, held_nodes=reserving.others_nodes(state, option), forecast=True)
        return Errand(request, partial(self._promise, lane, uid, option))

    def _promise(self, lane: Lane, uid: str, option: Option, answer: Answer, state_moved: bool) -> None:
        state = self._state
        if state_moved:
            self._forecast_at_ms[uid] = state.now_ms + 1_000
        elif answer.refusal and answer.refusal.forecast and state.backlog.bucket_of(uid) is lane.bucket:
            reserving.promise(state, state.workloads[uid], lane, option, answer.refusal.forecast)
