"""Finds the funded starts that come next and simply fit, in the order in which they would be made one at a time."""

from collections.abc import Iterable, Iterator
from heapq import heapify, heappop, heapreplace
from itertools import islice

from moorage.store.queue_tree import QueueNode
from moorage_admission.core.planning import planner
from moorage_admission.core.planning.nomination import Nomination
from moorage_admission.core.policy.budget import budget_scores
from moorage_admission.core.policy.budget.budget_policy import BudgetPolicy
from moorage_admission.core.queue.backlog import Line
from moorage_admission.core.state.state import State

# The leaf's scores from the root down, the age and the uid of its first workload, and its name.
LeafOrder = tuple[list[list[float]], int, int, str, str]


def _order(leaf: QueueNode, line: Line | None) -> LeafOrder | None:
    """Equal scores go by age, as priority counts only inside a queue. None if it has nothing to fund."""
    unfunded, first = leaf.usage.unfunded, line.heads[0].order_key if line else None
    if unfunded and (first is None or unfunded[0] < first):
        first = unfunded[0]
    return (leaf.local_order, first.queued_at_ms, first.arrival, first.uid, leaf.name) if first else None


def with_work(state: State, quota_queue: QueueNode, leaves: Iterable[QueueNode]) -> list[tuple[LeafOrder, QueueNode]]:
    lines = state.backlog.everyone.lines.get(quota_queue, {})
    return [(order, leaf) for leaf in leaves if (order := _order(leaf, lines.get(leaf)))]


def _lowest_first(state: State, leaves: Iterable[tuple[LeafOrder, QueueNode]]) -> Iterator[QueueNode]:
    """Yields the first leaf again and again, while the caller raises the scores on its path.

    The scores that siblings share are the same objects, so a heap of siblings stays in order when those change.
    """
    by_parent: dict[QueueNode | None, list[tuple[LeafOrder, QueueNode]]] = {}
    for order, leaf in leaves:
        by_parent.setdefault(leaf.parent, []).append((order, leaf))
    heaps = list(by_parent.values())
    for heap in heaps:
        heapify(heap)
    while heaps:
        heap = min(heaps, key=lambda each: each[0][0])
        yield (leaf := heap[0][1])
        if key := _order(leaf, state.backlog.line_of(leaf)):
            heapreplace(heap, (key, leaf))
        elif heappop(heap) and not heap:
            heaps.remove(heap)


def next_plain_starts(
    policy: BudgetPolicy, leaves: Iterable[tuple[LeafOrder, QueueNode]], at_most: int
) -> list[Nomination]:
    """It ends at the first leaf that needs more thought. The scores must be fresh, and it leaves them so."""
    state, batch, milli_gpus = policy.state, list[Nomination](), 0
    charges_before: dict[QueueNode, float] = {}
    for leaf in islice(_lowest_first(state, leaves), at_most):
        nomination = None if leaf.usage.unfunded else policy.plain_funded_start(leaf, milli_gpus)
        if not nomination or planner.changes_what_follows(state, nomination):
            break
        if len(nomination.entry.equivalents.entries) > 1:
            # Its start would change the order of its other queues too.
            break
        batch.append(nomination)
        milli_gpus += nomination.option.milli_gpus
        state.backlog.remove(nomination.order_key.uid)
        state.assume(nomination.entry, nomination.option, +1)
        charge = state.usage.windows.weighed(nomination.option.gpus_by_flavor) * leaf.run_terms.min_runtime_ms / 2
        for queue in leaf.path:
            charges_before.setdefault(queue, queue.usage.running_charge)
            budget_scores.set_running_charge(state, queue, queue.usage.running_charge + charge)
    for nomination in batch:
        state.assume(nomination.entry, nomination.option, -1)
        state.backlog.add(nomination.entry.equivalents, nomination.order_key)
    for queue, charge in charges_before.items():
        budget_scores.set_running_charge(state, queue, charge)
    return batch
