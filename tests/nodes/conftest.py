"""Tests on real kubelets. `make test-nodes` runs them, and `make test` leaves them out."""

import json

import pytest

from moorage_sandbox.real.cluster import RealCluster
from tests.nodes.scheduling import moorage_on, recording_pods
from tests.support.job_manifests import items
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def real_cluster(tmp_path_factory):
    """Four nodes of two GPUs, shared by the tests of one file."""
    with RealCluster(tmp_path_factory.mktemp("real-cluster")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def moorage(real_cluster, tmp_path_factory):
    """The queue gives no notice and has quota to spare, so only the nodes limit what runs."""
    with moorage_on(real_cluster, tmp_path_factory.mktemp("moorage")) as running:
        changes = [
            {"op": "remove", "path": "/metadata/annotations/moorage.dev~1notice"},
            {"op": "replace", "path": "/spec/resourceGroups/0/flavors/0/resources/0/nominalQuota", "value": 1000},
        ]
        real_cluster.kubectl("patch", "clusterqueue", "training", "--type=json", "-p", json.dumps(changes))
        yield running


@pytest.fixture
def record(real_cluster, moorage, tmp_path):
    with recording_pods(real_cluster, tmp_path / "pods.json") as pods:
        yield pods
    real_cluster.kubectl("delete", "--raw", "/apis/batch/v1/namespaces/default/jobs")
    real_cluster.kubectl("delete", "--raw", "/api/v1/namespaces/default/pods")
    eventually(lambda: not items(real_cluster, "pods"))
