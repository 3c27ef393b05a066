"""`explain`, `hold`, `release`, `cancel`, dry runs and the calendar's commands against `moorage up`."""

import json
import re

import pytest
import yaml

from moorage.client import Client
from moorage.model.admission import Observation, ObservationKind
from moorage.model.config import Config, Flavor, Terms, ref_of
from moorage.model.value import replace
from moorage.model.workload import WorkloadState
from moorage_cli.common.views import shown_time
from tests.support import job_manifests
from tests.support.builders import HIGH, RECLAIM, job, local, nodes, team
from tests.support.commands import eventually, moorage, moorage_up, refusal, succeed

pytestmark = pytest.mark.slow
HOUR_MS = 3_600_000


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
    # Its forecast may arrive or move between the two calls.
    forecast = dict.fromkeys(("expected_start", "likely_start_by", "forecast_basis"))
    assert told["workload"] | forecast == up.get("workloads", "second")[-1] | forecast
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
    _, start, evict, wait = (line.split(maxsplit=4) for line in table[:4])
    assert "default/huge would start sooner:" in table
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


@pytest.fixture
def protecting(up):
    """Team a's runs are protected for an hour, and may be for four. The calendar is emptied afterwards."""
    [queue] = (each.queue for each in up.client.queues() if each.queue.name == "ClusterQueue/a")
    terms = Terms(min_runtime_ms=HOUR_MS, max_min_runtime_ms=4 * HOUR_MS)
    up.client.apply(config=Config.of([replace(queue, terms=terms)]))
    yield up
    entries = [*(each.drain for each in up.client.drains()), *(each.booking for each in up.client.bookings())]
    up.client.apply(config=Config.of([queue]), removed_config=map(ref_of, entries))


def test_a_waiting_workload_has_a_forecast_that_is_not_called_a_promise(protecting):
    up = protecting
    submit(up, job("full", "2x8"))
    [uid] = submit(up, job("next"))
    eventually(lambda: up.client.workload(uid).status.forecast)
    running, waiting = (each for each in up.get("workloads") if each["state"] in ("ADMITTED", "PENDING"))
    assert (running["expected_start"], running["likely_start_by"], waiting["promised_start"]) == (None, None, None)
    assert waiting["submitted_at"] < waiting["expected_start"] <= waiting["likely_start_by"]
    assert re.search(
        r"Forecast: +It is expected to start at 2.*\n +This is a forecast, not a promise", up.run("explain", "next")
    )
    assert "default/more: It is expected to start at" in up.run(
        "submit", "more", "-q", "LocalQueue/default/a", "--dry-run"
    )


def test_extend_lengthens_protection_up_to_the_cap(protecting):
    up = protecting
    [uid] = submit(up, job("long"))
    until_ms = up.client.workload(uid).status.protected_until_ms + 2 * HOUR_MS
    assert up.run("extend", "long", "2h") == f"Workload/default/long is protected until {shown_time(until_ms)}\n"
    assert refusal("extend", "long", "2h", "--server", up.grpc).startswith("Workload/default/long: DURATION: ")
    assert up.client.workload(uid).status.protected_until_ms == until_ms


def test_a_node_has_several_windows_and_undrain_removes_one_or_all(protecting):
    up = protecting
    for day in "123":
        up.run("drain", "n1", f"--at=2100-01-0{day}T06:00Z", "--for=4h", f"--reason=part {day}")
    up.run("drain", "n2", "--at=2100-02-01T00:00Z")
    first, *_ = listed = up.get("drains", "n1")
    assert [each["reason"] for each in listed] == ["part 1", "part 2", "part 3"]
    assert (first["start"], first["end"]) == ("2100-01-01T06:00:00.000Z", "2100-01-01T10:00:00.000Z")
    assert "no drain of these" in refusal("undrain", "n1", "--at=2100-01-02T07:00Z", "--server", up.grpc, code=1)
    up.run("undrain", "n1", "--at=2100-01-02T06:00Z")
    assert [each.drain.reason for each in up.client.drains()] == ["part 1", "part 3", ""]
    assert up.run("undrain", "n1") == "1 node undrained\n"
    assert up.run("undrain", "--name=node/n2") == "1 drain removed\n"
    assert up.client.drains() == []


def test_the_dry_run_of_a_window_names_the_run_whose_protection_it_cuts(protecting):
    up = protecting
    [uid] = submit(up, job("wide", "2x8"))
    until = shown_time(up.client.workload(uid).status.protected_until_ms)
    said = up.run("drain", "n1", "--in=30m", "--for=1h", "--dry-run")
    assert re.search(f"leave +run +default/wide .* cuts its protection short of {until}", said)
    assert up.client.drains() == []
    assert "outlasts this drain: default/wide" in moorage("drain", "n1", "--for=10m", "--server", up.grpc).stderr


def test_a_booking_is_tried_made_listed_and_cancelled_and_its_name_is_kept(protecting):
    up = protecting
    asked = "book", "rush", "-q", "ClusterQueue/a", "--nodes=2", "--from=2100-01-01T00:00Z"
    assert re.search(r"would be booked.*n1, n2.*48\.0 GPU-hours", up.run(*asked, "--for=3h", "--dry-run"), re.S)
    assert up.client.bookings() == []
    [made] = json.loads(up.run(*asked, "--for=3h", "-o", "json"))["bookings"]
    assert (made["nodes"], made["gpu_hours"], made["end"]) == (["n1", "n2"], 48, "2100-01-01T03:00:00.000Z")
    assert "already the name of" in refusal(*asked, "--for=1h", "--server", up.grpc, code=1)
    clash = refusal("book", "other", *asked[2:], "--for=1h", "--server", up.grpc, code=1)
    assert re.match("Booking/other: --from: .*2100-01-01T03:0", clash)
    assert up.get("bookings") == [made]
    assert up.run("delete", "booking", "rush") == "Booking/rush deleted\n"
    assert up.client.bookings() == []


def test_a_booking_in_the_past_is_told_a_start_that_works_and_work_can_be_sent_to_it(protecting):
    up = protecting
    asked = "book", "soon", "-q", "ClusterQueue/a", "--nodes=1", "--for=1h"
    [start] = re.findall(r"in the past.* (\S+Z)", refusal(*asked, "--from=2001-01-01", "--server", up.grpc))
    up.run(*asked, f"--from={start}")
    up.run("submit", "mine", "-q", "LocalQueue/default/a", "--booking=soon")
    assert eventually(lambda: up.get("workloads", "mine")[0]["expected_start"]).startswith(start.removesuffix("Z"))
    assert "mine" in up.run("describe", "booking", "soon").partition("Workloads")[2]
    assert 'no booking "late"' in refusal("submit", "x", "--booking=late", "--server", up.grpc, code=1)
