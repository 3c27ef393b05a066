"""The queues' scores as they would move in one possible future."""

from dataclasses import dataclass
from itertools import pairwise, product
from math import inf
from operator import add

from moorage.model.config import Sharing
from moorage.store.queue_tree import QueueNode
from moorage_admission.core.accounting.usage_windows import Series
from moorage_admission.core.forecast.budget_periods import BudgetPeriod
from moorage_admission.core.state.state import State

# Past use leaves the window in so many straight stretches.
_STRETCHES = 28
_NOTHING = [0.0] * (_STRETCHES + 1)


class PastUse:
    """What is left of each queue's GPU time up to now, at times to come. It moves the state's windows forward."""

    def __init__(self, state: State) -> None:
        windows, now_ms = state.usage.windows, state.now_ms
        self.stretch_ms = windows.span_ms / _STRETCHES
        times = [now_ms + round(step * self.stretch_ms) for step in range(_STRETCHES + 1)]
        self._left: dict[tuple[Series, QueueNode], list[float]] = {}
        for series, queue in product((Series.USED, Series.UNFUNDED), state.tree.values()):
            for name in queue.names:
                if held := windows.held(series, name):
                    windows.add(series, name, {"": -held}, now_ms, now_ms)
            if windows.total_of(series, queue.names, now_ms):
                own = [windows.total_of(series, queue.names, at_ms) for at_ms in times]
                # Unfunded time is stored for whole subtrees, and funded time for each queue alone.
                for each in queue.path if series is Series.USED else (queue,):
                    self._left[series, each] = list(map(add, self.left(series, each), own))

    def left(self, series: Series, queue: QueueNode) -> list[float]:
        """At the start of each stretch."""
        return self._left.get((series, queue), _NOTHING)


@dataclass(slots=True)
class _Meter:
    """GPU-milliseconds: those before now, and those since."""

    past: list[float]
    stretch_ms: float
    gpus: float = 0.0
    offset: float = 0.0

    def hold(self, gpus: float, at_ms: float) -> None:
        self.gpus += gpus
        self.offset -= gpus * at_ms

    def read(self, at_ms: float) -> float:
        stretch, part = divmod(at_ms / self.stretch_ms, 1)
        total = self.offset + self.gpus * at_ms
        if stretch < _STRETCHES:
            before = self.past[int(stretch)]
            return total + before + (self.past[int(stretch) + 1] - before) * part
        return total


@dataclass(slots=True, eq=False)
class Account:
    queue: QueueNode
    fraction: float
    funded: _Meter
    unfunded: _Meter
    running_charge: float = 0.0

    def score(self, at_ms: float) -> float:
        return (self.funded.read(at_ms) + self.running_charge) / self.fraction if self.fraction else inf

    def backfill_score(self, at_ms: float) -> float:
        return self.score(at_ms) + self.unfunded.read(at_ms) / self.fraction if self.fraction else inf


class Scores:
    """Queues that are ordered by usage are treated as budgets with their weights."""

    def __init__(self, past: PastUse, budgets: BudgetPeriod) -> None:
        self._past, self.budgets = past, budgets
        self._accounts: dict[QueueNode, Account] = {}

    def change_budgets(self, budgets: BudgetPeriod) -> None:
        self.budgets = budgets
        for account in self._accounts.values():
            account.fraction = self._fraction(account.queue)

    def _fraction(self, queue: QueueNode) -> float:
        by_budget = queue.parent and queue.parent.sharing is Sharing.BUDGET
        return self.budgets.fractions[queue] if by_budget else queue.weight

    def _account(self, queue: QueueNode) -> Account:
        if queue not in self._accounts:
            meters = (
                _Meter(self._past.left(each, queue), self._past.stretch_ms) for each in (Series.USED, Series.UNFUNDED)
            )
            self._accounts[queue] = Account(queue, self._fraction(queue), next(meters), next(meters))
        return self._accounts[queue]

    def path_of(self, leaf: QueueNode) -> list[Account]:
        """From the root down, the accounts that are compared with their siblings'."""
        within = [each for each in reversed(leaf.path) if each.quota_queue is leaf.quota_queue]
        shared = (Sharing.BUDGET, Sharing.USAGE)
        return [self._account(child) for parent, child in pairwise(within) if parent.sharing in shared]
