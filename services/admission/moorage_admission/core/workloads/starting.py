"""Admits a workload on its plan's nodes: at once, or after a claim on them while its victims leave."""

from collections.abc import Iterable

from moorage.model.placement import Plan
from moorage.model.quantities import shown_names
from moorage.model.sizes import minimum_nodes
from moorage.model.workload import Funding, Shrinking, Stop, StopCause, Wait, WaitCause, Workload, WorkloadState
from moorage.store.store import title
from moorage_admission.core.accounting.for_placement import move_id
from moorage_admission.core.queue.backlog import QueueEntry
from moorage_admission.core.queue.flavors import FlavorOption
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import evictions, lifecycle, provisioning, shrinking


def take(
    state: State, workload: Workload, entry: QueueEntry, option: FlavorOption, plan: Plan, why: str, funding: Funding
) -> None:
    """Gives the workload the plan's nodes: at once, or as a claim if victims have yet to leave them."""
    uid = workload.spec.uid
    # As the plan saw them. The first eviction may bring a queue back within its quota.
    vetoing = {each.id for each in plan.victims if state.usage.may_veto(each.id)}
    for victim in (state.workloads[each.id] for each in plan.victims):
        if victim.status.state is not WorkloadState.STOPPING:
            cause, verb = (StopCause.MOVED, "moved") if victim.status.moving_to else (StopCause.PREEMPTED, "evicted")
            message = f"It was {verb} for {title(workload)} of {entry.queue.name}, {why}."
            at_once = funding is Funding.FAST and victim.status.funding is Funding.UNFUNDED
            lifecycle.follow_stop(state, victim, Stop(cause, message, by=uid), at_once, victim.spec.uid in vetoing)
    victims = tuple(each.id for each in plan.victims)
    leaving = tuple(each for each in victims if state.workloads[each].status.state.holds_nodes)
    promised_at_ms = workload.status.reservation.promised_at_ms if workload.status.reservation else 0
    for each in leaving if promised_at_ms else ():
        lifecycle.end_delay_by(state, state.workloads[each], promised_at_ms)
    for uid_of_other, ranks in ((each.id, each.ranks) for each in plan.shrinks):
        why_shrunk = Shrinking(by=uid, message=f"They make way for {title(workload)} of {entry.queue.name}.")
        is_fast = funding is Funding.FAST
        shrinking.shrink(state, uid_of_other, ranks, why_shrunk, at_once=is_fast, promised_at_ms=promised_at_ms)
        victims += (uid_of_other,)
        leaving += (uid_of_other,) if state.workloads[uid_of_other].status.shrinks else ()
    workload = lifecycle.assigned(state, workload, entry, option, plan, funding)
    if option.order:
        provisioning.order(state, workload, option.order, leaving)
    elif leaving:
        names = shown_names([title(state.workloads[each]) for each in leaving])
        message = f"Its nodes are claimed. It waits for {names} to {'make way' if plan.shrinks else 'leave'}."
        lifecycle.claim(state, workload, Wait(WaitCause.VICTIMS_LEAVING, message, workloads=leaving))
    else:
        lifecycle.admit(state, workload, victims)


def on_nodes(state: State, names: Iterable[str]) -> set[str]:
    return {uid for name in names for uid in state.fleet.allocations_on.get(name, ()) if uid in state.claims}


def _trouble(state: State, workload: Workload) -> str | None:
    """What has become of the claimed nodes since, if anything. Other claims and moves take no room yet."""
    fleet = state.fleet
    names = {name for each in workload.status.assignments for name in each.nodes}
    moves = {move_id(uid) for uid in state.migrations.moving}
    with fleet.without((on_nodes(state, names) - {workload.spec.uid}) | moves):
        for pod_set, assignment in zip(workload.spec.pod_sets, workload.status.assignments, strict=True):
            resources = pod_set.footprint()
            for name in dict.fromkeys(minimum_nodes(assignment)):
                node = fleet.nodes.get(name)
                if node is None or not fleet.takes_pods(name):
                    return f"{name} takes no new pods."
                if any(fleet.left(node, resource) < 0 for resource in resources):
                    return f"{name} no longer has room for it."
    return None


def settle(state: State) -> None:
    """Admits the claims whose victims have all gone."""
    while state.claims.unblocked:
        workload = state.workloads[next(iter(state.claims.unblocked))]
        if workload.status.provisioning:
            # It has yet to be given nodes.
            state.claims.mark_handled(workload.spec.uid)
        elif trouble := _trouble(state, workload):
            lifecycle.stop(state, workload, StopCause.CLAIM_LOST, trouble)
        else:
            lifecycle.admit(state, workload)


def abandon_those_on(state: State, victim: Workload, why: str) -> None:
    for uid in list(state.claims.claimants_of.get(victim.spec.uid, ())):
        lifecycle.stop(state, state.workloads[uid], StopCause.CLAIM_LOST, why)


def reconfigure(state: State) -> None:
    """Puts changed configuration into effect. A queue on hold gives up its claims, and one that drains everything."""
    uids = state.settle_config()
    for uid in uids if uids and any(each.stop_policy for each in state.catalog.queues.values()) else ():
        if not (account := state.usage.accounts.get(uid)):
            continue
        workload, queue = state.workloads[uid], account.queue
        on_hold = any(each.config.stop_policy for each in queue.path)
        if not account.leaving and (queue.draining or (on_hold and uid in state.claims)):
            message = f"{queue.name} is being drained." if queue.draining else f"{queue.name} was put on hold."
            evictions.stop(state, workload, StopCause.DRAINED, message)
