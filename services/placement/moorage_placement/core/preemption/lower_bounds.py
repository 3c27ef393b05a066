"""Lower bounds on what it costs to make room, from a price for each place that a pod could take.

A victim's weight is spread over the units of one resource that the gang could use of it. Each further pod on a node
then costs at least as much as the one before, so the cheapest places in a domain bound every seating there.
"""

import numpy as np

from moorage.model.fleet import GPU
from moorage_placement.core.index.arrays import Floats, Ints, spans
from moorage_placement.core.index.gang import Crew
from moorage_placement.core.index.view import Left
from moorage_placement.core.preemption.candidates import Occupancy


def _scarcest(crew: Crew, left: Left) -> str:
    if GPU in crew.needs:
        return GPU
    return min(crew.needs, key=lambda resource: np.minimum(left[resource] // crew.needs[resource], crew.count).sum())


class Prices:
    """`at` are positions in ascending order that take `rooms` pods once every victim is gone."""

    def __init__(
        self,
        crew: Crew,
        at: Ints,
        rooms: Ints,
        domain_of: Ints,
        left: Left,
        table: Occupancy,
        rows: Ints,
        weights: Floats,
    ) -> None:
        resource = _scarcest(crew, left)
        size, count = crew.needs[resource], crew.count
        rooms = np.minimum(rooms, count)
        free = np.maximum(left[resource][at], 0).astype(float)

        node = at.searchsorted(table.position[rows])
        units = np.minimum(table.use[rows, table.resources.index(resource)], (rooms * float(size) - free)[node])
        useful = (units > 0).nonzero()[0]
        node, units, victim = node[useful], units[useful], table.victim[rows[useful]]
        _, pair = np.unique(victim * len(domain_of) + domain_of[at[node]], return_inverse=True)
        largest = np.zeros(len(pair))
        np.maximum.at(largest, pair, units)
        reach = np.minimum(np.bincount(pair, units)[pair], count * np.minimum(largest[pair], size))
        unit_price = weights[victim] / reach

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

    def floors(self, domains: Ints) -> Ints:
        """For each domain, a weight that no set of victims that makes room in it can beat."""
        first = self._domain.searchsorted(domains)
        sums = self._price[first[:, None] + np.arange(self._count)].sum(axis=1)
        floors: Ints = np.ceil(sums - self._slack * self._count).astype(np.int64).clip(0)
        return floors

    def _places(self, domain: int) -> slice:
        return slice(*self._domain.searchsorted([domain, domain + 1]))

    def cheapest(self, domain: int, count: int) -> Ints:
        """The positions of the cheapest places, one entry per place."""
        return self._position[self._places(domain)][:count]

    def within(self, domain: int, margin: float) -> Ints:
        """The places that cost at most `margin` more than the last one that the floor counts."""
        places = self._places(domain)
        price = self._price[places]
        return self._position[places].compress(price <= price[self._count - 1] + margin + self._slack)
