"""Cheap nodes to clear, by marginal cost: a victim that is taken for one node is free for the next.

Sets of nodes are grown too large from many starts, and cut back. The best of them mark where an exact search pays.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from heapq import heapify, heappop, heappush
from itertools import chain, islice, zip_longest
from operator import attrgetter
from typing import NamedTuple

from moorage_placement.core.index.work_limit import WorkLimit

_STARTS, _IMPROVED = 256, 6
# By how much a set is grown before it is cut back.
_OVERSIZES = (1.5, 2.5)
_MS_PER_STEP = 0.0005


class Greedy:
    """For one domain, given the pods that each position takes once it is cleared."""

    def __init__(
        self, rooms: Mapping[int, int], victims: Mapping[int, list[int]], weights: Sequence[int], work: WorkLimit
    ) -> None:
        self._rooms, self._victims, self._weights, self._work = rooms, victims, weights, work
        work.spend(4 * _MS_PER_STEP * sum(map(len, victims.values())))
        self._nodes: dict[int, list[int]] = {}
        for position, own in victims.items():
            for victim in own:
                self._nodes.setdefault(victim, []).append(position)
        self._costs = {position: sum(weights[victim] for victim in own) for position, own in victims.items()}
        self._by_price = sorted((cost / rooms[position], position) for position, cost in self._costs.items())

    def first_tries(self, count: int) -> Iterator["Clearing"]:
        """Each grows from the cheapest node that is at the core of no earlier one, so they cover the domain."""
        seen: set[int] = set()
        for _, position in self._by_price:
            if position not in seen:
                nodes = self.grown((position,), count * _OVERSIZES[0])
                seen.update(nodes[: -(-len(nodes) // 2)])
                yield self._clearing(self.cut_back(nodes, count))

    def _clearing(self, nodes: list[int]) -> "Clearing":
        victims = {each for node in nodes for each in self._victims[node]}
        return Clearing(sum([self._weights[victim] for victim in victims]), nodes, self)

    def places(self, nodes: list[int]) -> list[int]:
        return [position for position in nodes for _ in range(self._rooms[position])]

    def grown(self, nodes: Collection[int], count: float) -> list[int]:
        """These nodes and the cheapest others, until they have so many places or there are no more."""
        rooms, weights = self._rooms, self._weights
        # A sorted list is a heap.
        costs, heap = self._costs.copy(), [*[(-1.0, each) for each in sorted(nodes)], *self._by_price]
        taken: set[int] = set()
        chosen, places, steps = [], 0, len(heap) // 32
        while heap and (places < count or heap[0][0] < 0):
            _, position = heappop(heap)
            if costs.pop(position, None) is None:
                continue
            chosen.append(position)
            places += rooms[position]
            for victim in self._victims[position]:
                if victim not in taken:
                    taken.add(victim)
                    steps += 1 + len(self._nodes[victim])
                    for other in self._nodes[victim]:
                        if other in costs:
                            costs[other] -= weights[victim]
                            heappush(heap, (costs[other] / rooms[other], other))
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

    def improved(self, best: "Clearing", count: int) -> "Clearing":
        untried = list(_OVERSIZES)
        while untried and self._work.left_ms > 0:
            other = self._clearing(self.cut_back(self.grown(best.nodes, count * untried.pop(0)), count))
            if other.weight < best.weight:
                best, untried = other, list(_OVERSIZES)
        return best


class Clearing(NamedTuple):
    """Nodes that take the gang, and the weight of all the victims on them."""

    weight: int
    nodes: list[int]
    domain: Greedy


def cheap_clearings(domains: Sequence[Greedy], count: int, work: WorkLimit) -> list[Clearing]:
    """Cheapest first. Each domain must have room for the gang."""
    in_turn = filter(None, chain.from_iterable(zip_longest(*(each.first_tries(count) for each in domains))))
    tries, kept_ms = [], work.left_ms / 3
    for clearing in islice(in_turn, _STARTS):
        tries.append(clearing)
        if work.left_ms < kept_ms:
            break
    tries.sort(key=attrgetter("weight"))
    tries[:_IMPROVED] = [each.domain.improved(each, count) for each in tries[:_IMPROVED]]
    return sorted(tries, key=attrgetter("weight"))
