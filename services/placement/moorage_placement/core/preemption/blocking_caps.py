"""Which caps stand between a refused gang and a plan."""

from collections.abc import Collection
from copy import copy

from moorage_placement.core.index.work_limit import OutOfTimeError
from moorage_placement.core.preemption.problem import Evictor
from moorage_placement.core.preemption.tiers import cheapest


def blocking_caps(evictor: Evictor) -> tuple[str, ...]:
    """Caps that must all be lifted to make room. One that there is no time to clear stays in the list."""
    ceilings = evictor.bounds.ceilings
    names = list(dict.fromkeys(ceiling.name for ceiling in ceilings))
    trial = copy(evictor)
    trial.bounds, trial.budget = copy(evictor.bounds), evictor.budget.for_polish()

    def broken_without(lifted: Collection[str]) -> set[str] | None:
        """The caps that some plan breaks once these are lifted. None if there is still no plan."""
        trial.bounds.ceilings = [ceiling for ceiling in ceilings if ceiling.name not in lifted]
        try:
            clearing = cheapest(trial, any_will_do=True)
        except OutOfTimeError:
            return None
        return {ceiling.name for ceiling in ceilings if not ceiling.holds(clearing.victims)} if clearing else None

    blocking = broken_without(set(names)) if len(names) > 1 else None
    if not blocking:
        return tuple(names) if names and evictor.seat_without(range(len(evictor.victims))) else ()
    for name in names:
        if name in blocking and len(blocking) > 1 and trial.charge(4):
            blocking = broken_without(blocking - {name}) or blocking
    return tuple(name for name in names if name in blocking)
