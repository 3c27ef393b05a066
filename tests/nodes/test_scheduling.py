"""What real kubelets make of Moorage's binds: under churn, and beside a broken node."""

import json
from datetime import datetime

import pytest

from tests.nodes.pods import GPU
from tests.nodes.scheduling import job, moorage_on, recording_pods
from tests.support.commands import succeed
from tests.support.job_manifests import create, items
from tests.support.waiting import eventually

PATIENCE_S = 300
SLOW_EXIT_S = 6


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


def wait_until(client, names, state):
    def reached():
        states = {each.spec.name: each.status.state.name for each in client.workloads()}
        assert "FAILED" not in [states.get(name) for name in names], states
        return all(states.get(name) == state for name in names)

    eventually(reached, PATIENCE_S, every_s=1)


def short_job(number, node_cores):
    """Most take one GPU. Some take a whole node's, and some so much CPU that two cannot share a node."""
    limits = {GPU: 2 if number % 10 == 0 else 1} | ({"cpu": f"{node_cores * 600}m"} if number % 4 == 0 else {})
    return job(f"short-{number}", urgent=True, run_s=0, main={"resources": {"limits": limits}})


def seconds_to_exit(record):
    """From each deleted pod's SIGTERM to its exit."""
    told, exited = {}, {}
    for pod in record.versions():
        metadata = pod["metadata"]
        if "deletionTimestamp" in metadata:
            deadline = datetime.fromisoformat(metadata["deletionTimestamp"]).timestamp()
            told.setdefault(metadata["uid"], deadline - metadata["deletionGracePeriodSeconds"])
        if pod["status"]["phase"] == "Failed":
            state = pod["status"]["containerStatuses"][0]["state"]
            exited[metadata["uid"]] = datetime.fromisoformat(state["terminated"]["finishedAt"]).timestamp()
    return [exited[uid] - told[uid] for uid in exited]


@pytest.mark.timeout(900)
def test_no_kubelet_rejects_a_pod_in_a_churn_of_200_jobs_with_victims_that_are_slow_to_exit(
    real_cluster, moorage, record
):
    _, client = moorage
    cores = int(items(real_cluster, "nodes")[0]["status"]["allocatable"]["cpu"])
    slow = {"stop_s": SLOW_EXIT_S, "terminationGracePeriodSeconds": 2 * SLOW_EXIT_S}
    victims = create(real_cluster, *(job(f"victim-{number}", gpus=2, **slow) for number in range(4)))
    for first in (0, 100):
        wait_until(client, victims, "RUNNING")
        jobs = [short_job(number, cores) for number in range(first, first + 100)]
        wait_until(client, create(real_cluster, *jobs), "SUCCEEDED")

    assert record.rejections() == {}
    assert sum(pod["status"]["phase"] == "Succeeded" for pod in record.latest()) == 200
    assert sum(seconds >= SLOW_EXIT_S - 1 for seconds in seconds_to_exit(record)) >= 8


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
    assert 1 <= len(pods_sent_to_it()) <= 3
    assert sorted(record.rejections()) == sorted(pods_sent_to_it())
    assert [each.node.name for each in client.nodes() if each.health and each.health.quarantined_until_ms] == [broken]
    assert "quarantined" in succeed("describe", "node", broken, "--server", server).lower()

    real_cluster.restore(broken)
    succeed("unquarantine", broken, "--server", server)
    run_jobs("after", 4, gpus=2)
    assert len(pods_sent_to_it()) > len(record.rejections())
