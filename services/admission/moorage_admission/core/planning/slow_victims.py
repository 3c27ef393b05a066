"""When victims will be gone, and how a promised workload avoids those that would make it late."""

from collections.abc import Iterator

from moorage.model.placement import GangRequest, Plan, Victim, VictimRule
from moorage.model.value import replace
from moorage.model.workload import Workload, WorkloadState
from moorage.store import quota
from moorage.store.queue_tree import Demand, QueueNode
from moorage_admission.core.accounting.accounts import LEAVING
from moorage_admission.core.cluster.allocations import nodes_of, under_quota
from moorage_admission.core.plan_checks.victim_check import lacks_quota
from moorage_admission.core.state.state import State


def gone_by_ms(state: State, workload: Workload, told_at_ms: int) -> int:
    """When its pods are gone at the latest, if it is told to leave at that time or has been already."""
    spec, status, terms = workload.spec, workload.status, state.terms_of(workload)
    if status.state is WorkloadState.STOPPING and (why := status.stop):
        return max(why.at_ms, why.leave_at_ms, why.force_at_ms * bool(spec.disruption_budgets)) + terms.grace_for(spec)
    return told_at_ms + terms.leaving_ms(spec)


def claims_gone_by_ms(state: State, nodes: tuple[str, ...]) -> Iterator[int]:
    """A claim on these nodes may be admitted at the last moment, and then needs its own time to leave."""
    for uid in {uid for name in nodes for uid in state.fleet.allocations_on.get(name, ()) if uid in state.claims}:
        claim = state.workloads[uid]
        victims = claim.status.wait.workloads if claim.status.wait else ()
        leaving = (state.workloads[each] for each in victims if _is_leaving(state, each))
        admitted_by_ms = max((gone_by_ms(state, each, state.now_ms) for each in leaving), default=state.now_ms)
        shrinking = filter(None, map(state.workloads.get, victims))
        shrunk_by_ms = (
            part.leave_at_ms + state.terms_of(each).grace_for(each.spec)
            for each in shrinking
            for part in each.status.shrinks
        )
        yield gone_by_ms(state, claim, max([admitted_by_ms, *shrunk_by_ms]))


def _is_leaving(state: State, uid: str) -> bool:
    return uid in state.workloads and state.workloads[uid].status.state is WorkloadState.STOPPING


def without_victims_of_other_claims(state: State, uid: str, plan: Plan) -> Plan:
    """A promise need not wait for runs on other nodes that are in its plan only to offset another claim's quota."""
    reserved = state.reservations.by_uid.get(uid)
    if not (reserved and reserved.promised and plan.victims):
        return plan
    nodes = {name for ranks in plan.ranks for name in ranks.nodes}

    def is_anothers(victim: str) -> bool:
        if victim in reserved.terms.blockers or not state.claims.claimants_of.get(victim):
            return False
        return nodes.isdisjoint(nodes_of(state.workloads[victim]))

    return replace(plan, victims=tuple(each for each in plan.victims if not is_anothers(each.id)))


def with_offset_victims(state: State, plan: Plan, quota_queue: QueueNode, demand: Demand) -> Plan:
    """Whoever needs a claim's quota must wait for the run that still uses it."""
    claims = (state.workloads[each.id].status.wait for each in plan.victims if each.id in state.claims)
    awaited = {uid for wait in claims if wait for uid in wait.workloads}.difference(each.id for each in plan.victims)
    accounts = ((uid, state.usage.accounts.get(uid)) for uid in sorted(awaited))
    offsets = [(uid, each.offset_at, under_quota(each.held)) for uid, each in accounts if each and each.offset_at]
    for _, queue, held in offsets:
        quota.use(queue, held, +1, leaving=True)
    needed = []
    for uid, queue, held in offsets.copy():
        if not lacks_quota(state, plan, quota_queue, demand, within_own_quota=False):
            break
        needed.append(Victim(uid))
        quota.use(queue, held, -1, leaving=True)
        offsets.remove((uid, queue, held))
    for _, queue, held in offsets:
        quota.use(queue, held, -1, leaving=True)
    return replace(plan, victims=(*plan.victims, *needed)) if needed else plan


def would_start_late(state: State, uid: str, plan: Plan) -> bool:
    """Whether a promised workload had better not take this plan. The next request then avoids its slow victims."""
    reserved = state.reservations.by_uid.get(uid)
    if not (reserved and reserved.promised):
        return False
    # What runs in its way is told in time, as far as that can be done.
    must_go = {each for each in reserved.in_the_way(state.fleet) if not _is_leaving(state, each)}
    others = {each.id for each in plan.victims}.difference(must_go, reserved.terms.blockers, reserved.too_slow)
    at_ms = max(reserved.terms.promised_at_ms, state.now_ms)
    too_slow = {each for each in others if gone_by_ms(state, state.workloads[each], state.now_ms) > at_ms}
    reserved.too_slow |= too_slow
    return bool(too_slow)


def avoiding_slow_victims(state: State, uid: str, request: GangRequest) -> GangRequest:
    """Those that are leaving are struck off its victims. Others are in groups, so their nodes are excluded."""
    reserved = state.reservations.by_uid.get(uid)
    if not (reserved and reserved.too_slow):
        return request
    slow = sorted(filter(state.fleet.allocations.__contains__, reserved.too_slow))
    running = (state.workloads[each] for each in slow if not _is_leaving(state, each))
    nodes = tuple(name for each in running for name in sorted(nodes_of(each)))
    leaving = (each for each, account in state.usage.accounts.items() if account.leaving and not account.stuck)
    rules = [each for each in request.victims if each.group != LEAVING] + list(map(VictimRule, leaving))
    victims = tuple(each for each in rules if each.group not in reserved.too_slow)
    return replace(request, victims=victims, held_nodes=request.held_nodes + nodes)
