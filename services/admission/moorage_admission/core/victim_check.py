"""Checks a plan's victims against the rights of the moment, with none of the solver's code."""

from moorage.model.placement import Allocation, Cap, GangRequest, Plan
from moorage_admission.core import quota
from moorage_admission.core.holdings import under_quota
from moorage_admission.core.preemption import Way
from moorage_admission.core.state import State


def _exceeds(cap: Cap, members: dict[str, list[Allocation]]) -> bool:
    counted = {each.id: each for group in cap.groups for each in members.get(group, ()) if not each.leaving}
    taken = sorted(each.charges.get(cap.charge, 0) for each in counted.values())
    return sum(taken) > cap.at_most and not (cap.last_may_cross and sum(taken[:-1]) < cap.at_most)


def forbidden_victim(plan: Plan, request: GangRequest, state: State) -> str | None:
    allowed = {rule.group for rule in request.victims}
    members: dict[str, list[Allocation]] = {}
    for victim in plan.victims:
        held = state.fleet.allocations.get(victim.id)
        if held is None or victim.id not in state.accounts or allowed.isdisjoint((held.id, *held.groups)):
            return f"it may not evict {victim.id}"
        for group in (held.id, *held.groups):
            members.setdefault(group, []).append(held)
    return next((f"its victims exceed {cap.name}" for cap in request.caps if _exceeds(cap, members)), None)


def quota_flaw(plan: Plan, way: Way, state: State) -> str | None:
    accounts = [state.accounts[victim.id] for victim in plan.victims]
    for account in accounts:
        quota.use(account.holder, under_quota(account.held), -1, account.leaving)
    demand = way.option.demand
    short = any(quota.shortages(way.holder, demand)) or (way.modest and quota.height(way.holder, demand))
    for account in accounts:
        quota.use(account.holder, under_quota(account.held), +1, account.leaving)
    return "its victims free too little quota" if short else None
