"""How the GPUs that no minimum needs are shared among the workloads that can grow.

Queues even out what they borrow, by their weights. Inside a quota queue, its queues even out their extra GPUs by their
budgets. Inside one queue, higher priority goes first, and equals even out.
"""

from moorage.model.accelerators import Accelerators
from moorage.store.queue_tree import FlavorResource, QueueNode
from moorage_admission.core.accounting.accounts import Account


def _borrowed(queue: QueueNode, wanted: FlavorResource, accelerators: Accelerators) -> int:
    """In thousandths of a GPU, and below zero while it has quota left. Without quota, every extra pod is borrowed."""
    if wanted not in queue.quota:
        return queue.usage.extra_milli_gpus
    return (queue.usage.used.get(wanted, 0) - queue.quota[wanted]) * accelerators.worth(wanted.resource)


def _weight_in_its_quota_queue(account: Account) -> float:
    return account.queue.fraction if account.quota_queue.has_budgets else 1


def _to_even_out(mine: float, my_weight: float, theirs: float, their_weight: float) -> int:
    weights = my_weight + their_weight
    return int((theirs * my_weight - mine * their_weight) / weights) if weights else int((theirs - mine) / 2)


def order_key(account: Account, wanted: FlavorResource | None, accelerators: Accelerators) -> tuple[float, ...]:
    """The lowest grows first."""
    borrowed = max(0, _borrowed(account.quota_queue, wanted, accelerators)) if wanted else 0
    levels = (
        (borrowed, account.quota_queue.weight),
        (account.queue.usage.extra_milli_gpus, _weight_in_its_quota_queue(account)),
    )
    shares = (held / weight if weight else float("inf") for held, weight in levels)
    return *shares, -account.priority, account.extra_milli_gpus


def owed_by(theirs: Account, mine: Account, wanted: FlavorResource, accelerators: Accelerators) -> int:
    """The thousandths of a GPU that one run should give up so that another can grow."""
    if mine.quota_queue is not theirs.quota_queue:
        own, other = (_borrowed(each.quota_queue, wanted, accelerators) for each in (mine, theirs))
        even = _to_even_out(own, mine.quota_queue.weight, other, theirs.quota_queue.weight)
        owed = min(other, max(-own, even))
    elif mine.queue is not theirs.queue:
        own, other = (each.queue.usage.extra_milli_gpus for each in (mine, theirs))
        owed = _to_even_out(own, _weight_in_its_quota_queue(mine), other, _weight_in_its_quota_queue(theirs))
    elif mine.priority != theirs.priority:
        owed = theirs.extra_milli_gpus if mine.priority > theirs.priority else 0
    else:
        owed = _to_even_out(mine.extra_milli_gpus, 1, theirs.extra_milli_gpus, 1)
    return max(0, min(owed, theirs.extra_milli_gpus))
