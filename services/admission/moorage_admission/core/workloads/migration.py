"""Starts the victims of a defragmentation again in the places that its plan found for them."""

from moorage.model.fleet import Ranks
from moorage.model.placement import GangRequest, Plan
from moorage.model.value import replace
from moorage.model.workload import Funding, WorkloadState
from moorage.store import quota
from moorage.store.transitions import changed
from moorage_admission.core.accounting.for_placement import move_id
from moorage_admission.core.cluster.allocations import flavored, held_by, nodes_of, under_quota
from moorage_admission.core.plan_checks.plan_check import violation_in
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import lifecycle

# A move that takes the solver long is not worth holding up the queue for.
TIME_LIMIT_MS = 100


def announce(state: State, plan: Plan) -> None:
    """Keeps each victim's new place for it from now on."""
    for victim in plan.victims:
        if victim.moved_to:
            workload = state.workloads[victim.id]
            pairs = zip(workload.status.assignments, victim.moved_to, strict=True)
            places = tuple(replace(old, nodes=new.nodes, resized={}) for old, new in pairs)
            state.put(changed(workload, moving_to=places))


def settle(state: State) -> None:
    """A run that has stopped starts in its new place, waits for others to leave that, or goes back in line."""
    for uid in list(state.migrations.stopped):
        workload = state.workloads[uid]
        status, leaf = workload.status, state.tree.get(workload.status.queue)
        moved = changed(workload, assignments=status.moving_to, moving_to=())
        plan = Plan(tuple(Ranks(each.nodes) for each in status.moving_to))
        gang = GangRequest(tuple(map(flavored, workload.spec.pod_sets, status.moving_to)), status.levels)
        with state.fleet.without([move_id(uid)]):
            violation = violation_in(plan, gang, state.fleet)
        kept_back = status.held or workload.spec.held or workload.spec.awaits
        quota_queue = leaf.quota_queue if leaf and not leaf.inactive and not kept_back else None
        if quota_queue and not violation and not any(quota.shortages(quota_queue, under_quota(held_by(moved)))):
            # It is a new run, and is promoted like any other when its turn comes.
            lifecycle.admit(state, changed(moved, quota_queue=quota_queue.name, funding=Funding.UNFUNDED))
            continue
        neighbours = {other for name in nodes_of(moved) for other in state.fleet.allocations_on.get(name, ())}
        leaving = (state.workloads[other].status for other in neighbours if other in state.usage.accounts)
        if not (quota_queue and any(each.state is WorkloadState.STOPPING for each in leaving)):
            state.put(changed(workload, moving_to=(), levels=(), wait=None))
