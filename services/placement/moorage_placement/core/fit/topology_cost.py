"""The cost of a seating's shape, and lower bounds on it.

A cost is one integer whose digits are the objectives in order: the number of domains at each depth, widest first,
then the free GPUs in those domains, narrowest first. A gang with no topology request has one digit: the sum over
its pods of the free GPUs on their nodes.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from moorage.model.fleet import GPU
from moorage_placement.core.index.arrays import Ints, running_total, spans
from moorage_placement.core.index.free_gpus import MANY
from moorage_placement.core.index.gang import Crew, Gang, Seating
from moorage_placement.core.index.view import Ground

BITS = 48
_DIGIT = (1 << BITS) - 1
_BOUNDED_AT_ONCE = 32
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


def _least(crew: Crew, owner: Ints, owners: int, room: Ints, free: Ints) -> tuple[Ints, Ints]:
    """For each owner: the fewest of its domains that take the pods, and the least that so few can have free."""
    count, size = crew.count, min(crew.needs.get(GPU, 0), _UNUSABLE // crew.count)
    starts = owner.searchsorted(np.arange(owners))
    room = np.minimum(room, count)
    base = owner * (count + 1) + count
    taken = running_total(base - np.sort(base - room))
    wanted = taken[starts] + count
    ends = taken.searchsorted(wanted)
    useless = room < (wanted - taken[ends - 1])[owner]
    # The GPUs that the pods could not use come on top of those that they take. The plain sum is a bound too.
    both = np.array((free, free - room * size))
    both[:, useless] = _UNUSABLE
    both |= owner << _FREE_BITS
    both.sort()
    totals = np.zeros((2, len(owner) + 1), np.int64)
    (both & _UNUSABLE).cumsum(axis=1, out=totals[:, 1:])
    least = totals[:, ends] - totals[:, starts]
    return ends - starts, np.maximum(least[0], least[1] + count * size)


def _floors(ground: Ground, crew: Crew, room: list[Ints], depth: int, domains: Ints) -> Ints:
    """One row per digit below the domains' own count, and one column per domain."""
    tree, gpus = ground.tree, ground.gpus()
    free, size = gpus.by_depth, crew.needs.get(GPU, 0)
    counts: list[Ints] = []
    frees: list[Ints] = []
    inner, owner = domains, np.arange(len(domains))
    for below in range(depth + 1, tree.leaf + 1):
        if below == tree.leaf and size and gpus.amounts(size) == [size] and size < MANY:
            # Each pod fills a node, so nodes make no difference.
            counts.append(np.full(len(domains), crew.count))
            frees.insert(0, counts[-1] * size)
            break
        first = tree.first_child[below - 1]
        lengths = first[inner + 1] - first[inner]
        inner = spans(first[inner], lengths)
        live = room[below][inner].nonzero()[0]
        inner, owner = inner[live], owner.repeat(lengths)[live]
        fewest, least_free = _least(crew, owner, len(domains), room[below][inner], free[below][inner])
        counts.append(fewest)
        frees.insert(0, least_free)
    for above in range(depth, 0, -1):
        frees.append(free[above][domains])
        domains = tree.parent[above][domains]
    return np.array(counts + frees)


def ranked(ground: Ground, crew: Crew, room: list[Ints], depth: int, domains: Ints) -> Iterator[tuple[int, int]]:
    """Domains that take the crew, each with a cost that no seating in it can beat, lowest first."""
    tree = ground.tree
    # Of many domains, bound closely only those that could do with the fewest children, until more are wanted.
    children = np.zeros(len(domains), np.int64)
    if len(domains) > _BOUNDED_AT_ONCE and depth < tree.leaf - 1:
        children = -(-crew.count // np.maximum.reduceat(room[depth + 1], tree.first_child[depth][:-1])[domains])
    while len(domains):
        fewest = children.min()
        now = (children == fewest).nonzero()[0]
        digits = _floors(ground, crew, room, depth, domains[now])
        ready = digits[0] == fewest if fewest else np.ones(len(now), bool)
        for index in np.lexsort(digits[::-1])[: np.count_nonzero(ready)]:
            yield joined([1] * depth + digits[:, index].tolist()), int(domains[now[index]])
        children[now] = digits[0]
        domains, children = np.delete(domains, now[ready]), np.delete(children, now[ready])
