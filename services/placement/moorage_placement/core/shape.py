"""The cost of a seating's shape, and lower bounds on it.

A cost is one integer whose digits are the objectives in order: the number of domains at each depth, widest first,
then the free GPUs in those domains, narrowest first. A gang with no topology request has one digit: the sum over
its pods of the free GPUs on their nodes.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from moorage.model.fleet import GPU
from moorage_placement.core.arrays import Ints, running_total, spans
from moorage_placement.core.gang import Crew, Gang, Seating
from moorage_placement.core.ground import Ground

BITS = 48
_DIGIT = (1 << BITS) - 1
_FREE_BITS = 41
_UNUSABLE = (1 << _FREE_BITS) - 1


def joined(digits: Iterable[int]) -> int:
    cost = 0
    for digit in digits:
        cost = cost << BITS | digit
    return cost


def gap(cost: int, floor: int) -> float:
    """How far the first digit that is not proved may be from its best, as a share of its value."""
    if floor >= cost:
        return 0.0
    shift = ((cost ^ floor).bit_length() - 1) // BITS * BITS
    return 1 - (floor >> shift & _DIGIT) / (cost >> shift & _DIGIT)


def cost_of(ground: Ground, gang: Gang, seating: Seating) -> int:
    free, tree = ground.free(), ground.tree
    if not gang.close:
        return sum(int(free[-1][list(seats)] @ list(seats.values())) for seats in seating)
    at = np.array([position for seats in seating for position in seats])
    used = {depth: np.unique(tree.above[depth][at]) for depth in range(1, tree.leaf + 1)}
    return joined([*map(len, used.values()), *(int(free[depth][used[depth]].sum()) for depth in reversed(used))])


def _least(count: int, owner: Ints, owners: int, room: Ints, free: Ints) -> tuple[Ints, Ints]:
    """For each owner: the fewest of its domains that take the pods, and the least that so few can have free."""
    starts = owner.searchsorted(np.arange(owners))
    room = np.minimum(room, count)
    base = owner * (count + 1) + count
    taken = running_total(base - np.sort(base - room))
    wanted = taken[starts] + count
    ends = taken.searchsorted(wanted)
    smallest_useful = wanted - taken[ends - 1]
    free = np.where(room >= smallest_useful[owner], free, _UNUSABLE)
    freest = running_total(np.sort(owner << _FREE_BITS | free) & _UNUSABLE)
    return ends - starts, freest[ends] - freest[starts]


def ranked(ground: Ground, crew: Crew, room: list[Ints], depth: int, domains: Ints) -> Iterator[tuple[int, int]]:
    """Domains that take the crew, each with a cost that no seating in it can beat, lowest first."""
    tree, free = ground.tree, ground.free()
    counts: list[Ints] = []
    frees: list[Ints] = []
    inner, owner = domains, np.arange(len(domains))
    for below in range(depth + 1, tree.leaf + 1):
        first = tree.first_child[below - 1]
        lengths = first[inner + 1] - first[inner]
        inner = spans(first[inner], lengths)
        live = room[below][inner].nonzero()[0]
        inner, owner = inner[live], owner.repeat(lengths)[live]
        fewest, least_free = _least(crew.count, owner, len(domains), room[below][inner], free[below][inner])
        counts.append(fewest)
        frees.insert(0, np.maximum(least_free, min(crew.count * crew.needs.get(GPU, 0), _UNUSABLE)))
    outer = domains
    for above in range(depth, 0, -1):
        frees.append(free[above][outer])
        outer = tree.parent[above][outer]
    digits = np.array(counts + frees)
    for index in np.lexsort(digits[::-1]):
        yield joined([1] * depth + digits[:, index].tolist()), int(domains[index])
