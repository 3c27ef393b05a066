"""Runs coroutines side by side."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


async def run_until(work: Awaitable[object], stop: Awaitable[object]) -> bool:
    """Whichever ends first has the other cancelled. Returns whether the work finished, or raises either's error."""
    # Not a TaskGroup, which drops a cancellation that comes together with a failure. The adapter would never stop.
    working, stopping = tasks = asyncio.ensure_future(work), asyncio.ensure_future(stop)
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        stopping.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in tasks:
        if not task.cancelled():
            task.result()
    return not working.cancelled()


async def for_each(items: Sequence[T], act: Callable[[T], Awaitable[R]], at_once: int) -> list[R]:
    """Acts on a few items at a time. After a failure it starts no more, and lets those under way finish."""
    left = enumerate(items)
    results: dict[int, R] = {}
    failures: list[Exception] = []

    async def work() -> None:
        for index, item in left:
            try:
                results[index] = await act(item)
            except Exception as failure:
                failures.append(failure)
            if failures:
                return

    async with asyncio.TaskGroup() as group:
        for _ in range(min(len(items), at_once)):
            group.create_task(work())
    if failures:
        raise failures[0]
    return [results[index] for index in range(len(items))]
