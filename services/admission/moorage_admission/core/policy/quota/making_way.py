"""Which of other queues' runs must make way for work with accelerators, because of GPUs that they do not hold."""

from collections.abc import Iterator

from moorage.model.accelerators import bounded
from moorage.model.placement import Cap
from moorage.store import quota
from moorage_admission.core.accounting.accounts import STRANDING_CHARGE, QueueRuns
from moorage_admission.core.queue.backlog import QueueEntry
from moorage_admission.core.queue.flavors import FlavorOption
from moorage_admission.core.state.state import State


def _has_funds(entry: QueueEntry, option: FlavorOption) -> bool:
    return option.fleet_milli_gpus > 0 and (entry.queue.funded or not entry.quota_queue.has_budgets)


def _excess_of(state: State, entry: QueueEntry, option: FlavorOption, owner: QueueRuns) -> int:
    """The thousandths of a GPU that the gang may take from these runs.

    With `reclaim` that is what they keep above their quota, and otherwise above the most that they could borrow.
    The gang must stay within its own quota wherever it lands, or its victims could do the same to it.
    """
    quota_queue, unusable = entry.quota_queue, state.usage.unusable
    if owner.queue is quota_queue or entry.equivalents.often_evicted:
        return 0
    reclaims = quota_queue.config.preemption.reclaim and owner.queue.path[-1] is quota_queue.path[-1]
    excess = unusable.above_quota(owner) if reclaims else unusable.above_borrowing_limit(owner)
    if not (excess and option.demand) or quota.height(quota_queue, option.demand):
        return 0
    own, pod_sets = QueueRuns(quota_queue, option.accelerator), option.gang.pod_sets
    return 0 if unusable.could_pass_quota(own, pod_sets, option.milli_gpus, with_preferences=False) else excess


def stranders(state: State, entry: QueueEntry, option: FlavorOption) -> Iterator[tuple[QueueRuns, Cap | None]]:
    """Runs with no accelerator always do. Others do as far as what they strand takes their queue above its quota."""
    unusable = state.usage.unusable
    for owner in unusable.stranded if unusable.stranded and _has_funds(entry, option) else ():
        if not owner.accelerator:
            if owner.queue is not entry.queue and owner.queue is not entry.quota_queue:
                yield owner, None
        elif (excess := _excess_of(state, entry, option, owner)) and not unusable.strands_by_right(owner.queue):
            name = f"the quota of {owner.queue.name}, with the GPUs that it strands"
            yield owner, Cap(STRANDING_CHARGE, bounded(excess), (owner.stranding_group,), True, name)


def scatterers(state: State, entry: QueueEntry, option: FlavorOption) -> list[QueueRuns]:
    """Scattered pods do if the GPUs beside them take their queue above its quota.

    They have no cap, since to empty one node can take gangs that lie on many.
    """
    beside = state.usage.unusable.scattered_under_quota.beside if _has_funds(entry, option) else {}
    return [owner for owner, milli_gpus in beside.items() if milli_gpus and _excess_of(state, entry, option, owner)]
