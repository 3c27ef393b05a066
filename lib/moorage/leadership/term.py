"""One leader's term, as a replica sees it. Calls that are under way end with it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from moorage.model.errors import MoorageError, Reason


class TermEnded(MoorageError):
    def __init__(self) -> None:
        super().__init__(Reason.UNAVAILABLE, "the leader has changed. Try again.")


class Term:
    def __init__(self) -> None:
        self._over = False
        self._waits: set[asyncio.Timeout] = set()

    @asynccontextmanager
    async def until_ended(self) -> AsyncIterator[None]:
        if self._over:
            raise TermEnded
        wait = asyncio.timeout(None)
        try:
            async with wait:
                self._waits.add(wait)
                yield
        except TimeoutError:
            if wait.expired():
                raise TermEnded from None
            raise
        finally:
            self._waits.discard(wait)

    def end(self) -> None:
        self._over = True
        while self._waits:
            self._waits.pop().reschedule(0)
