"""The best seating of a gang on what is free."""

from moorage_placement.core.budget import Budget
from moorage_placement.core.gang import Gang
from moorage_placement.core.ground import Ground
from moorage_placement.core.in_turn import crowded
from moorage_placement.core.one_crew import Fit, closest_fit, fullest_fit, small
from moorage_placement.core.shortcuts import on_fullest_nodes, on_one_node
from moorage_placement.core.together import Together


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
