"""Says where a workload stands in line, what blocks it, and what would change that.

`tried_advice.py` adds the advice that depends on whether it would then fit on nodes.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from heapq import nsmallest

from moorage.model.admission import ExplainResponse, Measure, Standing
from moorage.model.advice import for_wait
from moorage.model.config import Sharing
from moorage.model.quantities import shown
from moorage.model.sizes import shown_size
from moorage.model.utc import shown_utc
from moorage.model.workload import Wait, WaitCause, Workload, WorkloadState
from moorage.store import quota
from moorage.store.queue_tree import FlavorResource, OrderKey, Preemptibility, QueueNode
from moorage.store.store import title
from moorage_admission.core.accounting.accounts import Account
from moorage_admission.core.cluster.allocations import nodes_of
from moorage_admission.core.cluster.disruption_budgets import budgets_in_the_way
from moorage_admission.core.planning.nominate import behind, nominate
from moorage_admission.core.planning.nomination import Inadmissible
from moorage_admission.core.policy.budget import budget_scores
from moorage_admission.core.policy.policies import policy_of
from moorage_admission.core.queries.views import workload_view
from moorage_admission.core.queue.backlog import QueueEntry
from moorage_admission.core.scheduler import Scheduler
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads.deferred_evictions import is_due_to_stop
from moorage_admission.core.workloads.repairs import are_drained

_NAMED_AHEAD = 5
_PREEMPTIBILITY_ADVICE = {
    Preemptibility.UNFUNDED: (
        "It runs unfunded, and may be evicted at any moment. It is promoted when it is first in its queue."
    ),
    Preemptibility.UNPROTECTED: (
        "Its minimum runtime is over, so a queue that has used clearly less of its budget may evict it."
    ),
    Preemptibility.PROTECTED: "No other workload evicts it until its protection ends.",
}
_REMEDIES = {
    WaitCause.OVER_QUOTA: "It gets in line by itself once that quota has room. Raise it, or ask for less.",
    WaitCause.PAUSED: "Nothing is needed: evictions take turns under the cap.",
}


def _measure(state: State, queue: QueueNode, parent: QueueNode) -> Measure:
    def value(each: QueueNode) -> float:
        if parent.sharing is Sharing.BUDGET and each.quota_queue:
            return budget_scores.shown_score(state, each, each.quota_queue)
        return each.share[0] if parent.sharing is Sharing.DOMINANT_SHARE else each.usage_score[0]

    rival = min((each for each in parent.children if each is not queue and each.usage.pending), key=value, default=None)
    best = (rival.name, value(rival)) if rival else ("", 0.0)
    return Measure(parent.sharing.name, queue.name, value(queue), *best)


def _measures(state: State, entry: QueueEntry, order_key: OrderKey, first: OrderKey | None) -> Iterator[Measure]:
    for queue in reversed(entry.queue.path):
        orders = (Sharing.DOMINANT_SHARE,) if queue in entry.quota_queue.path else (Sharing.USAGE, Sharing.BUDGET)
        if (parent := queue.parent) and parent.sharing in orders:
            yield _measure(state, queue, parent)
    rival = (title(state.workloads[first.uid]), -first.minus_priority) if first else ("", 0)
    yield Measure("PRIORITY", "", -order_key.minus_priority, *rival)


def _standing(scheduler: Scheduler, entry: QueueEntry, order_key: OrderKey) -> Standing:
    state = scheduler.state
    place, waiting, ahead = 1, 0, []
    for other in state.backlog.entries_of(entry.quota_queue):
        members, standing = other.equivalents.members, other.queue.local_order
        if other.equivalents is entry.equivalents and other is not entry:
            continue
        tied = standing == entry.queue.local_order
        count = bisect_left(members, order_key) if tied else len(members) * (standing < entry.queue.local_order)
        place, waiting = place + count, waiting + len(members)
        ahead += [(standing, each) for each in members[: min(count, _NAMED_AHEAD)]]
    first = [each for _, each in nsmallest(_NAMED_AHEAD, ahead)]
    strict = behind(state, entry.quota_queue, order_key)
    outcome = nominate(policy_of(state, entry.quota_queue, scheduler.refusals), entry)
    blocks = (strict,) if strict else outcome.waits if isinstance(outcome, Inadmissible) else ()
    names = tuple(title(state.workloads[each.uid]) for each in first)
    measures = tuple(_measures(state, entry, order_key, first[0] if first else None))
    uids = tuple(each.uid for each in first)
    return Standing(entry.queue.name, entry.quota_queue.name, place, waiting, names, measures, blocks, uids)


def _above_quota_by_unusable_gpus(quota_queue: QueueNode) -> str:
    return f"{quota_queue.name} counts as borrowing, with the GPUs that its pods strand or are scattered over."


def _is_beyond_quota(state: State, wait: Wait) -> bool:
    short = wait.shortfall
    if not (short and short.queue in state.tree):
        return False
    return short.needed > state.tree[short.queue].potential[FlavorResource(short.flavor, short.resource)]


def _other_work_is_in_the_way(state: State, wait: Wait) -> bool:
    """If not, going first would gain it nothing."""
    if wait.cause is WaitCause.NEVER_FITS or _is_beyond_quota(state, wait):
        return False
    return not (wait.refusal and wait.refusal.awaits_nodes)


def _quota_remedies(state: State, wait: Wait) -> Iterator[str]:
    short = wait.shortfall
    assert short
    quota_queue = state.tree[short.queue]
    # More than it asks for is missing where a queue holds more than its quota, as after a cut.
    shortages = quota.shortages(quota_queue, {FlavorResource(short.flavor, short.resource): short.needed})
    lacking = max((each.excess for each in shortages), default=short.needed - short.available)
    missing = f"{shown(lacking, short.resource)} {short.resource}"
    if _is_beyond_quota(state, wait):
        yield f'Ask for less, or raise the quota or borrowing limit of {quota_queue.name} in flavor "{short.flavor}".'
        return
    name = quota_queue.name
    yield f'{missing} more of flavor "{short.flavor}" must come free for {name}, or its quota must rise by that.'


def _budget_remedies(state: State, entry: QueueEntry, waits: Sequence[Wait]) -> Iterator[str]:
    if waits and not any(_other_work_is_in_the_way(state, each) for each in waits):
        return
    own, pool = entry.queue.usage, entry.quota_queue.usage
    if not entry.queue.funded:
        yield "Its queue has no budget, so it starts only on idle GPUs."
    elif pool.pending + pool.admitted > own.pending + own.admitted:
        yield "It starts sooner as its queue's use falls, or if its budget is raised."


def _remedies(state: State, workload: Workload, wait: Wait) -> Iterator[str]:
    refusal = wait.refusal
    if plain := for_wait(workload, wait):
        yield from plain
    elif wait.cause is WaitCause.OVER_QUOTA and wait.shortfall and wait.shortfall.queue in state.tree:
        yield from _quota_remedies(state, wait)
    elif names := budgets_in_the_way(refusal):
        yield f"It could evict other work if more pods were allowed to go by {' and '.join(names)}."
    elif refusal and refusal.awaits_nodes:
        yield "Nodes that are drained, cordoned or not ready must come back."
    elif wait.cause is WaitCause.FULL_NOW and refusal:
        yield f"Nodes must come free for {max(1, refusal.asked - refusal.largest_gang):,} more of its pods."
    elif wait.cause is WaitCause.BEHIND and wait.workloads and wait.workloads[0] in state.workloads:
        yield f"{title(state.workloads[wait.workloads[0]])} must start, be held or be cancelled first."
    elif wait.cause is WaitCause.PAUSED and (state.brakes.admissions_paused or state.brakes.evictions_paused):
        yield "An admin must run `moorage resume`."
    elif wait.cause in _REMEDIES:
        yield _REMEDIES[wait.cause]


def _about_its_size(state: State, uid: str) -> Iterator[str]:
    account = state.usage.accounts.get(uid)
    if size := shown_size(state.workloads[uid]):
        yield f"It has {size} pods."
    if account and account.extra:
        yield "Its pods above the minimum are not protected, and make way for any workload that needs their room."
    if state.growing.room_for.get(uid):
        yield "It grows as room comes that no waiting workload can use."
    if request := state.growing.request_of.get(uid):
        yield f'Its further pods wait in line as "{state.workloads[request].spec.name}".'


def _about_bookings(state: State, uid: str) -> Iterator[str]:
    if own := state.bookings.of_run.get(uid):
        yield f'It runs in the booking "{own.name}", and is ordinary work from {shown_utc(own.config.end_at_ms)}.'
        return
    for each in state.bookings.on(nodes_of(state.workloads[uid])):
        when = "when that has work for them" if each.has_begun else f"by {shown_utc(each.config.start_at_ms)}"
        yield f'It is on nodes of the booking "{each.name}", and must leave them {when}.'


def _exposure(state: State, uid: str) -> Iterator[str]:
    account, status = state.usage.accounts.get(uid), state.workloads[uid].status
    if state.brakes.on_evictions and is_due_to_stop(state, state.workloads[uid]):
        yield f"It is due to be stopped, and runs on only because {state.brakes.obstacle}."
    yield from _about_its_size(state, uid)
    yield from _about_bookings(state, uid)
    if status.loss:
        then = "runs fewer pods at a time until" if status.loss.independent else "goes back in line unless"
        if are_drained(state, status.loss.nodes):
            yield f"A drain has removed some of its pods, and it {then} other nodes take them."
        else:
            yield f"It has lost a node, and {then} that recovers or another takes its place."
    if status.idle_evict_at_ms:
        yield "Its GPUs are idle. Unless it uses them, it is evicted and held, even within its minimum runtime."
    if status.drain_at_ms:
        yield state.drains.warning(status)
    yield from () if uid in state.bookings.of_run else _who_may_evict(state, account)


def _never_funded(queue: QueueNode) -> str:
    if queue.fraction:
        why = f"The budget of {queue.name} is divided among the queues below it, so only work in those is funded."
    else:
        why = f"{queue.name} has no share of GPU time, so its work is never funded."
    return f"It runs unfunded, and may be evicted at any moment. {why}"


def _who_may_evict(state: State, account: Account | None) -> Iterator[str]:
    if account and account.strands_as and not account.milli_gpus:
        yield "It has no accelerator and runs on a node that has some, so it makes way for work that needs those."
    elif account and account.preemptibility is Preemptibility.UNFUNDED and not account.queue.funded:
        yield _never_funded(account.queue)
        return
    elif account and account.preemptibility:
        yield _PREEMPTIBILITY_ADVICE[account.preemptibility]
        return
    when = " once its protection ends" if account and account.protected else ""
    if account and account.quota_queue.config.preemption.within:
        yield f"Work in {account.quota_queue.name} with a priority above {account.priority} may evict it{when}."
    if account and account.quota_queue.share[0]:
        name = account.quota_queue.name
        yield f"{name} is borrowing, so a queue that takes back its quota or its share may evict it{when}."
    elif (
        account
        and account.accelerator
        and state.usage.unusable.is_above_quota(account.quota_queue, bool(account.scattered))
    ):
        yield f"{_above_quota_by_unusable_gpus(account.quota_queue)} So a queue that takes back its quota may evict it."


def explain(scheduler: Scheduler, workload: Workload) -> ExplainResponse:
    state, uid = scheduler.state, workload.spec.uid
    view = workload_view(scheduler, workload)
    equivalents = state.backlog.class_of(uid)
    entries = equivalents.entries if equivalents else []
    standings = tuple(_standing(scheduler, entry, state.backlog.order_key_of(uid)) for entry in entries)
    waits = [wait for standing in standings for wait in standing.blocks] or filter(None, [view.status.wait])
    advice = [remedy for wait in waits for remedy in _remedies(state, workload, wait)]
    for entry in entries:
        if all(map(entry.borrows_unusable_gpus, entry.options)):
            advice.append(f"{_above_quota_by_unusable_gpus(entry.quota_queue)} So it takes back no quota.")
        if entry.wait and not _other_work_is_in_the_way(state, entry.wait):
            continue
        if not entry.equivalents.preempts:
            advice.append("It evicts nobody, because its pods or its priority class have preemptionPolicy: Never.")
    if terms := workload.status.reservation:
        kept = "Its start is promised, and nothing more is needed."
        advice = [kept] if terms.promised_at_ms else [*advice, "What it needs is reserved for it as that comes free."]
    else:
        for entry, standing in zip(entries, standings, strict=True):
            if entry.quota_queue.has_budgets:
                advice += _budget_remedies(state, entry, [*standing.blocks, *filter(None, [entry.wait])])
    if view.status.wait and view.status.wait.cause is WaitCause.PAUSED:
        advice = [*_remedies(state, workload, view.status.wait), *([] if terms else advice)]
    if workload.status.state in (WorkloadState.ADMITTED, WorkloadState.RUNNING):
        advice += _exposure(state, uid)
    return ExplainResponse(view, standings, tuple(dict.fromkeys(advice)))
