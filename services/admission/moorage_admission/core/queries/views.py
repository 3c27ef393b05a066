"""Describes the state to readers."""

from moorage.model.admission import BudgetStatus, NodeStatus, QueueStatus, QuotaUsage
from moorage.model.value import replace
from moorage.model.workload import Wait, WaitCause, Workload, WorkloadState
from moorage.store.queue_tree import Branch, Grip
from moorage_admission.core.accounting.usage_windows import Series
from moorage_admission.core.federation.truncation import abridged
from moorage_admission.core.planning.nominate import behind
from moorage_admission.core.policy.budget import budget_scores
from moorage_admission.core.scheduler import Scheduler
from moorage_admission.core.shadow.follow import WOULD_START
from moorage_admission.core.state.brakes import ADMISSIONS_PAUSED
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads.lifecycle import changed


def _waits_to_start(state: State, workload: Workload) -> bool:
    uid, status = workload.spec.uid, workload.status
    if status.state is WorkloadState.CLAIMED:
        return not status.provisioning or status.provisioning.provisioned_at_ms > 0
    return status.state is WorkloadState.PENDING and bool(status.moving_to or state.backlog.bucket_of(uid))


def workload_view(scheduler: Scheduler, workload: Workload) -> Workload:
    """A committed workload with its bucket's latest reason, abridged."""
    status = workload.status
    if scheduler.state.brakes.admissions_paused and _waits_to_start(scheduler.state, workload):
        workload = changed(workload, wait=ADMISSIONS_PAUSED)
    elif status.state is WorkloadState.PENDING and (bucket := scheduler.state.backlog.bucket_of(workload.spec.uid)):
        stalled = scheduler.stalled
        ticket = scheduler.state.backlog.ticket_of(workload.spec.uid)
        strict = behind(scheduler.state, bucket.lanes[0].holder, ticket) if len(bucket.lanes) == 1 else None
        wait = Wait(WaitCause.STALLED, stalled) if stalled else strict or bucket.wait
        if workload.spec.uid in scheduler.shadow.starting and not stalled:
            wait = WOULD_START
        if wait and wait != status.wait:
            workload = changed(workload, wait=wait)
    return abridged(workload)


def _gone_at_ms(state: State, uid: str) -> int:
    workload = state.workloads.get(uid)
    leaving = state.drains.leaving(workload.status) if workload else None
    if not (workload and leaving):
        return 0
    why = workload.status.stop if workload.status.state is WorkloadState.STOPPING else None
    told_ms = max(why.at_ms, why.leave_at_ms) if why else leaving[0]
    return told_ms + (workload.spec.grace_ms if workload.spec.source else 0)


def node_view(state: State, name: str) -> NodeStatus:
    node, causes = state.fleet.nodes[name], state.drains.nodes.get(name)
    view = NodeStatus(node, state.fleet.free(node), health=state.health.records.get(name))
    if not causes:
        return view
    times = (_gone_at_ms(state, uid) for uid in state.fleet.tenants.get(name, ()))
    return replace(view, drain=causes[0].why, empty_at_ms=max(state.now_ms, causes[0].at_ms, *times))


def _budget_view(state: State, branch: Branch, holder: Branch) -> BudgetStatus:
    used, gripped = budget_scores.used(state, branch), branch.gripped
    return BudgetStatus(
        budget=state.catalog.budget_of(branch.queue),
        change=state.catalog.budget_changes.get(branch.name),
        share=branch.fraction,
        gpus=branch.fraction * budget_scores.weighted_capacity(state, holder),
        used_gpu_ms=round(used),
        owed_gpu_ms=round(state.windows.read(Series.OWED, branch.name, state.now_ms)),
        score=budget_scores.shown_score(state, branch, holder) if branch.fraction else 0.0,
        funded_gpus=branch.funded_gpus,
        unfunded_gpus=gripped.get(Grip.UNFUNDED, 0),
        unfunded_gpu_ms=round(state.windows.read(Series.UNFUNDED, branch.name, state.now_ms)),
        window_ms=round(state.windows.span_ms),
    )


def queue_view(state: State, name: str) -> QueueStatus:
    branch = state.tree[name]
    held = dict.fromkeys(branch.nominal, 0) | {slot: used for slot, used in branch.held.items() if used}
    return QueueStatus(
        queue=branch.queue,
        inactive=branch.inactive.message if branch.inactive else "",
        pending=branch.pending,
        admitted=branch.admitted,
        usage=tuple(
            QuotaUsage(
                *slot, used, max(0, branch.used.get(slot, 0) - branch.quota.get(slot, 0)) if branch.parent else 0
            )
            for slot, used in held.items()
        ),
        share=branch.share[0],
        budget=_budget_view(state, branch, branch.holder) if branch.holder and branch.holder.sliced else None,
    )
