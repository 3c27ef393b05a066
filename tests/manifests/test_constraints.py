"""Constraints of a manifest that reach its pod sets, or are named."""

import pytest

from moorage.model.fleet import BLOCK, HOSTNAME, SUBBLOCK, Slice, Taint, Toleration, TopologyRequest
from moorage.model.matching import affinity_allows, ports_clash, tolerates, unmatched_label
from tests.manifests.inputs import (
    K,
    container,
    job,
    jobset,
    kueue,
    native,
    pod,
    pod_set,
    read,
    refusal,
    template,
    workload,
)

SOFT = "preferredDuringSchedulingIgnoredDuringExecution"
HARD = "requiredDuringSchedulingIgnoredDuringExecution"


@pytest.mark.parametrize(("operator", "tolerated"), [("Gt", ["951"]), ("Lt", ["-5", "949"]), ("Equal", ["950"])])
def test_a_toleration_compares_whole_numbers(operator, tolerated):
    (toleration,) = pod_set(tolerations=[{"key": "sla", "operator": operator, "value": "950"}]).tolerations
    values = ("-5", "949", "950", "951", "0999", "high", "")
    assert [each for each in values if tolerates(toleration, Taint("sla", each, "NoSchedule"))] == tolerated


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"operator": "Gt", "value": "high"}, "whole number"), ({"tolerationSeconds": 5}, "NoExecute")],
)
def test_a_toleration_that_no_pod_could_have_is_refused(fields, cause):
    assert cause in refusal(read, kueue("ResourceFlavor", {"tolerations": [{"key": "k"} | fields]})).message


def test_a_flavor_keeps_even_zero_toleration_seconds():
    given = {"key": "k", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 0}
    (flavor,) = read(kueue("ResourceFlavor", {"tolerations": [given]})).config.flavors
    assert flavor.tolerations == (Toleration("k", "Exists", "", "NoExecute", 0),)


def test_a_preemption_policy_is_read_from_a_class_and_from_a_pod():
    head = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "polite"}}
    assert read(head | {"value": 9, "preemptionPolicy": "Never"}).config.priority_classes[0].never_preempts
    assert "Never" in refusal(read, head | {"value": 9, "preemptionPolicy": "never"}).message
    spec = workload(
        pod("p", 8, None, {f"{K}priority-class": "high"}, priorityClassName="polite", preemptionPolicy="Never")
    )
    assert (spec.never_preempts, spec.pod_priority_classes) == (True, ("PriorityClass/polite",))


def within(*levels):
    return {"schedulingConstraints": {"topology": [{"key": each} for each in levels]}}


def test_a_jobs_topology_constraint_is_a_required_level_or_is_named():
    assert workload(job(scheduling=within(BLOCK))).pod_sets[0].topology == TopologyRequest(required=BLOCK)
    other = template(annotations={f"{K}podset-required-topology": SUBBLOCK})
    for manifest in (job(scheduling=within(BLOCK, SUBBLOCK)), job(pod=other, scheduling=within(BLOCK))):
        assert workload(manifest).unsupported == ("spec.scheduling.schedulingConstraints.topology",)
    assert "schedulingConstraints" in refusal(read, job(scheduling={"schedulingConstraint": {}})).message


def test_in_a_jobset_it_holds_for_each_job():
    manifest = jobset(workers=(3, 4, template()))
    manifest["spec"]["replicatedJobs"][0]["template"]["spec"]["scheduling"] = within(SUBBLOCK)
    assert workload(manifest).pod_sets[0].topology.slices == (Slice(SUBBLOCK, 4),)


@pytest.mark.parametrize(
    ("spec", "feature"),
    [
        ({"hostUsers": False, "hostNetwork": True}, "UserNamespacesHostNetworkSupport"),
        (
            {"containers": [container(restartPolicyRules=[{"action": "RestartAllContainers"}])]},
            "RestartAllContainersOnContainerExits",
        ),
    ],
)
def test_a_pod_needs_a_node_that_declares_the_features_that_it_uses(spec, feature):
    def suits(*declared):
        manifest = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n"}}
        (node,) = read(manifest | {"status": {"declaredFeatures": list(declared)}}).nodes
        return not unmatched_label(pod_set(**spec).node_selector, node.labels)

    assert (suits(), suits(feature)) == (False, True)


def test_soft_constraints_become_preferences():
    term = {"topologyKey": HOSTNAME, "labelSelector": {"matchLabels": {"app": "web"}}}
    fast = {"matchExpressions": [{"key": "disk", "operator": "Exists"}]}
    affinity = {
        "nodeAffinity": {SOFT: [{"weight": 3, "preference": fast}]},
        "podAntiAffinity": {SOFT: [{"weight": 50, "podAffinityTerm": term}]},
        "podAffinity": {
            SOFT: [{"weight": 9, "podAffinityTerm": term | {"labelSelector": {"matchLabels": {"app": "db"}}}}]
        },
    }
    spread = [term | {"maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}]
    nodes, apart, near, spreading = pod_set(
        labels={"app": "web"}, affinity=affinity, topologySpreadConstraints=spread
    ).preferences
    assert (nodes.weight, nodes.nodes.requirements[0].key) == (3, "disk")
    assert (apart, apart.spread_key, bool(apart.spread_group)) == (spreading, HOSTNAME, True)
    assert (near.weight, bool(near.token)) == (-9, True)


def warnings(*manifests):
    return [f"{each.field} {each.message}" for each in read(*manifests).warnings]


@pytest.mark.parametrize("place", ["labels", "annotations"])
def test_a_misspelt_mark_gets_its_likely_spelling(place):
    for manifest in (
        job(meta={place: {"moorage.dev/min-runtme": "1h"}}),
        job(pod=template(**{place: {"moorage.dev/min-runtme": "1h"}})),
    ):
        (warning,) = warnings(manifest)
        assert f"{place}[moorage.dev/min-runtme]" in warning
        assert warning.endswith('Did you mean "moorage.dev/min-runtime"?')
    assert warnings(job(meta={place: {"moorage.dev/min-runtime": "1h"}})) == []


def test_a_misspelt_mark_on_a_queue_is_reported():
    queue = kueue("LocalQueue", {"clusterQueue": "gpus"})
    queue["metadata"]["annotations"] = {"moorage.dev/budgte": "5%"}
    assert warnings(queue)[0].endswith('Did you mean "moorage.dev/budget"?')


def test_a_label_that_a_route_uses_or_may_use_is_no_slip():
    route = native("Route", "tiers", rules=[{"labels": {"tier": "gold"}, "queues": ["team"]}])

    def routed(key):
        return job(meta={"labels": {"moorage.dev/route": "tiers", f"moorage.dev/{key}": "gold"}})

    assert warnings(route, routed("tier")) == warnings(routed("tier")) == []
    assert warnings(route, routed("teir"))[0].endswith('Did you mean "moorage.dev/tier"?')
    assert "min-runtime" in warnings(routed("min-runtme"))[0]


def repels(app, key=HOSTNAME, **scope):
    return {"podAntiAffinity": {HARD: [{"topologyKey": key, "labelSelector": {"matchLabels": {"app": app}}} | scope]}}


def in_zone(name, zone):
    return {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": {"zone": zone}}}


def test_the_anti_affinity_of_a_running_pod_in_a_file_closes_its_node_or_its_zone():
    noisy = job(1, template(labels={"app": "noisy"}))
    bundle = read(pod("shy", nodeName="n1", affinity=repels("noisy")), noisy)
    assert ports_clash(*bundle.workloads[0].pod_sets[0].host_ports, *bundle.running[0].pod_sets[0].host_ports)
    shy = pod("shy", nodeName="n1", affinity=repels("noisy", "zone"))
    bundle = read(shy, noisy, in_zone("n1", "a"), in_zone("n2", "a"), in_zone("n3", "b"))
    allowed = bundle.workloads[0].pod_sets[0].node_affinity
    assert [each.name for each in bundle.nodes if affinity_allows(allowed, each)] == ["n3"]
    assert "pod default/shy" in workload(shy, noisy).unsupported[0]
    assert workload(shy, job()) == workload(job())


def test_a_workloads_anti_affinity_to_its_like_counts_running_pods_that_have_none():
    own = job(1, template(labels={"app": "web"}, affinity=repels("web")))
    bundle = read(pod("old", 1, None, {"app": "web"}, nodeName="n1"), own)
    assert ports_clash(*bundle.workloads[0].pod_sets[0].host_ports, *bundle.running[0].pod_sets[0].host_ports)
