"""Applies the brakes to every stop that Moorage makes of its own accord."""

from moorage.model.placement import Plan
from moorage.model.sizes import index_with_minimum
from moorage.model.workload import StopCause, Wait, WaitCause, Workload, WorkloadState
from moorage_admission.core.cluster.allocations import charged_milli_gpus
from moorage_admission.core.state.brakes import DeferredEviction
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import lifecycle

RUNS = (WorkloadState.ADMITTED, WorkloadState.RUNNING)


def stop(state: State, workload: Workload, cause: StopCause, message: str, by: str = "") -> bool:
    """Counts the stop against the cap, or else puts it in line. Says whether it stopped the workload."""
    brakes, uid, status = state.brakes, workload.spec.uid, workload.status
    if brakes.on_evictions and status.state in RUNS:
        if not brakes.lets_go(uid, status.attempt, charged_milli_gpus(status), state.now_ms):
            if brakes.defer(uid, DeferredEviction(status.attempt, charged_milli_gpus(status))):
                state.log(workload, "DEFERRED", cause.name, f"{message} It runs on for now, as {brakes.obstacle}.")
            return False
        brakes.let_go(uid, charged_milli_gpus(status), state.now_ms)
    lifecycle.stop(state, workload, cause, message, by)
    return True


def stop_for_drained_queue(state: State, uid: str) -> None:
    if (account := state.usage.accounts.get(uid)) and not account.leaving and account.queue.draining:
        stop(state, state.workloads[uid], StopCause.DRAINED, f"{account.queue.name} is being drained.")


def _milli_gpus_of_victims(state: State, plan: Plan) -> int | None:
    """None if it stops no run. A claim is none, and neither is what leaves anyway."""
    victims = filter(None, (state.workloads.get(each.id) for each in plan.victims))
    milli_gpus = [charged_milli_gpus(each.status) for each in victims if each.status.state in RUNS]
    for shrink in plan.shrinks:
        held = state.fleet.allocations[shrink.id]
        if ranks := set(shrink.ranks).difference(held.leaving_ranks):
            pod_set = held.pod_sets[index_with_minimum(held.pod_sets) or 0]
            milli_gpus.append(len(ranks) * state.catalog.accelerators.milli_gpus(pod_set.requests))
    return sum(milli_gpus) if milli_gpus else None


def would_defer(state: State, plan: Plan) -> bool:
    milli_gpus = _milli_gpus_of_victims(state, plan) if state.brakes.on_evictions else None
    return milli_gpus is not None and not state.brakes.lets_go("", 0, milli_gpus, state.now_ms)


def defer_plan(state: State, uid: str, plan: Plan) -> Wait | None:
    """Why the plan must wait. With None its victims have been counted against the cap, so carry it out."""
    brakes = state.brakes
    milli_gpus = _milli_gpus_of_victims(state, plan) if brakes.on_evictions else None
    if milli_gpus is None:
        return None
    if brakes.lets_go(uid, 0, milli_gpus, state.now_ms):
        brakes.let_go(uid, milli_gpus, state.now_ms)
        return None
    if not brakes.evictions_paused:
        brakes.defer(uid, DeferredEviction(0, milli_gpus, state.backlog.class_of(uid)))
    return Wait(WaitCause.PAUSED, f"It would evict other work, and {brakes.obstacle}.")
