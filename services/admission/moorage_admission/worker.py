"""Runs the core on a thread of its own, so that a long step holds up no health check and no read."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

T = TypeVar("T")

# The event loop stands still for a step this short, which is cheaper than sharing the interpreter with it.
_SHORT_S = 0.1


class Worker:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "core")
        # True whenever other code on the event loop can run beside the work.
        self.busy = False

    async def run(self, work: Callable[[], T]) -> T:
        result = self._thread.submit(work)
        if wait([result], _SHORT_S).done:
            return result.result()
        self.busy = True
        try:
            return await asyncio.wrap_future(result)
        finally:
            self.busy = not result.done()

    def close(self) -> None:
        self._thread.shutdown(wait=False)
