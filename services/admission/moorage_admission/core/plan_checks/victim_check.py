"""Checks a plan's victims and quota against the rights of the moment, with none of the solver's code."""

from collections import Counter

from moorage.model.placement import Allocation, Cap, GangRequest, Plan, Shrink
from moorage.model.sizes import extra_pods, index_with_minimum, step_of
from moorage.store import quota
from moorage.store.queue_tree import Demand, QueueNode
from moorage_admission.core.accounting.accounts import use_quota
from moorage_admission.core.cluster.allocations import part_of, under_quota
from moorage_admission.core.plan_checks.plan_check import violation_in
from moorage_admission.core.queue.flavors import QUOTA_ONLY
from moorage_admission.core.state.state import State


def _exceeds(cap: Cap, members: dict[str, list[Allocation]]) -> bool:
    counted = {each.id: each for group in cap.groups for each in members.get(group, ()) if not each.leaving}
    taken = sorted(each.charges.get(cap.charge, 0) for each in counted.values())
    return sum(taken) > cap.at_most and not (cap.last_may_cross and sum(taken[:-1]) < cap.at_most)


def _forbidden_victim(plan: Plan, request: GangRequest, state: State) -> str | None:
    allowed = {rule.group for rule in request.victims if not rule.shrink_only}
    members: dict[str, list[Allocation]] = {}
    for victim in plan.victims:
        held = state.fleet.allocations.get(victim.id)
        if held is None or victim.id not in state.usage.accounts or allowed.isdisjoint((held.id, *held.groups)):
            return f"it may not evict {victim.id}"
        if held.evictable_at_ms > state.now_ms:
            return f"{victim.id} is protected"
        for group in (held.id, *held.groups):
            members.setdefault(group, []).append(held)
    exceeded = (cap for cap in request.caps if not cap.on_shrinks and _exceeds(cap, members))
    return next((f"its victims exceed {cap.name}" for cap in exceeded), None)


def forbidden_shrink(plan: Plan, request: GangRequest, state: State) -> str | None:
    allowed = {rule.group for rule in request.victims}
    members: dict[str, list[Allocation]] = {}
    for shrink in plan.shrinks:
        held = state.fleet.allocations.get(shrink.id)
        if held is None or not held.pod_charges or allowed.isdisjoint((held.id, *held.groups)):
            return f"it may not shrink {shrink.id}"
        index = index_with_minimum(held.pod_sets) or 0
        pod_set, nodes = held.pod_sets[index], held.ranks[index].nodes
        if not all(pod_set.min_count <= rank < len(nodes) and nodes[rank] for rank in shrink.ranks):
            return f"{shrink.id} does not have those ranks above its minimum"
        slices = Counter(rank // step_of(pod_set) for rank in set(shrink.ranks).difference(held.leaving_ranks))
        for number, pods in slices.items():
            charges = {name: amount * pods for name, amount in held.pod_charges.items()}
            for group in (held.id, *held.groups):
                members.setdefault(group, []).append(Allocation(f"{number} {held.id}", charges=charges))
    exceeded = (cap for cap in request.caps if cap.on_shrinks and _exceeds(cap, members))
    return next((f"its shrinks exceed {cap.name}" for cap in exceeded), None)


def vetoed(state: State, plan: Plan) -> str | None:
    vetoing = (state.usage.accounts[each.id] for each in plan.victims if state.usage.may_veto(each.id))
    budget = state.disruption_budgets.broken_by(account.budgets for account in vetoing if not account.leaving)
    return budget and f"its victims exceed {budget}"


def _given_up(state: State, shrink: Shrink) -> tuple[QueueNode, Demand]:
    account, status = state.usage.accounts[shrink.id], state.workloads[shrink.id].status
    pods = sum(map(extra_pods, status.assignments))
    return account.quota_queue, {each: n // pods * len(shrink.ranks) for each, n in under_quota(account.extra).items()}


def lacks_quota(state: State, plan: Plan, quota_queue: QueueNode, demand: Demand, within_own_quota: bool) -> bool:
    accounts = [state.usage.accounts[victim.id] for victim in plan.victims]
    given_up = [_given_up(state, each) for each in plan.shrinks]

    def count(sign: int) -> None:
        for account in accounts:
            use_quota(account, sign)
        for queue, amounts in given_up:
            quota.use(queue, amounts, sign, leaving=True)

    count(-1)
    short = any(quota.shortages(quota_queue, demand)) or (within_own_quota and quota.height(quota_queue, demand) > 0)
    count(+1)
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
    if plan.shrinks and (violation := forbidden_shrink(plan, request, state)):
        return violation
    if lacks_quota(state, plan, quota_queue, demand, within_own_quota):
        return "it is over quota"
    if request.pod_sets is QUOTA_ONLY:
        return None
    if not (plan.victims or plan.shrinks):
        return violation_in(plan, request, state.fleet)
    parts = [part_of(state.fleet.allocations[each.id], each.ranks) for each in plan.shrinks]
    with state.fleet.without([victim.id for victim in plan.victims], parts):
        return violation_in(plan, request, state.fleet)
