"""The best assignment of several pod sets at once on what is free."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from moorage_placement.core.fit.packing import Packer
from moorage_placement.core.fit.sequential import sequential_fit
from moorage_placement.core.fit.single_set import Fit, fullest_fit
from moorage_placement.core.fit.topology_cost import cost_of, gap, ranked
from moorage_placement.core.index.arrays import Ints
from moorage_placement.core.index.gang import Assignment, Gang
from moorage_placement.core.index.view import Left, View
from moorage_placement.core.index.work_limit import OutOfTimeError, WorkLimit

_QUICK_TRIES = 4


def possible_domains(view: View, gang: Gang, depth: int, rooms: list[list[Ints]]) -> Ints:
    """The domains that take each pod set by itself. `rooms` has one entry per pod set, then the relaxed one's."""
    tree = view.tree
    fits = np.ones(len(tree.parent[depth]), bool)
    for pod_set, room in zip((*gang.pod_sets, gang.relaxed()), rooms, strict=True):
        enough = room[depth] >= pod_set.count
        if pod_set.required > depth and pod_set in gang.pod_sets:
            inner = tree.starts[pod_set.required][:-1][room[pod_set.required] >= pod_set.count]
            enough &= np.bincount(tree.domain_of[depth][inner], minlength=len(fits)) > 0
        fits &= enough
    return fits.nonzero()[0]


def enough_in_total(gang: Gang, left: Left) -> bool:
    return all(
        np.maximum(amounts, 0).sum(dtype=float) * (1 + 1e-9)
        >= sum(c.count * c.needs.get(resource, 0) for c in gang.pod_sets)
        for resource, amounts in left.items()
    )


class JointSearch:
    """A sequential fit first, then CP-SAT on each domain whose lower bound could still beat it."""

    def __init__(self, view: View, gang: Gang, work: WorkLimit) -> None:
        self._view, self._gang, self._work = view, gang, work
        self._relaxed = gang.relaxed()
        self._rooms = [view.room(pod_set) for pod_set in (*gang.pod_sets, self._relaxed)]
        self._best: Assignment | None = None
        self._cost = 0
        self._depths = range(view.tree.leaf, gang.required - 1, -1) if gang.wants_topology else range(1)

    def _candidates(self, depth: int) -> Iterator[tuple[int, Ints]]:
        view, gang = self._view, self._gang
        domains = possible_domains(view, gang, depth, self._rooms)
        if len(domains) and gang.wants_topology:
            for bound, domain in ranked(view, self._relaxed, self._rooms[-1], depth, domains):
                yield bound, np.arange(*view.tree.starts[depth][domain : domain + 2])
        elif len(domains):
            separate = [fullest_fit(view, each, room) for each, room in zip(gang.pod_sets, self._rooms, strict=False)]
            if all(separate):
                yield cost_of(view, gang, [fit.assignment[0] for fit in separate if fit]), np.arange(len(view.tree))

    def _offer(self, assignment: Assignment | None) -> None:
        if assignment:
            cost = cost_of(self._view, self._gang, assignment)
            if not self._best:
                self._work = self._work.for_tie_breaks()
            if not self._best or cost < self._cost:
                self._best, self._cost = assignment, cost

    def _try_sequential(self, at: Ints, bound: int) -> int:
        """Returns a lower bound for these nodes, which may be higher than the one given."""
        view, gang, near = self._view, self._gang, None
        if gang.wants_topology:
            packer = Packer(view, self._relaxed, at, self._rooms[-1][-1][at], self._work)
            if packed := packer.greedy():
                exact = packed if packed.cost == bound else packer.exact(self._work.for_tie_breaks())
                near, bound = (exact.counts, exact.cost) if exact else (packed.counts, bound)
        self._offer(sequential_fit(view, gang, at, view.left(gang.resources, at), self._work, near))
        return bound

    def _cannot_improve(self, bound: int) -> bool:
        return self._best is not None and self._cost <= bound

    def _solve_domain(self, depth: int, at: Ints, bound: int) -> bool:
        """Looks for a better assignment on these nodes. False if time ran out before the best was proved."""
        left = self._view.left(self._gang.resources, at)
        if not self._work.spend(0.05):
            return False
        if not enough_in_total(self._gang, left) or self._cannot_improve(self._try_sequential(at, bound)):
            return True
        if depth == self._view.tree.leaf and not any(pod_set.one_per for pod_set in self._gang.pod_sets):
            return True
        # Importing the solver takes over a second, and most gangs never need it.
        from moorage_placement.core.fit.topology_model import solve_topology

        assignment, proved = solve_topology(self._view, self._gang, at, left, self._work)
        self._offer(assignment)
        return proved

    def _all_candidates(self, limit: int | None) -> Iterator[tuple[int, int, Ints]]:
        for depth in self._depths:
            for bound, at in islice(self._candidates(depth), limit):
                if self._cannot_improve(bound):
                    break
                yield depth, bound, at
            if self._best and self._within(depth):
                return

    def _within(self, depth: int) -> bool:
        """Whether the best assignment lies in one domain of this depth, so that no wider domain can beat it."""
        domain_of = self._view.tree.domain_of[depth]
        return len({int(domain_of[position]) for counts in self._best or () for position in counts}) == 1

    def search(self) -> Fit | None:
        for _, bound, at in self._all_candidates(_QUICK_TRIES):
            self._try_sequential(at, bound)
        for depth, bound, at in self._all_candidates(None):
            if not self._solve_domain(depth, at, bound):
                if not self._best:
                    raise OutOfTimeError
                return Fit(self._best, gap(self._cost, bound))
        return Fit(self._best) if self._best else None
