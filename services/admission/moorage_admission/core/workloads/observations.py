"""Acts on what a source saw of a workload's pods."""

from moorage.model.admission import Observation, ObservationKind
from moorage.model.errors import MoorageError, Reason
from moorage.model.validation import MAX_TEXT, about, check_observation, require
from moorage.model.workload import Stop, StopCause, Workload, WorkloadState, WorkloadStatus
from moorage.store.transitions import OBSERVED_ENDS, changed
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import (
    adoption,
    cancelled_evictions,
    check_answers,
    idleness,
    lifecycle,
    pod_failures,
    provisioning,
    quarantine,
    repairs,
    resizing,
    shrinking,
)

_ABOUT_ORDERS = (ObservationKind.PROVISIONED, ObservationKind.NOT_PROVISIONED, ObservationKind.PROVISIONING)
_ABOUT_CHECKS = (ObservationKind.CHECK_RETRY, ObservationKind.CHECK_REJECTED)
_ABOUT_PODS = (
    ObservationKind.POD_REJECTED,
    ObservationKind.POD_FAILED,
    ObservationKind.STARTING,
    ObservationKind.RESIZED,
)


def is_stale(seen: Observation, status: WorkloadStatus) -> bool:
    """An order is older than its attempt, and is known by its name. An attempt that is found may be a later one."""
    return seen.attempt not in (0, status.attempt) and seen.kind not in (*_ABOUT_ORDERS, ObservationKind.FOUND)


def observe(state: State, seen: Observation) -> None:
    with about(seen.uid):
        check_observation(seen)
        workload = state.workloads.get(seen.uid)
        if workload is None:
            raise MoorageError(Reason.NOT_FOUND, "no workload has this uid.", field="uid")
        status = workload.status
        if status.state.finished and not status.forget_at_ms and seen.kind in OBSERVED_ENDS:
            state.put(lifecycle.forget_later(state, workload))
        if seen.kind is ObservationKind.FOUND and not status.state.finished:
            adoption.adopt(state, workload, seen)
            return
        if status.state.finished or is_stale(seen, status):
            return
        # The source's clock may be coarser than ours, or ahead of it.
        at_ms = max(min(seen.at_ms or state.now_ms, state.now_ms), status.admitted_at_ms)
        message = " ".join(seen.message[:MAX_TEXT].split())
        if seen.kind is ObservationKind.SUCCEEDED and state.health.records:
            quarantine.count_success(state, workload)
        if seen.kind in OBSERVED_ENDS:
            lifecycle.finish(state, workload, OBSERVED_ENDS[seen.kind], at_ms, seen.estimated, message)
        elif seen.kind in _ABOUT_ORDERS:
            _observe_order(state, workload, seen, message)
        elif seen.kind in _ABOUT_CHECKS:
            check_answers.refuse(state, workload, seen, message)
        elif seen.kind is ObservationKind.EVICTED and state.shadow and status.state.holds_nodes:
            lifecycle.follow_stop(state, workload, Stop(StopCause.PREEMPTED, message, by=seen.by), at_once=True)
        elif status.state.holds_nodes and status.state is not WorkloadState.CLAIMED:
            (_observe_pods if seen.kind in _ABOUT_PODS else _observe_attempt)(state, workload, seen, at_ms, message)


def _observe_order(state: State, workload: Workload, seen: Observation, message: str) -> None:
    order = workload.status.provisioning
    if not order or order.name != seen.request:
        return
    if seen.kind is ObservationKind.PROVISIONED:
        provisioning.provisioned(state, workload, seen.node_labels)
    elif seen.kind is ObservationKind.PROVISIONING:
        provisioning.still_waits(state, workload, message)
    else:
        provisioning.fail(state, workload, message)


def _pod_set(workload: Workload, seen: Observation) -> int:
    require(0 <= seen.pod_set < len(workload.status.assignments), "pod_set", "is not the index of a pod set.")
    return seen.pod_set


def _ranks(workload: Workload, seen: Observation) -> set[int]:
    count = workload.spec.pod_sets[_pod_set(workload, seen)].count
    require(all(0 <= rank < count for rank in seen.ranks), "ranks", f"must be from 0 to {count - 1}.")
    return set(seen.ranks)


def _observe_pods(state: State, workload: Workload, seen: Observation, at_ms: int, message: str) -> None:
    if seen.kind is ObservationKind.RESIZED:
        resizing.charge_resized(state, workload, _pod_set(workload, seen), seen.resized, not seen.estimated)
    elif seen.kind is not ObservationKind.STARTING:
        pod_failures.record(state, workload, seen, at_ms, message or "A pod failed.")
    elif at_ms > workload.status.progress_at_ms:
        state.put(changed(workload, progress_at_ms=at_ms))


def _observe_attempt(state: State, workload: Workload, seen: Observation, at_ms: int, message: str) -> None:
    status = workload.status
    stopping = status.state is WorkloadState.STOPPING
    match seen.kind:
        case ObservationKind.STARTED if status.state is WorkloadState.ADMITTED:
            lifecycle.start(state, workload, at_ms)
        case ObservationKind.STARTED if status.short_at_ms:
            state.put(changed(workload, short_at_ms=0))
        case ObservationKind.SHORT if status.state is WorkloadState.RUNNING and not status.short_at_ms:
            state.put(changed(workload, short_at_ms=at_ms))
        case ObservationKind.CHECKPOINTED if at_ms > status.checkpoint_at_ms:
            state.put(changed(workload, checkpoint_at_ms=at_ms))
        case ObservationKind.BROKEN | ObservationKind.REPLACED if not stopping:
            cause = StopCause.BROKEN if seen.kind is ObservationKind.BROKEN else StopCause.CHANGED
            lifecycle.stop(state, workload, cause, message or "Its gang could not be kept whole.")
        case ObservationKind.STOPPED:
            if not stopping:
                why = Stop(StopCause.BROKEN, message or "Its pods are gone.", at_ms)
                workload = changed(workload, stop=why)
            lifecycle.release(state, workload, at_ms, seen.estimated, seen.unstarted)
        case ObservationKind.RANKS_FINISHED if seen.growths in (None, status.growths):
            shrinking.give_back(state, workload, seen.pod_set, _ranks(workload, seen), at_ms)
        case ObservationKind.RANKS_LOST if not stopping:
            repairs.lose(state, workload, seen.pod_set, _ranks(workload, seen), seen.independent)
        case ObservationKind.SPARED if stopping:
            cancelled_evictions.spare(state, workload, message)
        case ObservationKind.UTILISATION:
            idleness.measure(state, workload, seen.busy, at_ms - seen.period_ms, at_ms)
