"""What a new configuration makes of a stored workload: the names of its queues, and whether its charge still holds."""

from collections.abc import Mapping

from moorage.model.accelerators import Accelerators, shown_gpus
from moorage.model.value import replace
from moorage.model.workload import Workload
from moorage.store.catalog import Catalog
from moorage.store.queue_tree import QueueNode
from moorage.store.transitions import changed
from moorage_admission.core.cluster.allocations import charged_milli_gpus


def ancestors_of(workload: Workload, tree: Mapping[str, QueueNode]) -> tuple[str, ...]:
    """A run whose queue has been deleted stays where it was."""
    if queue := tree.get(workload.status.queue):
        return queue.ancestors
    return next((each.ancestors for each in workload.status.usage), ())


def with_ancestors(workload: Workload, tree: Mapping[str, QueueNode]) -> Workload:
    """For a run that is loaded. Intervals that were opened under schema 6 have none."""
    usage = workload.status.usage
    if not usage or usage[0].ancestors or not (ancestors := ancestors_of(workload, tree)):
        return workload
    return changed(workload, usage=tuple([replace(each, ancestors=ancestors) for each in usage]))


def with_present_names(workload: Workload, catalog: Catalog) -> Workload:
    status, present_name = workload.status, catalog.present_name
    if not catalog.new_names or status.state.finished:
        return workload
    terms = status.reservation and replace(status.reservation, queue=present_name(status.reservation.queue))
    queue, quota_queue = present_name(status.queue), present_name(status.quota_queue)
    return changed(workload, queue=queue, quota_queue=quota_queue, reservation=terms)


def change_of_charge(workload: Workload, tree: Mapping[str, QueueNode], accelerators: Accelerators) -> str:
    """Empty unless its queue has been moved or renamed, or its accelerators have another worth."""
    status = workload.status
    if any(each.milli_gpus != accelerators.milli_gpus(each.resources) for each in status.usage):
        was, now = charged_milli_gpus(status), sum(accelerators.milli_gpus(each.resources) for each in status.usage)
        return f"The worth of its accelerators in GPUs went from {shown_gpus(was)} to {shown_gpus(now)}."
    path = status.queue, *ancestors_of(workload, tree)
    if any((each.queue, *each.ancestors) != path for each in status.usage):
        return f"It is charged to {' in '.join(path)} from now on."
    return ""
