"""Runs services on one gRPC server, with health, reflection and the checks of access."""

import asyncio
import gc
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Protocol

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from moorage.model.errors import MoorageError, Reason
from moorage.rpc.auth import AuthInterceptor
from moorage.rpc.channels import liveness
from moorage.rpc.tls import Tls

if TYPE_CHECKING:
    from moorage.rpc.identities import Identities

_OPTIONS = (
    *liveness(20_000, 60_000),
    ("grpc.so_reuseport", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
)
_COLLECT_AFTER = (50_000, 50, 100)
_SWITCH_INTERVAL_S = 0.001


class SetHealth(Protocol):
    async def __call__(self, healthy: bool, dependency: str = "") -> None:
        """Whether the service can take calls. Or whether it has a `dependency` without which it still takes them."""


class Service(Protocol):
    """One gRPC service and the work that it does in the background."""

    name: str

    def register(self, server: grpc.aio.Server) -> None: ...

    async def run(self, set_health: SetHealth) -> None:
        """Works until cancelled, and says whenever it becomes able or unable to serve."""


def tune_interpreter() -> None:
    # Nearly all that a service keeps is long-lived and free of cycles, and a full collection of it stalls every call.
    gc.freeze()
    gc.set_threshold(*_COLLECT_AFTER)
    # A call needs the interpreter many times over, and waits this long each time while a thread is solving.
    sys.setswitchinterval(_SWITCH_INTERVAL_S)


class _Health:
    """Reports each service under its own name, and all of them and their dependencies under the empty name."""

    def __init__(self, names: Sequence[str]) -> None:
        self.servicer = health.aio.HealthServicer()
        self.serving = dict.fromkeys(names, False)
        self.dependencies: dict[str, bool] = {}

    @property
    def whole(self) -> bool:
        return all((*self.serving.values(), *self.dependencies.values()))

    async def set(self, name: str, healthy: bool, dependency: str = "") -> None:
        (self.dependencies if dependency else self.serving)[dependency or name] = healthy
        statuses = health_pb2.HealthCheckResponse
        for key, serving in ((name, self.serving[name]), ("", self.whole)):
            await self.servicer.set(key, statuses.SERVING if serving else statuses.NOT_SERVING)


class Server:
    """A gRPC server that binds at once, so that services can be told a port that the system chose."""

    def __init__(self, listen: str, tls: Tls | None = None, identities: "Identities | None" = None) -> None:
        """With no identities, every caller may do everything."""
        self._server = grpc.aio.server(
            options=_OPTIONS, interceptors=[AuthInterceptor(identities)] if identities else None
        )
        self._health: _Health | None = None
        self.address = self.listen(listen, tls.for_server(mutual=False) if tls else None)

    def listen(self, address: str, credentials: grpc.ServerCredentials | None = None) -> str:
        """Adds an address, and returns it with its port."""
        server = self._server
        try:
            port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
        except RuntimeError:
            message = f"cannot listen on {address}. Give a free HOST:PORT of this machine."
            raise MoorageError(Reason.UNAVAILABLE, message) from None
        return f"{address.rpartition(':')[0]}:{port}"

    @property
    def ready(self) -> bool:
        """Whether every service takes calls."""
        return self._health is not None and all(self._health.serving.values())

    @property
    def healthy(self) -> bool:
        return self._health is not None and self._health.whole

    @asynccontextmanager
    async def serving(self, *services: Service) -> AsyncIterator[None]:
        """Serves for as long as the block runs. A service that fails cancels the block with its error."""
        names = [service.name for service in services]
        checks = self._health = _Health(names)
        health_pb2_grpc.add_HealthServicer_to_server(checks.servicer, self._server)
        reflection.enable_server_reflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)
        for service in services:
            service.register(self._server)
            await checks.set(service.name, False)
        await self._server.start()
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(each.run(partial(checks.set, each.name))) for each in services]
                try:
                    yield
                finally:
                    # A service may need those before it in order to stop well.
                    for task in reversed(tasks):
                        if not task.cancelling():
                            task.cancel()
                        await asyncio.wait([task])
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            self._health = None
            await self._server.stop(grace=0.2)
