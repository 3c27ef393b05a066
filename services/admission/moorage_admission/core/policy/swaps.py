"""Says when a lone pod's eviction leaves all as it was for the next like it, so that they can be planned together."""

from moorage.model.placement import Plan
from moorage_admission.core.cluster.allocations import under_quota
from moorage_admission.core.planning import planner
from moorage_admission.core.planning.nominate import nominate
from moorage_admission.core.planning.nomination import Nomination
from moorage_admission.core.planning.policy import Policy
from moorage_admission.core.state.state import State


def may_repeat(state: State, nomination: Nomination) -> bool:
    workload = state.workloads[nomination.order_key.uid]
    is_plain = workload.spec.pods == 1 and not (workload.spec.namespace_quotas or nomination.entry.route_index)
    return is_plain and not planner.changes_what_follows(state, nomination)


def is_exact(state: State, nomination: Nomination, plan: Plan) -> bool:
    """Whether it takes the node and the quota of one victim, and leaves no accelerator of that over."""
    account = state.usage.accounts.get(plan.victims[0].id) if len(plan.victims) == 1 and not plan.shrinks else None
    if not account or account.leaving or state.fleet.allocations[plan.victims[0].id].ranks != plan.ranks:
        return False
    return (account.milli_gpus, under_quota(account.held)) == (nomination.option.milli_gpus, nomination.option.demand)


def is_next(policy: Policy, nomination: Nomination) -> bool:
    """Whether its turn has come, and it would now ask for the same. Caps are checked against the plan."""
    entry, asked = nomination.entry, nomination.request
    if policy.state.backlog.next() is not entry or entry.first != nomination.order_key:
        return False
    now = nominate(policy, entry)
    return isinstance(now, Nomination) and (now.key, now.request.victims, now.request.needs) == (
        nomination.key,
        asked.victims,
        asked.needs,
    )
