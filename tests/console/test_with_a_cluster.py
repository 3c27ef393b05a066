"""The pages in a real browser, as the real adapter follows one cluster and a real Prometheus."""

import asyncio
import re
import threading
from contextlib import AsyncExitStack
from types import SimpleNamespace
from uuid import uuid4

import pytest
from aiohttp import web
from playwright.sync_api import expect, sync_playwright

from moorage.client import Client
from moorage.leadership import engine
from moorage.model.config import Config, Drain
from moorage_console.site import Console
from tests.support.browser import QUIET, chromium
from tests.support.commands import eventually
from tests.support.gpu_metrics import gpu_exporter, prometheus_of
from tests.support.k8s_objects import apply, get, job, kueue, pod
from tests.support.lab_client import text_of
from tests.support.scene import HOSTNAME, node, urgent, with_one_queue, with_pod_spec
from tests.support.system import System

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]
NODES = ("graceful", "doomed", "shared", "idle", "measured", "crashing", "emptied")


async def _serve(stack, cluster, database_url, prometheus):
    system = await stack.enter_async_context(System(cluster, database_url, prometheus=prometheus, sample_s=1))
    app = web.Application()
    Console(system.address, system.address, None, needs_token=False, any_host=False).add_to(app)
    runner = web.AppRunner(app)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    return system.address, f"http://127.0.0.1:{runner.addresses[0][1]}"


@pytest.fixture(scope="module")
def site(installed_plane, postgres, tmp_path_factory):
    """Each test has a node of its own. The services run on another thread, as the browser's driver takes this one."""
    loop, stack = asyncio.new_event_loop(), AsyncExitStack()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    with (
        pytest.MonkeyPatch.context() as patch,
        gpu_exporter() as exporter,
        prometheus_of(exporter, tmp_path_factory.mktemp("prometheus")) as prometheus,
    ):
        patch.setattr(engine, "_LONGEST_SAMPLE_S", 1)
        cluster = with_one_queue(installed_plane)
        cluster.add_nodes([node(name) for name in NODES])
        strict = kueue("LocalQueue", "strict", {"clusterQueue": "gpus"})
        strict["metadata"]["annotations"] = {"moorage.dev/idle-after": "1s", "moorage.dev/idle-grace": "4s"}
        apply(cluster, strict)
        started = _serve(stack, cluster, postgres.new_database(uuid4().hex), prometheus)
        try:
            grpc, http = asyncio.run_coroutine_threadsafe(started, loop).result()
            with Client(grpc) as client, sync_playwright() as playwright:
                page = playwright.chromium.launch(executable_path=chromium(), args=QUIET).new_page(base_url=http)
                yield SimpleNamespace(cluster=cluster, client=client, page=page, readings=exporter.pods["/plain"])
        finally:
            asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()
            loop.call_soon_threadsafe(loop.stop)


def on(name, manifest):
    return with_pod_spec(manifest, nodeSelector={HOSTNAME: name})


def until(site, name, holds):
    """Returns the address of its page."""
    [workload] = eventually(
        lambda: [each for each in site.client.workloads() if each.spec.name == name and holds(each.status)]
    )
    return f"/workload?uid={workload.spec.uid}"


def reaches(site, name, state):
    return until(site, name, lambda status: status.state.name == state)


def run(site, manifest):
    """Returns the address of its page, and the name of its pod."""
    name = manifest["metadata"]["name"]
    apply(site.cluster, manifest)
    path = reaches(site, name, "RUNNING")
    return path, get(site.cluster, "pods", "-l", f"job-name={name}")["items"][0]["metadata"]["name"]


def said(site, path, region=""):
    site.page.goto(path)
    part = site.page.get_by_role("region", name=region) if region else site.page.get_by_role("main")
    return text_of(part.inner_html())


def event(site, name, reason):
    selector = f"--field-selector=involvedObject.name={name},reason={reason}"
    return eventually(lambda: get(site.cluster, "events", selector)["items"])[0]["message"]


def test_a_victim_is_shown_as_stopping_and_on_its_node_until_its_grace_period_is_over(site):
    slow = with_pod_spec(on("graceful", job("slow", pods=1, stop_s=600)), terminationGracePeriodSeconds=600)
    victim, its_pod = run(site, slow)
    apply(site.cluster, urgent(on("graceful", job("eager", pods=1))))
    assert "Evicted work is leaving" in said(site, reaches(site, "eager", "CLAIMED"), "Now")
    assert re.match(r"Stopping .*default/eager", said(site, victim, "Now"))
    eventually(lambda: "deletionTimestamp" in get(site.cluster, "pod", its_pod)["metadata"])
    assert re.search(r"default/slow .* 8 Stopping", said(site, "/fleet?node=graceful", "Workloads"))
    site.cluster.kubectl("delete", "pod", its_pod, "--force", "--grace-period=0")
    reaches(site, "eager", "RUNNING")
    assert "Evicted by default/eager" in said(site, victim, "Attempts")


def test_a_lost_node_is_told_of_on_its_own_page_its_domains_and_its_workloads(site):
    path, _ = run(site, on("doomed", job("stranded", pods=1)))
    not_ready = '{"status": {"conditions": [{"type": "Ready", "status": "False"}]}}'
    site.cluster.kubectl("patch", "node", "doomed", "--subresource=status", "-p", not_ready)
    eventually(lambda: "It stopped being ready." in said(site, "/fleet?node=doomed"))
    assert "doomed Not ready" in said(site, "/fleet?path=b0", "Health")
    site.cluster.kubectl("delete", "node", "doomed")
    reaches(site, "stranded", "PENDING")
    assert "It lost doomed, and no other node could take the pods" in said(site, path, "Attempts")


def test_kubectl_drain_is_not_told_of_as_a_lost_node(site):
    path, _ = run(site, on("emptied", job("moved", pods=1)))
    site.cluster.kubectl("drain", "emptied")
    reaches(site, "moved", "PENDING")
    assert "A drain removed its pods on emptied" in said(site, path, "Attempts")
    assert "Cordoned. It was cordoned." in said(site, "/fleet?node=emptied")


def test_unmanaged_pods_are_shown_as_holding_gpus_that_a_drain_does_not_free(site):
    apply(site.cluster, pod("stranger", gpus=3, queue="", nodeName="shared"))
    eventually(lambda: "Pods that Moorage does not manage hold 3 of its GPUs." in said(site, "/fleet?node=shared"))
    expect(site.page.get_by_role("region", name="Legend")).to_contain_text("3 of 8 GPUs held")
    site.client.apply(config=Config.of([Drain("node/shared", ("shared",))]))
    assert "The drain does not remove them." in said(site, "/fleet?node=shared", "Now")


def test_measured_utilisation_reaches_the_overview(site):
    _, its_pod = run(site, on("measured", job("busy", pods=1, gpus=2)))
    site.readings[its_pod] = [100, 50]
    eventually(lambda: "75%" in said(site, "/", "Utilisation"))
    del site.readings[its_pod]


def test_an_idle_run_is_warned_in_the_events_words_and_then_told_how_to_come_back(site):
    path, its_pod = run(site, on("idle", job("dozing", pods=1, gpus=1, queue="strict")))
    site.readings[its_pod] = [0]
    until(site, "dozing", lambda status: status.idle_evict_at_ms)
    warned = said(site, path, "Now")
    assert event(site, "dozing", "Idle") in warned
    reaches(site, "dozing", "PENDING")
    assert re.search(r"On hold\. .*idle.* Release it with `moorage release`\.", said(site, path, "Now"))
    del site.readings[its_pod]
    site.client.release(name="dozing", namespace="default")
    assert said(site, reaches(site, "dozing", "RUNNING"), "Now").startswith("Running")


def test_a_failed_job_says_why_as_its_event_does(site):
    apply(site.cluster, on("crashing", job("faulty", pods=1, run_s=1, exit_code=3)))
    now = said(site, reaches(site, "faulty", "FAILED"), "Now")
    assert re.search(r"backoff limit.* 3\b", now)
    assert event(site, "faulty", "WorkloadFailed") in now
