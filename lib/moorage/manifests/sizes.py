"""Reads the marks by which a workload's size may change."""

from dataclasses import dataclass
from typing import NamedTuple

from moorage.manifests import keys
from moorage.manifests.parsing.fields import Field
from moorage.model.value import replace
from moorage.model.workload import WorkloadSpec


@dataclass(frozen=True, slots=True)
class Sizing:
    """The ways in which the size of a kind can change."""

    # The name of the pod set that can run with fewer pods than it has.
    shrinks: str = ""
    # Its controller adds and removes pods in place when a count is edited.
    resizable: bool = False
    partial_admission: bool = False

    @property
    def labels(self) -> tuple[str, ...]:
        return (keys.MIN_PODS,) if self.shrinks else ()

    @property
    def annotations(self) -> tuple[str, ...]:
        partial = (keys.MIN_PARALLELISM, keys.COMPLETIONS_EQUAL) if self.partial_admission else ()
        return (*self.labels, *partial, *((keys.ELASTIC_JOB,) if self.resizable else ()))


RIGID = Sizing()


class Sized(NamedTuple):
    spec: WorkloadSpec
    # Where its minimum was written, by the field of the spec.
    origins: dict[str, Field]


def _min_pods_mark(root: Field) -> Field:
    annotation, label = (root["metadata"][place][keys.MIN_PODS] for place in ("annotations", "labels"))
    if label.given and annotation.given and label.digits(least=1) != annotation.digits(least=1):
        raise annotation.error("differs from the label of the same name. Keep one.")
    return label if label.given else annotation


def _with_minimum(spec: WorkloadSpec, name: str, mark: Field) -> Sized:
    """The mark counts all its pods, and those of the other pod sets always run."""
    index = next((number for number, each in enumerate(spec.pod_sets) if each.name == name), None)
    if index is None:
        raise mark.error(f"needs {name} pods, as only those can be left out. Remove it.")
    pod_set, least = spec.pod_sets[index], mark.digits(least=1)
    others = spec.pods - pod_set.count
    if not others < least <= spec.pods:
        raise mark.error(f"is {least:,}. Give from {others + 1:,} to its size, which is {spec.pods:,} pods.")
    pod_sets = (*spec.pod_sets[:index], replace(pod_set, min_count=least - others), *spec.pod_sets[index + 1 :])
    return Sized(replace(spec, pod_sets=pod_sets), {f"pod_sets[{index}].min_count": mark})


def sized(spec: WorkloadSpec, root: Field, sizing: Sizing) -> Sized:
    annotations, absent = root["metadata"]["annotations"], Field(None)
    min_pods = _min_pods_mark(root) if sizing.shrinks else absent
    partial = annotations[keys.MIN_PARALLELISM] if sizing.partial_admission else absent
    if sizing.resizable and annotations[keys.ELASTIC_JOB].is_true():
        spec = replace(spec, resizable=True)
    if partial.given and (spec.resizable or min_pods.given):
        raise partial.error(f"cannot go with {keys.ELASTIC_JOB if spec.resizable else keys.MIN_PODS}. Keep one.")
    if partial.given:
        return _with_minimum(replace(spec, partial_admission=True), sizing.shrinks, partial)
    return _with_minimum(spec, sizing.shrinks, min_pods) if min_pods.given else Sized(spec, {})
