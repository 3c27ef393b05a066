"""Adapters that compete for a Lease on a real API server."""

import asyncio
from contextlib import AsyncExitStack, suppress

import aiohttp
import pytest

from moorage_cli.servers.hosting import AdapterOptions, host_adapter
from moorage_cli.servers.security import Security
from moorage_k8s.client.api import connect
from moorage_k8s.client.leader_election import LEASE, LEASES, lead
from moorage_sandbox.host import free_ports
from tests.support.adapter_rights import adapter_kubeconfig
from tests.support.system import eventually

pytestmark = pytest.mark.slow

# Longer than any wait of a test, so that a takeover within one shows that the lease was released.
LONG_S = 50


class Rivals:
    def __init__(self, stack, kubeconfig):
        self._stack, self._kubeconfig = stack, kubeconfig
        self.story, self.apis, self.tasks = [], {}, {}

    async def start(self, name, takeover_s=3, kubeconfig=None, namespace=None):
        api = self.apis[name] = await self._stack.enter_async_context(connect(kubeconfig or self._kubeconfig))
        api.namespace = namespace or api.namespace

        async def work():
            self.story.append(f"{name} leads")
            try:
                await asyncio.Future()
            finally:
                self.story.append(f"{name} stops")

        self.tasks[name] = asyncio.create_task(lead(api, work, takeover_s))
        self._stack.push_async_callback(self.stop, name)

    async def stop(self, name):
        self.tasks[name].cancel()
        with suppress(asyncio.CancelledError):
            await self.tasks[name]

    async def until(self, line):
        await eventually(lambda: line in self.story)


@pytest.fixture
async def rivals(control_plane):
    async with AsyncExitStack() as stack:
        yield Rivals(stack, adapter_kubeconfig(control_plane))
    control_plane.kubectl("delete", "leases", "--all", "--namespace=moorage-system")


async def test_a_leader_that_stops_hands_over_without_waiting_for_its_lease_to_end(rivals):
    await rivals.start("a", LONG_S)
    await rivals.until("a leads")
    await rivals.start("b")
    await eventually(lambda: rivals.apis["b"].calls > 2)
    await rivals.stop("a")
    await rivals.until("b leads")
    assert rivals.story == ["a leads", "a stops", "b leads"]


async def test_a_leader_that_is_cut_off_stops_before_the_next_starts_and_can_lead_again(rivals):
    await rivals.start("a")
    await rivals.until("a leads")
    await rivals.start("b")
    # More checks than fit into one lease, which shows that the leader renews it.
    await eventually(lambda: rivals.apis["b"].calls > 25)
    assert rivals.story == ["a leads"]
    api, host = rivals.apis["a"], rivals.apis["a"].host
    api.host = f"{host}/nowhere"
    await rivals.until("b leads")
    assert rivals.story == ["a leads", "a stops", "b leads"]
    api.host = host
    await rivals.stop("b")
    await eventually(lambda: rivals.story[3:] == ["b stops", "a leads"])
    assert (await api.get(LEASES.path(api.namespace, LEASE)))["spec"]["leaseTransitions"] == 2


async def test_an_adapter_that_can_have_no_lease_leads_with_a_warning(rivals, control_plane, caplog):
    await rivals.start("forbidden", kubeconfig=control_plane.user_kubeconfig())
    await rivals.start("homeless", kubeconfig=control_plane.kubeconfig, namespace="missing")
    await rivals.until("forbidden leads")
    await rivals.until("homeless leads")
    assert caplog.text.count("Leading without the Lease") == 2


async def test_a_standby_is_alive_and_ready_though_admission_is_away(rivals, control_plane, capsys):
    await rivals.start("a", LONG_S)
    await rivals.until("a leads")
    admission, http = (f"127.0.0.1:{port}" for port in free_ports(2))
    hosting = host_adapter(control_plane.kubeconfig, admission, http, AdapterOptions(), Security())
    standby = rivals.tasks["standby"] = asyncio.create_task(hosting)
    try:
        await eventually(lambda: "is ready" in capsys.readouterr().out or standby.done())
        async with aiohttp.ClientSession(f"http://{http}") as client:

            async def answers(route, status):
                async with client.get(route) as response:
                    return response.status == status

            await eventually(lambda: answers("/readyz", 200))
            assert await answers("/livez", 200)
            assert await answers("/healthz", 503)
    finally:
        await rivals.stop("standby")


async def test_work_that_fails_releases_the_lease_and_the_failure_is_raised(rivals, control_plane):
    async def work():
        raise LookupError

    async with connect(control_plane.kubeconfig) as api:
        with pytest.raises(LookupError):
            await lead(api, work)
        assert not (await api.get(LEASES.path(api.namespace, LEASE)))["spec"]["holderIdentity"]
