"""Decides when each workload is looked at, so that the cost per pod does not grow with the size of its gang."""

import asyncio
import time
from collections.abc import Callable

from moorage_k8s.cache.cluster import now_ms

# A look rereads a gang whole. Resting in proportion lets a large gang's changes gather.
_REST_PER_WORK = 20
_CHEAP_S = 0.002


class Pacing:
    def __init__(self, wake: Callable[[str], None]) -> None:
        self._wake = wake
        self._resting_until: dict[str, float] = {}
        self._alarms: dict[str, asyncio.TimerHandle] = {}

    def is_due(self, uid: str) -> bool:
        """If it is not, it is woken when it is."""
        left_s = self._resting_until.get(uid, 0) - time.monotonic()
        if left_s > 0:
            self._set_alarm(uid, left_s)
        return left_s <= 0

    def looked_at(self, uid: str, cost_s: float, again_at_ms: int) -> None:
        self.hurry(uid)
        if cost_s > _CHEAP_S:
            self._resting_until[uid] = time.monotonic() + cost_s * _REST_PER_WORK
        self._set_alarm(uid, (again_at_ms - now_ms()) / 1000 if again_at_ms else None)

    def hurry(self, uid: str) -> None:
        self._resting_until.pop(uid, None)

    def close(self) -> None:
        for alarm in self._alarms.values():
            alarm.cancel()

    def _set_alarm(self, uid: str, delay_s: float | None) -> None:
        if alarm := self._alarms.pop(uid, None):
            alarm.cancel()
        if delay_s is not None:
            self._alarms[uid] = asyncio.get_running_loop().call_later(delay_s, self._wake, uid)
