"""The CP-SAT model for the assignment with the lowest topology cost, without victims."""

import numpy as np
from ortools.sat.python.cp_model import CpModel, IntVar, LinearExpr

from moorage_placement.core.fit.assignment_model import GangScope, GangVars, add_node_capacities
from moorage_placement.core.fit.cpsat import Expression, minimise
from moorage_placement.core.index.arrays import Ints
from moorage_placement.core.index.gang import Assignment, Gang
from moorage_placement.core.index.view import Left, View
from moorage_placement.core.index.work_limit import MS_PER_VARIABLE, WorkLimit


def _domains_used(model: CpModel, variables: GangVars) -> list[dict[int, IntVar]]:
    """Whether the gang uses each domain, from the nodes up."""
    tree = variables.scope.view.tree
    used: list[dict[int, IntVar]] = [{}]
    for node_class in (node_class for classes in variables.classes for node_class in classes):
        if node_class.positions[0] not in used[0]:
            used[0][node_class.positions[0]] = model.new_bool_var("")
        model.add(node_class.pods <= node_class.most * used[0][node_class.positions[0]])
    for depth in range(tree.leaf, 1, -1):
        parents = tree.parent[depth][list(used[-1])].tolist()
        outer = {parent: model.new_bool_var("") for parent in dict.fromkeys(parents)}
        for parent, inner in zip(parents, used[-1].values(), strict=True):
            model.add_implication(inner, outer[parent])
        used.append(outer)
    return used


def _enough_domains(model: CpModel, variables: GangVars, used: list[dict[int, IntVar]]) -> None:
    """A redundant constraint that tightens the linear relaxation: the domains in use must take every pod."""
    view, relaxed = variables.scope.view, variables.scope.gang.relaxed()
    for room, domains in zip(view.room(relaxed)[::-1], used, strict=False):
        rooms = np.minimum(room[list(domains)], relaxed.count).tolist()
        model.add(LinearExpr.weighted_sum(list(domains.values()), rooms) >= relaxed.count)


def _fewest_then_tightest(model: CpModel, variables: GangVars) -> list[tuple[Expression, int]]:
    used = _domains_used(model, variables)
    _enough_domains(model, variables, used)
    objectives: list[tuple[Expression, int]] = [(LinearExpr.sum(list(d.values())), len(d)) for d in reversed(used)]
    for free, domains in zip(variables.scope.view.free()[::-1], used, strict=False):
        gpus = free[list(domains)].tolist()
        objectives.append((LinearExpr.weighted_sum(list(domains.values()), gpus), sum(gpus)))
    return objectives


def _fullest_nodes(model: CpModel, variables: GangVars) -> list[tuple[Expression, int]]:
    for pod_set, classes in zip(variables.scope.gang.pod_sets, variables.classes, strict=True):
        model.add(LinearExpr.sum([node_class.pods for node_class in classes]) == pod_set.count)
    every = [node_class for classes in variables.classes for node_class in classes]
    gpus = variables.scope.view.free()[-1][[node_class.positions[0] for node_class in every]].tolist()
    return [(LinearExpr.weighted_sum([node_class.pods for node_class in every], gpus), 1 << 40)]


def solve_topology(view: View, gang: Gang, at: Ints, left: Left, work: WorkLimit) -> tuple[Assignment | None, bool]:
    """The best assignment on some nodes without victims, and whether that is proved."""
    live = np.any([view.room_on_nodes(pod_set, at, left) > 0 for pod_set in gang.pod_sets], axis=0)
    if not work.spend(int(live.sum()) * (len(gang.pod_sets) + 1) * MS_PER_VARIABLE):
        return None, False
    model = CpModel()
    variables = GangVars(model, GangScope(view, gang, at, left), 1, None)
    add_node_capacities(model, [variables], gang.resources, {}, {})
    objectives = _fewest_then_tightest if gang.wants_topology else _fullest_nodes
    outcome = minimise(model, objectives(model, variables), work)
    return variables.assignment(outcome.solver, work) if outcome.solver else None, outcome.proved
