"""Fleets for the benchmarks, and jobs to fill them with."""

import csv
from itertools import accumulate, count
from pathlib import Path
from random import Random
from typing import NamedTuple

from moorage.model.config import (
    Budget,
    Config,
    ConfigObject,
    Flavor,
    FlavorQuota,
    Preemption,
    Queue,
    Quota,
    Reach,
    ResourceGroup,
    Terms,
)
from moorage.model.fleet import (
    BLOCK,
    GPU,
    HOST,
    HOSTNAME,
    SUBBLOCK,
    Node,
    PodSet,
    Ranks,
    Selector,
    Taint,
    Toleration,
    TopologyRequest,
)
from moorage.model.placement import Allocation

NOW_MS = 1_800_000_000_000
MACHINE = {GPU: 8, "cpu": 224_000, "memory": 2944 << 30}
SUBBLOCK_NODES, BLOCK_NODES = 16, 256
_POOL = {"cloud.google.com/gke-nodepool": "gpu-pool"}
_POOL_LABELS = _POOL | {
    "cloud.google.com/gke-accelerator": "nvidia-h200-141gb",
    "node.kubernetes.io/instance-type": "a3-ultragpu-8g",
    "topology.kubernetes.io/zone": "us-central1-b",
    "kubernetes.io/os": "linux",
    "kubernetes.io/arch": "amd64",
}
FLAVOR = Flavor("gpu", node_labels=_POOL, tolerations=(Toleration(GPU, "Exists", effect="NoSchedule"),))
_NO_PREEMPTION, _USUAL_TERMS = Preemption(), Terms()
RECLAIM_AND_PRIORITY = Preemption(Reach.LOWER, Reach.ANY)


def nodes(total: int) -> tuple[Node, ...]:
    def labels(n: int) -> dict[str, str]:
        subblock = n % BLOCK_NODES // SUBBLOCK_NODES
        return {BLOCK: f"b{n // BLOCK_NODES}", SUBBLOCK: f"s{subblock}", HOST: f"h{n}", HOSTNAME: f"n{n}"}

    return tuple(Node(f"n{n}", labels(n), allocatable=MACHINE) for n in range(total))


def gke_like(total: int) -> tuple[Node, ...]:
    """With names as long as GKE's, a pool's labels and its taint."""

    def node(plain: Node, n: int) -> Node:
        name = f"gke-production-gpu-pool-{n // 1000:08x}-{n % 1000:04d}"
        return Node(
            name, _POOL_LABELS | plain.labels | {HOSTNAME: name}, (Taint(GPU, "present", "NoSchedule"),), MACHINE
        )

    return tuple(map(node, nodes(total), count()))


def queue(name: str, quota: Quota, cohort: str = "", preemption: Preemption = _NO_PREEMPTION) -> list[Queue]:
    groups = (ResourceGroup((FlavorQuota(FLAVOR.name, (quota,)),)),)
    cluster_queue = Queue(f"ClusterQueue/{name}", cohort, groups, Selector(), preemption=preemption)
    return [cluster_queue, Queue(f"LocalQueue/default/{name}", cluster_queue.name)]


def one_queue(total: int, preemption: Preemption) -> Config:
    return Config.of([FLAVOR, *queue("default", Quota(GPU, total * 8), preemption=preemption)])


def teams(number: int, total: int, preemption: Preemption = _NO_PREEMPTION) -> Config:
    """They share the fleet equally, and borrow from each other."""
    pairs = (queue(f"team-{n}", Quota(GPU, total * 8 // number), "Cohort/all", preemption) for n in range(number))
    return Config.of([FLAVOR, *(each for pair in pairs for each in pair)])


def budgeted_teams(number: int, departments: int = 1, terms: Terms = _USUAL_TERMS) -> Config:
    """They have equal budgets, and no quota."""
    parents = [Queue(f"Queue/department-{n}", "Queue/lab", budget=Budget(weight=1)) for n in range(departments)]
    leaves = (Queue(f"Queue/team-{n}", parents[n % departments].name, budget=Budget(weight=1)) for n in range(number))
    return Config.of([Queue("Queue/lab", terms=terms), *parents, *leaves])


def spare_pool(total: int = 64) -> tuple[list[ConfigObject], tuple[Node, ...]]:
    """Nodes, a flavor and the queue "spare", which share nothing with the others here."""
    labels = dict.fromkeys(_POOL, "spare")
    groups = (ResourceGroup((FlavorQuota("spare", (Quota(GPU, total * 8),)),)),)
    queues = (
        Queue("ClusterQueue/spare", "", groups, Selector()),
        Queue("LocalQueue/default/spare", "ClusterQueue/spare"),
    )
    machines = (Node(f"spare-{n}", labels | {HOSTNAME: f"spare-{n}"}, allocatable=MACHINE) for n in range(total))
    return [Flavor("spare", node_labels=labels), *queues], tuple(machines)


def pod_set(pods: int, gpus: int, topology: TopologyRequest | None = None, cpus_per_gpu: int = 16) -> PodSet:
    requests = {GPU: gpus, "cpu": gpus * cpus_per_gpu * 1000, "memory": gpus * 256 << 30}
    return PodSet(count=pods, requests=requests, topology=topology or TopologyRequest())


class Job(NamedTuple):
    pods: int
    gpus: int
    duration_s: int


def job_mixes(traces: Path | None) -> dict[str, list[Job]]:
    """The jobs of each trace in the folder. Without a folder, a made-up mix of sizes and lengths."""
    if not traces:
        rng = Random(0)
        sizes = [(1, 1), (1, 2), (1, 4), (1, 8), (2, 8), (4, 8), (8, 8), (16, 8)]
        drawn = rng.choices(sizes, [40, 10, 10, 20, 8, 6, 4, 2], k=10_000)
        return {"made-up jobs": [Job(*size, int(rng.lognormvariate(7.5, 2))) for size in drawn]}
    mixes = {}
    for path in sorted(traces.glob("*.csv")):
        with path.open(newline="") as file:
            rows = [row for row in csv.DictReader(file) if "duration_s" in row]
        if rows:
            mixes[path.stem] = [Job(int(row["pods"]), int(row["gpus_per_pod"]), int(row["duration_s"])) for row in rows]
    return mixes


def fill(total: int, jobs: list[Job], rng: Random) -> list[Allocation]:
    """A full fleet at a random moment, so a job is drawn in proportion to its length and is part way through it.

    A gang's nodes are scattered over a few neighbouring subblocks, as they are after a long run of arrivals and ends.
    """
    lengths = list(accumulate(job.duration_s for job in jobs))
    order = sorted(range(total), key=lambda n: n + rng.gauss(0, SUBBLOCK_NODES))
    allocations: list[Allocation] = []
    numbers, shared, left = count(), "", 0
    while order or left:
        [job] = rng.choices(jobs, cum_weights=lengths)
        if job.gpus == 8 and order:
            names = tuple(f"n{order.pop()}" for _ in range(min(job.pods, len(order))))
        else:
            if not left:
                shared, left = f"n{order.pop()}", 8
            job = job._replace(gpus=min(job.gpus, left))
            names, left = (shared,), left - job.gpus
        started_ms = NOW_MS - 1000 * rng.randint(0, job.duration_s)
        sets, ranks = (pod_set(len(names), job.gpus),), (Ranks(names),)
        allocations.append(Allocation(f"job{next(numbers)}", sets, ranks, groups=("batch",), saved_at_ms=started_ms))
    return allocations


def overlapping_jobs(total: int, rng: Random) -> list[Allocation]:
    """A full fleet of jobs with four pods of 2 GPUs, so that each node is shared and each job spans nodes."""
    pod_nodes = [f"n{n}" for n in sorted(list(range(total)) * 4, key=lambda n: n + rng.gauss(0, SUBBLOCK_NODES / 2))]
    return [
        Allocation(
            f"job{n}",
            (pod_set(4, 2),),
            (Ranks(tuple(pod_nodes[n * 4 : n * 4 + 4])),),
            groups=("batch",),
            saved_at_ms=NOW_MS - 1000 * rng.randint(0, 3600),
        )
        for n in range(total)
    ]


def gpus_of(allocation: Allocation) -> int:
    return sum(each.count * each.requests[GPU] for each in allocation.pod_sets)
