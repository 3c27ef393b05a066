"""Pods that already have a node."""

from moorage.manifests.running import RunningPods
from moorage.model.fleet import GPU, PodSet, Ranks
from moorage.model.placement import Allocation
from tests.manifests.inputs import K, pod, read

INDEX = "batch.kubernetes.io/job-completion-index"


def owned_by(job, kind="Job"):
    return {"ownerReferences": [{"kind": kind, "name": job, "controller": True}]}


def ranked(index, node, phase="Running", started="2026-01-01T00:00:09Z"):
    status = {"phase": phase, "startTime": started}
    return pod(
        f"train-{index}", 8, {INDEX: str(index)}, meta=owned_by("train"), status=status, nodeName=node, priority=5
    )


def test_a_jobs_unfinished_pods_are_one_allocation_in_rank_order():
    pods = ranked(10, "c"), ranked(2, "b", started="2026-01-01T00:00:00Z"), ranked(0, "a"), ranked(1, "x", "Succeeded")
    bundle = read({"apiVersion": "v1", "kind": "List", "items": list(pods)})
    gang = Allocation("Job/default/train", (PodSet(count=3, requests={GPU: 8}),), (Ranks(("a", "b", "c")),))
    assert (bundle.running, bundle.workloads) == ((gang,), ())
    assert bundle.running_pods == {gang.id: RunningPods(priority=5, started_at_ms=1_767_225_600_000)}


def test_jobsets_and_groups_are_gangs_and_other_pods_stand_alone():
    in_set, in_group = {"jobset.sigs.k8s.io/jobset-name": "set"}, {f"{K}pod-group-name": "g"}
    bundle = read(
        pod("leader", 0, labels=in_set, meta=owned_by("set-leader-0"), nodeName="a"),
        pod("worker", 8, labels=in_set, meta=owned_by("set-workers-0"), nodeName="b"),
        *(pod(name, labels=in_group, nodeName=name) for name in "cd"),
        *(pod(name, meta=owned_by("web", "ReplicaSet"), nodeName=name) for name in "ef"),
    )
    assert {each.id: [ranks.nodes for ranks in each.ranks] for each in bundle.running} == {
        "JobSet/default/set": [("a",), ("b",)],
        "PodGroup/default/g": [("c", "d")],
        "Pod/default/e": [("e",)],
        "Pod/default/f": [("f",)],
    }
    assert bundle.running_pods["Pod/default/e"] == RunningPods(0, 0)


def test_a_waiting_pod_of_something_that_runs_is_no_new_workload():
    in_group = {f"{K}pod-group-name": "g"}
    bundle = read(ranked(0, None, "Pending"), pod("a", labels=in_group, nodeName="a"), pod("b", labels=in_group))
    assert bundle.workloads == ()
    assert [each.subject.rpartition(" ")[2] for each in bundle.warnings] == ['"train-0"', '"b"']
