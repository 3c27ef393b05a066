"""The CP-SAT variables and constraints that seat gangs on nodes.

A variable says how many pods a node *could* take, and the constraints ask for enough room, not for an exact count.
That lets alike nodes share a variable. The packer then seats the pods within the room that the solver found.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from ortools.sat.python.cp_model import CpModel, CpSolver, IntVar, LinearExpr

from moorage_placement.core.fit.cpsat import Expression
from moorage_placement.core.fit.packing import Packer
from moorage_placement.core.fit.sequential import marks
from moorage_placement.core.index.arrays import Ints
from moorage_placement.core.index.gang import Crew, Gang, Seating
from moorage_placement.core.index.view import Ground, Left
from moorage_placement.core.index.work_limit import Budget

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


class Placed:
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


def share_nodes(
    model: CpModel,
    gangs: Sequence[Placed],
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
