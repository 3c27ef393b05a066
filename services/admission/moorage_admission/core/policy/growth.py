"""The passes that give runs pods above their minimum. They evict nobody, but may even out other such pods."""

from collections.abc import Callable, Hashable, Iterator
from functools import partial
from itertools import islice

from moorage.model.placement import Answer, Cap, GangRequest, Need, VictimRule, VictimSet
from moorage.model.value import replace
from moorage.model.workload import Shrinking
from moorage.store import quota
from moorage.store.queue_tree import Demand
from moorage.store.store import title
from moorage.store.transitions import changed
from moorage_admission.core.accounting.accounts import EXTRA_PODS_CHARGE, Account, charge_key
from moorage_admission.core.plan_checks.victim_check import forbidden_shrink
from moorage_admission.core.planning.extra_ranks import ExtraRanks
from moorage_admission.core.planning.placement_request import PlacementRequest, single
from moorage_admission.core.policy import extra_shares
from moorage_admission.core.state.deadlines import resize_interval_ms
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import evictions, owner_resizes, shrinking

# How many runs are tried for the pods that they owe another.
_RIVALS = 4


class GrowthPasses:
    def __init__(self, state: State) -> None:
        self._state = state
        # What placement has refused, as of one count of the fleet's changes.
        self._refused: set[Hashable] = set()
        self._refused_at = -1
        # The revision and the count of changes at which nothing could grow, and until when that holds.
        self._at_rest: tuple[int, int] | None = None
        self._wake_at_ms: int | None = None

    def wake_at_ms(self) -> int | None:
        return self._wake_at_ms if self._state.growing.room_for else None

    def _may_resize(self, uid: str) -> bool:
        state = self._state
        at_ms = state.workloads[uid].status.resized_at_ms
        if not at_ms or (at_ms := at_ms + resize_interval_ms(state.catalog.settings)) <= state.now_ms:
            return True
        self._wake_at_ms = min(at_ms, self._wake_at_ms or at_ms)
        return False

    def _in_order(self) -> list[ExtraRanks]:
        state = self._state
        if self._refused_at != state.fleet.changes:
            self._refused, self._refused_at = set(), state.fleet.changes

        def order(each: ExtraRanks) -> tuple[float, ...]:
            share = extra_shares.order_key(each.account, each.accelerator, state.catalog.accelerators)
            return *share, each.workload.status.arrival

        able = (uid for uid in state.growing.room_for if uid in state.usage.accounts and self._may_resize(uid))
        runs = (ExtraRanks(state, uid) for uid in able)
        return sorted((each for each in runs if not (each.are_firm or each.account.queue.inactive)), key=order)

    def _into_free_room(self, run: ExtraRanks, is_allowed: Callable[[Demand], bool]) -> PlacementRequest | None:
        size = run.milli_gpus_per_slice
        slices = run.most_slices(self._state.fleet.free_milli_gpus // size if size else run.wanted_slices, is_allowed)
        request = run.request(slices) if slices and (run.are_firm or run.refusal_key not in self._refused) else None
        return single(request, partial(self._grow, run.uid, request)) if request else None

    def fix_sizes(self) -> PlacementRequest | None:
        """Under partial admission a run takes all that it can before anything else starts, and never more."""
        state = self._state
        for uid in [uid for uid in state.growing.room_for if state.workloads[uid].spec.partial_admission]:
            run = ExtraRanks(state, uid) if uid in state.usage.accounts else None
            is_braked = state.brakes.admissions_paused or (run and run.account.queue.inactive)
            if run and not is_braked and (request := self._into_free_room(run, run.has_quota)):
                return request
            state.put(changed(state.workloads[uid], resized_at_ms=state.now_ms))
        return None

    def ahead_of_borrowers(self) -> PlacementRequest | None:
        """A queue's own quota goes to its own runs before it is lent."""
        entry = self._state.backlog.next() if self._state.growing.room_for else None
        for run in self._in_order() if entry and entry.quota_queue.parent and entry.steps_to_borrow() else ():
            if run.demand(1) and (request := self._into_free_room(run, partial(_is_within_own_quota, run))):
                return request
        return None

    def into_what_is_left(self) -> PlacementRequest | None:
        state = self._state
        is_due = self._wake_at_ms is not None and self._wake_at_ms <= state.now_ms
        if not state.growing.room_for or (self._at_rest == (state.revision, state.fleet.changes) and not is_due):
            return None
        self._wake_at_ms = None
        runs = self._in_order()
        free = (self._into_free_room(run, run.has_quota) for run in runs)
        request = next(filter(None, free), None) or next(
            (each for run in runs for each in self._from_rivals(run)), None
        )
        self._at_rest = None if request else (state.revision, state.fleet.changes)
        return request

    def _grow(self, uid: str, request: GangRequest, answer: Answer, state_moved: bool) -> None:
        state = self._state
        if uid not in state.growing.room_for or uid not in state.usage.accounts:
            return
        run = ExtraRanks(state, uid)
        if answer.plan and (grown := run.grown_by(answer.plan, request)):
            owner_resizes.grow(state, grown)
        elif run.are_firm and not (answer.plan and state_moved):
            state.put(changed(run.workload, resized_at_ms=state.now_ms))
        elif not state_moved:
            self._refused.add(run.refusal_key)

    def _from_rivals(self, run: ExtraRanks) -> Iterator[PlacementRequest]:
        """It gets no claim: it is the first to grow once their pods have left, unless a minimum needs the room."""
        state, wanted = self._state, run.accelerator
        others = {uid: each for of_queue in state.usage.shrinkable.values() for uid, each in of_queue.items()}
        told = (part for uid in others for part in state.workloads[uid].status.shrinks)
        if not wanted or state.brakes.evictions_paused or any(each.by == run.uid for each in told):
            return
        owed = {
            uid: extra_shares.owed_by(each, run.account, wanted, state.catalog.accelerators)
            for uid, each in others.items()
            if uid != run.uid and wanted in each.extra and not state.workloads[uid].status.shrinks
        }
        enough = (
            uid for uid in sorted(owed, key=lambda uid: (-owed[uid], uid)) if owed[uid] >= run.milli_gpus_per_slice
        )
        for uid in islice(filter(self._may_resize, enough), _RIVALS):
            if (run.uid, uid) not in self._refused and (request := self._request_from(run, uid, owed[uid])):
                yield single(request, partial(self._even_out, run.uid, uid, request), takes_nodes=False)

    def _request_from(self, run: ExtraRanks, uid: str, owed_milli_gpus: int) -> GangRequest | None:
        state, own = self._state, run.account.quota_queue
        rival = state.usage.accounts[uid]
        slices = run.most_slices(owed_milli_gpus // run.milli_gpus_per_slice, partial(_could_free, rival, run))
        if not (request := run.request(slices)):
            return None
        pods = state.fleet.allocations[uid].charges[EXTRA_PODS_CHARGE] * owed_milli_gpus // rival.extra_milli_gpus
        shortages = quota.shortages(own, run.demand(slices))
        return replace(
            request,
            victims=(VictimRule(uid, shrink_only=True),),
            needs=tuple(Need(charge_key(each.flavor_resource), each.excess, VictimSet((uid,))) for each in shortages),
            caps=(Cap(EXTRA_PODS_CHARGE, pods, (uid,), on_shrinks=True),),
        )

    def _even_out(self, uid: str, rival: str, request: GangRequest, answer: Answer, state_moved: bool) -> None:
        state, plan = self._state, answer.plan
        if state_moved or uid not in state.growing.room_for:
            return
        self._refused.add((uid, rival))
        if plan and plan.shrinks and not (forbidden_shrink(plan, request, state) or evictions.would_defer(state, plan)):
            evictions.defer_plan(state, uid, plan)
            why = Shrinking(by=uid, message=f"{title(state.workloads[uid])} is owed a share of the idle GPUs.")
            shrinking.shrink(state, rival, plan.shrinks[0].ranks, why)


def _is_within_own_quota(run: ExtraRanks, demand: Demand) -> bool:
    return run.has_quota(demand) and not any(quota.above_own_quota(run.account.quota_queue, demand))


def _could_free(rival: Account, run: ExtraRanks, demand: Demand) -> bool:
    """Whether the run is short only of quota that it shares with the rival."""
    own = run.account.quota_queue
    shortages = quota.shortages(own, demand)
    return demand.keys() <= own.quota.keys() and all(each.queue in rival.quota_queue.path for each in shortages)
