"""Takes back pods above a workload's minimum. Like a stop, that gives notice and frees nothing until they are gone."""

from collections.abc import Iterable

from moorage.model.sizes import (
    index_with_minimum,
    leaving_ranks,
    pods_in,
    resizes_in_place,
    step_of,
    wishes_of,
    without_ranks,
)
from moorage.model.value import replace
from moorage.model.workload import Shrinking, StopCause, Workload
from moorage.store.transitions import changed
from moorage_admission.core.cluster.allocations import with_assignment
from moorage_admission.core.state.deadlines import FREE_EXIT_MS
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import lifecycle


def _in_whole_slices(workload: Workload, ranks: Iterable[int]) -> set[int]:
    index = index_with_minimum(workload.spec.pod_sets) or 0
    step, nodes = step_of(workload.spec.pod_sets[index]), workload.status.assignments[index].nodes
    firsts = {rank - rank % step for rank in ranks}
    return {rank for first in firsts for rank in range(first, first + step) if nodes[rank]}


def _in_time_for(state: State, workload: Workload, shrinking: Shrinking, promised_at_ms: int) -> Shrinking:
    """No promise waits for pods above a minimum."""
    if promised_at_ms <= state.now_ms:
        return shrinking
    latest_ms = max(state.now_ms, promised_at_ms - state.terms_of(workload).grace_for(workload.spec))
    leave_at_ms = min(shrinking.leave_at_ms, latest_ms)
    left_ms = promised_at_ms - max(leave_at_ms, state.now_ms)
    return replace(shrinking, leave_at_ms=leave_at_ms, grace_limit_ms=min(shrinking.grace_limit_ms, left_ms))


def shrink(
    state: State, uid: str, ranks: Iterable[int], why: Shrinking, *, at_once: bool = False, promised_at_ms: int = 0
) -> None:
    """`why` has the message, and for whom it is. Ranks that are leaving already are only hurried for a promise."""
    if state.shadow:
        return
    workload = state.workloads[uid]
    terms, wanted = state.terms_of(workload), _in_whole_slices(workload, ranks)
    shrinks = list(workload.status.shrinks)
    if new := tuple(sorted(wanted - leaving_ranks(workload.status))):
        leave_at_ms = state.now_ms + (0 if at_once else terms.notice_for(workload.spec))
        timed = replace(why, ranks=new, at_ms=state.now_ms, leave_at_ms=leave_at_ms, grace_limit_ms=terms.max_grace_ms)
        shrinks.append(timed)
        message = f"It gives up {len(new):,} of its {workload.status.size:,} pods. {why.message}"
        state.log(workload, "SHRINKING", message=message, related=(why.by,) if why.by else ())
    hurried = (
        each if wanted.isdisjoint(each.ranks) else _in_time_for(state, workload, each, promised_at_ms)
        for each in shrinks
    )
    state.put(changed(workload, shrinks=tuple(hurried)))
    if not workload.spec.source:
        end_notice(state, state.workloads[uid])


def end_notice(state: State, workload: Workload) -> None:
    """A workload with no source has no pods to wait for."""
    due = {rank for each in workload.status.shrinks if each.leave_at_ms <= state.now_ms for rank in each.ranks}
    if due:
        give_back(state, workload, index_with_minimum(workload.spec.pod_sets) or 0, due, state.now_ms)


def give_back(state: State, workload: Workload, index: int, ranks: set[int], at_ms: int) -> None:
    """Frees ranks that have finished, or whose pods have left as they were told to."""
    status, given = workload.status, workload.status.assignments[index]
    ranks = {rank for rank in ranks if given.nodes[rank] or rank in given.vacant}
    if not (ranks and resizes_in_place(workload.spec)):
        lifecycle.give_back(state, workload, index, ranks, at_ms)
        return
    was_told = bool(given.minimum and ranks & leaving_ranks(status))
    if was_told:
        rests = (
            replace(each, ranks=tuple(rank for rank in each.ranks if rank not in ranks)) for each in status.shrinks
        )
        workload = changed(workload, shrinks=tuple(each for each in rests if each.ranks))
    after = with_assignment(workload, index, replace(given, nodes=without_ranks(given.nodes, ranks)))
    state.log(after, "SHRUNK", message=f"Its size is now {status.size - len(ranks):,}.")
    lifecycle.give_back(state, changed(workload, resized_at_ms=state.now_ms), index, ranks, at_ms)
    workload = state.workloads[workload.spec.uid]
    if was_told and pods_in(workload.status.assignments[index]) < min(given.minimum, wishes_of(workload)[index]):
        message = "The ranks of its minimum had finished, and the others were needed elsewhere."
        lifecycle.stop(state, workload, StopCause.PREEMPTED, message)


def leave_drained_nodes(state: State, workload: Workload) -> None:
    by_ms = state.now_ms + state.terms_of(workload).notice_for(workload.spec)
    ranks = [rank for at_ms, rank in state.drains.extra_ranks_leaving(workload.status) if at_ms <= by_ms]
    shrink(state, workload.spec.uid, ranks, Shrinking(message="Their nodes are being drained."))


def charge_overstay(state: State, workload: Workload) -> None:
    late = (
        replace(each, overstayed=each.leave_at_ms + FREE_EXIT_MS <= state.now_ms) for each in workload.status.shrinks
    )
    lifecycle.recharge(state, changed(workload, shrinks=tuple(late)), state.now_ms)
