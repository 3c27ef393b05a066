"""Dominance pruning: drops nodes that no best assignment needs, so that packing time follows the gang's size."""

import numpy as np
from numpy.typing import NDArray

from moorage_placement.core.index.arrays import Bools, Ints
from moorage_placement.core.index.gang import PodSetInfo
from moorage_placement.core.index.view import View

# Fewer nodes than this are packed sooner than they are pruned.
MANY_NODES = 512
_Hashes = NDArray[np.uint64]


def _mixed(values: _Hashes) -> _Hashes:
    for shift, odd in ((31, 0x9E3779B97F4A7C15), (29, 0xD6E8FEB86659FD93)):
        values = (values ^ values >> np.uint64(shift)) * np.uint64(odd)
    return values ^ values >> np.uint64(32)


def _starts(sorted_values: Ints) -> Ints:
    return np.flatnonzero(np.diff(sorted_values, prepend=-1))


def _first_of_each_class(parents: Ints, hashes: _Hashes, wanted: Ints) -> Bools:
    """Of siblings with equal hashes, keeps only as many as could take the whole pod set by themselves."""
    classes = _mixed(hashes + parents.view(np.uint64))
    order = classes.argsort(kind="stable")
    in_order = classes[order]
    kept = np.empty(len(order), bool)
    kept[order] = np.arange(len(order)) - in_order.searchsorted(in_order) < wanted[order]
    return kept


def _roomy_enough(rooms: Ints, count: int) -> Bools:
    """The fewest domains always win, so one that cannot complete the roomiest others is of no use."""
    totals = np.sort(rooms)[::-1].cumsum()
    others = int(totals.searchsorted(count))
    return rooms >= (count - totals[others - 1] if others else count)


def pruned(view: View, pod_set: PodSetInfo, at: Ints, rooms: Ints) -> Ints:
    """Indexes into `at`, which is in ascending order. The best assignments on those nodes are the best on all."""
    kept = rooms.nonzero()[0]
    if len(kept) < MANY_NODES or pod_set.sliced or pod_set.one_per:
        return kept
    tree, free = view.tree, view.free()
    domains, room = at[kept], rooms[kept]
    hashes = _mixed((room << 32 | free[-1][domains]).view(np.uint64))
    # From the narrowest level up: the domains, their room and a hash of all that is in them.
    levels = [(domains, room, hashes)]
    for depth in range(tree.leaf, 1, -1):
        parents = tree.parent[depth][domains]
        starts = _starts(parents)
        domains, room = parents[starts], np.add.reduceat(room, starts)
        hashes = _mixed(np.add.reduceat(hashes, starts) + free[depth - 1][domains].view(np.uint64))
        levels.append((domains, room, hashes))
    useful = np.zeros(1, np.int64)
    for depth, (domains, room, hashes) in enumerate(reversed(levels), 1):
        inside = np.isin(tree.parent[depth][domains], useful, kind="table").nonzero()[0]
        domains, room = domains[inside], room[inside]
        keep = _first_of_each_class(tree.parent[depth][domains], hashes[inside], -(-pod_set.count // room))
        if len(useful) == 1 and depth > pod_set.required:
            keep &= _roomy_enough(room, pod_set.count)
        useful = domains[keep]
        if not len(useful):
            return useful
    chosen: Ints = kept[inside[keep]]
    return chosen
