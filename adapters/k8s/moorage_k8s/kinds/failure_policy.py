"""The rules that keep a Job's retries from being spent on a pod that Moorage stopped, or that its node failed.

The Job controller judges a pod the moment that it fails, so the condition that excuses it must be there by then.
"""

import json
from collections.abc import Iterator

from moorage.manifests import keys
from moorage_k8s.client.metadata import Json
from moorage_k8s.core import label_names
from moorage_k8s.kinds import cel

# The most rules that a podFailurePolicy may have.
_MAX_RULES = 20
_DISRUPTED = "DisruptionTarget"

# When to set what: a condition, a JSON pointer within a Job's spec, and a value.
Edit = tuple[str, str, str]


def _ignoring(*conditions: str) -> str:
    """A rule. Its first condition is Moorage's, by which it is told from the owner's rules."""
    patterns = json.dumps([{"type": each, "status": "True"} for each in conditions])
    return f"{{'action': dyn('Ignore'), 'onPodConditions': dyn({patterns})}}"


# The owner's own rules come between these two, and so have the last word on disruptions.
_FIRST, _LAST = _ignoring(label_names.PREEMPTED, label_names.NODE_FAULT), _ignoring(label_names.NODE_FAULT, _DISRUPTED)
_ONLY = _ignoring(label_names.PREEMPTED, label_names.NODE_FAULT, _DISRUPTED, label_names.UNREACHABLE)
_IS_OURS = f"each.?onPodConditions[?0].?type.orValue('').startsWith('{keys.MOORAGE}')"


def _rules(job: str) -> str:
    return f"{job}.spec.?podFailurePolicy.?rules.orValue([])"


def on_create(job: str) -> Iterator[Edit]:
    """Kubernetes allows a failure policy only where pods are never restarted, and then replaces only failed pods."""
    has_policy = f"has({job}.spec.podFailurePolicy)"
    lacks_ours = f"{has_policy} && !{_rules(job)}.exists(each, {_IS_OURS})"
    for room, pointer, added in ((1, "0", _FIRST), (2, "-", _LAST)):
        fits = f"size({_rules(job)}) > 0 && size({_rules(job)}) <= {_MAX_RULES - room}"
        yield f"{lacks_ours} && {fits}", f"/podFailurePolicy/rules/{pointer}", added
    may_have_one = f"!{has_policy} && {job}.spec.?template.?spec.?restartPolicy.orValue('') == 'Never'"
    awaits_exits = f"{job}.spec.?podReplacementPolicy.orValue('') == 'Failed'"
    yield (
        may_have_one,
        "/podFailurePolicy",
        f"{{'rules': {cel.when(awaits_exits, f'[{_FIRST}, {_LAST}]', f'[{_ONLY}]')}}}",
    )
    yield may_have_one, "/podReplacementPolicy", "'Failed'"


def on_update(job: str, before: str) -> Iterator[Edit]:
    """A failure policy cannot change, so a manifest that is applied again gets back what it was given at first."""
    same_own_rules = " == ".join(f"{_rules(each)}.filter(each, !{_IS_OURS})" for each in (job, before))
    had_ours = f"{_rules(before)}.exists(each, {_IS_OURS}) && {same_own_rules}"
    yield had_ours, "/podFailurePolicy", f"{before}.spec.podFailurePolicy"
    yield f"{had_ours} && has({before}.spec.podReplacementPolicy)", "/podReplacementPolicy", "'Failed'"


def awaits_exits(job_spec: Json) -> bool:
    return "podFailurePolicy" in job_spec or job_spec.get("podReplacementPolicy") == "Failed"


def may_fail_pods(job_spec: Json) -> bool:
    first_rules = job_spec.get("podFailurePolicy", {}).get("rules", [])[:1]
    return any(
        each.get("type") == label_names.UNREACHABLE
        for rule in first_rules
        for each in rule.get("onPodConditions") or ()
    )
