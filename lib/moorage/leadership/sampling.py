"""Says when to sample the fleet."""

import asyncio
from collections.abc import Callable

_FIRST_S, _LONGEST_S = 4, 30


async def sample_forever(take: Callable[[int], object]) -> None:
    """Calls `take` with each period in milliseconds. Early periods are short, so that a new server soon has figures."""
    period_s = _FIRST_S
    while True:
        await asyncio.sleep(period_s)
        take(period_s * 1000)
        period_s = min(period_s * 2, _LONGEST_S)
