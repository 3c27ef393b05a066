"""Which caps stand between a refused gang and a plan."""

from collections.abc import Collection
from copy import copy

from moorage_placement.core.index.work_limit import OutOfTimeError
from moorage_placement.core.preemption.problem import Problem
from moorage_placement.core.preemption.tiers import cheapest


def blocking_caps(problem: Problem) -> tuple[str, ...]:
    """Caps that must all be lifted to make room. One that there is no time to clear stays in the list."""
    caps = problem.constraints.caps
    names = list(dict.fromkeys(cap.name for cap in caps))
    trial = copy(problem)
    trial.constraints, trial.work = copy(problem.constraints), problem.work.for_tie_breaks()

    def broken_without(lifted: Collection[str]) -> set[str] | None:
        """The caps that some plan breaks once these are lifted. None if there is still no plan."""
        trial.constraints.caps = [cap for cap in caps if cap.name not in lifted]
        try:
            plan = cheapest(trial, first_found=True)
        except OutOfTimeError:
            return None
        return {cap.name for cap in caps if not cap.holds(plan.victims)} if plan else None

    blocking = broken_without(set(names)) if len(names) > 1 else None
    if not blocking:
        return tuple(names) if names and problem.assign_without(range(len(problem.victims))) else ()
    for name in names:
        if name in blocking and len(blocking) > 1 and trial.charge(4):
            blocking = broken_without(blocking - {name}) or blocking
    return tuple(name for name in names if name in blocking)
