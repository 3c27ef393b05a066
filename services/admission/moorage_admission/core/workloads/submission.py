"""Takes in a workload's spec, new or changed."""

from moorage.model.fleet import PodSet
from moorage.model.sizes import at_minimum
from moorage.model.value import replace
from moorage.model.workload import StopCause, Workload, WorkloadSpec, WorkloadState
from moorage.store.routes import resolve_route
from moorage.store.transitions import changed
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import lifecycle, owner_resizes, resizing


def accept(state: State, spec: WorkloadSpec) -> str:
    spec, known = state.completed(spec)
    if known:
        _update(state, known, spec)
    else:
        workload = state.newcomer(spec)
        state.log(workload, "SUBMITTED")
        state.put(workload)
    return spec.uid


def _rerouted(state: State, old: WorkloadSpec, spec: WorkloadSpec) -> bool:
    if (spec.queue, spec.route, spec.labels) == (old.queue, old.route, old.labels):
        return False
    before, after = (resolve_route(replace(each, priority_class=""), state.catalog) for each in (old, spec))
    return before != after


def _successor(state: State, workload: Workload, spec: WorkloadSpec) -> str | None:
    """The spec's queue, if it has taken the place of the run's own and uses the same quota."""
    status = workload.status
    for queue, quota_queue, _ in state.classifier.options(spec):
        succeeds = status.queue not in state.tree or status.queue in queue.config.full_former_names()
        if succeeds and quota_queue.name == status.quota_queue:
            return queue.name
    return None


def _without_affinity_tokens(spec: WorkloadSpec) -> list[PodSet]:
    return list(map(owner_resizes.without_affinity_tokens, spec.pod_sets))


def _update(state: State, workload: Workload, spec: WorkloadSpec) -> None:
    old, status = workload.spec, workload.status
    if status.state.finished or spec == (status.next_spec or old):
        return
    if spec.pod_sets != old.pod_sets and _without_affinity_tokens(spec) == _without_affinity_tokens(old):
        # Another pod's anti-affinity has come or gone, which must cost this workload neither its run nor its promise.
        old = replace(old, pod_sets=spec.pod_sets)
    if status.state is WorkloadState.PENDING:
        if at_minimum(spec.pod_sets) != at_minimum(old.pod_sets) or _rerouted(state, old, spec):
            workload = changed(workload, reservation=None, moving_to=())
        state.put(replace(workload, spec=spec))
        return
    # The attempt's charges are counted from the spec that was admitted, so that spec stays until the attempt ends.
    rerouted = _rerouted(state, old, spec)
    if rerouted and status.usage and (successor := _successor(state, workload, spec)):
        workload, rerouted = state.reopen_usage(changed(workload, queue=successor), state.now_ms), False
        state.put(workload)
    requeued = spec.unsupported != old.unsupported or rerouted
    reshaped = requeued or spec.pod_sets != old.pod_sets or spec.partial_admission != old.partial_admission
    in_place = (owner_resizes.resize_in_place, resizing.grow_in_place)
    if reshaped and not (requeued or spec.held) and any(change(state, workload, spec) for change in in_place):
        return
    if reshaped:
        workload = changed(workload, next_spec=spec)
    else:
        priority = state.classifier.priority_of(spec)
        # Promises have counted on its grace, so a longer one waits for the next attempt.
        now = replace(spec, grace_ms=min(spec.grace_ms, old.grace_ms))
        next_spec = None if now == spec else spec
        workload = changed(workload, next_spec=next_spec, priority=status.priority if priority is None else priority)
        workload = replace(workload, spec=now)
    if status.state is WorkloadState.STOPPING or state.shadow or not (reshaped or spec.held):
        state.put(workload)
    elif spec.held:
        lifecycle.stop(state, workload, StopCause.HELD, "It was put on hold.")
    else:
        lifecycle.stop(state, workload, StopCause.CHANGED, "Its pods or its queue changed.")
