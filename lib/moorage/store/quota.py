"""The arithmetic of borrowing and lending, and of dominant shares."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from math import inf
from typing import NamedTuple

from moorage.store.queue_tree import Demand, FlavorResource, QueueNode


class Shortage(NamedTuple):
    """A queue that would go above `limit` if `amount` more reached it."""

    queue: QueueNode
    flavor_resource: FlavorResource
    amount: int
    excess: int
    limit: int


def _beyond(private: int, before: int, change: int) -> int:
    return max(0, before + change - private) - max(0, before - private)


def reaching(
    quota_queue: QueueNode, flavor_resource: FlavorResource, amount: int, staying: bool = False
) -> Iterator[tuple[QueueNode, int]]:
    """How much of a change in use reaches each queue on the way up. Private quota absorbs it first."""
    for queue in quota_queue.path:
        private = queue.private.get(flavor_resource)
        before = (queue.usage.staying if staying else queue.usage.used).get(flavor_resource, 0) if private else 0
        yield queue, amount
        if private and not (amount := _beyond(private, before, amount)):
            return


def shortages(quota_queue: QueueNode, demand: Demand, deferring: bool = False) -> Iterator[Shortage]:
    """With `deferring`, what is kept for reservations counts as used."""
    for wanted, asked in demand.items():
        for queue, amount in reaching(quota_queue, wanted, asked):
            if wanted in queue.ceiling:
                reserved = queue.usage.reserved.get(wanted, 0) if deferring else 0
                if (excess := queue.usage.used.get(wanted, 0) + reserved + amount - queue.ceiling[wanted]) > 0:
                    yield Shortage(queue, wanted, amount, excess, queue.ceiling[wanted])


def available(quota_queue: QueueNode, wanted: FlavorResource) -> int:
    """From the root down: a queue can get its unused private quota and what its parent can get, up to its ceiling."""
    free: int | None = None
    for queue in reversed(quota_queue.path):
        used, private = queue.usage.used.get(wanted, 0), queue.private.get(wanted, 0)
        limits = [] if free is None else [max(0, private - used) + max(0, free)]
        free = min([*limits, queue.ceiling[wanted] - used] if wanted in queue.ceiling else limits, default=0)
    return max(0, free or 0)


def could_ever_hold(quota_queue: QueueNode, demand: Demand) -> bool:
    return all(amount <= quota_queue.potential[wanted] for wanted, amount in demand.items())


def height(quota_queue: QueueNode, demand: Demand) -> int:
    """How far up the tree the demand must go for a queue whose quota holds it. 0 means that it borrows nothing."""
    highest = 0
    for flavor_resource, asked in demand.items():
        steps = 0
        for queue, amount in reaching(quota_queue, flavor_resource, asked, staying=True):
            if queue.usage.staying.get(flavor_resource, 0) + amount <= queue.quota.get(flavor_resource, 0):
                break
            steps += 1
        highest = max(highest, steps)
    return highest


def borrowed(queue: QueueNode, more: Demand | None = None) -> dict[str, int]:
    """By resource, over all flavors."""
    total: dict[str, int] = {}
    staying = queue.usage.staying
    if more:
        staying = {each: staying.get(each, 0) + more.get(each, 0) for each in staying.keys() | more.keys()}
    for flavor_resource, amount in staying.items():
        if (over := amount - queue.quota.get(flavor_resource, 0)) > 0:
            total[flavor_resource.resource] = total.get(flavor_resource.resource, 0) + over
    return total


def share(queue: QueueNode, more: Demand | None = None) -> float:
    """The largest part that it borrows of what there is to borrow of a resource, divided by its weight."""
    if not (amounts := borrowed(queue, more)):
        return 0.0
    parts = [amount / (queue.lendable.get(resource) or 1) for resource, amount in amounts.items()]
    return max(parts) / queue.weight if queue.weight else inf


def top_share(queue: QueueNode) -> float:
    """The highest share among its children."""
    if queue.usage.top_share is None:
        queue.usage.top_share = max([child.share for child in queue.usage.borrowers], default=[0.0])[0]
    return queue.usage.top_share


def reserve(amounts: Iterable[tuple[QueueNode, FlavorResource, int]], sign: int) -> None:
    """Keeps quota from the queues that borrow, or gives it back to them."""
    for queue, flavor_resource, amount in amounts:
        queue.usage.reserved[flavor_resource] = queue.usage.reserved.get(flavor_resource, 0) + sign * amount


def above_own_quota_firmly(queue: QueueNode, demand: Demand) -> Iterator[tuple[FlavorResource, int]]:
    """What it would still borrow once its own workloads had shrunk to their minimums."""
    for wanted, excess in above_own_quota(queue, demand):
        if (excess := excess - queue.usage.extra.get(wanted, 0) - queue.usage.extra_elsewhere.get(wanted, 0)) > 0:
            yield wanted, excess


def use(quota_queue: QueueNode, demand: Demand, sign: int, leaving: bool = False) -> None:
    for flavor_resource, asked in demand.items():
        used = staying = sign * asked
        for queue in quota_queue.path:
            private, before = queue.private.get(flavor_resource), queue.usage.used.get(flavor_resource, 0)
            queue.usage.used[flavor_resource] = before + used
            used = _beyond(private, before, used) if private else used
            if not leaving:
                before = queue.usage.staying.get(flavor_resource, 0)
                queue.usage.staying[flavor_resource] = before + staying
                staying = _beyond(private, before, staying) if private else staying
    for queue, parent in () if leaving else pairwise(quota_queue.path):
        _update_share(queue, parent)


def _update_share(queue: QueueNode, parent: QueueNode) -> None:
    had, queue.share[0] = queue.share[0], share(queue)
    if queue.share[0]:
        parent.usage.borrowers[queue] = None
    else:
        parent.usage.borrowers.pop(queue, None)
    if parent.usage.top_share is not None and max(had, queue.share[0]) >= parent.usage.top_share:
        parent.usage.top_share = None


def follow_edit(private_before: Mapping[QueueNode, Demand]) -> None:
    """Corrects the use and the shares of queues after an edit, given the private quota that each had."""
    queues = sorted(private_before, key=lambda each: len(each.path))
    for queue in queues:
        before, usage = private_before[queue], queue.usage
        for what in before.keys() | queue.private.keys() if queue.parent and before != queue.private else ():
            old, new = before.get(what, 0), queue.private.get(what, 0)
            used, staying = (
                max(0, n - new) - max(0, n - old) for n in (usage.used.get(what, 0), usage.staying.get(what, 0))
            )
            use(queue.path[1], {what: staying}, +1)
            use(queue.path[1], {what: used - staying}, +1, leaving=True)
    for queue in queues:
        if queue.parent and queue.usage.staying:
            _update_share(queue, queue.parent)


def above_own_quota(queue: QueueNode, demand: Demand) -> Iterator[tuple[FlavorResource, int]]:
    """What it would borrow with this much more. Runs that are leaving count."""
    for wanted, amount in demand.items():
        if (excess := queue.usage.used.get(wanted, 0) + amount - queue.quota[wanted]) > 0:
            yield wanted, excess
