"""Applies what a member reports of the workloads that were dispatched to it."""

from moorage.model.federation import BY_HUB, StayNews
from moorage.model.value import replace
from moorage.model.workload import Wish, Workload, WorkloadState, WorkloadStatus
from moorage.store.transitions import changed
from moorage_hub.core import lifecycle
from moorage_hub.core.members import Member
from moorage_hub.core.state import State, dispatch_of

# These are cleared once the member has confirmed them. A cancel stays.
_ONE_TIME_WISHES = (Wish.RELEASE, Wish.WITHDRAW, Wish.HOLD, Wish.TRY)


def _without_truncated_ranks(status: WorkloadStatus) -> WorkloadStatus:
    """A very large gang's ranks are read from its member, so they are dropped once the member cannot give them."""
    return status if all(each.nodes for each in status.assignments) else replace(status, assignments=())


def _holder(at_hub: WorkloadStatus, reported: WorkloadStatus) -> str:
    """A member knows only that a hold came through the hub, and not from whom."""
    return at_hub.held_by if reported.held_by == BY_HUB else reported.held_by


def _as_reported(workload: Workload, report: StayNews, member: Member) -> Workload:
    at_hub, dispatch, reported = workload.status, dispatch_of(workload), report.status or workload.status
    up_to_date = report.edition == dispatch.edition
    dispatch = replace(
        dispatch,
        wish=Wish.UNSPECIFIED if up_to_date and dispatch.wish in _ONE_TIME_WISHES else dispatch.wish,
        confirmed=report.edition,
        uid=report.uid,
        moves=0 if reported.attempt > at_hub.attempt else dispatch.moves,
    )
    status = replace(
        _without_truncated_ranks(reported) if reported.state.finished else reported,
        revision=at_hub.revision,
        arrival=at_hub.arrival,
        submitted_at_ms=at_hub.submitted_at_ms,
        milli_gpus=at_hub.milli_gpus,
        forget_at_ms=0,
        held=reported.held if up_to_date else at_hub.held,
        held_by=_holder(at_hub, reported) if up_to_date else at_hub.held_by,
        cluster=member.name,
        unreachable_since_ms=0,
        dispatch=dispatch,
    )
    return Workload(workload.spec, status)


def apply_report(state: State, member: Member, report: StayNews) -> None:
    uid = report.origin.uid
    workload = state.workloads[uid] if uid in member.workloads else None
    if not workload or dispatch_of(workload).visit != report.origin.visit:
        member.stays_to_drop.append(report.origin)
        return
    if dispatch_of(workload).wish is Wish.TRY:
        member.had_room_at_ms = state.now_ms if member.had_room_at_ms and not report.withdrawn else 0
    if report.withdrawn:
        member.stays_to_drop.append(report.origin)
        lifecycle.take_back(state, workload, report.status or workload.status)
        return
    reported = _as_reported(workload, report, member)
    status, dispatch = reported.status, dispatch_of(reported)
    if reported != workload:
        state.put(reported)
    if not member.in_sync:
        member.reported_uids.add(uid)
    if status.state.finished:
        member.stays_to_drop.append(report.origin)
    elif dispatch.confirmed != dispatch.edition:
        member.stays_to_send[uid] = None
    elif status.state is WorkloadState.PENDING and not (status.moving_to or member.may_run(reported.spec)):
        state.send_to_member(reported, Wish.WITHDRAW)


def finish_sync(state: State, member: Member) -> None:
    """Takes back what the member has not reported. It refuses all earlier streams, so those will never reach it."""
    for uid in [uid for uid in member.workloads if uid not in member.reported_uids]:
        workload = state.workloads[uid]
        state.log(workload, "WITHDRAWN", message=f"{member.name} does not have it.")
        lifecycle.take_back(state, workload, workload.status)
    member.in_sync, member.reported_uids, member.trouble, member.shown_unreachable = True, set(), "", False
    # Drops go with the next exchange of usage, so make that due now.
    member.usage_sent_at_ms = 0
    state.retry_refused()


def mark_unreachable(state: State, member: Member) -> None:
    member.shown_unreachable = True
    for workload in [state.workloads[uid] for uid in member.workloads]:
        if since_ms := workload.status.unreachable_since_ms:
            member.away_since_ms = min(member.away_since_ms, since_ms)
        else:
            state.log(workload, "UNREACHABLE", message=f"{member.name} is out of reach, so it starts nowhere else.")
            kept = replace(workload, status=_without_truncated_ranks(workload.status))
            state.put(changed(kept, unreachable_since_ms=member.away_since_ms))
    state.retry_refused()
