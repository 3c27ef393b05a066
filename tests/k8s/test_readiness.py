"""Failures that last are logged and make the adapter not ready, on a real API server."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress

import pytest
from aiohttp import web

from moorage.rpc.serving import Server
from moorage_k8s.adapter import Adapter
from moorage_k8s.client.api import LEASES
from moorage_k8s.client.leader_election import LEASE
from moorage_k8s.install import flow_control
from moorage_k8s.kueue.uninstall import uninstall
from moorage_sandbox.host import free_ports
from tests.k8s.proxy import is_list, is_watch, proxy_for
from tests.support.adapter_rights import NAMESPACE, adapter_kubeconfig
from tests.support.k8s_objects import get, job
from tests.support.scene import scene_on, with_one_queue
from tests.support.system import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(installed_plane):
    return with_one_queue(installed_plane)


@asynccontextmanager
async def running(kubeconfig, admission):
    adapter = Adapter(kubeconfig, admission)
    task = asyncio.create_task(adapter.run())
    try:
        yield adapter
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


@asynccontextmanager
async def scene_by(kubeconfig, cluster, database_url):
    """A scene whose adapter can be asked whether it is ready."""
    async with scene_on(cluster, database_url) as scene:
        await scene.stop("adapter")
        async with running(kubeconfig, scene._address) as scene.adapter:
            yield scene


def warnings(caplog, words):
    return [each for each in caplog.records if each.levelname == "WARNING" and words in each.getMessage()]


async def test_a_refused_token_is_logged_once_and_no_adapter_is_ready_until_its_file_has_a_good_one(
    cluster, database_url, tmp_path, caplog
):
    config, token = json.loads(adapter_kubeconfig(cluster).read_text()), tmp_path / "token"
    good, config["users"][0]["user"] = config["users"][0]["user"]["token"], {"tokenFile": "token"}
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    token.write_text("expired")
    async with scene_by(tmp_path / "kubeconfig", cluster, database_url) as scene:
        await eventually(lambda: scene.adapter._api and scene.adapter._api.calls > 3)
        assert not scene.adapter.ready
        assert len(warnings(caplog, "401")) == 1
        token.write_text(good)
        await eventually(lambda: scene.adapter.ready)
    assert good not in caplog.text


async def test_a_standby_or_a_leader_whose_calls_keep_failing_is_not_ready(cluster, database_url, tmp_path, caplog):
    async with (
        proxy_for(adapter_kubeconfig(cluster), tmp_path) as proxy,
        scene_by(proxy.kubeconfig, cluster, database_url) as scene,
    ):
        await scene.add_nodes("n1")
        await eventually(lambda: scene.adapter.ready)

        async def no_right_to_resume(request):
            if request.method == "PATCH" and "/jobs/" in request.path:
                return web.json_response({"message": 'User "a" cannot patch resource "jobs"'}, status=403)
            return None

        proxy.meddle = no_right_to_resume
        await scene.apply(job("train", 1))
        await eventually(lambda: not scene.adapter.ready)
        assert len(warnings(caplog, "Cannot PATCH jobs")) == 1
        proxy.meddle = None
        await scene.runs("train")
        assert scene.adapter.ready

        async with running(proxy.kubeconfig, f"127.0.0.1:{free_ports(1)[0]}") as standby:
            await eventually(lambda: standby.ready)
            proxy.meddle = lambda _: asyncio.sleep(0, web.json_response({}, status=401))
            await eventually(lambda: not (standby.ready or scene.adapter.ready))
        proxy.meddle = None


async def test_a_leader_that_admission_turns_away_says_so_once_and_is_not_ready(cluster, caplog):
    server = Server("127.0.0.1:0")
    async with server.serving(), running(adapter_kubeconfig(cluster), server.address) as adapter:
        await eventually(lambda: adapter._api and adapter._api.failures.lasting)
        assert not adapter.ready
        assert len(warnings(caplog, f"Cannot keep in step with admission at {server.address}")) == 1


async def test_after_a_429_the_watch_brings_what_it_missed_and_nothing_is_listed(cluster, database_url, tmp_path):
    async with (
        proxy_for(adapter_kubeconfig(cluster), tmp_path) as proxy,
        scene_by(proxy.kubeconfig, cluster, database_url) as scene,
    ):
        await eventually(lambda: scene.adapter.ready and any(is_watch(each, "nodes") for each in proxy.requests))

        async def busy(request):
            refusal = web.json_response({}, status=429, headers={"Retry-After": "1"})
            return refusal if is_watch(request, "nodes") else None

        proxy.meddle, proxy.requests = busy, []
        proxy.end_watches("nodes")
        await eventually(lambda: not scene.adapter.ready)
        await scene.add_nodes("n1")
        await scene.apply(job("train", 1))
        assert proxy.count("PATCH", "/jobs/train") == 0
        proxy.meddle = None
        await scene.runs("train")
        assert not any(is_list(each, plural) for each in proxy.requests for plural in ("nodes", "pods"))


async def test_the_lease_has_a_priority_level_of_its_own_until_uninstall(cluster, tmp_path):
    level = get(cluster, "prioritylevelconfiguration", flow_control.NAME)["metadata"]["uid"]
    kubeconfig = adapter_kubeconfig(cluster)
    token = json.loads(kubeconfig.read_text())["users"][0]["user"]["token"]
    async with proxy_for(kubeconfig, tmp_path) as proxy:

        async def level_of(method, path):
            async with proxy.session.request(method, path, headers={"Authorization": f"Bearer {token}"}) as answer:
                return answer.headers["X-Kubernetes-PF-PriorityLevel-UID"]

        assert [await level_of(each, LEASES.path(NAMESPACE, LEASE)) for each in ("GET", "PUT")] == [level, level]
        assert await level_of("POST", "/api/v1/namespaces/default/pods/p/binding") != level
    await uninstall(cluster.kubeconfig)
    assert flow_control.NAME not in cluster.kubectl("get", "flowschemas,prioritylevelconfigurations")
