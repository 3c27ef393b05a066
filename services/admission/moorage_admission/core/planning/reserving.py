"""Makes, tends and ends reservations."""

from functools import partial

from moorage.model.config import NEVER
from moorage.model.fleet import GPU
from moorage.model.placement import Answer, Forecast, Need, Plan, VictimRule, VictimSet
from moorage.model.value import replace
from moorage.model.workload import Reservation, Workload
from moorage_admission.core.accounting import quota
from moorage_admission.core.accounting.accounts import ANYONE, charge_key
from moorage_admission.core.checks.plan_check import suits
from moorage_admission.core.planning.placement_request import Errand
from moorage_admission.core.queue.backlog import Lane
from moorage_admission.core.queue.flavors import Option
from moorage_admission.core.state.reservations import Reserved, needed_until_ms
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import lifecycle

# What Kubernetes gives a pod to exit unless it asks for another time.
_USUAL_GRACE_MS = 30_000
# A hold that came to nothing is not tried again for this long.
_REST_MS = 600_000


def _waited_enough(state: State, lane: Lane) -> bool:
    after_ms = lane.branch.contract.reserve_after_ms
    return after_ms != NEVER and state.now_ms >= lane.bucket.tickets[0].queued_at_ms + after_ms


def may_promise(state: State, lane: Lane, option: Option) -> bool:
    """Under budgets, a promise replaces a mere hold, but nothing replaces a promise."""
    standing = state.reservations.in_pool(option.pool)
    own = state.reservations.by_uid.get(lane.bucket.tickets[0].uid)
    if (own and own.promised) or not _waited_enough(state, lane):
        return False
    return not standing or (not standing.promised and standing.lane.holder is lane.holder)


def may_hold(state: State, lane: Lane, option: Option) -> bool:
    uid, standing = lane.bucket.tickets[0].uid, state.reservations.in_pool(option.pool)
    if (
        uid in state.reservations.by_uid
        or state.reservations.resting.get(uid, 0) > state.now_ms
        or not _waited_enough(state, lane)
    ):
        return False
    return not standing or (
        may_promise(state, lane, option) and state.now_ms > standing.terms.progress_at_ms + _REST_MS
    )


def drop(state: State, uid: str, why: str) -> None:
    workload = state.workloads[uid]
    state.log(workload, "UNRESERVED", message=why)
    state.put(lifecycle.changed(workload, reservation=None))


def _make(state: State, workload: Workload, lane: Lane, option: Option, terms: Reservation) -> None:
    if terms.nodes and state.parks_for_namespace_quota(workload, terms.blockers):
        return
    rivals = [state.reservations.in_pool(option.pool) if terms.nodes else None]
    rivals.append(None if lane.holder.sliced else state.reservations.by_holder.get(lane.holder))
    for uid in dict.fromkeys(each.ticket.uid for each in rivals if each and each.ticket.uid != workload.spec.uid):
        drop(state, uid, "Another workload is first in line now.")
    choice = next(number for number, each in enumerate(lane.options) if each.assignments == option.assignments)
    terms = replace(terms, queue=lane.branch.name, choice=choice, progress_at_ms=state.now_ms)
    message = f"It keeps its quota and {len(terms.nodes):,} of the nodes." if terms.nodes else "It keeps its quota."
    state.log(
        workload, "PROMISED" if terms.promised_at_ms else "RESERVED", message=message, related=terms.blockers[:100]
    )
    state.put(lifecycle.changed(workload, reservation=terms))


def _nodes(plan: Plan) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for ranks in plan.ranks for name in ranks.nodes))


def promise(state: State, workload: Workload, lane: Lane, option: Option, forecast: Forecast) -> None:
    nodes, blockers = _nodes(forecast.plan), tuple(victim.id for victim in forecast.plan.victims)
    usual_ms = lane.branch.contract.notice_ms + _USUAL_GRACE_MS * bool(workload.spec.source)
    leaving_ms = (
        state.contract_of(each).leaving_ms(each.spec) for uid in blockers if (each := state.workloads.get(uid))
    )
    promised_at_ms = forecast.at_ms + max([usual_ms, *leaving_ms])
    if set(nodes).isdisjoint(state.drains.due_by(needed_until_ms(lane, promised_at_ms))):
        _make(state, workload, lane, option, Reservation(promised_at_ms, forecast.at_ms, nodes, blockers))


def keep_quota(state: State, lane: Lane, option: Option) -> None:
    _make(state, state.workloads[lane.bucket.tickets[0].uid], lane, option, Reservation())


def others_nodes(state: State, option: Option) -> tuple[str, ...]:
    """The nodes on which no reservation can be made."""
    elsewhere = (each for each in state.reservations.holding_nodes.values() if each.option.pool != option.pool)
    return (*state.drains.timed, *(name for each in elsewhere for name in each.terms.nodes))


def quota_needs(lane: Lane, option: Option) -> tuple[Need, ...]:
    shortages = quota.shortages(lane.holder, option.demand)
    return tuple(Need(charge_key(each.slot), each.excess, VictimSet((each.branch.name,))) for each in shortages)


def hold_errand(state: State, lane: Lane, option: Option) -> Errand:
    """Asks which nodes would be cheapest to empty, if anything could be evicted."""
    request = replace(
        option.gang,
        victims=(VictimRule(ANYONE),),
        held_nodes=others_nodes(state, option),
        forecast=True,
        time_limit_ms=200,
    )
    return Errand(request, partial(_hold, state, lane, lane.bucket.tickets[0].uid, option), may_evict=False)


def _hold(state: State, lane: Lane, uid: str, option: Option, answer: Answer, _state_moved: bool) -> None:
    if state.backlog.bucket_of(uid) is not lane.bucket or lane.bucket.tickets[0].uid != uid:
        return
    forecast = answer.refusal.forecast if answer.refusal else None
    plan = answer.plan or (forecast.plan if forecast else None)
    state.reservations.resting[uid] = state.now_ms + _REST_MS
    if plan and plan.victims and all(name in state.fleet.nodes for name in _nodes(plan)):
        blockers = tuple(victim.id for victim in plan.victims)
        _make(state, state.workloads[uid], lane, option, Reservation(nodes=_nodes(plan), blockers=blockers))
    elif plan and not lane.holder.sliced and uid not in state.reservations.by_uid:
        keep_quota(state, lane, option)


def _firm_gpus(state: State, reserved: Reserved, name: str) -> int:
    """What runs on a node and could not be evicted for the reservation."""
    gpus = 0
    for uid in state.fleet.tenants.get(name, ()):
        account = state.accounts.get(uid)
        is_borrowed = bool(account and account.holder.share[0])
        if not account or account.protected or not reserved.may_evict(account.holder, account.priority, is_borrowed):
            gpus += 1 + sum(each.requests.get(GPU, 0) for each in state.fleet.allocations[uid].pod_sets)
    return gpus


def _with_better_nodes(state: State, reserved: Reserved, vacated: list[str]) -> tuple[str, ...]:
    """A node that comes free in the same domain takes the place of the held node that is furthest from free."""
    fleet, gang, nodes = state.fleet, reserved.option.gang, list(reserved.terms.nodes)
    pod_set, taken = (
        gang.pod_sets[0],
        {name for each in state.reservations.holding_nodes.values() for name in each.terms.nodes},
    )
    if len(gang.pod_sets) > 1 or pod_set.topology.slices or pod_set.one_per or reserved.lane.holder.sliced:
        return reserved.terms.nodes
    required, sample = pod_set.topology.required, fleet.nodes[nodes[0]]
    levels = gang.levels[: gang.levels.index(required) + 1] if required else ()
    firm: dict[str, int] = {}
    for name in vacated:
        node = fleet.nodes.get(name)
        if (
            not node
            or name in taken
            or name in state.drains.nodes
            or any(node.labels.get(k) != sample.labels.get(k) for k in levels)
        ):
            continue
        if node.allocatable == sample.allocatable and suits(pod_set, node) and not _firm_gpus(state, reserved, name):
            firm = firm or {each: _firm_gpus(state, reserved, each) for each in nodes}
            worst = max(nodes, key=firm.__getitem__)
            if firm[worst]:
                nodes[nodes.index(worst)], firm[name] = name, 0
                taken.add(name)
    return tuple(nodes)


def tend(state: State) -> None:
    """Ends the reservations that have lost a node, and notes the progress of holds."""
    vacated, state.reservations.vacated = state.reservations.vacated, {}
    lost, state.reservations.lost_nodes = state.reservations.lost_nodes, set()
    for uid, reserved in list(state.reservations.holding_nodes.items()) if lost else ():
        if not lost.isdisjoint(reserved.terms.nodes):
            drop(state, uid, "One of its nodes was lost.")
    names = [name for _, some in vacated.values() for name in some]
    for uid, reserved in list(state.reservations.by_uid.items()) if vacated else ():
        terms, holder = reserved.terms, reserved.lane.holder
        if reserved.promised:
            continue
        nodes = _with_better_nodes(state, reserved, names) if terms.nodes else ()
        blockers = tuple(each for each in terms.blockers if each not in vacated)
        quota_came = (
            not nodes
            and state.now_ms > terms.progress_at_ms + _REST_MS
            and any(each is holder or reserved.kept for each, _ in vacated.values())
        )
        if nodes != terms.nodes or blockers != terms.blockers or quota_came:
            terms = replace(terms, nodes=nodes, blockers=blockers, progress_at_ms=state.now_ms)
            state.put(lifecycle.changed(state.workloads[uid], reservation=terms))
