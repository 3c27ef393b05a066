"""Which of other queues' runs must make way for work with accelerators, because of GPUs that they do not hold."""

from collections.abc import Iterator

from moorage.model.accelerators import bounded
from moorage.model.placement import Cap
from moorage.store import quota
from moorage_admission.core.accounting.accounts import STRANDING_CHARGE, Owner
from moorage_admission.core.queue.backlog import QueueEntry
from moorage_admission.core.queue.flavors import FlavorOption
from moorage_admission.core.state.state import State


def _has_funds(entry: QueueEntry, option: FlavorOption) -> bool:
    return option.fleet_milli_gpus > 0 and (entry.queue.funded or not entry.quota_queue.has_budgets)


def _reclaims_from(state: State, entry: QueueEntry, option: FlavorOption, owner: Owner) -> bool:
    """It must stay within its quota wherever it lands, or its victims could do the same to it."""
    quota_queue, unusable = entry.quota_queue, state.usage.unusable
    is_rival = owner.queue is not quota_queue and owner.queue.path[-1] is quota_queue.path[-1]
    if not (is_rival and quota_queue.config.preemption.reclaim) or entry.equivalents.often_evicted:
        return False
    if not unusable.above_quota(owner) or quota.height(quota_queue, option.demand):
        return False
    own = Owner(quota_queue, option.accelerator)
    return not unusable.could_pass_quota(own, option.gang.pod_sets, option.milli_gpus, with_preferences=False)


def stranders(state: State, entry: QueueEntry, option: FlavorOption) -> Iterator[tuple[Owner, Cap | None]]:
    """Runs with no accelerator always do. Others do as far as what they strand takes their queue above its quota."""
    unusable = state.usage.unusable
    for owner in unusable.stranded if unusable.stranded and _has_funds(entry, option) else ():
        if not owner.accelerator:
            if owner.queue is not entry.queue and owner.queue is not entry.quota_queue:
                yield owner, None
        elif _reclaims_from(state, entry, option, owner) and not unusable.strands_by_right(owner.queue):
            name = f"the quota of {owner.queue.name}, with the GPUs that it strands"
            at_most = bounded(unusable.above_quota(owner))
            yield owner, Cap(STRANDING_CHARGE, at_most, (owner.stranding_group,), True, name)


def scatterers(state: State, entry: QueueEntry, option: FlavorOption) -> list[Owner]:
    """Scattered pods do if the GPUs beside them take their queue above its quota.

    They have no cap, since to empty one node can take gangs that lie on many.
    """
    beside = state.usage.unusable.scattered_in_cohorts.beside if _has_funds(entry, option) else {}
    return [owner for owner, milli_gpus in beside.items() if milli_gpus and _reclaims_from(state, entry, option, owner)]
