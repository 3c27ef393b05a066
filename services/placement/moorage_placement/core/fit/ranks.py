"""Turns a seating into ranks, so that consecutive ranks cross as few boundaries as they can."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from moorage.model.fleet import GPU, Ranks
from moorage_placement.core.index.gang import Gang, Seating, Seats
from moorage_placement.core.index.topology import Tree
from moorage_placement.core.index.view import Ground


def _in_order(tree: Tree, seats: Seats, after: int | None, before: int | None) -> list[int]:
    """Domain by domain, starting beside one position and ending beside another."""
    if after is None and before is None:
        return sorted(seats)
    at = np.array(list(seats))
    keys = []
    for above in tree.above[:0:-1]:
        pull = np.zeros(len(at), np.int64)
        if before is not None:
            pull[above[at] == above[before]] = 1
        if after is not None:
            pull[above[at] == above[after]] = -1
        keys += [above[at], pull]
    return list(at[np.lexsort(keys)].tolist())


def ranks_of(ground: Ground, gang: Gang, seating: Seating) -> tuple[Ranks, ...]:
    """Pod sets with GPUs continue from one another. A leader without a GPU changes nobody's order."""
    tree, names, slots = ground.tree, ground.fleet.names, ground.tree.slots.data
    chain = [index for index, crew in enumerate(gang.crews) if GPU in crew.needs] if len(seating) > 1 else []
    following = dict(pairwise(chain))
    ranks, last = [], None
    for index, seats in enumerate(seating):
        if index in chain:
            order = _in_order(tree, seats, last, min(seating[following[index]]) if index in following else None)
            last = order[-1]
        else:
            order = sorted(seats)
        ranks.append(Ranks(tuple([names[slots[position]] for position in order for _ in range(seats[position])])))
    return tuple(ranks)


def domains_spanned(tree: Tree, positions: Iterable[int]) -> tuple[int, ...]:
    at = list(positions)
    counts = [len(set(map(above.data.__getitem__, at))) for above in tree.above]
    return tuple(counts[tree.depth_of[level]] for level in tree.levels)
