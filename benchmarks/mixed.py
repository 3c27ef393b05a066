"""A lab with all of it at once: budgets, many queues, distinct shapes, three accelerators, elastic jobs and bursts.

Demand is twice the fleet. Ten jobs arrive and ten end each second, and a burst comes every 10 s. A decision is a start
or a reason to wait.
"""

import asyncio
import time
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from random import Random
from statistics import median

import uvloop

from benchmarks import fleets
from benchmarks.deployment import Deployment, deployed
from benchmarks.figures import Figure, percentile
from benchmarks.runner import Runner, running, spec
from moorage.model.config import Budget, Config, Queue, Terms
from moorage.model.fleet import GPU, Node, PodSet
from moorage.model.value import replace
from moorage.v1 import admission_pb2 as pb
from moorage.v1.workload_pb2 import WORKLOAD_STATE_PENDING, Workload, WorkloadSpec

# The nodes take these in turn, so half of them are NVIDIA's.
ACCELERATORS = (GPU, GPU, "amd.com/gpu", "google.com/tpu")
SIZES = [(1, 1), (1, 1), (1, 2), (1, 4), (1, 8), (2, 8), (4, 8)]
MEAN_GPUS = sum(pods * gpus for pods, gpus in SIZES) / len(SIZES)
# Protection is short, so that evictions are as common as they are over days.
TERMS = Terms(min_runtime_ms=20_000, notice_ms=0)
RATE, SECONDS, BURST_EVERY_S = 10, 40, 10


def _nodes(total: int) -> Iterator[Node]:
    host = {resource: amount for resource, amount in fleets.MACHINE.items() if resource != GPU}
    for number, node in enumerate(fleets.nodes(total)):
        yield replace(node, allocatable=host | {ACCELERATORS[number // fleets.SUBBLOCK_NODES % 4]: 8})


def _jobs(queues: int, rng: Random) -> Iterator[WorkloadSpec]:
    """No two ask for the same memory. Half of the multi-node jobs are elastic."""
    for number in count():
        pods, gpus = rng.choice(SIZES)
        requests = {
            rng.choice(ACCELERATORS): gpus,
            "cpu": gpus * 16_000,
            "memory": rng.randrange(gpus << 36, gpus << 38),
        }
        pod_set = PodSet(count=pods, requests=requests, min_count=pods // 2 * rng.randrange(2))
        yield spec(f"w{number}", f"team-{rng.randrange(queues)}", pod_set)


class _Decisions:
    """Times each arrival until it has nodes or a reason to wait, and lets pods go when they are told to."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self.sent_at = runner, dict[str, float]()
        self.waits_ms: list[float] = []
        runner.on_change = self._follow

    def _follow(self, workload: Workload) -> None:
        uid, status = workload.spec.uid, workload.status
        if uid in self.sent_at and (status.state != WORKLOAD_STATE_PENDING or status.HasField("wait")):
            self.waits_ms.append((time.perf_counter() - self.sent_at.pop(uid)) * 1000)
        if ranks := [rank for each in status.shrinks for rank in each.ranks]:
            kind = pb.OBSERVATION_KIND_RANKS_FINISHED
            gone = pb.Observation(uid=uid, attempt=status.attempt, kind=kind, ranks=ranks, growths=status.growths)
            self._runner.tasks.create_task(self._report(gone))

    async def _report(self, seen: pb.Observation) -> None:
        await self._runner.stub.Report(pb.ReportRequest(observations=[seen]))

    def submit(self, workload: WorkloadSpec) -> None:
        self.sent_at[workload.uid] = time.perf_counter()
        self._runner.tasks.create_task(self._runner.submit([workload]))


async def _bursts_s(runner: Runner, pods: int) -> list[float]:
    times = []
    for _ in range(SECONDS // BURST_EVERY_S):
        began, burst = time.perf_counter(), [spec(f"i{n}", "inference", fleets.pod_set(1, 1)) for n in range(pods)]
        times.append(await runner.seconds_to_start(burst))
        await asyncio.sleep(began + BURST_EVERY_S / 2 - time.perf_counter())
        await runner.clear(burst)
        await asyncio.sleep(began + BURST_EVERY_S - time.perf_counter())
    return times


async def _lab(deployment: Deployment, nodes: int, queues: int) -> tuple[list[float], list[float]]:
    rng, teams = Random(1), fleets.budgeted_teams(queues, 10, TERMS)
    config = Config.of([*teams.objects(), Queue("Queue/inference", "Queue/lab", budget=Budget(weight=2))])
    async with running(deployment.addresses["admission"]) as runner:
        await runner.register(config, tuple(_nodes(nodes)))
        jobs, decisions = _jobs(queues, rng), _Decisions(runner)
        backlog = list(islice(jobs, int(2 * nodes * 8 / MEAN_GPUS)))
        await runner.submit(backlog)
        await asyncio.sleep(TERMS.min_runtime_ms / 1000)
        bursts, at = runner.tasks.create_task(_bursts_s(runner, nodes // 10)), time.perf_counter()
        for job in islice(jobs, RATE * SECONDS):
            at += rng.expovariate(RATE)
            await asyncio.sleep(at - time.perf_counter())
            decisions.submit(job)
            ended = rng.choice(list(runner.admitted.keys() & {each.uid for each in backlog}))
            runner.tasks.create_task(runner.report(pb.OBSERVATION_KIND_SUCCEEDED, [(ended, 0)]))
            backlog.append(job)
        await runner.until(lambda: not decisions.sent_at)
        return decisions.waits_ms, await bursts


def lab(_: Path | None) -> Iterator[Figure]:
    # One loop for both sizes, as gRPC may still deliver the ends of the first one's calls.
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as loop:
        for nodes, queues in ((128, 100), (1_280, 1_000)):
            with deployed() as deployment:
                waits_ms, bursts_s = loop.run(_lab(deployment, nodes, queues))
            yield Figure(f"{nodes:,} nodes and {queues:,} queues, submit to decision: median", median(waits_ms), "ms")
            yield Figure("  p99", percentile(waits_ms, 0.99), "ms")
            burst = f"  a burst of {nodes // 10} inference pods, until all have started: median"
            yield Figure(burst, median(bursts_s), "s")
