"""Jobs of a management cluster, run in two members. All three have real control planes."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace
from uuid import uuid4

import pytest

from moorage.client import Client
from moorage.model.config import Config, Queue
from moorage.model.errors import MoorageError
from moorage_k8s.install.install import install
from moorage_k8s.multicluster import statuses
from moorage_sandbox.control_plane import ControlPlane
from tests.support import k8s_objects
from tests.support.adapter_rights import DEPLOY, NAMESPACE, adapter_kubeconfig
from tests.support.commands import ANY_PORTS, background, eventually, succeed
from tests.support.scene import node

pytestmark = pytest.mark.slow


def account(cluster, file, name):
    cluster.kubectl("apply", "-f", DEPLOY / "namespace.yaml", "-f", DEPLOY / "federation" / file)
    return cluster.account_kubeconfig(NAMESPACE, name)


@pytest.fixture(scope="module")
def federation(tmp_path_factory, postgres):
    folder = tmp_path_factory.mktemp("jobs")
    with ExitStack() as stack:

        def cluster(name):
            made = stack.enter_context(ControlPlane(folder / name, kubelets=name != "home"))
            asyncio.run(install(made.kubeconfig))
            return made

        def up(name, *flags):
            database = f"--database={postgres.new_database(uuid4().hex)}"
            return stack.enter_context(background(folder / f"{name}.log", "up", *ANY_PORTS, database, *flags))

        with ThreadPoolExecutor() as pool:
            home, east, west = pool.map(cluster, ("home", "east", "west"))
        members, flags = (
            {"east": east, "west": west},
            [f"--kubeconfig={account(home, 'management.yaml', 'moorage-hub')}"],
        )
        for name, started in {
            name: up(name, f"--kubeconfig={adapter_kubeconfig(each)}") for name, each in members.items()
        }.items():
            members[name].add_nodes([node("n1") | {"spec": {}}])
            copies = account(members[name], "member.yaml", "moorage-copies")
            flags += [f"--member={name}={started.ready().grpc}", f"--member-kubeconfig={name}={copies}"]
        server = up("hub", *flags).ready()
        hub = stack.enter_context(Client(server.grpc))
        hub.apply(config=Config.of([Queue("Queue/lab")]))
        eventually(lambda: [each.gpus for each in hub.clusters()] == [8, 8])
        yield SimpleNamespace(home=home, east=east, west=west, hub=hub, server=server)


@pytest.fixture
def world(federation):
    yield federation
    for each in (federation.home, federation.east, federation.west):
        each.kubectl("delete", "jobs", "--all", "--all-namespaces", "--wait=false")
    eventually(lambda: all(each.free_gpus == 8 and not each.pending for each in federation.hub.clusters()))


def queued(name, **fields):
    return k8s_objects.labelled(k8s_objects.job(name, 1, queue="", **fields), {"moorage.dev/queue": "lab"})


def for_hub(name, **fields):
    return queued(name, managedBy="moorage.dev/hub", **fields)


def job_in(cluster, name, *flags):
    try:
        return k8s_objects.get(cluster, "job", name, *flags)
    except MoorageError:
        return {}


def status_in(cluster, name, *flags):
    return job_in(cluster, name, *flags).get("status", {})


def conditions(cluster, name):
    return [each["type"] for each in status_in(cluster, name).get("conditions", ()) if each["status"] == "True"]


def occupy(cluster):
    k8s_objects.apply(cluster, queued("local"))
    eventually(lambda: status_in(cluster, "local").get("ready"))


def test_a_job_runs_in_the_member_that_has_room_and_its_status_comes_back(world):
    occupy(world.east)
    k8s_objects.apply(world.home, for_hub("train", run_s=2, suspend=True, ttlSecondsAfterFinished=600))
    eventually(lambda: "Complete" in conditions(world.home, "train"))
    own, copy = job_in(world.home, "train"), job_in(world.west, "train")
    assert (job_in(world.east, "train"), k8s_objects.get(world.home, "pods")["items"]) == ({}, [])
    assert not {"managedBy", "ttlSecondsAfterFinished"} & copy["spec"].keys()
    assert own["metadata"]["uid"] not in json.dumps([copy["spec"], copy["metadata"]["labels"]])
    assert (own["metadata"]["annotations"]["moorage.dev/cluster"], own["spec"]["suspend"]) == ("west", False)
    for key in ("succeeded", "completedIndexes", "startTime", "completionTime"):
        assert own["status"][key] == copy["status"][key]
    uid = own["metadata"]["uid"]
    [interval] = eventually(lambda: [each for each in world.hub.intervals(uid) if each.end_at_ms])
    assert (interval.cluster, interval.submitter, world.hub.workload(uid).status.state.name) == (
        "west",
        "admin",
        "SUCCEEDED",
    )
    world.home.kubectl("delete", "job", "train")
    eventually(lambda: not job_in(world.west, "train"))


def test_a_waiting_job_moves_is_held_and_released_and_goes_when_it_is_deleted(world):
    occupy(world.east)
    occupy(world.west)
    submit = "submit", "train", "-q", "lab", "--gpus=8", "--image=trainer", "--kubeconfig", world.home.kubeconfig
    assert "PENDING in east" in succeed(*submit, MOORAGE_SERVER=world.server.grpc)
    world.west.kubectl("delete", "job", "local")
    eventually(lambda: status_in(world.home, "train").get("ready"))
    assert status_in(world.west, "train")["ready"] == 1
    eventually(lambda: not job_in(world.east, "train"))

    started = status_in(world.home, "train")["startTime"]
    k8s_objects.patch(world.home, "job", "train", {"spec": {"suspend": True}})
    eventually(
        lambda: "Suspended" in conditions(world.home, "train") and not status_in(world.home, "train").get("active")
    )
    k8s_objects.patch(world.home, "job", "train", {"spec": {"suspend": False}})
    eventually(lambda: status_in(world.home, "train").get("ready"))
    assert status_in(world.home, "train")["startTime"] == started != status_in(world.west, "train")["startTime"]

    world.home.kubectl("delete", "job", "train")
    eventually(lambda: not job_in(world.west, "train") and not k8s_objects.get(world.west, "pods")["items"])
    eventually(lambda: world.hub.workload(name="train").status.state.name == "CANCELLED")


def test_a_job_that_fails_or_is_cancelled_ends_at_home(world):
    k8s_objects.apply(world.home, for_hub("broken", run_s=1, exit_code=1), for_hub("unwanted"))
    eventually(lambda: status_in(world.home, "unwanted").get("ready"))
    world.hub.cancel(name="unwanted")
    for name in ("broken", "unwanted"):
        assert eventually(lambda name=name: "Failed" in (found := conditions(world.home, name)) and found)[-2:] == [
            "FailureTarget",
            "Failed",
        ]
    assert (status_in(world.home, "broken")["failed"], status_in(world.home, "unwanted").get("active")) == (1, None)


def test_a_member_that_cannot_take_the_copy_is_passed_over(world):
    occupy(world.west)
    for cluster in (world.home, world.west):
        cluster.kubectl("create", "namespace", "vision")
    manifest = for_hub("train")
    manifest["metadata"]["namespace"] = "vision"
    k8s_objects.apply(world.home, manifest)
    eventually(lambda: job_in(world.west, "train", "-n", "vision"))
    [event] = eventually(
        lambda: k8s_objects.get(world.home, "events", "-A", "--field-selector=reason=CopyRefused")["items"]
    )
    assert 'copied to east: namespaces "vision" not found' in event["message"]


def test_the_api_server_takes_the_status_of_one_copy_after_that_of_another(world):
    """As after a member is declared lost. It is no hub's Job, so that nothing else writes to it."""
    k8s_objects.apply(world.home, k8s_objects.job("twice", queue="", managedBy="example.com/test"))

    def write(status):
        change = [{"op": "replace", "path": "/status", "value": status}]
        world.home.kubectl("patch", "job", "twice", "--subresource=status", "--type=json", "-p", json.dumps(change))

    def mirror(status, failed_before):
        copy = {"metadata": {"annotations": {"moorage.dev/failed-before": str(failed_before)}}, "status": status}
        write(statuses.mirrored(job_in(world.home, "twice"), copy, "2030-01-03T00:00:00Z"))

    mirror({"startTime": "2030-01-02T00:00:00Z", "active": 2, "failed": 3}, 0)
    complete = {
        "startTime": "2030-01-01T00:00:00Z",
        "completionTime": "2030-01-01T01:00:00Z",
        "succeeded": 2,
        "failed": 1,
    }
    complete["conditions"] = [{"type": "Complete", "status": "True"}]
    with pytest.raises(MoorageError) as refused:
        write(complete)
    assert all(words in str(refused.value) for words in ("failed", "startTime", "SuccessCriteriaMet"))
    mirror({}, 3)
    mirror(complete, 3)
    assert (status_in(world.home, "twice")["failed"], conditions(world.home, "twice")) == (
        4,
        ["SuccessCriteriaMet", "Complete"],
    )
