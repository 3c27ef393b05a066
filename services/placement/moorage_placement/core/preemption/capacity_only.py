"""An exact shortcut for a gang that may go anywhere: the cheapest victims that free enough, wherever they run.

No set of victims can work unless it frees the GPUs that are lacking, and meets each need. So the cheapest set that
does one of these is the cheapest of all, if it turns out to make room. Finding it takes no look at the nodes.
"""

from collections.abc import Container, Iterator
from itertools import islice

import numpy as np

from moorage.model.placement import GangRequest
from moorage.model.value import replace
from moorage_placement.core.index.allocations import AllocationInfo
from moorage_placement.core.index.arrays import Ints
from moorage_placement.core.index.gang import Assignment, Gang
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
            groups = set(need.among.groups)
            for victim in victims.leaving.nonzero()[0].tolist():
                # These cost nothing, so they would be tried first.
                spec = victims.allocations[victim].spec
                charges[victim] = 0 if groups.isdisjoint((spec.id, *spec.groups)) else charges[victim]
            yield np.array(charges, np.int64).clip(0, need.at_least), need.at_least


class _Ranking:
    """The victims that could free some of one amount, by how much they free and then cheapest first."""

    def __init__(self, amounts: Ints, wanted: int, weights: Ints, among: Ints) -> None:
        among = among[amounts[among] > 0]
        unit = int(np.gcd.reduce(amounts[among]))
        self._wanted, self._weights = -(-wanted // unit), weights
        sizes = np.minimum(amounts[among] // unit, self._wanted)
        order = np.lexsort((weights[among], sizes))
        distinct, firsts = np.unique(sizes[order], return_index=True)
        # Dearest first, so that the cheapest leave from the end.
        groups = (each[::-1].tolist() for each in np.split(among[order], firsts[1:]))
        self._by_size: dict[int, list[int]] = dict(zip(distinct.tolist(), groups, strict=True))

    def cheapest(self, taken: Container[int]) -> list[int] | None:
        items = []
        for size, victims in self._by_size.items():
            while victims and victims[-1] in taken:
                victims.pop()
            useful = islice((each for each in reversed(victims) if each not in taken), -(-self._wanted // size))
            items += [Item(self._weights.item(each), [each], size) for each in useful]
        if len(items) * self._wanted > _MOST_CELLS:
            return None
        chosen = cheapest_items(items, self._wanted)
        return sorted(item.positions[0] for item in chosen) if chosen else None


def applies_to(view: View, gang: Gang, request: GangRequest) -> bool:
    return not (gang.wants_topology or request.repair or request.defragment) and len(view.tree) >= MANY_NODES


class CapacitySearch:
    """It can serve the next request of a batch too, if that is the same and the last plan left no room over."""

    def __init__(self, view: View, gang: Gang, request: GangRequest, victims: Candidates) -> None:
        self._view, self._gang, self._victims, self._weights = view, gang, victims, victims.weights()
        self._request = replace(request, caps=())
        self._requirements = _requirements(view, gang, request, victims)
        self._rankings: list[_Ranking] = []
        self._taken: set[int] = set()
        self._is_current = True

    def serves(self, request: GangRequest) -> bool:
        return self._is_current and replace(request, caps=()) == self._request

    def _all_rankings(self) -> Iterator[_Ranking]:
        yield from self._rankings
        tiers = self._victims.tiers
        # The fleet is no longer as the candidates saw it once some are taken.
        for amounts, wanted in () if self._taken else self._requirements:
            # The tiers below the first that has enough in all cannot work.
            by_tier = ((tiers <= tier).nonzero()[0] for tier in np.unique(tiers))
            among = next((some for some in by_tier if amounts[some].sum() >= wanted), None)
            if among is None:
                return
            self._rankings.append(_Ranking(amounts, wanted, self._weights, among))
            yield self._rankings[-1]

    def plan(self, request: GangRequest, work: WorkLimit) -> tuple[Problem, PreemptionPlan] | None:
        """None means: do the full search. The problem that it returns has only the chosen victims as candidates."""
        view, tried, self._is_current = self._view, [], False
        for ranking in self._all_rankings():
            if (chosen := ranking.cheapest(self._taken)) and chosen not in tried:
                tried.append(chosen)
                victims, everyone = self._victims.only(chosen), set(range(len(chosen)))
                problem = Problem(view, self._gang, request, victims, work)
                allowed = problem.constraints.needs_met(everyone) and problem.constraints.caps_hold(everyone)
                if allowed and (assignment := problem.assign_without(everyone, preferring=True)):
                    self._taken.update(chosen)
                    self._is_current = len(chosen) == 1 and self._is_swap(victims.allocations[0], assignment)
                    return problem, problem.plan(everyone, assignment)
        return None

    def _is_swap(self, victim: AllocationInfo, assignment: Assignment) -> bool:
        nodes = [self._view.tree.node_ids.item(position) for counts in assignment for position in counts]
        is_plain = not (victim.whole or victim.spec.leaving)
        return is_plain and len(nodes) == 1 and (victim.devices, victim.node_ids()) == (self._gang.devices, nodes)
