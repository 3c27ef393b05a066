"""The scheduling cycle. Its passes are tried in order, and the first that has a question for placement asks it.

One question is under way at a time. Its answer goes back to the pass that asked, and the cycle then starts over.
While it is a search for victims, `idle_pools.py` starts work on other nodes.
"""

from collections.abc import Callable, Iterable
from typing import Protocol

from moorage.model.placement import Answer, Plan, ProposeRequest, ProposeResponse
from moorage_admission.core.bookings import starts as booked_starts
from moorage_admission.core.cluster.replica_feed import CHANGES_PER_MESSAGE, ReplicaFeed
from moorage_admission.core.planning.placement_request import PlacementRequest
from moorage_admission.core.planning.refusal_cache import RefusalCache
from moorage_admission.core.planning.spare_time import SpareTime
from moorage_admission.core.planning.unplaced_ranks import UnplacedRanks
from moorage_admission.core.policy.budget import budget_scores
from moorage_admission.core.policy.budget.scattering_charge import ScatteringCharge
from moorage_admission.core.policy.budget.starts import BudgetStarts
from moorage_admission.core.policy.growth import GrowthPasses
from moorage_admission.core.policy.idle_pools import IdlePools
from moorage_admission.core.policy.queue_order import QueueOrderPass
from moorage_admission.core.policy.quota.preemption_retry import PreemptionRetry
from moorage_admission.core.policy.quota.reservation_choice import ReservationChoice
from moorage_admission.core.queue.backlog import FleetEvent
from moorage_admission.core.queue.flavors import QUOTA_ONLY
from moorage_admission.core.queue.reach import NodeReach, reaches_of
from moorage_admission.core.state.state import State

Pass = Callable[[], PlacementRequest | None]


class WhatIfSource(Protocol):
    """A hub's offers, or shadow mode's comparisons. They are asked before the cycle's passes, and again after them."""

    def next_request(self, cycle_at_rest: bool) -> PlacementRequest | None: ...


def _first_request(passes: Iterable[Pass]) -> PlacementRequest | None:
    for each in passes:
        if request := each():
            return request
    return None


class Cycle:
    def __init__(self, state: State) -> None:
        self._state = state
        self.refusals = RefusalCache()
        self.spare_time = SpareTime()
        self._preemption_retry = PreemptionRetry(state, self.refusals)
        self._reservation_choice = ReservationChoice(state, self.refusals)
        self._queue_order = QueueOrderPass(state, self.refusals, self._reservation_choice)
        self._unplaced_ranks = UnplacedRanks(state)
        self._growth = GrowthPasses(state)
        # One for each quota queue with budgets in this tree.
        self._budget_starts: list[BudgetStarts] = []
        self._scattering_charge = ScatteringCharge(state)
        self._tree: object = None
        self._in_flight: PlacementRequest | None = None
        self._asked_at_changes, self._asked_in_tree = 0, state.tree
        self._feed = ReplicaFeed(state.fleet)
        self.idle_pools = IdlePools(state, self.refusals, self._unplaced_ranks)

    def _run_passes(self) -> PlacementRequest | None:
        # Lost ranks come last again because, once refused, they wait until all other work has had a turn.
        replace_lost_ranks = self._unplaced_ranks.next_request
        return _first_request((replace_lost_ranks, self._growth.fix_sizes, self._serve_backlog, replace_lost_ranks))

    def _serve_backlog(self) -> PlacementRequest | None:
        if self._state.brakes.admissions_paused:
            return _first_request((self._record_what_budgets_are_owed,))
        return _first_request(
            (
                self._wake_what_could_fit,
                self._start_booked_work,
                self._keep_promises_and_start_funded_work,
                self._reserve_ahead_of_new_rivals,
                self._growth.ahead_of_borrowers,
                self._admit_or_preempt_in_queue_order,
                self._reserve_for_blocked_heads,
                self._growth.into_what_is_left,
                self._resume_funded_work,
                self._record_what_budgets_are_owed,
            )
        )

    def _record_what_budgets_are_owed(self) -> None:
        for quota_queue in self._state.queues_with_budgets:
            budget_scores.record_owed(self._state, quota_queue)

    def _wake_what_could_fit(self) -> None:
        """Those behind a refused gang get their turn before it is tried again, or steady churn would starve them."""
        state, retry_refused = self._state, not self._queue_order.was_refused
        state.wakeups.add(FleetEvent.CLOCK)
        for event in state.wakeups.take_events(keep_room=not retry_refused):
            if isinstance(event, FleetEvent):
                self.refusals.expire(event, state.level_of(event))
            if event is FleetEvent.NODES:
                # What has reserved is tried again, in case it can no longer fit at all.
                for reserved in state.reservations.by_uid.values():
                    state.backlog.wake(reserved.entry)
            state.backlog.rose(event)
        if retry_refused:
            self._preemption_retry.take()

    def _start_booked_work(self) -> PlacementRequest | None:
        return booked_starts.next_request(self._state)

    def _keep_promises_and_start_funded_work(self) -> PlacementRequest | None:
        state = self._state
        if state.tree is not self._tree:
            self._tree = state.tree
            self._budget_starts = [BudgetStarts(state, each, self.refusals) for each in state.queues_with_budgets]
        return _first_request([each.next_request for each in self._budget_starts])

    def _resume_funded_work(self) -> PlacementRequest | None:
        return _first_request([each.resume for each in self._budget_starts])

    def _reserve_ahead_of_new_rivals(self) -> PlacementRequest | None:
        return self._reservation_choice.next_request() if self._reservation_choice.has_new_rivals else None

    def _admit_or_preempt_in_queue_order(self) -> PlacementRequest | None:
        request = self._queue_order.next_request()
        if request or not self._queue_order.was_refused:
            return request
        self._queue_order.was_refused = False
        self._wake_what_could_fit()
        return self._queue_order.next_request()

    def _reserve_for_blocked_heads(self) -> PlacementRequest | None:
        """A reservation of quota alone needs no question, and may change what the earlier passes can do."""
        revision = self._state.revision
        request = self._reservation_choice.next_request()
        return request or (self._serve_backlog() if self._state.revision != revision else None)

    def _next_request(self) -> PlacementRequest | None:
        """An order for nodes that needs no victims is no question for placement, so it is answered here."""
        while not self._state.shadow and (request := self._run_passes()):
            if request.gangs[0].pod_sets is not QUOTA_ONLY or request.gangs[0].needs:
                return request
            request.on_answers((Answer(Plan()),), False)
        return None

    def propose(self, what_if: WhatIfSource) -> list[ProposeRequest]:
        if self._in_flight:
            return []
        state = self._state
        state.usage_order.refresh(state.now_ms)
        request = (
            what_if.next_request(cycle_at_rest=False)
            or self._next_request()
            or what_if.next_request(cycle_at_rest=True)
            or self.spare_time.next_request()
        )
        self._scattering_charge.record()
        if not request and self._feed.unsent < CHANGES_PER_MESSAGE:
            return []
        self._in_flight, self._asked_at_changes, self._asked_in_tree = request, state.fleet.changes, state.tree
        return self._feed.proposals(request.gangs if request else (), state.now_ms)

    def _searched_nodes(self) -> frozenset[NodeReach]:
        """Empty unless the question under way may take long."""
        gang = self._in_flight.gangs[0] if self._in_flight else None
        is_slow = gang and (gang.victims or gang.forecast or len(gang.pod_sets) > 1)
        return reaches_of(gang.pod_sets, self._state.fleet.accelerators) if gang and is_slow else frozenset()

    def propose_for_idle_pools(self) -> list[ProposeRequest]:
        return self.idle_pools.propose(self._searched_nodes()) if self.idle_pools.has_stream else []

    def _state_moved(self, answers: Iterable[Answer]) -> bool:
        """A refusal is not overtaken by what happens in other pools, or steady work there would repeat it for ever."""
        if not (self._feed.unsent or self._state.fleet.changes != self._asked_at_changes):
            return False
        searched = self._searched_nodes() if self.idle_pools.has_started_work else None
        if not searched or any(each.plan for each in answers):
            return True
        return self._feed.has_news_for(lambda node: any(each.includes(node) for each in searched))

    def settle(self, response: ProposeResponse) -> None:
        """With `more`, further answers to the same question are to come."""
        request, state_moved = self._in_flight, self._state_moved(response.answers)
        # A plan that was made before ranks fell vacant could take the only nodes that they can have.
        is_outdated = (
            request
            and request.takes_nodes
            and (self._unplaced_ranks.has_new() or self._state.tree is not self._asked_in_tree)
        )
        if not response.more:
            self._in_flight = None
            self.idle_pools.end_search()
        elif request and is_outdated:
            self._in_flight = request._replace(on_answers=lambda *_: None)
        if request and not is_outdated:
            request.on_answers(response.answers, state_moved)

    def restart(self) -> None:
        """Placement's replica is gone, and so are the answers that it owed."""
        self._in_flight = None
        self._feed.close()
        self._feed = ReplicaFeed(self._state.fleet)

    def wake_at_ms(self) -> int | None:
        times = (
            self._state.backlog.lowest_level(FleetEvent.CLOCK),
            self._preemption_retry.due_at_ms,
            self._reservation_choice.wake_at_ms(),
            self._unplaced_ranks.wake_at_ms(),
            self._growth.wake_at_ms(),
            *(each.wake_at_ms() for each in self._budget_starts),
        )
        return min((at_ms for at_ms in times if at_ms and at_ms > self._state.now_ms), default=None)
