"""The status of queue objects, on a real API server."""

import pytest

from moorage_sandbox.nodes import gke_nodes
from tests.support.k8s_objects import GPU, cluster_queue, job, kueue, native, queues
from tests.support.system import System, eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(installed_plane):
    installed_plane.add_nodes(gke_nodes(1, 1, 2))
    return installed_plane


@pytest.fixture
async def system(cluster, database_url):
    async with System(cluster, database_url) as running:
        yield running


async def shows(system, what, reason, **counts):
    async def found():
        item = await system.get(what)
        status = item.get("status", {})
        reasons = [each["reason"] for each in status.get("conditions", ())]
        return reasons == [reason] and status | counts == status and item

    return await eventually(found)


async def test_queues_show_counts_and_usage_and_a_restart_writes_nothing(system):
    await system.apply(*queues(), job("runs"), job("waits"))
    before = await shows(system, "clusterqueue/gpus", "Ready", pendingWorkloads=1, admittedWorkloads=1)
    local = await shows(system, "localqueue/team", "Ready", pendingWorkloads=1, admittedWorkloads=1)
    used = {"name": GPU, "total": "16"}
    assert before["status"]["flavorsUsage"] == [{"name": "gpu", "resources": [used | {"borrowed": "0"}]}]
    assert local["status"]["flavorsUsage"] == [{"name": "gpu", "resources": [used]}]
    assert (await system.kubectl("get", "cq", "gpus", "--no-headers")).split() == ["gpus", "True", "1", "1"]

    await system.stop("adapter")
    await system.apply(native("Queue", "later"))
    system.start_adapter()
    await shows(system, "queues.moorage.dev/later", "Ready")
    assert await system.get("clusterqueue/gpus") == before


async def test_an_object_that_admits_nothing_says_why_until_it_is_mended(system):
    parameters = {"apiGroup": "kueue.x-k8s.io", "kind": "ProvisioningRequestConfig", "name": "flex"}
    check = {"controllerName": "kueue.x-k8s.io/provisioning-request", "parameters": parameters}
    await system.apply(
        queues()[0],
        cluster_queue("typo", queueingStrategy="Fastest"),
        cluster_queue("held", stopPolicy="Hold"),
        kueue("LocalQueue", "orphan", {"clusterQueue": "nowhere"}),
        kueue("AdmissionCheck", "flex", check),
        kueue("AdmissionCheck", "foreign", {"controllerName": "example.com/other"}),
    )
    causes = {
        "clusterqueue/typo": ("Invalid", "queueingStrategy"),
        "clusterqueue/held": ("Stopped", "held"),
        "localqueue/orphan": ("Inactive", "nowhere"),
        "admissioncheck/flex": ("BadParametersRef", "flex"),
    }
    for what, (reason, word) in causes.items():
        [condition] = (await shows(system, what, reason))["status"]["conditions"]
        assert condition["status"] == "False"
        assert word in condition["message"]

    await system.apply(
        cluster_queue("typo"), kueue("ProvisioningRequestConfig", "flex", {"provisioningClassName": "a"})
    )
    await shows(system, "clusterqueue/typo", "Ready")
    await shows(system, "admissioncheck/flex", "Ready")
    assert "status" not in await system.get("admissioncheck/foreign")
