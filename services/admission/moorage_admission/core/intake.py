"""Takes in a workload's spec, new or changed."""

from collections.abc import Collection
from hashlib import blake2b
from uuid import UUID

from moorage.model.admission import WorkloadRef
from moorage.model.errors import MoorageError, Reason
from moorage.model.validation import about, check_workload, require
from moorage.model.value import fingerprint, replace
from moorage.model.workload import StopCause, Workload, WorkloadSpec, WorkloadState, WorkloadStatus
from moorage_admission.core import lifecycle
from moorage_admission.core.routes import itinerary
from moorage_admission.core.state import State

DEFAULT_NAMESPACE = "default"


def find(state: State, ref: WorkloadRef) -> Workload:
    namespace = ref.namespace or DEFAULT_NAMESPACE
    # Each of these is one look-up, so that a reader may ask while a step is under way.
    uid = ref.uid or "".join(state.named.get((namespace, ref.name), ())[-1:])
    if (workload := state.workloads.get(uid)) is None:
        what = f'the uid "{ref.uid}"' if ref.uid else f'the name "{ref.name}" in namespace "{namespace}"'
        raise MoorageError(Reason.NOT_FOUND, f"no workload has {what}.")
    return workload


def same_workload(state: State, spec: WorkloadSpec) -> Workload | None:
    if spec.uid or spec.source:
        return state.workloads.get(spec.uid)
    namesakes = (state.workloads[uid] for uid in reversed(state.named.get(_full_name(spec), ())))
    return next((each for each in namesakes if not each.spec.source and not each.status.state.finished), None)


def _full_name(spec: WorkloadSpec) -> tuple[str, str]:
    return spec.namespace or DEFAULT_NAMESPACE, spec.name


def check(state: State, spec: WorkloadSpec) -> None:
    """Raises unless `accept` can take the spec."""
    check_workload(spec)
    known = same_workload(state, spec)
    if known is None:
        return
    with about(spec.uid or spec.name):
        if known.spec.source != spec.source:
            message = f'this uid has the source "{known.spec.source}". Change the workload there.'
            raise MoorageError(Reason.OWNED_BY_SOURCE, message, field="source")
        same_name = _full_name(known.spec) == _full_name(spec)
        require(same_name, "uid", f"already belongs to {known.spec.namespace}/{known.spec.name}.")


def check_levels(spec: WorkloadSpec, levels: Collection[str]) -> None:
    """A level that no topology has is a typing mistake, which is better refused than left waiting."""
    with about(spec.uid or spec.name):
        for index, pod_set in enumerate(spec.pod_sets):
            for level in pod_set.topology.named_levels():
                message = f'unknown topology level "{level}". Use one of {", ".join(levels)}.'
                require(level in levels, f"pod_sets[{index}].topology", message)


def _new_uid(*facts: object) -> str:
    return str(UUID(bytes=blake2b(fingerprint(facts), digest_size=16).digest(), version=4))


def accept(state: State, spec: WorkloadSpec) -> str:
    known = same_workload(state, spec)
    if known:
        old = known.spec
        _update(state, known, replace(spec, uid=old.uid, namespace=old.namespace, created_at_ms=old.created_at_ms))
        return old.uid
    arrival = state.revision + 1
    spec = replace(
        spec,
        uid=spec.uid or _new_uid(state.now_ms, arrival, _full_name(spec)),
        namespace=spec.namespace or DEFAULT_NAMESPACE,
        created_at_ms=spec.created_at_ms or state.now_ms,
    )
    workload = Workload(spec, WorkloadStatus(WorkloadState.PENDING, submitted_at_ms=state.now_ms, arrival=arrival))
    state.log(workload, "SUBMITTED")
    state.put(workload)
    return spec.uid


def _rerouted(state: State, old: WorkloadSpec, spec: WorkloadSpec) -> bool:
    if (spec.queue, spec.route) != (old.queue, old.route):
        return True
    return spec.labels != old.labels and itinerary(spec, state.catalog) != itinerary(old, state.catalog)


def _update(state: State, workload: Workload, spec: WorkloadSpec) -> None:
    old, status = workload.spec, workload.status
    if status.state.finished or spec == (status.next_spec or old):
        return
    if status.state is WorkloadState.PENDING:
        if (spec.pod_sets, spec.queue) != (old.pod_sets, old.queue):
            workload = lifecycle.changed(workload, reservation=None, moving_to=())
        state.put(replace(workload, spec=spec))
        return
    # The attempt's charges are counted from the spec that was admitted, so that spec stays until the attempt ends.
    reshaped = (spec.pod_sets, spec.unsupported) != (old.pod_sets, old.unsupported) or _rerouted(state, old, spec)
    if reshaped:
        workload = lifecycle.changed(workload, next_spec=spec)
    else:
        priority = state.filer.priority_of(spec)
        workload = lifecycle.changed(
            workload, next_spec=None, priority=status.priority if priority is None else priority
        )
        workload = replace(workload, spec=spec)
    if status.state is WorkloadState.STOPPING or not (reshaped or spec.held):
        state.put(workload)
    elif spec.held:
        lifecycle.stop(state, workload, StopCause.HELD, "It was put on hold.")
    else:
        lifecycle.stop(state, workload, StopCause.CHANGED, "Its pods or its queue changed.")
