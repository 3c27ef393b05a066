"""Keeps a file's workloads away from the running pods in the files, where either's anti-affinity says so."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from moorage.manifests.parsing.fields import Field
from moorage.manifests.pod_terms import PodTerm, anti_affinity, pod_term
from moorage.model.config import NAMESPACE_NAME_LABEL, Namespace
from moorage.model.fleet import HOSTNAME, Node, PodSet, Requirement, Selector
from moorage.model.matching import SIDE_A, SIDE_B
from moorage.model.value import replace
from moorage.model.workload import WorkloadSpec


class _Side(NamedTuple):
    """What a pod or a template brings to a match."""

    namespace: str
    labels: Mapping[str, str]
    terms: list[PodTerm]


def _side(spec: Field, namespace: str, labels: Mapping[str, str]) -> _Side:
    return _Side(
        namespace, labels, [term for each in anti_affinity(spec) if (term := pod_term(each, namespace, labels))]
    )


class RunningAffinity:
    """By host name the two sides get tokens, so that an eviction can end the conflict. A wider domain is closed."""

    def __init__(self, pods: Iterable[Field], nodes: Iterable[Node], namespaces: Iterable[Namespace]) -> None:
        self._nodes = {node.name: node for node in nodes}
        self._namespaces = {each.name: each.labels for each in namespaces}
        self._pods = [
            (pod, _side(pod["spec"], pod["metadata"]["namespace"].text("default"), pod["metadata"]["labels"].texts()))
            for pod in pods
        ]
        self._with_terms = [each for each in self._pods if each[1].terms]
        self._tokens: dict[Field, set[str]] = {}

    def tokens_of(self, pod: Field) -> tuple[str, ...]:
        """For a running pod, once every workload has been kept apart."""
        return tuple(sorted(self._tokens.get(pod, ())))

    def _selects(self, term: PodTerm, side: _Side) -> bool:
        of_namespace = {NAMESPACE_NAME_LABEL: side.namespace} | self._namespaces.get(side.namespace, {})
        return term.selects(side.labels, side.namespace, of_namespace)

    def _conflicts(self, own: _Side) -> Iterator[tuple[Field, PodTerm]]:
        for pod, other in self._pods if own.terms else self._with_terms:
            yield from ((pod, term) for term in other.terms if self._selects(term, own))
            yield from ((pod, term) for term in own.terms if self._selects(term, other))

    def _kept_apart(self, pod_set: PodSet, own: _Side, unsupported: list[str]) -> PodSet:
        tokens: set[str] = set()
        closed: dict[str, set[str]] = {}
        for pod, term in self._conflicts(own):
            if term.key == HOSTNAME:
                tokens.add(term.token + SIDE_A)
                self._tokens.setdefault(pod, set()).add(term.token + SIDE_B)
            elif (node := self._nodes.get(pod["spec"]["nodeName"].text())) is None:
                name = f"{pod['metadata']['namespace'].text('default')}/{pod['metadata']['name'].text()}"
                unsupported.append(f"the podAntiAffinity between it and pod {name}, whose node is not in the files")
            elif term.key in node.labels:
                closed.setdefault(term.key, set()).add(node.labels[term.key])
        if rules := tuple(Requirement(key, "NotIn", tuple(sorted(values))) for key, values in sorted(closed.items())):
            terms = (Selector(each.requirements + rules) for each in pod_set.node_affinity or (Selector(),))
            pod_set = replace(pod_set, node_affinity=tuple(terms))
        return replace(pod_set, host_ports=(*pod_set.host_ports, *sorted(tokens)))

    def kept_apart(self, spec: WorkloadSpec, templates: Sequence[tuple[Field, Mapping[str, str]]]) -> WorkloadSpec:
        """`templates` has the pod spec and the labels of each pod set."""
        if not self._pods:
            return spec
        unsupported: list[str] = []
        sides = (_side(pod_spec, spec.namespace, labels) for pod_spec, labels in templates)
        pod_sets = tuple(self._kept_apart(*each, unsupported) for each in zip(spec.pod_sets, sides, strict=True))
        return replace(spec, pod_sets=pod_sets, unsupported=(*spec.unsupported, *unsupported[:1]))
