"""The cheapest victims that make room: the lowest tier that works, and in it the least lost work."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from moorage.model.placement import GangRequest
from moorage_placement.core.arrays import Bools, Ints
from moorage_placement.core.bounds import Bounds
from moorage_placement.core.budget import Budget, OutOfTimeError
from moorage_placement.core.cover import Cover, vital_victims
from moorage_placement.core.fit import best_fit, enough_in_all, possible_domains
from moorage_placement.core.gang import Gang, Seating
from moorage_placement.core.ground import Ground
from moorage_placement.core.in_turn import crowded, in_turn
from moorage_placement.core.lots import cheapest_lots, split
from moorage_placement.core.packing import Packer
from moorage_placement.core.prices import Prices
from moorage_placement.core.shape import cost_of
from moorage_placement.core.victims import Candidates, Occupancy

if TYPE_CHECKING:
    from moorage_placement.core.models import Solved

_GREEDY_DOMAINS = 6
_NODES_PER_MODEL = 48
_MOST_KNAPSACK_CELLS = 50_000_000


@dataclass(slots=True)
class Clearing:
    """Victims, as indexes into the candidates, and a seating that fits once they are gone."""

    victims: set[int]
    seating: Seating
    weight: int
    gap: float = 0.0
    # Where each victim goes, in a defragmentation.
    moves: dict[int, Seating] = field(default_factory=dict)


class Evictor:
    """One request's search among one list of candidates."""

    def __init__(self, ground: Ground, gang: Gang, request: GangRequest, victims: Candidates, budget: Budget) -> None:
        self.ground, self.gang, self.victims, self.budget = ground, gang, victims, budget
        self.bounds = Bounds(request, victims)
        self.table = Occupancy(ground, gang.resources, victims)
        self.left = ground.left(gang.resources, np.arange(len(ground.tree)))
        # A victim that loses no work still weighs something, so that it is spared where it can be.
        lost = victims.lost_gpu_seconds
        self.weights: list[int] = np.maximum(lost * (1 + np.count_nonzero(lost == 0)), 1).tolist()

    def _tiers(self) -> Iterator[Bools]:
        """Who may be evicted with each tier and those below it."""
        tiers = self.victims.tiers
        permitted = np.ones(len(tiers), bool)
        permitted[list(self.bounds.forbidden())] = False
        for tier in sorted(set(tiers[permitted].tolist())):
            yield permitted & (tiers <= tier)

    def weigh(self, victims: Collection[int]) -> int:
        return sum(self.weights[victim] for victim in victims)

    def left_without(self, among: Bools) -> dict[str, Ints]:
        freed = self.table.freed(among[self.table.victim].nonzero()[0])
        return {resource: amounts + freed[:, column] for column, (resource, amounts) in enumerate(self.left.items())}

    def cheapest(self, any_will_do: bool = False) -> Clearing | None:
        """None is a proof that no allowed victims make room."""
        return self.lowest_tier(lambda among: self.cheapest_among(among, any_will_do))

    def lowest_tier(self, search: Callable[[Bools], Clearing | None]) -> Clearing | None:
        unsure = False
        for among in self._tiers():
            try:
                clearing = search(among)
            except OutOfTimeError:
                unsure = True
                continue
            if clearing:
                clearing.gap = 1.0 if unsure else clearing.gap
                return clearing
        if unsure:
            raise OutOfTimeError
        return None

    def cheapest_among(self, among: Bools, any_will_do: bool = False) -> Clearing | None:
        ground, gang = self.ground, self.gang
        members = set(among.nonzero()[0].tolist())
        if not self.bounds.met(members):
            return None
        after = self.left_without(among)
        relaxed = gang.relaxed()
        rooms = [ground.room(crew, after) for crew in gang.crews]
        rooms.append(rooms[gang.crews.index(relaxed)] if relaxed in gang.crews else ground.room(relaxed, after))
        domains = possible_domains(ground, gang, gang.required, rooms)
        if not len(domains) or not enough_in_all(gang, after):
            return None
        return _Search(self, among, members, after, rooms[-1][-1], domains).run(any_will_do)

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
        for victim in sorted(cover.chosen, key=lambda victim: (-self.weights[victim], -victim)):
            if not cover.needs(victim):
                cover.spare(victim)
                if not self.bounds.met(cover.chosen):
                    cover.take((victim,))
        if not (self.bounds.met(cover.chosen) and self.bounds.kept(cover.chosen)):
            return None
        return Clearing(cover.chosen, seating, self.weigh(cover.chosen))

    def seat_without(self, victims: Collection[int]) -> Seating | None:
        """The neatest seating once some victims are gone."""
        with self.ground.fleet.supposing(gone=[self.victims.tenants[victim] for victim in victims]):
            try:
                fit = best_fit(self.ground, self.gang, self.budget.for_polish())
            except OutOfTimeError:
                return None
        return fit.seating if fit else None

    def polished(self, clearing: Clearing) -> Clearing:
        """The same victims or fewer, with the neatest seating that they allow."""
        seating = self.seat_without(clearing.victims) or clearing.seating
        if not clearing.gap:
            return Clearing(clearing.victims, seating, clearing.weight)
        among = np.zeros(len(self.victims), bool)
        among[list(clearing.victims)] = True
        fewer = self.trimmed(seating, among, clearing.victims)
        assert fewer
        fewer.gap = clearing.gap
        return fewer


class _Search:
    """Greedy answers and a lower bound per domain first, then CP-SAT on the domains that could still win."""

    def __init__(
        self, evictor: Evictor, among: Bools, members: set[int], after: dict[str, Ints], rooms: Ints, domains: Ints
    ) -> None:
        self._evictor, self._among, self._members, self._after = evictor, among, members, after
        self._ground, self._gang, self._budget = evictor.ground, evictor.gang, evictor.budget
        self._relaxed = self._gang.relaxed()
        self._single = len(self._gang.crews) == 1
        tree, table, depth = self._ground.tree, evictor.table, self._gang.required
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
        yield self._seat_in_turn(self._ground.tree.inside(self._gang.required, np.array([domain])))

    def _try_greedily(self, domain: int) -> None:
        tied = self._prices.within(domain, 0)
        first = next(filter(None, self._seatings(domain)), None)
        for seating in (first, self._seat_on(tied) if len(tied) > self._relaxed.count else None):
            if seating:
                self._offer(self._evictor.trimmed(seating, self._among))

    def _solve(self, at: Ints | None) -> "Solved":
        """On some nodes, or for the needs alone."""
        # Importing the solver takes over a second, and the bounds often meet without it.
        from moorage_placement.core.models import Eviction, Site, cheapest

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
        return self._ground.tree.inside(self._gang.required, np.array([domain]))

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
