"""Moves a gang that fits to nodes that its soft constraints like better, in no more domains than before."""

from dataclasses import replace

import numpy as np

from moorage_placement.core.fit.best_fit import newly_stranded, tightest_first, tightest_node
from moorage_placement.core.fit.fit import best_fit
from moorage_placement.core.fit.ranks import domains_spanned
from moorage_placement.core.fit.single_set import Fit
from moorage_placement.core.fit.topology_cost import cost_of, gap
from moorage_placement.core.index.arrays import Ints
from moorage_placement.core.index.gang import Crew, Gang, Seating, Seats
from moorage_placement.core.index.penalties import Penalties, soft_taints_against
from moorage_placement.core.index.view import Ground
from moorage_placement.core.index.work_limit import Budget, OutOfTimeError

_MS_PER_STEP, _MS_PER_NODE = 0.01, 0.000_002
_NO_ROOM = np.iinfo(np.int64).max


def _could_improve(ground: Ground, gang: Gang, seating: Seating) -> bool:
    """Most gangs prefer nothing and most nodes have no soft taint, so this is all that they pay."""
    fleet = ground.fleet
    for crew, seats in zip(gang.crews, seating, strict=True):
        if crew.pod_set.preferences:
            return True
        if fleet.softly_tainted:
            tainted = fleet.softly_tainted.intersection(map(ground.tree.slots.item, seats))
            if any(soft_taints_against(crew.pod_set, fleet.nodes[slot]) for slot in tainted):
                return True
    return False


def _one_pod(ground: Ground, crew: Crew, penalties: Penalties) -> Seating:
    at = ground.on_nodes(crew, np.arange(len(ground.tree))).nonzero()[0]
    here = penalties.by_node[at]
    return [{tightest_node(ground, crew, at[here == here.min()]): 1}]


def _least_penalised(ground: Ground, crew: Crew, penalties: Penalties, rooms: Ints, budget: Budget) -> Seats | None:
    """Each pod in turn takes the node with the least penalty, and of those the fullest."""
    usable = rooms.nonzero()[0]
    if not len(usable):
        return None
    at = np.array(tightest_first(ground, ground.tree.leaf, usable, len(usable)))
    rooms, current = rooms[at], penalties.by_node[at]
    seats: Seats = {}
    wanted = crew.count
    while wanted:
        best = int(np.where(rooms > 0, current, _NO_ROOM).argmin())
        if not rooms[best] or not budget.spend(_MS_PER_STEP + len(at) * _MS_PER_NODE):
            return None
        position, pods = int(at[best]), 1 if penalties.spreads else min(wanted, int(rooms[best]))
        seats[position] = seats.get(position, 0) + pods
        rooms[best] -= pods
        wanted -= pods
        current += penalties.added_by(position, at)
        for codes in map(ground.label_codes, crew.one_per):
            if codes[position]:
                rooms[codes[at] == codes[position]] = 0
    return seats


def _pod_by_pod(ground: Ground, gang: Gang, penalties: list[Penalties], budget: Budget) -> Seating | None:
    """For a gang with no topology request. Failure proves nothing."""
    everywhere = np.arange(len(ground.tree))
    left, seating = ground.left(gang.resources, everywhere), []
    for crew, own in zip(gang.crews, penalties, strict=True):
        seats = _least_penalised(ground, crew, own, ground.on_nodes(crew, everywhere, left), budget)
        if not seats:
            return None
        for resource, amount in crew.needs.items():
            left[resource][list(seats)] -= amount * np.array(list(seats.values()))
        seating.append(seats)
    return seating


def _span(ground: Ground, gang: Gang, seating: Seating) -> tuple[int, ...]:
    return domains_spanned(ground.tree, (each for seats in seating for each in seats)) if gang.close else ()


def _without_worst_nodes(ground: Ground, gang: Gang, penalties: list[Penalties], fit: Fit, budget: Budget) -> Seating:
    """Bisects for the lowest limit on a node's penalty under which the gang spans no more domains."""
    above_best = [
        own.by_node - own.by_node[ground.room(crew)[-1] > 0].min()
        for crew, own in zip(gang.crews, penalties, strict=True)
    ]
    worst = max(each[list(seats)].max() for each, seats in zip(above_best, fit.seating, strict=True))
    limits = [each for each in np.unique(np.concatenate(above_best)).tolist() if 0 <= each < worst]
    best, span = fit.seating, _span(ground, gang, fit.seating)
    while limits and budget.spend(_MS_PER_STEP):
        middle = len(limits) // 2
        crews = (
            replace(crew, fence=(each <= limits[middle]) & (True if crew.fence is None else crew.fence))
            for crew, each in zip(gang.crews, above_best, strict=True)
        )
        try:
            found = best_fit(ground, replace(gang, crews=tuple(crews)), budget)
        except OutOfTimeError:
            break
        if found and _span(ground, gang, found.seating) <= span:
            best, limits = found.seating, limits[:middle]
        else:
            limits = limits[middle + 1 :]
    return best


def _gap_to(ground: Ground, gang: Gang, seating: Seating, best: Fit) -> float:
    """What the preferences cost in the objectives that `optimal` is about."""
    if len(gang.crews) == 1 and gang.crews[0].count == 1:
        stranded, least = newly_stranded(ground, gang.crews[0], np.array([*seating[0], *best.seating[0]])).tolist()
        if stranded != least:
            return gap(stranded, least)
    return max(best.gap, gap(cost_of(ground, gang, seating), cost_of(ground, gang, best.seating)))


def preferred(ground: Ground, gang: Gang, fit: Fit, budget: Budget) -> Fit:
    """`fit` is the best without regard to preferences, and stays unless another has a lower penalty."""
    if not _could_improve(ground, gang, fit.seating):
        return fit
    penalties, polish = [Penalties(ground, crew) for crew in gang.crews], budget.for_polish()
    if len(gang.crews) == 1 and gang.crews[0].count == 1:
        seating = _one_pod(ground, gang.crews[0], penalties[0])
    else:
        greedy = None if gang.close else _pod_by_pod(ground, gang, penalties, polish)
        seating = greedy or _without_worst_nodes(ground, gang, penalties, fit, polish)
    if sum(map(Penalties.total, penalties, seating)) >= sum(map(Penalties.total, penalties, fit.seating)):
        return fit
    return Fit(seating, _gap_to(ground, gang, seating, fit))
