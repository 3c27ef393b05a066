"""Logs the failures of calls that are retried, without flooding the log, and says which of them have lasted."""

import logging
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass

log = logging.getLogger(__name__)

# Longer than the retries of one call take.
LASTING_S = 3
# An operation that has not been tried again for this long is no longer needed.
_FORGET_S = 15
_LOG_EVERY_S = 60


@dataclass(slots=True)
class _Streak:
    """Failures of one operation with no success between them."""

    first_at: float
    last_at: float
    logged: bool = False

    @property
    def length_s(self) -> float:
        return self.last_at - self.first_at


class Failures:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._streaks: dict[str, _Streak] = {}
        # By cause: when it was last logged, and how often it has come up since.
        self._logged: dict[Hashable, tuple[float, int]] = {}

    @property
    def any(self) -> bool:
        return bool(self._streaks)

    @property
    def lasting(self) -> list[str]:
        """The operations that keep failing."""
        now = self._clock()
        return [
            operation
            for operation, streak in self._streaks.items()
            if streak.length_s >= LASTING_S and now - streak.last_at < _FORGET_S
        ]

    def failed(self, operation: str, message: str, cause: Hashable) -> None:
        """`operation` completes "Cannot ...". Failures that have one `cause` share one line of the log a minute."""
        now, streak = self._clock(), self._streaks.get(operation)
        if streak is None or now - streak.last_at >= _FORGET_S:
            streak = self._streaks[operation] = _Streak(now, now)
        streak.last_at = now
        logged_at, unlogged = self._logged.get(cause, (None, 0))
        if logged_at is not None and now - logged_at < _LOG_EVERY_S:
            self._logged[cause] = logged_at, unlogged + 1
            return
        self._logged[cause], streak.logged = (now, 0), True
        repeats = f" (like failures since the last such line: {unlogged:,})" if unlogged else ""
        log.warning("Cannot %s, and will try again: %s%s", operation, message, repeats)

    def succeeded(self, operation: str) -> None:
        if (streak := self._streaks.pop(operation, None)) and streak.logged:
            log.info("Can %s again.", operation)
