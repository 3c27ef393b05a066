"""Wakes parked lanes that could now evict.

What makes an eviction possible can happen anywhere in a cohort, so no gate can watch for it. A queue's own lanes get a
look whenever work leaves it. All lanes get one after any change, with a pause that grows with what looking costs.
"""

from collections.abc import Iterable, Iterator
from operator import ge

from moorage.model.config import Reach
from moorage.store.queue_tree import Branch, Demand
from moorage_admission.core.planning.exclusions import fenced
from moorage_admission.core.planning.nominate import Refusals, behind
from moorage_admission.core.policy.quota.preemption import ways_for
from moorage_admission.core.queue.backlog import Lane
from moorage_admission.core.state.state import State

# Each is about fifty times what the look takes, for a lane that quota rules out and for one that goes to placement.
_PAUSE_MS_PER_LANE = 4
_PAUSE_MS_PER_SOLVE = 50
# A small backlog is looked at with no pause at all.
_FREE_MS = 400


def _most_rights_first(lane: Lane) -> tuple[int, int]:
    return lane.bucket.tickets[0].minus_priority, lane.options[0].gpus


def _asks_as_much(demand: Demand, others: list[Demand]) -> bool:
    for other in others:
        if other.keys() == demand.keys() and all(map(ge, map(demand.__getitem__, other), other.values())):
            return True
    return False


class SecondLooks:
    def __init__(self, state: State, refusals: Refusals) -> None:
        self._state, self._refusals = state, refusals
        self._changes = 0
        self._not_before_ms = 0

    @property
    def due_at_ms(self) -> int | None:
        state = self._state
        return self._not_before_ms if state.changes != self._changes and state.backlog.hopeful else None

    def _able(self, holder: Branch) -> Iterator[Lane]:
        """Where quota rules out every eviction, it does so for a lower priority and a larger demand too."""
        state, hopeless = self._state, list[Demand]()
        goes_by_age = holder.queue.preemption.within is Reach.LOWER_OR_NEWER
        for lane in sorted(state.backlog.hopeful.get(holder, ()), key=_most_rights_first):
            for plain in lane.options:
                if _asks_as_much(plain.demand, hopeless):
                    continue
                ways = [(way, option) for option in fenced(state, lane, plain) for way in ways_for(state, lane, option)]
                if not (ways or goes_by_age or lane.bucket.evicted_before):
                    hopeless.append(plain.demand)
                if any(way.key not in lane.refused and self._refusals.allows_eviction(option) for way, option in ways):
                    yield lane
                    break

    def _wake(self, holders: Iterable[Branch]) -> int:
        state = self._state
        able = [
            lane
            for holder in holders
            for lane in self._able(holder)
            if not behind(state, holder, lane.bucket.tickets[0])
        ]
        for lane in able:
            state.backlog.wake(lane)
        return len(able)

    def take(self) -> None:
        state = self._state
        hopeful, stirred, state.stirred = state.backlog.hopeful, state.stirred, {}
        if self.due_at_ms is None or state.now_ms < self._not_before_ms:
            self._wake(stirred)
            return
        self._changes = state.changes
        lanes = [lane for lanes in hopeful.values() for lane in lanes]
        for lane in lanes:
            lane.refused.clear()
        pause_ms = len(lanes) * _PAUSE_MS_PER_LANE + self._wake(hopeful) * _PAUSE_MS_PER_SOLVE
        self._not_before_ms = state.now_ms + max(0, pause_ms - _FREE_MS)
