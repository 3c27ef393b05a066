"""Moves a gang that fits to nodes that its soft constraints like better, in no more domains than before."""

from dataclasses import replace

import numpy as np

from moorage_placement.core.fit.best_fit import newly_stranded, tightest_first, tightest_node
from moorage_placement.core.fit.fit import best_fit
from moorage_placement.core.fit.ranks import domains_spanned
from moorage_placement.core.fit.single_set import Fit
from moorage_placement.core.fit.topology_cost import cost_of, gap
from moorage_placement.core.index.arrays import Ints
from moorage_placement.core.index.gang import Assignment, Gang, PodCounts, PodSetInfo
from moorage_placement.core.index.penalties import Penalties, soft_taints_against
from moorage_placement.core.index.view import View
from moorage_placement.core.index.work_limit import OutOfTimeError, WorkLimit

_MS_PER_STEP, _MS_PER_NODE = 0.01, 0.000_002
_NO_ROOM = np.iinfo(np.int64).max


def _could_improve(view: View, gang: Gang, assignment: Assignment) -> bool:
    """Most gangs prefer nothing and most nodes have no soft taint, so this is all that they pay."""
    fleet = view.fleet
    for pod_set, counts in zip(gang.pod_sets, assignment, strict=True):
        if pod_set.spec.preferences:
            return True
        if fleet.softly_tainted:
            tainted = fleet.softly_tainted.intersection(map(view.tree.node_ids.item, counts))
            if any(soft_taints_against(pod_set.spec, fleet.nodes[node_id]) for node_id in tainted):
                return True
    return False


def _one_pod(view: View, pod_set: PodSetInfo, penalties: Penalties) -> Assignment:
    at = view.room_on_nodes(pod_set, np.arange(len(view.tree))).nonzero()[0]
    here = penalties.by_node[at]
    return [{tightest_node(view, pod_set, at[here == here.min()]): 1}]


def _by_penalty(view: View, pod_set: PodSetInfo, penalties: Penalties, rooms: Ints, work: WorkLimit) -> PodCounts:
    """Each pod in turn takes the node with the least penalty, and of those the fullest. Empty if that fails."""
    usable = rooms.nonzero()[0]
    if not len(usable):
        return {}
    at = np.array(tightest_first(view, view.tree.leaf, usable, len(usable)))
    rooms, current = rooms[at], penalties.by_node[at]
    counts: PodCounts = {}
    wanted = pod_set.count
    while wanted:
        best = int(np.where(rooms > 0, current, _NO_ROOM).argmin())
        if not rooms[best] or not work.spend(_MS_PER_STEP + len(at) * _MS_PER_NODE):
            return {}
        position, pods = int(at[best]), 1 if penalties.spreads else min(wanted, int(rooms[best]))
        counts[position] = counts.get(position, 0) + pods
        rooms[best] -= pods
        wanted -= pods
        current += penalties.added_by(position, at)
        for codes in map(view.label_codes, pod_set.one_per):
            if codes[position]:
                rooms[codes[at] == codes[position]] = 0
    return counts


def _pod_by_pod(view: View, gang: Gang, penalties: list[Penalties], work: WorkLimit) -> Assignment | None:
    """For a gang with no topology request. Failure proves nothing."""
    everywhere = np.arange(len(view.tree))
    left, assignment = view.left(gang.resources, everywhere), []
    for pod_set, own in zip(gang.pod_sets, penalties, strict=True):
        counts = _by_penalty(view, pod_set, own, view.room_on_nodes(pod_set, everywhere, left), work)
        if not counts:
            return None
        for resource, amount in pod_set.needs.items():
            left[resource][list(counts)] -= amount * np.array(list(counts.values()))
        assignment.append(counts)
    return assignment


def _span(view: View, gang: Gang, assignment: Assignment) -> tuple[int, ...]:
    return domains_spanned(view.tree, (each for counts in assignment for each in counts)) if gang.wants_topology else ()


def _without_worst_nodes(view: View, gang: Gang, penalties: list[Penalties], fit: Fit, work: WorkLimit) -> Assignment:
    """Bisects for the lowest limit on a node's penalty under which the gang spans no more domains."""
    above_best = [
        own.by_node - own.by_node[view.room(pod_set)[-1] > 0].min()
        for pod_set, own in zip(gang.pod_sets, penalties, strict=True)
    ]
    worst = max(each[list(counts)].max() for each, counts in zip(above_best, fit.assignment, strict=True))
    limits = [each for each in np.unique(np.concatenate(above_best)).tolist() if 0 <= each < worst]
    best, span = fit.assignment, _span(view, gang, fit.assignment)
    while limits and work.spend(_MS_PER_STEP):
        middle = len(limits) // 2
        pod_sets = map(PodSetInfo.within, gang.pod_sets, (each <= limits[middle] for each in above_best))
        try:
            found = best_fit(view, replace(gang, pod_sets=tuple(pod_sets)), work)
        except OutOfTimeError:
            break
        if found and _span(view, gang, found.assignment) <= span:
            best, limits = found.assignment, limits[:middle]
        else:
            limits = limits[middle + 1 :]
    return best


def _gap_to(view: View, gang: Gang, assignment: Assignment, best: Fit) -> float:
    """What the preferences cost in the objectives that `optimal` is about."""
    if len(gang.pod_sets) == 1 and gang.pod_sets[0].count == 1:
        both = np.array([*assignment[0], *best.assignment[0]])
        stranded, least = newly_stranded(view, gang.pod_sets[0], both).tolist()
        if stranded != least:
            return gap(stranded, least)
    return max(best.gap, gap(cost_of(view, gang, assignment), cost_of(view, gang, best.assignment)))


def preferred(view: View, gang: Gang, fit: Fit, work: WorkLimit) -> Fit:
    """`fit` is the best without regard to preferences, and stays unless another has a lower penalty."""
    if not _could_improve(view, gang, fit.assignment):
        return fit
    penalties, tie_work = [Penalties(view, pod_set) for pod_set in gang.pod_sets], work.for_tie_breaks()
    if len(gang.pod_sets) == 1 and gang.pod_sets[0].count == 1:
        assignment = _one_pod(view, gang.pod_sets[0], penalties[0])
    else:
        greedy = None if gang.wants_topology else _pod_by_pod(view, gang, penalties, tie_work)
        assignment = greedy or _without_worst_nodes(view, gang, penalties, fit, tie_work)
    if sum(map(Penalties.total, penalties, assignment)) >= sum(map(Penalties.total, penalties, fit.assignment)):
        return fit
    return Fit(assignment, _gap_to(view, gang, assignment, fit))
