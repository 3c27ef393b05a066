"""Files with objects of Ray, Kubeflow and the other declared kinds."""

from pathlib import Path

import pytest
import yaml

from moorage.manifests import files
from moorage.model.fleet import BLOCK, GPU, Slice
from tests.manifests.inputs import read, refusal

EXAMPLES = Path(__file__).parents[2] / "examples" / "kinds"
QUEUE = "kueue.x-k8s.io/queue-name"


def documents(name):
    return list(yaml.safe_load_all((EXAMPLES / f"{name}.yaml").read_text()))


def sizes(spec):
    return [(each.name, each.count, each.requests.get(GPU, 0)) for each in spec.pod_sets]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("raycluster", [("head", 1, 0), ("gpus", 4, 8)]),
        ("rayservice", [("head", 1, 0), ("gpus", 4, 8)]),
        ("rayjob", [("head", 1, 0), ("gpus", 4, 8), ("submitter", 1, 0)]),
        ("pytorchjob", [("master", 1, 8), ("worker", 3, 8)]),
        ("xgboostjob", [("master", 1, 8), ("worker", 3, 8)]),
        ("paddlejob", [("master", 1, 8), ("worker", 3, 8)]),
        ("tfjob", [("chief", 1, 8), ("worker", 3, 8)]),
        ("jaxjob", [("worker", 4, 8)]),
        ("mpijob", [("launcher", 1, 0), ("worker", 4, 8)]),
        ("trainjob", [("node", 4, 8)]),
        ("sparkapplication", [("driver", 1, 0), ("executor", 4, 8)]),
        ("leaderworkerset", [("leader", 1, 8), ("worker", 3, 8)]),
    ],
)
def test_each_example_is_one_gang(name, expected):
    [spec] = files.read_files([EXAMPLES / f"{name}.yaml"]).workloads
    assert (sizes(spec), spec.queue, spec.unsupported) == (expected, "team", ())


def test_an_appwrapper_has_the_pods_of_what_it_wraps():
    [wrapper], [pytorch] = documents("appwrapper"), documents("pytorchjob")
    del pytorch["metadata"]["labels"]
    wrapper["spec"]["components"].append({"template": pytorch})
    assert [each.count for each in read(wrapper).workloads[0].pod_sets] == [4, 1, 3]


def test_what_a_controller_adds_to_its_pods_is_counted():
    [spark] = documents("sparkapplication")
    spark["spec"]["executor"] |= {"cores": 2, "memory": "10g"}
    # A Python application gets 40% on top.
    executor = read(spark).workloads[0].pod_sets[1].requests
    assert (executor["cpu"], executor["memory"]) == (2_000, 14 * 2**30)
    assert read(*documents("raycluster")).workloads[0].pod_sets[1].requests["cpu"] == 200


def test_each_job_of_an_exclusive_jobset_is_a_slice_with_a_block_to_itself():
    topology = read(*documents("jobset")).workloads[0].pod_sets[0].topology
    assert (topology.exclusive, topology.slices) == ((BLOCK,), (Slice(BLOCK, 2),))


@pytest.mark.parametrize(
    ("name", "change", "field", "remedy"),
    [
        ("rayjob", {"shutdownAfterJobFinishes": False}, "spec.shutdownAfterJobFinishes", "must be true"),
        ("rayjob", {"submissionMode": "InteractiveMode"}, "spec.submissionMode", "Queue a RayCluster"),
        ("sparkapplication", {"mode": "client"}, "spec.mode", "must be cluster"),
        ("sparkapplication", {"dynamicAllocation": {"enabled": True}}, "spec.dynamicAllocation.enabled", "Turn it off"),
    ],
)
def test_one_that_cannot_be_queued_safely_is_held_with_the_field_and_the_remedy(name, change, field, remedy):
    [item] = documents(name)
    item["spec"] |= change
    bundle = read(item)
    assert bundle.workloads[0].unsupported == (field,)
    assert any(field in str(each) and remedy in str(each) for each in bundle.warnings)


def test_a_rayjob_on_a_cluster_that_exists_is_left_out():
    [item] = documents("rayjob")
    item["spec"]["clusterSelector"] = {"ray.io/cluster": "shared"}
    bundle = read(item)
    assert (bundle.workloads, "is left out" in str(bundle.warnings[0])) == ((), True)


def test_a_queue_label_on_a_pod_template_queues_the_whole_object():
    [item] = documents("pytorchjob")
    item["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["metadata"]["labels"] = item["metadata"].pop("labels")
    [spec] = read(item).workloads
    assert (spec.queue, spec.pods) == ("team", 4)


def test_an_integration_in_any_of_the_files_declares_a_kind():
    paths = [EXAMPLES / "own" / name for name in ("renderjob.yaml", "integration.yaml")]
    assert sizes(*files.read_files(paths).workloads) == [("main", 4, 8)]
    assert not files.read_files(paths[:1]).workloads


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"kind": "RayJob"}, "spec.kind: Moorage knows a kind called RayJob"),
        ({"suspend": "status.paused"}, 'spec.suspend: must start with "spec"'),
        ({"suspend": "spec.a') || true"}, "spec.suspend: "),
        ({"succeeded": "'Done' in"}, "spec.succeeded: "),
        ({"podSets": []}, "spec.podSets: "),
        ({"podSets": [{"at": "spec.groups[]"}]}, "spec.podSets[0].nameFrom: is missing"),
        ({"suceeded": "true"}, 'Did you mean "succeeded"?'),
    ],
)
def test_a_faulty_integration_is_refused_with_its_field(change, says):
    [integration] = documents("own/integration")
    integration["spec"] |= change
    assert says in str(refusal(read, integration))


@pytest.mark.parametrize("replicas", ["many", -1, 2**40, [1]])
def test_a_count_that_is_no_size_is_refused(replicas):
    [item] = documents("jaxjob")
    item["spec"]["jaxReplicaSpecs"]["Worker"]["replicas"] = replicas
    assert "spec.jaxReplicaSpecs.Worker" in str(refusal(read, item))


def test_an_appwrapper_is_held_or_refused_for_what_it_wraps():
    [wrapper], [spark], [serving] = map(documents, ("appwrapper", "sparkapplication", "leaderworkerset"))
    spark["spec"]["mode"] = "client"
    wrapper["spec"]["components"].append({"template": spark})
    assert read(wrapper).workloads[0].unsupported == ("spec.components[1].template.spec.mode",)
    wrapper["spec"]["components"].append({"template": serving})
    assert "components[2].podSets: is missing" in str(refusal(read, wrapper))
