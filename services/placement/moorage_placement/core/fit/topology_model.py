"""The CP-SAT model for the neatest seating without victims."""

import numpy as np
from ortools.sat.python.cp_model import CpModel, IntVar, LinearExpr

from moorage_placement.core.fit.assignment_model import Placed, Site, share_nodes
from moorage_placement.core.fit.cpsat import Expression, minimise
from moorage_placement.core.index.arrays import Ints
from moorage_placement.core.index.gang import Gang, Seating
from moorage_placement.core.index.view import Ground, Left
from moorage_placement.core.index.work_limit import MS_PER_VARIABLE, Budget


def _domains_used(model: CpModel, placed: Placed) -> list[dict[int, IntVar]]:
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


def _enough_domains(model: CpModel, placed: Placed, used: list[dict[int, IntVar]]) -> None:
    """Implied by the rest. It shows the linear relaxation that one roomy domain is not enough."""
    ground, relaxed = placed.site.ground, placed.site.gang.relaxed()
    for room, domains in zip(ground.room(relaxed)[::-1], used, strict=False):
        rooms = np.minimum(room[list(domains)], relaxed.count).tolist()
        model.add(LinearExpr.weighted_sum(list(domains.values()), rooms) >= relaxed.count)


def _fewest_then_tightest(model: CpModel, placed: Placed) -> list[tuple[Expression, int]]:
    used = _domains_used(model, placed)
    _enough_domains(model, placed, used)
    objectives: list[tuple[Expression, int]] = [(LinearExpr.sum(list(d.values())), len(d)) for d in reversed(used)]
    for free, domains in zip(placed.site.ground.free()[::-1], used, strict=False):
        gpus = free[list(domains)].tolist()
        objectives.append((LinearExpr.weighted_sum(list(domains.values()), gpus), sum(gpus)))
    return objectives


def _fullest_nodes(model: CpModel, placed: Placed) -> list[tuple[Expression, int]]:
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
    placed = Placed(model, Site(ground, gang, at, left), 1, None)
    share_nodes(model, [placed], gang.resources, {}, {})
    outcome = minimise(model, (_fewest_then_tightest if gang.close else _fullest_nodes)(model, placed), budget)
    return placed.seating(outcome.solver, budget) if outcome.solver else None, outcome.proved
