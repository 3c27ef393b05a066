"""Says when to sample the fleet."""

import asyncio
from collections.abc import Callable

_FIRST_S, _LONGEST_S = 4, 30


async def sample_forever(take: Callable[[int], object]) -> None:
    """`take` gets the period in milliseconds. The first come sooner, so that a new server has something to show."""
    period_s = _FIRST_S
    while True:
        await asyncio.sleep(period_s)
        take(period_s * 1000)
        period_s = min(period_s * 2, _LONGEST_S)
