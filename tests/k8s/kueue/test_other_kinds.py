"""Ray, Kubeflow and StatefulSets go from Kueue to Moorage and back."""

import asyncio

import pytest

from moorage.manifests import keys
from moorage.model.workload import WaitCause
from moorage_k8s.core import label_names
from moorage_k8s.kueue.takeover import take_over
from moorage_k8s.kueue.uninstall import uninstall
from moorage_sandbox.control_plane import ControlPlane
from tests.k8s import operators
from tests.k8s.kinds import labs
from tests.k8s.kueue_state import KUEUE, MANAGED, POD_SET, TOLERATIONS, kueue_in, owner_reference
from tests.support.k8s_objects import deployment, get, job, patch
from tests.support.scene import Scene, node, with_pod_spec
from tests.support.system import eventually

pytestmark = pytest.mark.slow


def with_workload(kueue, item, name, template, count, pod_set, **marks):
    stored = kueue.create(item)
    kueue.workload(name, [owner_reference(stored) | {"controller": True}], template, count, pod_set, **marks)


def start_jax(kueue):
    item = labs.example("JAXJob")
    template = item["spec"]["jaxReplicaSpecs"]["Worker"]["template"]
    template["metadata"] = {"labels": {POD_SET: "worker"}, "annotations": {f"{KUEUE}/workload": "jaxjob-jax-1"}}
    template["spec"]["tolerations"] = TOLERATIONS
    with_workload(kueue, item, "jaxjob-jax-1", template, 4, "worker")
    kueue.set_status("jaxjob-jax-1", admitted=True)
    return item["metadata"]["name"]


def start_stateful_set(kueue):
    item, name = deployment("store", kind="StatefulSet", podManagementPolicy="Parallel"), "statefulset-store-1"
    template = item["spec"]["template"]
    template["metadata"]["labels"] |= {MANAGED: "true", f"{KUEUE}/pod-group-name": name, f"{KUEUE}/queue-name": "team"}
    template["metadata"]["annotations"] |= {
        f"{KUEUE}/pod-suspending-parent": "statefulset",
        f"{KUEUE}/pod-group-total-count": "2",
    }
    template["spec"]["tolerations"] = TOLERATIONS
    with_workload(kueue, item, name, template, 2, "main")
    kueue.set_status(name, admitted=True)


def queue_rayjob(kueue):
    item = labs.example("RayJob")
    item["spec"]["suspend"] = True
    with_workload(
        kueue, item, "rayjob-ray-job-1", item["spec"]["rayClusterSpec"]["headGroupSpec"]["template"], 1, "head"
    )


async def test_running_work_keeps_its_pods_both_ways_and_waiting_work_starts_whole(tmp_path, database_url):
    with ControlPlane(tmp_path / "cluster", scheduler=True) as cluster, kueue_in(cluster, tmp_path) as kueue:
        operators.define(cluster, "JAXJob", "RayJob", "RayCluster")
        cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
        cluster.add_nodes([labs.CPU_NODE, *(node(f"n{number}") for number in range(6))])
        jax = start_jax(kueue)
        start_stateful_set(kueue)
        queue_rayjob(kueue)
        async with labs.controllers(cluster, "JAXJob"), labs.controllers(cluster, "RayJob"):
            await eventually(lambda: len(kueue.running()) == 6)
            running = kueue.running()
            await take_over(cluster.kubeconfig, False, id)
            async with Scene(cluster, database_url) as scene:
                await scene.runs(jax, "store")
                await scene.waits("ray-job", WaitCause.FULL_NOW)
                assert (await scene.charged(), kueue.running()) == (48, running)
                await scene.add_nodes("m1", "m2", "m3", "m4")
                await scene.runs("ray-job")
                await eventually(lambda: len(kueue.running()) == 12)
            running = kueue.running()
            await uninstall(cluster.kubeconfig)
            await asyncio.sleep(1)
            assert kueue.running() == running
        admitted = {
            each["metadata"]["name"] for each in get(cluster, "workloads")["items"] if each["status"]["admission"]
        }
        assert {"jaxjob-jax-1", "statefulset-store-1"} <= admitted


async def test_an_elastic_job_keeps_its_pods_and_gets_those_that_it_was_waiting_for(tmp_path, database_url):
    with ControlPlane(tmp_path / "cluster", scheduler=True) as cluster, kueue_in(cluster, tmp_path) as kueue:
        cluster.add_nodes([node("n1"), node("n2")])
        item, mark = job("grows", completions=9), {keys.ELASTIC_JOB: "true"}
        item["metadata"]["annotations"] = mark
        first = kueue.submit(item)
        kueue.start("grows", "n1", "n2", gate=keys.ELASTIC_JOB)
        patch(cluster, "job", "grows", {"spec": {"parallelism": 3}})
        owners, template = first["metadata"]["ownerReferences"], first["spec"]["podSets"][0]["template"]
        kueue.workload("job-grows-2", owners, template, 3, annotations=mark)
        waiting = with_pod_spec(job("waits", 1), schedulingGates=[{"name": keys.ELASTIC_JOB}])
        waiting["metadata"]["annotations"] = mark
        kueue.submit(waiting)
        running = kueue.running()
        await take_over(cluster.kubeconfig, False, id)
        async with Scene(cluster, database_url) as scene:
            assert (await scene.runs("grows")).size == 2
            await scene.add_nodes("n3", "n4")
            await eventually(lambda: len(kueue.running()) == 4)
            assert running < (running := kueue.running())
            assert await scene.charged() == 32
            await scene.patch("job", "grows", {"spec": {"parallelism": 6}})
            await eventually(lambda: len(kueue.pods("job-name=grows")) == 6)
        await uninstall(cluster.kubeconfig)
        assert (get(cluster, "job", "grows")["spec"]["parallelism"], kueue.running()) == (3, running)


async def test_a_job_that_was_admitted_in_part_keeps_its_written_size_both_ways(tmp_path, database_url):
    with ControlPlane(tmp_path / "cluster", scheduler=True) as cluster, kueue_in(cluster, tmp_path) as kueue:
        cluster.add_nodes([node("n1"), node("n2")])
        item = job("part", 4)
        item["metadata"]["annotations"] = {keys.MIN_PARALLELISM: "1"}
        kueue.submit(item)
        patch(cluster, "job", "part", {"spec": {"parallelism": 2}})
        kueue.start("part", "n1", "n2", count=2)
        running = kueue.running()
        await take_over(cluster.kubeconfig, False, id)
        async with Scene(cluster, database_url) as scene:
            assert (await scene.runs("part")).size == 2
            assert get(cluster, "job", "part")["metadata"]["annotations"][label_names.LOWERED_SIZE] == "4/2"
        await uninstall(cluster.kubeconfig)
        [workload] = get(cluster, "workloads")["items"]
        [written], [admitted] = workload["spec"]["podSets"], workload["status"]["admission"]["podSetAssignments"]
        assert (written["count"], admitted["count"], kueue.running()) == (4, 2, running)


async def test_pods_that_had_no_room_are_no_longer_asked_for_when_kueue_returns(tmp_path, database_url):
    pytorch, ray = labs.example("PyTorchJob"), labs.example("RayCluster")
    pytorch["metadata"]["annotations"] = {keys.MIN_PODS: "2"}
    pytorch["spec"]["elasticPolicy"] = {"minReplicas": 2, "maxReplicas": 4}
    ray["metadata"]["annotations"] = {keys.ELASTIC_JOB: "true"}
    ray["spec"]["workerGroupSpecs"][0] |= {"replicas": 1, "minReplicas": 0}
    with ControlPlane(tmp_path / "cluster", scheduler=True) as cluster, kueue_in(cluster, tmp_path) as kueue:
        operators.define(cluster, "PyTorchJob", "RayCluster")
        cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
        cluster.add_nodes([labs.CPU_NODE, *(node(f"n{number}") for number in range(5))])
        await take_over(cluster.kubeconfig, False, id)
        async with labs.controllers(cluster, "PyTorchJob"), labs.controllers(cluster, "RayCluster"):
            async with Scene(cluster, database_url) as scene:
                for item in (ray, pytorch):
                    await labs.once_claimed(scene, item)
                    await scene.runs(item["metadata"]["name"])
                change = '[{"op": "replace", "path": "/spec/workerGroupSpecs/0/minReplicas", "value": 2}]'
                await scene.kubectl("patch", "raycluster", "ray-cluster", "--type=json", "-p", change)
                await eventually(lambda: (len(kueue.pods()), len(kueue.running())) == (9, 6))
            running = kueue.running()
            await uninstall(cluster.kubeconfig)
            cluster.add_nodes([node(f"m{number}") for number in range(3)])
            await eventually(lambda: len(kueue.pods()) == 6)
            assert kueue.running() == running
        [group] = get(cluster, "raycluster", "ray-cluster")["spec"]["workerGroupSpecs"]
        assert (group["replicas"], group["minReplicas"], len(group["scaleStrategy"]["workersToDelete"])) == (1, 1, 2)
        admissions = (each["status"]["admission"] for each in get(cluster, "workloads")["items"])
        assert sorted(part["count"] for each in admissions for part in each["podSetAssignments"]) == [1, 1, 2, 2]
