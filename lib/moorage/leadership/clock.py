"""The leader's time of day. A leap ahead would end every protection and time limit, so it must last to count."""

import logging
import time
from collections.abc import Callable

from moorage.store.store import MOST_SKEW_MS

log = logging.getLogger(__name__)

_BELIEVE_AFTER_MS = 600_000


def _wall_ms() -> int:
    return time.time_ns() // 1_000_000


def _steady_ms() -> int:
    return time.monotonic_ns() // 1_000_000


class Clock:
    def __init__(self, wall_ms: Callable[[], int] = _wall_ms, steady_ms: Callable[[], int] = _steady_ms) -> None:
        self._wall_ms, self._steady_ms = wall_ms, steady_ms
        # The time of day less the steady clock, as last believed.
        self._offset_ms = wall_ms() - steady_ms()
        self._leapt_at_ms: int | None = None

    def now_ms(self) -> int:
        wall_ms, steady_ms = self._wall_ms(), self._steady_ms()
        if wall_ms > steady_ms + self._offset_ms + MOST_SKEW_MS:
            if self._leapt_at_ms is None:
                self._leapt_at_ms = steady_ms
                log.warning("This machine's clock has leapt ahead. It is believed only if that lasts ten minutes.")
            if steady_ms < self._leapt_at_ms + _BELIEVE_AFTER_MS:
                return steady_ms + self._offset_ms
        self._offset_ms, self._leapt_at_ms = wall_ms - steady_ms, None
        return wall_ms
