"""Seats pods on the fullest nodes that take them, without stranding GPUs beside exhausted CPUs or memory."""

import numpy as np

from moorage.model.fleet import GPU
from moorage_placement.core.index.arrays import Ints
from moorage_placement.core.index.gang import Crew, Seats
from moorage_placement.core.index.view import Ground

_SORTED_WHOLE = 128
_BESIDE_GPUS = ("cpu", "memory")
# A free GPU is stranded if less than this part of its even share of the node's CPU or memory is free beside it.
_USABLE_SHARE = 0.25


def tightest_first(ground: Ground, depth: int, domains: Ints, keep: int) -> list[int]:
    """The first `keep` or more of some domains, by their free GPUs and then by those of each wider domain."""
    tree, free = ground.tree, ground.free()
    ahead: list[Ints] = []
    outer = domains
    for above in range(depth, 0, -1):
        if len(domains) <= keep + _SORTED_WHOLE:
            break
        gpus = free[above].take(outer)
        last = gpus.min()
        equal = (gpus == last).nonzero()[0]
        if len(equal) < keep:
            last = np.partition(gpus, keep - 1)[keep - 1]
            equal = (gpus == last).nonzero()[0]
            ahead.append(domains[gpus < last])
            keep -= len(ahead[-1])
        domains, outer = domains.take(equal), tree.parent[above].take(outer.take(equal))
    else:
        domains = domains[: keep + _SORTED_WHOLE]
    domains = outer = np.concatenate([*ahead, domains]) if ahead else domains
    keys = []
    for above in range(depth if len(domains) > 1 else 0, 0, -1):
        keys.append(free[above].take(outer))
        outer = tree.parent[above].take(outer) if above > 1 else outer
    ordered: list[int] = (domains.take(np.lexsort(keys[::-1])) if keys else domains).tolist()
    return ordered


def newly_stranded(ground: Ground, crew: Crew, at: Ints) -> Ints:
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
    best = tightest_first(ground, ground.tree.leaf, at, 1)[0]
    if crew.count == 1 and may_strand(ground, crew, best):
        stranded = newly_stranded(ground, crew, at)
        best = tightest_first(ground, ground.tree.leaf, at[stranded == stranded.min()], 1)[0]
    return best


def may_strand(ground: Ground, crew: Crew, position: int) -> bool:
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
    order = tightest_first(ground, ground.tree.leaf, at, len(at) if one_per else crew.count)
    seats: Seats = {}
    taken: set[tuple[str, str]] = set()
    wanted = crew.count
    for position, room in zip(order, rooms[order].tolist(), strict=True):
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
