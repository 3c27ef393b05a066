"""Tests on real kubelets. `make test-nodes` runs them, and `make test` leaves them out."""

import pytest

from moorage_sandbox.real.cluster import RealCluster


@pytest.fixture(scope="module")
def real_cluster(tmp_path_factory):
    """Four nodes of two GPUs, shared by the tests of one file."""
    with RealCluster(tmp_path_factory.mktemp("real-cluster")) as cluster:
        yield cluster
