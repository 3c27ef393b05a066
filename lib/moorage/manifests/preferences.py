"""Reads a pod's soft constraints: preferred affinities, and spreading with ScheduleAnyway."""

from collections.abc import Iterator, Mapping

from moorage.manifests.kubernetes_shapes import SOFT
from moorage.manifests.parsing import selectors
from moorage.manifests.parsing.fields import Field
from moorage.manifests.pod_terms import PodTerm, is_known_from, pod_term
from moorage.model.fleet import HOSTNAME, ZONE, Preference, Selector
from moorage.model.matching import SIDE_A, selects

# A spread constraint has no weight of its own. Those of affinities go from 1 to 100.
_SPREAD_WEIGHT = 50


def default_spread(spec: Field, group: str) -> tuple[Preference, ...]:
    """As in kube-scheduler, replicas that have no spread constraint keep apart. Any stated preference outweighs it."""
    if spec["topologySpreadConstraints"].value:
        return ()
    return Preference(2, spread_key=HOSTNAME, spread_group=group), Preference(1, spread_key=ZONE, spread_group=group)


def _weight(wish: Field) -> int:
    return wish["weight"].required().integer(least=1, most=100)


def _weighted_terms(spec: Field) -> Iterator[tuple[int, Field]]:
    """Each with the penalty for being near the pods that it selects."""
    for kind, sign in (("podAntiAffinity", 1), ("podAffinity", -1)):
        for wish in spec["affinity"][kind][SOFT].items():
            yield sign * _weight(wish), wish["podAffinityTerm"]
    for spread in spec["topologySpreadConstraints"].items():
        if spread["whenUnsatisfiable"].text() == "ScheduleAnyway":
            yield _SPREAD_WEIGHT, spread


def _selects_itself(term: PodTerm, namespace: str, labels: Mapping[str, str]) -> bool:
    return (namespace in term.namespaces or term.namespace_selector is not None) and selects(term.selector, labels)


def soft_terms(spec: Field, namespace: str, labels: Mapping[str, str]) -> Iterator[PodTerm]:
    """The preferences about other pods. They take effect where something marks those pods' nodes with their tokens."""
    terms = (pod_term(field, namespace, labels, soft=True) for _, field in _weighted_terms(spec))
    return (term for term in terms if term and not _selects_itself(term, namespace, labels))


def preferences_from(spec: Field, namespace: str, labels: Mapping[str, str]) -> Iterator[Preference]:
    for wish in spec["affinity"]["nodeAffinity"][SOFT].items():
        if rules := selectors.node_term(wish["preference"]):
            yield Preference(_weight(wish), nodes=Selector(rules))
    for weight, field in _weighted_terms(spec):
        term = pod_term(field, namespace, labels, soft=True)
        if term and _selects_itself(term, namespace, labels):
            # With no group's name in it, the pod set is like those of other Jobs, and they can wait in one bucket.
            alone = term.is_within_job(labels, namespace) or not is_known_from(field, labels)
            yield Preference(weight, spread_key=term.key, spread_group="" if alone else term.token)
        elif term:
            yield Preference(weight, token=term.token + SIDE_A)
