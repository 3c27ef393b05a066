"""The tree of budgets, each against its use, and the quotas of the queues that have no budgets."""

from typing import NamedTuple

from moorage.model.accelerators import MILLI_PER_GPU
from moorage.model.admission import BudgetStatus, QueueStatus
from moorage.model.config import ScheduledBudget
from moorage_console.trees import Tree
from moorage_console.visits import Page, Visit

# The tree is shown as deep as fits in this many rows, and always one level deep.
_ROWS, _MOST_LEVELS = 80, 30


class Row(NamedTuple):
    depth: int
    status: QueueStatus
    budget: BudgetStatus
    has_children: bool
    may_divide: bool

    @property
    def budget_gpu_ms(self) -> float:
        return self.budget.gpus * self.budget.window_ms

    @property
    def delivered(self) -> float | None:
        got, owed = self.budget.used_gpu_ms + self.budget.unfunded_gpu_ms, self.budget.owed_gpu_ms
        return min(1.0, got / owed) if owed else None

    def width(self, gpu_ms: float) -> str:
        """As a part of its bar."""
        whole = max(self.budget_gpu_ms, self.budget.used_gpu_ms + self.budget.unfunded_gpu_ms, 1)
        return f"{gpu_ms / whole:.1%}"


class Quota(NamedTuple):
    status: QueueStatus
    # In GPUs.
    nominal: float
    used: float
    borrowed: float


def _quota(status: QueueStatus) -> Quota:
    worths = {each.resource: each.worth_milli_gpus / MILLI_PER_GPU for each in status.usage}
    return Quota(
        status,
        sum(quota.nominal * worths.get(quota.resource, 0) for _, quota in status.queue.quotas()),
        sum(each.used * worths[each.resource] for each in status.usage),
        sum(each.borrowed * worths[each.resource] for each in status.usage),
    )


def _scheduled(tree: Tree, top: QueueStatus | None) -> list[tuple[str, ScheduledBudget]]:
    """Each after its queue's name, earliest first. Queues too deep to have a row count too."""
    found = [
        (each.queue.name, change)
        for each in tree.by_name.values()
        if each.budget and each.budget.change and (not top or top in tree.path(each))
        for change in each.budget.change.scheduled
    ]
    return sorted(found, key=lambda pair: pair[1].starts_at_ms)


def _is_simulated(visit: Visit, window_ms: int) -> bool:
    return any(each.simulated_ms for each in visit.ledger.samples(start_at_ms=max(0, visit.now_ms - window_ms)))


def budgets(visit: Visit) -> Page:
    tree = Tree(visit.admission.queues())
    name = visit.get("queue")
    if name and name not in tree.by_name:
        # Workloads keep the name of a queue that has been deleted, and link to it.
        return Page("former_queue", {"name": name}, 404)
    top = tree.by_name[name] if name else None
    tops, levels = [top] if top else tree.pools(), 1
    while levels < _MOST_LEVELS and len(list(tree.walk(tops, levels + 1))) <= _ROWS:
        levels += 1
    rows = [
        Row(depth, each, each.budget, bool(tree.sharers(each)), tree.may_divide(visit.caller, each))
        for depth, each in tree.walk(tops, levels)
        if each.budget
    ]
    shown = [top] if top else tree.by_name.values()
    values = {
        "rows": rows,
        "scheduled": _scheduled(tree, top),
        "pools": {each.queue.name for each in tree.pools()},
        "quotas": [_quota(each) for each in shown if not each.budget and (top or each.queue.resource_groups)],
        "path": tree.path(top) if top else [],
        "simulated": bool(rows) and _is_simulated(visit, rows[0].budget.window_ms),
        "saved": bool(top and top.budgets_version and visit.get("saved") == top.budgets_version),
    }
    return Page("budgets", values)
