"""On-demand capacity, from a Job to its nodes, on a real API server with a stand-in for the autoscaler."""

import asyncio

import pytest

from moorage.model.fleet import HOSTNAME, PodSet, Requirement, Selector
from moorage.model.workload import Assignment, ProvisioningOrder, WaitCause, Workload, WorkloadSpec, WorkloadStatus
from moorage.model.workload import WorkloadState as State
from moorage_k8s.controllers import provisioning_requests
from moorage_k8s.core import label_names
from moorage_k8s.install.install import install
from moorage_k8s.kueue.uninstall import uninstall
from tests.k8s.autoscaler import DETAIL, LABEL, Autoscaler, define
from tests.support.k8s_objects import GPU, apply, cluster_queue, delete_all, get, job, kueue, pod, queues
from tests.support.system import System, eventually

pytestmark = pytest.mark.slow

CLASS = "queued-provisioning.gke.io"
POOL = "cloud.google.com/gke-nodepool"


def checked_queues():
    config = {
        "provisioningClassName": CLASS,
        "parameters": {"maxRunDurationSeconds": "600"},
        "retryStrategy": {"backoffLimitCount": 2, "backoffBaseSeconds": 0},
        "podSetUpdates": {"nodeSelector": [{"key": LABEL, "valueFromProvisioningClassDetail": DETAIL}]},
    }
    parameters = {"apiGroup": "kueue.x-k8s.io", "kind": "ProvisioningRequestConfig", "name": "flex"}
    check = {"controllerName": "kueue.x-k8s.io/provisioning-request", "parameters": parameters}
    flavor, _, local = queues()
    checks = kueue("ProvisioningRequestConfig", "flex", config), kueue("AdmissionCheck", "flex", check)
    return [flavor, *checks, cluster_queue(admissionChecks=["flex"]), local]


def marked_queues():
    """Two provisioned flavors, tried in turn."""
    pools, queue = [], cluster_queue("marked")
    [group] = queue["spec"]["resourceGroups"]
    group["flavors"] = [group["flavors"][0] | {"name": name} for name in ("first", "second")]
    for name in ("first", "second"):
        pools.append(kueue("ResourceFlavor", name, queues()[0]["spec"] | {"nodeLabels": {POOL: name}}))
        pools[-1]["metadata"]["annotations"] = {"moorage.dev/provisioning-class": f"{name}.example.com"}
    return [*pools, queue, kueue("LocalQueue", "marked", {"clusterQueue": "marked"})]


@pytest.fixture(scope="module")
def cluster(control_plane):
    asyncio.run(install(control_plane.kubeconfig, False))
    apply(control_plane, *checked_queues(), *marked_queues())
    define(control_plane)
    return control_plane


@pytest.fixture
async def system(cluster, database_url):
    async with System(cluster, database_url) as running:
        yield running
    kinds = "jobs,pods,nodes,podtemplates,provisioningrequests"
    delete_all(cluster, kinds)


async def nothing_is_left(system):
    async def gone():
        return not (await system.get("podtemplates,provisioningrequests"))["items"]

    await eventually(gone)


async def test_a_gang_starts_on_its_own_nodes_once_they_come_and_leaves_if_they_are_revoked(system):
    autoscaler = Autoscaler(system)
    await system.apply(job("train", pods=4, gpus=4))
    request = await autoscaler.next_request()
    [(count, spec)] = await autoscaler.pod_sets(request)
    assert (count, spec["nodeSelector"], spec["tolerations"][0]["key"]) == (4, {POOL: "gpu-pool"}, GPU)
    assert request["spec"]["provisioningClassName"] == CLASS
    assert request["spec"]["parameters"] == {"maxRunDurationSeconds": "600"}
    assert (await system.status("train")).wait.cause is WaitCause.PROVISIONING
    assert await system.pods("train") == []

    nodes = await autoscaler.provide(request)
    status = await system.reaches("train", State.RUNNING)
    assert {pod["spec"]["nodeName"] for pod in await system.pods("train")} == nodes
    assert status.assignments[0].node_labels[LABEL] == request["metadata"]["name"]

    await autoscaler.say(request, "Provisioned", "CapacityRevoked")
    again = await autoscaler.next_request()
    assert again["metadata"]["name"] != request["metadata"]["name"]
    await system.kubectl("delete", "job", "train")
    await nothing_is_left(system)


async def test_failed_expired_and_deleted_orders_are_retried_up_to_the_limit(system):
    autoscaler = Autoscaler(system)
    await system.apply(job("train"))
    await autoscaler.say(await autoscaler.next_request(), "Provisioned", "BookingExpired")
    second = await autoscaler.next_request()
    await autoscaler.say(second, "Provisioned")
    await system.until("train", lambda now: now.provisioning and now.provisioning.provisioned_at_ms)
    await system.kubectl("delete", "provisioningrequest", second["metadata"]["name"])
    await autoscaler.say(await autoscaler.next_request(), "Failed", message="out of stock")
    status = await system.until("train", lambda now: now.held)
    assert status.orders == 3
    assert "out of stock" in status.held_for
    await nothing_is_left(system)


async def test_a_marked_flavor_that_fails_falls_back_to_the_next(system):
    autoscaler = Autoscaler(system)
    await system.apply(job("train", queue="marked", run_s=0.1))
    first = await autoscaler.next_request()
    await autoscaler.say(first, "Failed")
    second = await autoscaler.next_request()
    assert [each["spec"]["provisioningClassName"] for each in (first, second)] == [
        "first.example.com",
        "second.example.com",
    ]
    await autoscaler.provide(second)
    await system.reaches("train", State.SUCCEEDED)
    await nothing_is_left(system)


async def test_a_new_adapter_keeps_live_requests_and_removes_orphans(system):
    autoscaler = Autoscaler(system)
    await system.apply(job("stays"))
    kept = await autoscaler.next_request()
    await system.apply(job("goes"))
    await autoscaler.next_request()
    await system.stop("adapter")
    await system.kubectl("delete", "job", "goes")
    system.start_adapter()

    async def only_one_order():
        return len((await system.get("podtemplates,provisioningrequests"))["items"]) == 2

    await eventually(only_one_order)
    assert await autoscaler.requests() == [kept]


def test_a_booking_that_expires_under_a_running_gang_is_not_reported():
    order = ProvisioningOrder("order", provisioned_at_ms=1)
    request = {
        "status": {"conditions": [{"type": kind, "status": "True"} for kind in ("Provisioned", "BookingExpired")]}
    }
    assert provisioning_requests.answer(Workload(status=WorkloadStatus(State.RUNNING)), order, request) is None


def test_the_api_server_takes_a_template_with_every_constraint(cluster):
    terms = (Requirement("zone", "In", ("a",)), Requirement("metadata.name", "NotIn", ("bad",)))
    pod_set = PodSet(
        count=2,
        requests={"cpu": 1500, "memory": 2**30, GPU: 8},
        node_affinity=(Selector(terms),),
        one_per=(HOSTNAME,),
        host_ports=("TCP/80", "UDP/53/10.0.0.1", "Token/a"),
    )
    workload = Workload(WorkloadSpec(pod_sets=(pod_set,)), WorkloadStatus(assignments=(Assignment(),)))
    [template] = provisioning_requests.templates(workload, ProvisioningOrder("order", pod_sets=(0,)))
    apply(cluster, template | {"apiVersion": "v1", "kind": "PodTemplate"})
    spec = get(cluster, "podtemplate", "order-0")["template"]["spec"]
    assert spec["containers"][0]["resources"]["requests"] == {"cpu": "1500m", "memory": "1Gi", GPU: "8"}
    assert [port["hostPort"] for port in spec["containers"][0]["ports"]] == [80, 53]
    assert set(spec["affinity"]) == {"nodeAffinity", "podAntiAffinity"}


async def test_a_cluster_with_no_autoscaler_fails_the_order_and_says_why(system):
    await system.kubectl("delete", "crd", "provisioningrequests.autoscaling.x-k8s.io")
    try:
        await system.apply(job("train"))
        assert "does not serve" in (await system.until("train", lambda now: now.held)).held_for
    finally:
        await asyncio.to_thread(define, system.cluster)


async def test_uninstall_withdraws_every_order_but_those_whose_nodes_have_work(system):
    autoscaler = Autoscaler(system)
    await system.apply(job("runs"))
    await autoscaler.provide(used := await autoscaler.next_request())
    await system.reaches("runs", State.RUNNING)
    await system.apply(job("waits"))
    pending = await autoscaler.next_request()
    await system.stop("adapter")
    claims_it = pod("impostor", 0, queue=None, nodeName="elsewhere")
    claims_it["metadata"]["annotations"][label_names.CONSUMES] = pending["metadata"]["name"]
    await system.apply(
        claims_it,
        {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "not-ours"}}
        | {"template": job()["spec"]["template"]},
    )

    async def names():
        return {each["metadata"]["name"] for each in (await system.get("podtemplates,provisioningrequests"))["items"]}

    try:
        before = await names()
        await uninstall(system.cluster.kubeconfig, dry_run=True)
        assert await names() == before
        await uninstall(system.cluster.kubeconfig, resume=False)
        assert await names() == {"not-ours", used["metadata"]["name"], f"{used['metadata']['name']}-0"}
        [request] = await autoscaler.requests()
        assert [(each["kind"], each["name"]) for each in request["metadata"]["ownerReferences"]] == [("Job", "runs")]
        assert [each["status"]["phase"] for each in await system.pods("runs")] == ["Running"] * 2
    finally:
        await install(system.cluster.kubeconfig)
