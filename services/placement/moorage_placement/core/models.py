"""The CP-SAT models. Each constraint and each objective is one function.

A variable says how many pods a node *could* take, and the constraints ask for enough room, not for an exact count.
That lets alike nodes share a variable. The packer then seats the pods within the room that the solver found.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from ortools.sat.python.cp_model import CpModel, CpSolver, IntVar, LinearExpr

from moorage_placement.core.arrays import Ints
from moorage_placement.core.bounds import Bounds, Ceiling, Pool
from moorage_placement.core.budget import MS_PER_VARIABLE, Budget
from moorage_placement.core.gang import Crew, Gang, Seating
from moorage_placement.core.ground import Ground, Left
from moorage_placement.core.in_turn import marks
from moorage_placement.core.packing import Packer
from moorage_placement.core.sat import Expression, minimise

# By slot: pairs of a victim and its use of each resource.
Occupants = Mapping[int, Sequence[tuple[int, Sequence[int]]]]


class Site(NamedTuple):
    """Where a gang may go, with what would be left there if every victim went."""

    ground: Ground
    gang: Gang
    at: Ints
    left: Left
    # The gang needs a place only if this victim is evicted.
    victim: int | None = None


class _Bunch(NamedTuple):
    """Nodes that are alike, and how many pods of one crew each of them takes."""

    positions: list[int]
    pods: IntVar
    most: int


class _Placed:
    """One gang's variables."""

    def __init__(self, model: CpModel, site: Site, present: Expression, looks: Mapping[int, object] | None) -> None:
        self.site = site
        self.bunches = [_bunches(model, site, crew, looks) for crew in site.gang.crews]
        self.homes: dict[str | int, dict[int, IntVar]] = {}
        pairs = list(zip(site.gang.crews, self.bunches, strict=True))
        for crew, bunches in pairs:
            room = _room_in_whole_slices(model, site.ground, crew, bunches)
            if crew.group not in self.homes:
                self.homes[crew.group] = _one_domain(model, room, present)
            for domain, chosen in self.homes[crew.group].items():
                model.add(room.get(domain, 0) >= crew.count * chosen)
        _one_pod_per_value(model, site.ground, pairs)

    def seating(self, solver: CpSolver, budget: Budget) -> Seating:
        ground, seating = self.site.ground, []
        for crew, bunches in zip(self.site.gang.crews, self.bunches, strict=True):
            home = next(domain for domain, chosen in self.homes[crew.group].items() if solver.value(chosen))
            rooms = {
                position: pods
                for bunch in bunches
                if (pods := solver.value(bunch.pods))
                for position in bunch.positions
            }
            at = np.array(sorted(rooms))
            at = at[ground.tree.above[crew.required][at] == home]
            packed = Packer(ground, crew, at, np.array([rooms[position] for position in at.tolist()]), budget).greedy()
            assert packed
            seating.append(packed.seats)
        return seating


def _bunches(model: CpModel, site: Site, crew: Crew, looks: Mapping[int, object] | None) -> list[_Bunch]:
    rooms = np.minimum(site.ground.on_nodes(crew, site.at, site.left), crew.count)
    at, rooms = site.at[rooms > 0], rooms[rooms > 0]
    narrowest = max(depth for depth, unit in enumerate(crew.units) if unit > 1 or depth == crew.required)
    domains = site.ground.tree.above[narrowest][at].tolist()
    alike: dict[tuple[int, int, object], list[int]] = {}
    for position, most, domain in zip(at.tolist(), rooms.tolist(), domains, strict=True):
        alike.setdefault((most, domain, looks[position] if looks else position), []).append(position)
    return [_Bunch(positions, model.new_int_var(0, most, ""), most) for (most, _, _), positions in alike.items()]


def _room_in_whole_slices(model: CpModel, ground: Ground, crew: Crew, bunches: list[_Bunch]) -> dict[int, Expression]:
    """The pods that each domain of the required depth takes."""
    terms: list[tuple[int, Expression]] = [(b.positions[0], b.pods * len(b.positions)) for b in bunches]
    room: dict[int, Expression] = {}
    for depth in range(ground.tree.leaf, crew.required - 1, -1):
        unit = crew.units[depth]
        if unit == 1 and depth > crew.required:
            continue
        families: dict[int, list[tuple[int, Expression]]] = {}
        for domain, term in zip(ground.tree.above[depth][[p for p, _ in terms]].tolist(), terms, strict=True):
            families.setdefault(domain, []).append(term)
        room = {domain: LinearExpr.sum([term for _, term in family]) for domain, family in families.items()}
        for domain in room if unit > 1 else ():
            slices = model.new_int_var(0, crew.count // unit, "")
            model.add(slices * unit <= room[domain])
            room[domain] = slices * unit
        terms = [(families[domain][0][0], pods) for domain, pods in room.items()]
    return room


def _one_domain(model: CpModel, domains: Iterable[int], present: Expression) -> dict[int, IntVar]:
    chosen = {domain: model.new_bool_var("") for domain in domains}
    model.add(LinearExpr.sum(list(chosen.values())) == present)
    return chosen


def _one_pod_per_value(model: CpModel, ground: Ground, crews: Iterable[tuple[Crew, list[_Bunch]]]) -> None:
    sharing: dict[object, list[IntVar]] = {}
    for crew, bunches in crews:
        for bunch in bunches if crew.one_per else ():
            for mark in marks(ground, crew, bunch.positions[0]):
                sharing.setdefault(mark, []).append(bunch.pods)
    for pods in sharing.values():
        if len(pods) > 1:
            model.add(LinearExpr.sum(pods) <= 1)


def _within_capacity(
    model: CpModel, asks: Sequence[tuple[_Bunch, int]], left: int, freeing: Sequence[tuple[IntVar, int]]
) -> None:
    """One resource of one node. `left` is below zero on an overcommitted node, which may also stay unused."""
    most = sum(bunch.most * amount for bunch, amount in asks)
    if most <= left:
        return
    if len(asks) == 1:
        bunch, amount = asks[0]
        at_best = left + sum(use for _, use in freeing)
        vital = [(evicted, use) for evicted, use in freeing if at_best - use < amount]
        # These bind the linear relaxation far more tightly than the sum below, and often replace it.
        for evicted, _ in vital:
            model.add(bunch.pods <= bunch.most * evicted)
        if left + sum(use for _, use in vital) >= most:
            return
    asked = LinearExpr.weighted_sum([bunch.pods for bunch, _ in asks], [amount for _, amount in asks])
    freed = LinearExpr.weighted_sum([evicted for evicted, _ in freeing], [min(use, most - left) for _, use in freeing])
    if left >= 0:
        model.add(asked <= left + freed)
        return
    used = model.new_bool_var("")
    model.add(asked <= most * used)
    model.add(asked <= left * used + freed)


def _share_nodes(
    model: CpModel,
    gangs: Sequence[_Placed],
    resources: Sequence[str],
    occupants: Occupants,
    evicted: Mapping[int, IntVar],
) -> None:
    on_node: dict[int, list[tuple[_Bunch, Crew]]] = {}
    for placed in gangs:
        slots = placed.site.ground.tree.slots
        for crew, bunches in zip(placed.site.gang.crews, placed.bunches, strict=True):
            for bunch in bunches:
                on_node.setdefault(int(slots[bunch.positions[0]]), []).append((bunch, crew))
    ground = gangs[0].site.ground
    lefts = ground.left(tuple(resources), ground.tree.position_of[list(on_node)])
    for column, (resource, amounts) in enumerate(lefts.items()):
        for (slot, takers), left in zip(on_node.items(), amounts.tolist(), strict=True):
            asks = [(bunch, crew.needs[resource]) for bunch, crew in takers if resource in crew.needs]
            if asks and sum(bunch.most * amount for bunch, amount in asks) > left:
                freeing = [(evicted[victim], use[column]) for victim, use in occupants.get(slot, ()) if use[column]]
                _within_capacity(model, asks, left, freeing)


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


def _domains_used(model: CpModel, placed: _Placed) -> list[dict[int, IntVar]]:
    """Whether the gang uses each domain, from the nodes up."""
    tree = placed.site.ground.tree
    used: list[dict[int, IntVar]] = [{}]
    for bunch in (bunch for bunches in placed.bunches for bunch in bunches):
        if bunch.positions[0] not in used[0]:
            used[0][bunch.positions[0]] = model.new_bool_var("")
        model.add(bunch.pods <= bunch.most * used[0][bunch.positions[0]])
    for depth in range(tree.leaf, 1, -1):
        parents = tree.parent[depth][list(used[-1])].tolist()
        outer = {parent: model.new_bool_var("") for parent in dict.fromkeys(parents)}
        for parent, inner in zip(parents, used[-1].values(), strict=True):
            model.add_implication(inner, outer[parent])
        used.append(outer)
    return used


def _enough_domains(model: CpModel, placed: _Placed, used: list[dict[int, IntVar]]) -> None:
    """Implied by the rest. It shows the linear relaxation that one roomy domain is not enough."""
    ground, relaxed = placed.site.ground, placed.site.gang.relaxed()
    for room, domains in zip(ground.room(relaxed)[::-1], used, strict=False):
        rooms = np.minimum(room[list(domains)], relaxed.count).tolist()
        model.add(LinearExpr.weighted_sum(list(domains.values()), rooms) >= relaxed.count)


def _fewest_then_tightest(model: CpModel, placed: _Placed) -> list[tuple[Expression, int]]:
    used = _domains_used(model, placed)
    _enough_domains(model, placed, used)
    objectives: list[tuple[Expression, int]] = [(LinearExpr.sum(list(d.values())), len(d)) for d in reversed(used)]
    for free, domains in zip(placed.site.ground.free()[::-1], used, strict=False):
        gpus = free[list(domains)].tolist()
        objectives.append((LinearExpr.weighted_sum(list(domains.values()), gpus), sum(gpus)))
    return objectives


def _fullest_nodes(model: CpModel, placed: _Placed) -> list[tuple[Expression, int]]:
    for crew, bunches in zip(placed.site.gang.crews, placed.bunches, strict=True):
        model.add(LinearExpr.sum([bunch.pods for bunch in bunches]) == crew.count)
    every = [bunch for bunches in placed.bunches for bunch in bunches]
    gpus = placed.site.ground.free()[-1][[bunch.positions[0] for bunch in every]].tolist()
    return [(LinearExpr.weighted_sum([bunch.pods for bunch in every], gpus), 1 << 40)]


def neatest(ground: Ground, gang: Gang, at: Ints, left: Left, budget: Budget) -> tuple[Seating | None, bool]:
    """The best seating on some nodes without victims, and whether that is proved."""
    live = np.any([ground.on_nodes(crew, at, left) > 0 for crew in gang.crews], axis=0)
    if not budget.spend(int(live.sum()) * (len(gang.crews) + 1) * MS_PER_VARIABLE):
        return None, False
    model = CpModel()
    placed = _Placed(model, Site(ground, gang, at, left), 1, None)
    _share_nodes(model, [placed], gang.resources, {}, {})
    outcome = minimise(model, (_fewest_then_tightest if gang.close else _fullest_nodes)(model, placed), budget)
    return placed.seating(outcome.solver, budget) if outcome.solver else None, outcome.proved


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
    gangs = [_Placed(model, site, 1 if site.victim is None else evicted[site.victim], looks) for site in problem.sites]
    if gangs:
        _share_nodes(model, gangs, problem.resources, problem.occupants, evicted)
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
