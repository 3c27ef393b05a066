"""Leaves out of a workload the lists that would overflow a message."""

from moorage.model.value import replace
from moorage.model.workload import Workload, WorkloadState
from moorage.store.history import MAX_INLINE_RANKS
from moorage.store.transitions import changed

_MOST_MOVING_BYTES = 1 << 20


def truncated(workload: Workload) -> Workload:
    """Most workloads are returned as they are."""
    status, most = workload.status, MAX_INLINE_RANKS
    if status.reservation and max(len(status.reservation.nodes), len(status.reservation.blockers)) > most:
        workload = changed(workload, reservation=replace(status.reservation, nodes=(), blockers=()))
    if status.wait and len(status.wait.workloads) > most:
        workload = changed(workload, wait=replace(status.wait, workloads=status.wait.workloads[:most]))
    if workload.spec.pods > most:
        # Every rank of an order is vacant, so there the list says nothing.
        claimed = status.state is WorkloadState.CLAIMED
        brief = (replace(each, nodes=(), vacant=() if claimed else each.vacant) for each in status.assignments)
        too_long = sum(len(name) for each in status.moving_to for name in each.nodes) > _MOST_MOVING_BYTES
        moving_to = (replace(each, nodes=()) if too_long else each for each in status.moving_to)
        loss = status.loss and replace(status.loss, nodes=status.loss.nodes[:most])
        return changed(workload, assignments=tuple(brief), moving_to=tuple(moving_to), loss=loss)
    return workload
