"""Whose pods above the minimum a workload may take. They make way for every minimum, under every policy."""

from moorage.model.placement import Cap, GangRequest, VictimRule
from moorage.model.value import replace
from moorage.store import quota
from moorage_admission.core.accounting.accounts import SHRINKABLE, SHRINKABLE_WITHOUT_GPUS, charge_key, shrinkable_group
from moorage_admission.core.queue.backlog import QueueEntry
from moorage_admission.core.queue.flavors import FlavorOption
from moorage_admission.core.state.state import State

ANY_EXTRA_PODS = VictimRule(SHRINKABLE, shrink_only=True)


def _rights(state: State, entry: QueueEntry, option: FlavorOption) -> tuple[list[VictimRule], list[Cap]]:
    """Work with no accelerator frees none of another queue's. A borrower leaves other queues their own quota."""
    own, wanted = entry.quota_queue, option.accelerator
    if wanted is None:
        groups = shrinkable_group(entry.queue), SHRINKABLE_WITHOUT_GPUS
        return [VictimRule(each, shrink_only=True) for each in groups], []
    if not quota.height(own, option.demand):
        return [ANY_EXTRA_PODS], []
    rules, caps = [], []
    for queue in sorted(state.usage.shrinkable, key=lambda each: each.name):
        has_quota = queue is not own and bool(queue.nominal)
        borrowed = queue.usage.used.get(wanted, 0) - queue.quota.get(wanted, 0)
        if borrowed > 0 or not has_quota:
            rules.append(VictimRule(shrinkable_group(queue), shrink_only=True))
        if borrowed > 0 and has_quota:
            caps.append(Cap(charge_key(wanted), borrowed, (rules[-1].group,), True, f"the quota of {queue.name}", True))
    return rules, caps


def with_shrink_rights(state: State, entry: QueueEntry, option: FlavorOption, request: GangRequest) -> GangRequest:
    if not state.usage.shrinkable or request.defragment:
        return request
    rules, caps = _rights(state, entry, option)
    return replace(request, victims=(*request.victims, *rules), caps=(*request.caps, *caps))
