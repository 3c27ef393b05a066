"""The figures by queue that the metrics report."""

from collections import Counter
from collections.abc import Collection
from heapq import nsmallest
from typing import NamedTuple

from moorage.model.accelerators import MILLI_PER_GPU
from moorage.model.admission import BudgetStatus
from moorage.model.config import Quota
from moorage.store.queue_tree import FlavorResource, QueueNode
from moorage_admission.core.queries.views import budget_view
from moorage_admission.core.state.state import State


class QueueFigures(NamedTuple):
    """They include the queues below it."""

    name: str
    parent: str
    waiting: int
    admitted: int
    held_gpus: float
    budget: BudgetStatus | None


class ResourceFigures(NamedTuple):
    flavor: str
    quota: Quota
    # With and without what claims hold.
    reserved: int
    used: int


class QuotaQueueFigures(NamedTuple):
    name: str
    parent: str
    is_active: bool
    # The waiting workloads that have not been tried and set aside, and the rest.
    in_line: int
    inadmissible: int
    # With and without claims.
    reserving: int
    admitted: int
    resources: list[ResourceFigures]


def chosen_queues(state: State, before: Collection[str], at_most: int) -> set[str]:
    """Those chosen before stay, so that no series comes and goes. Quota queues come next, and then the tree's top."""
    kept = {name for name in before if name in state.tree}
    others = (each for each in state.tree.values() if each.name not in kept)
    best = nsmallest(at_most - len(kept), others, lambda q: (q.quota_queue is not q, len(q.path), q.name))
    return kept.union(each.name for each in best)


def _held_milli_gpus(state: State) -> Counter[QueueNode]:
    """The queues' own totals are of quota, which a tree without any does not have."""
    by_leaf, held = Counter[QueueNode](), Counter[QueueNode]()
    for account in state.usage.accounts.values():
        by_leaf[account.queue] += account.milli_gpus + account.extra_milli_gpus
    for leaf, milli_gpus in by_leaf.items():
        held.update(dict.fromkeys(leaf.path, milli_gpus))
    return held


def queue_figures(state: State, names: Collection[str]) -> list[QueueFigures]:
    held, figures = _held_milli_gpus(state), []
    for queue in (state.tree[name] for name in sorted(names)):
        usage, quota_queue, gpus = queue.usage, queue.quota_queue, held[queue] / MILLI_PER_GPU
        budget = budget_view(state, queue, quota_queue) if quota_queue and quota_queue.has_budgets else None
        figures.append(QueueFigures(queue.name, queue.config.parent, usage.pending, usage.admitted, gpus, budget))
    return figures


def _in_line(state: State, queue: QueueNode) -> int:
    """Under strict order nothing is set aside, since all wait for the first."""
    backlog = state.backlog
    entries = (each for each in backlog.entries_of(queue) if not each.route_index)
    return sum(len(each.equivalents.members) for each in entries if queue.config.strict_fifo or backlog.is_open(each))


def _quota_queue_figures(
    state: State, queue: QueueNode, claims: int, claimed: Counter[FlavorResource]
) -> QuotaQueueFigures:
    # A quota queue below this one has figures of its own.
    nested = [child for each in queue.subtree() for child in each.children if child.quota_queue is not queue]
    pending = queue.usage.pending - sum(each.usage.pending for each in nested)
    reserving = queue.usage.admitted - sum(each.usage.admitted for each in nested)
    resources = []
    for flavor, quota in queue.config.quotas():
        what = FlavorResource(flavor, quota.resource)
        held = queue.usage.held.get(what, 0) - sum(each.usage.held.get(what, 0) for each in nested)
        resources.append(ResourceFigures(flavor, quota, held, held - claimed[what]))
    in_line = min(pending, _in_line(state, queue))
    return QuotaQueueFigures(
        name=queue.name,
        parent=queue.config.parent,
        is_active=not queue.inactive,
        in_line=in_line,
        inadmissible=pending - in_line,
        reserving=reserving,
        admitted=reserving - claims,
        resources=resources,
    )


def quota_queue_figures(state: State) -> list[QuotaQueueFigures]:
    claims, claimed = Counter[QueueNode](), dict[QueueNode, Counter[FlavorResource]]()
    for account in filter(None, map(state.usage.accounts.get, state.claims)):
        claims[account.quota_queue] += 1
        claimed.setdefault(account.quota_queue, Counter()).update(account.held)
    queues = (each for each in state.tree.values() if each.quota_queue is each and each.config.kind != "Cohort")
    return [_quota_queue_figures(state, each, claims[each], claimed.get(each, Counter())) for each in queues]
