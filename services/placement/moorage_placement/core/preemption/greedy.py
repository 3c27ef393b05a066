"""Cheap nodes to clear, by marginal cost: a victim that is taken for one node is free for the next."""

from collections.abc import Mapping, Sequence
from heapq import heappop, heappush

from moorage_placement.core.index.work_limit import WorkLimit

_STARTS = 32
_MS_PER_STEP = 0.001


class _Greedy:
    def __init__(self, rooms: Mapping[int, int], victims: Mapping[int, list[int]], weights: Sequence[int]) -> None:
        self._rooms, self._victims, self._weights = rooms, victims, weights
        self._nodes: dict[int, list[int]] = {}
        for position, own in victims.items():
            for victim in own:
                self._nodes.setdefault(victim, []).append(position)
        self._costs = {position: sum(weights[victim] for victim in own) for position, own in victims.items()}
        self.by_price = sorted((cost / rooms[position], position) for position, cost in self._costs.items())
        self.steps = 0

    def grow(self, start: int, count: int) -> tuple[int, list[int]]:
        """The weight of the victims, and a position for each place."""
        # A sorted list is a heap.
        costs, heap = self._costs.copy(), [(-1.0, start), *self.by_price]
        self.steps = len(heap) // 16
        taken: set[int] = set()
        places: list[int] = []
        weight = 0
        while len(places) < count:
            _, position = heappop(heap)
            if position not in costs:
                continue
            weight += costs.pop(position)
            places += [position] * self._rooms[position]
            for victim in self._victims[position]:
                if victim not in taken:
                    taken.add(victim)
                    self.steps += 1 + len(self._nodes[victim])
                    for other in self._nodes[victim]:
                        if other in costs:
                            costs[other] -= self._weights[victim]
                            heappush(heap, (costs[other] / self._rooms[other], other))
        return weight, places


def greedy_places(
    rooms: Mapping[int, int],
    on_nodes: Mapping[int, Sequence[tuple[int, object]]],
    weights: Sequence[int],
    count: int,
    work: WorkLimit,
) -> list[int]:
    """The best places from several first nodes, given the pods that each position takes once it is cleared."""
    rooms = {position: min(room, count) for position, room in rooms.items()}
    victims = {position: [victim for victim, _ in on_nodes.get(position, ())] for position in rooms}
    if sum(rooms.values()) < count or not work.spend(2 * _MS_PER_STEP * sum(map(len, victims.values()))):
        return []
    greedy, tries = _Greedy(rooms, victims, weights), []
    for _, start in greedy.by_price[:_STARTS]:
        tries.append(greedy.grow(start, count))
        if not work.spend(greedy.steps * _MS_PER_STEP):
            break
    return min(tries)[1]
