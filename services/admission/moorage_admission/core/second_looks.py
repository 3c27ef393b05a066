"""Wakes parked lanes that could now evict.

What makes an eviction possible can happen anywhere in a cohort, so no gate can watch for it. A queue's own lanes get a
look whenever that queue changes. All lanes get one after any change, with a pause that grows with what looking costs.
"""

from collections.abc import Iterable

from moorage_admission.core.backlog import Lane
from moorage_admission.core.state import State
from moorage_admission.core.verdicts import Refusals, behind, untried_way

# Each is about fifty times what the look takes, for a lane that quota rules out and for one that goes to placement.
_PAUSE_MS_PER_LANE = 4
_PAUSE_MS_PER_SOLVE = 50
# A small backlog is looked at with no pause at all.
_FREE_MS = 400


class SecondLooks:
    def __init__(self, state: State, refusals: Refusals) -> None:
        self._state, self._refusals = state, refusals
        self._changes = 0
        self._not_before_ms = 0

    @property
    def due_at_ms(self) -> int | None:
        state = self._state
        return self._not_before_ms if state.changes != self._changes and state.backlog.hopeful else None

    def _wake(self, lanes: Iterable[Lane]) -> int:
        state = self._state
        able = [
            lane
            for lane in lanes
            if any(untried_way(state, lane, option, self._refusals) for option in lane.options)
            and not behind(state, lane.holder, lane.bucket.tickets[0])
        ]
        for lane in able:
            state.backlog.wake(lane)
        return len(able)

    def take(self) -> None:
        state = self._state
        hopeful, stirred, state.stirred = state.backlog.hopeful, state.stirred, {}
        if self.due_at_ms is None or state.now_ms < self._not_before_ms:
            self._wake([lane for holder in stirred for lane in hopeful.get(holder, ())])
            return
        self._changes = state.changes
        lanes = [lane for lanes in hopeful.values() for lane in lanes]
        for lane in lanes:
            lane.refused.clear()
        pause_ms = len(lanes) * _PAUSE_MS_PER_LANE + self._wake(lanes) * _PAUSE_MS_PER_SOLVE
        self._not_before_ms = state.now_ms + max(0, pause_ms - _FREE_MS)
