"""One request's candidates: what they weigh, what they free, and which of them an assignment needs."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from moorage.model.placement import GangRequest
from moorage_placement.core.fit.fit import best_fit
from moorage_placement.core.fit.joint import enough_in_total, possible_domains
from moorage_placement.core.fit.preferences import preferred
from moorage_placement.core.index.arrays import Bools, Ints
from moorage_placement.core.index.gang import Assignment, Gang
from moorage_placement.core.index.view import View
from moorage_placement.core.index.work_limit import OutOfTimeError, WorkLimit
from moorage_placement.core.preemption.candidates import Candidates, Occupancy
from moorage_placement.core.preemption.cover import Cover, essential_victims
from moorage_placement.core.preemption.victim_constraints import VictimConstraints

_MS_PER_ENTRY = 0.0003


@dataclass(slots=True)
class PreemptionPlan:
    """Victims, as indexes into the candidates, and an assignment that fits once they are gone."""

    victims: set[int]
    assignment: Assignment
    weight: int
    gap: float = 0.0
    # Where each victim goes, in a defragmentation.
    moves: dict[int, Assignment] = field(default_factory=dict)


class FreedFleet(NamedTuple):
    """The fleet as it would be without some candidates, which are given both as a mask and as a set."""

    among: Bools
    members: set[int]
    after: dict[str, Ints]
    # By pod set, the relaxed one last, and then by depth.
    rooms: list[list[Ints]]
    # The domains of the required depth that could take the gang.
    domains: Ints


class Problem:
    """One gang and one list of candidates. A victim's weight is the lost work that the search minimises."""

    def __init__(self, view: View, gang: Gang, request: GangRequest, victims: Candidates, work: WorkLimit) -> None:
        self.view, self.gang, self.victims, self.work = view, gang, victims, work
        self.constraints = VictimConstraints(request, victims)
        self.weights: list[int] = victims.weights().tolist()

    @cached_property
    def table(self) -> Occupancy:
        return Occupancy(self.view, self.gang.resources, self.victims)

    @cached_property
    def left(self) -> dict[str, Ints]:
        return self.view.left(self.gang.resources, np.arange(len(self.view.tree)))

    def plan(self, victims: set[int], assignment: Assignment) -> PreemptionPlan:
        return PreemptionPlan(victims, assignment, sum(self.weights[victim] for victim in victims))

    def left_without(self, among: Bools) -> dict[str, Ints]:
        freed = self.table.freed(among[self.table.victim].nonzero()[0])
        return {resource: amounts + freed[:, column] for column, (resource, amounts) in enumerate(self.left.items())}

    def charge(self, passes: float = 1) -> bool:
        """Pays for going over every node and candidate, and says whether there was time for it."""
        return self.work.spend(passes * (0.1 + _MS_PER_ENTRY * (len(self.victims) + len(self.view.tree))))

    def fleet_without(self, among: Bools) -> FreedFleet | None:
        """None if cheap checks show that these victims cannot make room. More victims never turn that to None."""
        view, gang = self.view, self.gang
        members = set(among.nonzero()[0].tolist())
        if not self.constraints.needs_met(members):
            return None
        after = self.left_without(among)
        relaxed = gang.relaxed()
        rooms = [view.room(pod_set, after) for pod_set in gang.pod_sets]
        rooms.append(rooms[gang.pod_sets.index(relaxed)] if relaxed in gang.pod_sets else view.room(relaxed, after))
        domains = possible_domains(view, gang, gang.required, rooms)
        if not (len(domains) and enough_in_total(gang, after)):
            return None
        return FreedFleet(among, members, after, rooms, domains)

    def plan_for(self, assignment: Assignment, among: Bools, start: Collection[int] = ()) -> PreemptionPlan | None:
        """Takes victims greedily until the assignment fits, then spares all that it can. None if a constraint fails."""
        essential, enough = essential_victims(self.view, self.gang, assignment, self.table, among)
        if enough and self.constraints.needs_met(essential):
            return self.plan(essential, assignment) if self.constraints.caps_hold(essential) else None
        cover = Cover(self.view, self.gang, assignment, self.table, among)
        cover.take((*essential, *start))
        cover.complete(self.weights)
        if not self.constraints.needs_met(cover.chosen):
            more = cover.chosen.copy()
            self.constraints.top_up(more, set(among.nonzero()[0].tolist()), self.weights)
            cover.take(more)
        counter = self.constraints.counter(cover.chosen)
        for victim in sorted(cover.chosen, key=lambda victim: (-self.weights[victim], -victim)):
            if not cover.needs(victim):
                counter.count(victim, -1)
                if counter.lacking:
                    counter.count(victim, +1)
                else:
                    cover.spare(victim)
        allowed = self.constraints.needs_met(cover.chosen) and self.constraints.caps_hold(cover.chosen)
        return self.plan(cover.chosen, assignment) if allowed else None

    def assign_without(self, victims: Collection[int], *, preferring: bool = False) -> Assignment | None:
        """The best assignment once some victims are gone."""
        with self.view.fleet.assuming(removed=[self.victims.allocations[victim] for victim in victims]):
            try:
                fit = best_fit(self.view, self.gang, self.work.for_tie_breaks())
            except OutOfTimeError:
                return None
            if fit and preferring:
                fit = preferred(self.view, self.gang, fit, self.work)
        return fit.assignment if fit else None

    def break_ties(self, plan: PreemptionPlan) -> PreemptionPlan:
        """The same victims or fewer, with the lowest topology cost that they allow."""
        assignment = self.assign_without(plan.victims, preferring=True) or plan.assignment
        if not plan.gap:
            return PreemptionPlan(plan.victims, assignment, plan.weight)
        among = np.zeros(len(self.victims), bool)
        among[list(plan.victims)] = True
        fewer = self.plan_for(assignment, among, plan.victims)
        assert fewer
        fewer.gap = plan.gap
        return fewer
