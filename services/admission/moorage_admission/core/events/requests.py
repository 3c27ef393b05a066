"""Carries out the calls with which clients change things."""

from moorage.model.admission import (
    ApplyRequest,
    ApplyResponse,
    CancelRequest,
    CancelResponse,
    HoldRequest,
    HoldResponse,
    Problem,
    ReleaseRequest,
    ReleaseResponse,
    ReportRequest,
    ReportResponse,
    Submission,
    SubmitRequest,
    SubmitResponse,
)
from moorage.model.config import SETTINGS_NAME, Sharing, Topology, ref_of
from moorage.model.errors import MoorageError, Reason
from moorage.model.fleet import DEFAULT_LEVELS
from moorage.model.validation import about, at_most, check_distinct, check_node, require
from moorage.model.value import replace
from moorage.model.workload import StopCause, Wait, WaitCause, WorkloadSpec, WorkloadState
from moorage.store import edits, history, overload
from moorage.store.overload import MAX_SUBMIT
from moorage.store.problems import problem_of, problems_in
from moorage.store.queue_tree import QueueNode, build_tree, misconfigured
from moorage.store.routes import resolve_route
from moorage.store.store import DEFAULT_NAMESPACE
from moorage.store.transitions import changed
from moorage_admission.core.events import hub_config
from moorage_admission.core.events.cluster_sync import ClusterSync
from moorage_admission.core.queue import avoidance
from moorage_admission.core.queue.enqueue import above_cap
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import cancelled_evictions, lifecycle, quarantine, starting, submission
from moorage_admission.core.workloads.observations import observe

_INTENDED = (WaitCause.VICTIMS_LEAVING, WaitCause.BACKING_OFF, WaitCause.INCOMPLETE, WaitCause.PROVISIONING)


def _known_levels(state: State, added: tuple[Topology, ...] = ()) -> dict[str, None]:
    topologies = state.catalog.topologies | {topology.name: topology for topology in added}
    return dict.fromkeys([*(level for each in topologies.values() for level in each.levels), *DEFAULT_LEVELS])


def _owned(cluster_sync: ClusterSync, subject: str) -> MoorageError:
    message = f'the cluster is mirrored from "{cluster_sync.adapter}", which owns this. Change it there.'
    return MoorageError(Reason.OWNED_BY_SOURCE, message, subject=subject)


def _check_spec(
    state: State, cluster_sync: ClusterSync, spec: WorkloadSpec, levels: dict[str, None], tree: dict[str, QueueNode]
) -> None:
    state.check_from_client(spec)
    submission.check_levels(spec, levels)
    route = (
        resolve_route(replace(spec, namespace=spec.namespace or DEFAULT_NAMESPACE), state.catalog)
        if spec.min_runtime_ms
        else None
    )
    if route and not isinstance(route, Wait):
        faults = [above_cap(spec, tree[name]) for name in route.queues if name in tree]
        with about(spec.uid or spec.name):
            require(not (faults and all(faults)), "min_runtime_ms", faults[0].message if faults and faults[0] else "")
    if spec.source and spec.source == cluster_sync.adapter:
        raise _owned(cluster_sync, spec.uid or spec.name)


def submit(state: State, cluster_sync: ClusterSync, request: SubmitRequest) -> SubmitResponse:
    at_most(len(request.workloads), MAX_SUBMIT, "workloads", "workloads in one call")
    overload.check_queues(state, request.workloads)
    levels = _known_levels(state)
    submissions = []
    for spec in request.workloads:
        try:
            _check_spec(state, cluster_sync, spec, levels, state.tree)
        except MoorageError as error:
            submissions.append(Submission(problem=problem_of(error)))
        else:
            submissions.append(Submission(submission.accept(state, spec)))
    return SubmitResponse(tuple(submissions))


def _check_apply(state: State, cluster_sync: ClusterSync, request: ApplyRequest) -> None:
    refs = edits.checked_refs(request)
    changed = (ref_of(item) for item in request.config.objects() if item != state.catalog.get(ref_of(item)))
    for ref in (*changed, *request.removed_config):
        if cluster_sync.owns(ref):
            raise _owned(cluster_sync, ref.name)
        if hub_config.is_the_hubs(state, ref):
            raise MoorageError(Reason.OWNED_BY_SOURCE, "the hub has sent this. Change it there.", subject=ref.name)
    for node in request.nodes:
        check_node(node)
    names = [*(node.name for node in request.nodes), *request.removed_nodes]
    if names and cluster_sync.adapter:
        raise _owned(cluster_sync, names[0])
    check_distinct(names, "nodes")
    for name in request.unquarantined_nodes:
        if name not in state.fleet.nodes:
            raise MoorageError(Reason.NOT_FOUND, "no node has this name.", subject=name, field="unquarantined_nodes")
    levels, tree = _known_levels(state, request.config.topologies), state.tree
    if refs:
        catalog = edits.catalog_after(state, request)
        tree = build_tree(catalog) if any(spec.min_runtime_ms for spec in request.workloads) else tree
    for spec in request.workloads:
        _check_spec(state, cluster_sync, spec, levels, tree)


def _warnings(state: State, request: ApplyRequest, uids: tuple[str, ...]) -> tuple[Problem, ...]:
    waits = {queue.name: state.tree[queue.name].inactive for queue in request.config.queues}
    for queue in request.config.queues:
        if queue.sharing is Sharing.USAGE and state.tree[queue.name].sharing is not Sharing.USAGE:
            message = "Order by usage is off until the settings have admissionFairSharing. Apply those too."
            waits[queue.name] = waits[queue.name] or misconfigured("settings", SETTINGS_NAME, message)
    for spec, uid in zip(request.workloads, uids, strict=True):
        if not state.backlog.class_of(uid) and not spec.held:
            waits[spec.uid or spec.name] = state.workloads[uid].status.wait
    return tuple(
        Problem(Reason.INACTIVE.value, name, message=wait.message)
        for name, wait in waits.items()
        if wait and wait.cause not in _INTENDED
    )


def apply(state: State, cluster_sync: ClusterSync, request: ApplyRequest, by: str) -> ApplyResponse:
    _check_apply(state, cluster_sync, request)
    overload.check_queues(state, request.workloads)
    unneeded = edits.needless_removals(state, request)
    for item in request.config.objects():
        state.set_config(ref_of(item), item)
    for ref in request.removed_config:
        state.set_config(ref, None, by)
    starting.reconfigure(state)
    if request.config.brakes and state.brakes.evictions_paused:
        cancelled_evictions.call_off_evictions(state)
    for name in request.unquarantined_nodes:
        quarantine.lift(state, name, by)
    for node in request.nodes:
        state.set_node(node.name, node)
    for name in request.removed_nodes:
        state.set_node(name, None)
    uids = tuple(submission.accept(state, spec) for spec in request.workloads)
    return ApplyResponse(uids, _warnings(state, request, uids) + unneeded)


def report(state: State, request: ReportRequest) -> ReportResponse:
    return ReportResponse(tuple(problems_in(request.observations, lambda seen: observe(state, seen))))


def cancel(state: State, request: CancelRequest, by: str) -> CancelResponse:
    workload = state.find(request.workload)
    if not workload.status.state.finished:
        lifecycle.stop(state, workload, StopCause.CANCELLED, history.done("cancelled", by))
    return CancelResponse(workload.spec.uid)


def hold(state: State, request: HoldRequest, by: str) -> HoldResponse:
    workload = state.find_unfinished(request.workload)
    uid = workload.spec.uid
    if not workload.status.held:
        state.log(workload, "HELD", message=by and history.done("put on hold", by))
        state.put(changed(workload, held=True, retry_at_ms=0))
        if workload.status.state is not WorkloadState.PENDING:
            lifecycle.stop(state, state.workloads[uid], StopCause.HELD, history.done("put on hold", by))
    return HoldResponse(uid)


def release(state: State, request: ReleaseRequest, by: str) -> ReleaseResponse:
    workload = state.find_unfinished(request.workload)
    spec, status = workload.spec, workload.status
    if spec.held and spec.source:
        raise MoorageError(
            Reason.OWNED_BY_SOURCE, f'it is held in "{spec.source}". Lift the hold there.', subject=spec.name
        )
    if spec.held or status.held or status.retry_at_ms or status.setbacks or avoidance.excluded(status):
        state.log(workload, "RELEASED", message=by and history.done("released", by))
        workload = replace(workload, spec=replace(spec, held=False))
        workload = avoidance.ended(workload, lambda entry: entry.node not in state.health.quarantined)
        state.put(changed(workload, held=False, held_for="", retry_at_ms=0, failures=0, setbacks=()))
    return ReleaseResponse(spec.uid)
