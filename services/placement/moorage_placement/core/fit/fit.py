"""The best seating of a gang on what is free."""

from moorage_placement.core.fit.joint import Together
from moorage_placement.core.fit.sequential import crowded
from moorage_placement.core.fit.single_set import Fit, closest_fit, fullest_fit, small
from moorage_placement.core.fit.small_gangs import on_fullest_nodes, on_one_node
from moorage_placement.core.index.gang import Gang
from moorage_placement.core.index.view import Ground
from moorage_placement.core.index.work_limit import Budget


def best_fit(ground: Ground, gang: Gang, budget: Budget) -> Fit | None:
    """None is a proof that the gang does not fit."""
    if len(gang.crews) == 1:
        crew = gang.crews[0]
        if small(crew) and (
            seats := (on_one_node if gang.close or crew.count == 1 else on_fullest_nodes)(ground, crew)
        ):
            return Fit([seats])
        room = ground.room(crew)
        if room[0][0] < crew.count:
            return None
        fit = (
            closest_fit(ground, crew, room, budget)
            if gang.close or crew.count == 1
            else fullest_fit(ground, crew, room)
        )
        if not crew.one_per or (fit and not crowded(ground, crew, fit.seating[0])) or (not fit and gang.close):
            return fit
    return Together(ground, gang, budget).search()
