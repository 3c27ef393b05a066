"""Checks a plan's victims and quota against the rights of the moment, with none of the solver's code."""

from moorage.model.placement import Allocation, Cap, GangRequest, Plan
from moorage.store import quota
from moorage.store.queue_tree import Demand, QueueNode
from moorage_admission.core.cluster.allocations import under_quota
from moorage_admission.core.plan_checks.plan_check import violation_in
from moorage_admission.core.queue.flavors import QUOTA_ONLY
from moorage_admission.core.state.state import State


def _exceeds(cap: Cap, members: dict[str, list[Allocation]]) -> bool:
    counted = {each.id: each for group in cap.groups for each in members.get(group, ()) if not each.leaving}
    taken = sorted(each.charges.get(cap.charge, 0) for each in counted.values())
    return sum(taken) > cap.at_most and not (cap.last_may_cross and sum(taken[:-1]) < cap.at_most)


def _forbidden_victim(plan: Plan, request: GangRequest, state: State) -> str | None:
    allowed = {rule.group for rule in request.victims}
    members: dict[str, list[Allocation]] = {}
    for victim in plan.victims:
        held = state.fleet.allocations.get(victim.id)
        if held is None or victim.id not in state.usage.accounts or allowed.isdisjoint((held.id, *held.groups)):
            return f"it may not evict {victim.id}"
        if held.evictable_at_ms > state.now_ms:
            return f"{victim.id} is protected"
        for group in (held.id, *held.groups):
            members.setdefault(group, []).append(held)
    return next((f"its victims exceed {cap.name}" for cap in request.caps if _exceeds(cap, members)), None)


def vetoed(state: State, plan: Plan) -> str | None:
    vetoing = (state.usage.accounts[each.id] for each in plan.victims if state.usage.may_veto(each.id))
    budget = state.disruption_budgets.broken_by(account.budgets for account in vetoing if not account.leaving)
    return budget and f"its victims exceed {budget}"


def _lacks_quota(state: State, plan: Plan, quota_queue: QueueNode, demand: Demand, within_own_quota: bool) -> bool:
    accounts = [state.usage.accounts[victim.id] for victim in plan.victims]
    for account in accounts:
        quota.use(account.quota_queue, under_quota(account.held), -1, account.frees_quota_soon)
    short = any(quota.shortages(quota_queue, demand)) or (within_own_quota and quota.height(quota_queue, demand) > 0)
    for account in accounts:
        quota.use(account.quota_queue, under_quota(account.held), +1, account.frees_quota_soon)
    return short


def violation_in_start(
    state: State,
    plan: Plan,
    request: GangRequest,
    quota_queue: QueueNode,
    demand: Demand,
    within_own_quota: bool = False,
) -> str | None:
    """With `within_own_quota`, the quota queue must end up within its own quota."""
    if plan.victims and (violation := _forbidden_victim(plan, request, state)):
        return violation
    if _lacks_quota(state, plan, quota_queue, demand, within_own_quota):
        return "it is over quota"
    if request.pod_sets is QUOTA_ONLY:
        return None
    if not plan.victims:
        return violation_in(plan, request, state.fleet)
    with state.fleet.without([victim.id for victim in plan.victims]):
        return violation_in(plan, request, state.fleet)
