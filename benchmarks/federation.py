"""A hub over ten real members, and a real trace over four simulated ones.

Each member has 128 nodes and a database of its own, in one Postgres. Ten queues share the quota for all those nodes.
Their small workloads arrive for 20 s, and each runs for 3 s. The time added is the median less that of one member
called directly, at its tenth of the rate. In the last run one member gets SIGSTOP after 2 s, and work that had just
been sent to it waits.

In the replay, messages take no time, and each arrangement is measured against the whole fleet and its equal budgets.
"""

import asyncio
import signal
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import count, islice
from pathlib import Path
from random import Random
from statistics import median

import psutil
import uvloop

from benchmarks import fleets
from benchmarks.deployment import SETTLE_S, moorage
from benchmarks.figures import Figure, percentile
from benchmarks.runner import running
from benchmarks.throughput import TEAMS, small_workloads
from moorage.client import Client
from moorage.manifests.node_tables import uniform_nodes
from moorage.model.value import replace
from moorage.model.workload import WorkloadSpec
from moorage.rpc.wire import decode
from moorage.v1.workload_pb2 import Workload
from moorage_sandbox.postgres import Postgres
from moorage_simulator.figures import summarise
from moorage_simulator.policies import Policy
from moorage_simulator.replay import replay
from moorage_simulator.runs import Replay
from moorage_simulator.setups import set_up
from moorage_simulator.trace import read_trace

MEMBERS, NODES_EACH, ROUNDS = 10, 128, 3
RATE, SECONDS, RUN_S, REPORT_EVERY_S = 200, 20, 3, 0.1


async def _waits_ms(address: str, prefix: str, rate: float, freeze: psutil.Process | None = None) -> list[float]:
    """From each submission until a watcher sees it admitted. Arrivals come at random, and wait for no answer."""
    async with running(address) as runner:
        sent_at, waits, started, rng = {}, {}, deque(), Random(1)

        def note(admitted: list[Workload]) -> None:
            now = time.perf_counter()
            for each in (each for each in admitted if each.spec.uid in sent_at):
                waits.setdefault(each.spec.uid, (now - sent_at[each.spec.uid]) * 1000)
                started.append((now, each))

        async def finish_in_time() -> None:
            while True:
                await asyncio.sleep(REPORT_EVERY_S)
                over = []
                while started and started[0][0] + RUN_S < time.perf_counter():
                    over.append(started.popleft()[1])
                if uids := [each.spec.uid for each in over if not (freeze and each.status.cluster == "c0")]:
                    await runner.finish(uids)

        finishing = runner.tasks.create_task(finish_in_time())
        runner.on_admitted, at = note, time.perf_counter()
        for number, workload in enumerate(islice(small_workloads(), round(rate * SECONDS))):
            at += rng.expovariate(rate)
            await asyncio.sleep(at - time.perf_counter())
            if freeze and number == rate * 2:
                freeze.send_signal(signal.SIGSTOP)
            workload.uid = workload.name = prefix + workload.uid
            sent_at[workload.uid] = time.perf_counter()
            runner.tasks.create_task(runner.submit([workload]))
        await asyncio.sleep(RUN_S + 2)
        finishing.cancel()
        return [waits.get(uid, float("inf")) for uid in sent_at]


def _figures(title: str, waits: list[float], alone_ms: float) -> Iterator[Figure]:
    yield Figure(f"{title}: median added", median(waits) - alone_ms, "ms", 50)
    yield Figure("  median in all", median(waits), "ms")
    yield Figure("  p99", percentile(waits, 0.99), "ms")
    yield Figure(f"  of {len(waits):,}, not seen admitted", waits.count(float("inf")))


@contextmanager
def _servers() -> Iterator[Callable[..., tuple[int, str]]]:
    """Gives a way to start `moorage up`, with a process id and an address. Those of one name share a database."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        database_of, numbers = cache(stack.enter_context(Postgres(Path(folder) / "postgres")).new_database), count()

        def up(name: str, *flags: str) -> tuple[int, str]:
            log, database = Path(folder) / f"{name}-{next(numbers)}.log", f"--database={database_of(name)}"
            pid, addresses = stack.enter_context(moorage(log, "up", "--listen=127.0.0.1:0", database, *flags))
            return pid, addresses["grpc"]

        yield up


def takeover(_: Path | None) -> Iterator[Figure]:
    """From the kill of the leader until a workload that is submitted just after it is admitted."""
    with _servers() as up:
        member, seconds = up("member")[1], []
        leader, address = up("hub", f"--member=c0={member}")
        with Client(member) as cluster, Client(address) as hub:
            cluster.apply(nodes=fleets.gke_like(NODES_EACH))
            hub.apply(config=fleets.teams(TEAMS, NODES_EACH))
        for workload in islice(small_workloads(), ROUNDS):
            standby, address = up("hub", f"--member=c0={member}")
            with Client(address, retry_s=60) as hub:
                psutil.Process(leader).kill()
                began, leader = time.monotonic(), standby
                hub.submit([decode(workload, WorkloadSpec)])
                while not hub.workload(workload.uid).status.attempt:
                    time.sleep(0.05)
            seconds.append(time.monotonic() - began)
    yield Figure(f"the hub, SIGKILL: slowest of {ROUNDS}", max(seconds), "s", 10)


def dispatch(_: Path | None) -> Iterator[Figure]:
    with _servers() as up, ExitStack() as stack:
        members = [up(f"c{number}") for number in range(MEMBERS)]
        _, hub = up("hub", *(f"--member=c{number}={address}" for number, (_, address) in enumerate(members)))
        for _, address in members:
            with Client(address) as member:
                member.apply(nodes=fleets.gke_like(NODES_EACH))
        with Client(hub) as client:
            client.apply(config=fleets.teams(TEAMS, MEMBERS * NODES_EACH))
        time.sleep(SETTLE_S)
        alone_ms = median(uvloop.run(_waits_ms(members[-1][1], "alone-", RATE / MEMBERS)))
        yield Figure(f"submit to admission at one member, {RATE // MEMBERS} a second: median", alone_ms, "ms")
        yield from _figures(f"{RATE} a second through a hub", uvloop.run(_waits_ms(hub, "all-", RATE)), alone_ms)
        frozen = psutil.Process(members[0][0])
        stack.callback(frozen.send_signal, signal.SIGCONT)
        yield from _figures(
            "the same with one member frozen", uvloop.run(_waits_ms(hub, "cold-", RATE, frozen)), alone_ms
        )


def philly_teams(traces: Path | None) -> Iterator[Figure]:
    if not traces or not (traces / "philly-teams.csv").is_file():
        print("  not run: give --traces a folder that has philly-teams.csv", flush=True)
        return
    jobs, _ = read_trace(traces / "philly-teams.csv")
    pool = set_up(jobs, uniform_nodes("96", "nodes"), Policy.BUDGETS)
    size = len(pool.nodes) // len(pool.lines)

    def apart() -> Replay:
        runs = []
        for number, team in enumerate(pool.lines):
            own = [job for job in jobs if job.queue == team]
            runs += replay(own, set_up(own, pool.nodes[number * size : (number + 1) * size], Policy.BUDGETS)).runs
        return Replay(runs)

    least_occupancy = None
    for title, play in (
        ("one pool of 96 nodes", lambda: replay(jobs, pool)),
        ("one cluster of 24 per team", apart),
        ("a hub over four of 24", lambda: replay(jobs, replace(pool, clusters=4))),
    ):
        began, at_hub = time.perf_counter(), title.startswith("a hub")
        played = play()
        seen = summarise(played, pool).overall
        least_occupancy = least_occupancy or 100 * seen.occupancy - 2
        yield Figure(
            f"{title}: occupancy", 100 * seen.occupancy, "%", at_least=round(least_occupancy, 2) if at_hub else None
        )
        yield Figure("  owed delivered", 100 * seen.owed_delivered, "%", at_least=98 if at_hub else None)
        yield Figure("  mean wait", seen.mean_wait_s / 3_600, "h")
        yield Figure("  hero wait", seen.hero_wait_s / 3_600, "h")
        yield Figure("  debug wait", seen.debug_wait_s, "s")
        yield Figure("  lost work", 100 * seen.lost_work, "%")
        yield Figure("  jobs that did not finish", len(jobs) - sum(each.finished for each in played.runs), at_most=0)
        yield Figure("  promises broken", sum(not each.kept for each in played.promises))
        yield Figure("  replay", time.perf_counter() - began, "s")
