"""Plays a scheduler that runs pods, over channels with gRPC's default limits. Its pods start and stop in no time."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from uuid import uuid4

import grpc

from moorage.model.admission import ApplyRequest
from moorage.model.config import Config, ConfigObject, ObjectRef
from moorage.model.fleet import Node, PodSet
from moorage.rpc.wire import encode
from moorage.v1 import admission_pb2 as pb
from moorage.v1 import fleet_pb2, workload_pb2
from moorage.v1.admission_pb2_grpc import AdmissionStub
from moorage.v1.workload_pb2 import WORKLOAD_STATE_ADMITTED, WORKLOAD_STATE_STOPPING, Workload, WorkloadSpec

PATIENCE_S = 600
_NODES_PER_CALL = 2_000


def plain_channel(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)])


def spec(name: str, queue: str, pod_set: PodSet, priority: int = 0) -> WorkloadSpec:
    pod_sets = [encode(pod_set, fleet_pb2.PodSet)]
    return WorkloadSpec(uid=str(uuid4()), name=name, queue=queue, pod_sets=pod_sets, priority=priority, source="runner")


def like(model: WorkloadSpec, name: str) -> WorkloadSpec:
    copy = WorkloadSpec()
    copy.CopyFrom(model)
    copy.uid, copy.name = str(uuid4()), name
    return copy


class Runner:
    def __init__(self, stub: AdmissionStub, tasks: asyncio.TaskGroup) -> None:
        self.stub, self.tasks = stub, tasks
        # The attempt of each workload that is admitted now, and the nodes of each of its ranks.
        self.admitted: dict[str, int] = {}
        self.ranks: dict[str, Sequence[str]] = {}
        self.evicted_pods = 0
        self.finished = 0
        self.on_admitted: Callable[[list[Workload]], object] = lambda _: None
        self.on_change: Callable[[Workload], object] = lambda _: None
        self._news = asyncio.Event()

    async def apply(self, *config: ConfigObject, removed: tuple[ObjectRef, ...] = ()) -> None:
        await self.stub.Apply(encode(ApplyRequest(config=Config.of(config), removed_config=removed), pb.ApplyRequest))

    async def register(self, config: Config, nodes: Sequence[Node]) -> None:
        await self.stub.Apply(encode(ApplyRequest(config=config), pb.ApplyRequest))
        firsts = iter(range(0, len(nodes), _NODES_PER_CALL))

        async def send() -> None:
            for first in firsts:
                some = ApplyRequest(str(uuid4()), nodes=tuple(nodes[first : first + _NODES_PER_CALL]))
                await self.stub.Apply(encode(some, pb.ApplyRequest))

        await asyncio.gather(send(), send())

    async def submit(self, specs: Sequence[WorkloadSpec]) -> None:
        for first in range(0, len(specs), 100):
            request = pb.SubmitRequest(request_id=str(uuid4()), workloads=specs[first : first + 100])
            response = await self.stub.Submit(request)
            assert all(each.uid for each in response.submissions), response

    async def report(self, kind: int, attempts: Iterable[tuple[str, int]]) -> None:
        seen = [pb.Observation(uid=uid, attempt=attempt, kind=kind) for uid, attempt in attempts]
        response = await self.stub.Report(pb.ReportRequest(request_id=str(uuid4()), observations=seen))
        assert not response.problems, response

    async def finish(self, uids: Iterable[str]) -> None:
        await self.report(pb.OBSERVATION_KIND_SUCCEEDED, [(uid, self.admitted[uid]) for uid in uids])

    async def until(self, holds: Callable[[], object]) -> None:
        async with asyncio.timeout(PATIENCE_S):
            while not holds():
                self._news.clear()
                await self._news.wait()

    async def all_admitted(self, specs: Iterable[WorkloadSpec]) -> None:
        uids = {each.uid for each in specs}
        await self.until(lambda: uids <= self.admitted.keys())

    async def seconds_to_start(self, specs: Sequence[WorkloadSpec]) -> float:
        began = time.perf_counter()
        await self.submit(specs)
        await self.all_admitted(specs)
        return time.perf_counter() - began

    async def clear(self, specs: Sequence[WorkloadSpec]) -> None:
        """Ends them, whether they run or wait."""
        uids = {each.uid for each in specs}
        await self.report(pb.OBSERVATION_KIND_DELETED, [(each.uid, 0) for each in specs])
        await self.until(lambda: uids.isdisjoint(self.admitted))

    async def watch(self, revision: int) -> None:
        async for response in self.stub.Watch(pb.WatchRequest(revision=revision)):
            started, stopping = [], []
            for workload in response.workloads:
                uid, status = workload.spec.uid, workload.status
                self.on_change(workload)
                if status.state == WORKLOAD_STATE_ADMITTED:
                    self.ranks[uid] = list(status.assignments[0].nodes) or await self._ranks(workload)
                    self.admitted[uid] = status.attempt
                    started.append(workload)
                    continue
                self.admitted.pop(uid, None)
                self.ranks.pop(uid, None)
                self.finished += status.state == workload_pb2.WORKLOAD_STATE_SUCCEEDED
                if status.state == WORKLOAD_STATE_STOPPING:
                    stopping.append((uid, status.attempt))
                    self.evicted_pods += workload.spec.pod_sets[0].count
            if stopping:
                self.tasks.create_task(self.report(pb.OBSERVATION_KIND_STOPPED, stopping))
            if started:
                self.on_admitted(started)
            self._news.set()

    async def _ranks(self, workload: Workload) -> list[str]:
        request, nodes = pb.ListRanksRequest(uid=workload.spec.uid, attempt=workload.status.attempt), []
        while not nodes or request.page_token:
            page = await self.stub.ListRanks(request)
            nodes += page.nodes
            request.page_token = page.next_page_token
        return nodes


@asynccontextmanager
async def running(address: str) -> AsyncIterator[Runner]:
    """It hears of all that changes from now on."""
    async with plain_channel(address) as channel, asyncio.TaskGroup() as tasks:
        runner = Runner(AdmissionStub(channel), tasks)
        present = await runner.stub.ListWorkloads(pb.ListWorkloadsRequest(page_size=1))
        watching = tasks.create_task(runner.watch(present.revision))
        yield runner
        watching.cancel()
