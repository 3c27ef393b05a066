"""Kueue's kinds of configuration."""

import pytest

from moorage.manifests.configuration.config import config_ref, read_config
from moorage.manifests.files import read_files
from moorage.model.config import (
    Flavor,
    FlavorQuota,
    Fungibility,
    Namespace,
    ObjectRef,
    Preemption,
    PriorityClass,
    Queue,
    Quota,
    Reach,
    ResourceGroup,
    Sharing,
    StopPolicy,
    Topology,
)
from moorage.model.fleet import DEFAULT_LEVELS, GPU, HOSTNAME, Requirement, Selector, Toleration
from moorage.model.validation import MAX_TOTAL
from moorage.model.value import replace
from tests.manifests.inputs import GKE, K, cluster_queue, kueue, line_at, read, refusal

BORROWING = {"policy": "LowerPriority", "maxPriorityThreshold": 0}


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
        (cluster_queue(concurrentAdmissionPolicy={"migration": {}}), "spec.concurrentAdmissionPolicy"),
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
    bundle = read(stored | {"status": {"pendingWorkloads": 3}})
    assert (bundle.warnings, bundle.config) == ((), read(cluster_queue()).config)


def test_kueues_other_kinds_and_marks_are_reported_by_name():
    marked = cluster_queue() | {"metadata": {"name": "team", "labels": {f"{K}later": "x", "team": "a"}}}
    check, mark = read(kueue("MultiKueueConfig", {"clusters": ["a"]}, name="far"), marked).warnings
    assert 'MultiKueueConfig "far": is left out' in str(check)
    assert mark.field == f"metadata.labels[{K}later]"


@pytest.mark.parametrize(
    ("spec", "fields"),
    [
        ({"cohort": "all"}, {"parent": "Cohort/all"}),
        ({"cohortName": "all"}, {"parent": "Cohort/all"}),
        ({"cohortName": ""}, {}),
        ({"queueingStrategy": "StrictFIFO"}, {"strict_fifo": True}),
        ({"stopPolicy": "Hold"}, {"stop_policy": StopPolicy.HOLD}),
        ({"stopPolicy": "HoldAndDrain"}, {"stop_policy": StopPolicy.DRAIN}),
        ({"fairSharing": {"weight": "500m"}}, {"weight": 0.5}),
        ({"fairSharing": {"weight": 0}}, {"weight": 0.0}),
        ({"admissionScope": {"admissionMode": "UsageBasedAdmissionFairSharing"}}, {"sharing": Sharing.USAGE}),
        ({"admissionScope": {"admissionMode": "NoAdmissionFairSharing"}}, {}),
        ({"flavorFungibility": {"whenCanPreempt": "Preempt"}}, {"fungibility": Fungibility(False, True)}),
        ({"flavorFungibility": {"whenCanPreempt": "MayStopSearch"}}, {"fungibility": Fungibility(False, True)}),
        (
            {"flavorFungibility": {"whenCanBorrow": "TryNextFlavor", "preference": "PreemptionOverBorrowing"}},
            {"fungibility": Fungibility(True, False, True)},
        ),
        (
            {"preemption": {"withinClusterQueue": "LowerOrNewerEqualPriority", "reclaimWithinCohort": "Any"}},
            {"preemption": Preemption(Reach.LOWER_OR_NEWER, Reach.ANY)},
        ),
        (
            {"preemption": {"reclaimWithinCohort": "LowerPriority", "borrowWithinCohort": BORROWING}},
            {"preemption": Preemption(Reach.UNSPECIFIED, Reach.LOWER, True, 0)},
        ),
    ],
)
def test_each_policy_of_a_cluster_queue_sets_its_own_field_and_no_other(spec, fields):
    assert read_config(cluster_queue(**spec)) == (replace(read_config(cluster_queue())[0], **fields), ())


def test_a_limit_that_is_left_out_is_not_a_limit_of_zero():
    def quota(**limits):
        return read_config(cluster_queue(limits, cohortName="all"))[0].resource_groups[0].flavors[0].quotas[0]

    assert quota() == Quota(GPU, 64, None, None)
    assert quota(borrowingLimit=0, lendingLimit="16") == Quota(GPU, 64, 0, 16)


@pytest.mark.parametrize("parent", ["parent", "parentName"])
def test_a_cohort_has_a_parent_and_may_lend_more_than_its_own_quota(parent):
    spec = cluster_queue({"lendingLimit": 100})["spec"] | {parent: "lab", "fairSharing": {"weight": 2}}
    groups = (ResourceGroup((FlavorQuota("gpu", (Quota(GPU, 64, None, 100),)),)),)
    assert read_config(kueue("Cohort", spec)) == (Queue("Cohort/team", "Cohort/lab", groups, weight=2), ())


def test_a_local_queue_has_a_stop_policy_and_a_weight():
    local, _ = read_config(
        kueue("LocalQueue", {"clusterQueue": "a", "stopPolicy": "Hold", "fairSharing": {"weight": 3}})
    )
    assert (local.parent, local.stop_policy, local.weight) == ("ClusterQueue/a", StopPolicy.HOLD, 3)


@pytest.mark.parametrize(
    ("manifest", "line", "cause"),
    [
        (cluster_queue({"nominalQuota": -8}), "nominalQuota: -8", "negative"),
        (cluster_queue({"lendingLimit": -1}), "- lendingLimit: -1", "negative"),
        (cluster_queue({"lendingLimit": 96}, cohortName="a"), "- lendingLimit: 96", "above the nominal quota of 64"),
        (cluster_queue({"borrowingLimit": 8}), "- borrowingLimit: 8", "without a cohort"),
        (cluster_queue(cohort="a", cohortName="b"), "cohort: a", "Keep one"),
        (cluster_queue(fairSharing={"weight": "1n"}), "weight: 1n", "above 1e-9"),
        (cluster_queue(fairSharing={"weight": "1e999"}), "weight: 1e999", "above the limit"),
        (cluster_queue(preemption={"withinClusterQueue": "Any"}), "withinClusterQueue: Any", "not allowed"),
        (cluster_queue(preemption={"borrowWithinCohort": BORROWING}), "policy: LowerPriority", "needs reclaim"),
        (
            cluster_queue(flavorFungibility={"preference": "BorrowingOverPreemption"}),
            "preference: BorrowingOverPreemption",
            "TryNextFlavor",
        ),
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


@pytest.mark.parametrize("written", ["1000000000Ti", "9E"])
def test_a_quota_that_is_meant_as_no_limit_is_the_largest_there_is(written):
    [queue] = read(cluster_queue({"nominalQuota": written})).config.queues
    assert queue.resource_groups[0].flavors[0].quotas[0].nominal == MAX_TOTAL
