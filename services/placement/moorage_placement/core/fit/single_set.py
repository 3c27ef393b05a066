"""The best seating of identical pods on what is free."""

from typing import NamedTuple

import numpy as np

from moorage.model.fleet import GPU, HOSTNAME
from moorage_placement.core.fit import pruning
from moorage_placement.core.fit.best_fit import fill_fullest, tightest_node
from moorage_placement.core.fit.packing import Packed, Packer
from moorage_placement.core.fit.small_gangs import MOST_PODS, in_one_parent, likely_nodes
from moorage_placement.core.fit.topology_cost import gap, ranked
from moorage_placement.core.index.arrays import Ints
from moorage_placement.core.index.gang import Crew, Seating
from moorage_placement.core.index.view import Ground
from moorage_placement.core.index.work_limit import Budget


class Fit(NamedTuple):
    seating: Seating
    gap: float = 0.0


def small(crew: Crew) -> bool:
    return crew.count <= MOST_PODS and crew.fence is None and not crew.one_per and not crew.sliced


def fullest_fit(ground: Ground, crew: Crew, room: list[Ints]) -> Fit | None:
    """Heeds one one_per key only, for which the greedy order is exact. The caller checks the others."""
    key = tuple(key for key in crew.one_per if key != HOSTNAME)[:1]
    at = None if key or len(ground.tree) < pruning.MANY_NODES else likely_nodes(ground, crew, room)
    seats = fill_fullest(ground, crew, (room[-1] > 0).nonzero()[0] if at is None else at, room[-1], key)
    return Fit([seats]) if seats else None


def closest_fit(ground: Ground, crew: Crew, room: list[Ints], budget: Budget) -> Fit | None:
    tree = ground.tree
    # A domain has at least the room of any inside it, so look from the top for the last depth with a fit.
    domains = (room[crew.required] >= crew.count).nonzero()[0]
    if not len(domains):
        return None
    depth = crew.required
    deepest = tree.leaf if ground.gpus().amounts(crew.count * crew.needs.get(GPU, 0)) else tree.leaf - 1
    while depth < deepest and len(inner := (room[depth + 1] >= crew.count).nonzero()[0]):
        depth, domains = depth + 1, inner
    if depth == tree.leaf:
        return Fit([{tightest_node(ground, crew, domains): crew.count}])
    if depth == tree.leaf - 1 and small(crew) and (seats := in_one_parent(ground, crew, room, domains)):
        return Fit([seats])

    if len(domains) == 1:
        at = tree.inside(depth, domains)
        at = at[room[-1][at] > 0]
        if room[-1][at].sum() == crew.count:
            return Fit([dict(zip(at.tolist(), room[-1][at].tolist(), strict=True))])
    return _best_packing(ground, crew, room, depth, domains, budget)


def _best_packing(ground: Ground, crew: Crew, room: list[Ints], depth: int, domains: Ints, budget: Budget) -> Fit:
    tree, polish = ground.tree, budget.for_polish()
    best: Packed | None = None
    for floor, domain in ranked(ground, crew, room, depth, domains):
        if best and (floor >= best.cost or polish.left_ms < 0):
            return Fit([best.seats], gap(best.cost, floor))
        first, end = tree.first[depth][domain : domain + 2].tolist()
        packer = Packer(ground, crew, np.arange(first, end), room[-1][first:end], polish if best else budget)
        packed = packer.greedy()
        assert packed
        exact = packed if packed.cost == floor else packer.exact(polish)
        packed = exact or packed
        best = best if best and best.cost <= packed.cost else packed
        if not exact:
            return Fit([best.seats], gap(best.cost, floor))
    assert best
    return Fit([best.seats])
