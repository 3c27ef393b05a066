"""The pretend kubelets' arithmetic, and the pretend fleet."""

from collections import Counter

import pytest

from moorage_sandbox.fit import amounts, pod_size, rejection
from moorage_sandbox.nodes import gke_nodes


def cpus(amount, **fields):
    return {"resources": {"requests": {"cpu": amount}}, **fields}


@pytest.mark.parametrize(
    ("resource", "text", "amount"),
    [
        ("cpu", "250m", 250),
        ("cpu", "100u", 1),
        ("cpu", "2", 2000),
        ("memory", "3Gi", 3 << 30),
        ("memory", "2E", 2 * 10**18),
        ("memory", "12e6", 12_000_000),
    ],
)
def test_quantities_become_integers(resource, text, amount):
    assert amounts({resource: text}) == {resource: amount}


@pytest.mark.parametrize(
    ("spec", "millicores"),
    [
        ({}, 3000),
        ({"initContainers": [cpus("5")]}, 5000),
        ({"initContainers": [cpus("1", restartPolicy="Always")]}, 4000),
        ({"initContainers": [cpus("1", restartPolicy="Always"), cpus("5")]}, 6000),
        ({"initContainers": [cpus("5"), cpus("1", restartPolicy="Always")]}, 5000),
        (cpus("8", overhead={"cpu": "100m"}), 8100),
    ],
)
def test_a_pod_is_as_large_as_its_busiest_moment(spec, millicores):
    assert pod_size({"containers": [cpus("1"), cpus("2")], **spec}) == {"pods": 1, "cpu": millicores}


def test_a_pod_that_asks_for_nothing_still_needs_a_slot():
    size = pod_size({"containers": [{}]})
    assert rejection(size, Counter(pods=109), Counter(pods=110)) is None
    assert rejection(size, Counter(pods=110), Counter(pods=110))["reason"] == "OutOfpods"


def test_each_count_of_a_fleet_is_per_parent():
    labels = [node["metadata"]["labels"] for node in gke_nodes(2, 3, 4, nodes_per_host=2)]
    levels = [f"cloud.google.com/gce-topology-{level}" for level in ("block", "subblock", "host")]
    counts = [len({node[level] for node in labels}) for level in [*levels, "kubernetes.io/hostname"]]
    assert counts == [2, 6, 24, 48]
