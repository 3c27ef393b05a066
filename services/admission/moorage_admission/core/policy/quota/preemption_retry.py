"""Wakes parked queue entries that could now evict.

What makes an eviction possible can happen anywhere in a cohort, so no queueing hint can watch for it. A queue's own
entries are checked whenever work leaves it. All are checked after any change, with a pause that grows with the cost.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from operator import ge

from moorage.model.config import Reach
from moorage.store.queue_tree import Demand, QueueNode
from moorage_admission.core.planning.exclusions import with_exclusions
from moorage_admission.core.planning.nominate import behind
from moorage_admission.core.planning.refusal_cache import RefusalCache
from moorage_admission.core.policy.quota.preemption import preemption_strategies
from moorage_admission.core.queue.backlog import QueueEntry
from moorage_admission.core.state.state import State

# Each is about fifty times what a check takes, for an entry that quota rules out and one that goes to placement.
_PAUSE_MS_PER_ENTRY = 4
_PAUSE_MS_PER_SOLVE = 50
# A small backlog is checked with no pause at all.
_FREE_MS = 400


def _most_rights_first(entry: QueueEntry) -> tuple[int, int]:
    return entry.first.minus_priority, entry.options[0].milli_gpus


def _asks_as_much(demand: Demand, others: list[Demand]) -> bool:
    for other in others:
        if other.keys() == demand.keys() and all(map(ge, map(demand.__getitem__, other), other.values())):
            return True
    return False


class PreemptionRetry:
    def __init__(self, state: State, refusals: RefusalCache) -> None:
        self._state, self._refusals = state, refusals
        self._changes = 0
        self._not_before_ms = 0

    @property
    def due_at_ms(self) -> int | None:
        state = self._state
        return self._not_before_ms if state.fleet.changes != self._changes and state.backlog.may_preempt else None

    def _able(self, quota_queue: QueueNode) -> Iterator[QueueEntry]:
        """Where quota rules out every eviction, it does so for a lower priority and a larger demand too."""
        state, hopeless = self._state, list[Demand]()
        goes_by_age = quota_queue.config.preemption.within is Reach.LOWER_OR_NEWER
        for entry in sorted(state.backlog.may_preempt.get(quota_queue, ()), key=_most_rights_first):
            for plain in entry.options:
                if _asks_as_much(plain.demand, hopeless):
                    continue
                strategies = [
                    (strategy, option)
                    for option in with_exclusions(state, entry, plain)
                    for strategy in preemption_strategies(state, entry, option)
                ]
                if not (
                    strategies
                    or goes_by_age
                    or entry.equivalents.evicted_before
                    or state.usage.unusable.some_runs_make_way
                ):
                    hopeless.append(plain.demand)
                if any(
                    strategy.key not in entry.refused and self._refusals.allows_eviction(option)
                    for strategy, option in strategies
                ):
                    yield entry
                    break

    def _wake(self, quota_queues: Iterable[QueueNode]) -> int:
        """Returns about how many will go to placement. Shapes of one family mostly share an answer."""
        state = self._state
        entries = (entry for quota_queue in quota_queues for entry in self._able(quota_queue))
        able = [entry for entry in entries if not behind(state, entry.quota_queue, entry.first)]
        for entry in able:
            state.backlog.wake(entry)
        by_shape = Counter((each.quota_queue, each.options[0].family, each.options[0].shape) for each in able)
        return sum({key[:2]: entries for key, entries in reversed(by_shape.most_common())}.values())

    def take(self) -> None:
        state = self._state
        may_preempt, changed_queues = state.backlog.may_preempt, state.wakeups.take_changed_queues()
        if self.due_at_ms is None or state.now_ms < self._not_before_ms:
            self._wake(changed_queues)
            return
        self._changes = state.fleet.changes
        entries = [entry for entries in may_preempt.values() for entry in entries]
        for entry in entries:
            entry.refused.clear()
        pause_ms = len(entries) * _PAUSE_MS_PER_ENTRY + self._wake(may_preempt) * _PAUSE_MS_PER_SOLVE
        self._not_before_ms = state.now_ms + max(0, pause_ms - _FREE_MS)
