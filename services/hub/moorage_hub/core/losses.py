"""Gives up on a member, so that its work can start in the others."""

from collections.abc import Sequence

from moorage.model.federation import ClusterStatus, DeclareLostRequest, DeclareLostResponse
from moorage.model.ledger import HistoryEntry
from moorage.model.validation import require
from moorage.model.value import replace
from moorage.model.workload import Interval, Origin, Stop, StopCause, WorkloadState
from moorage_hub.core import accounting, lifecycle
from moorage_hub.core.members import Member
from moorage_hub.core.requests import member_named
from moorage_hub.core.state import State, dispatch_of


def _lost_key(member: Member) -> str:
    return f"lost/{member.name}"


def _close_interval(state: State, member: Member, interval: Interval) -> None:
    end_at_ms = max(member.away_since_ms, interval.start_at_ms)
    state.journal.charge(replace(interval, end_at_ms=end_at_ms, estimated=True, cluster=member.name, origin=None))


def declare(state: State, request: DeclareLostRequest, still_open: Sequence[Interval], by: str) -> DeclareLostResponse:
    """Takes back the member's workloads, and charges them and the ledger's `still_open` up to its last answer."""
    member = member_named(state, request.cluster, "cluster")
    require(member.shown_unreachable, "cluster", f"{member.name} is not out of reach, so its work may be running.")
    message = f"{member.name} was declared lost by {by}." if by else f"{member.name} was declared lost."
    workloads = [state.workloads[uid] for uid in member.workloads]
    for interval in still_open:
        _close_interval(state, member, interval)
    attempts = {each.uid: each.attempt for each in still_open}
    for workload in workloads:
        uid, status = workload.spec.uid, workload.status
        for interval in status.usage:
            _close_interval(state, member, replace(interval, uid=uid))
        state.set_note(accounting.abandoned_key(Origin(uid, dispatch_of(workload).visit)), b"")
        state.log(workload, "LOST", StopCause.CLUSTER_LOST.name, message)
        ran_ms = max(0, member.away_since_ms - status.admitted_at_ms) if status.usage else 0
        attempt = max(status.attempt, attempts.get(uid, 0))
        last = replace(status, attempt=attempt, executed_ms=status.executed_ms + ran_ms)
        lifecycle.take_back(state, workload, last, Stop(StopCause.CLUSTER_LOST, message, state.now_ms))
        if workload.spec.once and status.usage and not (back := state.workloads[uid]).status.state.finished:
            lifecycle.end(state, back, WorkloadState.FAILED, message)
    state.set_held_locally(member, ())
    state.set_note(_lost_key(member), b"")
    subject = f"clusters/{member.name}"
    state.journal.history.append(HistoryEntry(at_ms=state.now_ms, subject=subject, event="LOST", message=message))
    return DeclareLostResponse(len(workloads))


def has_returned(state: State, member: Member) -> None:
    state.set_note(_lost_key(member), None)


def status_of(state: State, member: Member) -> ClusterStatus:
    pending = sum(state.workloads[uid].status.state is WorkloadState.PENDING for uid in member.workloads)
    return ClusterStatus(
        name=member.name,
        address=member.address,
        unreachable_since_ms=0 if member.in_sync else member.away_since_ms,
        trouble=member.trouble,
        lost=_lost_key(member) in state.notes,
        nodes=member.last_response.nodes,
        gpus=member.last_response.gpus,
        free_gpus=member.last_response.free_gpus if member.in_sync else 0,
        milli_gpus=member.last_response.milli_gpus,
        free_milli_gpus=member.last_response.free_milli_gpus if member.in_sync else 0,
        pending=pending,
        admitted=len(member.workloads) - pending,
        complaints=member.complaints,
    )
