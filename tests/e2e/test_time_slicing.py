"""Budgets, notice and maintenance on a real API server, with one node and slices of a few seconds."""

import time
from datetime import datetime
from itertools import pairwise

import pytest

from moorage.client import Client
from moorage.model.workload import Funding, StopCause
from moorage_sandbox.nodes import gke_nodes
from tests.support.adapter_rights import adapter_kubeconfig
from tests.support.commands import eventually, moorage_up
from tests.support.job_manifests import items, pods_of, reaches, status_once
from tests.support.k8s_objects import GPU, apply, delete_all, get, job, labelled, native, patch, queues

pytestmark = pytest.mark.slow

SLICE_S, NOTICE_S = 4, 3
TEAMS = ("speech", "vision")


@pytest.fixture(scope="module")
def cluster(installed_plane):
    installed_plane.add_nodes(gke_nodes(1, 1, 1))
    terms = {"minRuntime": f"{SLICE_S}s", "maxMinRuntime": "1h", "notice": f"{NOTICE_S}s"}
    apply(
        installed_plane,
        queues()[0],
        native("Settings", "default", budgetWindow="60s", drainConditions=["Maintenance"]),
        native("Queue", "lab", quota=[{"flavor": "gpu", "nominal": {GPU: 8}}], **terms),
        *(native("Queue", team, parent="lab", budget="50%") for team in TEAMS),
    )
    return installed_plane


@pytest.fixture(scope="module")
def up(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("up")
    with moorage_up(folder, "--data", folder, "--kubeconfig", adapter_kubeconfig(cluster)) as running:
        yield running


@pytest.fixture
def client(cluster, up):
    with Client(up.grpc) as connected:
        yield connected
        delete_all(cluster, "jobs,pods")
        eventually(lambda: all(each.status.state.finished for each in connected.workloads()))


def endless(name, team, **labels):
    marks = {f"moorage.dev/{key.replace('_', '-')}": value for key, value in ({"queue": team} | labels).items()}
    return labelled(job(name, pods=1, queue=None), marks)


def event(cluster, name, reason, words=""):
    def written():
        found = items(cluster, "events", f"--field-selector=involvedObject.name={name},reason={reason}")
        return next((each["message"] for each in found if words in each["message"]), None)

    return eventually(written)


def test_two_teams_take_turns_on_one_node(cluster, client):
    apply(cluster, *(endless(team, team) for team in TEAMS))
    for team in TEAMS:
        status_once(client, team, lambda status: status.attempt >= 2 and status.started_at_ms)
        eventually(lambda team=team: client.workload(name=team).status.preemptions >= 2)

    runs = sorted((each for each in client.intervals() if each.end_at_ms), key=lambda each: each.start_at_ms)
    assert {run.queue for run in runs[:2]} == {f"Queue/{team}" for team in TEAMS}
    assert all(run.funding is Funding.FUNDED for run in runs)
    assert all(run.end_at_ms - run.start_at_ms >= SLICE_S * 1000 for run in runs)
    assert all(before.end_at_ms <= after.start_at_ms for before, after in pairwise(runs))
    for team in TEAMS:
        assert not get(cluster, "job", team)["status"].get("failed")
        event(cluster, team, "Preempted")
        event(cluster, team, "Notice", "to save its work")


def test_a_waiting_job_is_told_its_promised_start(cluster, client):
    apply(cluster, endless("long", "vision", min_runtime="1h"))
    protected_until_ms = reaches(client, "long", "RUNNING").protected_until_ms
    apply(cluster, endless("next", "speech"))
    promised = status_once(client, "next", lambda status: status.reservation).reservation
    assert promised.promised_at_ms >= protected_until_ms
    event(cluster, "next", "Waiting", "promised a start by")


def test_each_checkpoint_of_a_job_reaches_admission(cluster, client):
    apply(cluster, endless("saving", "vision"))
    admitted_s = reaches(client, "saving", "RUNNING").admitted_at_ms // 1000
    for saved_s in admitted_s + 1, admitted_s + 2:
        eventually(lambda saved_s=saved_s: time.time() > saved_s)
        cluster.kubectl("annotate", "job", "saving", "--overwrite", f"moorage.dev/last-checkpoint={saved_s}")
        status_once(client, "saving", lambda status, saved_s=saved_s: status.checkpoint_at_ms == saved_s * 1000)


def test_a_node_condition_drains_its_node_after_notice(cluster, client):
    def condition(status):
        change = f'{{"status": {{"conditions": [{{"type": "Maintenance", "status": "{status}"}}]}}}}'
        cluster.kubectl("patch", "node", node, "--subresource=status", "-p", change)

    def notice(duration):
        patch(cluster, "queues.moorage.dev", "lab", {"spec": {"notice": duration}})

    notice("15s")
    apply(cluster, endless("patient", "vision"))
    [node] = reaches(client, "patient", "RUNNING").assignments[0].nodes
    condition("True")
    stop = reaches(client, "patient", "STOPPING").stop
    assert stop.cause is StopCause.MAINTENANCE
    told = eventually(lambda: pods_of(cluster, "patient")[0]["metadata"]["annotations"].get("moorage.dev/leave-at"))
    assert datetime.fromisoformat(told).timestamp() == stop.leave_at_ms // 1000

    reaches(client, "patient", "PENDING")
    assert client.intervals(client.workload(name="patient").spec.uid)[-1].end_at_ms >= stop.leave_at_ms
    assert not pods_of(cluster, "patient")
    notice(f"{NOTICE_S}s")
    condition("False")
    assert reaches(client, "patient", "RUNNING").attempt == 2
