"""GPU utilisation, from an exporter by way of a real Prometheus to the ledger and to an eviction."""

import pytest
from prometheus_client import REGISTRY

from moorage.model.workload import StopCause
from moorage.model.workload import WorkloadState as State
from moorage.v1 import ledger_pb2, ledger_pb2_grpc
from moorage_sandbox.nodes import gke_nodes
from tests.support.gpu_metrics import gpu_exporter, prometheus_of
from tests.support.k8s_objects import apply, delete_all, job, kueue, queues
from tests.support.system import System, eventually

pytestmark = pytest.mark.slow

# What DCGM reports when it has no reading.
BLANK = 0x7FFFFFF0


@pytest.fixture(scope="module")
def exporter():
    with gpu_exporter() as server:
        yield server


@pytest.fixture(scope="module")
def prometheus(exporter, tmp_path_factory):
    with prometheus_of(exporter, tmp_path_factory.mktemp("prometheus")) as url:
        yield url


@pytest.fixture(scope="module")
def cluster(installed_plane):
    installed_plane.add_nodes(gke_nodes(1, 1, 4))
    strict = kueue("LocalQueue", "strict", {"clusterQueue": "gpus"})
    strict["metadata"]["annotations"] = {"moorage.dev/idle-after": "1s", "moorage.dev/idle-grace": "3s"}
    apply(installed_plane, *queues(), strict)
    yield installed_plane


@pytest.fixture(autouse=True)
def no_jobs_left(cluster):
    yield
    delete_all(cluster, "jobs,pods")


async def pod_names(system, name):
    await system.reaches(name, State.RUNNING)
    return [pod["metadata"]["name"] for pod in await system.pods(name)]


async def test_only_a_gang_whose_every_gpu_is_measured_as_idle_is_warned_and_evicted(
    prometheus, exporter, cluster, database_url
):
    # For each Job, the percentages of each of its two pods' two GPUs.
    readings = {
        "busy": ([0, 0], [0, 100]),
        "mig": ([0, 0], [0, 0]),
        "unseen": ([], []),
        "pod-missing": ([0, 0], []),
        "gpu-missing": ([0, 0], [0]),
        "blank": ([0, 0], [BLANK, "NaN"]),
    }
    async with System(cluster, database_url, prometheus=prometheus, sample_s=1) as system:
        await system.apply(*(job(name, gpus=2, queue="strict") for name in (*readings, "idle")))
        for name, percents in readings.items():
            exporter.pods["/plain"].update(zip(await pod_names(system, name), percents, strict=True))
        first, second = await pod_names(system, "idle")
        exporter.pods["/plain"][first] = exporter.pods["/renamed"][second] = [0, 0]

        assert (await system.event("idle", "Idle"))["type"] == "Warning"
        status = await system.until("idle", lambda now: now.state is State.PENDING)
        assert (status.stop.cause, status.held) == (StopCause.IDLE, True)
        assert (await system.get("job", "idle"))["spec"]["suspend"]
        for name in readings:
            status = await system.status(name)
            assert (name, status.state, status.idle_since_ms) == (name, State.RUNNING, 0)


async def test_the_ledger_has_the_share_of_gpu_time_that_was_busy(prometheus, exporter, cluster, database_url):
    async with System(cluster, database_url, prometheus=f"{prometheus}/", sample_s=1) as system:
        await system.apply(job("train", pods=1, gpus=2))
        [pod] = await pod_names(system, "train")
        exporter.pods["/renamed"][pod] = [100, 50]

        async def measured():
            response = await ledger_pb2_grpc.LedgerStub(system._channel).GetUsage(ledger_pb2.GetUsageRequest())
            return [each for each in response.usage if each.measured_gpu_ms]

        [usage] = await eventually(measured)
    assert usage.busy_gpu_ms / usage.measured_gpu_ms == pytest.approx(0.75, abs=0.01)


async def test_a_prometheus_that_gives_no_answer_is_logged_once_and_evicts_nothing(
    prometheus, cluster, database_url, caplog
):
    def failed():
        return REGISTRY.get_sample_value("moorage_k8s_samples_failed_total")

    async with System(cluster, database_url, prometheus=f"{prometheus}/wrong", sample_s=0.2) as system:
        await system.apply(job("train", queue="strict"))
        await system.reaches("train", State.RUNNING)
        before = failed()
        await eventually(lambda: failed() > before + 5)
        assert (await system.status("train")).idle_since_ms == 0
    assert caplog.text.count("Prometheus gives no GPU utilisation") == 1
