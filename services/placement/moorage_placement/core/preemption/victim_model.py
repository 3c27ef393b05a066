"""The CP-SAT model that chooses nodes and victims together."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ortools.sat.python.cp_model import CpModel, LinearExpr

from moorage_placement.core.fit.assignment_model import Evicted, GangScope, GangVars, Occupants, add_node_capacities
from moorage_placement.core.fit.cpsat import Expression, minimise
from moorage_placement.core.index.gang import Assignment
from moorage_placement.core.index.work_limit import MS_PER_VARIABLE, WorkLimit
from moorage_placement.core.preemption.victim_constraints import CapConstraint, NeedPool, VictimConstraints


def _freed_by(model: CpModel, pool: NeedPool, evicted: Evicted) -> Expression:
    own = [evicted[victim] * amount for victim, amount in pool.charges.items() if victim in evicted]
    total = LinearExpr.sum([*own, *(_freed_by(model, part, evicted) for part in pool.parts)])
    counted = model.new_int_var(0, pool.limit, "")
    model.add(counted <= total)
    return counted


def _add_cap(model: CpModel, cap: CapConstraint, evicted: Evicted) -> None:
    at_most = cap.spec.at_most
    charges = {victim: min(amount, at_most + 1) for victim, amount in cap.charges.items() if victim in evicted}
    taken = LinearExpr.weighted_sum([evicted[victim] for victim in charges], list(charges.values()))
    if not (cap.spec.last_may_cross and at_most):
        model.add(taken <= at_most)
        return
    # One evicted victim, the last, may cross the cap, so its charge is left out of the sum.
    last = {amount: model.new_bool_var("") for amount in sorted(set(charges.values()))}
    model.add_at_most_one(last.values())
    for amount, crosses in last.items():
        model.add(crosses <= LinearExpr.sum([evicted[victim] for victim in charges if charges[victim] == amount]))
    model.add(taken - LinearExpr.weighted_sum(list(last.values()), list(last)) <= at_most - 1)


class ModelInput(NamedTuple):
    """With no scopes, the model only looks for the cheapest victims that meet the needs and caps."""

    scopes: Sequence[GangScope]
    resources: Sequence[str]
    occupants: Occupants
    victims: Collection[int]
    weights: Sequence[int]
    constraints: VictimConstraints
    # Only a lower weight is of interest.
    below: int | None


class Solution(NamedTuple):
    victims: set[int] | None
    # By scope. None for a victim that stays.
    assignments: list[Assignment | None]
    proved: bool
    bound: int


def _node_keys(inputs: ModelInput) -> dict[int, object] | None:
    """Equal for nodes that one pod set cannot tell apart. Several pod sets may need to use such nodes differently."""
    if len(inputs.scopes) != 1 or len(inputs.scopes[0].gang.pod_sets) != 1 or inputs.scopes[0].gang.pod_sets[0].one_per:
        return None
    view, _, at, _, _ = inputs.scopes[0]
    lefts = zip(*(amounts.tolist() for amounts in view.left(tuple(inputs.resources), at).values()), strict=True)
    return {
        position: (left, *((victim, *use) for victim, use in inputs.occupants.get(node_id, ())))
        for position, node_id, left in zip(at.tolist(), view.tree.node_ids[at].tolist(), lefts, strict=True)
    }


def solve(inputs: ModelInput, work: WorkLimit) -> Solution:
    size = len(inputs.victims) + sum(len(scope.at) * len(scope.gang.pod_sets) for scope in inputs.scopes)
    if not work.spend(size * MS_PER_VARIABLE):
        return Solution(None, [], False, 0)
    model, keys = CpModel(), _node_keys(inputs)
    evicted = {victim: model.new_bool_var("") for victim in sorted(inputs.victims)}
    gangs = [GangVars(model, each, 1 if each.victim is None else evicted[each.victim], keys) for each in inputs.scopes]
    if gangs:
        add_node_capacities(model, gangs, inputs.resources, inputs.occupants, evicted)
    for need in inputs.constraints.needs:
        model.add(_freed_by(model, need, evicted) == need.limit)
    for cap in inputs.constraints.caps:
        _add_cap(model, cap, evicted)
    lost_work = LinearExpr.weighted_sum(list(evicted.values()), [inputs.weights[victim] for victim in evicted])
    if inputs.below is not None:
        model.add(lost_work < inputs.below)
    solver, proved, bound = minimise(model, [(lost_work, 0)], work)
    if not solver:
        return Solution(None, [], proved, bound)
    victims = {victim for victim, variable in evicted.items() if solver.value(variable)}
    assignments = [g.assignment(solver, work) if g.scope.victim in (None, *victims) else None for g in gangs]
    return Solution(victims, assignments, proved, bound)
