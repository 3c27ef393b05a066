"""The least lost work that makes room, among the victims of one tier and those below it."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from moorage_placement.core.fit.joint import possible_domains
from moorage_placement.core.fit.packing import Packer
from moorage_placement.core.fit.sequential import crowded, in_turn
from moorage_placement.core.fit.topology_cost import cost_of
from moorage_placement.core.index.arrays import Ints
from moorage_placement.core.index.gang import Seating
from moorage_placement.core.index.work_limit import Budget, OutOfTimeError
from moorage_placement.core.preemption.greedy import grown
from moorage_placement.core.preemption.knapsack import cheapest_lots, split
from moorage_placement.core.preemption.lower_bounds import Prices
from moorage_placement.core.preemption.problem import Clearing, Evictor, Prospect

if TYPE_CHECKING:
    from moorage_placement.core.preemption.victim_model import Solved

_GREEDY_DOMAINS = 6
_NODES_PER_MODEL = 48
_MOST_KNAPSACK_CELLS = 50_000_000
# CP-SAT seldom improves much on its start in a model of more nodes than these.
_NODES_WORTH_SEEDS = 96
_NODES_WORTH_NARROWING = 384
_FAR = 1.25


def cheapest_in(evictor: Evictor, prospect: Prospect, any_will_do: bool = False) -> Clearing | None:
    """None is a proof that these victims make no room."""
    return _Search(evictor, prospect, evictor.gang.required, evictor.budget).run(any_will_do)


class _Search:
    """Greedy answers and a lower bound per domain first, then CP-SAT on the domains that could still win."""

    def __init__(self, evictor: Evictor, prospect: Prospect, depth: int, budget: Budget) -> None:
        among, members, after, by_crew, domains = self._prospect = prospect
        rooms = by_crew[-1][-1]
        self._evictor, self._among, self._after, self._depth = evictor, among, after, depth
        self._ground, self._gang, self._budget = evictor.ground, evictor.gang, budget
        self._relaxed = self._gang.relaxed()
        self._single = len(self._gang.crews) == 1
        tree, table = self._ground.tree, evictor.table
        at = tree.inside(depth, domains)
        at = at[rooms[at] > 0]
        self._rooms, rows = rooms, evictor.table.rows_at(at, among)
        weights = np.array(evictor.weights, float)
        self._prices = Prices(self._relaxed, at, rooms[at], tree.above[depth], evictor.left, table, rows, weights)
        floors = self._prices.floors(domains)
        order = floors.argsort(kind="stable")
        self._ranked: list[tuple[int, int]] = list(zip(floors[order].tolist(), domains[order].tolist(), strict=True))
        self._need_floor = evictor.bounds.floor(members, evictor.weights)
        self._best: Clearing | None = None

    def _offer(self, clearing: Clearing | None) -> None:
        best = self._best
        if not clearing or (best and clearing.weight > best.weight):
            return
        ground, gang = self._ground, self._gang
        if (
            not best
            or clearing.weight < best.weight
            or cost_of(ground, gang, clearing.seating) < cost_of(ground, gang, best.seating)
        ):
            self._best = clearing

    def _beaten(self, floor: int) -> bool:
        return self._best is not None and self._best.weight <= max(floor, self._need_floor)

    def _far_above(self, floor: int) -> bool:
        return self._best is None or self._best.weight > _FAR * max(floor, self._need_floor)

    def _seat_on(self, places: Ints) -> Seating | None:
        at, rooms = np.unique(places, return_counts=True)
        if not self._single:
            return self._seat_in_turn(at)
        crew = self._gang.crews[0]
        packed = Packer(self._ground, crew, at, rooms, self._budget).greedy()
        return [packed.seats] if packed and not crowded(self._ground, crew, packed.seats) else None

    def _seat_in_turn(self, at: Ints) -> Seating | None:
        return in_turn(self._ground, self._gang, at, {r: left[at] for r, left in self._after.items()}, self._budget)

    def _seatings(self, domain: int) -> Iterator[Seating | None]:
        """On the cheapest places, on as many more as the gang's shape needs, and at last on the whole domain."""
        count = self._relaxed.count
        while len(places := self._prices.cheapest(domain, count)) > count // 2:
            yield self._seat_on(places)
            count *= 2
        yield self._seat_in_turn(self._ground.tree.inside(self._depth, np.array([domain])))

    def _try_greedily(self, domain: int) -> None:
        tied = self._prices.within(domain, 0)
        first = next(filter(None, self._seatings(domain)), None)
        for seating in (first, self._seat_on(tied) if len(tied) > self._relaxed.count else None):
            if seating:
                self._offer(self._evictor.trimmed(seating, self._among))

    def _solve(self, at: Ints | None) -> "Solved":
        """On some nodes, or for the needs alone."""
        # Importing the solver takes over a second, and the bounds often meet without it.
        from moorage_placement.core.fit.assignment_model import Site
        from moorage_placement.core.preemption.victim_model import Eviction, cheapest

        evictor, table, tree = self._evictor, self._evictor.table, self._ground.tree
        below = self._best.weight if self._best else None
        among = self._among & (np.array(evictor.weights, float) <= (below or np.inf))
        sites, occupants, victims = [], {}, set()
        if at is not None:
            rows = evictor.table.rows_at(at, among)
            occupants = {int(tree.slots[position]): pairs for position, pairs in table.on_nodes(rows).items()}
            victims = set(table.victim[rows].tolist())
            sites = [
                Site(self._ground, self._gang, at, {r: left[at] for r, left in evictor.left_without(among).items()})
            ]
        if evictor.bounds.needs:
            victims.update(evictor.bounds.useful(set(among.nonzero()[0].tolist()) - victims, evictor.weights))
        problem = Eviction(sites, table.resources, occupants, victims, evictor.weights, evictor.bounds, below)
        return cheapest(problem, self._budget)

    def _solve_needs(self) -> bool:
        """Raises the floor to the cheapest way to meet the needs. False if there is no way."""
        solved = self._solve(None)
        if solved.victims is not None:
            weight = self._evictor.weigh(solved.victims)
            self._need_floor = max(self._need_floor, weight if solved.proved else solved.floor)
            if seating := self._evictor.seat_without(solved.victims):
                self._offer(Clearing(solved.victims, seating, weight))
        elif solved.proved and self._best:
            self._need_floor = self._best.weight
        return solved.victims is not None or not solved.proved or self._best is not None

    def _nodes_worth_a_look(self, floor: int, domain: int) -> Ints:
        if self._single and self._best:
            return np.unique(self._prices.within(domain, self._best.weight - floor))
        return self._ground.tree.inside(self._depth, np.array([domain]))

    def _unsettled_by_lots(self, at: Ints) -> Ints:
        """Tries the nodes that come free in independent lots. Returns those that CP-SAT must still look at."""
        evictor, crew = self._evictor, self._gang.crews[0]
        if not self._single or crew.sliced or crew.one_per or len(at) * crew.count > _MOST_KNAPSACK_CELLS:
            return at
        at = at[self._rooms[at] > 0]
        self._budget.spend(0.3 + len(at) * 0.005)
        lots, tangled = split(
            self._ground, crew, at, evictor.table, evictor.table.rows_at(at, self._among), evictor.weights
        )
        chosen = cheapest_lots(lots, crew.count)
        if chosen:
            positions = np.array(sorted(position for lot in chosen for position in lot.positions))
            if seating := self._seat_on(positions.repeat(np.minimum(self._rooms[positions], crew.count))):
                self._offer(evictor.trimmed(seating, self._among))
        if not len(tangled) and (not chosen or self._beaten(sum(lot.weight for lot in chosen))):
            return tangled
        if evictor.bounds.needs or evictor.bounds.ceilings:
            return at
        return np.union1d(tangled, [each for lot in lots for each in lot.positions]).astype(np.int64)

    def _batches(self) -> Iterator[tuple[int, Ints]]:
        """Small domains share a model, since each model has a fixed cost."""
        batch: list[tuple[int, Ints]] = []
        size, limit = 0, _NODES_PER_MODEL
        for floor, domain in self._ranked:
            if self._beaten(floor):
                break
            at = self._unsettled_by_lots(self._nodes_worth_a_look(floor, domain))
            if len(at) and not self._beaten(floor):
                batch.append((floor, at))
                size += len(at)
            if size >= limit:
                yield batch[0][0], np.sort(np.concatenate([at for _, at in batch]))
                batch, size, limit = [], 0, limit + _NODES_PER_MODEL
        if batch:
            yield batch[0][0], np.sort(np.concatenate([at for _, at in batch]))

    def _seed(self, at: Ints) -> None:
        """Prices mislead where wide victims share nodes, because they count on all of a victim being of use."""
        evictor, tree, budget = self._evictor, self._ground.tree, self._budget.part(0.25)
        at = at[self._rooms[at] > 0]
        on_nodes = evictor.table.on_nodes(evictor.table.rows_at(at, self._among))
        above = tree.above[self._depth]
        for domain in np.unique(above[at]).tolist():
            inside = at[above[at] == domain]
            rooms = dict(zip(inside.tolist(), self._rooms[inside].tolist(), strict=True))
            places = grown(rooms, on_nodes, evictor.weights, self._relaxed.count, budget)
            if places and (seating := self._seat_on(np.array(places))):
                self._offer(evictor.trimmed(seating, self._among))

    def _narrow(self) -> None:
        """A plan within one domain of the next level is a plan too, and those models are small enough to solve."""
        for depth in range(self._depth + 1, self._ground.tree.leaf):
            domains = possible_domains(self._ground, self._gang, depth, self._prospect.rooms)
            if len(domains) > 1 and self._evictor.charge(4):
                inner = _Search(self._evictor, self._prospect._replace(domains=domains), depth, self._budget.part(0.75))
                inner._offer(self._best)
                with suppress(OutOfTimeError):
                    self._offer(inner.run(any_will_do=False))
            if len(domains) != 1:
                return

    def run(self, any_will_do: bool) -> Clearing | None:
        for floor, domain in islice(self._ranked, _GREEDY_DOMAINS):
            if self._best and (any_will_do or floor > self._best.weight):
                break
            self._try_greedily(domain)
        if self._best and (any_will_do or self._beaten(self._ranked[0][0])):
            return self._best
        if self._evictor.bounds.needs and not self._solve_needs():
            return None
        for floor, at in self._batches():
            if len(at) > _NODES_WORTH_SEEDS and self._far_above(floor):
                self._seed(at)
                if self._best and any_will_do:
                    break
            if (
                len(at) > _NODES_WORTH_NARROWING
                and len(self._ranked) == 1
                and self._far_above(floor)
                and not any_will_do
            ):
                self._narrow()
            solved = self._solve(at)
            if solved.victims is not None and solved.seatings[0]:
                self._offer(Clearing(solved.victims, solved.seatings[0], self._evictor.weigh(solved.victims)))
            if not solved.proved:
                return self._unproved(floor, solved.floor if len(self._ranked) == 1 else 0)
            if self._best and any_will_do:
                break
        return self._best

    def _unproved(self, *floors: int) -> Clearing:
        if not self._best:
            raise OutOfTimeError
        self._best.gap = max(0.0, 1 - max(*floors, self._need_floor) / max(self._best.weight, 1))
        return self._best
