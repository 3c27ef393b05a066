"""Turns an assignment into ranks, so that consecutive ranks cross as few boundaries as they can."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from moorage.model.fleet import Ranks
from moorage_placement.core.index.gang import Assignment, Gang, PodCounts
from moorage_placement.core.index.topology import Tree
from moorage_placement.core.index.view import View


def _in_order(tree: Tree, counts: PodCounts, after: int | None, before: int | None) -> list[int]:
    """Domain by domain, starting beside one position and ending beside another."""
    if after is None and before is None:
        return sorted(counts)
    at = np.array(list(counts))
    keys = []
    for domain_of in tree.domain_of[:0:-1]:
        pull = np.zeros(len(at), np.int64)
        if before is not None:
            pull[domain_of[at] == domain_of[before]] = 1
        if after is not None:
            pull[domain_of[at] == domain_of[after]] = -1
        keys += [domain_of[at], pull]
    return list(at[np.lexsort(keys)].tolist())


def ranks_of(view: View, gang: Gang, assignment: Assignment) -> tuple[Ranks, ...]:
    """Pod sets with GPUs continue from one another. A leader without a GPU changes nobody's order."""
    tree, names, node_ids = view.tree, view.fleet.names, view.tree.node_ids.data
    chain = [index for index, each in enumerate(gang.pod_sets) if each.devices] if len(assignment) > 1 else []
    following = dict(pairwise(chain))
    ranks, last = [], None
    for index, counts in enumerate(assignment):
        if index in chain:
            order = _in_order(tree, counts, last, min(assignment[following[index]]) if index in following else None)
            last = order[-1]
        else:
            order = sorted(counts)
        ranks.append(Ranks(tuple([names[node_ids[each]] for each in order for _ in range(counts[each])])))
    return tuple(ranks)


def domains_spanned(tree: Tree, positions: Iterable[int]) -> tuple[int, ...]:
    at = list(positions)
    spanned = [len(set(map(domain_of.data.__getitem__, at))) for domain_of in tree.domain_of]
    return tuple(spanned[tree.depth_of[level]] for level in tree.levels)
