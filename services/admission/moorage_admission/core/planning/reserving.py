"""Makes, updates and ends reservations. A timed one is a promise. An untimed one keeps nodes as they come free."""

from functools import partial

from moorage.model.accelerators import MILLI_PER_GPU
from moorage.model.calendar import CalendarKind
from moorage.model.config import NEVER
from moorage.model.matching import suits
from moorage.model.placement import Answer, Forecast, Need, Plan, VictimRule, VictimSet
from moorage.model.value import replace
from moorage.model.workload import Reservation, Workload
from moorage.store import quota
from moorage.store.transitions import changed
from moorage_admission.core.accounting.accounts import ANYONE, Account, charge_key
from moorage_admission.core.planning.placement_request import PlacementRequest, single
from moorage_admission.core.planning.promised_quota import (
    Period,
    awaits_lent_quota,
    can_promise_quota,
    fits_beside_promises,
)
from moorage_admission.core.planning.slow_victims import claims_gone_by_ms, gone_by_ms
from moorage_admission.core.queue.backlog import QueueEntry
from moorage_admission.core.queue.flavors import FlavorOption
from moorage_admission.core.state.reservations import ActiveReservation, hold_needed_until_ms, needed_until_ms
from moorage_admission.core.state.state import State

# An untimed reservation that came to nothing is not tried again for this long.
_COOLDOWN_MS = 600_000
# In one pool of nodes. Every start is checked against each.
MOST_PROMISES = 32
_STEPS_PER_MIN_RUNTIME = 16


def _waited_enough(state: State, entry: QueueEntry) -> bool:
    after_ms = entry.queue.run_terms.reserve_after_ms
    return after_ms != NEVER and state.now_ms >= entry.first.queued_at_ms + after_ms


def may_promise(state: State, entry: QueueEntry, option: FlavorOption, places_left: int = 0) -> bool:
    """Or promise an earlier time than it has."""
    if own := promise_of(state, entry):
        return own.option.is_same_choice(option) and latest_worth_promising_ms(own, state.now_ms) > state.now_ms
    in_pool = sum(each.promised for each in state.reservations.rivals_of(entry, option, state.fleet))
    return in_pool + places_left < MOST_PROMISES and _waited_enough(state, entry)


def promise_of(state: State, entry: QueueEntry) -> ActiveReservation | None:
    own = state.reservations.by_uid.get(entry.first.uid)
    return own if own and own.promised else None


def latest_worth_promising_ms(own: ActiveReservation, now_ms: int) -> int:
    """A promise is moved forward only by enough to matter."""
    step_ms = own.entry.queue.run_terms.min_runtime_ms // _STEPS_PER_MIN_RUNTIME
    return own.terms.evict_at_ms - max(1, step_ms, (own.terms.evict_at_ms - now_ms) // 3)


def may_reserve_untimed(state: State, entry: QueueEntry, option: FlavorOption) -> bool:
    """Under budgets. It would compete with any promise that is near."""
    uid = entry.first.uid
    if (
        uid in state.reservations.by_uid
        or state.workloads[uid].status.reserve_again_at_ms > state.now_ms
        or not _waited_enough(state, entry)
    ):
        return False
    return all(
        each.is_distant(state.now_ms)
        if each.promised
        else each.entry.quota_queue is entry.quota_queue and state.now_ms > each.terms.progress_at_ms + _COOLDOWN_MS
        for each in state.reservations.rivals_of(entry, option, state.fleet)
    )


def _displaced(state: State, entry: QueueEntry, option: FlavorOption, terms: Reservation) -> list[ActiveReservation]:
    """The untimed reservations that end when this one is made."""
    rivals = [each for each in state.reservations.rivals_of(entry, option, state.fleet) if not each.promised]
    if terms.promised_at_ms and entry.quota_queue.has_budgets:
        is_near = terms.evict_at_ms <= state.now_ms + entry.queue.run_terms.min_runtime_ms
        return [each for each in rivals if is_near and each.entry.quota_queue is entry.quota_queue]
    own = state.reservations.by_quota_queue.get(entry.quota_queue)
    return [*(rivals if terms.nodes else ()), *([own] if own else ())]


def drop(state: State, uid: str, why: str) -> None:
    workload = state.workloads[uid]
    state.log(workload, "UNRESERVED", message=why)
    state.put(changed(workload, reservation=None))


def reserve(state: State, workload: Workload, entry: QueueEntry, option: FlavorOption, terms: Reservation) -> None:
    if not option.milli_gpus and not state.fleet.shape_of.keys().isdisjoint(terms.nodes):
        # Work with no accelerator keeps no GPUs idle.
        return
    if terms.nodes and state.park_if_over_namespace_quota(workload, terms.blockers):
        return
    rivals = _displaced(state, entry, option, terms)
    for uid in dict.fromkeys(each.order_key.uid for each in rivals if each.order_key.uid != workload.spec.uid):
        drop(state, uid, "Another workload is first in line now.")
    choice = next(number for number, each in enumerate(entry.options) if each.is_same_choice(option))
    kept = bool(workload.status.reservation and workload.status.reservation.keeps_from_borrowers)
    terms = replace(
        terms, queue=entry.queue.name, choice=choice, progress_at_ms=state.now_ms, keeps_from_borrowers=kept
    )
    message = f"It keeps its quota and {len(terms.nodes):,} of the nodes." if terms.nodes else "It keeps its quota."
    event = "PROMISED" if terms.promised_at_ms else "RESERVED"
    state.log(workload, event, message=message, related=terms.blockers[:100])
    state.put(changed(workload, reservation=terms))


def _nodes(plan: Plan) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for ranks in plan.ranks for name in ranks.nodes))


def _would_borrow(state: State, entry: QueueEntry, option: FlavorOption, blockers: tuple[str, ...]) -> bool:
    """Once its blockers have left."""
    quota_queue = entry.quota_queue
    if not quota_queue.parent:
        return entry.borrows_unusable_gpus(option)
    own = [each for each in map(state.usage.accounts.get, blockers) if each and each.quota_queue is quota_queue]
    return entry.borrows_unusable_gpus(option) or any(
        excess > sum(each.firmly_held.get(wanted, 0) for each in own)
        for wanted, excess in quota.above_own_quota_firmly(quota_queue, option.demand)
    )


def promised_terms(
    state: State, workload: Workload, entry: QueueEntry, option: FlavorOption, forecast: Forecast
) -> Reservation | None:
    """The start that can be promised, which leaves the blockers time to exit.

    None if it would be in another's way or no sooner than its present promise.
    None too if it would borrow, since the quota's owner may take that back at any time.
    """
    nodes, blockers = _nodes(forecast.plan), tuple(victim.id for victim in forecast.plan.victims)
    if _would_borrow(state, entry, option, blockers):
        return None
    usual_ms = entry.queue.run_terms.usual_leaving_ms(has_grace=bool(workload.spec.source))
    running = filter(None, map(state.workloads.get, blockers))
    blockers_gone_ms = (gone_by_ms(state, each, forecast.at_ms) for each in running)
    promised_at_ms = max([forecast.at_ms + usual_ms, *blockers_gone_ms, *claims_gone_by_ms(state, nodes)])
    if (own := promise_of(state, entry)) and promised_at_ms >= own.terms.promised_at_ms:
        return None
    period = Period(forecast.at_ms, needed_until_ms(entry, promised_at_ms), option.demand)
    claims = state.calendar.claims_on(nodes, period.from_ms, period.until_ms)
    if any(each.kind is not CalendarKind.HOLD and each.owner != workload.spec.uid for each in claims):
        return None
    has_quota = can_promise_quota(state, entry, period) and not awaits_lent_quota(state, entry, period, blockers)
    has_quota = has_quota and fits_beside_promises(state, entry, period, blockers)
    return Reservation(promised_at_ms, forecast.at_ms, nodes, blockers) if has_quota else None


def still_stands(state: State, entry: QueueEntry, terms: Reservation) -> bool:
    """Whether a promise can be made though things have changed since placement was asked.

    In a busy fleet they always have. Only its own budgets' work may be on the nodes, and none protected too long.
    """
    if not all(state.fleet.takes_pods(name) or state.drains.is_closed(name) for name in terms.nodes):
        return False
    for uid in {uid for name in terms.nodes for uid in state.fleet.allocations_on.get(name, ())}:
        account = state.usage.accounts.get(uid)
        if not account or account.quota_queue is not entry.quota_queue or uid in state.claims:
            return False
        is_new = uid not in terms.blockers
        if is_new and gone_by_ms(state, state.workloads[uid], terms.evict_at_ms) > terms.promised_at_ms:
            return False
        if state.workloads[uid].status.protected_until_ms > terms.evict_at_ms:
            return False
    return True


def keep_quota(state: State, entry: QueueEntry, option: FlavorOption) -> None:
    reserve(state, state.workloads[entry.first.uid], entry, option, Reservation())


def others_nodes(state: State, entry: QueueEntry, option: FlavorOption) -> tuple[str, ...]:
    """The nodes on which no untimed reservation can be made."""
    standing = state.reservations.holding_nodes.values()
    staying = (each for each in standing if each.promised or not each.excludes(entry, option, state.fleet))
    near = (e for e in staying if e.entry.quota_queue is not entry.quota_queue or not e.is_distant(state.now_ms))
    closing = state.drains.due_by(hold_needed_until_ms(entry, state.now_ms))
    return (*closing, *(name for each in near for name in each.terms.nodes))


def quota_needs(entry: QueueEntry, option: FlavorOption) -> tuple[Need, ...]:
    shortages = quota.shortages(entry.quota_queue, option.demand)
    return tuple(
        Need(charge_key(each.flavor_resource), each.excess, VictimSet((each.queue.name,))) for each in shortages
    )


def untimed_reservation_request(state: State, entry: QueueEntry, option: FlavorOption) -> PlacementRequest:
    """Asks which nodes would be cheapest to empty, if anything could be evicted."""
    request = replace(
        option.gang,
        victims=(VictimRule(ANYONE),),
        held_nodes=others_nodes(state, entry, option),
        forecast=True,
        time_limit_ms=200,
    )
    return single(request, partial(_reserve_emptiest_nodes, state, entry, entry.first.uid, option), takes_nodes=False)


def _reserve_emptiest_nodes(
    state: State, entry: QueueEntry, uid: str, option: FlavorOption, answer: Answer, _state_moved: bool
) -> None:
    if state.backlog.class_of(uid) is not entry.equivalents or entry.first.uid != uid:
        return
    forecast = answer.refusal.forecast if answer.refusal else None
    plan = answer.plan or (forecast.plan if forecast else None)
    state.set_reservation_cooldown(uid, state.now_ms + _COOLDOWN_MS)
    if plan and plan.victims and all(name in state.fleet.nodes for name in _nodes(plan)):
        blockers = tuple(victim.id for victim in plan.victims)
        reserve(state, state.workloads[uid], entry, option, Reservation(nodes=_nodes(plan), blockers=blockers))
    elif plan and not entry.quota_queue.has_budgets and uid not in state.reservations.by_uid:
        keep_quota(state, entry, option)


def _is_scattered_past_quota(state: State, account: Account) -> bool:
    return bool(account.scatters_as and state.usage.unusable.above_quota(account.scatters_as))


def _firm_milli_gpus(state: State, reserved: ActiveReservation, name: str) -> int:
    """What runs on a node and could not be evicted for the reservation."""
    milli_gpus = 0
    for uid in state.fleet.minimums_on(name):
        account = state.usage.accounts.get(uid)
        is_borrowed = bool(account and (account.quota_queue.share[0] or _is_scattered_past_quota(state, account)))
        if (
            not account
            or account.protected
            or not reserved.may_evict(account.quota_queue, account.priority, is_borrowed)
        ):
            pod_sets = state.fleet.allocations[uid].pod_sets
            milli_gpus += MILLI_PER_GPU + sum(state.fleet.accelerators.milli_gpus(each.requests) for each in pod_sets)
    return milli_gpus


def _with_better_nodes(state: State, reserved: ActiveReservation, vacated: list[str]) -> tuple[str, ...]:
    """A node that comes free in the same domain takes the place of the held node that is furthest from free."""
    fleet, gang, nodes = state.fleet, reserved.option.gang, list(reserved.terms.nodes)
    pod_set = gang.pod_sets[0]
    taken = {name for each in state.reservations.holding_nodes.values() for name in each.terms.nodes}
    if len(gang.pod_sets) > 1 or pod_set.topology.slices or pod_set.one_per or reserved.entry.quota_queue.has_budgets:
        return reserved.terms.nodes
    required, sample = pod_set.topology.required, fleet.nodes[nodes[0]]
    levels = gang.levels[: gang.levels.index(required) + 1] if required else ()
    firm: dict[str, int] = {}
    needed_ms = hold_needed_until_ms(reserved.entry, state.now_ms)
    for name in vacated:
        node = fleet.nodes.get(name)
        if not node or name in taken or not state.drains.is_clear(name, state.now_ms, needed_ms):
            continue
        if any(node.labels.get(key) != sample.labels.get(key) for key in levels):
            continue
        if (
            node.allocatable == sample.allocatable
            and suits(pod_set, node)
            and not _firm_milli_gpus(state, reserved, name)
        ):
            firm = firm or {each: _firm_milli_gpus(state, reserved, each) for each in nodes}
            worst = max(nodes, key=firm.__getitem__)
            if firm[worst]:
                nodes[nodes.index(worst)], firm[name] = name, 0
                taken.add(name)
    return tuple(nodes)


def follow_changes(state: State) -> None:
    """Ends the reservations that have lost a node, and notes the progress of the others."""
    vacated, broken = state.reservations.take_changes()
    for uid in sorted(broken.intersection(state.reservations.holding_nodes)):
        state.set_reservation_cooldown(uid, 0)
        drop(state, uid, "One of its nodes was lost.")
    names = [name for _, some in vacated.values() for name in some]
    for uid, reserved in list(state.reservations.by_uid.items()) if vacated else ():
        terms, quota_queue = reserved.terms, reserved.entry.quota_queue
        blockers = tuple(each for each in terms.blockers if each not in vacated)
        if reserved.promised:
            if blockers != terms.blockers:
                # A blocker's next attempt, on other nodes, is in nobody's way.
                state.put(changed(state.workloads[uid], reservation=replace(terms, blockers=blockers)))
            continue
        nodes = _with_better_nodes(state, reserved, names) if terms.nodes else ()
        quota_came = (
            not nodes
            and state.now_ms > terms.progress_at_ms + _COOLDOWN_MS
            and any(each is quota_queue or reserved.kept for each, _ in vacated.values())
        )
        if nodes != terms.nodes or blockers != terms.blockers or quota_came:
            terms = replace(terms, nodes=nodes, blockers=blockers, progress_at_ms=state.now_ms)
            state.put(changed(state.workloads[uid], reservation=terms))
