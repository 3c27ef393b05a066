"""Describes the state to readers."""

from moorage.model.accelerators import MILLI_PER_GPU, bounded, whole_gpus
from moorage.model.admission import BudgetStatus, NodeStatus, QueueStatus, QuotaUsage
from moorage.model.forecasts import current_forecast
from moorage.model.validation import MAX_TOTAL
from moorage.model.value import replace
from moorage.model.workload import Wait, WaitCause, Workload, WorkloadState, WorkloadStatus
from moorage.store import edits, quota
from moorage.store.queue_tree import Preemptibility, QueueNode
from moorage.store.transitions import changed
from moorage_admission.core.accounting.usage_windows import Series
from moorage_admission.core.federation.truncation import truncated
from moorage_admission.core.forecast.published import published_forecast
from moorage_admission.core.planning.nominate import behind
from moorage_admission.core.policy.budget import budget_scores
from moorage_admission.core.scheduler import Scheduler
from moorage_admission.core.shadow.follow import WOULD_START
from moorage_admission.core.state.brakes import ADMISSIONS_PAUSED
from moorage_admission.core.state.state import State


def starts_outside_line(status: WorkloadStatus) -> bool:
    if status.state is WorkloadState.CLAIMED:
        return not status.provisioning or status.provisioning.provisioned_at_ms > 0
    return status.state is WorkloadState.PENDING and bool(status.moving_to)


def _waits_to_start(state: State, workload: Workload) -> bool:
    is_in_line = workload.status.state is WorkloadState.PENDING and state.backlog.class_of(workload.spec.uid)
    return bool(is_in_line) or starts_outside_line(workload.status)


def with_latest_reason(scheduler: Scheduler, workload: Workload) -> Workload:
    """A committed workload with its equivalence class's latest reason, and its long lists truncated."""
    state, uid, status = scheduler.state, workload.spec.uid, workload.status
    if state.brakes.admissions_paused and _waits_to_start(state, workload):
        workload = changed(workload, wait=ADMISSIONS_PAUSED)
    elif status.state is WorkloadState.PENDING and (equivalents := state.backlog.class_of(uid)):
        wait = equivalents.wait
        if scheduler.stalled:
            wait = Wait(WaitCause.STALLED, scheduler.stalled)
        elif uid in scheduler.shadow.starting:
            wait = WOULD_START
        elif len(equivalents.entries) == 1:
            wait = behind(state, equivalents.entries[0].quota_queue, state.backlog.order_key_of(uid)) or wait
        if wait and wait != status.wait:
            workload = changed(workload, wait=wait)
    return truncated(workload)


def workload_view(scheduler: Scheduler, workload: Workload) -> Workload:
    """With its forecast too. Call it just after a step, since the core's clock stands still between steps."""
    view = with_latest_reason(scheduler, workload)
    forecast = current_forecast(published_forecast(scheduler, view.spec.uid), view.status, scheduler.state.now_ms)
    return changed(view, forecast=forecast) if forecast else view


def _gone_at_ms(state: State, uid: str) -> int | None:
    """None if nothing says when."""
    workload = state.workloads.get(uid)
    leaving = state.drains.leaving(workload.status) if workload else None
    if not (workload and leaving):
        return 0
    why = workload.status.stop if workload.status.state is WorkloadState.STOPPING else None
    if why.stuck if why else state.brakes.evictions_paused:
        return None
    told_ms = max(why.at_ms, why.leave_at_ms) if why else leaving[0]
    return told_ms + state.terms_of(workload).grace_for(workload.spec)


def is_troubled(state: State, name: str) -> bool:
    node = state.fleet.nodes[name]
    return node.not_ready or node.cordoned or name in state.drains.nodes or name in state.health.records


def node_view(state: State, name: str) -> NodeStatus:
    node, causes = state.fleet.nodes[name], state.drains.nodes.get(name)
    free, milli_gpus = state.fleet.free(node), state.fleet.accelerators.milli_gpus
    uids = [uid for uid in state.fleet.allocations_on.get(name, ()) if uid in state.workloads]
    view = NodeStatus(
        node,
        free,
        health=state.health.records.get(name),
        milli_gpus=milli_gpus(node.allocatable),
        free_milli_gpus=milli_gpus(free),
        workloads=len(uids),
        booking=next((each.name for each in state.bookings.on((name,)) if each.has_begun), ""),
        unmanaged_milli_gpus=milli_gpus(node.unmanaged),
    )
    if not causes:
        return view
    times = [_gone_at_ms(state, uid) for uid in uids]
    empty_at_ms = 0 if None in times else max(state.now_ms, causes[0].at_ms, *filter(None, times))
    return replace(view, drain=causes[0].why, drain_at_ms=state.drains.timed.get(name, 0), empty_at_ms=empty_at_ms)


def budget_view(state: State, queue: QueueNode, quota_queue: QueueNode) -> BudgetStatus:
    used, usage = budget_scores.used(state, queue), queue.usage
    funded = bounded(usage.real_milli_gpus(Preemptibility.PROTECTED, Preemptibility.UNPROTECTED))
    unfunded = bounded(usage.real_milli_gpus(Preemptibility.UNFUNDED) + usage.extra_milli_gpus)
    return BudgetStatus(
        budget=state.catalog.budget_of(queue.config),
        change=state.catalog.budget_change_of(queue.config),
        share=queue.fraction,
        gpus=queue.fraction * budget_scores.weighted_capacity(state, quota_queue),
        used_gpu_ms=round(used),
        owed_gpu_ms=round(state.usage.windows.total_of(Series.OWED, queue.names, state.now_ms)),
        score=budget_scores.shown_score(state, queue, quota_queue) if queue.fraction else 0.0,
        funded_gpus=whole_gpus(funded),
        unfunded_gpus=whole_gpus(unfunded),
        funded_milli_gpus=funded,
        unfunded_milli_gpus=unfunded,
        unfunded_gpu_ms=round(state.usage.windows.total_of(Series.UNFUNDED, queue.names, state.now_ms)),
        window_ms=round(state.usage.windows.span_ms),
        weighted=any(weight != 1 for weight in state.catalog.settings.gpu_weights.values()),
        unweighted_gpus=queue.fraction * budget_scores.milli_capacity(state, quota_queue) / MILLI_PER_GPU,
        half_life_ms=state.catalog.settings.budget_half_life_ms or 0,
    )


def _first_budget_view(state: State, queue: QueueNode) -> BudgetStatus | None:
    """Shows what is scheduled for a queue whose quota is not yet shared by budget."""
    change = state.catalog.budget_change_of(queue.config)
    if not (change and change.scheduled):
        return None
    return BudgetStatus(change=change, window_ms=round(state.usage.windows.span_ms))


def queue_view(state: State, name: str) -> QueueStatus:
    queue, usage = state.tree[name], []
    quota_queue, in_use = queue.quota_queue, {each: held for each, held in queue.usage.held.items() if held}
    for each, held in (dict.fromkeys(queue.nominal, 0) | in_use).items():
        borrowed = max(0, queue.usage.used.get(each, 0) - queue.quota.get(each, 0)) if queue.parent else 0
        worth, available = state.catalog.accelerators.worth(each.resource), min(quota.available(queue, each), MAX_TOTAL)
        usage.append(QuotaUsage(each.flavor, each.resource, held, borrowed, worth, available))
    return QueueStatus(
        queue=queue.config,
        inactive=queue.inactive.message if queue.inactive else "",
        pending=queue.usage.pending,
        admitted=queue.usage.admitted,
        usage=tuple(usage),
        share=queue.share[0],
        budget=budget_view(state, queue, quota_queue)
        if quota_queue and quota_queue.has_budgets
        else _first_budget_view(state, queue),
        budgets_version=edits.budgets_version(state, name),
    )
