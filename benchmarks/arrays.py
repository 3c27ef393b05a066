"""An array of 10,000 tasks on 64 GPUs of a real API server: how soon a finished task's GPU goes to the next."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median

import aiohttp

from benchmarks.figures import Figure
from benchmarks.race import PATIENCE_S, SETTLE_S, Bindings, job_of, moorage_on, session_for
from moorage.client import Client
from moorage.manifests import keys
from moorage_k8s.client.api import JOBS, PODS
from moorage_sandbox.nodes import gke_nodes

TASKS, NODES, HANDOVERS = 10_000, 8, 60
GPUS = 8 * NODES
# The pause between one task's end and the next one's.
PAUSE_S = 0.1


async def _set_phase(session: aiohttp.ClientSession, name: str, phase: str) -> None:
    path, headers = f"{PODS.path('default', name)}/status", {"Content-Type": "application/merge-patch+json"}
    async with session.patch(path, json={"status": {"phase": phase}}, headers=headers) as reply:
        await reply.read()


async def _handovers(kubeconfig: Path, at_once: int) -> list[float]:
    """It stands in for the kubelets. Each time is from before the write that ends a pod until the next is bound."""
    job = job_of("array", at_once)
    job["metadata"]["annotations"] = {keys.MIN_PODS: "1"}
    job["spec"] |= {"completions": TASKS, "backoffLimitPerIndex": 3}
    async with session_for(kubeconfig) as session:

        async def active() -> int:
            async with session.get(JOBS.path("default", "array")) as reply:
                return (await reply.json())["status"].get("active", 0)

        async with session.post(JOBS.path("default"), json=job) as reply:
            await reply.read()
        for _ in range(PATIENCE_S):
            if await active() >= at_once:
                break
            await asyncio.sleep(1)
        bindings = Bindings(session)
        await bindings.reach(GPUS)
        for name in bindings.names:
            await _set_phase(session, name, "Running")
        await asyncio.sleep(SETTLE_S)
        with suppress(TimeoutError):
            await asyncio.wait_for(bindings.reach(GPUS + 1), 1)
            raise RuntimeError("More pods are bound than there are GPUs.")
        times = []
        for number in range(HANDOVERS):
            began = time.monotonic()
            await _set_phase(session, list(bindings.names)[number], "Succeeded")
            await bindings.reach(GPUS + number + 1)
            times.append(time.monotonic() - began)
            await _set_phase(session, list(bindings.names)[-1], "Running")
            await asyncio.sleep(PAUSE_S)
        return times


def handover(_traces: Path | None) -> Iterator[Figure]:
    """`moorage submit --array` keeps 1,000 pods in the cluster, and a Job's own manifest may ask for all of them."""
    for at_once in (1_000, TASKS):
        with moorage_on(gke_nodes(1, 1, NODES)) as (cluster, _, address), Client(address) as client:
            times = asyncio.run(asyncio.wait_for(_handovers(cluster.kubeconfig, at_once), PATIENCE_S))
            yield Figure(f"{TASKS:,} tasks with parallelism {at_once:,}: workloads", len(client.workloads()), "", 1)
            yield Figure("  a finished task's GPU goes to the next: median", median(times) * 1000, "ms")
            yield Figure(f"  slowest of {HANDOVERS}", max(times) * 1000, "ms", 1_000)
