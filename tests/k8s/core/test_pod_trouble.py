"""What the adapter makes of pods that fail, do not fit, do not start or are not as their template says."""

import json

import pytest

from moorage.model.admission import ObservationKind as Seen
from moorage.model.fleet import GPU, Node, PodSet, Requirement, Selector
from moorage.model.value import replace
from moorage.model.workload import FailedNode, NamespaceQuotaUse
from moorage.model.workload import WorkloadState as State
from moorage_k8s.cache import warning_events
from moorage_k8s.cache.cluster import Cluster
from moorage_k8s.client.events import Events
from moorage_k8s.core.model.job_objects import Demand, Outcome, Template
from moorage_k8s.core.model.objects import Failure, Phase, Pod
from moorage_k8s.core.model.related_objects import RelatedObjects, ResourceQuota, WarningEvent
from moorage_k8s.core.workloads.specs import spec_to_send
from moorage_k8s.kinds import pod_json
from moorage_k8s.kinds.pod_status import failure_of, start_error_of
from tests.k8s.core.test_steps import (
    NODES,
    SPEC,
    assigned,
    binds,
    owner,
    reconcile_input,
    seen,
    step,
    suspended,
    waiting,
    workload,
)

MINUTE_MS = 60_000
RUNNING = workload(State.RUNNING, started_at_ms=2_000)


def failed(rank, at_ms=9_000, rejected=False, **changes):
    return assigned(rank, phase=Phase.FAILED, failure=Failure(rejected, at_ms, "It broke."), **changes)


def knowing(*failed_nodes):
    return workload(State.RUNNING, started_at_ms=2_000, failed_nodes=failed_nodes)


def reported(found, kind):
    return [each for each in found.observations if each.kind is kind]


def foreign(**needs):
    return Pod("foreign", node="n1", needs=PodSet(**needs))


@pytest.mark.parametrize(
    ("n1", "neighbours"),
    [
        (NODES["n1"], [foreign(requests={GPU: 1})]),
        (Node("n1", allocatable={GPU: 7}), []),
        (Node("n1", allocatable={GPU: 8, "pods": 1}), [foreign()]),
    ],
)
def test_a_pod_is_not_bound_where_it_no_longer_fits(n1, neighbours):
    pods, nodes = (assigned(0), waiting(1), assigned(2)), NODES | {"n1": n1}
    found = step(RUNNING, owner(), *pods, nodes=nodes, pods_on=lambda name: neighbours if name == "n1" else [])
    assert (binds(found), [each.ranks for each in reported(found, Seen.RANKS_LOST)]) == ({}, [(1,)])


def test_the_pods_of_one_step_are_counted_against_each_other():
    given = replace(RUNNING.status.assignments[0], nodes=("n0", "n1", "n1"))
    sharing = replace(RUNNING, status=replace(RUNNING.status, assignments=(given,)))
    assert binds(step(sharing, owner(), assigned(0), waiting(1), waiting(2))) == {"p1": "n1"}


@pytest.mark.parametrize(("rejected", "kind"), [(True, Seen.POD_REJECTED), (False, Seen.POD_FAILED)])
def test_a_retry_waits_for_admission_to_hear_of_the_failure_and_then_follows_its_word(rejected, kind):
    pods = assigned(0), failed(1, rejected=rejected), waiting(1), assigned(2)
    first = step(RUNNING, owner(), *pods)
    assert (binds(first), [(each.nodes, each.at_ms) for each in reported(first, kind)]) == ({}, [(("n1",), 9_000)])
    moved = step(knowing(FailedNode("n1", 9_000, avoid_until_ms=1)), owner(), *pods)
    assert (binds(moved), seen(moved)) == ({}, [Seen.SHORT, Seen.RANKS_LOST])
    assert binds(step(knowing(FailedNode("n1", 9_000)), owner(), *pods)) == {"p1": "n1"}


def test_the_failure_that_ends_a_job_is_reported_before_its_end():
    assert seen(step(RUNNING, owner(outcome=Outcome(False)), failed(1))) == [Seen.POD_FAILED, Seen.FAILED]


def test_ranks_that_crash_because_a_peer_did_are_not_held_against_their_nodes():
    pods = failed(0, 12_000, started_at_ms=2_000), failed(1, 9_000, started_at_ms=2_000)
    assert [each.nodes for each in reported(step(RUNNING, owner(), *pods), Seen.POD_FAILED)] == [("n1",)]
    assert not reported(step(knowing(FailedNode("n1", 9_000)), owner(), *pods), Seen.POD_FAILED)


def test_a_task_that_crashes_where_others_succeed_is_not_held_against_its_node():
    pods = replace(assigned(1, phase=Phase.SUCCEEDED, exited_at_ms=5_000), uid="done"), failed(1, started_at_ms=6_000)
    assert not reported(step(RUNNING, owner(Demand(3, independent=True)), *pods), Seen.POD_FAILED)


def test_a_pod_that_restarts_in_place_on_a_bad_node_ends_its_attempt():
    pods = assigned(0), assigned(1, failure=Failure(False, 9_000, "It broke.")), assigned(2)
    assert seen(step(knowing(FailedNode("n1", 9_000, avoid_until_ms=1, may_return=True)), owner(), *pods)) == []
    assert seen(step(knowing(FailedNode("n1", 9_000, avoid_until_ms=1)), owner(), *pods)) == [Seen.BROKEN]


def test_ranks_that_all_restart_in_place_are_reported_together():
    pods = (assigned(rank, failure=Failure(False, 9_000 + 1_000 * rank, "It broke.")) for rank in range(3))
    assert [each.nodes for each in reported(step(RUNNING, owner(), *pods), Seen.POD_FAILED)] == [("n0", "n1", "n2")]


def test_an_independent_task_does_not_crash_because_another_did():
    tasks, pod = owner(Demand(3, independent=True)), failed(0, 12_000, started_at_ms=2_000)
    assert reported(step(knowing(FailedNode("n1", 9_000)), tasks, pod), Seen.POD_FAILED)


def test_an_init_container_that_keeps_failing_is_no_progress_even_while_it_runs():
    running_again = {"state": {"running": {}}, "lastState": {"terminated": {"exitCode": 1}}}
    assert start_error_of(pod_json.decode(json.dumps({"status": {"initContainerStatuses": [running_again]}})).status)


def test_an_old_refusal_counts_only_after_an_attempt_that_failed():
    related = complaining("u", "FailedCreate", 100, 900)
    assert seen(step(workload(), owner(), related=related, at_ms=31_000)) == []
    assert seen(step(workload(failures=1), owner(), related=related, at_ms=31_000)) == [Seen.BROKEN]


def ended(code, reason="Error"):
    return {"name": "main", "state": {"terminated": {"exitCode": code, "reason": reason}}}


@pytest.mark.parametrize(
    ("status", "rejected"),
    [
        ({"reason": "OutOfnvidia.com/gpu"}, True),
        ({"reason": "UnexpectedAdmissionError", "containerStatuses": [ended(137, "ContainerStatusUnknown")]}, True),
        ({"reason": "Evicted", "message": "Pod was rejected: The node had condition: [DiskPressure]."}, True),
        ({"reason": "SysctlForbidden", "message": "Pod was rejected: forbidden sysctl"}, False),
        ({"containerStatuses": [ended(128, "StartError")]}, False),
        ({"initContainerStatuses": [ended(1)]}, False),
        ({"reason": "Evicted", "message": "Usage of EmptyDir volume exceeds the limit"}, None),
        ({"reason": "DeadlineExceeded", "containerStatuses": [ended(143)]}, None),
        ({"containerStatuses": [ended(137, "OOMKilled")]}, None),
        ({"containerStatuses": [ended(143)], "conditions": [{"type": "DisruptionTarget", "status": "True"}]}, None),
    ],
)
def test_which_ends_of_a_pod_are_its_nodes_doing_or_may_be(status, rejected):
    item = pod_json.decode(json.dumps({"status": {"phase": "Failed", "startTime": "2026-01-01T00:00:00Z"} | status}))
    failure = failure_of(item, in_a_job=True)
    assert (failure and failure.rejected) is rejected


def pulling(rank, **changes):
    return assigned(rank, phase=Phase.PENDING, started_at_ms=2_000, **changes)


def complaining(key, reason, first_at_ms, last_at_ms):
    return RelatedObjects(warning_events={key: WarningEvent(reason, "It cannot be done.", first_at_ms, last_at_ms)})


@pytest.mark.parametrize(
    ("last", "related", "at_work"),
    [
        (pulling(2), RelatedObjects(), True),
        (pulling(2, start_error="ImagePullBackOff"), RelatedObjects(), False),
        (pulling(2), complaining("old2", "FailedMount", 3_000, 38 * MINUTE_MS), False),
        (pulling(2), complaining("old2", "FailedMount", 3_000, 4_000), True),
        (assigned(2, phase=Phase.PENDING), RelatedObjects(), False),
    ],
)
def test_a_slow_start_is_vouched_for_only_while_every_node_is_at_work_on_it(last, related, at_work):
    found = step(workload(), owner(), assigned(0), pulling(1), last, related=related, at_ms=40 * MINUTE_MS)
    assert seen(found) == [Seen.STARTING] * at_work


@pytest.mark.parametrize(("failing_for_ms", "told"), [(20_000, []), (60_000, [Seen.BROKEN, Seen.POD_FAILED])])
def test_a_node_that_keeps_failing_to_make_a_sandbox_is_given_up(failing_for_ms, told):
    related = complaining("old2", "FailedCreatePodSandBox", 3_000, 3_000 + failing_for_ms)
    assert seen(step(workload(), owner(), assigned(0), assigned(1), pulling(2), related=related, at_ms=70_000)) == told


def test_a_gang_whose_pods_are_refused_is_given_up_after_half_a_minute_unless_it_has_started():
    related = complaining("u", "FailedCreate", 2_000, 9_000)
    patient = step(workload(), owner(), waiting(0), related=related, at_ms=30_000)
    assert (seen(patient), patient.requeue_at_ms, patient.event.reason) == ([], 31_000, "CreationRefused")
    assert seen(step(workload(), owner(), waiting(0), related=related, at_ms=31_000)) == [Seen.BROKEN]
    assert seen(step(workload(), owner(), waiting(0, created_at_ms=25_000), related=related, at_ms=31_000)) == []
    assert seen(step(RUNNING, owner(), assigned(0), assigned(1), related=related, at_ms=31_000)) == [Seen.SHORT]


@pytest.mark.parametrize(("namespace", "counts"), [("vision", True), ("speech", False)])
def test_an_event_counts_only_in_the_namespace_of_the_pod_that_it_names(namespace, counts):
    cluster = Cluster(Events(None))
    cluster.pods.put(pulling(0, namespace="vision"))
    event = {"metadata": {"namespace": namespace}, "reason": "FailedMount", "involvedObject": {"uid": "old0"}}
    warning_events.take(cluster, event)
    assert ("old0" in cluster.related.warning_events) is counts


def with_template(gpus):
    return replace(SPEC, pod_sets=(replace(SPEC.pod_sets[0], requests={GPU: gpus}),))


def test_a_waiting_job_that_is_edited_to_be_smaller_is_smaller_and_keeps_its_sidecar():
    pods = (waiting(rank, requests={GPU: 8, "cpu": 500}) for rank in range(3))
    grown = spec_to_send(reconcile_input(workload(), owner(), *pods), spec_mismatch=True)
    edited = spec_to_send(
        reconcile_input(replace(workload(State.PENDING), spec=grown), suspended(spec=with_template(1)))
    )
    assert edited.pod_sets[0].requests == {GPU: 1, "cpu": 500}


def test_a_workload_counts_against_the_resource_quotas_whose_scopes_it_is_in():
    def quota(*scopes, **hard):
        return ResourceQuota(hard, scopes=Selector(scopes))

    quotas = {
        "all": quota(**{f"requests.{GPU}": 1, "limits.cpu": 1, "pods": 1, "memory": 1}),
        "high": quota(Requirement("PriorityClass", "In", ("high",)), pods=1),
        "low": quota(Requirement("PriorityClass", "In", ("low",)), pods=1),
        "timed": quota(Requirement("Terminating", "Exists"), pods=1),
    }
    sizes = {"containers": [{"resources": {"requests": {"cpu": "1"}, "limits": {"cpu": "2"}}}]}
    job = suspended(demand=Demand(2, pinned=True), templates=(Template(sizes=sizes, priority_class="high"),))
    spec = spec_to_send(reconcile_input(None, job, related=RelatedObjects(resource_quotas={"": quotas})))
    assert spec.namespace_quotas == (
        NamespaceQuotaUse("ResourceQuota /all", {f"requests.{GPU}": 16, "limits.cpu": 4_000, "pods": 2}),
        NamespaceQuotaUse("ResourceQuota /high", {"pods": 2}),
    )
