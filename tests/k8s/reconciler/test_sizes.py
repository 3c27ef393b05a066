"""Arrays, elastic gangs and owners' resizes on a real API server."""

import asyncio

import pytest

from moorage.manifests import keys
from moorage.model.workload import WorkloadState as State
from tests.k8s import operators
from tests.k8s.kinds import labs
from tests.support.k8s_objects import GPU, job
from tests.support.scene import INDEX, named, scene_on, urgent, with_pod_spec
from tests.support.system import eventually

pytestmark = pytest.mark.slow
QUICK = named("moorage.dev/v1alpha1", "Settings", "default", spec={"resizeInterval": "1s"})


@pytest.fixture(scope="module")
def cluster(shared_plane):
    with shared_plane.lent(labs.with_every_kind) as control_plane:
        yield control_plane


def marked(manifest, marks):
    manifest["metadata"]["annotations"] = marks
    return manifest


async def uids(scene, count, selector=""):
    async def bound():
        pods = await scene.bound(selector)
        return len(pods) == count and {each["metadata"]["uid"] for each in pods}

    return await eventually(bound)


async def test_an_array_runs_every_task_once_on_the_gpus_that_there_are(cluster, database_url):
    async with scene_on(cluster, database_url) as scene:
        await scene.add_nodes("n1")
        await scene.apply(marked(job("sweep", 9, 2, run_s=1), {keys.MIN_PODS: "1"}))
        assert (await scene.reaches("sweep", State.SUCCEEDED)).attempt == 1
        assert sorted(int(pod["metadata"]["annotations"][INDEX]) for pod in await scene.pods("sweep")) == [*range(9)]
        assert max(each.gpus for each in await scene.intervals()) == 8


@pytest.mark.parametrize("restart_policy", ["Never", "OnFailure"])
async def test_an_elastic_gang_shrinks_with_no_retry_spent_and_grows_back(cluster, database_url, restart_policy):
    wide = marked(with_pod_spec(job("wide", 4), restartPolicy=restart_policy), {keys.MIN_PODS: "2"})
    async with scene_on(cluster, database_url) as scene:
        await scene.add_nodes("n1", "n2", "n3")
        await scene.apply(QUICK, wide)
        before = await uids(scene, 3)
        await scene.apply(urgent(job("other", 1)))
        await scene.runs("other")
        kept = await uids(scene, 2, "job-name=wide")
        await scene.event("wide", "Resized")
        await scene.kubectl("delete", "job", "other")
        await scene.add_nodes("n4")
        assert kept < before and kept < await uids(scene, 4, "job-name=wide")
        for pod in await scene.bound():
            assert pod["metadata"]["annotations"][INDEX] == pod["metadata"]["annotations"]["moorage.dev/rank"]
        assert not (await scene.get("job", "wide"))["status"].get("failed")
        await scene.end_pods("job-name=wide")
        assert (await scene.reaches("wide", State.SUCCEEDED)).attempt == 1


async def test_an_owners_resize_restarts_no_pod_and_gives_quota_back(cluster, database_url):
    async with scene_on(cluster, database_url) as scene:
        await scene.add_nodes("n1", "n2")
        await scene.apply(marked(job("sweep", 8, 1, completions=100), {keys.ELASTIC_JOB: "true"}))
        before = await uids(scene, 8)
        await scene.patch("job", "sweep", {"spec": {"parallelism": 12}})
        assert before < (more := await uids(scene, 12))
        await scene.patch("job", "sweep", {"spec": {"parallelism": 3}})
        await scene.becomes(scene.charged, 3)
        assert await uids(scene, 3) < more
        assert (await scene.runs("sweep")).attempt == 1
        await scene.patch("job", "sweep", {"spec": {"parallelism": 0}})
        await scene.becomes(scene.charged, 0)
        await scene.patch("job", "sweep", {"spec": {"parallelism": 2}})
        await uids(scene, 2)


async def test_partial_admission_writes_the_size_and_a_stop_puts_it_back(cluster, database_url):
    async def sizes():
        spec = (await scene.get("job", "part"))["spec"]
        return spec["parallelism"], spec["completions"]

    async with scene_on(cluster, database_url) as scene:
        await scene.add_nodes("n1", "n2", "n3")
        await scene.apply(marked(job("part", 8), {keys.MIN_PARALLELISM: "2", keys.COMPLETIONS_EQUAL: "true"}))
        assert ((await scene.runs("part")).size, await sizes()) == (3, (3, 3))
        await scene.patch("job", "part", {"spec": {"parallelism": 8, "completions": 8}})
        await scene.becomes(sizes, (3, 3))
        await scene.apply(urgent(job("other", 3)))
        await scene.runs("other")
        assert await sizes() == (8, 8)
        await scene.add_nodes("n4", "n5")
        assert ((await scene.reaches("part", State.RUNNING, 2)).size, await sizes()) == (2, (2, 2))


@pytest.mark.parametrize("kind", ["RayCluster", "RayJob"])
async def test_rays_autoscaler_takes_a_worker_group_from_none_to_some_and_back(cluster, database_url, kind):
    async def scale(replicas):
        [made] = (await scene.get("rayclusters"))["items"]
        change = f'[{{"op": "replace", "path": "/spec/workerGroupSpecs/0/replicas", "value": {replicas}}}]'
        await scene.kubectl("patch", "raycluster", made["metadata"]["name"], "--type=json", "-p", change)
        await scene.becomes(scene.charged, 16 * replicas)
        return await uids(scene, len(fixed) + 2 * replicas)

    item = marked(labs.example(kind), {keys.ELASTIC_JOB: "true"})
    spec = item["spec"].get("rayClusterSpec", item["spec"])
    spec["enableInTreeAutoscaling"] = True
    spec["workerGroupSpecs"][0] |= {"replicas": 0, "minReplicas": 0}
    async with labs.scene_with(cluster, database_url, kind) as scene:
        await scene.add_nodes(labs.CPU_NODE, "n1", "n2", "n3", "n4")
        await asyncio.to_thread(operators.once_accepted, cluster, item)
        await scene.runs(item["metadata"]["name"])
        fixed = await uids(scene, 1 + (kind == "RayJob"))
        assert fixed < await scale(1) < await scale(2)
        assert await scale(0) == fixed
        assert (await scene.runs(item["metadata"]["name"])).attempt == 1


async def test_an_elastic_pytorchjob_keeps_its_master_and_gives_up_workers(cluster, database_url):
    item = marked(labs.example("PyTorchJob"), {keys.MIN_PODS: "2"})
    item["spec"]["elasticPolicy"] = {"minReplicas": 2, "maxReplicas": 4}
    item["spec"]["pytorchReplicaSpecs"]["Worker"]["restartPolicy"] = "OnFailure"
    async with labs.scene_with(cluster, database_url, "PyTorchJob") as scene:
        await scene.add_nodes("n1", "n2", "n3")
        await asyncio.to_thread(operators.once_accepted, cluster, item)
        before = await uids(scene, 3)
        await scene.apply(job("other", 1))
        await scene.runs("other")
        assert len(before & await uids(scene, 3)) == 2
        status = await scene.runs(item["metadata"]["name"])
        assert (status.attempt, status.size) == (1, 2)


async def test_an_array_holds_no_gpus_for_pods_that_its_resource_quota_refuses(cluster, database_url):
    async with scene_on(cluster, database_url) as scene:
        await scene.add_nodes("n1")
        await scene.apply(named("v1", "ResourceQuota", "gpus", spec={"hard": {f"requests.{GPU}": "3"}}))
        await scene.kubectl("wait", "resourcequota/gpus", "--for=jsonpath={.status.used}")
        await scene.apply(marked(job("sweep", 8, 1), {keys.MIN_PODS: "1"}))
        await uids(scene, 3)
        await scene.becomes(scene.charged, 3)
        assert (await scene.runs("sweep")).attempt == 1
