"""An exact shortcut for a gang that may go anywhere: the cheapest victims that free enough, wherever they run.

No set of victims can work unless it frees the GPUs that are lacking, and meets each need. So the cheapest set that
does one of these is the cheapest of all, if it turns out to make room. Finding it takes no look at the nodes.
"""

from collections.abc import Iterator

import numpy as np

from moorage.model.placement import GangRequest
from moorage_placement.core.index.arrays import Ints
from moorage_placement.core.index.gang import Gang
from moorage_placement.core.index.view import View
from moorage_placement.core.index.work_limit import WorkLimit
from moorage_placement.core.preemption.candidates import Candidates
from moorage_placement.core.preemption.knapsack import Item, cheapest_items
from moorage_placement.core.preemption.problem import PreemptionPlan, Problem

# On a smaller fleet the full search is quick, and it also picks the tightest of the sets that cost the same.
MANY_NODES = 1_000
_MOST_CELLS = 5_000_000


def _unclaimed_gpus(view: View, gang: Gang, victims: Candidates) -> Ints:
    """The GPUs that each victim frees. Those of a leaving victim do not count where another gang has claimed them."""
    resource = next(each for pod_set in gang.pod_sets for each in pod_set.accelerators)
    left = view.fleet.left(resource)
    leaving = [node for v in victims.leaving.nonzero()[0].tolist() for node in victims.allocations[v].node_ids()]
    claimed = np.sort(np.array(leaving, np.int64).compress(left[leaving] < 0))
    near = (claimed.searchsorted(victims.id_range[0]) < claimed.searchsorted(victims.id_range[1], "right")).nonzero()[0]
    rows, owner = victims.only(near.tolist()).rows(gang.resources)
    node_id, use, owner = rows[:, 0], rows[:, 1 + gang.resources.index(resource)], near[owner]
    on_claimed = np.isin(node_id, claimed).nonzero()[0]
    node_id, use, owner = node_id[on_claimed], use[on_claimed], owner[on_claimed]
    nodes, node = np.unique(node_id, return_inverse=True)
    at_best = left[nodes]
    np.add.at(at_best, node, use)
    gpus = victims.devices.copy()
    np.subtract.at(gpus, owner, use - at_best[node].clip(0, use))
    return gpus


def _requirements(view: View, gang: Gang, request: GangRequest, victims: Candidates) -> Iterator[tuple[Ints, int]]:
    """For each thing that must be freed: an upper bound on what each victim gives, and the amount wanted."""
    lacking = gang.devices - int(view.free()[0][0])
    if lacking > 0:
        yield _unclaimed_gpus(view, gang, victims) if victims.leaving.any() else victims.devices, lacking
    for need in request.needs:
        # With subsets, a victim could count twice.
        if 0 < need.at_least < 1 << 30 and not need.among.subsets:
            charges = [allocation.spec.charges.get(need.charge, 0) for allocation in victims.allocations]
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
    chosen = cheapest_items([Item(int(weights[victim]), [victim], size) for victim, size in pairs], wanted)
    return sorted(item.positions[0] for item in chosen) if chosen else None


def by_capacity_only(
    view: View, gang: Gang, request: GangRequest, victims: Candidates, work: WorkLimit
) -> tuple[Problem, PreemptionPlan] | None:
    """None means: do the full search. The problem that it returns has only the chosen victims as candidates."""
    if gang.wants_topology or request.repair or len(view.tree) < MANY_NODES:
        return None
    weights, tried = victims.weights(), []
    for amounts, wanted in _requirements(view, gang, request, victims):
        # The tiers below the first that has enough in all cannot work.
        by_tier = ((victims.tiers <= tier).nonzero()[0] for tier in np.unique(victims.tiers))
        among = next((some for some in by_tier if amounts[some].sum() >= wanted), None)
        if among is None:
            return None
        if (chosen := _cheapest(amounts, wanted, weights, among)) and chosen not in tried:
            tried.append(chosen)
            problem, everyone = Problem(view, gang, request, victims.only(chosen), work), set(range(len(chosen)))
            allowed = problem.constraints.needs_met(everyone) and problem.constraints.caps_hold(everyone)
            if allowed and (assignment := problem.assign_without(everyone, preferring=True)):
                return problem, problem.plan(everyone, assignment)
    return None
