"""Finds the lowest tier of victims that works."""

from bisect import bisect_left
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from moorage_placement.core.index.work_limit import OutOfTimeError
from moorage_placement.core.preemption.problem import Clearing, Evictor, Prospect
from moorage_placement.core.preemption.victim_search import cheapest_in


def lowest_tier(evictor: Evictor, search: Callable[[Prospect], Clearing | None]) -> Clearing | None:
    """None is a proof that no tier works."""
    own = evictor.victims.tiers
    permitted = np.ones(len(own), bool)
    permitted[list(evictor.bounds.forbidden())] = False
    tiers: list[int] = sorted(set(own[permitted].tolist()))

    @lru_cache(maxsize=2)
    def prospect(tier: int) -> Prospect | None:
        evictor.charge()
        return evictor.prospect(permitted & (own <= tier))

    number = 0
    if tiers and not prospect(tiers[0]):
        number = bisect_left(tiers, True, lo=1, key=lambda tier: prospect(tier) is not None)
    unsure, stride = False, 1
    while number < len(tiers):
        try:
            if (found := prospect(tiers[number])) and (clearing := search(found)):
                clearing.gap = 1.0 if unsure else clearing.gap
                return clearing
        except OutOfTimeError:
            unsure = True
        last = len(tiers) - 1
        if number == last:
            break
        # A greedy plan needs no time, so past the limit a few more tiers are tried, ever further apart.
        following = min(number + stride, last)
        stride = 1 if evictor.charge(4) else stride * 8
        unsure, number = unsure or following > number + 1, following
    if unsure:
        raise OutOfTimeError
    return None


def cheapest(evictor: Evictor, any_will_do: bool = False) -> Clearing | None:
    """None is a proof that no allowed victims make room."""
    return lowest_tier(evictor, lambda prospect: cheapest_in(evictor, prospect, any_will_do))
