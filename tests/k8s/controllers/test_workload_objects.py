"""Kueue's Workload objects, as kubectl and the controller of an admission check see them."""

import json
from functools import partial

import pytest

from moorage.model.workload import StopCause, WaitCause
from moorage.model.workload import WorkloadState as State
from tests.support.k8s_objects import GPU, job, kueue, labelled
from tests.support.scene import scene_on, urgent, with_one_queue
from tests.support.system import eventually

pytestmark = pytest.mark.slow

STATUS, NEW_YEAR = "--subresource=status", "2026-01-01T00:00:00Z"


@pytest.fixture(scope="module")
def cluster(installed_plane):
    return with_one_queue(installed_plane)


@pytest.fixture
async def scene(cluster, database_url):
    async with scene_on(cluster, database_url, "workloads,admissionchecks,") as running:
        await running.add_nodes("n1", "n2")
        yield running


def true_conditions(item):
    return {each["type"] for each in item.get("status", {}).get("conditions", ()) if each["status"] == "True"}


async def objects(scene):
    path = "/apis/kueue.x-k8s.io/v1beta2/namespaces/default/workloads"
    found = json.loads(scene.cluster.read(path))["items"]
    return {each["metadata"]["ownerReferences"][0]["name"]: each for each in found}


async def says(scene, name, *conditions):
    async def read():
        return true_conditions((await objects(scene)).get(name, {}))

    await scene.becomes(read, set(conditions))
    return (await objects(scene))[name]


async def test_it_follows_its_job_through_a_preemption_to_the_end_and_returns_if_deleted(scene):
    await scene.apply(job("train"))
    item = await says(scene, "train", "QuotaReserved", "Admitted", "PodsReady")
    given = {"name": "main", "count": 2, "flavors": {GPU: "gpu"}, "resourceUsage": {GPU: "16"}}
    assert item["status"]["admission"] == {"clusterQueue": "gpus", "podSetAssignments": [given]}
    assert (await scene.kubectl("get", "workloads", "--no-headers")).split()[1:4] == ["team", "gpus", "True"]

    await scene.patch("workload", item["metadata"]["name"], {"spec": {"podSets": [{"name": ["nonsense"]}]}})
    await scene.apply(urgent(job("urgent")))
    assert "admission" not in (await says(scene, "train", "Evicted", "Preempted", "Requeued"))["status"]
    await scene.kubectl("delete", "workload", item["metadata"]["name"])
    await says(scene, "train", "Evicted", "Preempted", "Requeued")
    await scene.runs("urgent")
    await scene.end_pods("job-name=urgent")
    await says(scene, "urgent", "QuotaReserved", "Admitted", "Finished")
    await says(scene, "train", "QuotaReserved", "Admitted", "PodsReady", "Requeued")


async def test_a_waiting_job_and_its_object_say_when_it_will_start_and_a_restart_keeps_those_times(scene):
    async def message(name="next"):
        conditions = (await objects(scene)).get(name, {}).get("status", {}).get("conditions", ())
        return next((each["message"] for each in conditions if "expected to start at" in each["message"]), None)

    async def events():
        found = await scene.get("events", "--field-selector=involvedObject.name=next,reason=Forecast")
        return [each["message"] for each in found["items"]]

    await scene.apply(labelled(job("train"), {"kueue.x-k8s.io/max-exec-time-seconds": "36000"}))
    await scene.runs("train")
    await scene.apply(job("next"))
    told, [event] = await eventually(message), await eventually(events)
    assert all("and likely by 2" in each and "little history" in each for each in (told, event))
    await scene.stop("adapter")
    scene.start_adapter()
    await scene.apply(job("later"))
    await eventually(lambda: message("later"))
    assert (await message()).split(". ")[0] == told.split(". ")[0]
    await scene.end_pods("job-name=train")
    await says(scene, "next", "QuotaReserved", "Admitted", "PodsReady")
    assert await message() is None


async def test_active_holds_and_releases_the_work_also_while_the_adapter_is_down(scene):
    await scene.apply(job("train"))
    name = (await says(scene, "train", "QuotaReserved", "Admitted", "PodsReady"))["metadata"]["name"]
    await scene.stop("adapter")
    await scene.patch("workload", name, {"spec": {"active": False}})
    scene.start_adapter()
    await scene.waits("train", WaitCause.HELD)
    await says(scene, "train", "Evicted")
    assert await scene.bound() == []
    await scene.patch("workload", name, {"spec": {"active": True}})
    await scene.reaches("train", State.RUNNING, attempt=2)

    await scene.kubectl("annotate", "job", "train", "moorage.dev/hold=true")
    await scene.becomes(partial(is_active, scene), False)


async def is_active(scene):
    return (await objects(scene))["train"]["spec"]["active"]


async def answer(scene, state, **fields):
    async def asked():
        item = (await objects(scene)).get("train", {})
        checks = item.get("status", {}).get("admissionChecks", [{}])
        return "QuotaReserved" in true_conditions(item) and checks[0].get("state") == "Pending" and item

    item = await eventually(asked)
    assert ("Admitted" in true_conditions(item), await scene.bound()) == (False, [])
    checks = [item["status"]["admissionChecks"][0] | {"state": state} | fields]
    await scene.patch("workload", item["metadata"]["name"], {"status": {"admissionChecks": checks}}, STATUS)
    return item["metadata"]["name"]


async def test_an_outside_check_can_ask_for_a_retry_reject_and_approve(scene):
    await scene.apply(kueue("AdmissionCheck", "approval", {"controllerName": "example.com/approver"}))
    active = {"type": "Active", "status": "True", "reason": "Up", "message": "", "lastTransitionTime": NEW_YEAR}
    await scene.patch("admissioncheck", "approval", {"status": {"conditions": [active]}}, STATUS)
    await scene.patch("clusterqueue", "gpus", {"spec": {"admissionChecks": ["approval"]}})
    try:
        await scene.apply(job("train"))
        await answer(scene, "Retry", requeueAfterSeconds=1)
        await scene.until("train", lambda now: now.attempt == 2 and now.stop.cause is StopCause.CHECK_FAILED)

        name = await answer(scene, "Rejected", message="No budget code.")
        assert "No budget code." in (await scene.waits("train", WaitCause.HELD)).wait.message
        await scene.becomes(partial(is_active, scene), False)
        await scene.patch("workload", name, {"spec": {"active": True}})

        await answer(scene, "Ready", podSetUpdates=[{"name": "main", "annotations": {"example.com/ticket": "7"}}])
        await scene.reaches("train", State.RUNNING, attempt=3)
        assert [each["metadata"]["annotations"]["example.com/ticket"] for each in await scene.bound()] == ["7", "7"]
    finally:
        await scene.patch("clusterqueue", "gpus", {"spec": {"admissionChecks": None}})
