"""Runs CP-SAT on objectives in strict order, the same way every time."""

from collections.abc import Sequence
from typing import NamedTuple

from ortools.sat.python import cp_model

from moorage_placement.core.index.work_limit import WorkLimit

Expression = cp_model.LinearExpr | int

_MS_PER_SOLVE = 1.0
# CP-SAT's deterministic second takes several real ones on these models.
_MS_PER_DETERMINISTIC_SECOND = 3_000
_WIDEST_OBJECTIVE = 1 << 32


class Outcome(NamedTuple):
    # Has the values of the best solution. None if there is none, or none was found.
    solver: cp_model.CpSolver | None
    proved: bool
    # No solution has a lower first objective.
    bound: int = 0


def _merged(objectives: Sequence[tuple[Expression, int]]) -> list[Expression]:
    """Combines neighbouring objectives into one weighted sum while it stays small, to save solves."""
    merged: list[Expression] = []
    span = _WIDEST_OBJECTIVE
    for expression, most in objectives:
        span *= most + 1
        if merged and span < _WIDEST_OBJECTIVE:
            merged[-1] = merged[-1] * (most + 1) + expression
        else:
            merged.append(expression)
            span = most + 1
    return merged


def _solver(work: WorkLimit) -> cp_model.CpSolver:
    solver = cp_model.CpSolver()
    settings = solver.parameters
    settings.num_workers = 1
    settings.random_seed = 1
    settings.max_deterministic_time = work.left_ms / _MS_PER_DETERMINISTIC_SECOND
    settings.linearization_level = 2
    settings.cp_model_probing_level = 0
    settings.symmetry_level = 0
    settings.catch_sigint_signal = False
    return solver


def minimise(model: cp_model.CpModel, objectives: Sequence[tuple[Expression, int]], work: WorkLimit) -> Outcome:
    """Each objective comes with the most that it can be."""
    best = None
    for objective in _merged(objectives):
        if not work.spend(_MS_PER_SOLVE):
            return Outcome(best, False)
        model.minimize(objective)
        solver = _solver(work)
        status = solver.solve(model)
        work.spend(solver.deterministic_time * _MS_PER_DETERMINISTIC_SECOND)
        if status == cp_model.INFEASIBLE:
            return Outcome(None, True)
        if status != cp_model.OPTIMAL:
            found = solver if status == cp_model.FEASIBLE else best
            return Outcome(found, False, max(0, int(solver.best_objective_bound)))
        best = solver
        model.add(objective == solver.value(objective))
    return Outcome(best, True)
