"""Carries out the calls with which clients change things at the hub."""

from moorage.model.admission import (
    ApplyRequest,
    ApplyResponse,
    CancelRequest,
    CancelResponse,
    HoldRequest,
    HoldResponse,
    Observation,
    ObservationKind,
    ReleaseRequest,
    ReleaseResponse,
    ReportRequest,
    ReportResponse,
    Submission,
    SubmitRequest,
    SubmitResponse,
    WorkloadRef,
)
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
    ObservationKind.SUCCEEDED: WorkloadState.SUCCEEDED,
    ObservationKind.FAILED: WorkloadState.FAILED,
    ObservationKind.DELETED: WorkloadState.CANCELLED,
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
        lifecycle.keep(state, workload)
    elif spec != known.spec and not known.status.state.finished:
        _change(state, replace(known, spec=spec), dispatch_of(known).wish)
    return spec.uid


def _change(state: State, workload: Workload, wish: Wish) -> None:
    if not workload.status.cluster:
        lifecycle.keep(state, workload)
    elif dispatch_of(workload).wish is not Wish.CANCEL:
        state.tell_member(workload, wish)


def submit(state: State, request: SubmitRequest) -> SubmitResponse:
    at_most(len(request.workloads), overload.MAX_SUBMIT, "workloads", "workloads in one call")
    overload.check_queues(state, request.workloads)
    submissions = []
    for spec in request.workloads:
        try:
            _check_spec(state, spec)
        except MoorageError as error:
            submissions.append(Submission(problem=problem_of(error)))
        else:
            submissions.append(Submission(_accept(state, spec)))
    return SubmitResponse(tuple(submissions))


def check_apply(state: State, request: ApplyRequest) -> None:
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


def apply(state: State, request: ApplyRequest) -> ApplyResponse:
    check_apply(state, request)
    warnings = edits.needless_removals(state, request)
    changes = {ref_of(item): item for item in request.config.objects()} | dict.fromkeys(request.removed_config)
    if changes := {ref: item for ref, item in changes.items() if item != state.catalog.get(ref)}:
        for ref, item in changes.items():
            state.set_config(ref, item)
        state.settle_config()
    return ApplyResponse(tuple(_accept(state, spec) for spec in request.workloads), warnings)


def _observe(state: State, seen: Observation) -> None:
    with about(seen.uid):
        check_observation(seen)
        workload = state.find(WorkloadRef(seen.uid or "?"))
    if seen.kind in _ENDS and not workload.status.state.finished:
        if not workload.status.cluster:
            lifecycle.end(state, workload, _ENDS[seen.kind], "")
        elif not workload.status.state.holds_nodes:
            # It may be on its way back, where the member's word would not reach it.
            _change(state, workload, Wish.CANCEL)


def report(state: State, request: ReportRequest) -> ReportResponse:
    """The observations have been passed on to the members. This is for the workloads that none has started."""
    return ReportResponse(tuple(problems_in(request.observations, lambda seen: _observe(state, seen))))


def cancel(state: State, request: CancelRequest, by: str) -> CancelResponse:
    workload, message = state.find(request.workload), history.done("cancelled", by)
    if not workload.status.state.finished:
        if not workload.status.cluster:
            lifecycle.end(state, workload, WorkloadState.CANCELLED, message)
        elif dispatch_of(workload).wish is not Wish.CANCEL:
            state.log(workload, "CANCELLING", message=message)
            state.tell_member(workload, Wish.CANCEL)
    return CancelResponse(workload.spec.uid)


def hold(state: State, request: HoldRequest, by: str) -> HoldResponse:
    workload = state.find_unfinished(request.workload)
    if not workload.status.held or dispatch_of(workload).wish is Wish.RELEASE:
        state.log(workload, "HELD", message=by and history.done("put on hold", by))
        _change(state, changed(workload, held=True), Wish.HOLD)
    return HoldResponse(workload.spec.uid)


def release(state: State, request: ReleaseRequest, by: str) -> ReleaseResponse:
    workload = state.find_unfinished(request.workload)
    spec, status = workload.spec, workload.status
    if spec.held and spec.source:
        message = f'it is held in "{spec.source}". Lift the hold there.'
        raise MoorageError(Reason.OWNED_BY_SOURCE, message, subject=spec.name)
    if spec.held or status.held or status.retry_at_ms or status.setbacks:
        state.log(workload, "RELEASED", message=by and history.done("released", by))
        _change(state, changed(Workload(replace(spec, held=False), status), held=False), Wish.RELEASE)
    return ReleaseResponse(spec.uid)
