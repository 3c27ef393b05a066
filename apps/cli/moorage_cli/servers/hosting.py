"""Hosts services, the Kubernetes adapter or both in this process, and says when they are ready."""

import asyncio
import logging
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from moorage.rpc.channels import PRIVATE, channel
from moorage.rpc.serving import Server, Service, tune_interpreter
from moorage.rpc.tls import Tls
from moorage_cli.common.addresses import dialable, reachable
from moorage_cli.servers.monitoring import monitoring
from moorage_cli.servers.security import Security

if TYPE_CHECKING:
    from moorage_console.site import Console

log = logging.getLogger(__name__)

_POLL_S = 0.05
_HEALTH_TIMEOUT_S = 5

# Makes the services, given the address at which this process calls itself and the one at which others call it.
Services = Callable[[str, str], Sequence[Service]]


class _AnyAdapter(Protocol):
    @property
    def ready(self) -> bool: ...

    async def run(self) -> None: ...


class Listeners(NamedTuple):
    grpc: str
    # Empty for none.
    peers: str
    http: str


class AdapterOptions(NamedTuple):
    prometheus: str = ""
    # With any of these, it is the management cluster of a hub, and its Jobs are copied to them.
    members: Mapping[str, Path] = {}
    shadow: bool = False


async def _is_serving(connection: grpc.aio.Channel) -> bool:
    stub: Any = health_pb2_grpc.HealthStub(connection)
    try:
        response = await stub.Check(health_pb2.HealthCheckRequest(), timeout=_HEALTH_TIMEOUT_S)
    except grpc.RpcError:
        return False
    return bool(response.status == health_pb2.HealthCheckResponse.SERVING)


def announce(**addresses: str) -> None:
    log.info("ready", extra=addresses)
    print("Moorage is ready:", *(f"{kind}={address}" for kind, address in addresses.items()), flush=True)


async def _adapter(kubeconfig: Path | None, admission: str, options: AdapterOptions, tls: Tls | None) -> _AnyAdapter:
    """Bad credentials, or a Kueue that is active, stop the process before it says that it is ready."""
    from moorage_k8s.adapter import Adapter
    from moorage_k8s.client.api import ApiError, connect
    from moorage_k8s.kueue.presence import refuse_if_active
    from moorage_k8s.multicluster.dispatcher import Dispatcher
    from moorage_k8s.shadow.adapter import ShadowAdapter

    for each in (kubeconfig, *options.members.values()):
        # The adapter looks for Kueue again when the API server answers.
        with suppress(ApiError, TimeoutError):
            async with connect(each) as api, asyncio.timeout(_HEALTH_TIMEOUT_S):
                if not (options.members or options.shadow):
                    await refuse_if_active(api)
    if options.members:
        return Dispatcher(kubeconfig, admission, options.members, tls)
    if options.shadow:
        return ShadowAdapter(kubeconfig, admission, tls)
    return Adapter(kubeconfig, admission, options.prometheus, tls=tls)


def _console(admission: str, ledger: str, ca: Path | None, secured: Security) -> "Console":
    from moorage_console.site import Console

    return Console(admission, ledger, ca, needs_token=bool(secured.identities), any_host=secured.insecure)


async def review_tokens(secured: Security, kubeconfig: Path | None, stack: AsyncExitStack) -> None:
    if secured.identities and secured.token_review:
        from moorage_k8s.client.api import connect
        from moorage_k8s.client.token_review import review

        secured.identities.review = partial(review, await stack.enter_async_context(connect(kubeconfig)))


def _own_address(server: Server, stack: AsyncExitStack) -> str:
    """A socket that no other user can reach, so that services in one process need no credentials for each other."""
    address = f"{PRIVATE}{stack.enter_context(tempfile.TemporaryDirectory(prefix='moorage-'))}/grpc"
    server.listen(address)
    return address


async def host_services(
    services: Services,
    listeners: Listeners,
    secured: Security,
    kubeconfig: Path | None = None,
    options: AdapterOptions | None = None,
    *,
    all_in_one: bool = False,
    webhook: AbstractAsyncContextManager[dict[str, str]] | None = None,
) -> None:
    """Runs until cancelled. With `all_in_one` the services call each other here, and `options` add the adapter."""
    tune_interpreter()
    tls = secured.tls
    server = Server(listeners.grpc, tls, secured.identities)
    addresses = {"grpc": server.address}
    if tls and listeners.peers:
        addresses["peers"] = server.listen(listeners.peers, tls.for_server(mutual=True))
    async with AsyncExitStack() as stack:
        await review_tokens(secured, kubeconfig, stack)
        for_peers = reachable(addresses.get("peers", server.address))
        own = ""
        if all_in_one:
            own = _own_address(server, stack) if tls or secured.identities else dialable(server.address)
        adapter = await _adapter(kubeconfig, own, options, None) if options else None
        addresses |= await stack.enter_async_context(webhook) if webhook else {}

        def ready() -> bool:
            return server.ready and (adapter is None or adapter.ready)

        console = _console(own, own, None, secured) if all_in_one else None
        http_server = monitoring(listeners.http, lambda: server.healthy, ready, secured, console)
        addresses["http"] = await stack.enter_async_context(http_server)
        async with server.serving(*services(own, for_peers)):
            log.info("listening", extra=addresses)
            while not server.ready:  # noqa: ASYNC110 - only the start waits for this
                await asyncio.sleep(_POLL_S)
            announce(**addresses)
            await (adapter.run() if adapter else asyncio.Event().wait())


async def host_adapter(
    kubeconfig: Path | None, admission: str, http: str, options: AdapterOptions, secured: Security
) -> None:
    adapter = await _adapter(kubeconfig, admission, options, secured.tls)
    tune_interpreter()

    async with AsyncExitStack() as stack:
        await review_tokens(secured, kubeconfig, stack)
        healthy = partial(_is_serving, await stack.enter_async_context(channel(admission, secured.tls)))
        announce(http=await stack.enter_async_context(monitoring(http, healthy, lambda: adapter.ready, secured)))
        await adapter.run()


async def host_console(admission: str, ledger: str, http: str, secured: Security, kubeconfig: Path | None) -> None:
    """It is ready even while the services are away, so that it can say so."""
    async with AsyncExitStack() as stack:
        await review_tokens(secured, kubeconfig, stack)
        links = [await stack.enter_async_context(channel(each, secured.tls)) for each in (admission, ledger)]

        async def healthy() -> bool:
            return all(await asyncio.gather(*map(_is_serving, links)))

        console = _console(admission, ledger, secured.ca, secured)
        announce(http=await stack.enter_async_context(monitoring(http, healthy, lambda: True, secured, console)))
        await asyncio.Event().wait()
