"""Checks that the cluster, the ledger and what clients were told all agree."""

from collections import Counter, defaultdict
from urllib.parse import urlsplit

from moorage.model.workload import WorkloadState as S
from moorage_k8s.core import label_names
from tests.faults import accounts
from tests.faults.load import SENTINELS
from tests.support.builders import gpus_of
from tests.support.commands import eventually
from tests.support.k8s_objects import get

JOB_NAME = "batch.kubernetes.io/job-name"


def running_pods(cluster):
    pods = get(cluster, "pods", "--field-selector=status.phase=Running")["items"]
    return {pod["metadata"]["uid"] for pod in pods if "deletionTimestamp" not in pod["metadata"]}


def _check_acknowledgements(load, workloads, history):
    events = Counter((each.subject, each.event) for each in history)
    for name in (*load.submitted, *load.jobs):
        counts = [events[f"default/{name}", event] for event in ("SUBMITTED", "SUCCEEDED")]
        assert counts == [1, 1], f"the ledger has {name} submitted {counts[0]} times and finished {counts[1]} times"
    known = {each.spec.uid: each for each in workloads}
    for name, uid in load.submitted.items():
        assert uid in load.ended and uid in known, f"{name} was acknowledged and is lost"
        assert (known[uid].spec.name, known[uid].status.state) == (name, S.SUCCEEDED)


def _check_cluster(cluster, load, workloads, history):
    """A Job has no retries, so it fails if a kubelet refuses one of its pods or if one is taken away badly."""
    states = {each.spec.uid: each.status.state for each in workloads}
    jobs = get(cluster, "jobs")["items"]
    assert {job["metadata"]["name"] for job in jobs} >= {*load.jobs, *SENTINELS}
    for job in jobs:
        name, status = job["metadata"]["name"], job["status"]
        assert not status.get("failed"), f"{name} has a failed pod"
        assert states[job["metadata"]["uid"]] is (S.RUNNING if name in SENTINELS else S.SUCCEEDED), name
        assert name in SENTINELS or status["succeeded"] == job["spec"]["completions"], name
    placed = {(each.uid, each.attempt): each.ranks[0].nodes for each in history if each.event == "ADMITTED"}
    for pod in get(cluster, "pods")["items"]:
        seat = pod["metadata"]["annotations"]
        node = placed[seat[label_names.WORKLOAD], int(seat[label_names.ATTEMPT])][int(seat[label_names.RANK])]
        assert pod["spec"]["nodeName"] == node, f"{pod['metadata']['name']} is not where the ledger has it"
    stops = {(each.subject, each.cause) for each in history if each.event == "STOPPING" and each.cause != "PREEMPTED"}
    assert not stops, f"stopped for no other workload: {stops}"


def _check_charges(workloads, history, intervals):
    by_uid = defaultdict(list)
    for each in intervals:
        by_uid[each.uid].append(each)
    for each in workloads:
        accounts.check_one_workload(by_uid[each.spec.uid], gpus_of(each.spec))
        assert any(not part.end_at_ms for part in by_uid[each.spec.uid]) == (each.spec.name in SENTINELS)
    accounts.check_nodes(history, intervals, 8)


def _check_processes(deployment):
    secrets = [deployment.secrets.admin, urlsplit(deployment.postgres.url).password]
    secrets += (deployment.secrets.folder / "tls.key").read_text().splitlines()[1:2]
    for replica in deployment.everyone():
        assert replica.process.poll() is None, f"{replica.name} exited"
        assert not any(secret in replica.log.read_text() for secret in secrets)
        assert not (errors := [each for each in replica.logged() if each["level"] == "error"]), (
            replica.name,
            errors[0],
        )
    for service in ("admission", "k8s"):
        eventually(lambda replicas=deployment.replicas[service]: sum(each.leads for each in replicas) == 1)


def check(deployment, load, sentinel_pods):
    """Waits for all work to end first. Returns the history."""
    admission, ledger = deployment.client(), deployment.client("ledger")

    def at_rest():
        names = {each.spec.name: each.status.state.finished for each in admission.workloads()}
        return {name for name, over in names.items() if not over} == set(SENTINELS) and names.keys() >= set(load.jobs)

    eventually(at_rest, 240)
    workloads, history = admission.workloads(), ledger.history()
    _check_acknowledgements(load, workloads, history)
    _check_cluster(deployment.cluster, load, workloads, history)
    _check_charges(workloads, history, ledger.intervals())
    assert running_pods(deployment.cluster) == sentinel_pods, "a job that nothing evicted has lost a pod"
    _check_processes(deployment)
    return history
