"""The two ways to change a workload's status: its fields, and its state by the table of legal moves."""

from typing import TypedDict, Unpack

from moorage.model.admission import ObservationKind
from moorage.model.value import replace
from moorage.model.workload import (
    Assignment,
    Dispatch,
    FailedNode,
    Funding,
    Interval,
    Loss,
    ProvisioningOrder,
    Reservation,
    Setback,
    Stop,
    Wait,
    Workload,
    WorkloadSpec,
)
from moorage.model.workload import WorkloadState as S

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


class StatusFields(TypedDict, total=False):
    """Every field of `WorkloadStatus` but its state, so that mypy checks each change."""

    revision: int
    queue: str
    priority: int
    attempt: int
    wait: Wait | None
    assignments: tuple[Assignment, ...]
    levels: tuple[str, ...]
    submitted_at_ms: int
    admitted_at_ms: int
    started_at_ms: int
    finished_at_ms: int
    stop: Stop | None
    usage: tuple[Interval, ...]
    quota_queue: str
    next_spec: WorkloadSpec | None
    arrival: int
    held: bool
    preemptions: int
    failures: int
    retry_at_ms: int
    requeued_at_ms: int
    executed_ms: int
    short_at_ms: int
    forget_at_ms: int
    funding: Funding
    protected_until_ms: int
    checkpoint_at_ms: int
    reservation: Reservation | None
    moving_to: tuple[Assignment, ...]
    provisioning: ProvisioningOrder | None
    orders: int
    idle_since_ms: int
    idle_evict_at_ms: int
    loss: Loss | None
    repairs: int
    spared_until_ms: int
    setbacks: tuple[Setback, ...]
    held_for: str
    cluster: str
    unreachable_since_ms: int
    dispatch: Dispatch | None
    failed_nodes: tuple[FailedNode, ...]
    progress_at_ms: int


def changed(workload: Workload, **fields: Unpack[StatusFields]) -> Workload:
    return Workload(workload.spec, replace(workload.status, **fields))


def moved(workload: Workload, to: S) -> Workload:
    at = workload.status.state
    if to not in MOVES.get(at, ()):
        raise AssertionError(f"{workload.spec.uid} may not move from {at.name} to {to.name}")
    return Workload(workload.spec, replace(workload.status, state=to))
