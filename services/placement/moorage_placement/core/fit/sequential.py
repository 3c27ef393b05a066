"""Seats a gang one crew after another. It is quick, but its failure proves nothing."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from moorage.model.fleet import GPU
from moorage_placement.core.fit.best_fit import fill_fullest
from moorage_placement.core.fit.packing import Packer
from moorage_placement.core.index.arrays import Bools, Ints
from moorage_placement.core.index.gang import Crew, Gang, Seating, Seats
from moorage_placement.core.index.view import Ground, Left
from moorage_placement.core.index.work_limit import Budget

# A pod set's index, a one_per key and a value of that label.
_Mark = tuple[int, str, str]


def marks(ground: Ground, crew: Crew, position: int) -> Iterator[_Mark]:
    labels = ground.tree.node(position).labels if crew.one_per else {}
    return ((crew.origin, key, labels[key]) for key in crew.one_per if key in labels)


def crowded(ground: Ground, crew: Crew, seats: Seats) -> bool:
    """Whether two pods share a one_per value. The tree cannot see that of equal values in different domains."""
    counts = Counter(mark for position in seats for mark in marks(ground, crew, position)) if crew.one_per else {}
    return any(count > 1 for count in counts.values())


class _Turns:
    def __init__(self, ground: Ground, gang: Gang, at: Ints, left: Left, budget: Budget) -> None:
        self._ground, self._gang, self._at, self._budget = ground, gang, at, budget
        self._left = {resource: amounts.copy() for resource, amounts in left.items()}
        self._marks: set[_Mark] = set()
        self._home: dict[str | int, int] = {}

    def _rooms(self, crew: Crew) -> Ints:
        rooms = self._ground.on_nodes(crew, self._at, self._left)
        if crew.group in self._home:
            rooms *= self._ground.tree.above[crew.required][self._at] == self._home[crew.group]
        if crew.one_per and self._marks:
            rooms *= [self._marks.isdisjoint(marks(self._ground, crew, position)) for position in self._at.tolist()]
        return rooms

    def _one_node_per_value(self, crew: Crew, rooms: Ints) -> Ints:
        rooms, seen = rooms.copy(), set[_Mark]()
        for index in rooms.nonzero()[0]:
            own = set(marks(self._ground, crew, int(self._at[index])))
            if own & seen:
                rooms[index] = 0
            else:
                seen |= own
        return rooms

    def _seats(self, crew: Crew, rooms: Ints) -> Seats | None:
        ground, at = self._ground, self._at
        if not self._gang.close:
            everywhere = np.zeros(len(ground.tree), np.int64)
            everywhere[at] = rooms
            return fill_fullest(ground, crew, at[rooms > 0], everywhere, crew.one_per)
        packed = Packer(ground, crew, at, rooms, self._budget).greedy()
        if packed and crowded(ground, crew, packed.seats):
            packed = Packer(ground, crew, at, self._one_node_per_value(crew, rooms), self._budget).greedy()
        return packed.seats if packed else None

    def _nearness(self, liked: Bools) -> Iterator[Bools | bool]:
        """The liked nodes, then their domains from the narrowest up, then every node."""
        if self._gang.close and liked.any():
            yield liked
            for above in self._ground.tree.above[-2:0:-1]:
                yield np.isin(above[self._at], above[self._at[liked]])
        yield True

    def take(self, crew: Crew, liked: Bools) -> Seats | None:
        rooms = self._rooms(crew)
        seats = next(filter(None, (self._seats(crew, rooms * near) for near in self._nearness(liked))), None)
        if seats:
            indexes, pods = self._at.searchsorted(list(seats)), np.array(list(seats.values()))
            liked[indexes] = True
            for resource, amount in crew.needs.items():
                self._left[resource][indexes] -= pods * amount
            if crew.one_per:
                self._marks.update(mark for position in seats for mark in marks(self._ground, crew, position))
            self._home[crew.group] = int(self._ground.tree.above[crew.required][next(iter(seats))])
        return seats


def _largest_first(crew: Crew) -> tuple[int, int, int]:
    return -crew.needs.get(GPU, 0), -crew.count, -crew.needs.get("cpu", 0)


def in_turn(
    ground: Ground, gang: Gang, at: Ints, left: Left, budget: Budget, near: Seats | None = None
) -> Seating | None:
    """Each crew goes as close as it can to `near` and to the crews before it."""
    budget.spend(len(gang.crews) * (0.05 + len(at) * 0.0001))
    turns = _Turns(ground, gang, at, left, budget)
    liked = np.zeros(len(at), bool)
    liked[at.searchsorted(list(near or ()))] = True
    seated: dict[Crew, Seats] = {}
    for crew in sorted(gang.crews, key=_largest_first):
        seats = turns.take(crew, liked)
        if not seats:
            return None
        seated[crew] = seats
    return [seated[crew] for crew in gang.crews]
