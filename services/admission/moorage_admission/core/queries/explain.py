"""Says where a workload stands in line, what blocks it, and what would change that."""

from bisect import bisect_left
from collections.abc import Iterator
from heapq import nsmallest

from moorage.model.admission import ExplainResponse, Measure, Standing
from moorage.model.config import Reach, Sharing
from moorage.model.quantities import shown
from moorage.model.workload import Wait, WaitCause, Workload, WorkloadState
from moorage.store.queue_tree import Branch, Grip, Ticket
from moorage.store.store import title
from moorage_admission.core.cluster.disruption_budgets import budgets_in_the_way
from moorage_admission.core.planning.nominate import Blocked, behind, verdict
from moorage_admission.core.policy.budget import budget_scores
from moorage_admission.core.queries.views import workload_view
from moorage_admission.core.queue.backlog import Lane
from moorage_admission.core.scheduler import Scheduler
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads.deferred_evictions import is_due_to_stop

_NAMED_AHEAD = 5
_GRIPS = {
    Grip.UNFUNDED: "It runs unfunded, and may be evicted at any moment. It is promoted when it is first in its queue.",
    Grip.UNPROTECTED: "Its minimum runtime is over, so a queue that has used clearly less of its budget may evict it.",
    Grip.PROTECTED: "Nothing evicts it until its minimum runtime is over.",
}
_REMEDIES = {
    WaitCause.NEVER_FITS: "Ask for fewer or smaller pods or a wider topology level, or add nodes.",
    WaitCause.OVER_QUOTA: "It gets in line by itself once that quota has room. Raise it, or ask for less.",
    WaitCause.SOLVER_OUT_OF_TIME: "It is tried again by itself. Fewer pod sets or constraints make it easier to place.",
    WaitCause.VICTIMS_LEAVING: "Nothing is needed: it starts when the evicted pods are gone.",
    WaitCause.WOULD_START: "Ask Kueue why it waits: `kubectl describe` its Workload.",
    WaitCause.UNSUPPORTED: "Remove those fields from its pods.",
    WaitCause.NOT_ALLOWED: "Use a queue that its namespace may use, or have that queue's selector changed.",
    WaitCause.BACKING_OFF: "It goes back in line by itself. `moorage release` puts it back at once.",
    WaitCause.INCOMPLETE: "It gets in line by itself once it is complete. Create what it lacks.",
    WaitCause.PROVISIONING: "Nothing is needed: it starts when its nodes are there, or else tries again.",
}


def _measure(state: State, branch: Branch, parent: Branch) -> Measure:
    def value(each: Branch) -> float:
        if parent.sharing is Sharing.BUDGET and each.holder:
            return budget_scores.shown_score(state, each, each.holder)
        return each.share[0] if parent.sharing is Sharing.DOMINANT_SHARE else each.usage[0]

    rival = min((each for each in parent.children if each is not branch and each.pending), key=value, default=None)
    return Measure(
        parent.sharing.name, branch.name, value(branch), rival.name if rival else "", value(rival) if rival else 0.0
    )


def _measures(state: State, lane: Lane, ticket: Ticket, first: Ticket | None) -> Iterator[Measure]:
    for branch in reversed(lane.branch.path):
        parent, above_holder = branch.parent, branch in lane.holder.path
        if parent and parent.sharing in (
            (Sharing.DOMINANT_SHARE,) if above_holder else (Sharing.USAGE, Sharing.BUDGET)
        ):
            yield _measure(state, branch, parent)
    rival = (title(state.workloads[first.uid]), -first.minus_priority) if first else ("", 0)
    yield Measure("PRIORITY", "", -ticket.minus_priority, *rival)


def _standing(scheduler: Scheduler, lane: Lane, ticket: Ticket) -> Standing:
    state = scheduler.state
    place, waiting, ahead = 1, 0, []
    for other in state.backlog.lanes_of(lane.holder):
        tickets, standing = other.bucket.tickets, other.branch.inner
        if other.bucket is lane.bucket and other is not lane:
            continue
        tied = standing == lane.branch.inner
        count = bisect_left(tickets, ticket) if tied else len(tickets) * (standing < lane.branch.inner)
        place, waiting = place + count, waiting + len(tickets)
        ahead += [(standing, each) for each in tickets[: min(count, _NAMED_AHEAD)]]
    first = [each for _, each in nsmallest(_NAMED_AHEAD, ahead)]
    strict, outcome = behind(state, lane.holder, ticket), verdict(state, lane, scheduler.refusals)
    blocks = (strict,) if strict else outcome.waits if isinstance(outcome, Blocked) else ()
    names = tuple(title(state.workloads[each.uid]) for each in first)
    measures = tuple(_measures(state, lane, ticket, first[0] if first else None))
    return Standing(lane.branch.name, lane.holder.name, place, waiting, names, measures, blocks)


def _quota_remedies(state: State, wait: Wait, workload: Workload) -> Iterator[str]:
    short = wait.shortfall
    assert short
    holder = state.tree[short.queue]
    missing = f"{shown(short.needed - short.available, short.resource)} {short.resource}"
    slot = next(slot for slot in holder.nominal if slot == (short.flavor, short.resource))
    if short.needed > holder.potential[slot]:
        yield f'Ask for less, or raise the quota or borrowing limit of {holder.name} in flavor "{short.flavor}".'
        return
    yield f'{missing} more of flavor "{short.flavor}" must come free for {holder.name}, or its quota must rise by that.'
    if (bucket := state.backlog.bucket_of(workload.spec.uid)) and not bucket.preempts:
        return
    lent = holder.nominal[slot] - holder.used.get(slot, 0) >= short.needed
    if lent and holder.queue.preemption.reclaim is not Reach.ANY:
        yield f"Its quota is lent out. With reclaimWithinCohort: Any, {holder.name} would take it back."
    yield from _priority_remedies(holder, workload.status.priority)


def _priority_remedies(holder: Branch, priority: int) -> Iterator[str]:
    lowest = min((each for each, _ in holder.crowds), default=None)
    if lowest is not None and holder.queue.preemption.within and lowest >= priority:
        yield f"With a priority above {lowest}, it could evict work in {holder.name}."
    elif lowest is not None and not holder.queue.preemption.within and lowest < priority:
        yield f"Work of lower priority is running, but {holder.name} does not allow evictions within the queue."


def _remedies(state: State, workload: Workload, wait: Wait) -> Iterator[str]:
    refusal = wait.refusal
    if wait.cause is WaitCause.OVER_QUOTA and wait.shortfall and wait.shortfall.queue in state.tree:
        yield from _quota_remedies(state, wait, workload)
    elif names := budgets_in_the_way(refusal):
        yield f"It could evict other work if more pods were allowed to go by {' and '.join(names)}."
    elif wait.cause is WaitCause.FULL_NOW and refusal:
        yield f"Nodes must come free for {max(1, refusal.asked - refusal.largest_gang):,} more of its pods."
        if refusal.closest_domain:
            yield "With a preferred topology level instead of a required one, it could span several domains."
    elif wait.cause is WaitCause.BEHIND and wait.workloads and wait.workloads[0] in state.workloads:
        yield f"{title(state.workloads[wait.workloads[0]])} must start, be held or be cancelled first."
    elif wait.cause is WaitCause.HELD:
        yield f"Remove the stop policy of {wait.object.name}." if wait.object else _how_to_release(workload)
    elif wait.cause is WaitCause.MISCONFIGURED and wait.object:
        yield f"Create or correct {wait.object.name}."
    elif wait.cause is WaitCause.PAUSED:
        paused = state.brakes.admissions_paused or state.brakes.evictions_paused
        yield (
            "An admin must run `moorage resume`."
            if paused
            else "Nothing is needed: evictions take turns under the cap."
        )
    elif wait.cause in _REMEDIES:
        yield _REMEDIES[wait.cause]


def _how_to_release(workload: Workload) -> str:
    return "Release it with `moorage release`." if workload.status.held else "Lift the hold where it was submitted."


def _exposure(state: State, uid: str) -> Iterator[str]:
    account, status = state.accounts.get(uid), state.workloads[uid].status
    if state.brakes.on_evictions and is_due_to_stop(state, state.workloads[uid]):
        yield f"It is due to be stopped, and runs on only because {state.brakes.obstacle}."
    if status.loss and status.loss.independent:
        yield "It has lost a node, and runs fewer pods at a time until that recovers or another takes its place."
    elif status.loss:
        yield "It has lost a node, and goes back in line unless that recovers or another takes its place."
    if status.idle_evict_at_ms:
        yield "Its GPUs are idle. Unless it uses them, it is evicted and held, even within its minimum runtime."
    if account and account.grip:
        yield _GRIPS[account.grip]
        return
    if account and account.holder.queue.preemption.within:
        yield f"Work in {account.holder.name} with a priority above {account.priority} may evict it."
    if account and account.holder.share[0]:
        yield f"{account.holder.name} is borrowing, so a queue that takes back its quota or its share may evict it."


def explain(scheduler: Scheduler, workload: Workload) -> ExplainResponse:
    state, uid = scheduler.state, workload.spec.uid
    view = workload_view(scheduler, workload)
    bucket = state.backlog.bucket_of(uid)
    standings = tuple(
        _standing(scheduler, lane, state.backlog.ticket_of(uid)) for lane in (bucket.lanes if bucket else ())
    )
    waits = [wait for standing in standings for wait in standing.blocks] or filter(None, [view.status.wait])
    advice = [remedy for wait in waits for remedy in _remedies(state, workload, wait)]
    for lane in bucket.lanes if bucket else ():
        if not lane.bucket.preempts:
            advice.append("It evicts nobody, because its pods or its priority class have preemptionPolicy: Never.")
        elif lane.wait and lane.wait.cause is WaitCause.FULL_NOW:
            advice += _priority_remedies(lane.holder, workload.status.priority)
    if terms := workload.status.reservation:
        kept = "Its start is promised, and nothing more is needed."
        advice = [kept] if terms.promised_at_ms else [*advice, "What it needs is reserved for it as that comes free."]
    elif bucket and any(lane.holder.sliced for lane in bucket.lanes):
        funded = any(lane.branch.funded for lane in bucket.lanes)
        advice.append(
            "It starts sooner as its queue's use falls, or if its budget is raised."
            if funded
            else "Its queue has no budget, so it starts only on idle GPUs."
        )
    if view.status.wait and view.status.wait.cause is WaitCause.PAUSED:
        advice = [*_remedies(state, workload, view.status.wait), *([] if terms else advice)]
    if workload.status.state in (WorkloadState.ADMITTED, WorkloadState.RUNNING):
        advice += _exposure(state, uid)
    return ExplainResponse(view, standings, tuple(dict.fromkeys(advice)))
