"""Ends the calls that were served under one leader, once there is another."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from moorage.model.errors import MoorageError, Reason


class SpellEnded(MoorageError):
    def __init__(self) -> None:
        super().__init__(Reason.UNAVAILABLE, "the leader has changed. Try again.")


class Spell:
    def __init__(self) -> None:
        self._over = False
        self._waits: set[asyncio.Timeout] = set()

    @asynccontextmanager
    async def lasting(self) -> AsyncIterator[None]:
        if self._over:
            raise SpellEnded
        wait = asyncio.timeout(None)
        try:
            async with wait:
                self._waits.add(wait)
                yield
        except TimeoutError:
            if wait.expired():
                raise SpellEnded from None
            raise
        finally:
            self._waits.discard(wait)

    def end(self) -> None:
        self._over = True
        while self._waits:
            self._waits.pop().reschedule(0)
