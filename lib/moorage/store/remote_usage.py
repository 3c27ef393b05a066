"""Keeps what budgets were charged in other clusters, through restarts and silences."""

from collections.abc import Mapping

import msgspec

from moorage.model.federation import Tally

_STORE_EVERY_MS = 60_000


class RemoteUsage:
    def __init__(self, key: str, notes: Mapping[str, bytes]) -> None:
        self.key = key
        stored = msgspec.msgpack.decode(notes[key], type=tuple[Tally, int]) if key in notes else (Tally(), 0)
        self.tally, self._at_ms = stored
        self._stored_at_ms = self._at_ms

    def take(self, tally: Tally, now_ms: int) -> bytes | None:
        """Returns a note to store now and then, as a tally changes all the time."""
        self._at_ms, same, self.tally = now_ms, tally == self.tally, tally
        if now_ms < self._stored_at_ms + _STORE_EVERY_MS or (same and not any(tally.gpu_ms.values())):
            return None
        self._stored_at_ms = now_ms
        return msgspec.msgpack.encode((tally, now_ms))

    def left(self, now_ms: int, window_ms: float) -> float:
        """The part of it that still counts. With no news, its GPU time leaves the window evenly."""
        return max(0.0, 1 - max(0, now_ms - self._at_ms) / window_ms)
