"""Charges attempts to the queue tree, and names the groups and charges by which preemption refers to them."""

from bisect import bisect_left, insort
from collections.abc import Mapping
from functools import lru_cache
from types import MappingProxyType
from typing import NamedTuple

from moorage.model.accelerators import MILLI_PER_GPU
from moorage.model.config import KINDS, Booking
from moorage.model.placement import Cap
from moorage.model.validation import MAX_TEXT
from moorage.model.value import count
from moorage.model.workload import Funding, WaitCause, Workload, WorkloadState
from moorage.store import quota
from moorage.store.queue_tree import FlavorResource, OrderKey, Preemptibility, PriorityGroup, QueueNode
from moorage_admission.core.accounting.usage_windows import UsageWindows
from moorage_admission.core.cluster.allocations import (
    held_above_minimum,
    held_by,
    in_gpus,
    less,
    main_accelerator,
    milli_gpus_by_flavor,
    stranded_milli_gpus,
    under_quota,
)
from moorage_admission.core.cluster.disruption_budgets import Covered, Guarantee
from moorage_admission.core.cluster.fleet import Fleet
from moorage_admission.core.cluster.scattering import Scattered, scattered_by

# An allocation is in the group of each queue above it, under that queue's name, and in some of these.
LEAVING = "leaving"
ANYONE = "anyone"
SHRINKABLE = "shrinkable"
SHRINKABLE_WITHOUT_GPUS = "shrinkable without GPUs"
# 1 for a run that its owner may resize.
RESIZABLE_CHARGE = "resizable"
# 1 for each pod above a minimum.
EXTRA_PODS_CHARGE = "extra pods"
# In thousandths of a GPU.
FUNDED_CHARGE = "funded"
# What a run that strands GPUs keeps from others: those, and the ones that it holds.
STRANDING_CHARGE = "stranding"
# 1 for a run with accelerators.
ACCELERATED_CHARGE = "accelerated"
# Work that waits for these reasons could not start on an empty fleet, so its queue is owed nothing for it.
NO_DEMAND = (WaitCause.NEVER_FITS, WaitCause.MISCONFIGURED, WaitCause.NOT_ALLOWED, WaitCause.UNSUPPORTED)


def priority_group_name(quota_queue: QueueNode, priority: int, flavor: str) -> str:
    return f"{priority}\t{flavor}\t{quota_queue.name}"


def direct_group(quota_queue: QueueNode) -> str:
    return f"in\t{quota_queue.name}"


@lru_cache(maxsize=1_024)
def charge_key(flavor_resource: FlavorResource) -> str:
    return f"{flavor_resource.flavor} {flavor_resource.resource}"[-MAX_TEXT:]


def budget_group_name(queue: QueueNode, funded: bool, single: bool, direct: bool = False) -> str:
    """Runs under budgets, in a queue alone or below it too, and all of them or only those of one pod."""
    return f"{'f' if funded else 'u'}{'1' * single}{'=' * direct}\t{queue.name}"


def shrinkable_group(queue: QueueNode) -> str:
    return f"e\t{queue.name}"


def movable_group(quota_queue: QueueNode, funded: bool) -> str:
    return f"m{'f' if funded else 'u'}\t{quota_queue.name}"


def no_accelerated_victims(groups: tuple[str, ...]) -> Cap:
    return Cap(ACCELERATED_CHARGE, 0, groups, name="the rule that work with no accelerator evicts none that has one")


class QueueRuns(NamedTuple):
    """The runs of one queue that keep GPUs from others, by the accelerator that they hold most of."""

    queue: QueueNode
    accelerator: FlavorResource | None

    @property
    def stranding_group(self) -> str:
        return f"s{self._name}"

    @property
    def scattered_group(self) -> str:
        return f"x{self._name}"

    @property
    def _name(self) -> str:
        return f"\t{charge_key(self.accelerator) if self.accelerator else ''}\t{self.queue.name}"


def order_key_for(workload: Workload, priority: int) -> OrderKey:
    spec, status = workload.spec, workload.status
    return OrderKey(-priority, status.requeued_at_ms or spec.created_at_ms, status.arrival, spec.uid)


class Account(NamedTuple):
    """What one attempt is charged, and where."""

    queue: QueueNode
    quota_queue: QueueNode
    # Includes what no quota covers.
    held: dict[FlavorResource, int]
    priority: int
    leaving: bool
    milli_gpus: int
    protected: bool
    # Whether work outside budgets can know when its nodes can be had.
    timed: bool
    # Under budgets: how firmly it holds its GPUs, its place in line if it is unfunded, and its running charge.
    preemptibility: Preemptibility | None = None
    order_key: OrderKey | None = None
    charge: float = 0.0
    # Its pods under disruption budgets, and whether one of those has just refused its eviction.
    budgets: Covered = ()
    spared: bool = False
    stranded_milli_gpus: int = 0
    # It has outstayed its stop, so nobody may count on its leaving.
    stuck: bool = False
    # It is stopping, and a disruption budget forbids that for now.
    vetoed: bool = False
    scattered: Scattered = ()
    # The accelerator that it holds most of, if it strands GPUs or has scattered pods.
    accelerator: FlavorResource | None = None
    # What its pods above the minimum hold. That is a part of `held`, and no part of `milli_gpus`.
    extra: Mapping[FlavorResource, int] = MappingProxyType({})
    extra_milli_gpus: int = 0
    # From this queue up, a claim that waits for it is charged the same quota, so it is not charged as well.
    offset_at: QueueNode | None = None

    @property
    def firmly_held(self) -> dict[FlavorResource, int]:
        return less(self.held, self.extra) if self.extra else self.held

    @property
    def frees_quota_soon(self) -> bool:
        """If not, it counts towards what its queue borrows."""
        return self.leaving and not (self.stuck or self.vetoed)

    @property
    def strands_as(self) -> QueueRuns | None:
        if self.frees_quota_soon or not self.stranded_milli_gpus:
            return None
        by_leaf = self.quota_queue.has_budgets and not self.accelerator
        return QueueRuns(self.queue if by_leaf else self.quota_queue, self.accelerator)

    @property
    def scatters_as(self) -> QueueRuns | None:
        counts = self.scattered and self.quota_queue.has_rivals and not self.frees_quota_soon
        return QueueRuns(self.quota_queue, self.accelerator) if counts else None

    @property
    def guarantee(self) -> Guarantee | None:
        makes_way = self.stranded_milli_gpus and not self.milli_gpus
        guaranteed = not (self.quota_queue.has_budgets or makes_way) and any(each.flavor for each in self.held)
        return Guarantee(self.quota_queue.name, bool(self.scattered)) if guaranteed else None

    @property
    def funded(self) -> bool:
        return self.preemptibility in (Preemptibility.PROTECTED, Preemptibility.UNPROTECTED)


def queue_of(workload: Workload, tree: Mapping[str, QueueNode]) -> QueueNode | None:
    """An attempt stays charged to the quota that admitted it, even if its own queue is moved or deleted."""
    status = workload.status
    queue = tree.get(status.queue)
    if not status.state.holds_nodes or (queue and queue.quota_queue and queue.quota_queue.name == status.quota_queue):
        return queue
    return tree.get(status.quota_queue, queue)


def account_of(
    workload: Workload, tree: Mapping[str, QueueNode], windows: UsageWindows, fleet: Fleet
) -> Account | None:
    spec, status, accelerators = workload.spec, workload.status, fleet.accelerators
    leaving = status.state is WorkloadState.STOPPING
    if not status.state.holds_nodes or (leaving and status.stop and status.stop.unreachable):
        return None
    queue = queue_of(workload, tree)
    if queue is None:
        return None
    quota_queue, held, protected = queue.quota_queue or queue, held_by(workload), status.protected_until_ms > 0
    extra = {} if leaving else held_above_minimum(workload)
    by_flavor = milli_gpus_by_flavor(less(held, extra) if extra else held, accelerators)
    timed = (protected or spec.max_exec_ms > 0) and bool(quota_queue.parent or not quota_queue.has_budgets)
    account = Account(queue, quota_queue, held, status.priority, leaving, sum(by_flavor.values()), protected, timed)
    if extra:
        account = account._replace(
            extra=extra, extra_milli_gpus=sum(milli_gpus_by_flavor(extra, accelerators).values())
        )
    stranded = stranded_milli_gpus(status)
    scattered = scattered_by(workload, fleet) if quota_queue.has_rivals or quota_queue.has_budgets else ()
    if stranded or scattered:
        accelerator = main_accelerator(held, accelerators)
        account = account._replace(stranded_milli_gpus=stranded, scattered=scattered, accelerator=accelerator)
    if leaving and (why := status.stop):
        account = account._replace(stuck=why.stuck, vetoed=bool(why.spared_at_ms and not why.force_at_ms))
    if (spec.disruption_budgets or status.spared_until_ms) and status.state is not WorkloadState.CLAIMED:
        covered = tuple(each for each in sorted(spec.disruption_budgets.items()) if each[1])
        account = account._replace(budgets=covered, spared=status.spared_until_ms > 0)
    if not quota_queue.has_budgets:
        return account
    if leaving:
        return account._replace(preemptibility=Preemptibility.LEAVING)
    if status.funding not in (Funding.FUNDED, Funding.FAST) and not protected:
        order_key = order_key_for(workload, status.priority)
        return account._replace(preemptibility=Preemptibility.UNFUNDED, order_key=order_key)
    run_terms = queue.run_terms
    protection_ms = run_terms.protection_ms(spec) if status.funding is Funding.FAST else run_terms.min_runtime_ms
    preemptibility = Preemptibility.PROTECTED if protected else Preemptibility.UNPROTECTED
    gpus = windows.weighed(in_gpus(by_flavor)) + stranded / MILLI_PER_GPU
    return account._replace(preemptibility=preemptibility, charge=gpus * protection_ms / 2)


def offset_by_claim(account: Account, uid: str, claimant: Workload, tree: Mapping[str, QueueNode]) -> Account:
    """The two never run together, so a claim and its only victim need the quota once, if the claim's covers both."""
    status, quota_queue = claimant.status, tree.get(claimant.status.quota_queue)
    if not (quota_queue and status.state is WorkloadState.CLAIMED and status.wait and status.wait.workloads == (uid,)):
        return account
    shared = next((each for each in account.quota_queue.path if each in quota_queue.path), None)
    claimed, held = held_by(claimant), under_quota(account.held)
    if not (held and shared and all(amount <= claimed.get(each, 0) for each, amount in held.items())):
        return account
    return account._replace(offset_at=shared) if shared.all_lent or quota_queue is account.quota_queue else account


def count_demand(workload: Workload, path: tuple[QueueNode, ...], sign: int, windows: UsageWindows) -> None:
    spec, status = workload.spec, workload.status
    wait = status.wait
    awaits_booking = wait and wait.cause is WaitCause.HELD and wait.object and wait.object.kind == KINDS[Booking]
    can_start = not (spec.held or status.held or awaits_booking or (wait and wait.cause in NO_DEMAND))
    waiting = status.milli_gpus if can_start and not status.usage else 0
    held = unfunded = 0.0
    for interval in status.usage:
        held += (gpus := windows.weighed({interval.flavor: interval.milli_gpus / MILLI_PER_GPU}))
        unfunded += 0 if interval.funding in (Funding.FUNDED, Funding.FAST) else gpus
    for each in path:
        each.usage.waiting_milli_gpus += sign * waiting
        each.usage.weighted_running_gpus += sign * held
        each.usage.weighted_unfunded_gpus += sign * unfunded


def _charge_budget(account: Account, preemptibility: Preemptibility, sign: int) -> None:
    for queue in account.queue.path:
        # A run with no GPU counts as one, so that its preemptibility is listed for as long as it runs.
        count(queue.usage.milli_gpus_by_preemptibility, preemptibility, sign * (account.milli_gpus or MILLI_PER_GPU))
        if not account.milli_gpus:
            count(queue.usage.notional_milli_gpus, preemptibility, sign * MILLI_PER_GPU)
        queue.usage.running_charge = max(0.0, queue.usage.running_charge + sign * account.charge)
    if account.order_key and sign > 0:
        insort(account.queue.usage.unfunded, account.order_key)
    elif account.order_key:
        del account.queue.usage.unfunded[bisect_left(account.queue.usage.unfunded, account.order_key)]


def use_quota(account: Account, sign: int) -> None:
    """Pods above a minimum count as leaving: they take quota, and make no queue a borrower."""
    quota.use(account.quota_queue, under_quota(account.firmly_held), sign, account.frees_quota_soon)
    if account.extra:
        quota.use(account.quota_queue, under_quota(account.extra), sign, leaving=True)
    if account.offset_at:
        quota.use(account.offset_at, under_quota(account.held), -sign, leaving=True)


def _count_extra_pods(account: Account, sign: int) -> None:
    for queue in account.queue.path:
        queue.usage.extra_milli_gpus += sign * account.extra_milli_gpus
        for flavor_resource, amount in account.extra.items():
            count(queue.usage.extra, flavor_resource, sign * amount)


def charge(uid: str, account: Account, sign: int) -> None:
    use_quota(account, sign)
    demand = under_quota(account.held)
    for queue in account.queue.path:
        for flavor_resource, amount in demand.items():
            queue.usage.held[flavor_resource] = queue.usage.held.get(flavor_resource, 0) + sign * amount
    if account.extra:
        demand = under_quota(account.firmly_held)
        _count_extra_pods(account, sign)
    if account.preemptibility:
        _charge_budget(account, account.preemptibility, sign)
    if account.leaving:
        return
    for queue in account.quota_queue.path:
        count(queue.usage.priorities, account.priority, sign)
    groups = account.quota_queue.usage.priority_groups
    for flavor in flavors_of(tuple(account.held)):
        key = account.priority, flavor
        group = groups.get(key) or groups.setdefault(key, PriorityGroup())
        for flavor_resource, amount in demand.items():
            if flavor_resource.flavor == flavor:
                group.held[flavor_resource] = group.held.get(flavor_resource, 0) + sign * amount
        if sign > 0:
            group.members[uid] = None
        else:
            del group.members[uid]
            if not group.members:
                del groups[key]


@lru_cache(maxsize=1_024)
def flavors_of(flavor_resources: tuple[FlavorResource, ...]) -> list[str]:
    return sorted({flavor_resource.flavor for flavor_resource in flavor_resources if flavor_resource.flavor}) or [""]
