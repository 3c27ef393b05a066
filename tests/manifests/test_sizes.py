"""The marks by which a size may change."""

import pytest

from moorage.manifests import keys
from moorage.manifests.jobs import job_from, jobset_from
from moorage.manifests.parsing.fields import Field
from moorage.model.errors import MoorageError
from tests.support.k8s_objects import job, jobset


def marked(manifest, marks, place="annotations"):
    manifest["metadata"].setdefault(place, {}).update(marks)
    return Field(manifest)


@pytest.mark.parametrize("place", ["annotations", "labels"])
def test_a_minimum_is_a_label_or_an_annotation(place):
    reading = job_from(marked(job(pods=8), {keys.MIN_PODS: "2"}, place))
    assert (reading.value.pod_sets[0].min_count, reading.warnings) == (2, ())


@pytest.mark.parametrize(
    ("marks", "field", "words"),
    [
        ({keys.MIN_PODS: "9"}, keys.MIN_PODS, "to its size, which is 8"),
        ({keys.MIN_PODS: "0"}, keys.MIN_PODS, "1"),
        ({keys.MIN_PODS: "half"}, keys.MIN_PODS, "half"),
        ({keys.MIN_PODS: "3"}, keys.MIN_PODS, "whole slices of 2"),
        ({keys.MIN_PARALLELISM: "9"}, keys.MIN_PARALLELISM, "to its size"),
        ({keys.MIN_PARALLELISM: "2", keys.ELASTIC_JOB: "true"}, keys.MIN_PARALLELISM, "cannot go with"),
        ({keys.MIN_PARALLELISM: "2", keys.COMPLETIONS_EQUAL: "true"}, keys.COMPLETIONS_EQUAL, "completions equal"),
    ],
)
def test_a_size_that_cannot_be_is_refused_with_its_field(marks, field, words):
    manifest = job(pods=8, completions=16)
    manifest["spec"]["template"]["metadata"]["annotations"] |= {keys.SLICE_LEVEL: "rack", keys.SLICE_SIZE: "2"}
    with pytest.raises(MoorageError, match=words) as refusal:
        job_from(marked(manifest, marks))
    assert field in refusal.value.field


@pytest.mark.parametrize("place", ["annotations", "labels"])
def test_a_kind_that_cannot_shrink_says_that_it_ignores_a_minimum(place):
    reading = jobset_from(marked(jobset(), {keys.MIN_PODS: "2"}, place))
    [warning] = reading.warnings
    assert keys.MIN_PODS in warning.field and not reading.value.pod_sets[0].min_count
