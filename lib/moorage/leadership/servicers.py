"""The part of the gRPC service that admission and the hub share."""

import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from functools import partial, wraps
from typing import Any, cast

import grpc

from moorage.leadership.election import Leadership
from moorage.model.access import Caller, Role
from moorage.rpc.auth import CALLER
from moorage.rpc.calls import Context, Handler, rpc
from moorage.v1 import admission_pb2 as pb
from moorage.v1 import admission_pb2_grpc


class ReplicatedServicer(admission_pb2_grpc.AdmissionServicer):
    name = "moorage.v1.Admission"
    leadership: Leadership[Any]

    def register(self, server: grpc.aio.Server) -> None:
        admission_pb2_grpc.add_AdmissionServicer_to_server(self, server)

    @rpc
    async def GetCaller(self, request: pb.GetCallerRequest, context: Context) -> pb.GetCallerResponse:
        caller = CALLER.get() or Caller("", Role.ADMIN)
        return pb.GetCallerResponse(name=caller.name, role=caller.role.name.lower(), groups=caller.groups)


def leader_only(handler: Handler) -> Handler:
    """Marks a servicer method that only the leader serves. A standby proxies the call to it."""

    async def unary(service: ReplicatedServicer, request: object, context: Context) -> object:
        serve_locally = partial(handler, service, request, context)
        return await service.leadership.answer(handler.__name__, serve_locally, request, context)

    async def streaming(service: ReplicatedServicer, request: object, context: Context) -> AsyncIterator[object]:
        serve_locally = partial(handler, service, request, context)
        responses: Any = service.leadership.stream(handler.__name__, serve_locally, request, context)
        async with aclosing(responses):
            async for response in responses:
                yield response

    wrapper: Callable[..., object] = streaming if inspect.isasyncgenfunction(handler) else unary
    return rpc(cast(Handler, wraps(handler)(wrapper)))
