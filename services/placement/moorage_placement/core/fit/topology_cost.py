"""The topology cost of an assignment, and lower bounds on it.

A cost is one integer whose digits are the objectives in order: the number of domains at each depth, widest first,
then the free GPUs in those domains, narrowest first. A gang with no topology request has one digit: the sum over
its pods of the free GPUs on their nodes.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from moorage_placement.core.index.arrays import Ints, running_total, spans
from moorage_placement.core.index.free_gpus import MANY
from moorage_placement.core.index.gang import Assignment, Gang, PodSetInfo
from moorage_placement.core.index.view import View

BITS = 48
_DIGIT = (1 << BITS) - 1
_BOUNDED_AT_ONCE = 32
_FREE_BITS = 41
_UNUSABLE = (1 << _FREE_BITS) - 1


def from_digits(digits: Iterable[int]) -> int:
    cost = 0
    for digit in digits:
        cost = cost << BITS | digit
    return cost


def gap(cost: int, bound: int) -> float:
    """How far the first digit that is not proved may be from its best, as a share of its value."""
    if bound >= cost:
        return 0.0
    shift = ((cost ^ bound).bit_length() - 1) // BITS * BITS
    return 1 - (bound >> shift & _DIGIT) / (cost >> shift & _DIGIT)


def cost_of(view: View, gang: Gang, assignment: Assignment) -> int:
    free, tree = view.free(), view.tree
    if not gang.wants_topology:
        return sum(int(free[-1][list(counts)] @ list(counts.values())) for counts in assignment)
    at = np.array([position for counts in assignment for position in counts])
    used = {depth: np.unique(tree.domain_of[depth][at]) for depth in range(1, tree.leaf + 1)}
    return from_digits([*map(len, used.values()), *(int(free[depth][used[depth]].sum()) for depth in reversed(used))])


def _level_bounds(pod_set: PodSetInfo, owner: Ints, owners: int, room: Ints, free: Ints) -> tuple[Ints, Ints]:
    """For each owner (a wider domain): the fewest of its domains that take the pods, and their least free GPUs."""
    count, size = pod_set.count, min(pod_set.devices, _UNUSABLE // pod_set.count)
    starts = owner.searchsorted(np.arange(owners))
    room = np.minimum(room, count)
    # The owner goes into the high part of each sort key, so one sort orders the domains of every owner.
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


def _bound_digits(view: View, pod_set: PodSetInfo, room: list[Ints], depth: int, domains: Ints) -> Ints:
    """Lower bounds on the cost's digits, bar the leading ones that count these domains. One column per domain."""
    tree, gpus = view.tree, view.gpus()
    free, size = gpus.by_depth, pod_set.devices
    counts: list[Ints] = []
    frees: list[Ints] = []
    inner, owner = domains, np.arange(len(domains))
    for below in range(depth + 1, tree.leaf + 1):
        if below == tree.leaf and size and gpus.amounts(size) == [size] and size < MANY:
            # Each pod fills a node, so nodes make no difference.
            counts.append(np.full(len(domains), pod_set.count))
            frees.insert(0, counts[-1] * size)
            break
        first = tree.first_child[below - 1]
        lengths = first[inner + 1] - first[inner]
        inner = spans(first[inner], lengths)
        live = room[below][inner].nonzero()[0]
        inner, owner = inner[live], owner.repeat(lengths)[live]
        fewest, least_free = _level_bounds(pod_set, owner, len(domains), room[below][inner], free[below][inner])
        counts.append(fewest)
        frees.insert(0, least_free)
    for outer in range(depth, 0, -1):
        frees.append(free[outer][domains])
        domains = tree.parent[outer][domains]
    return np.array(counts + frees)


def ranked(view: View, pod_set: PodSetInfo, room: list[Ints], depth: int, domains: Ints) -> Iterator[tuple[int, int]]:
    """Domains that take the pod set, each with a cost that no assignment in it can beat, lowest first."""
    tree = view.tree
    # Of many domains, bound closely only those that could do with the fewest children, until more are wanted.
    children = np.zeros(len(domains), np.int64)
    if len(domains) > _BOUNDED_AT_ONCE and depth < tree.leaf - 1:
        children = -(-pod_set.count // np.maximum.reduceat(room[depth + 1], tree.first_child[depth][:-1])[domains])
    while len(domains):
        fewest = children.min()
        now = (children == fewest).nonzero()[0]
        digits = _bound_digits(view, pod_set, room, depth, domains[now])
        ready = digits[0] == fewest if fewest else np.ones(len(now), bool)
        for index in np.lexsort(digits[::-1])[: np.count_nonzero(ready)]:
            yield from_digits([1] * depth + digits[:, index].tolist()), int(domains[now[index]])
        children[now] = digits[0]
        domains, children = np.delete(domains, now[ready]), np.delete(children, now[ready])
