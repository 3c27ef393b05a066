"""The queues' budgets, now and after each change that is scheduled or expires."""

from math import inf
from typing import NamedTuple

from moorage.model.config import Config, in_force, ref_of
from moorage.store.queue_tree import QueueNode, build_tree
from moorage_admission.core.state.state import State

# Each costs a new tree, so only the nearest changes are foreseen.
_MOST_CHANGES = 16


class BudgetPeriod(NamedTuple):
    # In milliseconds from now.
    end_ms: float
    fractions: dict[QueueNode, float]
    # The queues whose work can start funded.
    funded: frozenset[QueueNode]


def _period(tree: dict[str, QueueNode], then: dict[str, QueueNode], end_ms: float) -> BudgetPeriod:
    """Whether a quota is shared by budget at all is taken to stay as it is."""
    alike = {
        queue: then[name] if _has_budgets(then[name]) and _has_budgets(queue) else queue for name, queue in tree.items()
    }
    fractions = {queue: later.fraction for queue, later in alike.items()}
    return BudgetPeriod(end_ms, fractions, frozenset(queue for queue, later in alike.items() if later.funded))


def _has_budgets(queue: QueueNode) -> bool:
    return bool(queue.quota_queue and queue.quota_queue.has_budgets)


def budget_periods(state: State) -> list[BudgetPeriod]:
    """In order. The last has no end."""
    catalog, then, periods = state.catalog.after(Config(), ()), state.tree, list[BudgetPeriod]()
    while len(periods) < _MOST_CHANGES:
        changes = [each for each in catalog.budget_changes.values() if each.next_change_ms]
        if not changes:
            break
        at_ms = min(each.next_change_ms for each in changes)
        periods.append(_period(state.tree, then, max(0, at_ms - state.now_ms)))
        for each in changes:
            catalog.set(ref_of(each), in_force(each, at_ms))
        then = build_tree(catalog)
    return [*periods, _period(state.tree, then, inf)]
