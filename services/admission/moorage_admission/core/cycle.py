"""The scheduling cycle: propose a batch to placement, then settle its answers against the state of that moment."""

from collections.abc import Callable
from typing import NamedTuple

from moorage.model.placement import Answer, GangRequest, Plan, ProposeRequest, ProposeResponse, Refusal, RefusalCause
from moorage.model.value import replace
from moorage.store.queue_tree import OrderKey
from moorage_admission.core.checks.victim_check import violation_in_start
from moorage_admission.core.cluster.fleet import CHANGES_PER_MESSAGE
from moorage_admission.core.planning.exclusions import funding_of_plain_start, with_exclusions
from moorage_admission.core.planning.nominate import (
    Inadmissible,
    Nomination,
    RefusalCache,
    about_quota,
    nearest_to_start,
    nominate,
    wait_for,
)
from moorage_admission.core.planning.placement_request import PlacementRequest
from moorage_admission.core.planning.unplaced_ranks import UnplacedRanks
from moorage_admission.core.policy.budget import budget_scores
from moorage_admission.core.policy.budget.starts import BudgetStarts
from moorage_admission.core.policy.quota.preemption import preemption_strategies
from moorage_admission.core.policy.quota.preemption_retry import PreemptionRetry
from moorage_admission.core.policy.quota.reservation_choice import ReservationChoice
from moorage_admission.core.queue.backlog import FleetEvent, QueueEntry
from moorage_admission.core.queue.flavors import QUOTA_ONLY
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import evictions, starting

MAX_BATCH = 256
# A batch that ran out of workloads does not shrink the next below this, so that each burst need not start from one.
_USUAL_BATCH = 16


class _Ask(NamedTuple):
    entry: QueueEntry
    order_key: OrderKey
    attempt: Nomination


_Question = tuple[list[_Ask] | PlacementRequest, tuple[GangRequest, ...]]


class Cycle:
    def __init__(self, state: State) -> None:
        self._state = state
        self.refusals = RefusalCache()
        self._preemption_retry = PreemptionRetry(state, self.refusals)
        self._reservation_choice = ReservationChoice(state, self.refusals)
        self._unplaced_ranks = UnplacedRanks(state)
        self._budget_starts: list[BudgetStarts] = []
        self._tree: object = None
        self._in_flight: list[_Ask] | PlacementRequest = []
        self._asked_at_changes = 0
        # What follows a refusal in a batch is wasted, so batches grow only while they succeed.
        self._batch_size = 1
        self._cut_short = False

    def restart(self) -> None:
        """The replica is gone, and so are the answers that it owed."""
        self._in_flight = []
        self._state.fleet.forget_replica()

    def wake_at_ms(self) -> int | None:
        times = (
            self._state.backlog.lowest_level(FleetEvent.CLOCK),
            self._preemption_retry.due_at_ms,
            self._reservation_choice.wake_at_ms(),
            self._unplaced_ranks.wake_at_ms(),
            *(each.wake_at_ms() for each in self._budget_starts),
        )
        return min((at_ms for at_ms in times if at_ms and at_ms > self._state.now_ms), default=None)

    def propose(self, aside: Callable[[bool], PlacementRequest | None]) -> list[ProposeRequest]:
        """`aside` may have a question of its own: ahead of the cycle's, and with True once the cycle has none."""
        if self._in_flight:
            return []
        state = self._state
        state.usage_order.refresh(state.now_ms)
        work, gangs = self._as_question(aside(False)) or self._next_question()
        if not work:
            work, gangs = self._as_question(aside(True)) or ([], ())
        if not work and state.fleet.unsent < CHANGES_PER_MESSAGE:
            return []
        self._in_flight, self._asked_at_changes = work, state.fleet.changes
        earlier = list(state.fleet.take_changes())
        last = earlier.pop() if earlier else None
        return [*map(ProposeRequest, earlier), ProposeRequest(last, gangs, state.now_ms, stop_at_refusal=True)]

    def _as_question(self, asked: PlacementRequest | None) -> _Question | None:
        return (asked, self._requests(asked)) if asked else None

    def _requests(self, work: list[_Ask] | PlacementRequest) -> tuple[GangRequest, ...]:
        if isinstance(work, PlacementRequest):
            return (self._within_budgets(work.request) if work.may_evict else work.request, *work.others)
        return tuple(map(self._request_for, work))

    def _request_for(self, ask: _Ask) -> GangRequest:
        state, strategy = self._state, ask.attempt.strategy
        if strategy is None:
            return ask.attempt.option.gang
        return self._within_budgets(
            state.namespace_quotas.freeing_room(state.workloads[ask.order_key.uid], strategy.request())
        )

    def _within_budgets(self, request: GangRequest) -> GangRequest:
        caps = self._state.disruption_budgets.caps() if request.victims else ()
        return replace(request, caps=request.caps + caps) if caps else request

    def _next_question(self) -> _Question:
        """Vacant ranks go first. An order that needs no victims is no question for placement, and is made here."""
        if self._state.shadow:
            return [], ()
        while True:
            work = self._unplaced_ranks.next_request() or self._next_work() or self._unplaced_ranks.next_request() or []
            gangs = self._requests(work)
            if not gangs or gangs[0].pod_sets is not QUOTA_ONLY or gangs[0].needs:
                return work, gangs
            self._settle(work, (Answer(Plan()),), state_moved=False)

    def _next_work(self) -> list[_Ask] | PlacementRequest:
        """Funded starts, then whatever else fits or may evict, then reservations for what is left."""
        state = self._state
        if state.tree is not self._tree:
            self._tree = state.tree
            self._budget_starts = [
                BudgetStarts(state, each, self.refusals) for each in state.tree.values() if each.has_budgets
            ]
        if state.brakes.admissions_paused:
            for quota_queue in (each for each in state.tree.values() if each.has_budgets):
                budget_scores.record_owed(state, quota_queue)
            return []
        # Those behind a refused gang get their turn before it is tried again, or steady churn would starve them.
        self._requeue(everything=not self._cut_short)
        for starts in self._budget_starts:
            if asked := starts.next_request():
                return asked
        if self._reservation_choice.has_new_rivals and (asked := self._reservation_choice.next_request()):
            return asked
        work = self._gather()
        if not work and self._cut_short:
            self._cut_short = False
            self._requeue(everything=True)
            work = self._gather()
        if isinstance(work, PlacementRequest) or work:
            return work
        revision = state.revision
        return self._reservation_choice.next_request() or (self._next_work() if state.revision != revision else [])

    def _requeue(self, everything: bool) -> None:
        state = self._state
        state.wakeups.add(FleetEvent.CLOCK)
        for event in state.wakeups.take_events(keep_room=not everything):
            if isinstance(event, FleetEvent):
                self.refusals.expire(event, state.level_of(event))
            state.backlog.rose(event)
        if everything:
            self._preemption_retry.take()

    def _first_able(self, entry: QueueEntry) -> tuple[QueueEntry, Nomination | Inadmissible]:
        """A later queue of a route gets the workload only if no earlier one can take it."""
        for earlier in entry.equivalents.entries[: entry.number]:
            outcome = nominate(self._state, earlier, self.refusals)
            if isinstance(outcome, Nomination):
                return earlier, outcome
        return entry, nominate(self._state, entry, self.refusals)

    def _park(self, entry: QueueEntry, blocked: Inadmissible) -> None:
        self._state.backlog.park(entry, blocked.hints)
        entry.wait = nearest_to_start(self._state, blocked.waits)
        waits = [each.wait for each in entry.equivalents.entries if each.wait]
        if len(waits) == len(entry.equivalents.entries):
            self._state.set_reason(entry.equivalents, nearest_to_start(self._state, waits))

    def _gather(self) -> list[_Ask] | PlacementRequest:
        """The next workloads in line, each with quota left after those before it. The state ends as it began."""
        state = self._state
        asks: list[_Ask] = []
        assumed: list[_Ask] = []
        while entry := state.backlog.next():
            entry, outcome = self._first_able(entry)
            if asks and (isinstance(outcome, Inadmissible) or outcome.strategy or outcome.option.order or entry.number):
                # It may be short only of the quota that this batch has pencilled in.
                break
            if isinstance(outcome, Inadmissible):
                self._park(entry, outcome)
                # Those behind it must not take what it is about to reserve.
                if self._reservation_choice.is_first(entry) and (asked := self._reservation_choice.next_request()):
                    return asked
                continue
            asks.append(_Ask(entry, entry.first, outcome))
            if len(asks) == self._batch_size or outcome.strategy or outcome.option.order:
                break
            assumed.append(asks[-1])
            state.backlog.remove(asks[-1].order_key.uid)
            state.assume(entry, outcome.option, +1)
        for entry, order_key, attempt in assumed:
            state.assume(entry, attempt.option, -1)
            state.backlog.add(entry.equivalents, order_key)
        return asks

    def settle(self, response: ProposeResponse) -> None:
        asks, self._in_flight = self._in_flight, []
        state_moved = self._state.fleet.unsent > 0 or self._state.fleet.changes != self._asked_at_changes
        # A plan that was made before ranks fell vacant could take the only nodes that they can have.
        if not (self._unplaced_ranks.has_new() and (not isinstance(asks, PlacementRequest) or asks.may_evict)):
            self._settle(asks, response.answers, state_moved)

    def _settle(self, asks: list[_Ask] | PlacementRequest, answers: tuple[Answer, ...], state_moved: bool) -> None:
        if isinstance(asks, PlacementRequest):
            for answer in answers:
                asks.settle(answer, state_moved)
            return
        self._cut_short = False
        for ask, answer in zip(asks, answers, strict=False):
            if not self._settle_one(ask, answer, state_moved):
                # Each answer assumed that all before it would be admitted.
                self._batch_size = 1
                return
        if len(asks) == self._batch_size:
            self._batch_size = min(2 * self._batch_size, MAX_BATCH)
        elif asks:
            self._batch_size = max(len(asks), min(self._batch_size, _USUAL_BATCH))

    def _violation(self, ask: _Ask, plan: Plan) -> str | None:
        state, (entry, _, attempt) = self._state, ask
        plain = next(each for each in entry.options if each.assignments is attempt.option.assignments)
        *_, loosest = with_exclusions(state, entry, plain)
        request, strategy = loosest.gang, None
        if plan.victims:
            strategy = next(
                (
                    strategy
                    for strategy in preemption_strategies(state, entry, attempt.option)
                    if attempt.strategy and strategy.key == attempt.strategy.key
                ),
                None,
            )
            request = replace(strategy.request(), held_nodes=request.held_nodes) if strategy else request
        return violation_in_start(
            state, plan, request, entry.quota_queue, plain.demand, bool(strategy and strategy.within_own_quota)
        )

    def _settle_one(self, ask: _Ask, answer: Answer, state_moved: bool) -> bool:
        state, (entry, order_key, attempt) = self._state, ask
        if state.backlog.class_of(order_key.uid) is not entry.equivalents:
            return False
        refusal = answer.refusal or Refusal(RefusalCause.OUT_OF_TIME)
        if answer.plan:
            violation = self._violation(ask, answer.plan)
            if violation is None and starting.is_turned_back(
                state, state.workloads[order_key.uid], attempt.option, answer.plan
            ):
                return False
            if (
                violation is None
                and attempt.strategy
                and (held := evictions.defer_plan(state, order_key.uid, answer.plan))
            ):
                entry.refused[attempt.strategy.key] = held
                return False
            if violation is None:
                why = attempt.strategy.why if attempt.strategy else ""
                starting.take(
                    state,
                    state.workloads[order_key.uid],
                    entry,
                    attempt.option,
                    answer.plan,
                    why,
                    funding_of_plain_start(entry),
                )
                entry.equivalents.wait = None
                if entry.equivalents.members and attempt.strategy:
                    state.backlog.wake(entry)
                return True
            if state_moved:
                return False
            refusal = Refusal(RefusalCause.OUT_OF_TIME, f"Placement's plan was not used, because {violation}.")
        if attempt.strategy and (short := state.namespace_quotas.shortfall(state.workloads[order_key.uid])):
            refusal = replace(refusal, message=short.message)
        elif attempt.strategy and attempt.option.order:
            refusal = about_quota(refusal)
        if attempt.strategy and refusal.cause is not RefusalCause.NEVER_FITS:
            entry.refused[attempt.strategy.key] = wait_for(refusal)
        else:
            self.refusals.add(attempt.option, refusal, state.now_ms)
        self._cut_short = True
        return False
