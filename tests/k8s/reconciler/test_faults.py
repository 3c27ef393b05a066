"""Nodes, pods, watches and calls that go wrong, on a real API server behind a proxy that fails on cue."""

import asyncio
import json
from functools import partial

import pytest
from aiohttp import web

from moorage.model.workload import StopCause, WaitCause
from moorage.model.workload import WorkloadState as State
from moorage.store import terms
from moorage_k8s.client import informer
from tests.k8s.proxy import is_list, is_watch, proxy_for, refusal
from tests.support.adapter_rights import adapter_kubeconfig
from tests.support.k8s_objects import cluster_queue, deployment, job, kueue, native, pod
from tests.support.scene import BLOCK, INDEX, member, named, node, scene_on, urgent, with_one_queue, with_pod_spec
from tests.support.system import eventually

pytestmark = pytest.mark.slow

ALWAYS_RETRIED = {"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}]}


@pytest.fixture(scope="module")
def cluster(installed_plane):
    return with_one_queue(installed_plane)


@pytest.fixture
async def proxy(cluster, tmp_path):
    async with proxy_for(adapter_kubeconfig(cluster), tmp_path) as running:
        yield running


@pytest.fixture
async def scene(cluster, database_url, proxy):
    async with scene_on(cluster, database_url, kubeconfig=proxy.kubeconfig) as running:
        yield running


def foreign(name, on):
    return pod(name, queue=None, nodeName=on, tolerations=[{"operator": "Exists"}])


def sturdy(name, **spec):
    return job(name, backoffLimit=9, backoffLimitPerIndex=9, podFailurePolicy=ALWAYS_RETRIED, **spec)


def budget(app, least):
    spec = {"minAvailable": least, "selector": {"matchLabels": {"app": app}}}
    return named("policy/v1", "PodDisruptionBudget", app, spec=spec)


async def allows(scene, name, count):
    await scene.kubectl("wait", f"pdb/{name}", f"--for=jsonpath={{.status.disruptionsAllowed}}={count}")


async def test_a_terminating_pod_holds_its_node_and_is_charged_but_blocks_no_other_node(scene):
    await scene.add_nodes("n1")
    await scene.apply(native("Settings", "default", stopTimeout="1s"))
    await scene.apply(pod("v", terminationGracePeriodSeconds=1))
    await scene.kubectl("annotate", "pod", "v", "sandbox.moorage.dev/unkillable=1")
    await scene.runs("v")
    await scene.kubectl("delete", "pod", "v", "--wait=false")
    await scene.apply(pod("p"))
    await scene.until("p", lambda status: status.wait)
    assert await scene.free_gpus() == {"n1": 0}

    await scene.add_nodes("n2")
    assert (await scene.runs("p")).assignments[0].nodes == ("n2",)
    await scene.stop("adapter")
    scene.start_adapter()
    await scene.apply(pod("q"))
    await scene.until("q", lambda status: status.wait and status.wait.cause is not WaitCause.STALLED)
    assert (await scene.free_gpus(), len(await scene.intervals())) == ({"n1": 0, "n2": 0}, 2)
    await scene.event("v", "Stuck")
    assert (await scene.charged(), await scene.free_gpus()) == (16, {"n1": 0, "n2": 0})

    await scene.kubectl("annotate", "pod", "v", "sandbox.moorage.dev/unkillable-")
    assert (await scene.runs("q")).assignments[0].nodes == ("n1",)


@pytest.mark.parametrize("fault", ["lost reply", 409, 429, 503, "adapter dies"])
async def test_a_gang_ends_whole_whatever_happens_to_its_third_bind(scene, proxy, fault):
    await scene.add_nodes("n1", "n2", "n3", "n4")
    struck = asyncio.Event()

    async def meddle(request):
        if not request.path.endswith("/binding") or proxy.count("POST", "/binding") != 3:
            return None
        struck.set()
        if fault == "adapter dies":
            await asyncio.Future()
        if fault in ("lost reply", 409):
            (await proxy.forward(request)).close()
        if fault == "lost reply":
            request.transport.abort()
        return refusal(fault if isinstance(fault, int) else 500)

    proxy.meddle = meddle
    await scene.apply(job("g", pods=3))
    await struck.wait()
    if fault == "adapter dies":
        await scene.stop("adapter")
        scene.start_adapter()
    status = await scene.reaches("g", State.RUNNING, attempt=1)
    assert (await scene.nodes_of(), len(await scene.pods("g"))) == (sorted(status.assignments[0].nodes), 3)


async def test_a_pod_group_with_one_bind_refused_is_rolled_back_whole(scene, proxy):
    async def meddle(request):
        return refusal(403) if request.path.endswith("/g2/binding") else None

    proxy.meddle = meddle
    await scene.add_nodes("n1", "n2", "n3", "n4")
    await scene.apply(*(member(pod(f"{group}{index}"), group, 3, index) for group in "gh" for index in range(3)))
    await scene.runs("h")
    assert [each["metadata"]["name"] for each in await scene.bound()] == ["h0", "h1", "h2"]
    assert ((await scene.status("g")).started_at_ms, await scene.charged()) == (0, 24)


async def test_a_short_spell_of_not_ready_evicts_nothing_and_takes_no_new_pod(scene, proxy):
    await scene.add_nodes("n1", "n2")
    await scene.apply(job("g", gpus=6))
    before = await scene.runs("g")
    await scene.add_nodes("n3")
    await scene.set_ready("n2", False)
    await scene.apply(job("small", pods=2, gpus=2))
    assert "n2" not in (await scene.runs("small")).assignments[0].nodes
    await scene.set_ready("n2", True)
    await scene.kubectl("delete", "job", "small")
    await scene.becomes(scene.free_gpus, {"n1": 2, "n2": 2, "n3": 8})
    assert await scene.status("g") == before


@pytest.mark.parametrize("loss", ["taint", "reclaim"])
async def test_a_lost_rank_takes_the_spare_in_its_block_before_a_newcomer_does(scene, loss):
    await scene.add_nodes("n1", "n2")
    gang = sturdy("g")
    gang["spec"]["template"]["metadata"]["annotations"]["kueue.x-k8s.io/podset-required-topology"] = BLOCK
    await scene.apply(gang)
    rank = (await scene.runs("g")).assignments[0].nodes.index("n2")
    (kept,) = await scene.bound(f"{INDEX}={1 - rank}")
    await scene.stop("adapter")
    await scene.add_nodes("n3")
    if loss == "taint":
        await scene.kubectl("taint", "node", "n2", "broken:NoExecute")
    else:
        await scene.kubectl("delete", "node", "n2")
    await scene.kubectl("delete", "pod", "-l", f"{INDEX}={rank}")
    await scene.apply(job("x", pods=1))
    scene.start_adapter()
    await scene.becomes(partial(scene.nodes_of, f"job-name=g,{INDEX}={rank}"), ["n3"])
    assert (await scene.status("g")).attempt == 1
    assert (await scene.bound(f"job-name=g,{INDEX}={1 - rank}"))[0]["metadata"]["uid"] == kept["metadata"]["uid"]
    assert (await scene.status("x")).state is State.PENDING


async def test_a_gang_with_no_spare_in_its_block_starts_again_in_another(scene):
    await scene.add_nodes("n1", "n2")
    gang = job("g")
    gang["spec"]["template"]["metadata"]["annotations"]["kueue.x-k8s.io/podset-required-topology"] = BLOCK
    await scene.apply(gang)
    await scene.runs("g")
    await scene.add_nodes(node("n3", "b1"), node("n4", "b1"))
    await scene.kubectl("delete", "node", "n2")
    again = await scene.reaches("g", State.RUNNING, attempt=2)
    assert (again.stop.cause, await scene.nodes_of()) == (StopCause.NODE_LOST, ["n3", "n4"])


@pytest.mark.parametrize(("late", "queue_goes"), [("pods", False), ("nodes", False), ("pods", True)])
async def test_a_restart_decides_nothing_from_a_partial_view(scene, proxy, late, queue_goes):
    await scene.add_nodes("n1", "n2")
    await scene.apply(kueue("LocalQueue", "brief", {"clusterQueue": "gpus"}), foreign("f", "n2"))
    await scene.apply(job("r", pods=1, queue="brief"))
    await scene.runs("r")
    await scene.apply(job("p", pods=1))
    await scene.until("p", lambda status: status.wait)
    await scene.stop("adapter")
    await scene.stop("services")
    if queue_goes:
        await scene.kubectl("delete", "localqueue", "brief")
    listed = asyncio.Event()

    async def meddle(request):
        if is_list(request, late):
            await listed.wait()

    proxy.meddle, proxy.requests = meddle, []
    scene.start_services()
    scene.start_adapter()
    await eventually(lambda: any(is_watch(each, "jobs") for each in proxy.requests))
    await scene.waits("p", WaitCause.STALLED)
    listed.set()
    await scene.until("p", lambda status: status.wait and status.wait.cause is not WaitCause.STALLED)
    assert await scene.free_gpus() == {"n1": 0, "n2": 0}
    assert (proxy.count("POST", "/binding"), proxy.count("PATCH", "/jobs/r"), proxy.count("PATCH", "/jobs/p")) == (
        0,
        0,
        0,
    )
    await scene.reaches("r", State.RUNNING, attempt=1)


@pytest.mark.parametrize("gap", ["status", "event", "silence"])
async def test_what_happens_in_a_gap_of_the_watch_is_found_by_one_list(scene, proxy, gap, monkeypatch):
    if gap == "silence":
        await scene.stop("adapter")
        monkeypatch.setattr(informer, "WATCH_S", 2)
        monkeypatch.setattr(informer, "SILENCE_S", 5)
        scene.start_adapter()
    await scene.add_nodes("n1")
    await scene.apply(pod("r"))
    await scene.runs("r")
    await scene.add_nodes("n2")
    expired = web.Response(text=json.dumps({"type": "ERROR", "object": {"code": 410}}) + "\n")
    answers = {"status": [refusal(410)], "event": [expired], "silence": []}[gap]

    async def meddle(request):
        return answers.pop() if is_watch(request, "pods") and answers else None

    proxy.muted.add("pods")
    await scene.kubectl("delete", "pod", "r", "--force")
    await scene.apply(foreign("f", "n2"))
    proxy.meddle, proxy.requests = meddle, []
    proxy.end_watches("pods")
    if gap == "silence":
        proxy.muted.add("pods")
    await eventually(lambda: any(is_list(each, "pods") for each in proxy.requests))
    proxy.muted.clear()
    await scene.apply(job("p", pods=1))
    assert (await scene.runs("p")).assignments[0].nodes == ("n1",)
    assert (await scene.charged(), await scene.free_gpus()) == (8, {"n1": 0, "n2": 0})
    assert sum(is_list(each, "pods") for each in proxy.requests) == 1


async def test_a_late_eviction_spares_a_new_pod_of_the_same_name(scene, proxy, monkeypatch):
    monkeypatch.setattr(terms, "_MIN_NOTICE_IF_ONCE_MS", 1_000)
    await scene.add_nodes("n1")
    await scene.apply(pod("w-0"))
    await scene.runs("w-0")
    asked, replaced = asyncio.Event(), asyncio.Event()

    async def meddle(request):
        if request.path.endswith("/eviction"):
            asked.set()
            await replaced.wait()

    proxy.meddle = meddle
    await scene.apply(urgent(job("high", pods=1)))
    await asked.wait()
    await scene.add_nodes("n2")
    await scene.kubectl("delete", "pod", "w-0", "--force")
    await scene.apply(pod("w-0", nodeSelector={"kubernetes.io/hostname": "n2"}))
    await scene.kubectl("delete", "job", "high")
    await scene.becomes(scene.nodes_of, ["n2"])
    replaced.set()
    await scene.becomes(scene.free_gpus, {"n1": 8, "n2": 0})
    assert await scene.nodes_of() == ["n2"]
    assert sorted(bool(each.end_at_ms) for each in await scene.intervals()) == [False, True]


async def test_objects_go_with_no_help_and_keep_the_finalizers_of_others(scene):
    await scene.add_nodes("n1", "n2")
    await scene.apply(cluster_queue("doomed"), kueue("LocalQueue", "doomed", {"clusterQueue": "doomed"}))
    await scene.kubectl("create", "namespace", "lab")
    in_lab = job("in-lab", pods=1), kueue("LocalQueue", "team", {"clusterQueue": "gpus"})
    for each in in_lab:
        each["metadata"]["namespace"] = "lab"
    guarded = pod("astray", queue="nowhere")
    guarded["metadata"]["finalizers"] = ["example.com/keep"]
    await scene.apply(*in_lab, guarded, member(pod("half"), "half", 2), job("last", pods=1, queue="doomed", stop_s=1))
    await scene.runs("lab/in-lab", "last")
    await scene.waits("half", WaitCause.INCOMPLETE)
    await scene.kubectl("annotate", "job", "last", "moorage.dev/hold=true")
    await scene.kubectl("delete", "clusterqueue/doomed", "localqueue/doomed", "pod/half")
    await scene.kubectl("delete", "pod", "astray", "--wait=false")
    await scene.reaches("last", State.PENDING)
    everything = (await scene.get("pods,jobs,clusterqueues,localqueues", "-A"))["items"]
    finalizers = {name for each in everything for name in each["metadata"].get("finalizers", ())}
    assert finalizers - {"batch.kubernetes.io/job-tracking"} == {"example.com/keep"}
    await scene.patch("pod", "astray", {"metadata": {"finalizers": None}})

    await scene.stop("adapter")
    await scene.kubectl("delete", "namespace", "lab", "--wait=false")
    await scene.kubectl("wait", "-n", "lab", "job/in-lab", "--for=delete")
    scene.start_adapter()
    await scene.becomes(scene.free_gpus, {"n1": 8, "n2": 8})
    assert await scene.charged() == 0
    for name in ("half", "astray", "lab/in-lab"):
        await scene.until(name, lambda status: status.state.finished)


async def test_a_disruption_budget_caps_the_victims_and_is_named(scene, proxy):
    await scene.add_nodes("n1", "n2")
    await scene.apply(deployment("serve"), budget("serve", 1))
    await allows(scene, "serve", 1)
    await scene.apply(urgent(job("both")))
    await scene.until("both", lambda status: status.wait and "default/serve" in status.wait.message)
    assert proxy.count("POST", "/eviction") == 0
    await scene.kubectl("delete", "job", "both")
    await scene.apply(urgent(job("one", pods=1)))
    await scene.runs("one")
    assert (proxy.count("POST", "/eviction"), len(await scene.bound("app=serve"))) == (1, 1)


async def test_a_budget_that_tightens_after_planning_spares_the_victim(scene, proxy):
    await scene.add_nodes("n1", "n2")
    await scene.apply(deployment("serve"), budget("serve", 1))
    await allows(scene, "serve", 1)

    async def meddle(request):
        if request.path.endswith("/eviction"):
            proxy.meddle = None
            await scene.apply(budget("serve", 2))
            await allows(scene, "serve", 0)

    proxy.meddle = meddle
    await scene.apply(urgent(job("one", pods=1)))
    await eventually(lambda: proxy.count("POST", "/eviction"))
    await scene.until("one", lambda status: status.state is State.PENDING and status.wait)
    assert (proxy.count("DELETE"), await scene.nodes_of("app=serve")) == (0, ["n1", "n2"])
    await scene.apply(budget("serve", 1))
    await scene.runs("one")


async def test_a_budget_protects_a_job_too_although_suspending_asks_no_budget(scene):
    await scene.add_nodes("n1", "n2")
    low = job("low")
    low["spec"]["template"]["metadata"]["labels"] = {"app": "low"}
    await scene.apply(low, budget("low", 1))
    await allows(scene, "low", 1)
    await scene.apply(urgent(job("one", pods=1)))
    await scene.until("one", lambda status: status.wait and "default/low" in status.wait.message)
    await scene.reaches("low", State.RUNNING, attempt=1)
    await scene.kubectl("delete", "pdb", "low")
    await scene.runs("one")


TERMS = ("budget", "min-runtime", "notice", "max-grace")


async def with_terms(scene, **terms):
    pairs = (f"moorage.dev/{key.replace('_', '-')}={value}" for key, value in terms.items())
    await scene.kubectl("annotate", "--overwrite", "localqueue", "team", *pairs)


async def test_a_disruption_budget_delays_the_stop_of_unguaranteed_work_by_the_longest_grace(scene):
    await scene.add_nodes("n1", "n2")
    await with_terms(scene, budget="1", min_runtime="0s", notice="0s", max_grace="3s")
    try:
        low = with_pod_spec(job("low", pods=1), terminationGracePeriodSeconds=1)
        low["spec"]["template"]["metadata"]["labels"] = {"app": "low"}
        serve = with_pod_spec(deployment("serve", 1), terminationGracePeriodSeconds=1)
        await scene.apply(low, serve, budget("low", 1), budget("serve", 1))
        await scene.runs("low")
        await scene.becomes(scene.free_gpus, {"n1": 0, "n2": 0})
        await scene.apply(urgent(with_pod_spec(job("both"), terminationGracePeriodSeconds=1)))
        assert "No quota guarantees them" in (await scene.event("low", "EvictionBlocked"))["message"]
        await scene.runs("both")
    finally:
        await scene.kubectl("annotate", "localqueue", "team", *(f"moorage.dev/{each}-" for each in TERMS))


async def test_a_pod_deleted_with_a_long_grace_gets_only_the_longest_once_it_is_stopped(scene):
    await scene.add_nodes("n1")
    await scene.apply(pod("slow", stop_s=100_000))
    await scene.runs("slow")
    await scene.kubectl("delete", "pod", "slow", "--grace-period=2592000", "--wait=false")
    await scene.apply(urgent(job("next", pods=1)))

    async def grace():
        return (await scene.get("pod", "slow"))["metadata"]["deletionGracePeriodSeconds"]

    await scene.becomes(grace, 3_600)
    await scene.kubectl("delete", "pod", "slow", "--force", "--grace-period=0")
    await scene.runs("next")
