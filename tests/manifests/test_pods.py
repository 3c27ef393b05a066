"""Quantities, and what a pod takes from its node."""

import pytest

from moorage.manifests.parsing.fields import Field
from moorage.manifests.pods import pod_requests, ports_from
from moorage.model.fleet import GPU
from tests.manifests.inputs import container, refusal


def asked(resource, amount):
    return pod_requests({"containers": [container({resource: amount})]})


@pytest.mark.parametrize(
    ("resource", "written", "amount"),
    [
        ("memory", "1.5Gi", 1_610_612_736),
        ("memory", "1G", 1_000_000_000),
        ("memory", "12e6", 12_000_000),
        ("memory", "1500m", 2),
        ("memory", "1Pi", 2**50),
        ("cpu", 0.1, 100),
        ("cpu", "100m", 100),
        ("cpu", ".5", 500),
        ("cpu", "1n", 1),
        ("cpu", 224, 224_000),
        (GPU, "8000m", 8),
    ],
)
def test_a_quantity_is_exact_and_rounds_up(resource, written, amount):
    assert asked(resource, written) == {resource: amount}


@pytest.mark.parametrize(
    ("resource", "written", "cause"),
    [
        (GPU, -8, "negative"),
        (GPU, 0.5, "not a whole number"),
        ("cpu", "1e16", "above the limit"),
        ("cpu", "1e999", "above the limit"),
        ("memory", "5E", "above the limit of 1Pi"),
        ("memory", "1e999999999", "not a quantity"),
        ("memory", "64GB", "not a quantity"),
        ("memory", "1,5Gi", "not a quantity"),
        ("cpu", True, "not a quantity"),
        ("cpu", float("inf"), "not a quantity"),
        ("cpu", [1], "must be a quantity"),
        ("cpu", None, "missing"),
    ],
)
def test_a_bad_quantity_is_refused_with_its_field(resource, written, cause):
    error = refusal(asked, resource, written)
    assert cause in error.message
    assert error.field.startswith("spec.containers[0].resources.requests")
    assert resource in error.field


def test_asking_for_none_of_a_resource_is_not_asking():
    assert asked("example.com/widget", 0) == {}


def test_an_init_container_runs_beside_the_sidecars_listed_before_it():
    sidecar, setup = container({"cpu": 1}, restartPolicy="Always"), container({"cpu": 6})
    spec = {"containers": [container({"cpu": 4})], "overhead": {"cpu": "250m"}}
    assert pod_requests(spec | {"initContainers": [sidecar, setup]}) == {"cpu": 7250}
    assert pod_requests(spec | {"initContainers": [setup, sidecar]}) == {"cpu": 6250}
    assert pod_requests(spec | {"initContainers": [sidecar]}) == {"cpu": 5250}


def test_a_limit_stands_in_only_for_a_missing_request():
    resources = {"requests": {"cpu": 1, "memory": 0}, "limits": {"cpu": 4, "memory": "1Gi", GPU: 4}}
    assert pod_requests({"containers": [container(resources=resources)] * 2}) == {"cpu": 2000, GPU: 8}


def test_a_pods_own_resources_replace_its_containers():
    spec = {"containers": [container({"cpu": 1, GPU: 8})]}
    assert pod_requests(spec | {"resources": {"requests": {"cpu": 3}}}) == {"cpu": 3000, GPU: 8}
    assert pod_requests(spec | {"resources": {"limits": {"cpu": 3, "memory": 5}}}) == {"cpu": 1000, "memory": 5, GPU: 8}


def test_host_ports_are_those_of_lasting_containers():
    ports = [{"containerPort": 80}, {"containerPort": 53, "hostPort": 53, "protocol": "UDP", "hostIP": "10.0.0.1"}]
    sidecar = container(ports=[{"hostPort": 9000, "hostIP": "0.0.0.0"}], restartPolicy="Always")
    spec = {"containers": [container(ports=ports)], "initContainers": [sidecar, container(ports=[{"hostPort": 1}])]}
    assert ports_from(Field(spec)) == ("TCP/9000", "UDP/53/10.0.0.1")
    assert ports_from(Field(spec | {"hostNetwork": True})) == ("TCP/80", "TCP/9000", "UDP/53/10.0.0.1")
