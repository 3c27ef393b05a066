"""The best assignment of a gang on what is free."""

from moorage_placement.core.fit.joint import JointSearch
from moorage_placement.core.fit.sequential import breaks_one_per
from moorage_placement.core.fit.single_set import Fit, closest_fit, fullest_fit, is_small
from moorage_placement.core.fit.small_gangs import on_fullest_nodes, on_one_node
from moorage_placement.core.index.gang import Gang
from moorage_placement.core.index.view import View
from moorage_placement.core.index.work_limit import WorkLimit


def best_fit(view: View, gang: Gang, work: WorkLimit) -> Fit | None:
    """None is a proof that the gang does not fit."""
    if len(gang.pod_sets) == 1:
        pod_set = gang.pod_sets[0]
        packs = gang.wants_topology or pod_set.count == 1
        if is_small(pod_set) and (counts := (on_one_node if packs else on_fullest_nodes)(view, pod_set)):
            return Fit([counts])
        room = view.room(pod_set)
        room_in_fleet = room[0][0]
        if room_in_fleet < pod_set.count:
            return None
        fit = closest_fit(view, pod_set, room, work) if packs else fullest_fit(view, pod_set, room)
        if not pod_set.one_per or (not fit and gang.wants_topology):
            return fit
        if fit and not breaks_one_per(view, pod_set, fit.assignment[0]):
            return fit
    return JointSearch(view, gang, work).search()
