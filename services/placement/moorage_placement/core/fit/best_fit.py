"""Assigns pods to the fullest nodes that take them, without stranding GPUs beside exhausted CPUs or memory."""

import numpy as np

from moorage_placement.core.index.arrays import Ints
from moorage_placement.core.index.gang import PodCounts, PodSetInfo
from moorage_placement.core.index.view import View

_SORTED_WHOLE = 128
_HOST_RESOURCES = ("cpu", "memory")
# A free GPU is stranded if less than this part of its even share of the node's CPU or memory is free beside it.
_USABLE_SHARE = 0.25


def tightest_first(view: View, depth: int, domains: Ints, keep: int) -> list[int]:
    """The first `keep` or more of some domains, by their free GPUs and then by those of each wider domain."""
    tree, free = view.tree, view.free()
    tighter: list[Ints] = []
    outer = domains
    # Sorting a whole fleet is slow, so first narrow it down, one sort key at a time.
    for level in range(depth, 0, -1):
        if len(domains) <= keep + _SORTED_WHOLE:
            break
        gpus = free[level].take(outer)
        last = gpus.min()
        equal = (gpus == last).nonzero()[0]
        if len(equal) < keep:
            last = np.partition(gpus, keep - 1)[keep - 1]
            equal = (gpus == last).nonzero()[0]
            tighter.append(domains[gpus < last])
            keep -= len(tighter[-1])
        domains, outer = domains.take(equal), tree.parent[level].take(outer.take(equal))
    else:
        domains = domains[: keep + _SORTED_WHOLE]
    domains = outer = np.concatenate([*tighter, domains]) if tighter else domains
    keys = []
    for level in range(depth if len(domains) > 1 else 0, 0, -1):
        keys.append(free[level].take(outer))
        outer = tree.parent[level].take(outer) if level > 1 else outer
    ordered: list[int] = (domains.take(np.lexsort(keys[::-1])) if keys else domains).tolist()
    return ordered


def newly_stranded(view: View, pod_set: PodSetInfo, at: Ints) -> Ints:
    host_resources = tuple(resource for resource in _HOST_RESOURCES if resource in pod_set.needs)
    fleet, left, node_ids = view.fleet, view.left(host_resources, at), view.tree.node_ids[at]
    gpus_before = fleet.devices(node_ids, fleet.capacity if view.empty else fleet.left)
    gpus_after = gpus_before - pod_set.devices
    before = after = np.zeros(len(at), np.int64)
    for resource in host_resources:
        gpus_served = fleet.devices(node_ids, fleet.capacity) / (fleet.capacity(resource)[node_ids] * _USABLE_SHARE)
        rest = left[resource] - pod_set.needs[resource]
        before = np.maximum(before, gpus_before - (left[resource] * gpus_served + 1e-9).astype(np.int64))
        after = np.maximum(after, gpus_after - (rest * gpus_served + 1e-9).astype(np.int64))
    stranded: Ints = np.maximum(after - before, 0)
    return stranded


def tightest_node(view: View, pod_set: PodSetInfo, at: Ints) -> int:
    """The best of some nodes that each take the whole pod set."""
    best = tightest_first(view, view.tree.leaf, at, 1)[0]
    if pod_set.count == 1 and may_strand(view, pod_set, best):
        stranded = newly_stranded(view, pod_set, at)
        best = tightest_first(view, view.tree.leaf, at[stranded == stranded.min()], 1)[0]
    return best


def may_strand(view: View, pod_set: PodSetInfo, position: int) -> bool:
    """A quick test that is false only if the pod leaves every GPU of the node usable."""
    fleet, node_id = view.fleet, view.tree.node_ids.item(position)
    gpus = fleet.devices_on(node_id, fleet.left) - pod_set.devices
    return gpus > 0 and any(
        (int(fleet.left(resource)[node_id]) - pod_set.needs[resource]) * fleet.devices_on(node_id, fleet.capacity)
        < gpus * int(fleet.capacity(resource)[node_id]) * _USABLE_SHARE
        for resource in _HOST_RESOURCES
        if resource in pod_set.needs
    )


def fill_fullest(view: View, pod_set: PodSetInfo, at: Ints, rooms: Ints, one_per: tuple[str, ...]) -> PodCounts | None:
    """`rooms` is by position in the whole tree. With at most one one_per key, no assignment is better."""
    order = tightest_first(view, view.tree.leaf, at, len(at) if one_per else pod_set.count)
    counts: PodCounts = {}
    taken: set[tuple[str, str]] = set()
    wanted = pod_set.count
    for position, room in zip(order, rooms[order].tolist(), strict=True):
        if one_per:
            labels = view.tree.node(position).labels
            values = {(key, labels[key]) for key in one_per if key in labels}
            if values & taken:
                continue
            taken |= values
        counts[position] = min(room, wanted)
        wanted -= counts[position]
        if not wanted:
            return counts
    return None
