import pytest

from moorage.model import validation
from moorage.model.config import Flavor, FlavorQuota, PriorityClass, Queue, Quota, ResourceGroup, Topology
from moorage.model.config_rules import check_config_object
from moorage.model.errors import MoorageError
from moorage.model.fleet import (
    BLOCK,
    DEFAULT_LEVELS,
    GPU,
    HOSTNAME,
    SUBBLOCK,
    Node,
    PodSet,
    Requirement,
    Selector,
    Slice,
    Taint,
    Toleration,
    TopologyRequest,
)
from moorage.model.workload import WorkloadSpec

INVALID, LIMIT = "INVALID_FIELD", "LIMIT_EXCEEDED"


def refusal(check, *values):
    with pytest.raises(MoorageError) as refused:
        check(*values)
    return refused.value


def workload(count=4, **fields):
    return WorkloadSpec(name="w", pod_sets=(PodSet(count=count, **fields),))


def queue(*groups):
    """Each group is {flavor: {resource: nominal}}."""

    def quotas(flavor, amounts):
        return FlavorQuota(flavor, tuple(Quota(*each) for each in amounts.items()))

    return Queue("Queue/q", "", tuple(ResourceGroup(tuple(quotas(*each) for each in g.items())) for g in groups))


@pytest.mark.parametrize(
    ("spec", "reason", "field"),
    [
        (workload(count=0), INVALID, "pod_sets[0].count"),
        (workload(count=1_000_001), LIMIT, "pod_sets"),
        (workload(requests={GPU: -8}), INVALID, f"pod_sets[0].requests[{GPU}]"),
        (workload(requests={"memory": 5 * 10**18}), LIMIT, "pod_sets[0].requests[memory]"),
        (workload(count=5_000, requests={"memory": 2**50}), LIMIT, "pod_sets[0].requests[memory]"),
        (workload(topology=TopologyRequest(BLOCK, BLOCK)), INVALID, "pod_sets[0].topology"),
        (workload(topology=TopologyRequest(group="g")), INVALID, "pod_sets[0].topology.group"),
        (workload(topology=TopologyRequest(slices=(Slice(BLOCK, 0),))), INVALID, "pod_sets[0].topology.slices[0].size"),
        (workload(topology=TopologyRequest(slices=(Slice(BLOCK, 3),))), INVALID, "pod_sets[0].topology.slices[0].size"),
        (workload(node_affinity=(Selector((Requirement("k", "Like"),)),)), INVALID, "pod_sets[0].node_affinity"),
        (workload(node_affinity=(Selector((Requirement("k", "Gt"),)),)), INVALID, "pod_sets[0].node_affinity"),
        (workload(tolerations=(Toleration(),)), INVALID, "pod_sets[0].tolerations"),
        (workload(host_ports=("8080",)), INVALID, "pod_sets[0].host_ports"),
        (WorkloadSpec(name="w"), INVALID, "pod_sets"),
        (WorkloadSpec(name="w", pod_sets=(PodSet("a", 1),) * 2), INVALID, "pod_sets"),
        (WorkloadSpec(name="w", pod_sets=(PodSet(count=1),) * 33), LIMIT, "pod_sets"),
        (WorkloadSpec(name="w", submitter="a\nb"), INVALID, "submitter"),
        (WorkloadSpec(name="w", queue="q" * 1_025), LIMIT, "queue"),
        (WorkloadSpec(name="w", priority_class="high"), INVALID, "priority_class"),
        (WorkloadSpec(name="w", created_at_ms=-1), INVALID, "created_at_ms"),
    ],
)
def test_a_bad_workload_is_refused_with_its_name_and_field(spec, reason, field):
    error = refusal(validation.check_workload, spec)
    assert (error.reason, error.subject, error.field) == (reason, "w", field)


def test_a_workload_may_stand_at_each_limit():
    largest = workload(count=1_000_000, requests={GPU: 8, "example.com/unlisted": 0})
    for spec in (largest, workload(count=1, requests={"memory": 2**50}), workload(name="名" * 1_024)):
        assert validation.check_workload(spec) is None


def test_an_unknown_level_lists_the_known_ones():
    pod_sets = workload(topology=TopologyRequest("rack")).pod_sets
    message = refusal(validation.check_levels_known, pod_sets, DEFAULT_LEVELS).message
    assert all(word in message for word in ("rack", *DEFAULT_LEVELS))


def test_a_slice_is_no_wider_than_its_gang():
    def pod_sets(gang, piece):
        return workload(topology=TopologyRequest(gang, slices=(Slice(piece, 2),))).pod_sets

    validation.check_levels_known(pod_sets(BLOCK, SUBBLOCK), DEFAULT_LEVELS)
    assert "wider" in refusal(validation.check_levels_known, pod_sets(SUBBLOCK, BLOCK), DEFAULT_LEVELS).message


@pytest.mark.parametrize(
    ("node", "field"),
    [
        (Node(), "name"),
        (Node("n", allocatable={GPU: -1}), f"allocatable[{GPU}]"),
        (Node("n", taints=(Taint("k", effect="noschedule"),)), "taints"),
        (Node("n", {str(number): "" for number in range(1_025)}), "labels"),
    ],
)
def test_a_bad_node_is_refused_with_its_field(node, field):
    assert refusal(validation.check_node, node).field == field


@pytest.mark.parametrize(
    ("item", "field"),
    [
        (Topology("t"), "levels"),
        (Topology("t", (BLOCK, BLOCK)), "levels"),
        (Topology("t", (HOSTNAME, BLOCK)), "levels"),
        (Flavor("f", tolerations=(Toleration("k", "Like"),)), "tolerations"),
        (PriorityClass("high"), "name"),
        (Queue("vision"), "name"),
        (Queue("Queue/q", parent="LocalQueue/no-namespace"), "parent"),
        (queue({"a": {GPU: -1}}), f"resource_groups[0].flavors[0].quotas[{GPU}]"),
        (queue({"a": {GPU: 2**62 + 1}}), f"resource_groups[0].flavors[0].quotas[{GPU}]"),
        (queue({"a": {GPU: 1}, "b": {"cpu": 1}}), "resource_groups[0].flavors[1].quotas"),
        (queue({"a": {GPU: 1}}, {"b": {GPU: 1}}), "resource_groups"),
        (queue({"a": {GPU: 1}}, {"a": {"cpu": 1}}), "resource_groups"),
        (queue({}), "resource_groups[0].flavors"),
    ],
)
def test_bad_configuration_is_refused_with_its_name_and_field(item, field):
    error = refusal(check_config_object, item)
    assert (error.subject, error.field) == (item.name, field)
