"""The CP-SAT model that chooses nodes and victims together."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ortools.sat.python.cp_model import CpModel, IntVar, LinearExpr

from moorage_placement.core.fit.assignment_model import Occupants, Placed, Site, share_nodes
from moorage_placement.core.fit.cpsat import Expression, minimise
from moorage_placement.core.index.gang import Seating
from moorage_placement.core.index.work_limit import MS_PER_VARIABLE, Budget
from moorage_placement.core.preemption.victim_constraints import Bounds, Ceiling, Pool


def _freed_by(model: CpModel, pool: Pool, evicted: Mapping[int, IntVar]) -> Expression:
    own = [evicted[victim] * amount for victim, amount in pool.charges.items() if victim in evicted]
    total = LinearExpr.sum([*own, *(_freed_by(model, part, evicted) for part in pool.parts)])
    counted = model.new_int_var(0, pool.limit, "")
    model.add(counted <= total)
    return counted


def _under_ceiling(model: CpModel, ceiling: Ceiling, evicted: Mapping[int, IntVar]) -> None:
    at_most = ceiling.cap.at_most
    charges = {victim: min(amount, at_most + 1) for victim, amount in ceiling.charges.items() if victim in evicted}
    taken = LinearExpr.weighted_sum([evicted[victim] for victim in charges], list(charges.values()))
    if not (ceiling.cap.last_may_cross and at_most):
        model.add(taken <= at_most)
        return
    last = {amount: model.new_bool_var("") for amount in sorted(set(charges.values()))}
    model.add_at_most_one(last.values())
    for amount, crosses in last.items():
        model.add(crosses <= LinearExpr.sum([evicted[victim] for victim in charges if charges[victim] == amount]))
    model.add(taken - LinearExpr.weighted_sum(list(last.values()), list(last)) <= at_most - 1)


class Eviction(NamedTuple):
    """What to solve for the cheapest victims. With no sites, only the bounds count."""

    sites: Sequence[Site]
    resources: Sequence[str]
    occupants: Occupants
    victims: Collection[int]
    weights: Sequence[int]
    bounds: Bounds
    # Only a lower weight is of interest.
    below: int | None


class Solved(NamedTuple):
    victims: set[int] | None
    # By site. None for a victim that stays.
    seatings: list[Seating | None]
    proved: bool
    floor: int


def _looks(problem: Eviction) -> dict[int, object] | None:
    """Equal for nodes that one crew cannot tell apart. Several crews may have to use alike nodes differently."""
    if len(problem.sites) != 1 or len(problem.sites[0].gang.crews) != 1 or problem.sites[0].gang.crews[0].one_per:
        return None
    ground, _, at, _, _ = problem.sites[0]
    lefts = zip(*(amounts.tolist() for amounts in ground.left(tuple(problem.resources), at).values()), strict=True)
    return {
        position: (left, *((victim, *use) for victim, use in problem.occupants.get(slot, ())))
        for position, slot, left in zip(at.tolist(), ground.tree.slots[at].tolist(), lefts, strict=True)
    }


def cheapest(problem: Eviction, budget: Budget) -> Solved:
    """Chooses nodes and victims together."""
    size = len(problem.victims) + sum(len(site.at) * len(site.gang.crews) for site in problem.sites)
    if not budget.spend(size * MS_PER_VARIABLE):
        return Solved(None, [], False, 0)
    model, looks = CpModel(), _looks(problem)
    evicted = {victim: model.new_bool_var("") for victim in sorted(problem.victims)}
    gangs = [Placed(model, site, 1 if site.victim is None else evicted[site.victim], looks) for site in problem.sites]
    if gangs:
        share_nodes(model, gangs, problem.resources, problem.occupants, evicted)
    for need in problem.bounds.needs:
        model.add(_freed_by(model, need, evicted) == need.limit)
    for ceiling in problem.bounds.ceilings:
        _under_ceiling(model, ceiling, evicted)
    lost_work = LinearExpr.weighted_sum(list(evicted.values()), [problem.weights[victim] for victim in evicted])
    if problem.below is not None:
        model.add(lost_work < problem.below)
    solver, proved, floor = minimise(model, [(lost_work, 0)], budget)
    if not solver:
        return Solved(None, [], proved, floor)
    victims = {victim for victim, variable in evicted.items() if solver.value(variable)}
    seatings = [g.seating(solver, budget) if g.site.victim in (None, *victims) else None for g in gangs]
    return Solved(victims, seatings, proved, floor)
