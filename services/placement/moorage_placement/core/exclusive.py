"""Keeps an exclusive gang out of the domains that others have to themselves.

The search knows only that a domain takes one of a pod set's slices. Where its plan then shares a domain with another
gang or pod set, that domain is ruled out and the search runs again. If that leaves no plan, the gangs that have the
domains of one of those plans become victims.
"""

from collections.abc import Callable, Sequence

from moorage.model.exclusivity import ExclusiveClaim, exclusive_claims, keeps_out
from moorage.model.fleet import PodSet, Requirement, Selector
from moorage.model.placement import Answer, GangRequest, Need, Plan, Refusal, RefusalCause, VictimSet
from moorage.model.value import replace
from moorage_placement.core.index.fleet import Fleet
from moorage_placement.core.preemption import candidates
from moorage_placement.core.preemption.victim_constraints import ONE_EACH

# A level, and a value of its label.
_Domain = tuple[str, str]
_Search = Callable[[GangRequest], Answer]

# After so many searches, every domain that another gang has is ruled out, even if that gang could be evicted.
_PATIENT_SEARCHES = 8
_MOST_SEARCHES = 32
_TAKEN = "Other exclusive work has some of the domains."


def _domains_of(fleet: Fleet, claim: ExclusiveClaim) -> set[_Domain]:
    nodes = (fleet.nodes[fleet.id_of[name]] for name in set(claim.nodes) if name in fleet.id_of)
    return {(claim.level, each.labels[claim.level]) for each in nodes if claim.level in each.labels}


def _holders(fleet: Fleet, request: GangRequest, pod_sets: Sequence[PodSet]) -> dict[_Domain, set[str]]:
    holders: dict[_Domain, set[str]] = {}
    levels = {level for each in pod_sets for level in each.topology.exclusive}
    for name, allocation in fleet.exclusive.items():
        is_itself = request.repair and request.repair.allocation == name
        if not is_itself and keeps_out(allocation.spec.pod_sets, pod_sets, fleet.accelerators):
            for claim in exclusive_claims(allocation.spec.pod_sets, allocation.spec.ranks):
                for domain in _domains_of(fleet, claim) if claim.level in levels else ():
                    holders.setdefault(domain, set()).add(name)
    return holders


def _may_leave(fleet: Fleet, request: GangRequest) -> set[str]:
    ending = (name for name, each in fleet.exclusive.items() if request.forecast and each.spec.ends_at_ms)
    return {*candidates.allowed(fleet, request), *ending}


def _holding(fleet: Fleet, request: GangRequest, domains: set[_Domain]) -> GangRequest:
    levels = {level for level, _ in domains}
    inside = (node.name for node in fleet.nodes if any((each, node.labels.get(each)) in domains for each in levels))
    return replace(request, held_nodes=(*request.held_nodes, *inside)) if domains else request


def _with_rules(pod_set: PodSet, rules: tuple[Requirement, ...]) -> PodSet:
    terms = pod_set.node_affinity or (Selector(),)
    return replace(pod_set, node_affinity=tuple(Selector(each.requirements + rules) for each in terms))


def _kept_apart(fleet: Fleet, request: GangRequest, claims: Sequence[ExclusiveClaim]) -> GangRequest | None:
    """If two of its own holders share a domain: the first keeps to its domains, and the second must avoid them."""
    first: dict[_Domain, ExclusiveClaim] = {}
    for claim in claims:
        for domain in sorted(_domains_of(fleet, claim)):
            if (earlier := first.setdefault(domain, claim)).holder == claim.holder:
                continue
            own = (each for each in claims if (each.pod_set, each.level) == (earlier.pod_set, claim.level))
            values = tuple(sorted({value for each in own for _, value in _domains_of(fleet, each)}))
            pod_sets = list(request.pod_sets)
            for index, operator in ((earlier.pod_set, "In"), (claim.pod_set, "NotIn")) if pod_sets else ():
                pod_sets[index] = _with_rules(pod_sets[index], (Requirement(claim.level, operator, values),))
            return replace(request, pod_sets=tuple(pod_sets))
    return None


def _plan_in(answer: Answer) -> Plan | None:
    return answer.plan or (answer.refusal.forecast.plan if answer.refusal and answer.refusal.forecast else None)


def _after_ruling_out(answer: Answer) -> Answer:
    """A search among fewer domains proves nothing about the others."""
    if answer.plan:
        return Answer(replace(answer.plan, optimal=False))
    if answer.refusal and answer.refusal.cause is RefusalCause.NEVER_FITS:
        message = "Its exclusive pod sets found no domains apart from each other."
        return Answer(refusal=replace(answer.refusal, cause=RefusalCause.FULL_NOW, message=message))
    return answer


class _ExclusiveSearch:
    def __init__(self, fleet: Fleet, request: GangRequest, pod_sets: Sequence[PodSet], search: _Search) -> None:
        self._fleet, self._request, self._pod_sets, self._search = fleet, request, pod_sets, search
        self._holders = _holders(fleet, request, pod_sets)
        # For each plan that was turned down: its domains whose holders it could have evicted, and did not.
        self._wanted: list[set[_Domain]] = []

    def answer(self) -> Answer:
        may_leave = _may_leave(self._fleet, self._request)
        closed = {domain for domain, names in self._holders.items() if not names <= may_leave}
        answer = self._without(closed, self._request)
        for domains in () if answer.plan else self._wanted[:_PATIENT_SEARCHES]:
            names = sorted({name for each in domains for name in self._holders[each]})
            needs = (Need(ONE_EACH, 1, VictimSet((name,))) for name in names)
            evicting = replace(self._request, needs=(*self._request.needs, *needs))
            found = _after_ruling_out(self._without(self._holders.keys() - domains, evicting))
            if found.plan:
                return found
            answer = found if _plan_in(found) and not _plan_in(answer) else answer
        return answer

    def _without(self, ruled_out: set[_Domain], request: GangRequest) -> Answer:
        fleet, holders = self._fleet, self._holders
        for searches in range(_MOST_SEARCHES):
            answer = self._search(_holding(fleet, request, ruled_out))
            if answer.refusal and ruled_out and answer.refusal.cause is RefusalCause.FULL_NOW:
                answer = Answer(refusal=replace(answer.refusal, message=f"{answer.refusal.message} {_TAKEN}".strip()))
            plan = _plan_in(answer)
            claims = list(exclusive_claims(self._pod_sets, plan.ranks)) if plan else []
            evicted = {each.id for each in plan.victims} if plan else set()
            used = {domain for claim in claims for domain in _domains_of(fleet, claim)}
            if taken := {domain for domain in used - ruled_out if not holders.get(domain, set()) <= evicted}:
                self._wanted.append(taken)
                ruled_out = ruled_out | (taken if searches < _PATIENT_SEARCHES else holders.keys())
            elif not (apart := _kept_apart(fleet, request, claims)):
                return _after_ruling_out(answer) if searches else answer
            elif request.repair:
                return Answer(refusal=Refusal(RefusalCause.FULL_NOW, _TAKEN))
            else:
                request = apart
        return Answer(refusal=Refusal(RefusalCause.OUT_OF_TIME, "No plan kept its exclusive pod sets apart."))


def answer_exclusively(fleet: Fleet, request: GangRequest, pod_sets: Sequence[PodSet], search: _Search) -> Answer:
    """`pod_sets` are the request's, or in a repair those of its allocation."""
    return _ExclusiveSearch(fleet, request, pod_sets, search).answer()
