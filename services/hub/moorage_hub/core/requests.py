"""Carries out the calls with which clients change things at the hub."""

from functools import partial

from moorage.model import admission as api
from moorage.model.config import ref_of
from moorage.model.errors import MoorageError, Reason
from moorage.model.validation import about, at_most, check_observation, require
from moorage.model.value import replace
from moorage.model.workload import Wish, Workload, WorkloadSpec, WorkloadState
from moorage.store import edits, history, overload
from moorage.store.problems import problem_of, problems_in
from moorage.store.transitions import changed
from moorage_hub.core import lifecycle
from moorage_hub.core.members import Member
from moorage_hub.core.state import State, dispatch_of

_ENDS = {
    api.ObservationKind.SUCCEEDED: WorkloadState.SUCCEEDED,
    api.ObservationKind.FAILED: WorkloadState.FAILED,
    api.ObservationKind.DELETED: WorkloadState.CANCELLED,
}


def member_named(state: State, name: str, field: str) -> Member:
    if name not in state.members:
        message = f'"{name[:100]}" is no member. Use one of {", ".join(state.members)}.'
        raise MoorageError(Reason.INVALID_FIELD, message, field=field)
    return state.members[name]


def _check_spec(state: State, spec: WorkloadSpec) -> None:
    state.check_from_client(spec)
    with about(spec.uid or spec.name):
        for field in ("clusters", "excluded_clusters"):
            for name in getattr(spec, field):
                member_named(state, name, field)
        allowed = any(each.may_run(spec) for each in state.members.values())
        require(allowed, "excluded_clusters", "leaves no cluster to run in. Exclude fewer.")


def _accept(state: State, spec: WorkloadSpec) -> str:
    spec, known = state.completed(spec)
    if not known:
        workload = state.newcomer(spec)
        state.log(workload, "SUBMITTED")
        lifecycle.wait_at_hub(state, workload)
    elif spec != known.spec and not known.status.state.finished:
        _change(state, replace(known, spec=spec), dispatch_of(known).wish)
    return spec.uid


def _change(state: State, workload: Workload, wish: Wish) -> None:
    if not workload.status.cluster:
        lifecycle.wait_at_hub(state, workload)
    elif dispatch_of(workload).wish is not Wish.CANCEL:
        state.send_to_member(workload, wish)


def submit(state: State, request: api.SubmitRequest) -> api.SubmitResponse:
    at_most(len(request.workloads), overload.MAX_SUBMIT, "workloads", "workloads in one call")
    overload.check_queues(state, request.workloads)
    submissions = []
    for spec in request.workloads:
        try:
            _check_spec(state, spec)
        except MoorageError as error:
            submissions.append(api.Submission(problem=problem_of(error)))
        else:
            submissions.append(api.Submission(_accept(state, spec)))
    return api.SubmitResponse(tuple(submissions))


def check_apply(state: State, request: api.ApplyRequest) -> None:
    refs = edits.checked_refs(request)
    nodes = request.nodes or request.removed_nodes or request.unquarantined_nodes
    about_nodes = nodes or any(each.kind == "drains" for each in refs)
    require(not about_nodes, "nodes", "belong to a member, and this is the hub. Give that member's --server.")
    about_brakes = any(each.kind == "brakes" for each in refs)
    require(not about_brakes, "brakes", "belong to a member, and this is the hub. Give each member's --server in turn.")
    if refs:
        edits.catalog_after(state, request)
    for spec in request.workloads:
        _check_spec(state, spec)
    overload.check_queues(state, request.workloads)


def apply(state: State, request: api.ApplyRequest) -> api.ApplyResponse:
    check_apply(state, request)
    warnings = edits.needless_removals(state, request)
    changes = {ref_of(item): item for item in request.config.objects()} | dict.fromkeys(request.removed_config)
    if changes := {ref: item for ref, item in changes.items() if item != state.catalog.get(ref)}:
        for ref, item in changes.items():
            state.set_config(ref, item)
        state.rebuild_tree()
    return api.ApplyResponse(tuple(_accept(state, spec) for spec in request.workloads), warnings)


def _observe(state: State, observation: api.Observation) -> None:
    with about(observation.uid):
        check_observation(observation)
        workload = state.find(api.WorkloadRef(observation.uid or "?"))
    if observation.kind in _ENDS and not workload.status.state.finished:
        if not workload.status.cluster:
            lifecycle.end(state, workload, _ENDS[observation.kind], "")
        elif not workload.status.state.holds_nodes:
            # It may be returning to the hub, in which case the member would not apply the observation.
            _change(state, workload, Wish.CANCEL)


def report(state: State, request: api.ReportRequest) -> api.ReportResponse:
    """Handles the workloads that no member has started. The service has forwarded the observations to the members."""
    return api.ReportResponse(tuple(problems_in(request.observations, partial(_observe, state))))


def cancel(state: State, request: api.CancelRequest, by: str) -> api.CancelResponse:
    workload, message = state.find(request.workload), history.done("cancelled", by)
    if not workload.status.state.finished:
        if not workload.status.cluster:
            lifecycle.end(state, workload, WorkloadState.CANCELLED, message)
        elif dispatch_of(workload).wish is not Wish.CANCEL:
            state.log(workload, "CANCELLING", message=message)
            state.send_to_member(workload, Wish.CANCEL)
    return api.CancelResponse(workload.spec.uid)


def hold(state: State, request: api.HoldRequest, by: str) -> api.HoldResponse:
    workload = state.find_unfinished(request.workload)
    if not workload.status.held or dispatch_of(workload).wish is Wish.RELEASE:
        state.log(workload, "HELD", message=by and history.done("put on hold", by))
        _change(state, changed(workload, held=True), Wish.HOLD)
    return api.HoldResponse(workload.spec.uid)


def release(state: State, request: api.ReleaseRequest, by: str) -> api.ReleaseResponse:
    workload = state.find_unfinished(request.workload)
    spec, status = workload.spec, workload.status
    if spec.held and spec.source:
        message = f'it is held in "{spec.source}". Lift the hold there.'
        raise MoorageError(Reason.OWNED_BY_SOURCE, message, subject=spec.name)
    if spec.held or status.held or status.retry_at_ms or status.setbacks:
        state.log(workload, "RELEASED", message=by and history.done("released", by))
        _change(state, changed(Workload(replace(spec, held=False), status), held=False), Wish.RELEASE)
    return api.ReleaseResponse(spec.uid)
