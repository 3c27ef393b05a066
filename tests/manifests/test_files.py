"""Files as a whole: their forms, their faults, and where a message points."""

import copy
import json
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

from moorage.manifests import files
from moorage.manifests.kubernetes_shapes import SHAPES
from moorage.model.errors import MoorageError, Reason
from moorage.model.fleet import BLOCK, DEFAULT_LEVELS
from moorage.model.validation import about, check_levels_known
from moorage_sandbox.nodes import gke_nodes
from tests.manifests.inputs import GKE, K, cluster_queue, job, jobset, line_at, pod, read, read_text, refusal, template

QUEUES = (GKE / "queues.yaml").read_text()
OBJECTS = list(yaml.safe_load_all(QUEUES))
LISTED = {"apiVersion": "v1", "kind": "List", "items": OBJECTS}


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("in.yaml", f"---\n# nothing\n---\n{QUEUES}\n---\n"),
        ("in.yaml", "\ufeff" + QUEUES.replace("\n", "\r\n")),
        ("in.yaml", QUEUES.encode("utf-16")),
        ("in.yaml", yaml.safe_dump(LISTED)),
        ("in.yaml", json.dumps(LISTED, indent=2)),
        ("in.json", "\ufeff" + json.dumps(LISTED, indent="\t")),
        ("in.JSON", json.dumps(OBJECTS)),
    ],
)
def test_manifests_read_the_same_however_they_were_saved(name, saved):
    assert read_text(saved, name).config == files.read_files([GKE / "queues.yaml"]).config


def test_the_items_of_a_typed_list_need_no_kind():
    listed = {"apiVersion": "v1", "kind": "NodeList", "items": [{"metadata": {"name": "n1"}}]}
    assert [node.name for node in read(listed).nodes] == ["n1"]


def test_a_date_stays_text_and_a_merge_key_merges():
    text = "apiVersion: v1\nkind: Namespace\nmetadata:\n  <<: {name: a, labels: {since: 2026-01-31}}\n  name: b\n"
    [namespace] = read_text(text).config.namespaces
    assert (namespace.name, namespace.labels) == ("b", {"since": "2026-01-31"})


def test_a_message_has_file_line_object_field_and_cause():
    assert str(refusal(read_text, QUEUES.replace("Quota: 800", "Quota: -800"))) == (
        'in.yaml:18: ClusterQueue "gpu-fleet": spec.resourceGroups[0].flavors[0].resources[2].nominalQuota: '
        "-800 is negative. Give 0 or more."
    )


@pytest.mark.parametrize("name", ["in.json", "in.yaml"])
def test_a_fault_inside_a_list_has_its_own_line(name):
    listed = LISTED | {"items": [*OBJECTS, job(pod=template(-8))]}
    assert line_at(refusal(read_text, json.dumps(listed, indent=2), name)) == '"nvidia.com/gpu": -8'


@pytest.mark.parametrize(
    ("name", "content", "start"),
    [
        ("in.yaml", "a: 1\n b: 2\n", "in.yaml:2: broken YAML"),
        ("in.yaml", "a:\n\tb: 2\n", "in.yaml:2: broken YAML"),
        ("in.yaml", "kind: Job\nspec: {}\nkind: Pod\n", 'in.yaml:3: broken YAML: the key "kind" is there twice'),
        ("in.yaml", "a: !!python/name:os.getcwd\n", "in.yaml:1: broken YAML"),
        ("in.yaml", "a: 1\nb: !!int many\n", 'in.yaml:2: broken YAML: "many" cannot be read'),
        ("in.yaml", "a: !!map [1]\n", "in.yaml:1: broken YAML"),
        ("in.yaml", "a: 0x" + "f" * 9000, "in.yaml:1: broken YAML"),
        ("in.yaml", b"a: 1\nb: caf\xe9\n", "in.yaml:2: the file is not UTF-8"),
        ("in.yaml", " \n", "in.yaml:1: the file holds no object"),
        ("in.yaml", "# kind: Job\n", "in.yaml:1: the file holds no object"),
        ("in.yaml", "metadata: {}\n", "in.yaml:1: kind: is missing"),
        ("in.txt", "name,block\nn1,b1\n", "in.txt:1: this is not a manifest"),
        ("in.json", '{\n"a": 1,\n"b"\n}', "in.json:4: broken JSON"),
        ("in.json", '{\n"a": 1,\n"a": 2\n}', "in.json:3: "),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_broken_file_is_refused_with_line_and_cause(name, content, start):
    assert str(refusal(read_text, content, name)).startswith(start)


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 10}]\n" for n in range(1, 30))


@pytest.mark.parametrize(("name", "depth"), [("in.yaml", 101), ("in.yaml", 200_000), ("in.json", 200_000)])
def test_endless_nesting_is_refused(name, depth):
    assert "nesting" in refusal(read_text, "[" * depth + "]" * depth, name).message


@pytest.mark.parametrize("content", [ALIASES, "&self [*self]"], ids=["doubling", "circular"])
def test_aliases_that_multiply_are_refused(content):
    assert refusal(read_text, content).reason == Reason.LIMIT_EXCEEDED


def test_a_file_that_is_missing_or_too_large_is_named():
    assert str(refusal(files.read_files, [Path("absent.yaml")])).startswith("absent.yaml: cannot be read")
    with Path("vast.yaml").open("wb") as vast:
        vast.truncate(files.MAX_FILE_MIB * 2**20 + 1)
    assert str(refusal(files.read_files, [Path("vast.yaml")])).startswith("vast.yaml: is above the limit")


def test_an_object_given_twice_is_refused_with_both_places():
    error = refusal(files.read_files, [GKE / "queues.yaml", GKE / "queues-gpu-only.yaml"])
    assert "queues-gpu-only.yaml:2" in error.subject
    assert "queues.yaml:2" in error.message


def test_a_later_error_about_a_value_is_traced_to_its_line():
    level = f"{K}podset-required-topology"
    good, bad = (job(pod=template(annotations={level: at}), meta={"name": at[:4]}) for at in (BLOCK, "rack"))
    bundle = read(cluster_queue(), good, bad)
    with pytest.raises(MoorageError) as caught, about("rack"):
        check_levels_known(bundle.workloads[1].pod_sets, DEFAULT_LEVELS)
    assert line_at(bundle.locate(caught.value)) == f"{level}: rack"

    inactive = MoorageError(Reason.INACTIVE, "has no flavor.", subject="ClusterQueue/team")
    assert str(bundle.locate(inactive)) == 'in.yaml:1: ClusterQueue "team": has no flavor.'
    unrelated = MoorageError(Reason.UNAVAILABLE, "no server.")
    assert bundle.locate(unrelated) is unrelated


def test_an_object_from_a_newer_api_server_may_have_new_fields():
    assert read(job(meta={"resourceVersion": "7"}, novelty=True)).workloads[0].pods == 4


@pytest.mark.parametrize("kind", ["Job", "Namespace", "Node", "Pod", "PriorityClass"])
def test_the_shapes_have_every_field_of_the_kubernetes_client(kind):
    from kubernetes.client import models

    def missing(model, shape):
        for attribute, key in model.attribute_map.items():
            if key not in shape:
                yield f"{model.__name__}.{key}"
            elif inner := shape[key]:
                name = model.openapi_types[attribute].rstrip("]").rpartition("[")[2]
                yield from missing(getattr(models, name), inner[0] if isinstance(inner, list) else inner)

    assert set(missing(getattr(models, f"V1{kind}"), SHAPES[kind])) == set()


def places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize(
    "manifest",
    [
        *OBJECTS,
        *yaml.safe_load_all((GKE / "topology.yaml").read_text()),
        yaml.safe_load((GKE / "jobs" / "1-pretrain.yaml").read_text()),
        jobset(workers=(2, 2, template())),
        pod("a", nodeName="n", status={"startTime": "2026-01-01T00:00:00Z"}, meta={"ownerReferences": [{}]}),
        *gke_nodes(1, 1, 1),
    ],
    ids=lambda manifest: manifest["kind"],
)
def test_a_wrong_value_anywhere_is_read_or_refused_with_a_line(manifest):
    manifest, errors = copy.deepcopy(manifest), []
    for holder, key in list(places(manifest)):
        right = holder[key]
        for holder[key] in (None, True, -1, 10**30, 1.5, "", "a/b\n", [None], [[]], {"a": {}}):
            with suppress(pytest.fail.Exception):
                errors.append(refusal(read_text, json.dumps(manifest), "in.json"))
        holder[key] = right
    assert errors
    assert all(error.subject.startswith("in.json:1") for error in errors)
