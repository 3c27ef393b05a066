"""Hosts services, the Kubernetes adapter or both in this process, and says when they are ready."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from moorage.serving import Server, Service, channel, tune_interpreter
from moorage_cli.addresses import dialable
from moorage_cli.monitoring import monitoring

if TYPE_CHECKING:
    from moorage_k8s.adapter import Adapter

log = logging.getLogger(__name__)

_POLL_S = 0.05
_HEALTH_TIMEOUT_S = 5


async def _is_serving(connection: grpc.aio.Channel) -> bool:
    stub: Any = health_pb2_grpc.HealthStub(connection)
    try:
        response = await stub.Check(health_pb2.HealthCheckRequest(), timeout=_HEALTH_TIMEOUT_S)
    except grpc.RpcError:
        return False
    return bool(response.status == health_pb2.HealthCheckResponse.SERVING)


def _announce(**addresses: str) -> None:
    log.info("ready", extra=addresses)
    print("Moorage is ready:", *(f"{kind}={address}" for kind, address in addresses.items()), flush=True)


async def _adapter(kubeconfig: Path | None, admission: str, prometheus: str) -> "Adapter":
    """Reads the credentials once now, so that bad ones stop the process before it says that it is ready."""
    from moorage_k8s.adapter import Adapter
    from moorage_k8s.api import connect

    async with connect(kubeconfig):
        return Adapter(kubeconfig, admission, prometheus)


async def host_services(
    services: Callable[[str], Sequence[Service]],
    listen: str,
    http: str,
    kubeconfig: Path | None = None,
    prometheus: str = "",
) -> None:
    """Runs until cancelled. `services` is given the address at which they can call each other."""
    tune_interpreter()
    server = Server(listen)
    own = dialable(server.address)
    adapter = await _adapter(kubeconfig, own, prometheus) if kubeconfig else None
    async with channel(own) as connection:
        healthy = partial(_is_serving, connection)

        async def ready() -> bool:
            return await healthy() and (adapter is None or adapter.ready)

        async with monitoring(http, healthy, ready) as url, server.serving(*services(own)):
            log.info("listening", extra={"grpc": server.address, "http": url})
            while not await healthy():  # noqa: ASYNC110 - health is another party's answer, not an event here
                await asyncio.sleep(_POLL_S)
            _announce(grpc=server.address, http=url)
            await (adapter.run() if adapter else asyncio.Event().wait())


async def host_adapter(kubeconfig: Path | None, admission: str, http: str, prometheus: str = "") -> None:
    adapter = await _adapter(kubeconfig, admission, prometheus)
    tune_interpreter()

    async def ready() -> bool:
        return adapter.ready

    async with channel(admission) as connection, monitoring(http, partial(_is_serving, connection), ready) as url:
        _announce(http=url)
        await adapter.run()
