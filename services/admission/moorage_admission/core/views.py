"""Describes the state to readers."""

from moorage.model.admission import NodeStatus, QueueStatus, QuotaUsage
from moorage.model.value import replace
from moorage.model.workload import Wait, WaitCause, Workload, WorkloadState
from moorage_admission.core.lifecycle import changed
from moorage_admission.core.scheduler import Scheduler
from moorage_admission.core.state import MAX_INLINE_RANKS, State
from moorage_admission.core.verdicts import behind


def workload_view(scheduler: Scheduler, workload: Workload) -> Workload:
    """A committed workload with its bucket's latest reason, and without ranks that would overflow a message."""
    status = workload.status
    if status.state is WorkloadState.PENDING and (bucket := scheduler.state.backlog.bucket_of(workload.spec.uid)):
        stalled = scheduler.stalled
        ticket = scheduler.state.backlog.ticket_of(workload.spec.uid)
        strict = behind(scheduler.state, bucket.lanes[0].holder, ticket) if len(bucket.lanes) == 1 else None
        wait = Wait(WaitCause.STALLED, stalled) if stalled else strict or bucket.wait
        return changed(workload, wait=wait or status.wait)
    if workload.spec.pods > MAX_INLINE_RANKS:
        return changed(workload, assignments=tuple(replace(each, nodes=()) for each in status.assignments))
    return workload


def node_view(state: State, name: str) -> NodeStatus:
    node = state.fleet.nodes[name]
    return NodeStatus(node, state.fleet.free(node))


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
    )
