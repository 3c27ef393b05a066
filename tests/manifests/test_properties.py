"""Whatever a file holds, the readers give the right value or an error that says where. They raise nothing else."""

import copy
import json
import math
from fractions import Fraction

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from moorage.manifests.files import read_files
from moorage.manifests.parsing.documents import read_objects
from moorage.manifests.parsing.durations import duration_ms, own_duration_ms
from moorage.manifests.parsing.fields import Field
from moorage.manifests.parsing.quantities import quantity
from moorage.model.admission import ApplyRequest
from moorage.model.errors import MoorageError
from moorage.model.quantities import shown
from moorage.model.validation import MAX_DURATION_MS, MAX_QUANTITY
from moorage.rpc.wire import decode, encode
from moorage.v1 import admission_pb2
from tests.support.commands import ROOT
from tests.support.effort import TIMES

EXAMPLES = [
    item
    for path in sorted((ROOT / "examples").rglob("*.yaml"))
    for item in yaml.safe_load_all(path.read_text())
    if isinstance(item, dict) and "kind" in item
]
SUFFIXES = {"m": Fraction(1, 1000), "": 1, "k": 10**3, "M": 10**6, "G": 10**9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}
UNITS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1_000, "ms": 1}
ODD = [
    "",
    " ",
    "-1",
    "1e999",
    "0x10",
    "NaN",
    "5%",
    "1h",
    "a/b/c",
    "\0",
    "\ud800",
    "\N{ARABIC-INDIC DIGIT ONE}",
    "9" * 5_000,
]
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.sampled_from([*ODD, 2**70])
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=5,
)
thorough = settings(max_examples=400, deadline=None, suppress_health_check=list(HealthCheck), derandomize=True)


def or_refused(read, *args):
    try:
        return read(*args)
    except MoorageError as error:
        assert error.reason in ("INVALID_FIELD", "LIMIT_EXCEEDED")
        return None


@thorough
@given(st.integers(0, 10**9), st.integers(0, 999), st.sampled_from(list(SUFFIXES)), st.sampled_from(["cpu", "memory"]))
def test_a_quantity_is_exact_and_rounds_up(whole, thousandths, suffix, resource):
    exact = math.ceil((whole + Fraction(thousandths, 1000)) * SUFFIXES[suffix] * (1000 if resource == "cpu" else 1))
    read = or_refused(quantity, Field(f"{whole}.{thousandths:03}{suffix}"), resource)
    assert read == (exact if exact <= MAX_QUANTITY else None)


@thorough
@given(st.integers(0, MAX_QUANTITY), st.sampled_from(["cpu", "memory", "nvidia.com/gpu"]))
def test_a_quantity_that_is_shown_reads_back(amount, resource):
    assert quantity(Field(shown(amount, resource).replace(",", "")), resource) == amount


@thorough
@given(st.dictionaries(st.sampled_from(list(UNITS)), st.integers(0, 10**5), min_size=1))
def test_a_duration_is_the_sum_of_its_parts_and_kueues_have_no_days(parts):
    text, total = "".join(f"{n}{unit}" for unit, n in parts.items()), sum(n * UNITS[unit] for unit, n in parts.items())
    expected = total if total <= MAX_DURATION_MS else None
    assert or_refused(own_duration_ms, Field(text)) == expected
    assert or_refused(duration_ms, Field(text)) == (None if "d" in parts else expected)


@thorough
@given(values | st.from_regex(r"[-+]?[0-9.]{0,70}([eE][-+]?[0-9]{1,4})?[a-zA-Z]{0,2}", fullmatch=True))
def test_anything_is_a_quantity_or_a_duration_in_range_or_is_refused(value):
    assert 0 <= (or_refused(quantity, Field(value), "cpu") or 0) <= MAX_QUANTITY
    assert 0 <= (or_refused(own_duration_ms, Field(value)) or 0) <= MAX_DURATION_MS


def places(value, path=()):
    inside = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [place for key, each in inside for place in ((*path, key), *places(each, (*path, key)))]


@settings(thorough, max_examples=750 * TIMES)
@given(st.data())
def test_a_manifest_with_any_field_changed_can_be_sent_or_is_refused_with_its_line(tmp_path, data):
    manifest = copy.deepcopy(data.draw(st.sampled_from(EXAMPLES)))
    *above, last = data.draw(st.sampled_from(places(manifest)))
    holder = manifest
    for key in above:
        holder = holder[key]
    holder[last] = data.draw(values)
    (file := tmp_path / data.draw(st.sampled_from(["m.json", "m.yaml"]))).write_text(json.dumps(manifest))
    try:
        bundle = read_files([file])
    except MoorageError as error:
        assert error.subject.startswith(f"{file}:")
    else:
        request = ApplyRequest(config=bundle.config, nodes=bundle.nodes, workloads=bundle.workloads)
        assert decode(encode(request, admission_pb2.ApplyRequest), ApplyRequest) == request


@pytest.mark.parametrize("file", ["f.yaml", "f.json"])
@thorough
@given(data=st.binary(max_size=40) | st.text("[]{}:,-&*!<|>?#'\"\n a1", max_size=40).map(str.encode))
def test_any_bytes_are_objects_or_are_refused_with_a_line(file, data):
    try:
        assert all(isinstance(each.value, dict) for each in read_objects(data, file))
    except MoorageError as error:
        assert error.subject.startswith(f"{file}:")
