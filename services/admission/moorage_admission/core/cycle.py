"""The scheduling cycle: propose a batch to placement, then settle its answers against the state of that moment."""

from collections.abc import Callable
from typing import NamedTuple

from moorage.deciding.tree import Ticket
from moorage.model.placement import Answer, GangRequest, Plan, ProposeRequest, ProposeResponse, Refusal, RefusalCause
from moorage.model.value import replace
from moorage_admission.core import budgets, claims, evictions
from moorage_admission.core.backlog import Lane, Signal
from moorage_admission.core.barriers import fenced, funding_in_line
from moorage_admission.core.elections import Elections
from moorage_admission.core.errands import Errand
from moorage_admission.core.flavors import QUOTA_ONLY
from moorage_admission.core.fleet import CHANGES_PER_MESSAGE
from moorage_admission.core.preemption import ways_for
from moorage_admission.core.second_looks import SecondLooks
from moorage_admission.core.slicing import Slicer
from moorage_admission.core.state import State
from moorage_admission.core.vacancies import Vacancies
from moorage_admission.core.verdicts import Attempt, Blocked, Refusals, about_quota, most_hopeful, verdict, wait_for
from moorage_admission.core.victim_check import flaw_in_start

MAX_BATCH = 256
# A batch that ran out of workloads does not shrink the next below this, so that each burst need not start from one.
_USUAL_BATCH = 16


class _Ask(NamedTuple):
    lane: Lane
    ticket: Ticket
    attempt: Attempt


_Question = tuple[list[_Ask] | Errand, tuple[GangRequest, ...]]


class Cycle:
    def __init__(self, state: State) -> None:
        self._state = state
        self.refusals = Refusals()
        self._second_looks = SecondLooks(state, self.refusals)
        self._elections = Elections(state, self.refusals)
        self._vacancies = Vacancies(state)
        self._slicers: list[Slicer] = []
        self._tree: object = None
        self._in_flight: list[_Ask] | Errand = []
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
            self._state.backlog.lowest_level(Signal.CLOCK),
            self._second_looks.due_at_ms,
            self._elections.wake_at_ms(),
            self._vacancies.wake_at_ms(),
            *(each.wake_at_ms() for each in self._slicers),
        )
        return min((at_ms for at_ms in times if at_ms and at_ms > self._state.now_ms), default=None)

    def propose(self, aside: Callable[[bool], Errand | None]) -> list[ProposeRequest]:
        """`aside` may have a question of its own: ahead of the cycle's, and with True once the cycle has none."""
        if self._in_flight:
            return []
        state = self._state
        state.scores.refresh(state.now_ms)
        work, gangs = self._as_question(aside(False)) or self._next_question()
        if not work:
            work, gangs = self._as_question(aside(True)) or ([], ())
        if not work and state.fleet.unsent < CHANGES_PER_MESSAGE:
            return []
        self._in_flight, self._asked_at_changes = work, state.changes
        earlier = list(state.fleet.take_changes())
        last = earlier.pop() if earlier else None
        return [*map(ProposeRequest, earlier), ProposeRequest(last, gangs, state.now_ms, stop_at_refusal=True)]

    def _as_question(self, errand: Errand | None) -> _Question | None:
        return (errand, self._requests(errand)) if errand else None

    def _requests(self, work: list[_Ask] | Errand) -> tuple[GangRequest, ...]:
        if isinstance(work, Errand):
            return (self._within_budgets(work.request) if work.may_evict else work.request, *work.others)
        return tuple(map(self._request_for, work))

    def _request_for(self, ask: _Ask) -> GangRequest:
        state, way = self._state, ask.attempt.way
        if way is None:
            return ask.attempt.option.gang
        return self._within_budgets(state.namespace_quotas.freeing_room(state.workloads[ask.ticket.uid], way.request()))

    def _within_budgets(self, request: GangRequest) -> GangRequest:
        caps = self._state.disruptions.caps() if request.victims else ()
        return replace(request, caps=request.caps + caps) if caps else request

    def _next_question(self) -> _Question:
        """Vacant ranks go first. An order that needs no victims is no question for placement, and is made here."""
        if self._state.shadow:
            return [], ()
        while True:
            work = self._vacancies.next_errand() or self._next_work() or self._vacancies.next_errand() or []
            gangs = self._requests(work)
            if not gangs or gangs[0].pod_sets is not QUOTA_ONLY or gangs[0].needs:
                return work, gangs
            self._settle(work, (Answer(Plan()),), state_moved=False)

    def _next_work(self) -> list[_Ask] | Errand:
        """Funded starts, then whatever else fits or may evict, then reservations for what is left."""
        state = self._state
        if state.tree is not self._tree:
            self._tree = state.tree
            self._slicers = [Slicer(state, each, self.refusals) for each in state.tree.values() if each.sliced]
        if state.brakes.admissions_paused:
            for holder in (each for each in state.tree.values() if each.sliced):
                budgets.record_owed(state, holder)
            return []
        # Those behind a refused gang get their turn before it is tried again, or steady churn would starve them.
        self._open_gates(everything=not self._cut_short)
        for slicer in self._slicers:
            if errand := slicer.next_errand():
                return errand
        if self._elections.has_new_rivals and (errand := self._elections.next_errand()):
            return errand
        work = self._gather()
        if not work and self._cut_short:
            self._cut_short = False
            self._open_gates(everything=True)
            work = self._gather()
        if isinstance(work, Errand) or work:
            return work
        revision = state.revision
        return self._elections.next_errand() or (self._next_work() if state.revision != revision else [])

    def _open_gates(self, everything: bool) -> None:
        state = self._state
        state.risen[Signal.CLOCK] = None
        for gauge in [gauge for gauge in state.risen if everything or gauge is not Signal.ROOM]:
            del state.risen[gauge]
            if isinstance(gauge, Signal):
                self.refusals.expire(gauge, state.read(gauge))
            state.backlog.rose(gauge)
        if everything:
            self._second_looks.take()

    def _first_able(self, lane: Lane) -> tuple[Lane, Attempt | Blocked]:
        """A later queue of a route gets the workload only if no earlier one can take it."""
        for earlier in lane.bucket.lanes[: lane.number]:
            outcome = verdict(self._state, earlier, self.refusals)
            if isinstance(outcome, Attempt):
                return earlier, outcome
        return lane, verdict(self._state, lane, self.refusals)

    def _park(self, lane: Lane, blocked: Blocked) -> None:
        self._state.backlog.park(lane, blocked.obstacles)
        lane.wait = most_hopeful(self._state, blocked.waits)
        waits = [each.wait for each in lane.bucket.lanes if each.wait]
        if len(waits) == len(lane.bucket.lanes):
            self._state.tell(lane.bucket, most_hopeful(self._state, waits))

    def _gather(self) -> list[_Ask] | Errand:
        """The next workloads in line, each with quota left after those before it. The state ends as it began."""
        state = self._state
        asks: list[_Ask] = []
        pencilled: list[_Ask] = []
        while lane := state.backlog.next():
            lane, outcome = self._first_able(lane)
            if asks and (isinstance(outcome, Blocked) or outcome.way or outcome.option.order or lane.number):
                # It may be short only of the quota that this batch has pencilled in.
                break
            if isinstance(outcome, Blocked):
                self._park(lane, outcome)
                # Those behind it must not take what it is about to reserve.
                if self._elections.is_first(lane) and (errand := self._elections.next_errand()):
                    return errand
                continue
            asks.append(_Ask(lane, lane.bucket.tickets[0], outcome))
            if len(asks) == self._batch_size or outcome.way or outcome.option.order:
                break
            pencilled.append(asks[-1])
            state.backlog.remove(asks[-1].ticket.uid)
            state.pencil(lane, outcome.option, +1)
        for lane, ticket, attempt in pencilled:
            state.pencil(lane, attempt.option, -1)
            state.backlog.add(lane.bucket, ticket)
        return asks

    def settle(self, response: ProposeResponse) -> None:
        asks, self._in_flight = self._in_flight, []
        state_moved = self._state.fleet.unsent > 0 or self._state.changes != self._asked_at_changes
        # A plan that was made before ranks fell vacant could take the only nodes that they can have.
        if not (self._vacancies.has_new() and (not isinstance(asks, Errand) or asks.may_evict)):
            self._settle(asks, response.answers, state_moved)

    def _settle(self, asks: list[_Ask] | Errand, answers: tuple[Answer, ...], state_moved: bool) -> None:
        if isinstance(asks, Errand):
            for answer in answers:
                asks.settle(answer, state_moved)
            return
        self._cut_short = False
        awaited = len(self._state.health.awaited)
        for ask, answer in zip(asks, answers, strict=False):
            # An earlier start of this batch may have been the last that an unproven node takes.
            if not self._settle_one(ask, answer, state_moved or len(self._state.health.awaited) != awaited):
                # Each answer assumed that all before it would be admitted.
                self._batch_size = 1
                return
        if len(asks) == self._batch_size:
            self._batch_size = min(2 * self._batch_size, MAX_BATCH)
        elif asks:
            self._batch_size = max(len(asks), min(self._batch_size, _USUAL_BATCH))

    def _flaw(self, ask: _Ask, plan: Plan) -> str | None:
        state, (lane, _, attempt) = self._state, ask
        plain = next(each for each in lane.options if each.assignments is attempt.option.assignments)
        *_, loosest = fenced(state, lane, plain)
        request, way = loosest.gang, None
        if plan.victims:
            way = next(
                (way for way in ways_for(state, lane, attempt.option) if attempt.way and way.key == attempt.way.key),
                None,
            )
            request = replace(way.request(), held_nodes=request.held_nodes) if way else request
        return flaw_in_start(state, plan, request, lane.holder, plain.demand, bool(way and way.modest))

    def _settle_one(self, ask: _Ask, answer: Answer, state_moved: bool) -> bool:
        state, (lane, ticket, attempt) = self._state, ask
        if state.backlog.bucket_of(ticket.uid) is not lane.bucket:
            return False
        refusal = answer.refusal or Refusal(RefusalCause.OUT_OF_TIME)
        if answer.plan:
            flaw = self._flaw(ask, answer.plan)
            if flaw is None and claims.is_turned_back(state, state.workloads[ticket.uid], attempt.option, answer.plan):
                return False
            if flaw is None and attempt.way and (held := evictions.hold_plan(state, ticket.uid, answer.plan)):
                lane.refused[attempt.way.key] = held
                return False
            if flaw is None:
                why = attempt.way.why if attempt.way else ""
                claims.take(
                    state, state.workloads[ticket.uid], lane, attempt.option, answer.plan, why, funding_in_line(lane)
                )
                lane.bucket.wait = None
                if lane.bucket.tickets and attempt.way:
                    state.backlog.wake(lane)
                return True
            if state_moved:
                return False
            refusal = Refusal(RefusalCause.OUT_OF_TIME, f"Placement's plan was not used, because {flaw}.")
        if attempt.way and (short := state.namespace_quotas.shortfall(state.workloads[ticket.uid])):
            refusal = replace(refusal, message=short.message)
        elif attempt.way and attempt.option.order:
            refusal = about_quota(refusal)
        if attempt.way and refusal.cause is not RefusalCause.NEVER_FITS:
            lane.refused[attempt.way.key] = wait_for(refusal)
        else:
            self.refusals.add(attempt.option, refusal, state.now_ms)
        self._cut_short = True
        return False
