"""Charges attempts to the queue tree, and describes them to placement in the terms that preemption uses."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from moorage.model.fleet import GPU
from moorage.model.placement import Allocation
from moorage.model.validation import MAX_TEXT
from moorage.model.value import replace
from moorage.model.workload import Funding, Workload, WorkloadState
from moorage.store.queue_tree import Branch, Crowd, Grip, Slot, Ticket
from moorage_admission.core.accounting import quota
from moorage_admission.core.accounting.namespace_quotas import holders_group, use_charge
from moorage_admission.core.accounting.usage_windows import Windows
from moorage_admission.core.cluster.allocations import allocation_of, held_by, under_quota
from moorage_admission.core.cluster.disruption_budgets import Covered, budget_key

# An allocation is in the group of each queue above it, under that queue's name, and in some of these.
LEAVING = "leaving"
ANYONE = "anyone"
FUNDED_CHARGE = "funded"
_YEAR_MS = 365 * 86_400_000


def crowd_group(holder: Branch, priority: int, flavor: str) -> str:
    return f"{priority}\t{flavor}\t{holder.name}"


def direct_group(holder: Branch) -> str:
    return f"in\t{holder.name}"


@lru_cache(maxsize=1_024)
def charge_key(slot: Slot) -> str:
    return f"{slot.flavor} {slot.resource}"[-MAX_TEXT:]


def grip_group(branch: Branch, funded: bool, single: bool, direct: bool = False) -> str:
    """Runs under budgets, in a queue alone or below it too, and all of them or only those of one pod."""
    return f"{'f' if funded else 'u'}{'1' * single}{'=' * direct}\t{branch.name}"


def movable_group(holder: Branch, funded: bool) -> str:
    return f"m{'f' if funded else 'u'}\t{holder.name}"


def move_id(uid: str) -> str:
    """Names the allocation that keeps a moving workload's new place."""
    return f"move/{uid[5 - MAX_TEXT :]}"


def ticket_for(workload: Workload, priority: int) -> Ticket:
    spec, status = workload.spec, workload.status
    return Ticket(-priority, status.requeued_at_ms or spec.created_at_ms, status.arrival, spec.uid)


class Account(NamedTuple):
    """What one attempt is charged, and where."""

    branch: Branch
    holder: Branch
    # Includes what no quota covers.
    held: dict[Slot, int]
    priority: int
    leaving: bool
    gpus: int
    protected: bool
    # Whether it is known when its nodes can be had.
    timed: bool
    # Under budgets: how firmly it holds its GPUs, its place in line if it is unfunded, and its running charge.
    grip: Grip | None = None
    ticket: Ticket | None = None
    charge: float = 0.0
    # Its pods under disruption budgets, and whether one of those has just refused its eviction.
    budgets: Covered = ()
    spared: bool = False


def line_of(workload: Workload, tree: Mapping[str, Branch]) -> Branch | None:
    """An attempt stays charged to the quota that admitted it, even if its own queue is moved or deleted."""
    status = workload.status
    branch = tree.get(status.queue)
    if not status.state.holds_nodes or (branch and branch.holder and branch.holder.name == status.quota_queue):
        return branch
    return tree.get(status.quota_queue, branch)


def account_of(workload: Workload, tree: Mapping[str, Branch], windows: Windows) -> Account | None:
    spec, status = workload.spec, workload.status
    leaving = status.state is WorkloadState.STOPPING
    if not status.state.holds_nodes or (leaving and status.stop and status.stop.stuck):
        return None
    branch = line_of(workload, tree)
    if branch is None:
        return None
    holder, held, protected = branch.holder or branch, held_by(workload), status.protected_until_ms > 0
    gpus = {slot.flavor: amount for slot, amount in held.items() if slot.resource == GPU}
    timed = not holder.sliced and (protected or spec.max_exec_ms > 0)
    account = Account(branch, holder, held, status.priority, leaving, sum(gpus.values()), protected, timed)
    if (spec.disruption_budgets or status.spared_until_ms) and status.state is not WorkloadState.CLAIMED:
        covered = tuple(each for each in sorted(spec.disruption_budgets.items()) if each[1])
        account = account._replace(budgets=covered, spared=status.spared_until_ms > 0)
    if not holder.sliced or leaving:
        return account._replace(grip=Grip.LEAVING) if holder.sliced else account
    if status.funding not in (Funding.FUNDED, Funding.FAST) and not protected:
        return account._replace(grip=Grip.UNFUNDED, ticket=ticket_for(workload, status.priority))
    slice_ms = branch.contract.protection_ms(spec) if status.funding is Funding.FAST else branch.contract.min_runtime_ms
    grip = Grip.PROTECTED if protected else Grip.UNPROTECTED
    return account._replace(grip=grip, charge=windows.weighed(gpus) * slice_ms / 2)


def tally_demand(workload: Workload, path: tuple[Branch, ...], sign: int, windows: Windows) -> None:
    spec, status = workload.spec, workload.status
    waiting = 0 if spec.held or status.held or status.usage else spec.gpus
    held = windows.weighed({each.flavor: each.gpus for each in status.usage}) if status.usage else 0
    unfunded = 0 if status.funding in (Funding.FUNDED, Funding.FAST) else held
    for each in path:
        each.demand += sign * waiting
        each.weighed_demand += sign * held
        each.weighed_unfunded += sign * unfunded


def _charge_budget(account: Account, grip: Grip, sign: int) -> None:
    for branch in account.branch.path:
        # A run with no GPU counts as one, so that a grip is listed for as long as any run has it.
        gpus = branch.gripped[grip] = branch.gripped.get(grip, 0) + sign * (account.gpus or 1)
        if not gpus:
            del branch.gripped[grip]
        branch.running_charge = max(0.0, branch.running_charge + sign * account.charge)
    if account.ticket and sign > 0:
        insort(account.branch.unfunded, account.ticket)
    elif account.ticket:
        del account.branch.unfunded[bisect_left(account.branch.unfunded, account.ticket)]


def charge(uid: str, account: Account, sign: int) -> None:
    demand = under_quota(account.held)
    quota.use(account.holder, demand, sign, account.leaving)
    for branch in account.branch.path:
        for slot, amount in demand.items():
            branch.held[slot] = branch.held.get(slot, 0) + sign * amount
    if account.grip:
        _charge_budget(account, account.grip, sign)
    if account.leaving:
        return
    for branch in account.holder.path:
        count = branch.priorities[account.priority] = branch.priorities.get(account.priority, 0) + sign
        if not count:
            del branch.priorities[account.priority]
    crowds = account.holder.crowds
    for flavor in _flavors(account):
        crowd = crowds.get((account.priority, flavor)) or crowds.setdefault((account.priority, flavor), Crowd())
        for slot, amount in demand.items():
            if slot.flavor == flavor:
                crowd.held[slot] = crowd.held.get(slot, 0) + sign * amount
        if sign > 0:
            crowd.members[uid] = None
        elif crowd.members.pop(uid) or not crowd.members:
            del crowds[account.priority, flavor]


def _flavors(account: Account) -> list[str]:
    return _flavors_of(tuple(account.held))


@lru_cache(maxsize=1_024)
def _flavors_of(slots: tuple[Slot, ...]) -> list[str]:
    return sorted({slot.flavor for slot in slots if slot.flavor}) or [""]


def _budget_groups(workload: Workload, account: Account) -> Iterator[str]:
    spec, status, funded = workload.spec, workload.status, account.grip is not Grip.UNFUNDED
    yield grip_group(account.branch, funded, False, direct=True)
    for branch in account.branch.path:
        yield grip_group(branch, funded, False)
        if spec.pods == 1:
            yield grip_group(branch, funded, True)
    whole = all("" not in each.nodes for each in status.assignments)
    if whole and not (spec.once or status.provisioning) and status.state is not WorkloadState.CLAIMED:
        yield movable_group(account.holder, funded)


def _groups(workload: Workload, account: Account) -> Iterator[str]:
    holder = account.holder
    yield from (ANYONE, direct_group(holder), *[branch.name for branch in holder.path])
    for name, _ in account.budgets:
        yield budget_key(name)
    for use in workload.spec.namespace_quotas:
        yield holders_group(use.name)
    if account.leaving:
        yield LEAVING
    elif not (account.protected and workload.status.state is WorkloadState.CLAIMED):
        for flavor in _flavors(account):
            yield crowd_group(holder, account.priority, flavor)
        yield from _budget_groups(workload, account) if account.grip else ()


def described(workload: Workload, account: Account | None) -> Allocation:
    allocation, spec, status = allocation_of(workload), workload.spec, workload.status
    if account is None:
        return allocation
    contract, claimed = account.branch.contract, status.state is WorkloadState.CLAIMED
    charges = {charge_key(slot): amount for slot, amount in account.held.items() if slot.flavor}
    for name, pods in account.budgets:
        charges[budget_key(name)] = pods
    for use in spec.namespace_quotas:
        charges |= {use_charge(use.name, key): amount for key, amount in use.amounts.items()}
    if account.grip in (Grip.PROTECTED, Grip.UNPROTECTED):
        charges[FUNDED_CHARGE] = account.gpus
    # Work under budgets checkpoints on notice, unless it says how it checkpoints instead.
    unsaved = not claimed and (not account.grip or status.checkpoint_at_ms or spec.checkpoint_interval_ms)
    return replace(
        allocation,
        groups=tuple(_groups(workload, account)),
        charges=charges,
        evictable_at_ms=max(status.spared_until_ms, 0 if account.leaving else status.protected_until_ms),
        ends_at_ms=status.admitted_at_ms + spec.max_exec_ms - status.executed_ms
        if spec.max_exec_ms and not claimed
        else 0,
        # A claim has done no work yet.
        restart_cost_ms=1 if claimed else min(contract.restart_cost_ms, _YEAR_MS),
        saved_at_ms=max(status.admitted_at_ms, status.checkpoint_at_ms) if unsaved else 0,
        unsaved_cap_ms=min(contract.unsaved_cap_ms, _YEAR_MS, spec.checkpoint_interval_ms or _YEAR_MS),
        leaving=account.leaving,
    )


def new_place(workload: Workload) -> Allocation | None:
    status = workload.status
    if not status.moving_to:
        return None
    moved = allocation_of(replace(workload, status=replace(status, assignments=status.moving_to)))
    return replace(moved, id=move_id(workload.spec.uid))
