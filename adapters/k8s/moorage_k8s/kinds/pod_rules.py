"""Reads what a pod or a template asks about the other pods around it."""

from collections.abc import Mapping

from moorage.manifests.parsing.fields import Field
from moorage.manifests.pod_terms import anti_affinity, is_known_from, pod_term
from moorage.manifests.preferences import soft_terms
from moorage.manifests.templates import hard_attraction_and_spread
from moorage_k8s.core.model.objects import NO_RULES, PodRules


def rules_from(spec: Field, namespace: str, labels: Mapping[str, str], *, of_job: bool, is_pod: bool) -> PodRules:
    """A template's term that goes by a label which only its pods will have is left for those pods to show."""
    if not (spec["affinity"].given or spec["topologySpreadConstraints"].given):
        return NO_RULES
    fields = (each for each in anti_affinity(spec) if is_pod or is_known_from(each, labels))
    required = dict.fromkeys(filter(None, (pod_term(each, namespace, labels) for each in fields)))
    within_job = [term for term in required if of_job and term.is_within_job(labels, namespace)]
    return PodRules(
        terms=(*(term for term in required if term not in within_job), *soft_terms(spec, namespace, labels)),
        one_per=tuple(term.key for term in within_job),
        unsupported=tuple(each.path for each in hard_attraction_and_spread(spec)) if is_pod else (),
    )
