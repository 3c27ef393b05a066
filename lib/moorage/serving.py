"""Runs services on one gRPC address, with health, reflection, errors and call metrics."""

import asyncio
import gc
import inspect
import logging
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial, wraps
from typing import Any, Protocol, TypeVar, cast

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import Counter, Histogram

from moorage.model.errors import MoorageError, Reason
from moorage.statuses import status_of

log = logging.getLogger(__name__)

MAX_MESSAGE_BYTES = 256 << 20
# The pings let both ends of a long stream notice a peer that vanished without closing it.
_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
)
CHANNEL_OPTIONS = (
    *_OPTIONS,
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.enable_http_proxy", 0),
)
_SERVER_OPTIONS = (
    *_OPTIONS,
    ("grpc.so_reuseport", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
)
_COLLECT_AFTER = (50_000, 50, 100)
_TURN_S = 0.001

_CALLS = Counter("moorage_rpcs", "Finished gRPC calls.", ["method", "reason"])
_SECONDS = Histogram("moorage_rpc_seconds", "Time taken by unary gRPC calls.", ["method"])

Context = grpc.aio.ServicerContext[Any, Any]
Handler = TypeVar("Handler", bound=Callable[..., Any])
SetHealth = Callable[[bool], Awaitable[None]]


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
    sys.setswitchinterval(_TURN_S)


def channel(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(address, options=CHANNEL_OPTIONS)


def rpc(handler: Handler) -> Handler:
    """Wraps a servicer method: counts its calls, and turns what it raises into a rich status."""
    method = handler.__name__

    async def fail(error: Exception, context: Context) -> None:
        if not isinstance(error, MoorageError):
            log.error("%s failed", method, exc_info=error)
            error = MoorageError(Reason.INTERNAL, "the server failed. Its log has the cause.")
        _CALLS.labels(method, error.reason).inc()
        await context.abort_with_status(status_of(error))

    async def unary(servicer: object, request: object, context: Context) -> object:
        began = time.perf_counter()
        try:
            response = await handler(servicer, request, context)
        except Exception as error:
            await fail(error, context)
            raise
        _SECONDS.labels(method).observe(time.perf_counter() - began)
        _CALLS.labels(method, "OK").inc()
        return response

    async def streaming(servicer: object, request: object, context: Context) -> AsyncIterator[object]:
        responses = handler(servicer, request, context)
        try:
            async for response in responses:
                yield response
            _CALLS.labels(method, "OK").inc()
        except Exception as error:
            await fail(error, context)
        finally:
            await responses.aclose()

    wrapper: Callable[..., object] = streaming if inspect.isasyncgenfunction(handler) else unary
    return cast(Handler, wraps(handler)(wrapper))


class _Health:
    """Reports each service under its own name, and all of them together under the empty name."""

    def __init__(self, names: Sequence[str]) -> None:
        self.servicer = health.aio.HealthServicer()
        self._healthy = dict.fromkeys(names, False)

    async def set(self, name: str, healthy: bool) -> None:
        self._healthy[name] = healthy
        statuses = health_pb2.HealthCheckResponse
        for key, serving in ((name, healthy), ("", all(self._healthy.values()))):
            await self.servicer.set(key, statuses.SERVING if serving else statuses.NOT_SERVING)


class Server:
    """A gRPC server that binds at once, so that services can be told a port that the system chose."""

    def __init__(self, listen: str) -> None:
        self._server = grpc.aio.server(options=_SERVER_OPTIONS)
        try:
            port = self._server.add_insecure_port(listen)
        except RuntimeError:
            message = f"cannot listen on {listen}. Give a free HOST:PORT of this machine."
            raise MoorageError(Reason.UNAVAILABLE, message) from None
        self.address = f"{listen.rpartition(':')[0]}:{port}"

    @asynccontextmanager
    async def serving(self, *services: Service) -> AsyncIterator[None]:
        """Serves for as long as the block runs. A service that fails cancels the block with its error."""
        names = [service.name for service in services]
        checks = _Health(names)
        health_pb2_grpc.add_HealthServicer_to_server(checks.servicer, self._server)
        reflection.enable_server_reflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)
        for service in services:
            service.register(self._server)
            await checks.set(service.name, False)
        await self._server.start()
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(each.run(partial(checks.set, each.name))) for each in services]
                yield
                for task in tasks:
                    task.cancel()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            await self._server.stop(grace=0.2)
