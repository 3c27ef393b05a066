"""Batches changes while they keep coming, since many handled together cost far less than each alone."""

import asyncio
import time

_SHORTEST_S, _LONGEST_S = 0.01, 0.3
_GROWTH = 1.2
_CLOSE_S = 0.2


class Debouncer:
    def __init__(self) -> None:
        self._pause_s = _SHORTEST_S
        self._paused_at = 0.0

    async def pause(self) -> None:
        """Call it after each batch. The pause grows for as long as batches follow each other closely."""
        close = time.monotonic() - self._paused_at < _CLOSE_S
        self._pause_s = min(self._pause_s * _GROWTH, _LONGEST_S) if close else _SHORTEST_S
        await asyncio.sleep(self._pause_s)
        self._paused_at = time.monotonic()
