"""The best seating of several crews at once on what is free."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from moorage_placement.core.fit.packing import Packer
from moorage_placement.core.fit.sequential import in_turn
from moorage_placement.core.fit.single_set import Fit, fullest_fit
from moorage_placement.core.fit.topology_cost import cost_of, gap, ranked
from moorage_placement.core.index.arrays import Ints
from moorage_placement.core.index.gang import Gang, Seating
from moorage_placement.core.index.view import Ground, Left
from moorage_placement.core.index.work_limit import Budget, OutOfTimeError

_QUICK_TRIES = 4


def possible_domains(ground: Ground, gang: Gang, depth: int, rooms: list[list[Ints]]) -> Ints:
    """The domains that take each crew by itself. `rooms` has one entry per crew, and one for the relaxed crew."""
    tree = ground.tree
    fits = np.ones(len(tree.parent[depth]), bool)
    for crew, room in zip((*gang.crews, gang.relaxed()), rooms, strict=True):
        enough = room[depth] >= crew.count
        if crew.required > depth and crew in gang.crews:
            inner = tree.first[crew.required][:-1][room[crew.required] >= crew.count]
            enough &= np.bincount(tree.above[depth][inner], minlength=len(fits)) > 0
        fits &= enough
    return fits.nonzero()[0]


def enough_in_all(gang: Gang, left: Left) -> bool:
    return all(
        np.maximum(amounts, 0).sum(dtype=float) * (1 + 1e-9)
        >= sum(c.count * c.needs.get(resource, 0) for c in gang.crews)
        for resource, amounts in left.items()
    )


class Together:
    """Several crews at once: a quick seating first, then CP-SAT on each domain that could still beat it."""

    def __init__(self, ground: Ground, gang: Gang, budget: Budget) -> None:
        self._ground, self._gang, self._budget = ground, gang, budget
        self._relaxed = gang.relaxed()
        self._rooms = [ground.room(crew) for crew in (*gang.crews, self._relaxed)]
        self._best: Seating | None = None
        self._cost = 0
        self._depths = range(ground.tree.leaf, gang.required - 1, -1) if gang.close else range(1)

    def _candidates(self, depth: int) -> Iterator[tuple[int, Ints]]:
        ground, gang = self._ground, self._gang
        domains = possible_domains(ground, gang, depth, self._rooms)
        if len(domains) and gang.close:
            for floor, domain in ranked(ground, self._relaxed, self._rooms[-1], depth, domains):
                yield floor, np.arange(*ground.tree.first[depth][domain : domain + 2])
        elif len(domains):
            apart = [fullest_fit(ground, crew, room) for crew, room in zip(gang.crews, self._rooms, strict=False)]
            if all(apart):
                yield cost_of(ground, gang, [fit.seating[0] for fit in apart if fit]), np.arange(len(ground.tree))

    def _offer(self, seating: Seating | None) -> None:
        if seating:
            cost = cost_of(self._ground, self._gang, seating)
            if not self._best:
                self._budget = self._budget.for_polish()
            if not self._best or cost < self._cost:
                self._best, self._cost = seating, cost

    def _try_in_turn(self, at: Ints, floor: int) -> int:
        """Returns a floor for these nodes that may be higher than the one given."""
        ground, gang, near = self._ground, self._gang, None
        if gang.close:
            packer = Packer(ground, self._relaxed, at, self._rooms[-1][-1][at], self._budget)
            if packed := packer.greedy():
                exact = packed if packed.cost == floor else packer.exact(self._budget.for_polish())
                near, floor = (exact.seats, exact.cost) if exact else (packed.seats, floor)
        self._offer(in_turn(ground, gang, at, ground.left(gang.resources, at), self._budget, near))
        return floor

    def _beaten(self, floor: int) -> bool:
        return self._best is not None and self._cost <= floor

    def _settle(self, depth: int, at: Ints, floor: int) -> bool:
        """Whether nothing better than the best is left on these nodes."""
        left = self._ground.left(self._gang.resources, at)
        if not self._budget.spend(0.05):
            return False
        if not enough_in_all(self._gang, left) or self._beaten(self._try_in_turn(at, floor)):
            return True
        if depth == self._ground.tree.leaf and not any(crew.one_per for crew in self._gang.crews):
            return True
        # Importing the solver takes over a second, and most gangs never need it.
        from moorage_placement.core.fit.topology_model import neatest

        seating, proved = neatest(self._ground, self._gang, at, left, self._budget)
        self._offer(seating)
        return proved

    def _all_candidates(self, limit: int | None) -> Iterator[tuple[int, int, Ints]]:
        for depth in self._depths:
            for floor, at in islice(self._candidates(depth), limit):
                if self._beaten(floor):
                    break
                yield depth, floor, at
            if self._best and self._within(depth):
                return

    def _within(self, depth: int) -> bool:
        """Whether the best seating lies in one domain of this depth, so that no wider domain can beat it."""
        above = self._ground.tree.above[depth]
        return len({int(above[position]) for seats in self._best or () for position in seats}) == 1

    def search(self) -> Fit | None:
        for _, floor, at in self._all_candidates(_QUICK_TRIES):
            self._try_in_turn(at, floor)
        for depth, floor, at in self._all_candidates(None):
            if not self._settle(depth, at, floor):
                if not self._best:
                    raise OutOfTimeError
                return Fit(self._best, gap(self._cost, floor))
        return Fit(self._best) if self._best else None
