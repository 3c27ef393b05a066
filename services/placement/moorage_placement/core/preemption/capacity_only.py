"""An exact shortcut for a gang that may go anywhere: the cheapest victims that free enough, wherever they run.

No set of victims can work unless it frees the GPUs that are lacking, and meets each need. So the cheapest set that
does one of these is the cheapest of all, if it turns out to make room. Finding it takes no look at the nodes.
"""

from collections.abc import Iterator

import numpy as np

from moorage.model.fleet import GPU
from moorage.model.placement import GangRequest
from moorage_placement.core.index.arrays import Ints
from moorage_placement.core.index.gang import Gang
from moorage_placement.core.index.view import Ground
from moorage_placement.core.index.work_limit import Budget
from moorage_placement.core.preemption.candidates import Candidates
from moorage_placement.core.preemption.knapsack import Lot, cheapest_lots
from moorage_placement.core.preemption.problem import Clearing, Evictor

# On a smaller fleet the full search is quick, and it also picks the tightest of the sets that cost the same.
MANY_NODES = 1_000
_MOST_CELLS = 5_000_000


def _unclaimed_gpus(ground: Ground, gang: Gang, victims: Candidates) -> Ints:
    """A victim that is leaving may have been claimed already, and then its going frees nothing for this gang."""
    left = ground.fleet.left(GPU)
    leaving = [slot for each in victims.leaving.nonzero()[0].tolist() for slot in victims.tenants[each].slots()]
    claimed = np.sort(np.array(leaving, np.int64).compress(left[leaving] < 0))
    near = (claimed.searchsorted(victims.span[0]) < claimed.searchsorted(victims.span[1], "right")).nonzero()[0]
    rows, owner = victims.only(near.tolist()).rows(gang.resources)
    slot, use, owner = rows[:, 0], rows[:, 1 + gang.resources.index(GPU)], near[owner]
    on_claimed = np.isin(slot, claimed).nonzero()[0]
    slot, use, owner = slot[on_claimed], use[on_claimed], owner[on_claimed]
    nodes, node = np.unique(slot, return_inverse=True)
    at_best = left[nodes]
    np.add.at(at_best, node, use)
    gpus = victims.gpus.copy()
    np.subtract.at(gpus, owner, use - at_best[node].clip(0, use))
    return gpus


def _requirements(ground: Ground, gang: Gang, request: GangRequest, victims: Candidates) -> Iterator[tuple[Ints, int]]:
    """No less than what each victim counts for, and how much is wanted."""
    lacking = sum(crew.count * crew.needs.get(GPU, 0) for crew in gang.crews) - int(ground.free()[0][0])
    if lacking > 0:
        yield _unclaimed_gpus(ground, gang, victims) if victims.leaving.any() else victims.gpus, lacking
    for need in request.needs:
        # With subsets, a victim could count twice.
        if 0 < need.at_least < 1 << 30 and not need.among.subsets:
            charges = [tenant.allocation.charges.get(need.charge, 0) for tenant in victims.tenants]
            yield np.array(charges, np.int64).clip(0, need.at_least), need.at_least


def _cheapest(amounts: Ints, wanted: int, weights: Ints, among: Ints) -> list[int] | None:
    among = among[amounts[among] > 0]
    unit = int(np.gcd.reduce(amounts[among]))
    wanted = -(-wanted // unit)
    sizes = np.minimum(amounts[among] // unit, wanted)
    order = np.lexsort((weights[among], sizes))
    among, sizes = among[order], sizes[order]
    useful = np.arange(len(sizes)) - sizes.searchsorted(sizes) < -(-wanted // sizes)
    if np.count_nonzero(useful) * wanted > _MOST_CELLS:
        return None
    pairs = zip(among[useful].tolist(), sizes[useful].tolist(), strict=True)
    chosen = cheapest_lots([Lot(int(weights[victim]), [victim], size) for victim, size in pairs], wanted)
    return sorted(lot.positions[0] for lot in chosen) if chosen else None


def by_counting(
    ground: Ground, gang: Gang, request: GangRequest, victims: Candidates, budget: Budget
) -> tuple[Evictor, Clearing] | None:
    """None means "search properly". The evictor has the chosen victims alone."""
    if gang.close or request.repair or len(ground.tree) < MANY_NODES:
        return None
    weights, tried = victims.weights(), []
    for amounts, wanted in _requirements(ground, gang, request, victims):
        # The tiers below the first that has enough in all cannot work.
        by_tier = ((victims.tiers <= tier).nonzero()[0] for tier in np.unique(victims.tiers))
        among = next((some for some in by_tier if amounts[some].sum() >= wanted), None)
        if among is None:
            return None
        if (chosen := _cheapest(amounts, wanted, weights, among)) and chosen not in tried:
            tried.append(chosen)
            evictor, everyone = Evictor(ground, gang, request, victims.only(chosen), budget), set(range(len(chosen)))
            allowed = evictor.bounds.met(everyone) and evictor.bounds.kept(everyone)
            if allowed and (seating := evictor.seat_without(everyone, preferring=True)):
                return evictor, Clearing(everyone, seating, evictor.weigh(everyone))
    return None
