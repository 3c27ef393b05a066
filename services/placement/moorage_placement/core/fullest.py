"""Seats pods on the fullest nodes that take them, without stranding GPUs beside exhausted CPUs or memory."""

import numpy as np

from moorage.model.fleet import GPU
from moorage_placement.core.arrays import Ints
from moorage_placement.core.gang import Crew, Seats
from moorage_placement.core.ground import Ground

_BESIDE_GPUS = ("cpu", "memory")
# A free GPU is stranded if less than this part of its even share of the node's CPU or memory is free beside it.
_USABLE_SHARE = 0.25


def _fullest_first(ground: Ground, at: Ints, keep: int) -> Ints:
    """The first `keep` or more of these nodes, by free GPUs on the node and then in each wider domain."""
    tree, free = ground.tree, ground.free()
    ahead: list[Ints] = []
    for depth in range(tree.leaf, 0, -1):
        if len(at) <= keep + 32:
            break
        gpus = free[depth][at if depth == tree.leaf else tree.above[depth][at]]
        last = gpus.min()
        tied = gpus == last
        if np.count_nonzero(tied) < keep:
            last = np.partition(gpus, keep - 1)[keep - 1]
            tied = gpus == last
            ahead.append(at[gpus < last])
            keep -= len(ahead[-1])
        at = at[tied]
    else:
        at = at[:keep]
    at = np.concatenate([*ahead, at]) if ahead else at
    return at.take(np.lexsort([free[depth][tree.above[depth][at]] for depth in range(1, tree.leaf + 1)]))


def _newly_stranded(ground: Ground, crew: Crew, at: Ints) -> Ints:
    beside = tuple(resource for resource in _BESIDE_GPUS if resource in crew.needs)
    left, slots = ground.left((GPU, *beside), at), ground.tree.slots[at]
    gpus_before = np.maximum(left[GPU], 0)
    gpus_after = gpus_before - crew.needs.get(GPU, 0)
    before = after = np.zeros(len(at), np.int64)
    for resource in beside:
        gpus_served = ground.fleet.capacity(GPU)[slots] / (ground.fleet.capacity(resource)[slots] * _USABLE_SHARE)
        rest = left[resource] - crew.needs[resource]
        before = np.maximum(before, gpus_before - (left[resource] * gpus_served + 1e-9).astype(np.int64))
        after = np.maximum(after, gpus_after - (rest * gpus_served + 1e-9).astype(np.int64))
    stranded: Ints = np.maximum(after - before, 0)
    return stranded


def tightest_node(ground: Ground, crew: Crew, at: Ints) -> int:
    """The best of some nodes that each take the whole crew."""
    best = _fullest_first(ground, at, 1)[:1]
    if crew.count == 1 and _may_strand(ground, crew, int(best[0])):
        stranded = _newly_stranded(ground, crew, at)
        best = _fullest_first(ground, at[stranded == stranded.min()], 1)
    return int(best[0])


def _may_strand(ground: Ground, crew: Crew, position: int) -> bool:
    """A quick test that is false only if the pod leaves every GPU of the node usable."""
    fleet, slot = ground.fleet, ground.tree.slots[position]
    gpus = int(fleet.left(GPU)[slot]) - crew.needs.get(GPU, 0)
    return gpus > 0 and any(
        (int(fleet.left(resource)[slot]) - crew.needs[resource]) * int(fleet.capacity(GPU)[slot])
        < gpus * int(fleet.capacity(resource)[slot]) * _USABLE_SHARE
        for resource in _BESIDE_GPUS
        if resource in crew.needs
    )


def fill_fullest(ground: Ground, crew: Crew, at: Ints, rooms: Ints, one_per: tuple[str, ...]) -> Seats | None:
    """`rooms` is what each position of the whole tree takes. With one key or none, no seating is better."""
    order = _fullest_first(ground, at, len(at) if one_per else crew.count)
    seats: Seats = {}
    taken: set[tuple[str, str]] = set()
    wanted = crew.count
    for position, room in zip(order.tolist(), rooms[order].tolist(), strict=True):
        if one_per:
            labels = ground.tree.node(position).labels
            values = {(key, labels[key]) for key in one_per if key in labels}
            if values & taken:
                continue
            taken |= values
        seats[position] = min(room, wanted)
        wanted -= seats[position]
        if not wanted:
            return seats
    return None
