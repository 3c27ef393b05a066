"""How sibling queues divide their parent's GPU time."""

from collections.abc import Sequence

from moorage.model.config import Budget


def parts_of(budgets: Sequence[Budget]) -> list[float]:
    """Each from 0 to 1. Percentages that pass 100 are scaled down, and weights divide what they leave."""
    percent, weight = sum(each.percent for each in budgets), sum(each.weight for each in budgets)
    return [
        each.percent / max(100, percent) + (max(0, 1 - percent / 100) * each.weight / weight if weight else 0)
        for each in budgets
    ]
