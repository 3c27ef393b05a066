"""The CP-SAT variables and constraints that assign gangs to nodes.

A variable says how many pods a node *could* take, and the constraints ask for enough room, not for an exact count.
That lets equivalent nodes share a variable. The packer then assigns the pods within the room that the solver found.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from ortools.sat.python.cp_model import CpModel, CpSolver, IntVar, LinearExpr

from moorage_placement.core.fit.cpsat import Expression
from moorage_placement.core.fit.packing import Packer
from moorage_placement.core.fit.sequential import one_per_values
from moorage_placement.core.index.arrays import Ints
from moorage_placement.core.index.gang import Assignment, Gang, PodSetInfo
from moorage_placement.core.index.view import Left, View
from moorage_placement.core.index.work_limit import WorkLimit

# By node id: pairs of a victim and its use of each resource.
Occupants = Mapping[int, Sequence[tuple[int, Sequence[int]]]]
# By victim: whether it is evicted.
Evicted = Mapping[int, IntVar]
# By position: a key that is equal for interchangeable nodes. With None, no two nodes are.
NodeKeys = Mapping[int, object] | None


class GangScope(NamedTuple):
    """Where a gang may go, with what would be left there if every victim went."""

    view: View
    gang: Gang
    at: Ints
    left: Left
    # The gang needs a place only if this victim is evicted.
    victim: int | None = None


class _NodeClass(NamedTuple):
    """An equivalence class of nodes, and how many pods of one pod set each of them takes."""

    positions: list[int]
    pods: IntVar
    most: int


class GangVars:
    """One gang's variables and constraints. `present` is 1, or a variable that says whether it needs a place."""

    def __init__(self, model: CpModel, scope: GangScope, present: Expression, keys: NodeKeys) -> None:
        self.scope = scope
        self.classes = [_node_classes(model, scope, pod_set, keys) for pod_set in scope.gang.pod_sets]
        self.group_domains: dict[str | int, dict[int, IntVar]] = {}
        pairs = list(zip(scope.gang.pod_sets, self.classes, strict=True))
        for pod_set, classes in pairs:
            room = _usable_room(model, scope.view, pod_set, classes)
            if pod_set.group not in self.group_domains:
                self.group_domains[pod_set.group] = _one_domain(model, room, present)
            for domain, chosen in self.group_domains[pod_set.group].items():
                model.add(room.get(domain, 0) >= pod_set.count * chosen)
        _one_pod_per_value(model, scope.view, pairs)

    def assignment(self, solver: CpSolver, work: WorkLimit) -> Assignment:
        view, assignment = self.scope.view, []
        for pod_set, classes in zip(self.scope.gang.pod_sets, self.classes, strict=True):
            domain = next(each for each, chosen in self.group_domains[pod_set.group].items() if solver.value(chosen))
            rooms = {position: pods for c in classes if (pods := solver.value(c.pods)) for position in c.positions}
            at = np.array(sorted(rooms))
            at = at[view.tree.domain_of[pod_set.required][at] == domain]
            packed = Packer(view, pod_set, at, np.array([rooms[position] for position in at.tolist()]), work).greedy()
            assert packed
            assignment.append(packed.counts)
        return assignment


def _node_classes(model: CpModel, scope: GangScope, pod_set: PodSetInfo, keys: NodeKeys) -> list[_NodeClass]:
    rooms = np.minimum(scope.view.room_on_nodes(pod_set, scope.at, scope.left), pod_set.count)
    at, rooms = scope.at[rooms > 0], rooms[rooms > 0]
    narrowest = max(depth for depth, unit in enumerate(pod_set.units) if unit > 1 or depth == pod_set.required)
    domains = scope.view.tree.domain_of[narrowest][at].tolist()
    alike: dict[tuple[int, int, object], list[int]] = {}
    for position, most, domain in zip(at.tolist(), rooms.tolist(), domains, strict=True):
        alike.setdefault((most, domain, keys[position] if keys else position), []).append(position)
    return [_NodeClass(positions, model.new_int_var(0, most, ""), most) for (most, _, _), positions in alike.items()]


def _usable_room(model: CpModel, view: View, pod_set: PodSetInfo, classes: list[_NodeClass]) -> dict[int, Expression]:
    """The pods that each domain of the required depth takes, in whole slices."""
    terms: list[tuple[int, Expression]] = [(c.positions[0], c.pods * len(c.positions)) for c in classes]
    room: dict[int, Expression] = {}
    for depth in range(view.tree.leaf, pod_set.required - 1, -1):
        unit = pod_set.units[depth]
        if unit == 1 and depth > pod_set.required:
            continue
        by_domain: dict[int, list[tuple[int, Expression]]] = {}
        for domain, term in zip(view.tree.domain_of[depth][[p for p, _ in terms]].tolist(), terms, strict=True):
            by_domain.setdefault(domain, []).append(term)
        room = {domain: LinearExpr.sum([term for _, term in members]) for domain, members in by_domain.items()}
        for domain in room if unit > 1 else ():
            slices = model.new_int_var(0, 1 if depth in pod_set.one_slice_at else pod_set.count // unit, "")
            model.add(slices * unit <= room[domain])
            room[domain] = slices * unit
        terms = [(by_domain[domain][0][0], pods) for domain, pods in room.items()]
    return room


def _one_domain(model: CpModel, domains: Iterable[int], present: Expression) -> dict[int, IntVar]:
    chosen = {domain: model.new_bool_var("") for domain in domains}
    model.add(LinearExpr.sum(list(chosen.values())) == present)
    return chosen


def _one_pod_per_value(model: CpModel, view: View, pod_sets: Iterable[tuple[PodSetInfo, list[_NodeClass]]]) -> None:
    sharing: dict[object, list[IntVar]] = {}
    for pod_set, classes in pod_sets:
        for node_class in classes if pod_set.one_per else ():
            for value in one_per_values(view, pod_set, node_class.positions[0]):
                sharing.setdefault(value, []).append(node_class.pods)
    for pods in sharing.values():
        if len(pods) > 1:
            model.add(LinearExpr.sum(pods) <= 1)


def _within_capacity(
    model: CpModel, demands: Sequence[tuple[_NodeClass, int]], left: int, freeing: Sequence[tuple[IntVar, int]]
) -> None:
    """One scarce resource of one node. `left` is below zero on an overcommitted node, which may also stay unused."""
    most = sum(node_class.most * amount for node_class, amount in demands)
    if len(demands) == 1:
        node_class, amount = demands[0]
        at_best = left + sum(use for _, use in freeing)
        essential = [(evicted, use) for evicted, use in freeing if at_best - use < amount]
        # These bind the linear relaxation far more tightly than the sum below, and often replace it.
        for evicted, _ in essential:
            model.add(node_class.pods <= node_class.most * evicted)
        if left + sum(use for _, use in essential) >= most:
            return
    asked = LinearExpr.weighted_sum([node_class.pods for node_class, _ in demands], [amount for _, amount in demands])
    freed = LinearExpr.weighted_sum([evicted for evicted, _ in freeing], [min(use, most - left) for _, use in freeing])
    if left >= 0:
        model.add(asked <= left + freed)
        return
    used = model.new_bool_var("")
    model.add(asked <= most * used)
    model.add(asked <= left * used + freed)


def add_node_capacities(
    model: CpModel, gangs: Sequence[GangVars], resources: Sequence[str], occupants: Occupants, evicted: Evicted
) -> None:
    """Keeps the pods of all these gangs within what each node has left, plus what its evicted victims free."""
    on_node: dict[int, list[tuple[_NodeClass, PodSetInfo]]] = {}
    for variables in gangs:
        node_ids = variables.scope.view.tree.node_ids
        for pod_set, classes in zip(variables.scope.gang.pod_sets, variables.classes, strict=True):
            for node_class in classes:
                on_node.setdefault(int(node_ids[node_class.positions[0]]), []).append((node_class, pod_set))
    view = gangs[0].scope.view
    lefts = view.left(tuple(resources), view.tree.position_of[list(on_node)])
    for column, (resource, amounts) in enumerate(lefts.items()):
        for (node_id, users), left in zip(on_node.items(), amounts.tolist(), strict=True):
            demands = [(nodes, pod_set.needs[resource]) for nodes, pod_set in users if resource in pod_set.needs]
            if demands and sum(node_class.most * amount for node_class, amount in demands) > left:
                freeing = [(evicted[victim], use[column]) for victim, use in occupants.get(node_id, ()) if use[column]]
                _within_capacity(model, demands, left, freeing)
