"""Charges attempts to the queue tree, and describes them to placement in the terms that preemption uses."""

from collections.abc import Mapping
from typing import NamedTuple

from moorage.model.placement import Allocation
from moorage.model.value import replace
from moorage.model.workload import Workload, WorkloadState
from moorage_admission.core import quota
from moorage_admission.core.holdings import allocation_of, held_by, under_quota
from moorage_admission.core.tree import Branch, Crowd, Slot

# An allocation is in the group of each queue above it, under that queue's name, and in some of these.
LEAVING = "leaving"


def crowd_group(holder: Branch, priority: int, flavor: str) -> str:
    return f"{priority}\t{flavor}\t{holder.name}"


def direct_group(holder: Branch) -> str:
    return f"in\t{holder.name}"


def charge_key(slot: Slot) -> str:
    return f"{slot.flavor} {slot.resource}"


class Account(NamedTuple):
    """What one attempt is charged, and where."""

    branch: Branch
    holder: Branch
    # Includes what no quota covers.
    held: dict[Slot, int]
    priority: int
    leaving: bool


def line_of(workload: Workload, tree: Mapping[str, Branch]) -> Branch | None:
    """An attempt stays charged to the quota that admitted it, even if its own queue is moved or deleted."""
    status = workload.status
    branch = tree.get(status.queue)
    if not status.state.holds_nodes or (branch and branch.holder and branch.holder.name == status.quota_queue):
        return branch
    return tree.get(status.quota_queue, branch)


def account_of(workload: Workload, tree: Mapping[str, Branch]) -> Account | None:
    status = workload.status
    leaving = status.state is WorkloadState.STOPPING
    if not status.state.holds_nodes or (leaving and status.stop and status.stop.stuck):
        return None
    branch = line_of(workload, tree)
    return Account(branch, branch.holder or branch, held_by(workload), status.priority, leaving) if branch else None


def charge(uid: str, account: Account, sign: int) -> None:
    demand = under_quota(account.held)
    quota.use(account.holder, demand, sign, account.leaving)
    for branch in account.branch.path:
        for slot, amount in demand.items():
            branch.held[slot] = branch.held.get(slot, 0) + sign * amount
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
    return sorted({slot.flavor for slot in account.held if slot.flavor}) or [""]


def described(workload: Workload, account: Account | None) -> Allocation:
    allocation, status = allocation_of(workload), workload.status
    if account is None:
        return allocation
    holder = account.holder
    own = [LEAVING] if account.leaving else [crowd_group(holder, account.priority, each) for each in _flavors(account)]
    claimed = status.state is WorkloadState.CLAIMED
    return replace(
        allocation,
        groups=(*own, direct_group(holder), *(branch.name for branch in holder.path)),
        charges={charge_key(slot): amount for slot, amount in account.held.items() if slot.flavor},
        # A claim has done no work yet.
        restart_cost_ms=int(claimed),
        saved_at_ms=0 if claimed else status.admitted_at_ms,
        leaving=account.leaving,
    )
