"""Reads a pod or a pod template as a pod set, and finds the constraints that a pod set cannot express."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from dataclasses import replace as with_fields
from difflib import get_close_matches
from functools import lru_cache

from moorage.manifests import keys
from moorage.manifests.kubernetes_shapes import HARD
from moorage.manifests.node_features import needed_features
from moorage.manifests.parsing import selectors
from moorage.manifests.parsing.fields import Field
from moorage.manifests.pod_terms import anti_affinity
from moorage.manifests.pods import ports_from, requests_from
from moorage.manifests.topology import topology_from, topology_origins, with_exclusive_domains
from moorage.model.accelerators import DEFAULT_ACCELERATORS, DEFAULT_WORTHS
from moorage.model.errors import MoorageError
from moorage.model.fleet import PodSet, Selector
from moorage.model.matching import selects
from moorage.model.value import replace

_SCHEDULERS = ("", "default-scheduler", "moorage")


@dataclass(frozen=True, slots=True)
class Template:
    """One pod set, and the pod or template that it was read from."""

    pod_set: PodSet
    root: Field
    # The labels that its pods will have.
    labels: Mapping[str, str]
    count_origin: Field
    # Hard constraints of the object around it that its pod set does not express.
    unsupported: tuple[Field, ...] = ()

    def origins(self) -> dict[str, Field]:
        spec = self.root["spec"]
        return topology_origins(self.root["metadata"]["annotations"]) | {
            "count": self.count_origin,
            "requests": spec["containers"],
            "host_ports": spec["containers"],
            "node_selector": spec["nodeSelector"],
            "node_affinity": spec["affinity"]["nodeAffinity"],
            "one_per": spec["affinity"]["podAntiAffinity"],
            "preferences": spec["affinity"],
            "tolerations": spec["tolerations"],
        }


def node_affinity(spec: Field) -> tuple[Selector, ...]:
    return affinity_from(spec["affinity"]["nodeAffinity"][HARD])


def affinity_from(required: Field) -> tuple[Selector, ...]:
    terms = map(selectors.node_term, required["nodeSelectorTerms"].items())
    # An empty term matches no node in Kubernetes, where an empty Selector would match all.
    affinity = tuple(Selector(term) for term in terms if term)
    if required.given and not affinity:
        raise required.error("has no term with a condition, so it matches no node. Add one, or remove it.")
    return affinity


def _repels(term: Field, labels: Mapping[str, str]) -> bool:
    return term["labelSelector"].given and selects(selectors.label_selector(term["labelSelector"]), labels)


def _repels_itself(term: Field, labels: Mapping[str, str]) -> bool:
    looks_further = term["namespaces"].value or term["namespaceSelector"].given or term["mismatchLabelKeys"].value
    return _repels(term, labels) and not looks_further


def template_from(
    root: Field, name: str, count: int, count_origin: Field, added_labels: Mapping[str, str], slice_size: int = 0
) -> Template:
    spec = root["spec"].required()
    labels = {**added_labels, **root["metadata"]["labels"].texts()}
    apart = (term["topologyKey"].required().text() for term in anti_affinity(spec) if _repels_itself(term, labels))
    pod_set = PodSet(
        name=name,
        count=count,
        requests=requests_from(spec),
        node_selector=spec["nodeSelector"].texts() | needed_features(spec),
        node_affinity=node_affinity(spec),
        tolerations=selectors.tolerations(spec["tolerations"]),
        topology=topology_from(root["metadata"]["annotations"], slice_size),
        one_per=tuple(dict.fromkeys(apart)),
        host_ports=ports_from(spec),
    )
    return Template(pod_set, root, labels, count_origin)


def made_exclusive(template: Template, level: Field, size: int) -> Template:
    """`level` is an annotation that gives each run of `size` pods a domain of that label to itself, if it is there."""
    if not level.text():
        return template
    pod_set = template.pod_set
    if topology := with_exclusive_domains(pod_set.topology, level.text(), size, pod_set.count):
        return with_fields(template, pod_set=replace(pod_set, topology=topology))
    return with_fields(template, unsupported=(*template.unsupported, level))


@lru_cache(maxsize=256)
def _accelerator_like(resource: str) -> str:
    if DEFAULT_ACCELERATORS.worth(resource):
        return ""
    vendor, _, device = resource.lower().partition("/")
    same_device = (each for each in DEFAULT_WORTHS if device in (name := each.partition("/")[2], f"{name}s"))
    by_vendor = {each.partition("/")[0]: each for each in same_device}
    return next((by_vendor[each] for each in get_close_matches(vendor, by_vendor, n=1, cutoff=0.85)), "")


def misspelt_accelerators(template: Template) -> Iterator[MoorageError]:
    for resource in template.pod_set.requests:
        if "/" in resource and (meant := _accelerator_like(resource)):
            yield template.root["spec"]["containers"].warning(f'{resource} is no accelerator. Did you mean "{meant}"?')


def hard_attraction_and_spread(spec: Field) -> Iterator[Field]:
    """Required pod affinity and DoNotSchedule spreading, which nothing in Moorage honours."""
    if (affinity := spec["affinity"]["podAffinity"][HARD]).value:
        yield affinity
    for spread in spec["topologySpreadConstraints"].items():
        if spread["whenUnsatisfiable"].text() != "ScheduleAnyway":
            yield spread


def unsupported_in(template: Template, siblings: list[Template]) -> Iterator[Field]:
    """The hard constraints of a pod set that placement would not see."""
    spec = template.root["spec"]
    yield from template.unsupported
    for term in anti_affinity(spec):
        if not _repels_itself(term, template.labels) or any(_repels(term, other.labels) for other in siblings):
            yield term
    yield from hard_attraction_and_spread(spec)
    yield from (spec[field] for field in ("resourceClaims", "nodeName") if spec[field].value)
    yield from (gate for gate in spec["schedulingGates"].items() if not gate["name"].text().startswith(keys.KUEUE))
    # A claim can tie a pod to a zone or a node.
    for volume in spec["volumes"].items():
        yield from (volume[source] for source in ("persistentVolumeClaim", "ephemeral") if volume[source].given)
    if spec["schedulerName"].text() not in _SCHEDULERS:
        yield spec["schedulerName"]
