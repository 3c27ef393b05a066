"""The native Queue and Route."""

import pytest

from moorage.model.config import (
    FlavorQuota,
    Fungibility,
    Preemption,
    Queue,
    Quota,
    Reach,
    ResourceGroup,
    Route,
    RouteRule,
    Sharing,
    Span,
    StopPolicy,
)
from moorage.model.fleet import GPU, Requirement, Selector
from tests.manifests.inputs import line_at, native, read, refusal


def gpus(flavor="reserved", nominal=8, **limits):
    return {"flavor": flavor, "nominal": {GPU: nominal}} | {key: {GPU: value} for key, value in limits.items()}


def queue(**spec):
    [value] = read(native("Queue", **spec)).config.queues
    return value


def route(**rule):
    return native("Route", rules=[{"queues": ["a"]}, {"queues": ["b"]} | rule])


def test_a_queue_with_every_field():
    assert queue(
        parent="lab",
        quota=[gpus(borrowingLimit=0, lendingLimit=4)],
        namespaces=["vision"],
        sharing="Usage",
        weight=0.5,
        preemption={"within": "LowerPriority", "reclaim": "Any", "whileBorrowing": True, "maxBorrowingVictim": -1},
        ordering="StrictFIFO",
        flavorFungibility={"whenCanBorrow": "TryNextFlavor"},
        stopPolicy="HoldAndDrain",
    ) == Queue(
        name="Queue/team",
        parent="Queue/lab",
        resource_groups=(ResourceGroup((FlavorQuota("reserved", (Quota(GPU, 8, 0, 4),)),)),),
        namespace_selector=Selector((Requirement("kubernetes.io/metadata.name", "In", ("vision",)),)),
        strict_fifo=True,
        stop_policy=StopPolicy.DRAIN,
        preemption=Preemption(Reach.LOWER, Reach.ANY, True, -1),
        fungibility=Fungibility(look_past_borrowing=True),
        weight=0.5,
        sharing=Sharing.USAGE,
    )


def test_a_queue_needs_no_field():
    assert queue() == Queue("Queue/team")


@pytest.mark.parametrize(
    ("written", "parent"),
    [
        ("ClusterQueue/gpus", "ClusterQueue/gpus"),
        ({"name": "lab"}, "Queue/lab"),
        ({"kind": "Cohort", "name": "lab"}, "Cohort/lab"),
        ({"kind": "LocalQueue", "namespace": "vision", "name": "a"}, "LocalQueue/vision/a"),
    ],
)
def test_a_parent_is_a_name_or_a_kind_and_a_name(written, parent):
    assert queue(parent=written).parent == parent


def test_namespaces_may_be_a_label_selector():
    selector = queue(namespaces={"matchLabels": {"team": "a"}}).namespace_selector
    assert selector == Selector((Requirement("team", "In", ("a",)),))


def test_flavors_of_the_same_resources_are_one_group_in_the_order_written():
    groups = queue(quota=[gpus("spot"), {"flavor": "any", "nominal": {"cpu": "1.5"}}, gpus("flex")]).resource_groups
    assert [[each.flavor for each in group.flavors] for group in groups] == [["spot", "flex"], ["any"]]
    assert groups[1].flavors[0].quotas == (Quota("cpu", 1500),)


def test_a_route_spells_out_its_short_names():
    rule = {
        "namespaces": ["vision"],
        "labels": {"preemptible": False, "moorage.dev/priority": "high"},
        "nodes": "Multiple",
        "queues": ["LocalQueue/own", "shared", "LocalQueue/speech/lent"],
        "priorityClass": "urgent",
    }
    assert read(native("Route", defaults={"spend": "low"}, rules=[rule])).config.routes == (
        Route(
            "team",
            rules=(
                RouteRule(
                    ("vision",),
                    {"moorage.dev/preemptible": "false", "moorage.dev/priority": "high"},
                    Span.MULTI_NODE,
                    ("own", "Queue/shared", "LocalQueue/speech/lent"),
                    "WorkloadPriorityClass/urgent",
                ),
            ),
            defaults={"moorage.dev/spend": "low"},
        ),
    )


@pytest.mark.parametrize(
    ("manifest", "line", "cause"),
    [
        (native("Queue", qouta=[]), "qouta: []", 'Did you mean "quota"?'),
        (native("Queue", parent="Team/a"), "parent: Team/a", "Cohort/NAME"),
        (native("Queue", parent={"kind": "LocalQueue", "name": "a"}), "parent:", "missing"),
        (native("Queue", namespaces=[]), "namespaces: []", "remove it to allow all"),
        (native("Queue", namespaces="vision"), "namespaces: vision", "must be a list"),
        (native("Queue", sharing="usage"), "sharing: usage", 'Did you mean "Usage"?'),
        (native("Queue", ordering="StrictFIFO"), "ordering: StrictFIFO", "only to a queue with quota"),
        (native("Queue", quota=[gpus(borrowingLimit=4)]), f"{GPU}: 4", "without a cohort or parent"),
        (native("Queue", quota=[gpus(), gpus()]), "quota:", "listed twice"),
        (native("Queue", quota=[{"flavor": "a"}]), "- flavor: a", "missing"),
        (native("Queue", quota=[gpus() | {"lendingLimit": {"cpu": 1}}]), "cpu: 1", "nominal does not list"),
        (native("Queue", quota=[gpus(), {"flavor": "b", "nominal": {GPU: 1, "cpu": 1}}]), "nominal:", "same resources"),
        (native("Queue", preemption={"maxBorrowingVictim": 5}), "maxBorrowingVictim: 5", "whileBorrowing"),
        (native("Queue", preemption={"whileBorrowing": True}), "whileBorrowing: true", "needs reclaim"),
        (native("Route"), "spec: {}", "missing"),
        (route(queues=["a", "Queue/a"]), "- queues:", "listed twice"),
        (route(nodes="single"), "- nodes: single", 'Did you mean "Single"?'),
        (route(labels={"spend": "medium"}), "spend: medium", "low, high"),
        (route(labels={"example.com/team": "a"}), "example.com/team: a", "not a label that a route sees"),
        (route(priorityClass="Class/a"), "- priorityClass: Class/a", "WorkloadPriorityClass/NAME"),
    ],
)
def test_a_bad_spec_is_refused_at_its_line(manifest, line, cause):
    error = refusal(read, manifest)
    assert line_at(error) == line
    assert cause in error.message
