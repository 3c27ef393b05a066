"""Each kind of workload, from kubectl to running pods, on a real API server and its controllers."""

import json
from functools import partial
from pathlib import Path

import pytest
import yaml

from moorage.model.workload import StopCause, WaitCause
from moorage.model.workload import WorkloadState as State
from moorage.store import terms
from tests.k8s.jobset_controller import PREFIX, define_jobsets, jobset_controller
from tests.support.k8s_objects import apply, cluster_queue, deployment, job, jobset, kueue, labelled, pod
from tests.support.scene import INDEX, RANK, member, named, node, prepare, scene_on, urgent, with_pod_spec
from tests.support.system import eventually

pytestmark = pytest.mark.slow

GKE = Path(__file__).parents[3] / "examples" / "gke"
COSCHEDULING = "scheduling.x-k8s.io"


@pytest.fixture(scope="module")
def cluster(control_plane):
    open_schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": COSCHEDULING,
        "scope": "Namespaced",
        "names": {"plural": "podgroups", "kind": "PodGroup"},
        "versions": [{"name": "v1alpha1", "served": True, "storage": True, "schema": open_schema}],
    }
    definition = named("apiextensions.k8s.io/v1", "CustomResourceDefinition", f"podgroups.{COSCHEDULING}", spec=spec)
    apply(control_plane, definition)
    define_jobsets(prepare(control_plane))
    return control_plane


@pytest.fixture
async def scene(cluster, database_url):
    async with scene_on(cluster, database_url, "jobsets,") as running:
        yield running


@pytest.mark.parametrize("quota", ["queues.yaml", "queues-gpu-only.yaml"])
async def test_the_pod_groups_of_the_gke_example_each_run_in_one_block(scene, quota):
    await scene.add_nodes(
        *(node(f"{block}-{n}", block) for block, size in (("a", 1), ("b", 2), ("c", 3)) for n in range(size))
    )
    await scene.kubectl("apply", "-f", GKE / "topology.yaml", "-f", GKE / quota)
    await scene.kubectl("create", "-f", GKE / "pod-groups")
    await scene.runs("gpu-leader", "cpu-leader")
    assert await scene.nodes_of("kueue.x-k8s.io/pod-group-name=gpu-leader") == ["c-0", "c-1", "c-2"]
    assert set(await scene.nodes_of("kueue.x-k8s.io/pod-group-name=cpu-leader")) == {"b-0", "b-1"}

    await scene.end_pods("kueue.x-k8s.io/pod-group-name=cpu-leader")
    await scene.reaches("cpu-leader", State.SUCCEEDED)
    pods = list(yaml.safe_load_all((GKE / "pod-groups" / "cpu-leader.yaml").read_text()))
    for each, index in zip(pods, "120", strict=True):
        labelled(each, {"kueue.x-k8s.io/pod-group-name": "leader-first", "kueue.x-k8s.io/pod-group-pod-index": index})
    scene.cluster.kubectl("create", "-f", "-", stdin="\n".join(map(json.dumps, pods)))
    await scene.runs("leader-first")
    placed = await scene.nodes_of("kueue.x-k8s.io/pod-group-name=leader-first")
    assert (len(placed), set(placed)) == (3, {"b-0", "b-1"})


async def test_a_jobset_is_ranked_by_job_and_then_index_and_is_preempted_whole(scene):
    await scene.add_nodes("n1", "n2", "n3", "n4")
    async with jobset_controller(scene.cluster):
        leader = with_pod_spec(job(pods=1, gpus=0), tolerations=[{"operator": "Exists"}])
        await scene.apply(jobset("set", {"leader": (1, leader), "workers": (2, job(pods=2))}))
        status = await scene.runs("set")
        workers = await scene.bound(f"{PREFIX}replicatedjob-name=workers")
        workers.sort(key=lambda pod: [pod["metadata"]["labels"][key] for key in (f"{PREFIX}job-global-index", INDEX)])
        assert tuple(pod["spec"]["nodeName"] for pod in workers) == status.assignments[1].nodes
        assert [pod["metadata"]["annotations"][RANK] for pod in workers] == ["0", "1", "2", "3"]

        await scene.apply(urgent(job("urgent", pods=1)))
        await scene.runs("urgent")
        assert await scene.bound(f"{PREFIX}jobset-name=set") == []
        assert "default/urgent" in (await scene.event("set", "Preempted"))["message"]
        await scene.end_pods("job-name=urgent")
        await scene.reaches("set", State.RUNNING, attempt=2)
        await scene.end_pods(f"{PREFIX}jobset-name=set")
        assert (await scene.reaches("set", State.SUCCEEDED)).preemptions == 1


async def test_a_jobset_that_starts_in_order_holds_the_nodes_of_its_later_jobs(scene):
    await scene.add_nodes("n1", "n2")
    order = {"startupPolicyOrder": "InOrder"}
    async with jobset_controller(scene.cluster):
        await scene.apply(jobset("set", {"a": (1, job(pods=1)), "b": (1, job(pods=1))}, startupPolicy=order))
        await scene.becomes(partial(scene.nodes_of, f"{PREFIX}jobset-name=set"), ["n1", "n2"])
        await scene.reaches("set", State.RUNNING, attempt=1)


async def test_a_bare_pod_waits_its_turn_and_is_evicted_through_the_api(scene, monkeypatch):
    monkeypatch.setattr(terms, "_MIN_NOTICE_IF_ONCE_MS", 1_000)
    await scene.add_nodes("n1")
    await scene.apply(pod("first"))
    await scene.runs("first")
    await scene.apply(pod("second", run_s=0.1))
    await scene.event("second", "Waiting")
    await scene.apply(urgent(pod("urgent", run_s=0.1)))
    await scene.reaches("urgent", State.SUCCEEDED)
    assert (await scene.reaches("first", State.FAILED)).stop.cause is StopCause.PREEMPTED
    await scene.reaches("second", State.SUCCEEDED)


async def test_interleaved_pod_groups_bind_only_when_whole_and_the_older_goes_first(scene):
    await scene.add_nodes("n1", "n2", "n3", "n4")
    pods = [member(pod(f"{group}{index}"), group, 3, index) for index in range(3) for group in "gh"]
    await scene.apply(*pods[:4])
    status = await scene.until("g", lambda now: now.wait and "2 of its 3 pods" in now.wait.message)
    assert status.wait.cause is WaitCause.INCOMPLETE
    await scene.waits("h", WaitCause.INCOMPLETE)
    assert await scene.bound() == []
    await scene.apply(*pods[4:])
    status = await scene.runs("g")
    assert tuple(each["spec"]["nodeName"] for each in await scene.bound()) == status.assignments[0].nodes

    await scene.end_pods("kueue.x-k8s.io/pod-group-pod-index=1,kueue.x-k8s.io/pod-group-name=g", "Failed")
    await scene.apply(member(pod("g1-again"), "g", 3, 1))
    others = sorted({"n1", "n2", "n3", "n4"} - {status.assignments[0].nodes[1]})
    await scene.becomes(partial(scene.nodes_of, "kueue.x-k8s.io/pod-group-name=g"), others)
    await scene.end_pods("kueue.x-k8s.io/pod-group-name=g")
    await scene.reaches("g", State.SUCCEEDED, attempt=1)
    await scene.runs("h")


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet"])
async def test_replicas_are_admitted_and_evicted_a_pod_at_a_time(scene, kind):
    await scene.add_nodes("n1", "n2")
    await scene.apply(deployment("serve", replicas=3, kind=kind))
    serving = partial(scene.nodes_of, "app=serve")
    await scene.becomes(serving, ["n1", "n2"])
    await scene.apply(urgent(job("urgent", pods=1)))
    (taken,) = (await scene.runs("urgent")).assignments[0].nodes
    assert await serving() == sorted({"n1", "n2"} - {taken})
    await scene.end_pods("job-name=urgent")
    await scene.becomes(serving, ["n1", "n2"])


async def test_a_coscheduling_gang_starts_at_its_least_size_and_the_rest_follow_singly(scene):
    await scene.add_nodes("n1", "n2", "n3")
    pods = [labelled(pod(f"co{index}"), {f"{COSCHEDULING}/pod-group": "co"}) for index in range(4)]
    await scene.apply(pods[0])
    assert "does not exist" in (await scene.waits("co", WaitCause.INCOMPLETE)).wait.message
    await scene.apply(named(f"{COSCHEDULING}/v1alpha1", "PodGroup", "co", spec={"minMember": 2}))
    await scene.until("co", lambda status: "1 of its 2" in status.wait.message)
    assert await scene.bound() == []
    await scene.apply(*pods[1:])
    assert len((await scene.runs("co")).assignments[0].nodes) == 2
    await scene.becomes(scene.nodes_of, ["n1", "n2", "n3"])


async def test_a_trainer_and_its_deployment_are_admitted_and_evicted_as_one(scene):
    await scene.add_nodes("n1", "n2", "n3")
    together = {"moorage.dev/group": "rl", "moorage.dev/group-size": "2"}
    await scene.apply(labelled(deployment("rollout", replicas=2), together))
    assert "1 of its 2 objects" in (await scene.waits("rl", WaitCause.INCOMPLETE)).wait.message
    assert await scene.bound() == []
    await scene.apply(labelled(job("trainer", pods=1), together))
    await scene.runs("rl")
    assert await scene.nodes_of() == ["n1", "n2", "n3"]

    await scene.apply(urgent(job("urgent", pods=1)))
    await scene.runs("urgent")
    assert [each["metadata"]["labels"].get("job-name") for each in await scene.bound()] == ["urgent"]
    await scene.end_pods("job-name=urgent")
    assert (await scene.reaches("rl", State.RUNNING, attempt=2)).preemptions == 1

    await scene.end_pods("job-name=trainer")
    await scene.becomes(scene.charged, 16)
    await scene.kubectl("delete", "deployment", "rollout")
    await scene.reaches("rl", State.SUCCEEDED)


async def test_members_that_name_no_queue_take_their_groups(scene):
    await scene.add_nodes("n1", "n2", "n3")
    together = {"moorage.dev/group": "mixed", "moorage.dev/group-size": "2"}
    servers = deployment("store", queue=None, kind="StatefulSet")
    labelled(servers["spec"]["template"], together)
    await scene.apply(servers, labelled(pod("driver"), together))
    await scene.becomes(scene.nodes_of, ["n1", "n2", "n3"])
    assert ((await scene.runs("mixed")).attempt, await scene.charged()) == (1, 24)


async def test_a_pod_too_many_for_its_group_is_told_so(scene):
    await scene.add_nodes("n1", "n2")
    await scene.apply(member(pod("only"), "single", 1))
    await scene.runs("single")
    await scene.apply(member(pod("one-more"), "single", 1))
    await scene.event("one-more", "Surplus")
    assert len(await scene.bound()) == 1


async def test_an_unlabelled_gpu_pod_takes_its_namespaces_default_queue(scene):
    await scene.add_nodes("n1")
    await scene.apply(kueue("LocalQueue", "default", {"clusterQueue": "gpus"}))

    def has_managed_label():
        return "moorage" in apply(scene.cluster, pod("stray", queue=None), flags=["--dry-run=server", "-o", "json"])

    try:
        await eventually(has_managed_label)
        await scene.apply(pod("stray", queue=None))
        await scene.runs("stray")
        assert await scene.charged() == 8
    finally:
        await scene.kubectl("delete", "localqueue", "default")


async def test_the_charge_falls_only_as_the_completions_run_out(scene):
    await scene.add_nodes("n1")
    await scene.apply(job("seven", pods=3, gpus=1, completions=7))
    for done, charge in enumerate([3, 3, 3, 3, 3, 2, 1]):

        async def count():
            return len(await scene.bound())

        await scene.becomes(count, charge)
        await scene.becomes(scene.charged, charge)
        await scene.end_pods(f"{INDEX}={done}")
    await scene.reaches("seven", State.SUCCEEDED, attempt=1)
    assert (await scene.charged(), len(await scene.pods("seven"))) == (0, 7)


async def test_a_job_with_fewer_completions_than_parallelism_is_that_small(scene):
    await scene.add_nodes("n1")
    await scene.apply(cluster_queue("small", 2), kueue("LocalQueue", "small", {"clusterQueue": "small"}))
    await scene.apply(job("two", pods=8, gpus=1, queue="small", completions=2))
    assert (await scene.runs("two")).assignments[0].nodes == ("n1", "n1")
    assert await scene.free_gpus() == {"n1": 6}


async def test_a_failed_rank_is_replaced_alone_on_the_node_of_one_that_has_succeeded(scene):
    await scene.add_nodes("n1", "n2", "n3")
    await scene.apply(job("ranks", pods=3, backoffLimit=3, backoffLimitPerIndex=1))
    nodes = (await scene.runs("ranks")).assignments[0].nodes
    await scene.end_pods(f"{INDEX}=0")
    await scene.becomes(scene.charged, 16)
    await scene.end_pods(f"{INDEX}=1", "Failed")
    await scene.becomes(partial(scene.nodes_of, f"{INDEX}=1"), [nodes[0]])
    assert ((await scene.status("ranks")).attempt, await scene.charged(), len(await scene.pods("ranks"))) == (1, 16, 4)


async def test_three_preemptions_spend_none_of_a_jobs_retries(scene):
    await scene.add_nodes("n1")
    await scene.apply(job("low", pods=1))
    for attempt in (1, 2, 3):
        await scene.reaches("low", State.RUNNING, attempt)
        await scene.apply(urgent(job(f"high{attempt}", pods=1, run_s=0.1)))
        stop = (await scene.reaches("low", State.RUNNING, attempt + 1)).stop
        assert (stop.cause, f"high{attempt}" in stop.message) == (StopCause.PREEMPTED, True)
    await scene.end_pods("job-name=low")
    assert (await scene.reaches("low", State.SUCCEEDED)).preemptions == 3
    assert "failed" not in (await scene.get("job", "low"))["status"]
