"""The penalty of each node for a pod set, from its preferences and from PreferNoSchedule taints."""

from collections.abc import Iterable

import numpy as np

from moorage.model.fleet import Node, PodSet, Preference, Toleration
from moorage.model.matching import tolerates
from moorage.model.validation import MAX_PREFERENCE_WEIGHT
from moorage_placement.core.index.allocations import PORT
from moorage_placement.core.index.arrays import Ints
from moorage_placement.core.index.filters import NodeRules
from moorage_placement.core.index.gang import PodCounts, PodSetInfo
from moorage_placement.core.index.view import View

_EVERY_TAINT = (Toleration(operator="Exists"),)


def soft_taints_against(spec: PodSet, node: Node) -> int:
    soft = (taint for taint in node.taints if taint.effect == "PreferNoSchedule")
    return sum(not any(tolerates(each, taint) for each in spec.tolerations) for taint in soft)


def _group_members(view: View, group: str) -> Iterable[tuple[int, int]]:
    """Pairs of a node id, and how many pods of a spread group run there."""
    for allocation in view.fleet.spread_groups.get(group, {}).values():
        for spec, (_, _, pods) in zip(allocation.spec.pod_sets, allocation.pod_sets, strict=True):
            if any(each.spread_group == group for each in spec.preferences):
                yield from pods.items()


def _times_broken(view: View, preference: Preference) -> Ints:
    tree = view.tree
    if preference.nodes is not None:
        node_filter = view.cache.node_filter(NodeRules(node_affinity=(preference.nodes,), tolerations=_EVERY_TAINT))
        return np.array(node_filter.codes[tree.node_ids] != 0, np.int64)
    if preference.token:
        return np.array(view.fleet.left(PORT + preference.token)[tree.node_ids] <= 0, np.int64)
    codes, pods_by_code = view.label_codes(preference.spread_key), np.zeros(len(tree) + 1, np.int64)
    for node_id, pods in _group_members(view, preference.spread_group):
        pods_by_code[codes[tree.position_of[node_id]]] += pods
    pods_by_code[0] = 0
    return pods_by_code[codes]


class Penalties:
    def __init__(self, view: View, pod_set: PodSetInfo) -> None:
        fleet, spec = view.fleet, pod_set.spec
        # By position, for the pod set's first pod.
        self.by_node: Ints = np.zeros(len(view.tree), np.int64)
        for node_id in fleet.softly_tainted:
            taints = soft_taints_against(spec, fleet.nodes[node_id])
            self.by_node[view.tree.position_of[node_id]] = MAX_PREFERENCE_WEIGHT * taints
        for preference in spec.preferences:
            self.by_node += preference.weight * _times_broken(view, preference)
        spreads = (each for each in spec.preferences if each.spread_key)
        self.spreads = [(each.weight, view.label_codes(each.spread_key)) for each in spreads]

    def added_by(self, position: int, at: Ints) -> Ints:
        """What one pod of the pod set adds to the penalties of some nodes, for the pods after it."""
        added = np.zeros(len(at), np.int64)
        for weight, codes in self.spreads:
            if codes[position]:
                added[codes[at] == codes[position]] += weight
        return added

    def total(self, counts: PodCounts) -> int:
        at, pods = np.array(list(counts)), np.array(list(counts.values()))
        total = int(self.by_node[at] @ pods)
        for weight, codes in self.spreads:
            pods_by_value = np.bincount(codes[at], pods)[1:]
            total += weight * int((pods_by_value * (pods_by_value - 1)).sum()) // 2
        return total
