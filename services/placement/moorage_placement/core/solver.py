"""Answers one request: a plan without victims, a plan with them, or a refusal and perhaps a forecast."""

from bisect import bisect_left

from moorage.model.placement import (
    DEFAULT_TIME_LIMIT_MS,
    Answer,
    Forecast,
    GangRequest,
    Plan,
    Refusal,
    RefusalCause,
    Victim,
)
from moorage.model.validation import require
from moorage.model.value import replace
from moorage_placement.core.fit.fit import best_fit
from moorage_placement.core.fit.preferences import preferred
from moorage_placement.core.fit.ranks import domains_spanned, ranks_of
from moorage_placement.core.fit.single_set import Fit
from moorage_placement.core.index.gang import Seating
from moorage_placement.core.index.view import Index
from moorage_placement.core.index.work_limit import Budget, OutOfTimeError
from moorage_placement.core.preemption import candidates
from moorage_placement.core.preemption.blocking_caps import blocking_caps
from moorage_placement.core.preemption.capacity_only import by_counting
from moorage_placement.core.preemption.defragment import defragment, moved_to
from moorage_placement.core.preemption.problem import Clearing, Evictor
from moorage_placement.core.preemption.tiers import cheapest
from moorage_placement.core.refusals import refusal
from moorage_placement.core.repair import Repairing

_OUT_OF_TIME = "The solver found no plan within its time limit. The gang may still fit: raise time_limit_ms."
_NO_TIME_TO_FORECAST = "The forecast ran out of time. The gang may still fit later: raise time_limit_ms."


def answer(index: Index, request: GangRequest, now_ms: int) -> Answer:
    """The request must have passed `check_request`. The fleet ends as it began."""
    if not index.fleet.names and not request.repair:
        first = request.pod_sets[0]
        return Answer(refusal=Refusal(RefusalCause.NEVER_FITS, "The fleet has no nodes.", first.name, first.count))
    held = request.held_nodes + (request.repair.lost_nodes if request.repair else ())
    if held:
        index.fleet.hold(held, True)
    try:
        question = _Question(index, request, now_ms)
        plan = question.plan()
        return Answer(plan) if plan else Answer(refusal=question.refusal())
    except OutOfTimeError:
        return Answer(refusal=Refusal(RefusalCause.OUT_OF_TIME, _OUT_OF_TIME))
    finally:
        if held:
            index.fleet.hold(held, False)


class _Question:
    def __init__(self, index: Index, request: GangRequest, now_ms: int) -> None:
        self._request, self._now_ms, self._fleet = request, now_ms, index.fleet
        self._budget = Budget(request.time_limit_ms or DEFAULT_TIME_LIMIT_MS)
        self._repairing: Repairing | None = None
        self._evictor: Evictor | None = None
        self._has_needs = bool(request.needs) and any(need.at_least for need in request.needs)
        if request.repair:
            name = request.repair.allocation
            require(name in self._fleet.tenants and self._fleet.names, "repair.allocation", f'"{name}" holds no nodes.')
            allocation = self._fleet.tenants[name].allocation
            self._ground = index.ground(allocation.levels)
            self._repairing = Repairing(self._ground, allocation, request.repair.lost_nodes)
            self._gang = self._repairing.gang
        else:
            self._ground = index.ground(request.levels)
            self._gang = self._ground.gang(request.pod_sets)

    def plan(self) -> Plan | None:
        if not self._gang.crews:
            return self._plan([], 0.0)
        if not self._has_needs and (fit := self._fit()):
            return self._plan(fit.seating, fit.gap)
        request = self._request
        if not (found := candidates.Candidates(self._fleet, request, self._now_ms)):
            return None
        question = self._ground, self._gang, request, found, self._budget
        if not request.defragment and (counted := by_counting(*question)):
            return self._plan_with_victims(*counted)
        evictor = self._evictor = Evictor(*question)
        if self._request.defragment:
            clearing = defragment(evictor)
        elif clearing := cheapest(evictor):
            clearing = evictor.polished(clearing)
        return self._plan_with_victims(evictor, clearing) if clearing else None

    def _fit(self) -> Fit | None:
        for gang in self._repairing.nearest_first() if self._repairing else ():
            if fit := best_fit(self._ground, gang, self._budget):
                return preferred(self._ground, gang, fit, self._budget)
        fit = best_fit(self._ground, self._gang, self._budget)
        return fit and preferred(self._ground, self._gang, fit, self._budget)

    def _ending(self) -> dict[str, int]:
        own = self._request.repair.allocation if self._request.repair else None
        ends = ((name, tenant.allocation.ends_at_ms) for name, tenant in self._fleet.tenants.items())
        return {name: at_ms for name, at_ms in ends if at_ms and name != own}

    def _evictor_at(self, at_ms: int) -> Evictor | None:
        gone = {name for name, end in self._ending().items() if end <= at_ms}
        found = candidates.Candidates(self._fleet, self._request, at_ms, gone)
        return Evictor(self._ground, self._gang, self._request, found, self._budget) if found else None

    def _plan(self, seating: Seating, gap: float) -> Plan:
        repairing = self._repairing
        ranks = repairing.ranks(seating) if repairing else ranks_of(self._ground, self._gang, seating)
        positions = [position for seats in seating for position in seats] + (repairing.kept if repairing else [])
        return Plan(ranks, not gap, gap, domains_spanned(self._ground.tree, positions))

    def _plan_with_victims(self, evictor: Evictor, clearing: Clearing) -> Plan:
        found = evictor.victims
        evicted = tuple(
            Victim(found.ids[v], int(found.tiers[v]), int(found.lost_gpu_seconds[v]), moved_to(evictor, clearing, v))
            for v in sorted(clearing.victims)
        )
        return replace(self._plan(clearing.seating, clearing.gap), victims=evicted)

    def refusal(self) -> Refusal:
        empty = self._ground.index.ground(self._ground.tree.levels, empty=True)
        try:
            if not self._repairing and not best_fit(empty, self._gang, Budget(0) if self._simple() else self._budget):
                return refusal(empty, self._gang)
        except OutOfTimeError:
            pass
        caps, remark = self._what_victims_lack()
        refused = refusal(self._ground, self._gang, remark)
        if self._has_needs and refused.largest_gang == refused.asked:
            refused = replace(refused, message=remark)
        try:
            return replace(refused, caps=caps, forecast=self._forecast() if self._request.forecast else None)
        except OutOfTimeError:
            return replace(refused, caps=caps, message=f"{refused.message} {_NO_TIME_TO_FORECAST}")

    def _simple(self) -> bool:
        """Whether the index alone says if the gang fits, so that no time need go into its shape."""
        return len(self._gang.crews) == 1 and not self._gang.crews[0].one_per

    def _what_victims_lack(self) -> tuple[tuple[str, ...], str]:
        evictor = self._evictor
        everyone = range(len(evictor.victims) if evictor else 0)
        if self._has_needs and not (evictor and evictor.bounds.met(everyone)):
            return (), "The allowed victims do not free what the request needs."
        if not evictor:
            return (), ""
        if self._request.defragment:
            return (), "No moves of the allowed victims make room."
        if caps := blocking_caps(evictor):
            return caps, f"The evictions that would make room are limited by {', '.join(caps)}."
        return (), "Evicting every allowed victim would not make room."

    def _forecast(self) -> Forecast | None:
        """Time only adds victims, so the first moment that works can be found by bisection."""
        tenants = self._fleet.tenants
        evictable = (
            tenants[name].allocation.evictable_at_ms for name in candidates.allowed(self._fleet, self._request)
        )
        ends = (max(at_ms, self._now_ms) for at_ms in self._ending().values())
        moments = sorted({*(at_ms for at_ms in evictable if at_ms > self._now_ms), *ends})

        def works(at_ms: int) -> bool:
            evictor = self._evictor_at(at_ms)
            return bool(evictor and cheapest(evictor, any_will_do=True))

        if not moments or not works(moments[-1]):
            return None
        at_ms = moments[bisect_left(moments, True, hi=len(moments) - 1, key=works)]
        evictor = self._evictor_at(at_ms)
        clearing = cheapest(evictor) if evictor else None
        return (
            Forecast(at_ms, self._plan_with_victims(evictor, evictor.polished(clearing)))
            if evictor and clearing
            else None
        )
