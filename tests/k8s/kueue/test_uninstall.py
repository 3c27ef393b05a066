"""Holds are shown on the cluster's objects, and `uninstall` starts no held work, on a real control plane."""

import pytest

from moorage.model.workload import WorkloadState as State
from moorage.v1 import admission_pb2
from moorage_k8s.core.label_names import HELD
from moorage_k8s.kueue.uninstall import uninstall
from tests.k8s.jobset_controller import define_jobsets
from tests.support.k8s_objects import (
    QUEUE_NAME,
    apply,
    cluster_queue,
    deployment,
    get,
    job,
    jobset,
    kueue,
    labelled,
    patch,
    pod,
)
from tests.support.scene import Scene, member, prepare, scene_on
from tests.support.system import eventually

pytestmark = pytest.mark.slow

HOLD = "moorage.dev/hold"


@pytest.fixture(scope="module")
def cluster(control_plane):
    """It has no nodes, so all work waits."""
    define_jobsets(control_plane)
    return prepare(control_plane)


async def hold(scene, *names):
    for name in names:
        await scene.reaches(name, State.PENDING)
        await scene.admission.Hold(admission_pb2.HoldRequest(workload={"name": name}))


async def labelled_as_held(scene, kinds=("jobs", "pods")):
    return {each["metadata"]["name"] for kind in kinds for each in (await scene.get(kind, "-l", HELD))["items"]}


def annotated(manifest, key, value="true"):
    manifest["metadata"].setdefault("annotations", {})[key] = value
    return manifest


def in_group(manifest, name, size=2):
    return labelled(manifest, {"moorage.dev/group": name, "moorage.dev/group-size": str(size)})


def gated(manifest):
    """Such a pod waits behind Moorage's gate, and not for its scheduler."""
    manifest["spec"]["resourceClaims"] = [{"name": "nic", "resourceClaimName": "nic"}]
    return manifest


async def test_only_admission_puts_the_label_on_and_takes_it_off(cluster, database_url):
    async with scene_on(cluster, database_url) as scene:
        await scene.apply(job("train"), pod("solo"), labelled(job("forged"), {HELD: "true"}))
        await hold(scene, "train", "solo")
        await scene.becomes(lambda: labelled_as_held(scene), {"train", "solo"})

        await scene.stop("adapter")
        await scene.kubectl("label", "job/train", "pod/solo", f"{HELD}-")
        await scene.kubectl("label", "job/forged", f"{HELD}=true")
        await scene.patch("job", "train", {"metadata": {"labels": None}})
        assert await labelled_as_held(scene) == {"train", "solo"}
        assert QUEUE_NAME in (await scene.get("job", "train"))["metadata"]["labels"]

        for name in ("train", "solo"):
            await scene.admission.Release(admission_pb2.ReleaseRequest(workload={"name": name}))
        await hold(scene, "forged")
        scene.start_adapter()
        await scene.becomes(lambda: labelled_as_held(scene), {"forged"})

        # As a user could where the cluster has no admission policies.
        await scene.kubectl("label", "job/forged", f"{HELD}-", "--field-manager=moorage")
        await scene.becomes(lambda: labelled_as_held(scene), {"forged"})


async def test_uninstall_starts_no_held_work_of_any_kind(cluster, database_url):
    for name, spec in (("stopped", {"stopPolicy": "Hold"}), ("checked", {"admissionChecks": ["approval"]})):
        apply(cluster, cluster_queue(name, **spec), kueue("LocalQueue", name, {"clusterQueue": name}))
    apply(cluster, kueue("AdmissionCheck", "approval", {"controllerName": "example.com/approval"}))
    by_admission = [job("held"), jobset("set"), job("released"), job("resumed", 1), gated(pod("gated"))]
    by_admission += [gated(pod("cancelled")), in_group(job("a"), "pair"), in_group(deployment("b", 1), "pair")]
    by_admission += [deployment("replica", 1)]
    by_annotation = [annotated(in_group(job("c"), "noted"), HOLD), in_group(job("d"), "noted")]
    by_annotation += [annotated(in_group(deployment("e", 1), "served"), HOLD), in_group(job("f"), "served")]
    by_annotation += [annotated(member(gated(pod("ring-0")), "ring", 2), HOLD), member(gated(pod("ring-1")), "ring", 2)]
    otherwise = [job("in-stopped-queue", queue="stopped"), annotated(job("copy"), "moorage.dev/origin", "uid/1")]
    otherwise += [annotated(job("behind-a-gate"), "kueue.x-k8s.io/admission-gated-by", "example.com/data")]
    otherwise += [job("unchecked", queue="checked")]
    free = [job("waits"), jobset("free-set"), gated(pod("free-pod")), deployment("serve", 1)]

    def pods():
        return {each["metadata"]["name"]: each for each in get(cluster, "pods")["items"]}

    def pod_of(app):
        return next((name for name, each in pods().items() if each["metadata"]["labels"].get("app") == app), None)

    async with Scene(cluster, database_url) as scene:
        await scene.apply(*by_admission, *by_annotation, *otherwise, *free)
        await eventually(lambda: all(map(pod_of, ("b", "e", "replica", "serve"))))
        await hold(scene, "held", "set", "released", "resumed", "gated", "pair", pod_of("replica"))
        await scene.admission.Release(admission_pb2.ReleaseRequest(workload={"name": "released"}))
        await scene.admission.Cancel(admission_pb2.CancelRequest(workload={"name": "cancelled"}))
        shown = {"held", "set", "resumed", "gated", "cancelled", "a", pod_of("b"), pod_of("replica")}
        await scene.becomes(lambda: labelled_as_held(scene, ("jobs", "jobsets", "pods")), shown)
    # The adapter had resumed this one just before its hold.
    patch(cluster, "job", "resumed", {"spec": {"suspend": False}}, "--field-manager=moorage")
    held_pods = {pod_of(each) for each in ("b", "e", "replica")}

    for _ in range(2):
        lines = []
        await uninstall(cluster.kubeconfig, tell=lines.append)
        owners = [*get(cluster, "jobs")["items"], *get(cluster, "jobsets")["items"]]
        assert {each["metadata"]["name"] for each in owners if not each["spec"]["suspend"]} == {
            "waits",
            "released",
            "free-set",
        }
        now = pods()
        behind_gates = {name for name, each in now.items() if each["spec"].get("schedulingGates")}
        assert behind_gates == {"gated", "cancelled", "ring-0", "ring-1"}
        assert {now[name]["spec"]["schedulerName"] for name in held_pods} == {"moorage"}
        assert any(line.endswith("and 6 more: is held, and stays pending") for line in lines)
    assert pods()[await eventually(lambda: pod_of("serve"))]["spec"]["schedulerName"] == "default-scheduler"
