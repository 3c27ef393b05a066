"""One request's candidates: what they weigh, what they free, and which of them a seating needs."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from moorage.model.placement import GangRequest
from moorage_placement.core.fit.fit import best_fit
from moorage_placement.core.fit.joint import enough_in_all, possible_domains
from moorage_placement.core.fit.preferences import preferred
from moorage_placement.core.index.arrays import Bools, Ints
from moorage_placement.core.index.gang import Gang, Seating
from moorage_placement.core.index.view import Ground
from moorage_placement.core.index.work_limit import Budget, OutOfTimeError
from moorage_placement.core.preemption.candidates import Candidates, Occupancy
from moorage_placement.core.preemption.cover import Cover, vital_victims
from moorage_placement.core.preemption.victim_constraints import Bounds

_MS_PER_ENTRY = 0.0003


@dataclass(slots=True)
class Clearing:
    """Victims, as indexes into the candidates, and a seating that fits once they are gone."""

    victims: set[int]
    seating: Seating
    weight: int
    gap: float = 0.0
    # Where each victim goes, in a defragmentation.
    moves: dict[int, Seating] = field(default_factory=dict)


class Prospect(NamedTuple):
    """Some candidates, and the fleet as it would be without them all."""

    among: Bools
    members: set[int]
    after: dict[str, Ints]
    # By crew, the relaxed one last, and then by depth.
    rooms: list[list[Ints]]
    # Those of the required depth that could take the gang.
    domains: Ints


class Evictor:
    """One request's search among one list of candidates."""

    def __init__(self, ground: Ground, gang: Gang, request: GangRequest, victims: Candidates, budget: Budget) -> None:
        self.ground, self.gang, self.victims, self.budget = ground, gang, victims, budget
        self.bounds = Bounds(request, victims)
        self.weights: list[int] = victims.weights().tolist()

    @cached_property
    def table(self) -> Occupancy:
        return Occupancy(self.ground, self.gang.resources, self.victims)

    @cached_property
    def left(self) -> dict[str, Ints]:
        return self.ground.left(self.gang.resources, np.arange(len(self.ground.tree)))

    def weigh(self, victims: Collection[int]) -> int:
        return sum(self.weights[victim] for victim in victims)

    def left_without(self, among: Bools) -> dict[str, Ints]:
        freed = self.table.freed(among[self.table.victim].nonzero()[0])
        return {resource: amounts + freed[:, column] for column, (resource, amounts) in enumerate(self.left.items())}

    def charge(self, passes: float = 1) -> bool:
        """Pays for going over every node and candidate, and says whether there was time for it."""
        return self.budget.spend(passes * (0.1 + _MS_PER_ENTRY * (len(self.victims) + len(self.ground.tree))))

    def prospect(self, among: Bools) -> Prospect | None:
        """None if cheap checks show that these victims cannot make room. More victims never turn that to None."""
        ground, gang = self.ground, self.gang
        members = set(among.nonzero()[0].tolist())
        if not self.bounds.met(members):
            return None
        after = self.left_without(among)
        relaxed = gang.relaxed()
        rooms = [ground.room(crew, after) for crew in gang.crews]
        rooms.append(rooms[gang.crews.index(relaxed)] if relaxed in gang.crews else ground.room(relaxed, after))
        domains = possible_domains(ground, gang, gang.required, rooms)
        return Prospect(among, members, after, rooms, domains) if len(domains) and enough_in_all(gang, after) else None

    def trimmed(self, seating: Seating, among: Bools, start: Collection[int] = ()) -> Clearing | None:
        """Victims for a seating, none of which it could spare. None if the greedy choice breaks a bound."""
        vital, enough = vital_victims(self.ground, self.gang, seating, self.table, among)
        if enough and self.bounds.met(vital):
            return Clearing(vital, seating, self.weigh(vital)) if self.bounds.kept(vital) else None
        cover = Cover(self.ground, self.gang, seating, self.table, among)
        cover.take((*vital, *start))
        cover.complete(self.weights)
        if not self.bounds.met(cover.chosen):
            more = cover.chosen.copy()
            self.bounds.top_up(more, set(among.nonzero()[0].tolist()), self.weights)
            cover.take(more)
        tally = self.bounds.tally(cover.chosen)
        for victim in sorted(cover.chosen, key=lambda victim: (-self.weights[victim], -victim)):
            if not cover.needs(victim):
                tally.count(victim, -1)
                if tally.lacking:
                    tally.count(victim, +1)
                else:
                    cover.spare(victim)
        if not (self.bounds.met(cover.chosen) and self.bounds.kept(cover.chosen)):
            return None
        return Clearing(cover.chosen, seating, self.weigh(cover.chosen))

    def seat_without(self, victims: Collection[int], *, preferring: bool = False) -> Seating | None:
        """The neatest seating once some victims are gone."""
        with self.ground.fleet.supposing(gone=[self.victims.tenants[victim] for victim in victims]):
            try:
                fit = best_fit(self.ground, self.gang, self.budget.for_polish())
            except OutOfTimeError:
                return None
            if fit and preferring:
                fit = preferred(self.ground, self.gang, fit, self.budget)
        return fit.seating if fit else None

    def polished(self, clearing: Clearing) -> Clearing:
        """The same victims or fewer, with the neatest seating that they allow."""
        seating = self.seat_without(clearing.victims, preferring=True) or clearing.seating
        if not clearing.gap:
            return Clearing(clearing.victims, seating, clearing.weight)
        among = np.zeros(len(self.victims), bool)
        among[list(clearing.victims)] = True
        fewer = self.trimmed(seating, among, clearing.victims)
        assert fewer
        fewer.gap = clearing.gap
        return fewer
