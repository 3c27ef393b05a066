"""Drops the nodes that no best seating can need, so that the cost of packing follows the gang, not the fleet."""

import numpy as np
from numpy.typing import NDArray

from moorage_placement.core.index.arrays import Bools, Ints
from moorage_placement.core.index.gang import Crew
from moorage_placement.core.index.view import Ground

# Fewer nodes than this are packed sooner than they are thinned.
MANY_NODES = 512
_Hashes = NDArray[np.uint64]


def _mixed(values: _Hashes) -> _Hashes:
    for shift, odd in ((31, 0x9E3779B97F4A7C15), (29, 0xD6E8FEB86659FD93)):
        values = (values ^ values >> np.uint64(shift)) * np.uint64(odd)
    return values ^ values >> np.uint64(32)


def _starts(sorted_values: Ints) -> Ints:
    return np.flatnonzero(np.diff(sorted_values, prepend=-1))


def _first_of_their_kind(parents: Ints, looks: _Hashes, wanted: Ints) -> Bools:
    """Of siblings that look alike, only as many as could take the whole crew by themselves."""
    kinds = _mixed(looks + parents.view(np.uint64))
    order = kinds.argsort(kind="stable")
    in_order = kinds[order]
    kept = np.empty(len(order), bool)
    kept[order] = np.arange(len(order)) - in_order.searchsorted(in_order) < wanted[order]
    return kept


def _roomy_enough(rooms: Ints, count: int) -> Bools:
    """The fewest domains always win, so one that cannot complete the roomiest others is of no use."""
    totals = np.sort(rooms)[::-1].cumsum()
    others = int(totals.searchsorted(count))
    return rooms >= (count - totals[others - 1] if others else count)


def thinned(ground: Ground, crew: Crew, at: Ints, rooms: Ints) -> Ints:
    """Indexes into `at`, which is in ascending order. The best seatings on those nodes are the best on all."""
    kept = rooms.nonzero()[0]
    if len(kept) < MANY_NODES or crew.sliced or crew.one_per:
        return kept
    tree, free = ground.tree, ground.free()
    domains, room = at[kept], rooms[kept]
    looks = _mixed((room << 32 | free[-1][domains]).view(np.uint64))
    # From the narrowest level up: the domains, their room and a hash of all that is in them.
    levels = [(domains, room, looks)]
    for depth in range(tree.leaf, 1, -1):
        parents = tree.parent[depth][domains]
        starts = _starts(parents)
        domains, room = parents[starts], np.add.reduceat(room, starts)
        looks = _mixed(np.add.reduceat(looks, starts) + free[depth - 1][domains].view(np.uint64))
        levels.append((domains, room, looks))
    useful = np.zeros(1, np.int64)
    for depth, (domains, room, looks) in enumerate(reversed(levels), 1):
        inside = np.isin(tree.parent[depth][domains], useful, kind="table").nonzero()[0]
        domains, room = domains[inside], room[inside]
        keep = _first_of_their_kind(tree.parent[depth][domains], looks[inside], -(-crew.count // room))
        if len(useful) == 1 and depth > crew.required:
            keep &= _roomy_enough(room, crew.count)
        useful = domains[keep]
        if not len(useful):
            return useful
    chosen: Ints = kept[inside[keep]]
    return chosen
