"""Takes in what a member says of its stays."""

from moorage.model.federation import StayNews
from moorage.model.value import replace
from moorage.model.workload import Wish, Workload, WorkloadState, WorkloadStatus
from moorage.store.transitions import changed
from moorage_hub.core import lifecycle
from moorage_hub.core.members import Member
from moorage_hub.core.state import State, dispatch_of

# These are done once. The others stand until they are replaced.
_PASSING = (Wish.RELEASE, Wish.WITHDRAW, Wish.HOLD, Wish.TRY)


def without_long_lists(status: WorkloadStatus) -> WorkloadStatus:
    """A very large gang's ranks are read from its member, and so only while that has them."""
    return status if all(each.nodes for each in status.assignments) else replace(status, assignments=())


def _as_told(workload: Workload, news: StayNews, member: Member) -> Workload:
    own, dispatch, told = workload.status, dispatch_of(workload), news.status or workload.status
    done = news.edition == dispatch.edition
    dispatch = replace(
        dispatch,
        wish=Wish.UNSPECIFIED if done and dispatch.wish in _PASSING else dispatch.wish,
        confirmed=news.edition,
        uid=news.uid,
        moves=0 if told.attempt > own.attempt else dispatch.moves,
    )
    status = replace(
        without_long_lists(told) if told.state.finished else told,
        revision=own.revision,
        arrival=own.arrival,
        submitted_at_ms=own.submitted_at_ms,
        forget_at_ms=0,
        held=told.held if done else own.held,
        cluster=member.name,
        unreachable_since_ms=0,
        dispatch=dispatch,
    )
    return Workload(workload.spec, status)


def hear(state: State, member: Member, news: StayNews) -> None:
    uid = news.origin.uid
    workload = state.workloads[uid] if uid in member.workloads else None
    if not workload or dispatch_of(workload).visit != news.origin.visit:
        member.undropped.append(news.origin)
        return
    if dispatch_of(workload).wish is Wish.TRY:
        member.had_room_at_ms = state.now_ms if member.had_room_at_ms and not news.withdrawn else 0
    if news.withdrawn:
        member.undropped.append(news.origin)
        lifecycle.take_back(state, workload, news.status or workload.status)
        return
    told = _as_told(workload, news, member)
    status, dispatch = told.status, dispatch_of(told)
    if told != workload:
        state.put(told)
    if not member.listed:
        member.seen.add(uid)
    if status.state.finished:
        member.undropped.append(news.origin)
    elif dispatch.confirmed != dispatch.edition:
        member.unsent[uid] = None
    elif status.state is WorkloadState.PENDING and not (status.moving_to or member.may_run(told.spec)):
        state.tell_member(told, Wish.WITHDRAW)


def settle_listing(state: State, member: Member) -> None:
    """The member refuses all earlier streams, so what it has not told of will never reach it."""
    for uid in [uid for uid in member.workloads if uid not in member.seen]:
        workload = state.workloads[uid]
        state.log(workload, "WITHDRAWN", message=f"{member.name} does not have it.")
        lifecycle.take_back(state, workload, workload.status)
    member.listed, member.seen, member.trouble, member.shown_unreachable = True, set(), "", False
    # A stay that it should no longer have is dropped with the next tally, which is then at once.
    member.tallied_at_ms = 0
    state.ask_again()


def show_unreachable(state: State, member: Member) -> None:
    member.shown_unreachable = True
    for workload in [state.workloads[uid] for uid in member.workloads]:
        if since_ms := workload.status.unreachable_since_ms:
            member.away_since_ms = min(member.away_since_ms, since_ms)
        else:
            state.log(workload, "UNREACHABLE", message=f"{member.name} is out of reach, so it starts nowhere else.")
            kept = replace(workload, status=without_long_lists(workload.status))
            state.put(changed(kept, unreachable_since_ms=member.away_since_ms))
    state.ask_again()
