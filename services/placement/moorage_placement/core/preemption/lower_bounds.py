"""Lower bounds on the lost work that makes room, from a price for each place (the room for one pod on one node).

A victim's weight is spread over the units of one resource that the gang could use of it. Each further pod on a node
then costs at least as much as the one before, so the cheapest places in a domain bound every assignment there.
"""

import numpy as np

from moorage_placement.core.index.arrays import Bools, Floats, Ints, spans
from moorage_placement.core.index.gang import PodSetInfo
from moorage_placement.core.index.view import Left
from moorage_placement.core.preemption.problem import Problem


def _scarcest(pod_set: PodSetInfo, left: Left) -> str:
    needs = pod_set.needs
    if pod_set.accelerators:
        return pod_set.accelerators[0]
    return min(needs, key=lambda resource: np.minimum(left[resource] // needs[resource], pod_set.count).sum())


class LowerBounds:
    """`at` are positions in ascending order that take `rooms` pods once every victim is gone."""

    def __init__(self, problem: Problem, pod_set: PodSetInfo, at: Ints, rooms: Ints, depth: int, among: Bools) -> None:
        left, table, domain_of = problem.left, problem.table, problem.view.tree.domain_of[depth]
        rows = table.rows_at(at, among)
        resource = _scarcest(pod_set, left)
        size, count = pod_set.needs[resource], pod_set.count
        rooms = np.minimum(rooms, count)
        free = np.maximum(left[resource][at], 0).astype(float)

        # Price each unit: a victim's weight over the most units of it that the gang could use in that domain.
        node = at.searchsorted(table.position[rows])
        units = np.minimum(table.use[rows, table.resources.index(resource)], (rooms * float(size) - free)[node])
        useful = (units > 0).nonzero()[0]
        node, units, victim = node[useful], units[useful], table.victim[rows[useful]]
        _, pair = np.unique(victim * len(domain_of) + domain_of[at[node]], return_inverse=True)
        largest = np.zeros(len(pair))
        np.maximum.at(largest, pair, units)
        usable = np.minimum(np.bincount(pair, units)[pair], count * np.minimum(largest[pair], size))
        unit_price = np.array(problem.weights, float)[victim] / usable

        # On each node, free the cheapest units first. A place costs the units that it needs beyond the one before.
        order = np.lexsort((unit_price, node))
        units_so_far = np.concatenate(([0], units[order].cumsum()))
        cost_so_far = np.concatenate(([0], (units * unit_price)[order].cumsum()))
        start = units_so_far[node[order].searchsorted(np.arange(len(at)))]

        owner = np.arange(len(at)).repeat(rooms)
        short = spans(np.ones(len(at), np.int64), rooms) * float(size) - free[owner]
        cost_of = [np.interp(start[owner] + np.maximum(s, 0), units_so_far, cost_so_far) for s in (short, short - size)]
        # Far above the rounding errors of these sums, and far below the cost of any real victim.
        self._slack = 1e-6 + float(cost_so_far[-1]) * 1e-11
        price = np.round((cost_of[0] - cost_of[1]) / self._slack * 4) * self._slack / 4

        order = np.lexsort((price, domain_of[at[owner]]))
        self._count = count
        self._position: Ints = at[owner[order]]
        self._price: Floats = price[order]
        self._domain: Ints = domain_of[self._position]

    def by_domain(self, domains: Ints) -> Ints:
        """For each domain, a weight that no set of victims that makes room in it can beat."""
        first = self._domain.searchsorted(domains)
        sums = self._price[first[:, None] + np.arange(self._count)].sum(axis=1)
        totals: Ints = np.ceil(sums - self._slack * self._count).astype(np.int64).clip(0)
        return totals

    def _places(self, domain: int) -> slice:
        return slice(*self._domain.searchsorted([domain, domain + 1]))

    def cheapest(self, domain: int, count: int) -> Ints:
        """The positions of the cheapest places, one entry per place."""
        return self._position[self._places(domain)][:count]

    def within(self, domain: int, margin: float) -> Ints:
        """The places that cost at most `margin` more than the last one that the lower bound counts."""
        places = self._places(domain)
        price = self._price[places]
        return self._position[places].compress(price <= price[self._count - 1] + margin + self._slack)
