"""What real kubelets make of Moorage's binds under churn."""

from datetime import datetime

import pytest

from tests.nodes.pods import GPU
from tests.nodes.scheduling import job, wait_until
from tests.support.job_manifests import create, items

SLOW_EXIT_S = 6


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
