"""Finds the lowest tier of victims that works."""

from bisect import bisect_left
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from moorage_placement.core.index.work_limit import OutOfTimeError
from moorage_placement.core.preemption.problem import FreedFleet, PreemptionPlan, Problem
from moorage_placement.core.preemption.victim_search import cheapest_in


def lowest_tier(problem: Problem, search: Callable[[FreedFleet], PreemptionPlan | None]) -> PreemptionPlan | None:
    """None is a proof that no tier works."""
    tier_of = problem.victims.tiers
    permitted = np.ones(len(tier_of), bool)
    permitted[list(problem.constraints.forbidden())] = False
    tiers: list[int] = sorted(set(tier_of[permitted].tolist()))

    @lru_cache(maxsize=2)
    def freed_at(tier: int) -> FreedFleet | None:
        problem.charge()
        return problem.fleet_without(permitted & (tier_of <= tier))

    number = 0
    if tiers and not freed_at(tiers[0]):
        number = bisect_left(tiers, True, lo=1, key=lambda tier: freed_at(tier) is not None)
    unproved, stride = False, 1
    while number < len(tiers):
        try:
            if (found := freed_at(tiers[number])) and (plan := search(found)):
                plan.gap = 1.0 if unproved else plan.gap
                return plan
        except OutOfTimeError:
            unproved = True
        last = len(tiers) - 1
        if number == last:
            break
        # A greedy plan needs no time, so past the limit a few more tiers are tried, with a growing stride.
        following = min(number + stride, last)
        stride = 1 if problem.charge(4) else stride * 8
        unproved, number = unproved or following > number + 1, following
    if unproved:
        raise OutOfTimeError
    return None


def cheapest(problem: Problem, first_found: bool = False) -> PreemptionPlan | None:
    """None is a proof that no allowed victims make room."""
    return lowest_tier(problem, lambda freed: cheapest_in(problem, freed, first_found))
