"""Exact shortcuts for small gangs, which try the few places that could be best. None means: do the full search."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from moorage_placement.core.fit.best_fit import may_strand, tightest_first
from moorage_placement.core.index.arrays import Ints
from moorage_placement.core.index.free_gpus import MANY
from moorage_placement.core.index.gang import PodCounts, PodSetInfo
from moorage_placement.core.index.view import View

MOST_PODS = 16
_MAX_TRIES = 24


def _fullest_nodes(view: View, pod_set: PodSetInfo, least_gpus: int, keep: int) -> Iterator[int | None]:
    """Allowed nodes, fullest first. A final None says that the order of the others is not known."""
    free, depth = view.gpus(), view.tree.leaf - 1
    starts = view.tree.starts[depth].data
    for gpus in free.amounts(least_gpus):
        if gpus == MANY:
            break
        parents = (free.nodes_under[gpus] > 0).nonzero()[0]
        if not view.allows_all(pod_set):
            parents = parents[view.room(pod_set)[depth][parents] > 0]
        tightest = tightest_first(view, depth, parents, keep)
        for parent in tightest:
            at = (free.by_depth[-1][starts[parent] : starts[parent + 1]] == gpus).nonzero()[0] + starts[parent]
            yield from view.allowed(pod_set, at)[:_MAX_TRIES].tolist()
        if len(tightest) < len(parents):
            break
    yield None


def on_one_node(view: View, pod_set: PodSetInfo) -> PodCounts | None:
    for position in islice(_fullest_nodes(view, pod_set, pod_set.count * pod_set.devices, 1), _MAX_TRIES):
        if position is None:
            break
        if view.room_on_node(pod_set, position) >= pod_set.count:
            return None if pod_set.count == 1 and may_strand(view, pod_set, position) else {position: pod_set.count}
    return None


def on_fullest_nodes(view: View, pod_set: PodSetInfo) -> PodCounts | None:
    counts: PodCounts = {}
    wanted = pod_set.count
    for position in islice(_fullest_nodes(view, pod_set, pod_set.devices, wanted), _MAX_TRIES):
        if position is None:
            break
        if pods := min(wanted, view.room_on_node(pod_set, position)):
            counts[position] = pods
            wanted -= pods
        if not wanted:
            return counts
    return None


def likely_nodes(view: View, pod_set: PodSetInfo, room: list[Ints]) -> Ints | None:
    """A short list of nodes that includes the fullest that take the pod set, found through their parents' counts."""
    free, tree, wanted = view.gpus(), view.tree, pod_set.count
    depth, found = tree.leaf - 1, []
    for gpus in free.amounts(pod_set.devices):
        if gpus == MANY:
            break
        parents = ((free.nodes_under[gpus] > 0) & (room[depth] > 0)).nonzero()[0]
        tightest = tightest_first(view, depth, parents, wanted)[:wanted]
        at = tree.positions_in(depth, np.array(tightest, np.int64))
        found.append(at[(free.by_depth[-1][at] == gpus) & (room[-1][at] > 0)])
        wanted -= int(room[-1][found[-1]].sum())
        if wanted <= 0:
            return np.sort(np.concatenate(found))
        if len(tightest) < len(parents):
            break
    return None


def _try_ideal(first: int, rooms: list[int], gpus: list[int], count: int, ideal: tuple[int, int]) -> PodCounts | None:
    """The roomiest nodes and the tightest that takes the rest, if that is as good as nodes anywhere could be."""
    order = sorted([(-room, gpus[index], first + index) for index, room in enumerate(rooms) if room])
    nodes, free = ideal
    counts: PodCounts = {}
    for minus_room, gpus_here, position in order[: nodes - 1]:
        counts[position] = -minus_room
        count += minus_room
        free -= gpus_here
    for minus_room, gpus_here, position in order[nodes - 1 :]:
        if -minus_room >= count and gpus_here == free:
            return counts | {position: count}
    return None


def in_one_parent(view: View, pod_set: PodSetInfo, room: list[Ints], domains: Ints) -> PodCounts | None:
    """Among domains whose children are nodes: the tightest, if its nodes are as good as any could be."""
    free, size, depth = view.gpus(), pod_set.devices, view.tree.leaf - 1
    ideal = free.ideal(size, pod_set.count)
    if not ideal:
        return None
    nodes, gpus = ideal
    domains = domains[free.by_depth[depth][domains] >= gpus] if gpus > size * pod_set.count else domains
    if nodes < pod_set.count and len(domains) > 1:
        roomy = sum(free.nodes_under[amount] for amount in free.amounts(size * -(-pod_set.count // nodes)))
        domains = domains.compress(np.take(roomy, domains) > 0)
    starts = view.tree.starts[depth].data
    keep = 1 if nodes == pod_set.count and len(free.amounts(size)) == 1 else _MAX_TRIES
    for domain in tightest_first(view, depth, domains, keep)[:_MAX_TRIES]:
        inside = slice(starts[domain], starts[domain + 1])
        rooms, gpus_free = room[-1][inside].tolist(), free.by_depth[-1][inside].tolist()
        if counts := _try_ideal(inside.start, rooms, gpus_free, pod_set.count, ideal):
            return counts
        if _could_be_ideal(rooms, gpus_free, pod_set.count, ideal):
            break
    return None


def _could_be_ideal(rooms: list[int], gpus: list[int], count: int, ideal: tuple[int, int]) -> bool:
    """Whether some other choice of these nodes is ideal."""
    nodes, free = ideal
    if sum(sorted(rooms, reverse=True)[:nodes]) < count:
        return False
    # Triples of nodes, free GPUs and room that some subset adds up to.
    sums = {(0, 0, 0)}
    for room, here in zip(rooms, gpus, strict=True):
        if room:
            sums |= {(n + 1, f + here, min(r + room, count)) for n, f, r in sums if n < nodes and f + here <= free}
    return (nodes, free, count) in sums
