"""The adapter between real services and a real API server and Job controller, on three nodes of 8 GPUs."""

import asyncio
import time

import pytest

from moorage.model.workload import StopCause, WaitCause
from moorage.model.workload import WorkloadState as State
from moorage.v1 import admission_pb2
from moorage_sandbox.nodes import gke_nodes
from tests.support.k8s_objects import GPU, apply, cluster_queue, delete_all, job, kueue, labelled, native, queues
from tests.support.scene import allow_unqueued
from tests.support.system import System, eventually

pytestmark = pytest.mark.slow

NODES = gke_nodes(1, 1, 3)
INDEX = "batch.kubernetes.io/job-completion-index"
FAIL_ON_ANY_EXIT = {"rules": [{"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [0]}}]}


@pytest.fixture(scope="module")
def cluster(installed_plane):
    allow_unqueued(installed_plane)
    installed_plane.add_nodes(NODES)
    apply(installed_plane, *queues())
    return installed_plane


@pytest.fixture
async def system(cluster, database_url):
    async with System(cluster, database_url) as running:
        yield running
    delete_all(cluster, "jobs,pods")
    cluster.kubectl("delete", "settings", "--all")


def nodes_by_index(pods):
    running = [pod for pod in pods if pod["status"]["phase"] == "Running"]
    running.sort(key=lambda pod: pod["metadata"]["annotations"][INDEX])
    return tuple(pod["spec"]["nodeName"] for pod in running)


def waits(cause):
    return lambda status: status.wait and status.wait.cause is cause


async def test_a_gang_runs_on_its_ranks_and_the_next_starts_when_its_pods_are_gone(system):
    await system.apply(job("first", pods=3, stop_s=1))
    first = await system.reaches("first", State.RUNNING)
    pods = await system.pods("first")
    assert nodes_by_index(pods) == first.assignments[0].nodes
    assert all(GPU in [each["key"] for each in pod["spec"]["tolerations"]] for pod in pods)

    await system.apply(job("second", pods=3, run_s=0.1))
    assert (await system.event("second", "Waiting"))["type"] == "Normal"
    assert "Attempt 1" in (await system.event("first", "Admitted"))["message"]
    assert await system.pods("second") == []
    await system.kubectl("delete", "job", "first")
    # The kubelets fail a pod that does not fit, so success shows that none was bound too early.
    await system.reaches("second", State.SUCCEEDED, attempt=1)


async def test_completions_take_turns_and_a_real_failure_fails(system):
    turns = job("turns", pods=2, run_s=0.1, completions=5, completionMode="NonIndexed")
    await system.apply(turns, job("crash", pods=1, run_s=0.1, exit_code=1))
    await system.reaches("turns", State.SUCCEEDED, attempt=1)
    await system.reaches("crash", State.FAILED)
    assert len({pod["spec"]["nodeName"] for pod in await system.pods("turns")}) == 2


async def test_a_deleted_pods_replacement_takes_its_node(system):
    await system.apply(job("mend", pods=3, backoffLimit=1, backoffLimitPerIndex=1))
    status = await system.reaches("mend", State.RUNNING)
    await system.kubectl("delete", "pod", "-l", f"job-name=mend,{INDEX}=1", "--wait=false")

    async def whole_again():
        pods = [pod for pod in await system.pods("mend") if "deletionTimestamp" not in pod["metadata"]]
        return nodes_by_index(pods) == status.assignments[0].nodes

    await eventually(whole_again)
    assert (await system.status("mend")).attempt == 1


async def test_stopping_spends_no_retries_and_a_cancelled_job_stays_suspended(system):
    await system.apply(job("frail", podFailurePolicy=FAIL_ON_ANY_EXIT))
    await system.reaches("frail", State.RUNNING)
    await system.kubectl("annotate", "job", "frail", "moorage.dev/hold=true")
    await system.reaches("frail", State.PENDING)
    await system.kubectl("annotate", "job", "frail", "moorage.dev/hold-")
    await system.reaches("frail", State.RUNNING, attempt=2)

    await system.admission.Cancel(admission_pb2.CancelRequest(workload={"name": "frail"}))
    await system.reaches("frail", State.CANCELLED)
    frail = await system.get("job", "frail")
    assert frail["spec"]["suspend"]
    assert "failed" not in frail["status"]
    assert nodes_by_index(await system.pods("frail")) == ()


async def test_a_job_that_its_owner_suspends_is_held_until_the_owner_resumes_it(system):
    await system.apply(job("paused"))
    await system.reaches("paused", State.RUNNING)
    await system.patch("job", "paused", {"spec": {"suspend": True}})
    await system.until("paused", waits(WaitCause.HELD))
    await system.patch("job", "paused", {"spec": {"suspend": False}})
    await system.reaches("paused", State.RUNNING, attempt=2)


async def test_a_foreign_pod_holds_its_node_until_it_has_exited(system):
    template = job(gpus=1, stop_s=1)["spec"]["template"]
    template["metadata"]["name"] = "foreign"
    template["spec"]["nodeName"] = NODES[0]["metadata"]["name"]
    await system.apply({"apiVersion": "v1", "kind": "Pod"} | template)
    await system.kubectl("wait", "pod/foreign", "--for=jsonpath={.status.phase}=Running")
    await system.apply(job("whole", pods=3))
    await system.until("whole", lambda status: status.wait)
    await system.kubectl("delete", "pod", "foreign", "--wait=false")
    await system.reaches("whole", State.RUNNING, attempt=1)


async def test_a_gang_with_one_bind_refused_is_rolled_back_whole(system):
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods/binding"]}
    policy = {
        "matchConstraints": {"resourceRules": [rule]},
        "validations": [{"expression": "!request.name.startsWith('barred-1-')", "message": "not this one"}],
    }
    common = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": "bar"}}
    in_force = {"policyName": "bar", "validationActions": ["Deny"]}
    await system.apply(
        common | {"kind": "ValidatingAdmissionPolicy", "spec": policy},
        common | {"kind": "ValidatingAdmissionPolicyBinding", "spec": in_force},
    )
    # The API server reloads its policies once a second.
    await asyncio.sleep(1.5)
    await system.apply(job("barred", pods=3), job("behind", pods=3))
    await system.reaches("behind", State.RUNNING, attempt=1)
    barred = await system.until("barred", waits(WaitCause.BACKING_OFF))
    assert (barred.stop.cause, barred.started_at_ms) == (StopCause.BROKEN, 0)
    assert "not this one" in (await system.event("barred", "BindRefused"))["message"]

    await system.kubectl("delete", "validatingadmissionpolicybinding", "bar")
    await asyncio.sleep(1.5)
    await system.kubectl("delete", "job", "behind")
    await system.admission.Release(admission_pb2.ReleaseRequest(workload={"name": "barred"}))
    # It needs every GPU, so it can run only if no pod of an earlier attempt is left.
    status = await system.reaches("barred", State.RUNNING)
    running = [pod for pod in await system.pods("barred") if pod["status"]["phase"] == "Running"]
    assert [pod["metadata"]["annotations"]["moorage.dev/attempt"] for pod in running] == [str(status.attempt)] * 3


async def test_bad_objects_get_warnings_and_stall_nothing(system):
    unreadable = job("unreadable")
    levels = {f"kueue.x-k8s.io/podset-{how}-topology": "rack" for how in ("required", "preferred")}
    unreadable["spec"]["template"]["metadata"]["annotations"] |= levels
    racked = job("racked")
    racked["spec"]["template"]["metadata"]["annotations"]["kueue.x-k8s.io/podset-required-topology"] = "rack"
    checked = cluster_queue("checked", concurrentAdmissionPolicy={"migration": {"mode": "TryPreferredFlavors"}})
    good = job("good")
    good["metadata"]["annotations"] = {"kueue.x-k8s.io/prebuilt-workload-name": "mine"}
    bad = cluster_queue("negative", -8), unreadable, job("astray", queue="nowhere"), job("vast", gpus=16)
    await system.apply(*bad, racked, checked, good)
    await system.reaches("good", State.RUNNING)
    reasons = {"negative": "Invalid", "unreadable": "Invalid", "astray": "Misconfigured", "vast": "NeverFits"}
    for name, reason in reasons.items():
        assert (await system.event(name, reason))["type"] == "Warning"
    assert '"rack"' in (await system.event("racked", "Misconfigured"))["message"]
    assert "spec.concurrentAdmissionPolicy" in (await system.event("checked", "Ignored"))["message"]
    assert "prebuilt-workload-name" in (await system.event("good", "Ignored"))["message"]


async def test_what_happened_while_the_adapter_was_down_is_made_good(system):
    await system.apply(job("ends", pods=1, run_s=2), job("goes", pods=1), job("stays", pods=1))
    for name in ("ends", "goes", "stays"):
        await system.reaches(name, State.RUNNING)
    await system.stop("adapter")
    await system.kubectl("delete", "job", "goes", "--cascade=foreground")
    await system.kubectl("wait", "job/ends", "--for=condition=Complete")
    invalid = {"metadata": {"labels": {"kueue.x-k8s.io/queue-name": ""}}}
    await system.patch("job", "stays", invalid)
    await system.apply(job("new"))
    back_at_ms = time.time() * 1000
    system.start_adapter()
    await system.reaches("new", State.RUNNING)
    assert (await system.reaches("ends", State.SUCCEEDED)).finished_at_ms < back_at_ms
    assert not (await system.status("goes")).state.holds_nodes
    await system.reaches("stays", State.RUNNING, attempt=1)


async def test_restarts_of_admission_and_of_the_api_server_stop_no_pod(system):
    await system.apply(job("steady"))
    await system.reaches("steady", State.RUNNING)
    before = {pod["metadata"]["uid"] for pod in await system.pods("steady")}
    await system.stop("services")
    await asyncio.to_thread(system.cluster.restart_api_server)
    system.start_services()
    await system.apply(job("after", pods=1))
    await system.reaches("after", State.RUNNING)
    assert {pod["metadata"]["uid"] for pod in await system.pods("steady")} == before
    await system.reaches("steady", State.RUNNING, attempt=1)


async def test_jobs_made_in_the_same_second_line_up_in_the_order_of_their_making(system):
    names = [f"in-line-{letter}" for letter in "hcfagdbe"]
    await system.apply(*(job(name, gpus=16) for name in names))
    arrivals = [(await system.reaches(name, State.PENDING)).arrival for name in names]
    assert arrivals == sorted(arrivals)


async def test_a_preempted_job_hears_who_took_its_place_and_completes_with_no_retry_spent(system):
    cohort = kueue("Cohort", "lab", {}, "v1beta2")
    owner = cluster_queue("owner", 24, cohortName="lab", preemption={"reclaimWithinCohort": "Any"})
    locals_ = (kueue("LocalQueue", name, {"clusterQueue": name}) for name in ("owner", "guest"))
    await system.apply(cohort, owner, cluster_queue("guest", 0, cohort="lab"), *locals_)
    await system.apply(job("victim", pods=3, queue="guest", run_s=6, stop_s=2))
    await system.reaches("victim", State.RUNNING)
    await system.apply(job("urgent", pods=1, queue="owner", run_s=0.1))
    await system.reaches("urgent", State.SUCCEEDED, attempt=1)
    assert "default/urgent" in (await system.event("victim", "Preempted"))["message"]
    assert (await system.reaches("victim", State.SUCCEEDED, attempt=2)).preemptions == 1
    status = (await system.get("job", "victim"))["status"]
    assert (status["succeeded"], status.get("failed", 0)) == (3, 0)


async def test_a_routed_job_runs_in_the_first_queue_that_can_take_it(system):
    pools = (native("Queue", name, quota=[{"flavor": "gpu", "nominal": {GPU: 8}}]) for name in ("cheap", "dear"))
    rules = [{"labels": {"spend": "high"}, "queues": ["cheap", "dear"]}, {"queues": ["cheap"]}]
    await system.apply(*pools, native("Route", "gpu", rules=rules))
    for name, spend in (("early", "high"), ("thrifty", "low"), ("lavish", "high")):
        labels = {"moorage.dev/route": "gpu", "moorage.dev/spend": spend}
        await system.apply(labelled(job(name, pods=1, queue=None), labels))
    assert (await system.reaches("early", State.RUNNING)).queue == "Queue/cheap"
    assert (await system.reaches("lavish", State.RUNNING)).queue == "Queue/dear"
    await system.until("thrifty", waits(WaitCause.OVER_QUOTA))
    assert await system.pods("thrifty") == []


async def test_a_gang_that_stays_short_is_requeued_and_one_that_mends_is_not(system):
    await system.apply(job("limping", backoffLimit=9, backoffLimitPerIndex=9, stop_s=2))
    await system.reaches("limping", State.RUNNING)
    for _ in range(2):
        await system.kubectl("delete", "pod", "-l", f"job-name=limping,{INDEX}=1", "--wait=false")
        await system.until("limping", lambda status: status.short_at_ms)
        assert (await system.until("limping", lambda status: not status.short_at_ms)).attempt == 1

    await system.apply(native("Settings", "default", recoveryTimeout="1s"))
    await system.kubectl("delete", "pod", "-l", f"job-name=limping,{INDEX}=0", "--wait=false")
    assert (await system.until("limping", waits(WaitCause.BACKING_OFF))).stop.cause is StopCause.NOT_READY


async def test_finished_jobs_never_run_again_once_admission_has_forgotten_them(system):
    def forgotten(name):
        return system.until(name, lambda status: status.state is State.UNSPECIFIED)

    await system.apply(native("Settings", "default", keepFinished="0s"))
    limited = labelled(job("limited", pods=1), {"kueue.x-k8s.io/max-exec-time-seconds": "3"})
    await system.apply(job("done", pods=1, run_s=2), limited)
    await system.reaches("done", State.RUNNING)
    await forgotten("done")
    assert (await system.reaches("limited", State.FAILED)).stop.cause is StopCause.TIME_LIMIT
    assert (await system.event("limited", "TimeLimit"))["type"] == "Warning"

    await system.stop("adapter")
    system.start_adapter()
    await system.apply(job("later", pods=3))
    await system.reaches("later", State.RUNNING, attempt=1)
    assert [(await system.status(name)).state for name in ("done", "limited")] == [State.UNSPECIFIED, State.FAILED]
    assert (await system.get("job", "limited"))["spec"]["suspend"]
    await system.kubectl("delete", "job", "limited")
    await forgotten("limited")
