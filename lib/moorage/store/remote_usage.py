"""Keeps the budget usage and the held quota of other clusters, through restarts and outages."""

from collections.abc import Mapping

import msgspec

from moorage.model.federation import HeldQuota, Tally
from moorage.store.store import Store

_STORE_EVERY_MS = 60_000
QUOTA_ELSEWHERE_NOTE = "quota-elsewhere"


class RemoteUsage:
    def __init__(self, key: str, notes: Mapping[str, bytes]) -> None:
        self._key, stored = key, notes.get(key)
        self.tally, self._at_ms = msgspec.msgpack.decode(stored, type=tuple[Tally, int]) if stored else (Tally(), 0)
        self._stored_at_ms = self._at_ms

    def take(self, tally: Tally, store: Store) -> None:
        """Records the usage. It changes all the time, so it is stored only once a minute."""
        self._at_ms, same, self.tally = store.now_ms, tally == self.tally, tally
        if store.now_ms >= self._stored_at_ms + _STORE_EVERY_MS and (not same or any(tally.gpu_ms.values())):
            self._stored_at_ms = store.now_ms
            store.set_note(self._key, msgspec.msgpack.encode((tally, store.now_ms)))

    def left(self, now_ms: int, window_ms: float) -> float:
        """The fraction of the usage that still counts. With no update, it leaves the window at an even rate."""
        return max(0.0, 1 - max(0, now_ms - self._at_ms) / window_ms)


class StoredQuotaElsewhere:
    def __init__(self, notes: Mapping[str, bytes]) -> None:
        stored = notes.get(QUOTA_ELSEWHERE_NOTE)
        self.held = msgspec.msgpack.decode(stored, type=tuple[HeldQuota, ...]) if stored else ()

    def take(self, held: tuple[HeldQuota, ...], store: Store) -> None:
        self.held = held
        store.set_note(QUOTA_ELSEWHERE_NOTE, msgspec.msgpack.encode(held) if held else None)
