"""What a real kubelet that rejects every pod costs."""

import pytest

from moorage_sandbox.real.cluster import RealCluster
from tests.nodes.scheduling import job, wait_until
from tests.support.commands import succeed
from tests.support.job_manifests import create


@pytest.fixture(scope="module")
def real_cluster(tmp_path_factory):
    """One burst of Jobs can fill a node with far more pods than it may cost."""
    with RealCluster(tmp_path_factory.mktemp("real-cluster"), nodes=2, gpus_per_node=8) as cluster:
        yield cluster


@pytest.mark.timeout(600)
def test_a_node_that_fails_every_pod_costs_at_most_three_and_no_job_its_only_try(real_cluster, moorage, record):
    server, client = moorage
    broken = real_cluster.node_names[0]

    def pods_sent_to_it():
        return [pod["metadata"]["name"] for pod in record.latest() if pod["spec"].get("nodeName") == broken]

    def run_jobs(prefix, count, gpus):
        jobs = (job(f"{prefix}-{number}", gpus=gpus, run_s=2) for number in range(count))
        wait_until(client, create(real_cluster, *jobs), "SUCCEEDED")

    real_cluster.fail_allocations(broken)
    run_jobs("beside", 24, gpus=1)
    assert len(pods_sent_to_it()) == 3
    assert sorted(record.rejections()) == sorted(pods_sent_to_it())
    assert [each.node.name for each in client.nodes() if each.health and each.health.quarantined_until_ms] == [broken]
    assert "quarantined" in succeed("describe", "node", broken, "--server", server).lower()

    real_cluster.restore(broken)
    succeed("unquarantine", broken, "--server", server)
    run_jobs("after", 2, gpus=8)
    assert len(pods_sent_to_it()) > len(record.rejections())
