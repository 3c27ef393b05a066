"""Keeps an exclusive gang out of the domains that others have to themselves.

The search knows only that a domain takes one of a pod set's slices. Where its plan then shares a domain with another
gang or pod set, that domain is ruled out and the search runs again.
"""

from collections.abc import Callable, Iterable, Sequence

from moorage.model.exclusivity import ExclusiveClaim, exclusive_claims
from moorage.model.fleet import PodSet, Requirement, Selector
from moorage.model.placement import Answer, GangRequest, Plan, Refusal, RefusalCause
from moorage.model.value import replace
from moorage_placement.core.index.fleet import Fleet
from moorage_placement.core.preemption import candidates

# A level, and a value of its label.
_Domain = tuple[str, str]

# After so many searches, every domain that another gang has is ruled out, even if that gang could be evicted.
_PATIENT_SEARCHES = 8
_MOST_SEARCHES = 32
_TAKEN = "Other exclusive work has some of the domains."


def _domains_of(fleet: Fleet, claim: ExclusiveClaim) -> set[_Domain]:
    nodes = (fleet.nodes[fleet.id_of[name]] for name in set(claim.nodes) if name in fleet.id_of)
    return {(claim.level, each.labels[claim.level]) for each in nodes if claim.level in each.labels}


def _holders(fleet: Fleet, request: GangRequest, levels: set[str]) -> dict[_Domain, set[str]]:
    holders: dict[_Domain, set[str]] = {}
    for name, allocation in fleet.exclusive.items():
        if not (request.repair and request.repair.allocation == name):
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


def _avoiding(pod_set: PodSet, domains: Iterable[_Domain]) -> PodSet:
    rules = tuple(Requirement(level, "NotIn", (value,)) for level, value in sorted(domains))
    terms = pod_set.node_affinity or (Selector(),)
    return replace(pod_set, node_affinity=tuple(Selector(each.requirements + rules) for each in terms))


def _shared_within(fleet: Fleet, claims: Sequence[ExclusiveClaim]) -> dict[int, set[_Domain]]:
    """By pod set: its domains that an earlier holder of the same gang has too."""
    first: dict[_Domain, ExclusiveClaim] = {}
    shared: dict[int, set[_Domain]] = {}
    for claim in claims:
        for domain in _domains_of(fleet, claim):
            if first.setdefault(domain, claim).holder != claim.holder:
                shared.setdefault(claim.pod_set, set()).add(domain)
    return shared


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


def answer_exclusively(
    fleet: Fleet, request: GangRequest, pod_sets: Sequence[PodSet], search: Callable[[GangRequest], Answer]
) -> Answer:
    """`pod_sets` are the request's, or in a repair those of its allocation."""
    holders = _holders(fleet, request, {level for each in pod_sets for level in each.topology.exclusive})
    may_leave = _may_leave(fleet, request)
    ruled_out = {domain for domain, names in holders.items() if not names <= may_leave}
    for searches in range(_MOST_SEARCHES):
        answer = search(_holding(fleet, request, ruled_out))
        if answer.refusal and ruled_out and answer.refusal.cause is RefusalCause.FULL_NOW:
            answer = Answer(refusal=replace(answer.refusal, message=f"{answer.refusal.message} {_TAKEN}".strip()))
        plan = _plan_in(answer)
        claims = list(exclusive_claims(pod_sets, plan.ranks)) if plan else []
        evicted = {each.id for each in plan.victims} if plan else set()
        used = {domain for claim in claims for domain in _domains_of(fleet, claim)}
        taken = {domain for domain in used - ruled_out if not holders.get(domain, set()) <= evicted}
        shared = _shared_within(fleet, claims)
        if not (taken or shared):
            return _after_ruling_out(answer) if searches else answer
        if shared and request.repair:
            return Answer(refusal=Refusal(RefusalCause.FULL_NOW, _TAKEN))
        ruled_out |= taken if searches < _PATIENT_SEARCHES else holders.keys()
        apart = (_avoiding(each, shared[n]) if n in shared else each for n, each in enumerate(request.pod_sets))
        request = replace(request, pod_sets=tuple(apart))
    return Answer(refusal=Refusal(RefusalCause.OUT_OF_TIME, "No plan kept its exclusive pod sets apart."))
