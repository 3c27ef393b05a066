"""The pass that admits or preempts in queue order, under every policy. Workloads that simply fit go in batches.

So do like pods that each take the place of one victim, since each leaves the question for the next as it was.
"""

from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from moorage.model.placement import Answer, GangRequest, Refusal
from moorage.model.value import replace
from moorage_admission.core.planning import planner, reserving
from moorage_admission.core.planning.apply import apply_start
from moorage_admission.core.planning.nominate import nominate
from moorage_admission.core.planning.nomination import Inadmissible, Nomination
from moorage_admission.core.planning.openings import awaits_window
from moorage_admission.core.planning.placement_request import PlacementRequest, single
from moorage_admission.core.planning.policy import Policy
from moorage_admission.core.planning.refusal_cache import RefusalCache, stands_until_nodes_change
from moorage_admission.core.policy import swaps
from moorage_admission.core.policy.policies import policy_of
from moorage_admission.core.policy.quota.preemption import may_preempt
from moorage_admission.core.policy.quota.reservation_choice import ReservationChoice
from moorage_admission.core.queue.backlog import QueueEntry
from moorage_admission.core.queue.flavors import FlavorOption
from moorage_admission.core.state.state import State
from moorage_admission.core.wait_reasons.in_backlog import nearest_to_start

MAX_BATCH = 256
# A batch that ran out of workloads does not shrink the next below this, so that each burst need not start from one.
_USUAL_BATCH = 16
# Each swap that holds allows this many more in the next batch.
_SWAP_GROWTH = 7
_EVER_FITS_LIMIT_MS = 200


class _Asked(NamedTuple):
    first: Nomination
    gang: GangRequest
    free_milli_gpus: int


class QueueOrderPass:
    def __init__(self, state: State, refusals: RefusalCache, reservation_choice: ReservationChoice) -> None:
        self._state, self._refusals, self._reservation_choice = state, refusals, reservation_choice
        # What follows a refusal in a batch is wasted, so batches grow only while they succeed.
        self._batch_size = 1
        self._swaps_at_once = 1
        # Whether the last batch ended at a refusal, so that the entries behind it have yet to get their turn.
        self.was_refused = False

    def next_request(self) -> PlacementRequest | None:
        """The next workloads in order, each with quota left after those before it. It parks what cannot start."""
        state = self._state
        batch: list[Nomination] = []
        assumed: list[Nomination] = []
        while entry := state.backlog.next():
            entry, outcome = self._nominate_along_route(entry)
            goes_alone = (
                isinstance(outcome, Inadmissible) or outcome.evicts or planner.changes_what_follows(state, outcome)
            )
            if batch and (goes_alone or entry.route_index > 0):
                # It may be short only of the quota that this batch has assumed.
                break
            if isinstance(outcome, Inadmissible):
                if request := self._ask_if_it_could_ever_fit(entry):
                    return request
                self._park(entry, outcome)
                # Those behind it must not take what it is about to reserve.
                is_first = entry.wait_lists and self._reservation_choice.is_first(entry)
                if is_first and (request := self._reservation_choice.next_request()):
                    return request
                continue
            if outcome.evicts:
                if request := self._evicting_request(outcome):
                    return request
                continue
            batch.append(outcome)
            if goes_alone or len(batch) == self._batch_size:
                break
            assumed.append(outcome)
            state.backlog.remove(outcome.order_key.uid)
            state.assume(entry, outcome.option, +1)
        for nomination in assumed:
            state.assume(nomination.entry, nomination.option, -1)
            state.backlog.add(nomination.entry.equivalents, nomination.order_key)
        gangs = tuple([self._request_for(each) for each in batch])
        return PlacementRequest(gangs, partial(self._apply_batch, batch)) if batch else None

    def _evicting_request(self, nomination: Nomination) -> PlacementRequest | None:
        """None if a gang that needs no more has just been refused the same victims."""
        state, entry, option = self._state, nomination.entry, nomination.option
        gang = self._request_for(nomination)
        if refused := self._refusals.shared_refusal_of_victims(option, gang, state.fleet.changes):
            entry.refused[nomination.key], self.was_refused = refused, True
            return None
        members = entry.equivalents.members[: self._swaps_at_once if swaps.may_repeat(state, nomination) else 1]
        batch = deque(nomination._replace(order_key=each) for each in members)
        return PlacementRequest(
            (gang,) * len(batch),
            partial(self._apply_evicting, _Asked(nomination, gang, state.fleet.free_milli_gpus), batch),
        )

    def _apply_evicting(
        self, asked: _Asked, batch: deque[Nomination], answers: Sequence[Answer], state_moved: bool
    ) -> None:
        """`batch` has those that are yet to be answered, as the answers may come in parts."""
        state, (first, gang, free_milli_gpus) = self._state, asked
        for answer in answers if batch else ():
            nomination = batch.popleft()
            is_swap = answer.plan and swaps.is_exact(state, nomination, answer.plan)
            if nomination.order_key is first.order_key:
                if answer.refusal and not state_moved:
                    self._share(nomination, gang, answer.refusal)
                started = self._apply_batch([nomination], (answer,), state_moved)
            else:
                room_came = state.fleet.free_milli_gpus > free_milli_gpus
                is_next = answer.plan and not room_came and swaps.is_next(self._policy_of(first.entry), nomination)
                started = bool(is_next) and self._apply(nomination, answer, state_moved=True)
            if not (started and is_swap):
                self._swaps_at_once = 1
                batch.clear()
                return
            self._swaps_at_once = min(self._swaps_at_once + _SWAP_GROWTH, MAX_BATCH)

    def _share(self, nomination: Nomination, gang: GangRequest, refusal: Refusal) -> None:
        """The reason that is given to work with a namespace quota or an order is not placement's."""
        state = self._state
        if not (nomination.option.order or state.workloads[nomination.order_key.uid].spec.namespace_quotas):
            self._refusals.share_refusal_of_victims(nomination.option, gang, refusal, state.fleet.changes)

    def _request_for(self, nomination: Nomination) -> GangRequest:
        workload = self._state.workloads[nomination.order_key.uid]
        return planner.request_for(self._policy_of(nomination.entry), nomination, workload)

    def _policy_of(self, entry: QueueEntry) -> Policy:
        return policy_of(self._state, entry.quota_queue, self._refusals)

    def _nominate_along_route(self, entry: QueueEntry) -> tuple[QueueEntry, Nomination | Inadmissible]:
        """A later queue of a route gets the workload only if no earlier one can take it."""
        for earlier in entry.equivalents.entries[: entry.route_index]:
            if isinstance(outcome := nominate(self._policy_of(earlier), earlier), Nomination):
                return earlier, outcome
        return entry, nominate(self._policy_of(entry), entry)

    def _ask_if_it_could_ever_fit(self, entry: QueueEntry) -> PlacementRequest | None:
        """Or a gang that lacks quota would wait, reserve and count as demand for nodes that it can never use."""
        for option in filter(self._refusals.is_untried, entry.options):
            gang = replace(option.gang, time_limit_ms=_EVER_FITS_LIMIT_MS)
            return single(gang, partial(self._note_if_it_could_ever_fit, option), takes_nodes=False)
        return None

    def _note_if_it_could_ever_fit(self, option: FlavorOption, answer: Answer, _state_moved: bool) -> None:
        if answer.refusal and stands_until_nodes_change(answer.refusal):
            self._refusals.add(option, answer.refusal, self._state.now_ms)
        else:
            self._refusals.note_possible(option)

    def _park(self, entry: QueueEntry, why: Inadmissible) -> None:
        state = self._state
        reserved = state.reservations.by_uid.get(entry.first.uid)
        awaits_reopening = (
            reserved
            and reserved.promised
            and (
                awaits_window(state, reserved.option, self._refusals)
                or not reserved.node_set.isdisjoint(state.health.quarantined)
            )
        )
        if reserved and not awaits_reopening and self._refusals.for_want_of_nodes(reserved.option):
            reserving.drop(state, entry.first.uid, "There are no longer nodes for it.")
            return
        state.backlog.park(entry, why.hints, may_preempt(state, entry.quota_queue))
        entry.wait = nearest_to_start(state.tree, why.waits)
        waits = [each.wait for each in entry.equivalents.entries if each.wait]
        if len(waits) == len(entry.equivalents.entries):
            state.set_reason(entry.equivalents, nearest_to_start(state.tree, waits))

    def _apply_batch(self, batch: list[Nomination], answers: Sequence[Answer], state_moved: bool) -> bool:
        """Says whether all of them started."""
        self.was_refused = False
        for nomination, answer in zip(batch, answers, strict=False):
            if not self._apply(nomination, answer, state_moved):
                # Each answer assumed that all before it would be admitted.
                self._batch_size = 1
                return False
        if len(batch) == self._batch_size:
            self._batch_size = min(2 * self._batch_size, MAX_BATCH)
        else:
            self._batch_size = max(len(batch), min(self._batch_size, _USUAL_BATCH))
        return True

    def _apply(self, nomination: Nomination, answer: Answer, state_moved: bool) -> bool:
        """Says whether the workload started."""
        state, entry, uid = self._state, nomination.entry, nomination.order_key.uid
        if state.backlog.class_of(uid) is not entry.equivalents:
            return False
        decision = planner.decide(self._policy_of(entry), nomination, state.workloads[uid], answer, state_moved)
        if isinstance(decision, planner.Refused):
            self._refusals.remember(nomination, decision.refusal, state.now_ms)
            self.was_refused = True
        if not isinstance(decision, planner.Start):
            return False
        started, deferred = apply_start(state, decision)
        if deferred:
            entry.refused[nomination.key] = deferred
        elif started:
            entry.equivalents.wait = None
            self._refusals.note_possible(nomination.option)
            if entry.equivalents.members and nomination.evicts:
                state.backlog.wake(entry)
        return started
