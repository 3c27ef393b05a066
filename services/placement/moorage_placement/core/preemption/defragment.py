"""The cheapest victims that make room and can all be placed again elsewhere."""

from collections.abc import Collection
from dataclasses import replace
from itertools import compress

import numpy as np

from moorage.model import value
from moorage.model.fleet import Ranks
from moorage.model.placement import Allocation
from moorage_placement.core.fit.fit import best_fit
from moorage_placement.core.fit.ranks import ranks_of
from moorage_placement.core.index.allocations import AllocationInfo
from moorage_placement.core.index.arrays import Bools
from moorage_placement.core.index.gang import Assignment, Gang, gang_of
from moorage_placement.core.index.view import View
from moorage_placement.core.index.work_limit import MS_PER_VARIABLE, OutOfTimeError
from moorage_placement.core.preemption.candidates import Occupancy
from moorage_placement.core.preemption.problem import FreedFleet, PreemptionPlan, Problem
from moorage_placement.core.preemption.tiers import lowest_tier
from moorage_placement.core.preemption.victim_search import cheapest_in

# Pod sets times nodes. A larger model takes far more time and memory than the work limit counts.
_MOST_JOINT_VARIABLES = 10_000
_MS_PER_MOVE = 0.3


def _as_gang(problem: Problem, victim: int, ports: tuple[str, ...] = ()) -> tuple[View, Gang]:
    """A victim restarts whole, with the ranks that had finished."""
    spec = problem.victims.allocations[victim].spec
    view = problem.view.cache.view(spec.levels)
    return view, gang_of(spec.pod_sets, view.tree, view.fleet.accelerators, ports)


def moved_to(problem: Problem, plan: PreemptionPlan, victim: int) -> tuple[Ranks, ...]:
    return ranks_of(*_as_gang(problem, victim), plan.moves[victim]) if victim in plan.moves else ()


def _allocation(view: View, gang: Gang, assignment: Assignment, name: str) -> AllocationInfo:
    specs = tuple(pod_set.spec for pod_set in gang.pod_sets)
    return view.fleet.resolve(Allocation(f"\0moved {name}", specs, ranks_of(view, gang, assignment)))


def _move_one_by_one(problem: Problem, plan: PreemptionPlan) -> int | None:
    """Finds the victims new places, largest first. Returns the first that has none."""
    fleet, victims, allocations = problem.view.fleet, problem.victims, problem.victims.allocations
    moving = sorted((v for v in plan.victims if not victims.leaving[v]), key=lambda v: (-allocations[v].devices, v))
    added = [_allocation(problem.view, problem.gang, plan.assignment, "")]
    with fleet.assuming(removed=[allocations[victim] for victim in plan.victims], added=added):
        placed = []
        try:
            for victim in moving:
                view, gang = _as_gang(problem, victim)
                problem.work.spend(_MS_PER_MOVE)
                fit = best_fit(view, gang, problem.work)
                if not fit:
                    return victim
                plan.moves[victim] = fit.assignment
                placed.append(_allocation(view, gang, fit.assignment, victims.allocations[victim].spec.id))
                fleet.add(placed[-1])
        finally:
            for allocation in placed:
                fleet.remove(allocation.spec.id)
    return None


def _solve_jointly(problem: Problem, among: Bools, best: PreemptionPlan | None) -> tuple[PreemptionPlan | None, bool]:
    """One model for the gang and for the new place of every victim that could be part of a cheaper answer."""
    view, victims = problem.view, problem.victims
    members = [v for v in among.nonzero()[0].tolist() if not best or problem.weights[v] < best.weight]
    set_count = len(problem.gang.pod_sets) + sum(len(victims.allocations[v].spec.pod_sets) for v in members)
    if set_count * len(view.tree) > min(_MOST_JOINT_VARIABLES, problem.work.left_ms / MS_PER_VARIABLE):
        return best, False
    # Importing the solver takes over a second.
    from moorage_placement.core.fit.assignment_model import GangScope
    from moorage_placement.core.preemption.victim_model import ModelInput, solve

    own = [pod_set.spec for pod_set in problem.gang.pod_sets]
    everyone = [*own, *(spec for v in members for spec in victims.allocations[v].spec.pod_sets)]
    ports = tuple(port for spec in everyone for port in spec.host_ports)
    gangs: dict[int | None, tuple[View, Gang]] = {None: (view, gang_of(own, view.tree, view.fleet.accelerators, ports))}
    gangs |= {victim: _as_gang(problem, victim, ports) for victim in members if not victims.leaving[victim]}
    resources = tuple(sorted({resource for _, gang in gangs.values() for resource in gang.resources}))
    table = Occupancy(view, resources, victims)
    rows = np.isin(table.victim, members).nonzero()[0]
    freed, at = table.freed(rows), np.arange(len(view.tree))
    scopes = []
    for victim, (own_view, gang) in gangs.items():
        own_freed, now = freed[view.tree.position_of[own_view.tree.node_ids]], own_view.left(resources, at)
        left = {resource: now[resource] + own_freed[:, column] for column, resource in enumerate(resources)}
        scopes.append(GangScope(own_view, gang, at, left, victim))
    occupants = {int(view.tree.node_ids[position]): pairs for position, pairs in table.on_nodes(rows).items()}
    below = best.weight if best else None
    inputs = ModelInput(scopes, resources, occupants, members, problem.weights, problem.constraints, below)
    evicted, assignments, proved, _ = solve(inputs, problem.work)
    if evicted is None or not assignments[0]:
        return best, proved
    plan = problem.plan(evicted, assignments[0])
    plan.moves = {v: moved for v, moved in zip(gangs, assignments, strict=True) if moved and v is not None}
    return plan, proved


def _shape(allocation: AllocationInfo) -> tuple[object, ...]:
    return allocation.spec.levels, *(value.replace(pod_set, name="") for pod_set in allocation.spec.pod_sets)


def _stuck_like(problem: Problem, stuck: int, movable: Bools, moved: Collection[int]) -> list[int]:
    """The victims that would find no place for the same reason: those of its shape that have not just found one."""
    victims = problem.victims
    gpus, shape = victims.allocations[stuck].devices, _shape(victims.allocations[stuck])
    peers = [v for v in (movable & ~victims.leaving).nonzero()[0].tolist() if victims.allocations[v].devices == gpus]
    problem.work.spend(len(peers) * 0.002)
    return [victim for victim in peers if victim not in moved and _shape(victims.allocations[victim]) == shape]


def _in_tier(problem: Problem, whole: FreedFleet) -> PreemptionPlan | None:
    """Retries without the victims that cannot move. If that misses the first try's bound, solves one joint model."""
    among, movable = whole.among, whole.among.copy()
    bound, best = None, None
    freed: FreedFleet | None = whole
    while freed and (plan := cheapest_in(problem, freed)):
        bound = plan.weight * (1 - plan.gap) if bound is None else bound
        plan = problem.break_ties(plan)
        stuck = _move_one_by_one(problem, plan)
        if stuck is None:
            best = plan
            break
        movable[_stuck_like(problem, stuck, movable, plan.moves)] = False
        freed = problem.fleet_without(movable) if problem.charge(8) else None
    if bound is None or (best and best.weight <= bound):
        return best
    best, proved = _solve_jointly(problem, among, best)
    if best:
        return replace(best, gap=0.0 if proved else 1 - bound / max(best.weight, 1))
    if not proved:
        raise OutOfTimeError
    return None


def defragment(problem: Problem) -> PreemptionPlan | None:
    """None is a proof that no moves make room."""
    leaving = compress(problem.victims.allocations, problem.victims.leaving)
    usable = problem.view.free()[0][0] + sum(allocation.devices for allocation in leaving)
    return lowest_tier(problem, lambda freed: _in_tier(problem, freed)) if problem.gang.devices <= usable else None
