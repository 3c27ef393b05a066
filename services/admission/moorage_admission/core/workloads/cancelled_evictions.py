"""Follows the cluster's disruption budgets, and takes back the evictions that they refuse or a pause overtakes."""

from moorage.model.quantities import shown_duration
from moorage.model.value import replace
from moorage.model.workload import Stop, StopCause, Workload, WorkloadSpec, WorkloadState
from moorage.store.store import title
from moorage.store.transitions import changed
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import evictions, lifecycle, owner_resizes, starting

# How long a workload whose eviction was refused is left alone, if its budgets seem no different.
SPARED_MS = 60_000
# With less notice left than this, its source may have begun to remove its pods.
_MARGIN_MS = 5_000
_FOR_ANOTHER = (StopCause.PREEMPTED, StopCause.MOVED)
# Not IDLE, which comes with a hold that cannot be told from one that the owner has added since.
_REVOCABLE = (*_FOR_ANOTHER, StopCause.DRAINED, StopCause.MAINTENANCE)


def set_disruption_budget(state: State, name: str, allowed: int | None) -> None:
    """None removes it."""
    disruption_budgets = state.disruption_budgets
    if not disruption_budgets.allow(name, allowed):
        return
    if disruption_budgets.covers(name):
        state.fleet.note_change()
    for workload in [state.workloads[uid] for uid in disruption_budgets.spared]:
        if name in workload.spec.disruption_budgets:
            state.put(changed(workload, spared_until_ms=0))


def _takes_in_place(state: State, workload: Workload, spec: WorkloadSpec) -> bool:
    is_only_resized = replace(spec, pod_sets=workload.spec.pod_sets) == workload.spec
    return is_only_resized and owner_resizes.resize_in_place(state, workload, spec)


def _run_on(state: State, workload: Workload, message: str) -> None:
    """What was asked of it while it was stopping applies now."""
    uid = workload.spec.uid
    lifecycle.resume(state, workload, message)
    workload = state.workloads[uid]
    if workload.spec.held or workload.status.held:
        lifecycle.stop(state, workload, StopCause.HELD, "It was put on hold.")
    elif (latest := workload.status.next_spec) and not _takes_in_place(state, workload, latest):
        lifecycle.stop(state, workload, StopCause.CHANGED, "Its pods or its queue changed.")
    else:
        evictions.stop_for_drained_queue(state, uid)


def call_off_evictions(state: State) -> None:
    """Those that are still in their notice run on, and the claims on them end."""
    for uid in list(state.fleet.allocations):
        workload = state.workloads.get(uid)
        why = workload.status.stop if workload and workload.status.state is WorkloadState.STOPPING else None
        if workload and why and why.cause in _REVOCABLE and why.leave_at_ms > state.now_ms + _MARGIN_MS:
            starting.abandon_those_on(state, workload, "Evictions were paused.")
            _run_on(state, workload, "Its eviction is called off, as evictions were paused.")


def _can_be_called_off(state: State, workload: Workload, claimants: list[str]) -> bool:
    why = workload.status.stop
    return bool(
        workload.status.state is WorkloadState.STOPPING
        and why
        and why.cause in _FOR_ANOTHER
        and why.by in claimants
        and why.leave_at_ms > state.now_ms + _MARGIN_MS
        and not state.claims.claimants_of.get(workload.spec.uid)
    )


def _delay(state: State, workload: Workload, why: Stop) -> None:
    if not why.spared_at_ms:
        left = shown_duration(max(0, why.force_at_ms - state.now_ms) // 1000 * 1000)
        message = (
            f"A disruption budget delays its stop. No quota guarantees it, so its pods go in {left} at the latest."
        )
        state.log(workload, "DELAYED", why.cause.name, message)
        state.put(changed(workload, stop=replace(why, spared_at_ms=state.now_ms)))


def spare(state: State, workload: Workload, message: str) -> None:
    """Claims on it are planned again. Their other victims run on if they still have notice, and otherwise go."""
    why = workload.status.stop
    assert why
    if why.force_at_ms:
        _delay(state, workload, why)
        return
    claimants = list(state.claims.claimants_of.get(workload.spec.uid, ()))
    waits = (state.workloads[uid].status.wait for uid in claimants)
    others = dict.fromkeys(uid for wait in waits if wait for uid in wait.workloads if uid != workload.spec.uid)
    refusal = f"A disruption budget forbids evicting {title(workload)}."
    starting.abandon_those_on(state, workload, refusal)
    workload = changed(workload, spared_until_ms=state.now_ms + SPARED_MS)
    if why.cause in _FOR_ANOTHER:
        _run_on(state, workload, message or "A disruption budget forbids its eviction.")
    else:
        state.put(changed(workload, stop=replace(why, spared_at_ms=state.now_ms, stuck=False)))
    for uid in others:
        if uid in state.workloads and _can_be_called_off(state, state.workloads[uid], claimants):
            _run_on(state, state.workloads[uid], f"Its eviction is called off. {refusal}")
