"""The best assignment of identical pods on what is free."""

from typing import NamedTuple

import numpy as np

from moorage.model.fleet import HOSTNAME
from moorage_placement.core.fit import pruning
from moorage_placement.core.fit.best_fit import fill_fullest, tightest_node
from moorage_placement.core.fit.packing import Packed, Packer
from moorage_placement.core.fit.small_gangs import MOST_PODS, in_one_parent, likely_nodes
from moorage_placement.core.fit.topology_cost import gap, ranked
from moorage_placement.core.index.arrays import Ints
from moorage_placement.core.index.gang import Assignment, PodSetInfo
from moorage_placement.core.index.view import View
from moorage_placement.core.index.work_limit import WorkLimit


class Fit(NamedTuple):
    assignment: Assignment
    gap: float = 0.0


def is_small(pod_set: PodSetInfo) -> bool:
    return pod_set.count <= MOST_PODS and pod_set.mask is None and not pod_set.one_per and not pod_set.sliced


def fullest_fit(view: View, pod_set: PodSetInfo, room: list[Ints]) -> Fit | None:
    """Obeys only one key of one_per, for which the greedy order is exact. The caller checks the others."""
    key = tuple(key for key in pod_set.one_per if key != HOSTNAME)[:1]
    at = None if key or len(view.tree) < pruning.MANY_NODES else likely_nodes(view, pod_set, room)
    counts = fill_fullest(view, pod_set, (room[-1] > 0).nonzero()[0] if at is None else at, room[-1], key)
    return Fit([counts]) if counts else None


def closest_fit(view: View, pod_set: PodSetInfo, room: list[Ints], work: WorkLimit) -> Fit | None:
    tree = view.tree
    # A domain has at least the room of any inside it, so look from the top for the last depth with a fit.
    domains = (room[pod_set.required] >= pod_set.count).nonzero()[0]
    if not len(domains):
        return None
    depth = pod_set.required
    deepest = tree.leaf if view.gpus().amounts(pod_set.count * pod_set.devices) else tree.leaf - 1
    while depth < deepest and len(inner := (room[depth + 1] >= pod_set.count).nonzero()[0]):
        depth, domains = depth + 1, inner
    if depth == tree.leaf:
        return Fit([{tightest_node(view, pod_set, domains): pod_set.count}])
    if depth == tree.leaf - 1 and is_small(pod_set) and (counts := in_one_parent(view, pod_set, room, domains)):
        return Fit([counts])

    if len(domains) == 1:
        at = tree.positions_in(depth, domains)
        at = at[room[-1][at] > 0]
        if room[-1][at].sum() == pod_set.count:
            return Fit([dict(zip(at.tolist(), room[-1][at].tolist(), strict=True))])
    return _best_packing(view, pod_set, room, depth, domains, work)


def _best_packing(view: View, pod_set: PodSetInfo, room: list[Ints], depth: int, domains: Ints, work: WorkLimit) -> Fit:
    """Branch and bound: packs these domains in the order of their lower bounds, until no other can win."""
    tree, tie_work = view.tree, work.for_tie_breaks()
    best: Packed | None = None
    for bound, domain in ranked(view, pod_set, room, depth, domains):
        if best and (bound >= best.cost or tie_work.left_ms < 0):
            return Fit([best.counts], gap(best.cost, bound))
        first, end = tree.starts[depth][domain : domain + 2].tolist()
        packer = Packer(view, pod_set, np.arange(first, end), room[-1][first:end], tie_work if best else work)
        packed = packer.greedy()
        assert packed
        exact = packed if packed.cost == bound else packer.exact(tie_work)
        packed = exact or packed
        best = best if best and best.cost <= packed.cost else packed
        if not exact:
            return Fit([best.counts], gap(best.cost, bound))
    assert best
    return Fit([best.counts])
