"""Cheap nodes to clear, by marginal cost: a victim that is taken for one node is free for the next.

It grows a set of nodes from several starts. The best sets are then grown too large and cut back, a few times over,
which lets them move towards nodes whose victims overlap more.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from heapq import heapify, heappop, heappush
from itertools import islice

from moorage_placement.core.index.work_limit import WorkLimit

_STARTS, _IMPROVED = 48, 8
# By how much a set is grown before it is cut back.
_OVERSIZES = (1.25, 1.5, 2, 3)
_MS_PER_STEP = 0.0005


class _Greedy:
    def __init__(
        self, rooms: Mapping[int, int], victims: Mapping[int, list[int]], weights: Sequence[int], work: WorkLimit
    ) -> None:
        self._rooms, self._victims, self._weights, self._work = rooms, victims, weights, work
        self._nodes: dict[int, list[int]] = {}
        for position, own in victims.items():
            for victim in own:
                self._nodes.setdefault(victim, []).append(position)
        self._costs = {position: sum(weights[victim] for victim in own) for position, own in victims.items()}
        self._by_price = sorted((cost / rooms[position], position) for position, cost in self._costs.items())

    def starts(self) -> Iterator[int]:
        """Cheapest first, and none that shares a victim with an earlier one."""
        seen: set[int] = set()
        for _, position in self._by_price:
            if seen.isdisjoint(self._victims[position]):
                seen.update(self._victims[position])
                yield position

    def weight_of(self, nodes: Collection[int]) -> int:
        return sum([self._weights[victim] for victim in {each for node in nodes for each in self._victims[node]}])

    def grown(self, nodes: Collection[int], count: float) -> list[int]:
        """These nodes and the cheapest others, until they have so many places or there are no more."""
        # A sorted list is a heap.
        costs, heap = self._costs.copy(), [*((-1.0, each) for each in sorted(nodes)), *self._by_price]
        taken: set[int] = set()
        chosen, places, steps = [], 0, len(heap) // 16
        while heap and (places < count or heap[0][0] <= 0):
            _, position = heappop(heap)
            if costs.pop(position, None) is None:
                continue
            chosen.append(position)
            places += self._rooms[position]
            for victim in self._victims[position]:
                if victim not in taken:
                    taken.add(victim)
                    steps += 1 + len(self._nodes[victim])
                    for other in self._nodes[victim]:
                        if other in costs:
                            costs[other] -= self._weights[victim]
                            heappush(heap, (costs[other] / self._rooms[other], other))
        self._work.spend(steps * _MS_PER_STEP)
        return chosen

    def cut_back(self, nodes: Collection[int], count: int) -> list[int]:
        """Spares victims while enough places are left, first those that save the most for the places that they cost."""
        rooms, weights, kept = self._rooms, self._weights, set(nodes)
        places_of: dict[int, int] = {}
        for node in nodes:
            for victim in self._victims[node]:
                places_of[victim] = places_of.get(victim, 0) + rooms[node]
        heap = [(places / weights[victim], victim) for victim, places in places_of.items()]
        heapify(heap)
        spare, steps = sum([rooms[node] for node in nodes]) - count, 4 * len(nodes)
        while heap and spare > 0:
            _, victim = heappop(heap)
            steps += 1
            for node in self._nodes[victim] if 0 < places_of[victim] <= spare else ():
                if node in kept:
                    kept.remove(node)
                    spare -= rooms[node]
                    for other in self._victims[node]:
                        steps += 1
                        places_of[other] -= rooms[node]
                        heappush(heap, (places_of[other] / weights[other], other))
        self._work.spend(steps * _MS_PER_STEP)
        return sorted(kept)

    def improved(self, weight: int, nodes: list[int], count: int) -> tuple[int, list[int]]:
        untried = list(_OVERSIZES)
        while untried and self._work.left_ms > 0:
            other = self.cut_back(self.grown(nodes, count * untried.pop(0)), count)
            if (other_weight := self.weight_of(other)) < weight:
                weight, nodes, untried = other_weight, other, list(_OVERSIZES)
        return weight, nodes


def greedy_places(
    rooms: Mapping[int, int],
    on_nodes: Mapping[int, Sequence[tuple[int, object]]],
    weights: Sequence[int],
    count: int,
    work: WorkLimit,
) -> list[int]:
    """A position for each of the best places that it finds, given the pods that each takes once it is cleared."""
    rooms = {position: min(room, count) for position, room in rooms.items()}
    victims = {position: [victim for victim, _ in on_nodes.get(position, ())] for position in rooms}
    if sum(rooms.values()) < count or not work.spend(4 * _MS_PER_STEP * sum(map(len, victims.values()))):
        return []
    greedy, tries = _Greedy(rooms, victims, weights, work), dict[frozenset[int], int]()
    for_starts_ms = work.left_ms / 2
    for start in islice(greedy.starts(), _STARTS):
        nodes = greedy.cut_back(greedy.grown((start,), count * _OVERSIZES[0]), count)
        tries[frozenset(nodes)] = greedy.weight_of(nodes)
        if work.left_ms < for_starts_ms:
            break
    best = sorted((weight, sorted(nodes)) for nodes, weight in tries.items())[:_IMPROVED]
    _, nodes = min(greedy.improved(*each, count) for each in best)
    return [position for position in nodes for _ in range(rooms[position])]
