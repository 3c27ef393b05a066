"""What sets Ray, Kubeflow and LeaderWorkerSet apart from a Job, on a real API server."""

import asyncio
from functools import partial

import pytest

from moorage.manifests import keys
from moorage.model.errors import MoorageError
from moorage.model.workload import StopCause, WaitCause
from moorage.model.workload import WorkloadState as State
from tests.k8s import operators
from tests.k8s.kinds import labs
from tests.k8s.operators import KUBEFLOW, LWS
from tests.support.k8s_objects import GPU, QUEUE_NAME, apply, job, kueue, pod
from tests.support.scene import node, urgent
from tests.support.system import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(shared_plane):
    with shared_plane.lent(labs.with_every_kind) as control_plane:
        yield control_plane


def in_blocks(*sizes):
    return [node(f"{block}{n}", block) for block, size in zip("ab", sizes, strict=True) for n in range(size)]


async def create(scene, *items):
    await asyncio.to_thread(operators.once_accepted, scene.cluster, *items)


async def blocks(scene, selector):
    return {name[0] for name in await scene.nodes_of(selector)}


async def active_cluster(scene, name):
    return (await scene.get("rayservice", name))["status"]["activeServiceStatus"]["rayClusterName"]


async def count(scene, selector=""):
    return len(await scene.bound(selector))


def test_a_rayjob_that_cannot_be_suspended_is_refused_with_the_remedy_unless_it_has_no_queue(cluster):
    item = labs.example("RayJob")
    item["spec"]["shutdownAfterJobFinishes"] = False
    operators.once_accepted(cluster, labs.example("RayJob"), flags=["--dry-run=server"])
    with pytest.raises(MoorageError, match=r"spec\.shutdownAfterJobFinishes must be true"):
        apply(cluster, item)
    del item["metadata"]["labels"]
    assert "suspend" not in apply(cluster, item, flags=["--dry-run=server", "-o", "yaml"])


async def test_a_label_on_one_pod_template_or_a_default_queue_makes_the_whole_object_wait(cluster, database_url):
    labelled, plain = labs.example("PyTorchJob"), labs.example("PyTorchJob")
    labelled["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["metadata"]["labels"] = {QUEUE_NAME: "team"}
    labelled["metadata"], plain["metadata"] = {"name": "labelled"}, {"name": "plain"}
    default = kueue("LocalQueue", "default", {"clusterQueue": "gpus"})
    async with labs.scene_with(cluster, database_url, "PyTorchJob") as scene:
        await scene.add_nodes("n1", "n2")
        await create(scene, labelled, default)
        try:
            await labs.once_claimed(scene, plain)
        finally:
            await scene.kubectl("delete", "localqueue", "default")
        await scene.waits("labelled", WaitCause.NEVER_FITS)
        await scene.until("plain", lambda now: now.wait)
        await scene.patch("pytorchjob", "labelled", {"spec": {"runPolicy": {"suspend": False}}})
        assert (await scene.get("pytorchjob", "labelled"))["spec"]["runPolicy"]["suspend"]
        assert (await scene.get("pods"))["items"] == []


async def test_workers_that_outlive_their_job_are_charged_reported_and_can_be_preempted(cluster, database_url):
    item = labs.example("PyTorchJob")
    name = item["metadata"]["name"]
    item["spec"].pop("runPolicy", None)
    async with labs.scene_with(cluster, database_url, "PyTorchJob") as scene:
        await scene.add_nodes("n1", "n2", "n3", "n4")
        await create(scene, item)
        await scene.runs(name)
        await scene.end_pods(f"{KUBEFLOW}replica-type=master")
        assert f"{name}-worker-0" in (await scene.event(name, "PodsOutliveOwner"))["message"]
        await scene.becomes(scene.charged, 24)

        await scene.apply(urgent(job("urgent", pods=4)))
        await scene.runs("urgent")
        await scene.reaches(name, State.SUCCEEDED)
        assert await count(scene) == 4


async def test_applying_the_manifest_again_restarts_nothing_and_lost_pods_still_return(cluster, database_url):
    item = labs.example("RayCluster")
    async with labs.scene_with(cluster, database_url, "RayCluster") as scene:
        await scene.add_nodes("n1", "n2", "n3", "n4", labs.CPU_NODE)
        await create(scene, item)
        await scene.runs(item["metadata"]["name"])
        before = {each["metadata"]["uid"] for each in await scene.bound()}
        await scene.apply(item)
        lost = (await scene.bound("ray.io/replica-host-index"))[0]["metadata"]
        await scene.kubectl("delete", "pod", lost["name"])

        async def new_pods():
            return [len(now := {each["metadata"]["uid"] for each in await scene.bound()}), len(now - before)]

        await scene.becomes(new_pods, [5, 2])
        assert ((await scene.runs(item["metadata"]["name"])).attempt, await scene.charged()) == (1, 32)


async def test_each_job_of_an_exclusive_jobset_has_a_block_and_the_next_waits_beside_free_nodes(cluster, database_url):
    first, second = labs.example("JobSet"), labs.example("JobSet")
    second["metadata"]["name"] = "second"
    async with labs.scene_with(cluster, database_url, "JobSet") as scene:
        await scene.add_nodes(*in_blocks(4, 4))
        await create(scene, first)
        await scene.runs("slices")
        found = [await blocks(scene, f"job-name=slices-slice-{index}") for index in (0, 1)]
        assert sorted(map(sorted, found)) == [["a"], ["b"]]
        await scene.apply(second)
        await scene.until("second", lambda now: now.wait and "exclusive" in now.wait.message)
        await scene.kubectl("delete", "jobset", "slices")
        await scene.runs("second")


async def test_a_leaderworkerset_scales_and_rolls_group_by_group(cluster, database_url):
    item = labs.example("LeaderWorkerSet")
    item["spec"]["leaderWorkerTemplate"]["size"] = 2
    async with labs.scene_with(cluster, database_url, "LeaderWorkerSet") as scene:
        await scene.add_nodes(*in_blocks(4, 2))
        await create(scene, item)
        await scene.runs("serve-0")
        await scene.patch("leaderworkerset", "serve", {"spec": {"replicas": 3}})
        await scene.becomes(partial(count, scene), 4)
        await scene.patch("leaderworkerset", "serve", {"spec": {"replicas": 2}})
        await scene.runs("serve-0", "serve-1")
        await scene.reaches("serve-2", State.CANCELLED)
        assert await blocks(scene, f"{LWS}group-index=0") != await blocks(scene, f"{LWS}group-index=1")
        assert (await scene.status("serve-0")).attempt == 1

        limits = "/spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/resources/limits"
        edit = f'[{{"op": "replace", "path": "{limits}", "value": {{"{GPU}": 4}}}}]'
        await scene.kubectl("patch", "leaderworkerset", "serve", "--type=json", "-p", edit)
        async with asyncio.timeout(60):
            while (await scene.charged(), await count(scene)) != (24, 4):
                assert await count(scene) >= 2, "both groups were down at once"
                await asyncio.sleep(0.1)
        await scene.runs("serve-0", "serve-1")


async def test_a_trainer_and_its_inference_servers_start_and_are_preempted_together(cluster, database_url):
    async with labs.scene_with(cluster, database_url, "PyTorchJob") as scene:
        await scene.add_nodes("n1", "n2", "n3")
        await create(scene, *labs.documents("reinforcement-learning"))
        await scene.waits("rl", WaitCause.NEVER_FITS)
        assert await count(scene) == 0
        await scene.add_nodes("n4")
        await scene.runs("rl")
        assert await count(scene) == 4
        await scene.apply(urgent(job("urgent", pods=1)))
        await scene.runs("urgent")
        assert ((await scene.status("rl")).stop.cause, await count(scene)) == (StopCause.PREEMPTED, 1)


def test_rays_cleanup_pod_goes_to_kube_scheduler_and_its_label_frees_no_gpu_pod(cluster):
    def created(gpus):
        cleanup = pod("cleanup", gpus)
        cleanup["metadata"]["namespace"] = "lab"
        cleanup["metadata"]["labels"] |= {"ray.io/node-type": "redis-cleanup", keys.MANAGED: keys.BY_PARENT}
        return apply(cluster, cleanup, flags=["--dry-run=server", "-o", "yaml"])

    cluster.kubectl("create", "namespace", "lab")
    assert "schedulerName: default-scheduler" in created(0)
    with pytest.raises(MoorageError, match="queue"):
        created(8)


def test_the_marks_of_a_kind_take_no_pod_past_the_queue(cluster):
    forged = pod("forged", queue=None)
    forged["metadata"]["labels"] = {keys.MANAGED: keys.BY_ITSELF, "kueue.x-k8s.io/podset": "x"}
    forged["metadata"]["annotations"] = {"kueue.x-k8s.io/workload": "rayjob-x"}
    assert "schedulerName: moorage" in apply(cluster, forged, flags=["--dry-run=server", "-o", "yaml"])


def test_wrapped_work_whose_pods_alone_name_a_queue_is_refused(cluster):
    wrapped = job(queue=None)
    wrapped["spec"]["template"]["metadata"]["labels"] = {QUEUE_NAME: "team"}
    wrapper = {"apiVersion": "workload.codeflare.dev/v1beta2", "kind": "AppWrapper", "name": "w", "uid": "1"}
    wrapped["metadata"]["ownerReferences"] = [wrapper | {"controller": True}]
    with pytest.raises(MoorageError, match="Put the queue label on its AppWrapper"):
        apply(cluster, wrapped, flags=["--dry-run=server"])


async def test_a_leaderworkerset_that_was_too_large_starts_once_it_is_corrected(cluster, database_url):
    item = labs.example("LeaderWorkerSet")
    group = item["spec"]["leaderWorkerTemplate"]
    limits = group["leaderTemplate"]["spec"]["containers"][0]["resources"]["limits"]
    limits[GPU] = 16
    async with labs.scene_with(cluster, database_url, "LeaderWorkerSet") as scene:
        await scene.add_nodes("n1", "n2")
        await create(scene, item)
        await scene.waits("serve-0", WaitCause.NEVER_FITS)
        limits[GPU], group["size"] = 8, 2
        await scene.apply(item)
        await scene.runs("serve-0")
        assert (await scene.charged(), await count(scene)) == (16, 2)


async def test_an_upgrade_of_a_rayservice_starts_it_again_with_the_new_cluster(cluster, database_url):
    item = labs.example("RayService")
    name = item["metadata"]["name"]
    async with labs.scene_with(cluster, database_url, "RayService") as scene:
        await scene.add_nodes("n1", "n2", "n3", "n4", labs.CPU_NODE)
        await create(scene, item)
        await scene.runs(name)
        await eventually(lambda: active_cluster(scene, name))
        image = "/spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/image"
        edit = f'[{{"op": "replace", "path": "{image}", "value": "newer"}}]'
        await scene.kubectl("patch", "rayservice", name, "--type=json", "-p", edit)
        await scene.reaches(name, State.RUNNING, attempt=2)
        assert [each["spec"]["containers"][0]["image"] for each in await scene.bound()].count("newer") == 4
