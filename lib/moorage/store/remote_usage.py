"""Keeps the budget usage of other clusters, through restarts and outages."""

from collections.abc import Mapping

import msgspec

from moorage.model.federation import Tally

_STORE_EVERY_MS = 60_000


class RemoteUsage:
    def __init__(self, key: str, notes: Mapping[str, bytes]) -> None:
        self.key = key
        stored = notes.get(key)
        self.tally, self._at_ms = msgspec.msgpack.decode(stored, type=tuple[Tally, int]) if stored else (Tally(), 0)
        self._stored_at_ms = self._at_ms

    def take(self, tally: Tally, now_ms: int) -> bytes | None:
        """Records the usage. It changes all the time, so a note to store is returned only once a minute."""
        self._at_ms, same, self.tally = now_ms, tally == self.tally, tally
        if now_ms < self._stored_at_ms + _STORE_EVERY_MS or (same and not any(tally.gpu_ms.values())):
            return None
        self._stored_at_ms = now_ms
        return msgspec.msgpack.encode((tally, now_ms))

    def left(self, now_ms: int, window_ms: float) -> float:
        """The fraction of the usage that still counts. With no update, it leaves the window at an even rate."""
        return max(0.0, 1 - max(0, now_ms - self._at_ms) / window_ms)
