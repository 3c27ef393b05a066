"""The Placement gRPC service. Solving runs in threads, so a hard request holds up no other and no health check."""

import asyncio
import collections
import importlib
import sys
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event
from typing import TypeVar

import grpc
from prometheus_client import Counter, Histogram

from moorage.model.placement import Answer, PlaceRequest, PlaceResponse, ProposeRequest, ProposeResponse
from moorage.rpc import chunks
from moorage.rpc.calls import Context, rpc
from moorage.rpc.serving import SetHealth
from moorage.rpc.wire import decode, encode
from moorage.v1 import placement_pb2, placement_pb2_grpc
from moorage_placement.core.replica import Replica, as_proposal

T = TypeVar("T")

_THREADS = 32
# An answer needs the interpreter several times, and waits this long each time while another thread searches.
_SWITCH_S = 0.001
# Limits for answering on the event loop. Even indexing so many nodes anew takes well under a tenth of a second.
_FEW, _FEW_BYTES, _FEW_NODES = 8, 16_384, 5_000
_ANSWERS = Counter("moorage_placement_answers", "Answers given, by kind.", ["outcome"])
_SECONDS = Histogram(
    "moorage_placement_solve_seconds",
    "Time taken to answer one gang.",
    buckets=(0.0005, 0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10),
)


def _outcome(answer: Answer) -> str:
    if answer.refusal:
        return answer.refusal.cause.name.lower()
    return "optimal" if answer.plan and answer.plan.optimal else "feasible"


def _solve(replica: Replica, proposal: ProposeRequest, stop: Event) -> tuple[Answer, ...]:
    answers = []
    began = time.perf_counter()
    for answer in replica.answers(proposal):
        _SECONDS.observe(time.perf_counter() - began)
        answers.append(answer)
        if stop.is_set():
            break
        began = time.perf_counter()
    for outcome, times in collections.Counter(map(_outcome, answers)).items():
        _ANSWERS.labels(outcome).inc(times)
    return tuple(answers)


def _propose(replica: Replica, request: placement_pb2.ProposeRequest, stop: Event) -> placement_pb2.ProposeResponse:
    answers = _solve(replica, decode(request, ProposeRequest), stop)
    return encode(ProposeResponse(replica.version, answers), placement_pb2.ProposeResponse)


def _is_light(request: placement_pb2.ProposeRequest) -> bool:
    """Whether it asks for so little that handing it to a thread would cost as much as answering it."""
    change = request.change
    return (
        0 < len(request.requests) <= _FEW
        and not (change.nodes or change.removed_nodes)
        and request.ByteSize() < _FEW_BYTES
        and all(
            len(gang.pod_sets) == 1
            and gang.pod_sets[0].count <= _FEW
            and not (gang.victims or gang.forecast or gang.pod_sets[0].one_per)
            for gang in request.requests
        )
    )


class PlacementService(placement_pb2_grpc.PlacementServicer):
    name = "moorage.v1.Placement"

    def __init__(self) -> None:
        # Streams have threads of their own, so that a flood of Place calls cannot stall admission.
        self._calls = ThreadPoolExecutor(_THREADS, "place")
        self._streams = ThreadPoolExecutor(_THREADS, "propose")

    def register(self, server: grpc.aio.Server) -> None:
        placement_pb2_grpc.add_PlacementServicer_to_server(self, server)

    async def run(self, set_health: SetHealth) -> None:
        sys.setswitchinterval(_SWITCH_S)
        await set_health(True)
        # Loaded ahead, so that the first gang that needs CP-SAT does not wait for it.
        await asyncio.to_thread(importlib.import_module, "moorage_placement.core.preemption.victim_model")
        await asyncio.Future()

    @staticmethod
    async def _in_thread(pool: ThreadPoolExecutor, work: Callable[[Event], T]) -> T:
        stop = Event()
        try:
            return await asyncio.get_running_loop().run_in_executor(pool, work, stop)
        finally:
            stop.set()

    @rpc
    async def Place(self, request: placement_pb2.PlaceRequest, context: Context) -> placement_pb2.PlaceResponse:
        def work(stop: Event) -> placement_pb2.PlaceResponse:
            answers = _solve(Replica(), as_proposal(decode(request, PlaceRequest)), stop)
            return encode(PlaceResponse(answers), placement_pb2.PlaceResponse)

        return await self._in_thread(self._calls, work)

    @rpc
    async def Propose(
        self, requests: AsyncIterator[placement_pb2.ProposeRequest], context: Context
    ) -> AsyncIterator[placement_pb2.ProposeResponse]:
        replica = Replica()
        async for request in requests:
            work = partial(_propose, replica, request)
            quick = _is_light(request) and replica.size <= _FEW_NODES
            response = work(Event()) if quick else await self._in_thread(self._streams, work)
            if request.requests:
                for part in chunks.split(response) if request.in_parts else (response,):
                    yield part
