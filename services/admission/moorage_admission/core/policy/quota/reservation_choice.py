"""Outside budgets, chooses who reserves: the first in each queue's line. A pool has one untimed reservation."""

from collections.abc import Iterator
from functools import partial
from heapq import merge
from itertools import repeat
from typing import NamedTuple

from moorage.model.placement import Answer
from moorage.store import quota
from moorage.store.queue_tree import OrderKey, QueueNode
from moorage_admission.core.planning import planner, reserving
from moorage_admission.core.planning.nomination import Nomination
from moorage_admission.core.planning.placement_request import PlacementRequest, single
from moorage_admission.core.planning.refusal_cache import RefusalCache, can_ever_start
from moorage_admission.core.policy.quota.quota_policy import QuotaPolicy
from moorage_admission.core.queue.backlog import QueueEntry
from moorage_admission.core.queue.flavors import FlavorOption
from moorage_admission.core.state.reservations import ActiveReservation
from moorage_admission.core.state.state import State

# About fifty times what it takes to look at one queue. A few queues are looked at with no pause at all.
_PAUSE_MS_PER_QUEUE = 20
_FREE_MS = 400
_FORECAST_EVERY_MS = 600_000


class _Strength(NamedTuple):
    """The lower is the stronger."""

    young: bool
    would_borrow: bool
    is_above_quota: bool
    minus_priority: int


class _Candidate(NamedTuple):
    # It has not waited long enough to bind any but lower priorities.
    young: bool
    order_key: OrderKey
    entry: QueueEntry
    option: FlavorOption
    # It is short of its own queue's quota, which holding nodes would not help.
    self_limited: bool

    @property
    def strength(self) -> _Strength:
        return _strength(self.young, self.entry, self.option, self.order_key)

    def order(self) -> tuple[object, ...]:
        return self.strength[:-1], self.entry.quota_queue.cohort_order, self.order_key


def _strength(young: bool, entry: QueueEntry, option: FlavorOption, order_key: OrderKey) -> _Strength:
    """A borrower's reservation comes to nothing while owners take their quota back.

    Users choose their priority, so it never puts a queue that is above its quota before one that is not.
    """
    return _Strength(young, entry.borrows(option), entry.quota_queue.share[0] > 0, order_key.minus_priority)


class ReservationChoice:
    def __init__(self, state: State, refusals: RefusalCache) -> None:
        self._state, self._policy = state, QuotaPolicy(state, refusals)
        self._revision = -1
        self._lowest_priority = 0
        self._not_before_ms = 0
        self._next_due_at_ms: int | None = None
        self._forecast_at_ms: dict[str, int] = {}

    def wake_at_ms(self) -> int | None:
        if self._state.revision != self._revision and self._state.backlog.everyone.lines:
            return self._not_before_ms
        return max(self._next_due_at_ms, self._not_before_ms) if self._next_due_at_ms else None

    @property
    def has_new_rivals(self) -> bool:
        """Whether work of a lower priority than any before is about to be tried."""
        return min(self._state.backlog.priorities, default=self._lowest_priority) < self._lowest_priority

    def is_first(self, entry: QueueEntry) -> bool:
        quota_queue = entry.quota_queue
        return quota_queue.reserves and self._state.backlog.everyone.first_of(quota_queue).entry is entry

    def _later(self, at_ms: int) -> None:
        self._next_due_at_ms = min(at_ms, self._next_due_at_ms or at_ms)

    def _in_order(self, quota_queue: QueueNode) -> Iterator[QueueEntry]:
        lines = self._state.backlog.everyone.lines[quota_queue].values()
        in_order = merge(*(zip(repeat(local_order), heads) for local_order, heads in lines))
        return (head.entry for _, head in in_order if not head.entry.equivalents.on_trial)

    def _first_of(self, quota_queue: QueueNode) -> _Candidate | None:
        """One that has reserved stays the candidate, until one of higher priority has waited long enough too."""
        state = self._state
        own = state.reservations.by_quota_queue.get(quota_queue)
        for entry in (own.entry,) if own and own.promised else self._in_order(quota_queue):
            order_key, after_ms = entry.first, entry.queue.run_terms.reserve_after_ms
            if own and state.now_ms >= own.aged_at_ms:
                outranks = (
                    order_key.minus_priority < own.order_key.minus_priority
                    and state.now_ms >= order_key.queued_at_ms + after_ms
                )
                entry, order_key = (entry, order_key) if outranks else (own.entry, own.order_key)
            option = self._policy.option_to_reserve(entry)
            elsewhere = order_key.uid in state.reservations.by_uid and not (own and own.entry is entry)
            if option is None or elsewhere:
                if quota_queue.config.strict_fifo:
                    return None
                continue
            if entry.wait is None or self._state.backlog.is_open(entry):
                # It has yet to be tried, and may simply start.
                return None
            young = state.now_ms < order_key.queued_at_ms + after_ms
            if young:
                self._later(order_key.queued_at_ms + after_ms)
            self_limited = any(
                each.queue is quota_queue and each.excess > quota_queue.usage.extra.get(each.flavor_resource, 0)
                for each in quota.shortages(quota_queue, option.demand)
            )
            return _Candidate(young, order_key, entry, option, self_limited)
        return None

    def next_request(self) -> PlacementRequest | None:
        state = self._state
        due_at_ms = self.wake_at_ms()
        if due_at_ms is None or state.now_ms < due_at_ms:
            return None
        self._next_due_at_ms = None
        quota_queues = [each for each in state.backlog.everyone.lines if each.reserves]
        candidates = sorted(filter(None, map(self._first_of, quota_queues)), key=_Candidate.order)
        self._not_before_ms = state.now_ms + max(0, len(quota_queues) * _PAUSE_MS_PER_QUEUE - _FREE_MS)
        asked = None
        for candidate in candidates:
            asked = self._serve(candidate, may_ask=asked is None) or asked
        if asked:
            # Even an answer that changes nothing leaves more to ask, for this workload or the next.
            self._revision = -1
            return asked
        self._revision = state.revision
        self._lowest_priority = min(state.backlog.priorities, default=0)
        return None

    def _stronger_rivals(self, candidate: _Candidate) -> list[ActiveReservation]:
        state = self._state

        def is_stronger(rival: ActiveReservation) -> bool:
            young = state.now_ms < rival.aged_at_ms
            return rival.promised or _strength(young, rival.entry, rival.option, rival.order_key) <= candidate.strength

        rivals = state.reservations.rivals_of(candidate.entry, candidate.option, state.fleet)
        return [each for each in rivals if each.order_key.uid != candidate.order_key.uid and is_stronger(each)]

    def _serve(self, candidate: _Candidate, may_ask: bool) -> PlacementRequest | None:
        state, (young, order_key, entry, option, self_limited) = self._state, candidate
        existing = state.reservations.by_uid.get(order_key.uid)
        if existing and (existing.promised or existing.entry is not entry):
            return None
        if not entry.equivalents.members or (young and min(state.backlog.priorities) >= -order_key.minus_priority):
            return None
        taken = self._stronger_rivals(candidate)
        if existing and not (young or taken or self_limited):
            state.keep_from_borrowers(existing)
        beside_promises = len(taken) < reserving.MOST_PROMISES and all(each.promised for each in taken)
        may_forecast = may_ask and beside_promises and self._policy.can_forecast(option)
        if may_forecast and self._forecast_at_ms.get(order_key.uid, 0) <= state.now_ms:
            return self._forecast_request(entry, option)
        if not can_ever_start(entry, option, self._policy.refusals):
            # It waits for a window's end, and only a promise helps.
            return None
        if (cooldown_until_ms := state.workloads[order_key.uid].status.reserve_again_at_ms) > state.now_ms:
            self._later(cooldown_until_ms)
        elif not (self_limited or option.order or taken or (existing and existing.terms.nodes)):
            return reserving.untimed_reservation_request(state, entry, option) if may_ask else None
        elif (self_limited or (option.order and not taken)) and not existing:
            reserving.keep_quota(state, entry, option)
        return None

    def _forecast_request(self, entry: QueueEntry, option: FlavorOption) -> PlacementRequest:
        state, nomination = self._state, self._policy.forecast(entry, option)
        if len(self._forecast_at_ms) > 10_000:
            self._forecast_at_ms.clear()
        self._forecast_at_ms[entry.first.uid] = state.now_ms + _FORECAST_EVERY_MS
        request = planner.request_for(self._policy, nomination, state.workloads[entry.first.uid])
        return single(request, partial(self._promise, nomination))

    def _promise(self, nomination: Nomination, answer: Answer, state_moved: bool) -> None:
        state, entry, uid = self._state, nomination.entry, nomination.order_key.uid
        if state_moved:
            self._forecast_at_ms[uid] = state.now_ms + 1_000
        elif state.backlog.class_of(uid) is entry.equivalents:
            decision = planner.decide(self._policy, nomination, state.workloads[uid], answer, state_moved)
            if isinstance(decision, planner.Refused) and decision.promise:
                reserving.reserve(state, state.workloads[uid], entry, nomination.option, decision.promise)
