"""The two ways to change a workload's status: its fields, and its state by the table of legal moves."""

from collections.abc import Callable
from typing import Concatenate, ParamSpec

from moorage.model.admission import ObservationKind
from moorage.model.value import replace
from moorage.model.workload import Workload, WorkloadStatus
from moorage.model.workload import WorkloadState as S

P = ParamSpec("P")
OBSERVED_ENDS = {
    ObservationKind.SUCCEEDED: S.SUCCEEDED,
    ObservationKind.FAILED: S.FAILED,
    ObservationKind.DELETED: S.CANCELLED,
}
_ENDS = frozenset(OBSERVED_ENDS.values())
MOVES: dict[S, frozenset[S]] = {
    S.PENDING: _ENDS | {S.CLAIMED, S.ADMITTED},
    S.CLAIMED: _ENDS | {S.ADMITTED, S.PENDING},
    S.ADMITTED: _ENDS | {S.RUNNING, S.STOPPING, S.PENDING},
    S.RUNNING: _ENDS | {S.STOPPING, S.PENDING},
    S.STOPPING: _ENDS | {S.PENDING, S.ADMITTED, S.RUNNING},
}


def _with_fields_of(
    status: Callable[P, WorkloadStatus],
) -> Callable[[Callable[..., Workload]], Callable[Concatenate[Workload, P], Workload]]:
    """Has mypy check the keywords of a function against the fields of `status`."""
    return lambda function: function


@_with_fields_of(WorkloadStatus)
def changed(workload: Workload, **fields: object) -> Workload:
    assert "state" not in fields, "a state is changed with `moved`"
    return Workload(workload.spec, replace(workload.status, **fields))


def moved(workload: Workload, to: S) -> Workload:
    at = workload.status.state
    if to not in MOVES.get(at, ()):
        raise AssertionError(f"{workload.spec.uid} may not move from {at.name} to {to.name}")
    return Workload(workload.spec, replace(workload.status, state=to))
