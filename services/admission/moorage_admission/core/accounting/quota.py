"""The arithmetic of borrowing and lending, and of dominant shares."""

from collections.abc import Iterator
from itertools import pairwise
from math import inf
from typing import NamedTuple

from moorage.store.queue_tree import Branch, Demand, Slot


class Shortage(NamedTuple):
    """A queue that would go above its ceiling if `amount` more reached it."""

    branch: Branch
    slot: Slot
    amount: int
    excess: int


def _beyond(private: int, before: int, change: int) -> int:
    return max(0, before + change - private) - max(0, before - private)


def reaching(holder: Branch, slot: Slot, amount: int, staying: bool = False) -> Iterator[tuple[Branch, int]]:
    """How much of a change in use reaches each queue on the way up. Private quota absorbs it first."""
    for branch in holder.path:
        private = branch.private.get(slot)
        before = (branch.staying if staying else branch.used).get(slot, 0) if private else 0
        yield branch, amount
        if private and not (amount := _beyond(private, before, amount)):
            return


def shortages(holder: Branch, demand: Demand, deferring: bool = False) -> Iterator[Shortage]:
    """With `deferring`, what is kept for reservations counts as used."""
    for slot, asked in demand.items():
        for branch, amount in reaching(holder, slot, asked):
            if slot in branch.ceiling:
                kept = branch.kept.get(slot, 0) if deferring else 0
                if (excess := branch.used.get(slot, 0) + kept + amount - branch.ceiling[slot]) > 0:
                    yield Shortage(branch, slot, amount, excess)


def available(holder: Branch, slot: Slot) -> int:
    free: int | None = None
    for branch in reversed(holder.path):
        used, private = branch.used.get(slot, 0), branch.private.get(slot, 0)
        limits = [] if free is None else [max(0, private - used) + max(0, free)]
        free = min([*limits, branch.ceiling[slot] - used] if slot in branch.ceiling else limits, default=0)
    return max(0, free or 0)


def height(holder: Branch, demand: Demand) -> int:
    """How far up the tree the demand must go for a queue whose quota holds it. 0 means that it borrows nothing."""
    highest = 0
    for slot, asked in demand.items():
        steps = 0
        for branch, amount in reaching(holder, slot, asked, staying=True):
            if branch.staying.get(slot, 0) + amount <= branch.quota.get(slot, 0):
                break
            steps += 1
        highest = max(highest, steps)
    return highest


def borrowed(branch: Branch, more: Demand | None = None) -> dict[str, int]:
    """By resource, over all flavors."""
    total: dict[str, int] = {}
    for slot in branch.staying.keys() | more.keys() if more else branch.staying:
        over = branch.staying.get(slot, 0) + (more.get(slot, 0) if more else 0) - branch.quota.get(slot, 0)
        if over > 0:
            total[slot.resource] = total.get(slot.resource, 0) + over
    return total


def share(branch: Branch, more: Demand | None = None) -> float:
    """The largest part that it borrows of what there is to borrow of a resource, divided by its weight."""
    if not (amounts := borrowed(branch, more)):
        return 0.0
    parts = [amount / (branch.lendable.get(resource) or 1) for resource, amount in amounts.items()]
    return max(parts) / branch.weight if branch.weight else inf


def top_share(branch: Branch) -> float:
    """The highest share among its children."""
    if branch.top_share is None:
        branch.top_share = max([child.share for child in branch.borrowers], default=[0.0])[0]
    return branch.top_share


def use(holder: Branch, demand: Demand, sign: int, leaving: bool = False) -> None:
    for slot, asked in demand.items():
        used = staying = sign * asked
        for branch in holder.path:
            private, before = branch.private.get(slot), branch.used.get(slot, 0)
            branch.used[slot] = before + used
            used = _beyond(private, before, used) if private else used
            if not leaving:
                before = branch.staying.get(slot, 0)
                branch.staying[slot] = before + staying
                staying = _beyond(private, before, staying) if private else staying
    for branch, parent in () if leaving else pairwise(holder.path):
        had, branch.share[0] = branch.share[0], share(branch)
        if branch.share[0]:
            parent.borrowers[branch] = None
        else:
            parent.borrowers.pop(branch, None)
        if parent.top_share is not None and max(had, branch.share[0]) >= parent.top_share:
            parent.top_share = None
