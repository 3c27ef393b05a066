"""Which of other queues' runs must make way for work with accelerators, because they leave GPUs unusable."""

from collections.abc import Iterator

from moorage.model.accelerators import bounded
from moorage.model.placement import Cap
from moorage_admission.core.accounting.accounts import STRANDING_CHARGE, Stranders
from moorage_admission.core.cluster.stranding import least_and_most_stranded_by
from moorage_admission.core.queue.backlog import QueueEntry
from moorage_admission.core.queue.flavors import FlavorOption
from moorage_admission.core.state.state import State


def _may_reclaim(state: State, entry: QueueEntry, option: FlavorOption) -> bool:
    """It must stay within its quota wherever it lands, or its victims could do the same to it."""
    if not entry.quota_queue.config.preemption.reclaim:
        return False
    _, most_stranded = least_and_most_stranded_by(option.gang.pod_sets, state.fleet.shapes, state.fleet.accelerators)
    return state.usage.milli_gpus_above_quota(entry.quota_queue) + option.milli_gpus + most_stranded <= 0


def making_way(state: State, entry: QueueEntry, option: FlavorOption) -> Iterator[tuple[Stranders, Cap | None]]:
    """Runs with no accelerator always do. Others do as far as what they strand takes their queue above its quota."""
    quota_queue = entry.quota_queue
    if not option.fleet_milli_gpus or (quota_queue.has_budgets and not entry.queue.funded):
        return
    for stranders in state.usage.stranded:
        queue = stranders.queue
        if queue is entry.queue or queue is quota_queue:
            continue
        if not stranders.hold_accelerators:
            yield stranders, None
        elif queue.path[-1] is quota_queue.path[-1]:
            above = state.usage.milli_gpus_above_quota(queue)
            if above > 0 and _may_reclaim(state, entry, option):
                name = f"the quota of {queue.name}, with the GPUs that it strands"
                yield stranders, Cap(STRANDING_CHARGE, bounded(above), (stranders.group,), True, name)
