"""The legal moves of a workload, and what each one does to its account."""

from typing import Any

from moorage.model.placement import Plan
from moorage.model.value import replace
from moorage.model.workload import Stop, StopCause, Workload
from moorage.model.workload import WorkloadState as S
from moorage_admission.core.flavors import Option
from moorage_admission.core.holdings import intervals_of
from moorage_admission.core.state import State

_ENDS = frozenset({S.SUCCEEDED, S.FAILED, S.CANCELLED})
MOVES: dict[S, frozenset[S]] = {
    S.PENDING: _ENDS | {S.ADMITTED},
    S.ADMITTED: _ENDS | {S.RUNNING, S.STOPPING, S.PENDING},
    S.RUNNING: _ENDS | {S.STOPPING, S.PENDING},
    S.STOPPING: _ENDS | {S.PENDING},
}


def changed(workload: Workload, **fields: Any) -> Workload:
    return replace(workload, status=replace(workload.status, **fields))


def _move(state: State, workload: Workload, to: S, cause: str = "", message: str = "") -> None:
    at = workload.status.state
    if to not in MOVES.get(at, ()):
        raise AssertionError(f"{workload.spec.uid} may not move from {at.name} to {to.name}")
    workload = changed(workload, state=to)
    state.log(workload, to.name, cause, message)
    state.put(workload)


def _open_usage(state: State, workload: Workload, first_part: int, at_ms: int) -> Workload:
    usage = intervals_of(workload, first_part, at_ms)
    for interval in usage:
        state.journal.charge(interval)
    return changed(workload, usage=usage)


def _close_usage(state: State, workload: Workload, at_ms: int, estimated: bool) -> Workload:
    for interval in workload.status.usage:
        state.journal.charge(replace(interval, end_at_ms=max(at_ms, interval.start_at_ms), estimated=estimated))
    return changed(workload, usage=())


def admit(state: State, workload: Workload, quota_queue: str, option: Option, plan: Plan) -> None:
    pairs = zip(option.assignments, plan.ranks, strict=True)
    workload = changed(
        workload,
        attempt=workload.status.attempt + 1,
        assignments=tuple(replace(assignment, nodes=ranks.nodes) for assignment, ranks in pairs),
        levels=option.gang.levels,
        quota_queue=quota_queue,
        admitted_at_ms=state.now_ms,
        wait=None,
    )
    _move(state, _open_usage(state, workload, 0, state.now_ms), S.ADMITTED)


def start(state: State, workload: Workload, at_ms: int) -> None:
    _move(state, changed(workload, started_at_ms=at_ms), S.RUNNING)


def stop(state: State, workload: Workload, cause: StopCause, message: str) -> None:
    """Ends the attempt. Its nodes stay taken until its source says that the pods are gone."""
    workload = changed(workload, stop=Stop(cause, message, state.now_ms))
    if not workload.spec.source or not workload.status.state.holds_nodes:
        release(state, workload, state.now_ms)
    elif workload.status.state is S.STOPPING:
        state.put(workload)
    else:
        _move(state, workload, S.STOPPING, cause.name, message)


def release(state: State, workload: Workload, at_ms: int, estimated: bool = False) -> None:
    """The pods are gone and the work is not done: back to its old place in line, unless it was cancelled."""
    why = workload.status.stop
    assert why is not None
    if why.cause is StopCause.CANCELLED:
        finish(state, workload, S.CANCELLED, at_ms, estimated, why.message)
        return
    workload = _close_usage(state, workload, at_ms, estimated)
    workload = replace(workload, spec=workload.status.next_spec or workload.spec)
    workload = changed(
        workload, assignments=(), levels=(), quota_queue="", admitted_at_ms=0, started_at_ms=0, next_spec=None
    )
    _move(state, workload, S.PENDING, why.cause.name, why.message)


def finish(state: State, workload: Workload, to: S, at_ms: int, estimated: bool, message: str) -> None:
    workload = _close_usage(state, workload, at_ms, estimated)
    _move(state, changed(workload, finished_at_ms=at_ms, wait=None, next_spec=None), to, message=message)


def give_back(state: State, workload: Workload, pod_set: int, ranks: set[int], at_ms: int) -> None:
    """Frees the nodes and quota of ranks that have finished, and charges less from then on."""
    status = workload.status
    before = status.assignments[pod_set]
    after = replace(before, nodes=tuple("" if rank in ranks else name for rank, name in enumerate(before.nodes)))
    if after == before:
        return
    assignments = (*status.assignments[:pod_set], after, *status.assignments[pod_set + 1 :])
    at_ms = max([at_ms, *(interval.start_at_ms for interval in status.usage)])
    next_part = max((interval.part + 1 for interval in status.usage), default=0)
    workload = changed(_close_usage(state, workload, at_ms, estimated=False), assignments=assignments)
    state.put(_open_usage(state, workload, next_part, at_ms))
