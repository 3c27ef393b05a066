"""Kueue's kinds of configuration."""

import pytest

from moorage.manifests.config import config_ref, read_config
from moorage.manifests.files import read_files
from moorage.model.config import Flavor, Namespace, ObjectRef, PriorityClass, Queue, Topology
from moorage.model.fleet import DEFAULT_LEVELS, GPU, HOSTNAME, Requirement, Selector, Toleration
from tests.manifests.inputs import GKE, K, cluster_queue, kueue, line_at, read, refusal


@pytest.mark.parametrize(
    ("form", "quotas"),
    [
        ("queues.yaml", {"cpu": 22_400_000, "memory": 294_400 * 2**30, GPU: 800}),
        ("queues-gpu-only.yaml", {GPU: 10_000_000}),
    ],
)
def test_the_gke_example_reads_with_no_warning(form, quotas):
    bundle = read_files([GKE / "topology.yaml", GKE / form])
    pool, toleration = {"cloud.google.com/gke-nodepool": "gpu-pool"}, Toleration(GPU, "Exists", "", "NoSchedule")
    assert bundle.config.topologies == (Topology("gke-default", DEFAULT_LEVELS),)
    assert bundle.config.flavors == (Flavor("gpu-nodes", pool, (), (toleration,), "gke-default"),)
    fleet, local = bundle.config.queues
    assert {each.resource: each.nominal for each in fleet.resource_groups[0].flavors[0].quotas} == quotas
    assert local == Queue("LocalQueue/default/training", parent=fleet.name)
    assert bundle.warnings == ()


def test_no_namespace_selector_differs_from_an_empty_one():
    def selector(**spec):
        return read_config(cluster_queue(**spec))[0].namespace_selector

    assert selector() is None
    assert selector(namespaceSelector={}) == Selector()
    both = {"matchLabels": {"team": "a"}, "matchExpressions": [{"key": "trial", "operator": "DoesNotExist"}]}
    expected = Requirement("team", "In", ("a",)), Requirement("trial", "DoesNotExist")
    assert selector(namespaceSelector=both) == Selector(expected)


def test_priority_classes_and_namespaces():
    meta = {"metadata": {"name": "low", "labels": {"team": "a"}}}
    config = read(
        meta | {"apiVersion": K + "v1beta1", "kind": "WorkloadPriorityClass", "value": -5},
        meta | {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "value": 0, "globalDefault": True},
        meta | {"apiVersion": "v1", "kind": "Namespace"},
    ).config
    expected = PriorityClass("WorkloadPriorityClass/low", -5), PriorityClass("PriorityClass/low", 0, True)
    assert config.priority_classes == expected
    assert config.namespaces == (Namespace("low", {"team": "a"}),)


@pytest.mark.parametrize(
    ("manifest", "field"),
    [
        (cluster_queue(version="v1beta1", cohort="all"), "spec.cohort"),
        (cluster_queue(cohortName="all"), "spec.cohortName"),
        (cluster_queue(queueingStrategy="StrictFIFO"), "spec.queueingStrategy"),
        (cluster_queue(preemption={"reclaimWithinCohort": "Any"}), "spec.preemption.reclaimWithinCohort"),
        (cluster_queue({"borrowingLimit": 0}), "spec.resourceGroups[0].flavors[0].resources[0].borrowingLimit"),
        (kueue("LocalQueue", {"clusterQueue": "a", "stopPolicy": "Hold"}), "spec.stopPolicy"),
        (kueue("Cohort", {"fairSharing": {"weight": "0.5"}}), "spec.fairSharing"),
    ],
)
def test_a_real_field_that_has_no_effect_gives_a_warning(manifest, field):
    [warning] = read(manifest).warnings
    assert warning.field == field
    assert line_at(warning).lstrip("- ").startswith(field.rpartition(".")[2])


def test_the_defaults_that_kueue_fills_in_give_no_warning():
    stored = cluster_queue(
        queueingStrategy="BestEffortFIFO",
        stopPolicy="None",
        flavorFungibility={"whenCanBorrow": "Borrow", "whenCanPreempt": "TryNextFlavor"},
        preemption={"withinClusterQueue": "Never", "borrowWithinCohort": {"policy": "Never"}},
    )
    assert read(stored | {"status": {"pendingWorkloads": 3}}).warnings == ()


@pytest.mark.parametrize(
    ("manifest", "line", "cause"),
    [
        (cluster_queue({"nominalQuota": -8}), "nominalQuota: -8", "negative"),
        (cluster_queue({"nominalQuota": "9E"}), "nominalQuota: 9E", "above the limit"),
        (cluster_queue({"lendingLimit": -1}), "- lendingLimit: -1", "negative"),
        (cluster_queue({"name": "cpu"}), "resources:", "coveredResources"),
        (cluster_queue(cohortname="a"), "cohortname: a", 'Did you mean "cohortName"?'),
        (cluster_queue(stopPolicy="Halt"), "stopPolicy: Halt", "not allowed"),
        (cluster_queue(version="v2"), f"apiVersion: {K}v2", "not allowed"),
        (kueue("ClusterQeue", {}), "kind: ClusterQeue", 'Did you mean "ClusterQueue"?'),
        (kueue("LocalQueue", {}), "spec: {}", "missing"),
        (kueue("LocalQueue", {"clusterQueue": "a/b"}), "clusterQueue: a/b", "slash"),
        (kueue("ResourceFlavor", {"nodeLabels": {"spot": True}}), "spot: true", "quotes"),
        (kueue("Topology", {"levels": [{"nodeLabel": HOSTNAME}, {"nodeLabel": "rack"}]}), "levels:", "last level"),
    ],
)
def test_bad_configuration_is_refused_at_its_line(manifest, line, cause):
    error = refusal(read, kueue("ResourceFlavor", {}, name="first"), manifest)
    assert line_at(error) == line
    assert cause in error.message


def test_an_invalid_object_still_has_a_reference():
    assert config_ref(kueue("LocalQueue", {"oops": 1})) == ObjectRef("queues", "LocalQueue/default/team")
