"""One giant JobSet through the adapter and the real services. The API server is a stand-in that answers at once."""

import asyncio
import json
import os
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

import msgspec
import uvloop
import yaml

from benchmarks import fleets
from benchmarks.deployment import Deployment, deployed, peak_gib
from benchmarks.figures import Figure, growth
from benchmarks.runner import PATIENCE_S, plain_channel
from benchmarks.scale import SIZES
from moorage.manifests import keys
from moorage.model.fleet import BLOCK, GPU, Node
from moorage.rpc.serving import tune_interpreter
from moorage.v1.admission_pb2_grpc import AdmissionStub
from moorage_k8s.cache import stores
from moorage_k8s.cache.cluster import Cluster
from moorage_k8s.client.api import ApiError
from moorage_k8s.client.events import Events
from moorage_k8s.client.failure_log import Failures
from moorage_k8s.client.informer import Freshness, Informer
from moorage_k8s.reconciler.session import Reconciler
from moorage_k8s.reconciler.writes import Writer

PODS_PER_JOB, EVENTS_AT_ONCE, PAGE = 100, 200, 500
TICK_S = 0.05
STAMP = "2027-01-01T00:00:00Z"
QUEUES = """
resourceflavors: {metadata: {name: gpu}, spec: {nodeLabels: {cloud.google.com/gke-nodepool: gpu-pool}}}
clusterqueues:
  metadata: {name: all}
  spec:
    namespaceSelector: {}
    resourceGroups:
    - coveredResources: [nvidia.com/gpu]
      flavors: [{name: gpu, resources: [{name: nvidia.com/gpu, nominalQuota: 2000000}]}]
localqueues: {metadata: {name: default, namespace: default}, spec: {clusterQueue: all}}
"""
_CONTAINER = {
    "name": "main",
    "image": "registry.example/trainer:1",
    "command": ["python", "-m", "train"],
    "env": [{"name": f"SETTING_{number}", "value": "some value"} for number in range(10)],
    "resources": {"requests": {GPU: "8", "cpu": "128", "memory": "2Ti"}, "limits": {GPU: "8"}},
}
_POD_SPEC = {
    "restartPolicy": "Never",
    "containers": [_CONTAINER],
    "tolerations": [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}],
}
_TEMPLATE = {
    "metadata": {
        "labels": {keys.MANAGED: keys.BY_PARENT},
        "annotations": {"kueue.x-k8s.io/podset-preferred-topology": BLOCK},
    },
    "spec": _POD_SPEC,
}
_JOB_SPEC = {
    "parallelism": PODS_PER_JOB,
    "completions": PODS_PER_JOB,
    "completionMode": "Indexed",
    "template": _TEMPLATE,
}
# As long as those that the Job controller leaves on a pod. The adapter has to skip them.
_MANAGED_FIELDS = [{"manager": "kube-controller-manager", "fieldsV1": {f"f:field{n}": {".": {}} for n in range(70)}}]


def _meta(name: str, **more: object) -> dict:
    known = {"namespace": "default", "generation": 1, "resourceVersion": "1", "creationTimestamp": STAMP}
    return known | {"name": name, "uid": f"uid-{name}"} | more


def _node(node: Node) -> dict:
    allocatable = {GPU: "8", "cpu": "224", "memory": "2944Gi", "pods": "110"}
    return {
        "metadata": {"name": node.name, "uid": node.name, "labels": node.labels},
        "spec": {"taints": msgspec.to_builtins(node.taints)},
        "status": {"allocatable": allocatable, "conditions": [{"type": "Ready", "status": "True"}]},
    }


def _jobset(pods: int) -> dict:
    jobs = [{"name": "workers", "replicas": pods // PODS_PER_JOB, "template": {"spec": _JOB_SPEC}}]
    meta = _meta("giant", labels={"kueue.x-k8s.io/queue-name": "default"})
    return {"metadata": meta, "spec": {"suspend": True, "replicatedJobs": jobs}}


def _owner(api_version: str, kind: str, name: str) -> list[dict]:
    return [{"apiVersion": api_version, "kind": kind, "name": name, "uid": f"uid-{name}", "controller": True}]


def _job_labels(number: object) -> dict[str, str]:
    names = {"jobset-name": "giant", "replicatedjob-name": "workers", "job-index": str(number)}
    return {f"jobset.sigs.k8s.io/{key}": value for key, value in names.items()}


def _event(item: dict) -> bytes:
    return json.dumps({"type": "ADDED", "object": item}).encode()


def _job_events(pods: int) -> Iterator[bytes]:
    owner = _owner("jobset.x-k8s.io/v1alpha2", "JobSet", "giant")
    for number in range(pods // PODS_PER_JOB):
        meta = _meta(f"giant-workers-{number}", labels=_job_labels(number), ownerReferences=owner)
        yield _event({"metadata": meta, "spec": _JOB_SPEC})


def _pod_events(pods: int) -> Iterator[bytes]:
    index = {"batch.kubernetes.io/job-completion-index": "@INDEX"}
    meta = _meta(
        "giant-workers-@JOB-@INDEX",
        labels=_TEMPLATE["metadata"]["labels"] | _job_labels("@JOB") | index | {"job-name": "giant-workers-@JOB"},
        annotations=_TEMPLATE["metadata"]["annotations"] | index,
        ownerReferences=_owner("batch/v1", "Job", "giant-workers-@JOB"),
        managedFields=_MANAGED_FIELDS,
    )
    line = _event({"metadata": meta, "spec": _POD_SPEC | {"schedulerName": "moorage"}, "status": {"phase": "Pending"}})
    for rank in range(pods):
        job, index = divmod(rank, PODS_PER_JOB)
        yield line.replace(b"@JOB", b"%d" % job).replace(b"@INDEX", b"%d" % index)


class _StandIn:
    """Takes the place of the adapter's `Api`. A binding is ready to send once its body is encoded."""

    calls = 0

    def __init__(self, size: int) -> None:
        queues = {
            plural: [item | {"metadata": item["metadata"] | {"uid": plural}}]
            for plural, item in yaml.safe_load(QUEUES).items()
        }
        self._lists = queues | {"nodes": map(_node, fleets.gke_like(size))}
        self._events: defaultdict[str, asyncio.Queue[Iterable[bytes]]] = defaultdict(asyncio.Queue)
        self._jobset, self._size = _jobset(size), size
        self.failures = Failures()
        self.bound: dict[str, str] = {}
        self.resumed, self.all_bound = asyncio.Event(), asyncio.Event()

    def emit(self, plural: str, lines: Iterable[bytes]) -> None:
        self._events[plural].put_nowait(iter(lines))

    async def call_raw(self, method: str, path: str, body: dict | None = None, **options: object) -> bytes:
        if method == "GET":
            *_, group, version, plural = path.split("/")
            self._lists[plural] = items = iter(self._lists.get(plural, ()))
            page = list(islice(items, PAGE))
            meta = {"resourceVersion": "1", "continue": "more" * (len(page) == PAGE)}
            api_version = version if group == "api" else f"{group}/{version}"
            return msgspec.json.encode({"apiVersion": api_version, "metadata": meta, "items": page})
        options["check"]()
        self.bound[body["metadata"]["name"]] = body["target"]["name"]
        if len(self.bound) == self._size:
            self.all_bound.set()
        await asyncio.sleep(0)
        return msgspec.json.encode(body)

    async def get(self, path: str, **_query: str) -> dict:
        return msgspec.json.decode(await self.call_raw("GET", path))

    async def patch(self, path: str, change: dict) -> dict:
        if not path.endswith("/jobsets/giant"):
            raise ApiError(404, path)
        self.resumed.set()
        meta = self._jobset["metadata"] | change["metadata"] | {"generation": 2}
        kind = {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet"}
        return kind | {"metadata": meta, "spec": self._jobset["spec"] | change["spec"]}

    async def watch(self, path: str, _query: Mapping[str, str], _limit_s: float) -> AsyncIterator[list[bytes]]:
        while lines := await self._events[path.rpartition("/")[2]].get():
            while some := list(islice(lines, EVENTS_AT_ONCE)):
                yield some
                await asyncio.sleep(0)


async def _seconds(deployment: Deployment, size: int) -> tuple[float, float]:
    """From the JobSet being resumed to its last binding, and the longest that the event loop ever stood still."""
    api, freshness = _StandIn(size), Freshness()
    cluster, ready, stalls = Cluster(Events(api)), asyncio.Event(), []

    async def when_in_step(_: object) -> None:
        ready.set()

    async def tick() -> None:
        while True:
            began = time.perf_counter()
            await asyncio.sleep(TICK_S)
            stalls.append(time.perf_counter() - began - TICK_S)

    async with plain_channel(deployment.addresses["admission"]) as channel, asyncio.timeout(PATIENCE_S):
        informers = [Informer(api, *each, freshness) for each in stores.all_stores(cluster).items()]
        tasks = [asyncio.create_task(each.run()) for each in informers]
        await freshness.fresh.wait()
        tasks.append(asyncio.create_task(tick()))
        session = Reconciler(api, cluster, Writer(api, cluster), AdmissionStub(channel), [when_in_step])
        tasks.append(asyncio.create_task(session.run()))
        await ready.wait()
        api.emit("jobsets", [_event(_jobset(size))])
        await api.resumed.wait()
        resumed = time.perf_counter()
        api.emit("jobs", _job_events(size))
        api.emit("pods", _pod_events(size))
        await api.all_bound.wait()
        bound = time.perf_counter()
        ranks = session.workloads["uid-giant"].status.assignments[0].nodes
        for task in tasks:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task
    names = ("giant-workers-{}-{}".format(*divmod(rank, PODS_PER_JOB)) for rank in range(size))
    assert tuple(map(api.bound.get, names)) == ranks and len(set(ranks)) == size
    return bound - resumed, max(stalls)


def jobset(_: Path | None) -> Iterator[Figure]:
    tune_interpreter()
    times = {}
    for size in SIZES:
        with deployed() as deployment:
            times[size], stall_s = uvloop.run(_seconds(deployment, size))
            services = sum(deployment.peak_gib().values())
        full = size == SIZES[-1]
        yield Figure(f"{size:,} pod events to bindings", size / times[size], "pods/s", at_least=2_000 if full else None)
        if full:
            # With more, the adapter would lose its lease.
            yield Figure("  longest stall of the adapter", stall_s, "s", 5)
            yield Figure("  memory of the adapter", peak_gib(os.getpid()), "GiB")
            yield Figure("  with that of the services", services + peak_gib(os.getpid()), "GiB", 4)
    yield from growth("pod events", times)
