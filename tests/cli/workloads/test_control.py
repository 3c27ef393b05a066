"""`explain`, `hold`, `release`, `cancel` and `apply --dry-run` against `moorage up`."""

import json

import pytest
import yaml

from moorage.client import Client
from moorage.model.admission import Observation, ObservationKind
from moorage.model.config import Config, Flavor
from moorage.model.value import replace
from moorage.model.workload import WorkloadState
from tests.support import job_manifests
from tests.support.builders import HIGH, RECLAIM, job, local, nodes, team
from tests.support.commands import eventually, moorage_up, refusal, succeed

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Two nodes. Team a owns both, and team b owns nothing."""
    folder = tmp_path_factory.mktemp("up")
    config = [Flavor("any"), *team("a", 16, cohort="c", preemption=RECLAIM), *team("b", 0, cohort="c")]
    with moorage_up(folder, "--data", folder) as running, Client(running.grpc) as client:
        client.apply(config=Config.of([*config, local("b", "b", namespace="vision")]), nodes=nodes(2))
        yield running, client


@pytest.fixture
def up(server):
    running, client = server
    running.client = client
    running.run = lambda *args: succeed(*args, "--server", running.grpc)
    yield running
    client.report(Observation(each.spec.uid, kind=ObservationKind.DELETED) for each in client.workloads())


def submit(up, *specs):
    """Returns once each has been decided on. Uids are new each time, and differ from names."""
    uids = [each.uid for each in up.client.submit(replace(spec, uid="") for spec in specs)]
    eventually(lambda: all((status := up.client.workload(uid).status).wait or status.attempt for uid in uids))
    return uids


def saved(folder, *manifests):
    path = folder / "input.yaml"
    path.write_text(yaml.safe_dump_all(manifests))
    return path


def manifest(name, queue, pods=1):
    return job_manifests.job(pods) | {"metadata": {"name": name, "labels": {"kueue.x-k8s.io/queue-name": queue}}}


def test_explain_gives_the_place_the_number_the_block_and_the_remedy(up):
    submit(up, job("full", "2x8"))
    submit(up, job("second"), job("first", priority=HIGH))

    told = json.loads(up.run("explain", "second", "-o", "json"))
    [standing] = told["standings"]
    assert told["workload"] == up.get("workloads", "second")[-1]
    assert (standing["place"], standing["waiting"], standing["ahead"]) == (2, 2, ["default/first"])
    assert [(each["kind"], each["value"]) for each in standing["measures"]] == [("PRIORITY", 0)]
    assert [each["cause"] for each in standing["blocks"]] == ["OVER_QUOTA"]
    text = up.run("explain", "default/second")
    for part in "2 of 2 waiting for ClusterQueue/a", standing["blocks"][0]["message"], told["advice"][0]:
        assert text.count(part) == 1
    assert "n1, n2" in up.run("explain", "full")


def test_a_workload_is_held_released_and_cancelled(up):
    [uid] = submit(up, job("train", source=""))
    assert up.run("hold", "train") == "Workload/default/train held\n"
    [held] = up.get("workloads", uid)
    assert (held["state"], held["held"], held["wait"]["cause"]) == ("PENDING", True, "HELD")
    assert up.run("release", "train") == "Workload/default/train released\n"
    eventually(lambda: up.client.workload(uid).status.attempt == 2)
    for _ in range(2):
        assert up.run("cancel", "train") == "Workload/default/train cancelled\n"
    assert "finished as CANCELLED" in refusal("hold", "train", "--server", up.grpc)


def test_cancel_says_when_pods_must_still_leave_and_does_not_claim_work_that_had_ended(up):
    slow, done = submit(up, job("slow"), job("done"))
    assert "until its pods are gone" in up.run("cancel", "slow")
    assert "CANCELLED: " in up.run("get", "workloads", slow)
    up.client.report([Observation(done, kind=ObservationKind.SUCCEEDED)])
    assert "finished as SUCCEEDED" in refusal("cancel", "done", "--server", up.grpc)


def test_release_names_the_source_of_a_hold_that_it_cannot_lift(up):
    submit(up, job("own", held=True))
    assert "runner" in refusal("release", "own", "--server", up.grpc, code=1)


def test_a_workload_is_named_by_name_namespace_or_uid(up):
    here, there = submit(up, job("twin"), job("twin", queue="b", namespace="vision"))

    def found(*words):
        return json.loads(up.run("explain", *words, "-o", "json"))["workload"]["uid"]

    assert found("twin") == here
    for words in ["vision/twin"], ["Workload/vision/twin"], ["twin", "-n", "vision"], [there]:
        assert found(*words) == there
    for words in ["nobody"], ["vision/twin", "-n", "default"], [here, "-n", "vision"]:
        assert words[0] in refusal("cancel", *words, "--server", up.grpc, code=1)
    assert "WORKLOAD" in refusal("cancel", "", "--server", up.grpc)
    assert not up.client.workloads(states=[WorkloadState.STOPPING])


def test_a_dry_run_names_who_would_start_be_evicted_and_wait_and_then_it_happens(up, tmp_path):
    [borrower] = submit(up, job("borrower", "2x8", "b", source=""))
    [queue] = up.get("queues", "ClusterQueue/b")
    assert (queue["quotas"][0]["borrowed"], queue["share"]) == (16, 1)
    path, history = saved(tmp_path, manifest("owner", "a"), manifest("huge", "a", 3)), up.client.history()

    *table, last = up.run("apply", "--dry-run", "-f", path).splitlines()
    _, start, evict, wait = (line.split(maxsplit=4) for line in table)
    assert start == ["start", "default/owner", "LocalQueue/default/a", "8", "-"]
    assert (evict[:2], evict[4].partition(";")[0]) == (["evict", "default/borrower"], "for default/owner")
    assert (wait[:2], wait[4].partition(":")[0]) == (["wait", "default/huge"], "NEVER_FITS")
    assert ("nothing changed" in last, up.client.history()) == (True, history)

    up.run("apply", "-f", path)
    owner = eventually(lambda: next((each for each in up.get("workloads", "owner") if each["nodes"]), None))
    [victim] = up.get("workloads", borrower)
    assert (victim["preemptions"], victim["stop"]["cause"], victim["stop"]["by"]) == (1, "PREEMPTED", owner["uid"])


def test_apply_names_routes_and_settings_and_a_dry_run_stores_neither(up, tmp_path):
    route = {
        "apiVersion": "moorage.dev/v1alpha1",
        "kind": "Route",
        "metadata": {"name": "gpus"},
        "spec": {"rules": [{"queues": ["LocalQueue/b"]}]},
    }
    path = saved(tmp_path, route, {"apiVersion": "config.kueue.x-k8s.io/v1beta2", "kind": "Configuration"})
    [uid] = submit(up, job("routed", queue="", route="gpus"))

    said = up.run("apply", "--dry-run", "-f", path).splitlines()
    assert said[:2] == ["Route/gpus would be applied", "Settings/default would be applied"]
    assert said[3].split()[:2] == ["start", "default/routed"]
    assert up.client.workload(uid).status.attempt == 0
    assert up.run("apply", "-f", path).splitlines() == ["Route/gpus applied", "Settings/default applied"]
    eventually(lambda: up.client.workload(uid).status.attempt)
    assert up.run("get", "workloads", uid).splitlines()[1].split()[2] == "LocalQueue/default/b"
