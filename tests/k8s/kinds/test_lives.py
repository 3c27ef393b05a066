"""The whole life of each kind's example, on a real API server."""

import asyncio
from functools import partial

import pytest

from moorage.model.workload import StopCause, WaitCause
from moorage.model.workload import WorkloadState as State
from tests.k8s import operators
from tests.k8s.kinds import labs
from tests.k8s.operators import KUBEFLOW, LWS
from tests.support.k8s_objects import GPU, get, job
from tests.support.scene import INDEX, RANK, urgent
from tests.support.system import eventually

pytestmark = pytest.mark.slow

# The labels by which controllers number their pods, most significant first.
ORDER = (
    f"{KUBEFLOW}replica-type",
    f"{KUBEFLOW}replica-index",
    "ray.io/worker-group-replica-index",
    "ray.io/replica-host-index",
    f"{LWS}worker-index",
    "example.com/index",
    INDEX,
)
NEVER_END = ("RayCluster", "RayService", "LeaderWorkerSet")
WITH_A_LATE_POD = {"RayJob": 6, "MPIJob": 5, "SparkApplication": 5}
OURS = "job-name!=urgent"


@pytest.fixture(scope="module")
def cluster(shared_plane):
    with shared_plane.lent(labs.with_every_kind) as control_plane:
        yield control_plane


def has_gpus(pod):
    return GPU in pod["spec"]["containers"][0].get("resources", {}).get("limits", {})


def place_in_order(pod):
    return [pod["metadata"]["labels"].get(key, "") for key in ORDER]


async def workers(scene):
    return sorted(filter(has_gpus, await scene.bound(OURS)), key=place_in_order)


async def whole(scene, name, kind):
    """Waits until every pod runs, and checks that each worker is on the node of its rank."""
    count = WITH_A_LATE_POD.get(kind, 5 if kind.startswith("Ray") else 4)

    async def phases():
        return [pod["status"]["phase"] for pod in await scene.bound(OURS)]

    await scene.becomes(phases, ["Running"] * count)
    status = await scene.until(name, lambda now: now.state is State.RUNNING and not now.short_at_ms)
    pods = await workers(scene)
    if kind == "SparkApplication":
        pods.sort(key=lambda pod: pod["metadata"]["annotations"][RANK])
    planned = [each for given in status.assignments if GPU in given.flavors for each in given.nodes]
    assert [pod["spec"]["nodeName"] for pod in pods] == planned
    return status


@pytest.mark.parametrize("kind", [each for each in operators.CONTROLLERS if each != "JobSet"])
async def test_it_waits_whole_starts_in_order_returns_is_repaired_finishes_and_is_deleted(cluster, database_url, kind):
    item = labs.example(kind)
    name = item["metadata"]["name"] + ("-0" if kind == "LeaderWorkerSet" else "")
    async with labs.scene_with(cluster, database_url, kind) as scene:
        await scene.add_nodes("n1", "n2", "n3", labs.CPU_NODE)
        await asyncio.to_thread(operators.once_accepted, cluster, item)
        await scene.waits(name, WaitCause.NEVER_FITS)
        assert await scene.bound() == []

        await scene.add_nodes("n4", "n5")
        assert (await whole(scene, name, kind)).attempt == 1

        await scene.apply(urgent(job("urgent", pods=2)))
        await scene.runs("urgent")
        assert ((await scene.status(name)).stop.cause, await scene.bound(OURS)) == (StopCause.PREEMPTED, [])
        await scene.end_pods("job-name=urgent")
        await scene.reaches("urgent", State.SUCCEEDED)
        assert (await whole(scene, name, kind)).attempt == 2

        lost = (await workers(scene))[-1]
        await scene.kubectl("delete", "node", lost["spec"]["nodeName"])
        await scene.kubectl(
            "delete", "pod", lost["metadata"]["name"], "--force", "--grace-period=0", "--ignore-not-found"
        )
        await scene.until(name, lambda now: now.repairs)
        assert (await whole(scene, name, kind)).attempt == 2

        if kind not in NEVER_END:
            await finish(scene, kind)
            await scene.reaches(name, State.SUCCEEDED)
            await scene.kubectl("delete", kind, name)
            await scene.becomes(partial(names_of_pods, scene), [])
            await scene.apply(item)
            await whole(scene, name, kind)
        await scene.kubectl("delete", kind, item["metadata"]["name"])
        await scene.reaches(name, State.CANCELLED)
        assert (await scene.bound(), await scene.charged()) == ([], 0)
        await eventually(lambda: not any(f"{kind.lower()}-" in each for each in names_of_workloads(cluster)))


def names_of_workloads(cluster):
    return [each["metadata"]["name"] for each in get(cluster, "workloads")["items"]]


async def names_of_pods(scene):
    return [each["metadata"]["name"] for each in (await scene.get("pods", "-l", OURS))["items"]]


async def finish(scene, kind):
    """Those with a late pod end with their launcher, submitter or driver."""
    chosen = {"MPIJob": "job-name", "RayJob": "job-name", "SparkApplication": "kueue.x-k8s.io/podset=driver"}
    await scene.end_pods(chosen.get(kind, OURS))
