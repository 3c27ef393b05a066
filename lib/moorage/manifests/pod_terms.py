"""Reads the terms by which a pod asks to be near other pods, or away from them."""

from collections.abc import Mapping
from functools import lru_cache
from hashlib import blake2b

from moorage.manifests.kubernetes_shapes import HARD
from moorage.manifests.parsing import selectors
from moorage.manifests.parsing.fields import Field
from moorage.model.fleet import Requirement, Selector
from moorage.model.matching import AFFINITY_TOKEN, selects
from moorage.model.value import Value, fingerprint

# The endings of the labels whose value only the pods of one Job have.
_OF_ONE_JOB = ("job-name", "controller-uid", "job-key")


class PodTerm(Value, frozen=True):
    """Some pods, and the node label whose domains count as being near them."""

    key: str = ""
    selector: Selector = Selector()
    namespaces: tuple[str, ...] = ()
    # Selects more namespaces. An empty one selects all.
    namespace_selector: Selector | None = None
    # It is only a preference.
    soft: bool = False

    @property
    def token(self) -> str:
        """Pods that have the term take its side a, and pods that it selects take its side b."""
        return _token(self)

    def selects(self, labels: Mapping[str, str], namespace: str, namespace_labels: Mapping[str, str]) -> bool:
        wider = self.namespace_selector
        in_scope = namespace in self.namespaces or (wider is not None and selects(wider, namespace_labels))
        return in_scope and selects(self.selector, labels)

    def is_within_job(self, labels: Mapping[str, str], namespace: str) -> bool:
        """Whether it selects a Job's pod with these labels, and no pod of any other Job."""
        rules = self.selector.requirements
        narrow = any(
            each.key.endswith(_OF_ONE_JOB) and each.operator == "In" and len(each.values) == 1 for each in rules
        )
        at_home = self.namespaces == (namespace,) and self.namespace_selector is None
        return narrow and at_home and selects(self.selector, labels)


@lru_cache(maxsize=4_096)
def _token(term: PodTerm) -> str:
    return AFFINITY_TOKEN + blake2b(fingerprint(term), digest_size=8).hexdigest()


def _by_own_labels(term: Field) -> list[tuple[str, str]]:
    """The label keys whose values the term takes from its own pod, each with its operator."""
    operators = {"matchLabelKeys": "In", "mismatchLabelKeys": "NotIn"}
    return [(key.text(), operator) for field, operator in operators.items() for key in term[field].items()]


def is_known_from(term: Field, labels: Mapping[str, str]) -> bool:
    """False for a template's term that goes by a label which only its pods will have."""
    return all(key in labels for key, _ in _by_own_labels(term))


def pod_term(term: Field, namespace: str, labels: Mapping[str, str], *, soft: bool = False) -> PodTerm | None:
    """None for a term with no selector, which selects no pod. A template and its pods give the same value."""
    if not term["labelSelector"].given:
        return None
    own = (Requirement(key, operator, (labels[key],)) for key, operator in _by_own_labels(term) if key in labels)
    rules = {*selectors.label_selector(term["labelSelector"]).requirements, *own}
    wider = selectors.label_selector(term["namespaceSelector"]) if term["namespaceSelector"].given else None
    named = tuple(sorted({each.text() for each in term["namespaces"].items()}))
    return PodTerm(
        key=term["topologyKey"].required().text(),
        selector=Selector(tuple(sorted(rules, key=fingerprint))),
        namespaces=named if named or wider is not None else (namespace,),
        namespace_selector=wider,
        soft=soft,
    )


def anti_affinity(spec: Field) -> list[Field]:
    return spec["affinity"]["podAntiAffinity"][HARD].items()
