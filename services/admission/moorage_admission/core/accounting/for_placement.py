"""Describes an attempt to placement: its groups, its charges, and what its eviction would cost."""

from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

from moorage.model.accelerators import bounded
from moorage.model.placement import Allocation
from moorage.model.sizes import extra_pods, leaving_ranks, resizes_in_place
from moorage.model.validation import MAX_TEXT
from moorage.model.value import replace
from moorage.model.workload import Workload, WorkloadState
from moorage.store.queue_tree import Preemptibility
from moorage.store.transitions import changed
from moorage_admission.core.accounting.accounts import (
    ACCELERATED_CHARGE,
    ANYONE,
    EXTRA_PODS_CHARGE,
    FUNDED_CHARGE,
    LEAVING,
    RESIZABLE_CHARGE,
    SHRINKABLE,
    SHRINKABLE_WITHOUT_GPUS,
    STRANDING_CHARGE,
    Account,
    budget_group_name,
    charge_key,
    direct_group,
    flavors_of,
    movable_group,
    priority_group_name,
    shrinkable_group,
)
from moorage_admission.core.accounting.namespace_quotas import holders_group, use_charge
from moorage_admission.core.cluster.allocations import (
    allocation_of,
    time_limit_at_ms,
    under_quota,
)
from moorage_admission.core.cluster.disruption_budgets import budget_group, budget_key

_YEAR_MS = 365 * 86_400_000


def move_id(uid: str) -> str:
    """Names the allocation that keeps a moving workload's new place."""
    return f"move/{uid[5 - MAX_TEXT :]}"


def _budget_groups(workload: Workload, account: Account) -> Iterator[str]:
    spec, status, funded = workload.spec, workload.status, account.preemptibility is not Preemptibility.UNFUNDED
    yield budget_group_name(account.queue, funded, False, direct=True)
    for queue in account.queue.path:
        yield budget_group_name(queue, funded, False)
        if spec.pods == 1:
            yield budget_group_name(queue, funded, True)
    whole = all("" not in each.nodes and not each.minimum for each in status.assignments)
    if whole and not (spec.once or spec.resizable or status.provisioning) and status.state is not WorkloadState.CLAIMED:
        yield movable_group(account.quota_queue, funded)


def _groups(workload: Workload, account: Account) -> Iterator[str]:
    quota_queue = account.quota_queue
    if account.stuck:
        return
    # Needs name these groups, and its leaving frees nothing where a claim is charged in its place.
    charged = quota_queue.path[: quota_queue.path.index(account.offset_at)] if account.offset_at else quota_queue.path
    yield from (ANYONE, direct_group(quota_queue), *[queue.name for queue in charged]) if charged else (ANYONE,)
    if account.extra:
        yield from (SHRINKABLE, *dict.fromkeys(map(shrinkable_group, (account.queue, quota_queue))))
        yield from () if account.extra_milli_gpus else (SHRINKABLE_WITHOUT_GPUS,)
    for name, _ in account.budgets:
        yield budget_group(name, account.guarantee)
    for use in workload.spec.namespace_quotas:
        yield holders_group(use.name)
    # Nobody may take a protected claim, except that work with no accelerator always makes way.
    is_safe_claim = account.protected and workload.status.state is WorkloadState.CLAIMED
    if (owner := account.strands_as) and not (is_safe_claim and owner.accelerator):
        yield owner.stranding_group
    if (owner := account.scatters_as) and not is_safe_claim:
        yield owner.scattered_group
    if account.leaving:
        yield LEAVING
    elif not is_safe_claim:
        for flavor in flavors_of(tuple(account.held)):
            yield priority_group_name(quota_queue, account.priority, flavor)
        yield from _budget_groups(workload, account) if account.preemptibility else ()


class EvictionCost(NamedTuple):
    """What an eviction costs each GPU: a restart, and the time since `saved_at_ms` up to the cap, if that is set."""

    restart_cost_ms: int
    saved_at_ms: int
    unsaved_cap_ms: int


def eviction_cost_of(workload: Workload, account: Account) -> EvictionCost:
    spec, status, run_terms = workload.spec, workload.status, account.queue.run_terms
    cap_ms = min(run_terms.unsaved_cap_ms, _YEAR_MS, spec.checkpoint_interval_ms or _YEAR_MS)
    if status.state is WorkloadState.CLAIMED:
        # A claim has done no work yet.
        return EvictionCost(1, 0, cap_ms)
    # Work under budgets checkpoints on notice, unless it says how it checkpoints instead.
    unsaved = not account.preemptibility or status.checkpoint_at_ms or spec.checkpoint_interval_ms
    saved_at_ms = max(status.admitted_at_ms, status.checkpoint_at_ms) if unsaved else 0
    return EvictionCost(min(run_terms.restart_cost_ms, _YEAR_MS), saved_at_ms, cap_ms)


def _price(workload: Workload, account: Account) -> EvictionCost:
    """What placement weighs. No mark of its owner's makes a run dearer, or other teams would go in its place."""
    cost = eviction_cost_of(workload, account)
    if not (account.preemptibility and cost.saved_at_ms):
        return cost
    # Frequent checkpoints take up to half off. One that has just been reported halves the rest, for a little while.
    part_of_cap = cost.unsaved_cap_ms / min(account.queue.run_terms.unsaved_cap_ms, _YEAR_MS)
    price_ms = ceil(cost.restart_cost_ms * (1 + part_of_cap) / 2)
    discount_ms = price_ms // 2 if workload.status.checkpoint_at_ms >= workload.status.admitted_at_ms else 0
    return EvictionCost(price_ms - discount_ms, cost.saved_at_ms if discount_ms else 0, discount_ms)


def allocation_with_account(workload: Workload, account: Account | None) -> Allocation:
    allocation, spec, status = allocation_of(workload), workload.spec, workload.status
    if account is None:
        return allocation
    claimed = status.state is WorkloadState.CLAIMED
    charges = {charge_key(each): amount for each, amount in account.held.items() if each.flavor}
    for name, pods in account.budgets:
        charges[budget_key(name)] = pods
    for use in spec.namespace_quotas:
        charges |= {use_charge(use.name, key): amount for key, amount in use.amounts.items()}
    if account.funded:
        charges[FUNDED_CHARGE] = bounded(account.milli_gpus)
    if account.milli_gpus:
        charges[ACCELERATED_CHARGE] = 1
    if account.stranded_milli_gpus:
        charges[STRANDING_CHARGE] = bounded(account.milli_gpus + account.stranded_milli_gpus)
    if resizes_in_place(workload.spec):
        charges[RESIZABLE_CHARGE] = 1
    if account.extra:
        pods = charges[EXTRA_PODS_CHARGE] = sum(map(extra_pods, status.assignments))
        of_one_pod = {charge_key(each): amount // pods for each, amount in under_quota(account.extra).items()}
        leaving = tuple(sorted(leaving_ranks(status)))
        allocation = replace(allocation, pod_charges=of_one_pod | {EXTRA_PODS_CHARGE: 1}, leaving_ranks=leaving)
    restart_cost_ms, saved_at_ms, unsaved_cap_ms = _price(workload, account)
    return replace(
        allocation,
        groups=tuple(_groups(workload, account)),
        charges=charges,
        evictable_at_ms=max(status.spared_until_ms, 0 if account.leaving else status.protected_until_ms),
        ends_at_ms=0 if claimed else time_limit_at_ms(workload),
        restart_cost_ms=restart_cost_ms,
        saved_at_ms=saved_at_ms,
        unsaved_cap_ms=unsaved_cap_ms,
        leaving=account.leaving,
    )


def new_place(workload: Workload) -> Allocation | None:
    status = workload.status
    if not status.moving_to:
        return None
    moved = allocation_of(changed(workload, assignments=status.moving_to))
    return replace(moved, id=move_id(workload.spec.uid))
