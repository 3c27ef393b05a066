"""Exact answers for small gangs, from a look at the few places that could be best. None means "search properly"."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from moorage.model.fleet import GPU
from moorage_placement.core.fit.best_fit import may_strand, tightest_first
from moorage_placement.core.index.arrays import Ints
from moorage_placement.core.index.free_gpus import MANY
from moorage_placement.core.index.gang import Crew, Seats
from moorage_placement.core.index.view import Ground

MOST_PODS = 16
_LOOKS = 24


def _fullest_nodes(ground: Ground, crew: Crew, least_gpus: int, keep: int) -> Iterator[int | None]:
    """Allowed nodes in the order of their tightness, for as long as that order is known."""
    free, depth = ground.gpus(), ground.tree.leaf - 1
    bounds = ground.tree.first[depth].data
    for gpus in free.amounts(least_gpus):
        if gpus == MANY:
            break
        parents = (free.under[gpus] > 0).nonzero()[0]
        if not ground.allows_all(crew):
            parents = parents[ground.room(crew)[depth][parents] > 0]
        tightest = tightest_first(ground, depth, parents, keep)
        for parent in tightest:
            at = (free.by_depth[-1][bounds[parent] : bounds[parent + 1]] == gpus).nonzero()[0] + bounds[parent]
            yield from ground.allowed(crew, at)[:_LOOKS].tolist()
        if len(tightest) < len(parents):
            break
    yield None


def on_one_node(ground: Ground, crew: Crew) -> Seats | None:
    for position in islice(_fullest_nodes(ground, crew, crew.count * crew.needs.get(GPU, 0), 1), _LOOKS):
        if position is None:
            break
        if ground.on_node(crew, position) >= crew.count:
            return None if crew.count == 1 and may_strand(ground, crew, position) else {position: crew.count}
    return None


def on_fullest_nodes(ground: Ground, crew: Crew) -> Seats | None:
    seats: Seats = {}
    wanted = crew.count
    for position in islice(_fullest_nodes(ground, crew, crew.needs.get(GPU, 0), wanted), _LOOKS):
        if position is None:
            break
        if pods := min(wanted, ground.on_node(crew, position)):
            seats[position] = pods
            wanted -= pods
        if not wanted:
            return seats
    return None


def likely_nodes(ground: Ground, crew: Crew, room: list[Ints]) -> Ints | None:
    """Some nodes, among which are the fullest that take a crew of any size. They are found by their parents."""
    free, tree, wanted = ground.gpus(), ground.tree, crew.count
    depth, found = tree.leaf - 1, []
    for gpus in free.amounts(crew.needs.get(GPU, 0)):
        if gpus == MANY:
            break
        parents = ((free.under[gpus] > 0) & (room[depth] > 0)).nonzero()[0]
        tightest = tightest_first(ground, depth, parents, wanted)[:wanted]
        at = tree.inside(depth, np.array(tightest, np.int64))
        found.append(at[(free.by_depth[-1][at] == gpus) & (room[-1][at] > 0)])
        wanted -= int(room[-1][found[-1]].sum())
        if wanted <= 0:
            return np.sort(np.concatenate(found))
        if len(tightest) < len(parents):
            break
    return None


def _ideal_seats(first: int, rooms: list[int], gpus: list[int], count: int, ideal: tuple[int, int]) -> Seats | None:
    """The roomiest nodes and the tightest that takes the rest, if that is as good as nodes anywhere could be."""
    order = sorted([(-room, gpus[index], first + index) for index, room in enumerate(rooms) if room])
    seats: Seats = {}
    free = 0
    for less, gpus_here, position in order[: ideal[0] - 1]:
        seats[position] = -less
        count += less
        free += gpus_here
    last = next(
        (
            position
            for less, gpus_here, position in order[ideal[0] - 1 :]
            if -less >= count and free + gpus_here == ideal[1]
        ),
        None,
    )
    return None if last is None else seats | {last: count}


def in_one_parent(ground: Ground, crew: Crew, room: list[Ints], domains: Ints) -> Seats | None:
    """Among domains whose children are nodes: the tightest, if its nodes are as good as any could be."""
    free, size, depth = ground.gpus(), crew.needs.get(GPU, 0), ground.tree.leaf - 1
    ideal = free.ideal(size, crew.count)
    if not ideal:
        return None
    nodes, gpus = ideal
    domains = domains[free.by_depth[depth][domains] >= gpus] if gpus > size * crew.count else domains
    if nodes < crew.count and len(domains) > 1:
        roomy = sum(free.under[amount] for amount in free.amounts(size * -(-crew.count // nodes)))
        domains = domains.compress(np.take(roomy, domains) > 0)
    bounds = ground.tree.first[depth].data
    for domain in tightest_first(
        ground, depth, domains, 1 if nodes == crew.count and len(free.amounts(size)) == 1 else _LOOKS
    )[:_LOOKS]:
        inside = slice(bounds[domain], bounds[domain + 1])
        rooms, gpus_free = room[-1][inside].tolist(), free.by_depth[-1][inside].tolist()
        if seats := _ideal_seats(inside.start, rooms, gpus_free, crew.count, ideal):
            return seats
        if _could_be_ideal(rooms, gpus_free, crew.count, ideal):
            break
    return None


def _could_be_ideal(rooms: list[int], gpus: list[int], count: int, ideal: tuple[int, int]) -> bool:
    """Whether some other choice of these nodes is ideal."""
    nodes, free = ideal
    if sum(sorted(rooms, reverse=True)[:nodes]) < count:
        return False
    reached = {(0, 0, 0)}
    for room, here in zip(rooms, gpus, strict=True):
        if room:
            reached |= {
                (n + 1, f + here, min(r + room, count)) for n, f, r in reached if n < nodes and f + here <= free
            }
    return (nodes, free, count) in reached
