"""Turns a nomination into a request to placement, and the answer into a decision. It changes no workload.

The cycle takes these steps one at a time, since other entries get their turn between two answers, and `apply.py`
carries the decision out. A hub's offers and shadow mode take them in a loop, with `plan`, and only read the decision.
"""

from typing import NamedTuple

from moorage.model.placement import Answer, Cap, GangRequest, Plan, Refusal, RefusalCause
from moorage.model.value import replace
from moorage.model.workload import Reservation, Wait, WaitCause, Workload
from moorage_admission.core.accounting.accounts import ACCELERATED_CHARGE, RESIZABLE_CHARGE
from moorage_admission.core.cluster.scattering import cannot_be_packed, most_beside, without_scattering_preferences
from moorage_admission.core.plan_checks.victim_check import vetoed, violation_in_start
from moorage_admission.core.planning import reserving
from moorage_admission.core.planning.nominate import nominate
from moorage_admission.core.planning.nomination import Nomination
from moorage_admission.core.planning.placement_request import Interrupted, WhatIf, ask
from moorage_admission.core.planning.policy import Policy
from moorage_admission.core.planning.promised_quota import is_under_quota, promises_in_cohort
from moorage_admission.core.planning.shrink_rights import with_shrink_rights
from moorage_admission.core.planning.slow_victims import avoiding_slow_victims
from moorage_admission.core.queue.backlog import QueueEntry
from moorage_admission.core.queue.flavors import FlavorOption
from moorage_admission.core.state.state import State
from moorage_admission.core.wait_reasons.in_backlog import nearest_to_start

# How often `plan` asks again when events overtake its answers.
_MOST_RETRIES = 4
NEEDS_ORDER = Wait(WaitCause.PROVISIONING, "Its nodes have yet to be ordered.")


class Start(NamedTuple):
    """Admit it, after evicting the plan's victims if it has any."""

    nomination: Nomination
    plan: Plan


class Refused(NamedTuple):
    refusal: Refusal
    # Set if a later start can be promised.
    promise: Reservation | None = None


def prefers_to_scatter(state: State, option: FlavorOption) -> bool:
    preferring = [each for each in option.gang.pod_sets if each.preferences]
    return bool(preferring and most_beside(preferring, state.fleet, with_preferences=True))


def changes_what_follows(state: State, nomination: Nomination) -> bool:
    """Whether its start would change what those behind it may ask for, in more than their quota."""
    option, quota_queue = nomination.option, nomination.entry.quota_queue
    if option.order or option.whole:
        return True
    return (quota_queue.has_rivals or quota_queue.has_budgets) and prefers_to_scatter(state, option)


def _follows_preferences(policy: Policy, nomination: Nomination) -> bool:
    """Those that would scatter its pods are dropped where that could cost its queue anything."""
    option = nomination.option
    return not (prefers_to_scatter(policy.state, option) and policy.pays_for_scattering(nomination.entry, option))


def _with_scattering_noted(policy: Policy, nomination: Nomination, workload: Workload) -> Nomination:
    """It is stored with the attempt, so that no later change of the fleet or restart changes it."""
    option, with_preferences = nomination.option, _follows_preferences(policy, nomination)
    scattered = [cannot_be_packed(each, policy.state.fleet, with_preferences) for each in workload.spec.pod_sets]
    if not any(scattered):
        return nomination
    noted = (replace(each, scattered=flag) for each, flag in zip(option.assignments, scattered, strict=True))
    return nomination._replace(option=replace(option, assignments=tuple(noted)))


def _sparing_blockers(state: State, entry: QueueEntry, request: GangRequest) -> GangRequest:
    """Under quota, a promise counts on its blockers' quota, so nobody else may evict them for it."""
    own = state.reservations.by_quota_queue.get(entry.quota_queue)
    promises = [own] if own and own.promised and own.entry is not entry else []
    if state.reservations.keeping_quota and not state.reservations.is_due(entry.first.uid, state.now_ms):
        promises += filter(is_under_quota, promises_in_cohort(state, entry.quota_queue))
    if not (blockers := tuple([uid for each in promises for uid in each.terms.blockers])):
        return request
    spared = Cap(ACCELERATED_CHARGE, 0, blockers, name="a promise to another workload")
    return replace(request, caps=(*request.caps, spared))


def request_for(policy: Policy, nomination: Nomination, workload: Workload) -> GangRequest:
    """Adds the limits that hold under every policy: on scattering, namespace quotas and disruption budgets.

    No disruption budget vetoes a promise that is due, or one that was made after the promise would break it.
    """
    state, uid, request = policy.state, workload.spec.uid, nomination.request
    if not _follows_preferences(policy, nomination):
        packed = (without_scattering_preferences(each, state.fleet) for each in request.pod_sets)
        request = replace(request, pod_sets=tuple(packed))
    if request.victims or request.forecast:
        request = with_shrink_rights(state, nomination.entry, nomination.option, request)
        if growth := workload.spec.growth:
            spared = Cap(RESIZABLE_CHARGE, 0, (growth.uid,), name="the run that it adds to")
            request = replace(request, caps=(*request.caps, spared))
    if not nomination.evicts:
        return request
    if not request.defragment:
        request = state.namespace_quotas.freeing_room(workload, request)
    request = avoiding_slow_victims(state, uid, _sparing_blockers(state, nomination.entry, request))
    is_due = state.reservations.is_due(uid, state.now_ms)
    caps = () if is_due else state.disruption_budgets.caps(state.usage.is_within_quota)
    return replace(request, caps=request.caps + caps) if caps else request


def decide(
    policy: Policy, nomination: Nomination, workload: Workload, answer: Answer, state_moved: bool
) -> Start | Refused | None:
    """None if events have overtaken the plan, so that it must be asked for again."""
    state, entry, option = policy.state, nomination.entry, nomination.option
    refusal = answer.refusal or Refusal(RefusalCause.OUT_OF_TIME)
    if answer.plan:
        now = policy.renew(nomination, answer.plan, state_moved)
        rights = with_shrink_rights(state, entry, option, now.request) if answer.plan.shrinks else now.request
        violation = violation_in_start(
            state, answer.plan, rights, entry.quota_queue, option.demand, now.within_own_quota
        )
        if answer.plan.victims and not state.reservations.is_due(workload.spec.uid, state.now_ms):
            violation = violation or vetoed(state, answer.plan)
        if not violation:
            return Start(_with_scattering_noted(policy, nomination, workload), answer.plan)
        if state_moved:
            return None
        refusal = Refusal(RefusalCause.OUT_OF_TIME, f"Placement's plan was not used, because {violation}.")
    if nomination.evicts and (short := state.namespace_quotas.shortfall(workload)):
        refusal = replace(refusal, message=short.message)
    elif nomination.evicts and option.order:
        # Victims were sought for quota alone, so the refusal says nothing about nodes.
        refusal = Refusal(RefusalCause.FULL_NOW, refusal.message, asked=1, largest_gang=1, caps=refusal.caps)
    promise = reserving.promised_terms(state, workload, entry, option, refusal.forecast) if refusal.forecast else None
    return Refused(refusal, promise)


def _try(policy: Policy, nomination: Nomination, workload: Workload) -> WhatIf[Start | Refused | None]:
    [answer], state_moved = yield from ask(policy.state, request_for(policy, nomination, workload))
    return decide(policy, nomination, workload, answer, state_moved)


def plan(policy: Policy, entry: QueueEntry, workload: Workload, promising: bool) -> WhatIf[Start | Reservation | Wait]:
    """What would become of a workload if it joined its queue now: a start, a promise, or a reason to wait.

    Refusals are noted in the entry and in the policy's cache, so neither may be the cycle's.
    """
    overtaken = 0
    while isinstance(outcome := nominate(policy, entry), Nomination):
        if outcome.option.order:
            return NEEDS_ORDER
        decision = yield from _try(policy, outcome, workload)
        if isinstance(decision, Start):
            return decision
        if decision:
            policy.refusals.remember(outcome, decision.refusal, policy.state.now_ms)
        elif (overtaken := overtaken + 1) > _MOST_RETRIES:
            raise Interrupted
    for nomination in policy.further_nominations(entry, promising):
        decision = yield from _try(policy, nomination, workload)
        if found := decision.promise if isinstance(decision, Refused) else decision:
            return found
    return nearest_to_start(policy.state.tree, outcome.waits)
