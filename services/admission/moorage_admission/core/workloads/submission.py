"""Takes in a workload's spec, new or changed."""

from moorage.model.fleet import PodSet
from moorage.model.matching import AFFINITY_TOKEN
from moorage.model.value import replace
from moorage.model.workload import StopCause, Workload, WorkloadSpec, WorkloadState
from moorage.store.routes import resolve_route
from moorage.store.transitions import changed
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import lifecycle, resizing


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
    if (spec.queue, spec.route) != (old.queue, old.route):
        return True
    return spec.labels != old.labels and resolve_route(spec, state.catalog) != resolve_route(old, state.catalog)


def _without_affinity_tokens(spec: WorkloadSpec) -> list[PodSet]:
    return [
        replace(each, host_ports=tuple(port for port in each.host_ports if not port.startswith(AFFINITY_TOKEN)))
        for each in spec.pod_sets
    ]


def _update(state: State, workload: Workload, spec: WorkloadSpec) -> None:
    old, status = workload.spec, workload.status
    if status.state.finished or spec == (status.next_spec or old):
        return
    if spec.pod_sets != old.pod_sets and _without_affinity_tokens(spec) == _without_affinity_tokens(old):
        # Another pod's anti-affinity has come or gone, which must cost this workload neither its run nor its promise.
        old = replace(old, pod_sets=spec.pod_sets)
    if status.state is WorkloadState.PENDING:
        if (spec.pod_sets, spec.queue) != (old.pod_sets, old.queue):
            workload = changed(workload, reservation=None, moving_to=())
        state.put(replace(workload, spec=spec))
        return
    # The attempt's charges are counted from the spec that was admitted, so that spec stays until the attempt ends.
    requeued = spec.unsupported != old.unsupported or _rerouted(state, old, spec)
    reshaped = requeued or spec.pod_sets != old.pod_sets
    if reshaped and not (requeued or spec.held) and resizing.grow_in_place(state, workload, spec):
        return
    if reshaped:
        workload = changed(workload, next_spec=spec)
    else:
        priority = state.classifier.priority_of(spec)
        workload = changed(workload, next_spec=None, priority=status.priority if priority is None else priority)
        workload = replace(workload, spec=spec)
    if status.state is WorkloadState.STOPPING or state.shadow or not (reshaped or spec.held):
        state.put(workload)
    elif spec.held:
        lifecycle.stop(state, workload, StopCause.HELD, "It was put on hold.")
    else:
        lifecycle.stop(state, workload, StopCause.CHANGED, "Its pods or its queue changed.")
