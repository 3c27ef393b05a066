"""What an autoscaler sees of waiting and running work, on a real API server."""

import pytest

from moorage.model.admission import Observation, ObservationKind, ReportRequest
from moorage.model.workload import WaitCause
from moorage.rpc import wire
from moorage.v1 import admission_pb2
from moorage_k8s.core.label_names import CONSUMES, NO_SCALE_DOWN
from tests.k8s.autoscaler import Autoscaler, define
from tests.support.k8s_objects import GPU, apply, cluster_queue, job, kueue, native, pod, queues
from tests.support.scene import node, scene_on, with_one_queue
from tests.support.system import eventually

pytestmark = pytest.mark.slow

POOL = "cloud.google.com/gke-nodepool"


def queue_of(name, flavor, quota, annotations=None, **spec):
    made = kueue("ResourceFlavor", name, flavor)
    made["metadata"]["annotations"] = annotations or {}
    queue = cluster_queue(name, quota, **spec)
    queue["spec"]["resourceGroups"][0]["flavors"][0]["name"] = name
    return made, queue, kueue("LocalQueue", name, {"clusterQueue": name})


def gke_queue():
    """As Google sets up queued provisioning: a bare flavor, a quota that means no limit, and no podSetUpdates."""
    config = {"provisioningClassName": "queued-provisioning.gke.io", "managedResources": [GPU]}
    parameters = {"apiGroup": "kueue.x-k8s.io", "kind": "ProvisioningRequestConfig", "name": "dws"}
    check = {"controllerName": "kueue.x-k8s.io/provisioning-request", "parameters": parameters}
    flavor, queue, local = queue_of("dws", {}, 1_000_000_000, admissionChecks=["dws"])
    [group] = queue["spec"]["resourceGroups"]
    group["coveredResources"].append("memory")
    group["flavors"][0]["resources"].append({"name": "memory", "nominalQuota": "1000000000Ti"})
    return (
        kueue("ProvisioningRequestConfig", "dws", config),
        kueue("AdmissionCheck", "dws", check),
        flavor,
        queue,
        local,
    )


@pytest.fixture(scope="module")
def cluster(installed_plane):
    with_one_queue(installed_plane)
    define(installed_plane)
    flavor = queues()[0]["spec"]
    growing = queue_of("growing", flavor | {"nodeLabels": {POOL: "growing"}}, 16, {"moorage.dev/autoscaled": "true"})
    apply(installed_plane, *growing, *queue_of("small", flavor, 16), *gke_queue())
    return installed_plane


@pytest.fixture
async def scene(cluster, database_url):
    async with scene_on(cluster, database_url, "podtemplates,provisioningrequests,") as running:
        yield running


async def unschedulable(scene, count):
    async def found():
        pods = (await scene.get("pods"))["items"]
        marked = [p for p in pods if any(c.get("reason") == "Unschedulable" for c in p["status"].get("conditions", ()))]
        return len(marked) == count and [marked]

    return (await eventually(found))[0]


async def test_only_as_many_pods_as_have_quota_are_marked_unschedulable(scene):
    await scene.apply(*(pod(f"p{number}", queue="small") for number in range(4)))
    await unschedulable(scene, 2)
    await scene.add_nodes("n1", "n2")
    await scene.becomes(scene.nodes_of, ["n1", "n2"])
    await unschedulable(scene, 0)


async def test_a_gang_in_an_autoscaled_flavor_shows_its_pods_and_starts_whole_when_all_nodes_have_come(scene):
    await scene.apply(job("train", queue="growing"))
    shown = await unschedulable(scene, 2)
    assert [(each["spec"]["nodeSelector"], each["spec"].get("schedulingGates")) for each in shown] == [
        ({POOL: "growing"}, None)
    ] * 2
    await scene.apply(job("over", queue="growing"))
    await scene.waits("over", WaitCause.OVER_QUOTA)
    await scene.add_nodes(node("n1", labels={POOL: "growing"}))
    await scene.becomes(scene.free_gpus, {"n1": 8})
    await scene.stop("adapter")
    scene.start_adapter()
    assert (await scene.bound(), await scene.pods("over")) == ([], [])

    await scene.add_nodes(node("n2", labels={POOL: "growing"}))
    await scene.runs("train")
    bound = await scene.bound()
    assert {each["metadata"]["uid"] for each in bound} == {each["metadata"]["uid"] for each in shown}
    assert {e["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"] for e in bound} == {"false"}


async def test_pods_that_were_shown_for_one_flavor_do_not_wait_in_the_next(scene):
    """Even if the adapter is down while the order ends."""
    queue = cluster_queue("both")
    flavors = queue["spec"]["resourceGroups"][0]["flavors"]
    flavors.insert(0, flavors[0] | {"name": "growing"})
    await scene.add_nodes("n1")
    await scene.apply(queue, kueue("LocalQueue", "both", {"clusterQueue": "both"}))
    await scene.apply(job("train", pods=1, queue="both"))
    await unschedulable(scene, 1)
    await scene.stop("adapter")
    uid, order = (await scene.get("job", "train"))["metadata"]["uid"], (await scene.status("train")).provisioning
    failure = Observation(uid, 0, ObservationKind.NOT_PROVISIONED, request=order.name)
    await scene.admission.Report(wire.encode(ReportRequest(observations=(failure,)), admission_pb2.ReportRequest))
    scene.start_adapter()
    await scene.runs("train")
    assert await scene.nodes_of() == ["n1"]


async def test_an_empty_node_is_kept_from_scale_down_for_as_long_as_it_is_reserved(scene):
    async def kept():
        annotations = (await scene.get("node", "n2"))["metadata"].get("annotations", {})
        return annotations.items() >= NO_SCALE_DOWN.items()

    await scene.add_nodes("n1")
    await scene.apply(
        native("Settings", "default", reserveAfter="0s"), job("blocker", pods=1, activeDeadlineSeconds=3000)
    )
    await scene.runs("blocker")
    await scene.add_nodes("n2")
    await scene.apply(job("gang"))
    await scene.becomes(kept, True)
    await scene.kubectl("delete", "job", "gang")
    await scene.becomes(kept, False)


async def test_gkes_queued_provisioning_runs_a_job_on_the_tainted_nodes_of_its_own_request(scene):
    def queued_node(name, request):
        taints = [{"key": "cloud.google.com/gke-queued", "value": "true", "effect": "NoSchedule"}]
        return node(name, labels={"autoscaling.gke.io/provisioning-request": request}, taints=taints)

    async def answer(status, **condition):
        change = {"conditions": [{"type": "Provisioned", "status": status} | condition]}
        details = {"provisioningClassDetails": {"ResizeRequestName": "ours"}}
        await scene.patch("provisioningrequest", name, {"status": change | details}, "--subresource=status")

    train = job("train", pods=1, queue="dws")
    train["metadata"]["annotations"] = {"provreq.kueue.x-k8s.io/maxRunDurationSeconds": "600"}
    await scene.apply(train)
    request = await Autoscaler(scene).next_request()
    name, [template] = request["metadata"]["name"], (await scene.get("podtemplates"))["items"]
    assert request["spec"]["parameters"] == {"maxRunDurationSeconds": "600"}
    assert template["metadata"]["labels"]["cloud.google.com/apply-warden-policies"] == "true"

    await answer("False", reason="ResourcePoolExhausted", message="Waiting for resources in the zone.")
    await scene.until("train", lambda now: "Waiting for resources in the zone" in now.wait.message)
    await scene.add_nodes(queued_node("n1", "anothers"), queued_node("n2", "ours"), queued_node("n3", "anothers"))
    await answer("True", reason="Provisioned")
    await scene.runs("train")
    assert await scene.nodes_of() == ["n2"]
    assert (await scene.get("job", "train"))["spec"]["template"]["metadata"]["annotations"][CONSUMES] == name
