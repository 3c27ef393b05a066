"""The cheapest victims that make room and can all be placed again elsewhere."""

from collections.abc import Collection
from dataclasses import replace
from itertools import compress

import numpy as np

from moorage.model import value
from moorage.model.fleet import GPU, Ranks
from moorage.model.placement import Allocation
from moorage_placement.core.fit.fit import best_fit
from moorage_placement.core.fit.ranks import ranks_of
from moorage_placement.core.index.allocations import Tenant
from moorage_placement.core.index.arrays import Bools
from moorage_placement.core.index.gang import Gang, Seating, gang_of
from moorage_placement.core.index.view import Ground
from moorage_placement.core.index.work_limit import MS_PER_VARIABLE, OutOfTimeError
from moorage_placement.core.preemption.candidates import Occupancy
from moorage_placement.core.preemption.problem import Clearing, Evictor, Prospect
from moorage_placement.core.preemption.tiers import lowest_tier
from moorage_placement.core.preemption.victim_search import cheapest_in

# Gangs times nodes. A larger model takes far more time and memory than the budget counts.
_MOST_JOINT_VARIABLES = 10_000
_MS_PER_MOVE = 0.3


def _as_gang(evictor: Evictor, victim: int, ports: tuple[str, ...] = ()) -> tuple[Ground, Gang]:
    """A victim restarts whole, with the ranks that had finished."""
    held = evictor.victims.tenants[victim].allocation
    ground = evictor.ground.index.ground(held.levels)
    return ground, gang_of(held.pod_sets, ground.tree, ports)


def moved_to(evictor: Evictor, clearing: Clearing, victim: int) -> tuple[Ranks, ...]:
    return ranks_of(*_as_gang(evictor, victim), clearing.moves[victim]) if victim in clearing.moves else ()


def _tenant(ground: Ground, gang: Gang, seating: Seating, name: str) -> Tenant:
    pod_sets = tuple(crew.pod_set for crew in gang.crews)
    return ground.fleet.tenant(Allocation(f"\0moved {name}", pod_sets, ranks_of(ground, gang, seating)))


def _move_in_turn(evictor: Evictor, clearing: Clearing) -> int | None:
    """Finds the victims new places, largest first. Returns the first that has none."""
    fleet, victims = evictor.ground.fleet, evictor.victims
    moving = sorted(
        (v for v in clearing.victims if not victims.leaving[v]), key=lambda v: (-victims.tenants[v].gpus, v)
    )
    come = [_tenant(evictor.ground, evictor.gang, clearing.seating, "")]
    with fleet.supposing(gone=[victims.tenants[victim] for victim in clearing.victims], come=come):
        added = []
        try:
            for victim in moving:
                ground, gang = _as_gang(evictor, victim)
                evictor.budget.spend(_MS_PER_MOVE)
                fit = best_fit(ground, gang, evictor.budget)
                if not fit:
                    return victim
                clearing.moves[victim] = fit.seating
                added.append(_tenant(ground, gang, fit.seating, victims.ids[victim]))
                fleet.add(added[-1])
        finally:
            for tenant in added:
                fleet.remove(tenant.allocation.id)
    return None


def _solve_together(evictor: Evictor, among: Bools, best: Clearing | None) -> tuple[Clearing | None, bool]:
    """One model for the gang and for the new place of every victim that could be part of a cheaper answer."""
    ground, victims = evictor.ground, evictor.victims
    members = [v for v in among.nonzero()[0].tolist() if not best or evictor.weights[v] < best.weight]
    crews = len(evictor.gang.crews) + sum(len(victims.tenants[v].allocation.pod_sets) for v in members)
    if crews * len(ground.tree) > min(_MOST_JOINT_VARIABLES, evictor.budget.left_ms / MS_PER_VARIABLE):
        return best, False
    # Importing the solver takes over a second.
    from moorage_placement.core.fit.assignment_model import Site
    from moorage_placement.core.preemption.victim_model import Eviction, cheapest

    own = [crew.pod_set for crew in evictor.gang.crews]
    everyone = [*own, *(pod_set for v in members for pod_set in victims.tenants[v].allocation.pod_sets)]
    ports = tuple(port for pod_set in everyone for port in pod_set.host_ports)
    gangs: dict[int | None, tuple[Ground, Gang]] = {None: (ground, gang_of(own, ground.tree, ports))}
    gangs |= {victim: _as_gang(evictor, victim, ports) for victim in members if not victims.leaving[victim]}
    resources = tuple(sorted({resource for _, gang in gangs.values() for resource in gang.resources}))
    table = Occupancy(ground, resources, victims)
    rows = np.isin(table.victim, members).nonzero()[0]
    freed, at = table.freed(rows), np.arange(len(ground.tree))
    sites = []
    for victim, (seen_as, gang) in gangs.items():
        theirs = freed[ground.tree.position_of[seen_as.tree.slots]]
        left = {
            r: amounts + theirs[:, column] for column, (r, amounts) in enumerate(seen_as.left(resources, at).items())
        }
        sites.append(Site(seen_as, gang, at, left, victim))
    occupants = {int(ground.tree.slots[position]): pairs for position, pairs in table.on_nodes(rows).items()}
    below = best.weight if best else None
    solved = cheapest(
        Eviction(sites, resources, occupants, members, evictor.weights, evictor.bounds, below), evictor.budget
    )
    if solved.victims is None or not solved.seatings[0]:
        return best, solved.proved
    moves = {
        site.victim: seating
        for site, seating in zip(sites, solved.seatings, strict=True)
        if seating and site.victim is not None
    }
    return Clearing(solved.victims, solved.seatings[0], evictor.weigh(solved.victims), 0.0, moves), solved.proved


def _shape(tenant: Tenant) -> tuple[object, ...]:
    held = tenant.allocation
    return held.levels, *(value.replace(pod_set, name="") for pod_set in held.pod_sets)


def _stuck_like(evictor: Evictor, stuck: int, movable: Bools, moved: Collection[int]) -> list[int]:
    """The victims that would find no place for the same reason: those of its shape that have not just found one."""
    victims = evictor.victims
    gpus, shape = victims.tenants[stuck].gpus, _shape(victims.tenants[stuck])
    peers = [v for v in (movable & ~victims.leaving).nonzero()[0].tolist() if victims.tenants[v].gpus == gpus]
    evictor.budget.spend(len(peers) * 0.002)
    return [victim for victim in peers if victim not in moved and _shape(victims.tenants[victim]) == shape]


def _in_tier(evictor: Evictor, whole: Prospect) -> Clearing | None:
    among, movable = whole.among, whole.among.copy()
    floor, best = None, None
    prospect: Prospect | None = whole
    while prospect and (clearing := cheapest_in(evictor, prospect)):
        floor = clearing.weight * (1 - clearing.gap) if floor is None else floor
        clearing = evictor.polished(clearing)
        stuck = _move_in_turn(evictor, clearing)
        if stuck is None:
            best = clearing
            break
        movable[_stuck_like(evictor, stuck, movable, clearing.moves)] = False
        prospect = evictor.prospect(movable) if evictor.charge(8) else None
    if floor is None or (best and best.weight <= floor):
        return best
    best, proved = _solve_together(evictor, among, best)
    if best:
        return replace(best, gap=0.0 if proved else 1 - floor / max(best.weight, 1))
    if not proved:
        raise OutOfTimeError
    return None


def defragment(evictor: Evictor) -> Clearing | None:
    """None is a proof that no moves make room."""
    asked = sum(crew.count * crew.needs.get(GPU, 0) for crew in evictor.gang.crews)
    usable = evictor.ground.free()[0][0] + sum(
        tenant.gpus for tenant in compress(evictor.victims.tenants, evictor.victims.leaving)
    )
    return lowest_tier(evictor, lambda prospect: _in_tier(evictor, prospect)) if asked <= usable else None
