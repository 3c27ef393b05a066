"""Which of other queues' runs must make way for work with accelerators, because of GPUs that they do not hold."""

from collections.abc import Iterator

from moorage.model.accelerators import bounded
from moorage.model.placement import Cap
from moorage.store.queue_tree import QueueNode
from moorage_admission.core.accounting.accounts import SCATTERING_CHARGE, STRANDING_CHARGE, Stranders, scattered_group
from moorage_admission.core.accounting.scattering import could_scatter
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


def scatterers(state: State, entry: QueueEntry, option: FlavorOption) -> Iterator[tuple[QueueNode, Cap]]:
    """The queues of its cohort whose scattered pods must make way, each with a bound on how many go.

    A gang that could scatter its own pods has no such right, or its victims could do the same to it.
    """
    quota_queue, fleet, gang = entry.quota_queue, state.fleet, option.gang
    if not option.needs_several_devices or (quota_queue.has_budgets and not entry.queue.funded):
        return
    rivals = [each for each in state.usage.scattered if each.path[-1] is quota_queue.path[-1]]
    if entry.borrows(option) or could_scatter(gang.pod_sets, gang.levels, fleet.shapes, fleet.accelerators):
        return
    for queue in rivals if _may_reclaim(state, entry, option) else ():
        if above := state.usage.scattered_above_quota(queue):
            at_most = bounded(state.usage.scattering[queue].held_on_emptiest(above))
            name = f"the quota of {queue.name}, with the nodes that it scatters pods over"
            yield queue, Cap(SCATTERING_CHARGE, at_most, (scattered_group(queue),), True, name)
