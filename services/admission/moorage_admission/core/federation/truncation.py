"""Leaves out of a workload the lists that would overflow a message."""

from moorage.model.value import replace
from moorage.model.workload import Workload, WorkloadState
from moorage.store.history import MAX_INLINE_RANKS
from moorage.store.transitions import changed

_MAX_MOVING_BYTES = 1 << 20


def truncated(workload: Workload) -> Workload:
    status, limit = workload.status, MAX_INLINE_RANKS
    if status.reservation and max(len(status.reservation.nodes), len(status.reservation.blockers)) > limit:
        workload = changed(workload, reservation=replace(status.reservation, nodes=(), blockers=()))
    if status.wait and len(status.wait.workloads) > limit:
        workload = changed(workload, wait=replace(status.wait, workloads=status.wait.workloads[:limit]))
    if workload.spec.pods > limit:
        # While its nodes are being provisioned every rank is vacant, so that list says nothing.
        claimed = status.state is WorkloadState.CLAIMED
        no_nodes = (replace(each, nodes=(), vacant=() if claimed else each.vacant) for each in status.assignments)
        too_long = sum(len(name) for each in status.moving_to for name in each.nodes) > _MAX_MOVING_BYTES
        moving_to = (replace(each, nodes=()) if too_long else each for each in status.moving_to)
        loss = status.loss and replace(status.loss, nodes=status.loss.nodes[:limit])
        return changed(workload, assignments=tuple(no_nodes), moving_to=tuple(moving_to), loss=loss)
    return workload
