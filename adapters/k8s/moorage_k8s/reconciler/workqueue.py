"""Limits how often each workload is reconciled, so that the cost per pod does not grow with the size of its gang."""

import asyncio
import time
from collections.abc import Callable

from moorage_k8s.client.metadata import now_ms

# A reconcile reads the whole gang. A delay in proportion to its cost lets a large gang's changes accumulate.
_DELAY_PER_CPU_SECOND, _DELAY_IF_URGENT = 20, 5
_CHEAP_S = 0.002


class Timers:
    """At most one for each workload."""

    def __init__(self, wake: Callable[[str], None]) -> None:
        self._wake = wake
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def wake_after(self, uid: str, delay_s: float | None) -> None:
        if timer := self._timers.pop(uid, None):
            timer.cancel()
        if delay_s is not None:
            self._timers[uid] = asyncio.get_running_loop().call_later(delay_s, self._wake, uid)

    def close(self) -> None:
        for timer in self._timers.values():
            timer.cancel()


class RateLimiter(Timers):
    def __init__(self, wake: Callable[[str], None]) -> None:
        super().__init__(wake)
        self._delayed_until: dict[str, float] = {}

    def is_due(self, uid: str) -> bool:
        """If it is not, it is woken when it is."""
        left_s = self._delayed_until.get(uid, 0) - time.monotonic()
        if left_s > 0:
            self.wake_after(uid, left_s)
        return left_s <= 0

    def reconciled(self, uid: str, cost_s: float, requeue_at_ms: int, is_urgent: bool = False) -> None:
        self.reset(uid)
        if cost_s > _CHEAP_S:
            self._delayed_until[uid] = time.monotonic() + cost_s * (
                _DELAY_IF_URGENT if is_urgent else _DELAY_PER_CPU_SECOND
            )
        self.wake_after(uid, (requeue_at_ms - now_ms()) / 1000 if requeue_at_ms else None)

    def reset(self, uid: str) -> None:
        self._delayed_until.pop(uid, None)
