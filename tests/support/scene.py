"""A system whose tests bring their own nodes, n1 and up, and that is cleared after each."""

import asyncio
from contextlib import asynccontextmanager, suppress

from moorage.model.admission import NodeStatus, QueueStatus
from moorage.model.errors import MoorageError
from moorage.model.workload import Interval
from moorage.model.workload import WorkloadState as State
from moorage.rpc import wire
from moorage.v1 import admission_pb2, ledger_pb2, ledger_pb2_grpc
from moorage_k8s.install.install import install
from moorage_sandbox.nodes import gke_nodes
from tests.support.k8s_objects import GPU, apply, cluster_queue, delete_all, kueue, labelled, patch, queues
from tests.support.system import System, eventually

BLOCK = "cloud.google.com/gce-topology-block"
HOSTNAME = "kubernetes.io/hostname"
INDEX = "batch.kubernetes.io/job-completion-index"
RANK = "moorage.dev/rank"


def allow_unqueued(cluster):
    """For tests with pods that another scheduler places."""
    patch(cluster, "namespace", "default", {"metadata": {"labels": {"moorage.dev/allow-unqueued": "true"}}})


def prepare(control_plane):
    asyncio.run(install(control_plane.kubeconfig, False))
    return with_one_queue(control_plane)


def with_one_queue(control_plane):
    """In it, `urgent` work may preempt the rest."""
    allow_unqueued(control_plane)
    high = kueue("WorkloadPriorityClass", "high", {}) | {"value": 100}
    del high["spec"]
    flavor, _, local = queues()
    apply(control_plane, flavor, cluster_queue(preemption={"withinClusterQueue": "LowerPriority"}), local, high)
    return control_plane


def node(name, block="b0", labels=None, allocatable=None, **spec):
    made = gke_nodes(1, 1, 1)[0]
    place = {BLOCK: block, "cloud.google.com/gce-topology-host": name, HOSTNAME: name}
    made["metadata"] = {"name": name, "labels": made["metadata"]["labels"] | place | (labels or {})}
    made["spec"] |= spec
    for field in ("capacity", "allocatable"):
        made["status"][field] |= allocatable or {}
    return made


def urgent(manifest):
    return labelled(manifest, {"kueue.x-k8s.io/priority-class": "high"})


def named(api_version, kind, name, **fields):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}} | fields


def with_pod_spec(manifest, **fields):
    manifest["spec"]["template"]["spec"] |= fields
    return manifest


def member(manifest, group, size, index=None):
    """Makes a pod one of a Kueue pod group."""
    manifest["metadata"]["annotations"]["kueue.x-k8s.io/pod-group-total-count"] = str(size)
    place = {} if index is None else {"kueue.x-k8s.io/pod-group-pod-index": str(index)}
    return labelled(manifest, {"kueue.x-k8s.io/pod-group-name": group} | place)


class Scene(System):
    async def add_nodes(self, *nodes):
        """Each is a manifest, or the name of a plain node."""
        await asyncio.to_thread(self.cluster.add_nodes, [node(n) if isinstance(n, str) else n for n in nodes])

    async def set_ready(self, name, ready):
        change = {"status": {"conditions": [{"type": "Ready", "status": str(ready)}]}}
        await self.patch("node", name, change, "--subresource=status", "--type=strategic")

    async def free(self):
        listed = await self.admission.ListNodes(admission_pb2.ListNodesRequest())
        return {each.node.name: each.free for each in (wire.decode(item, NodeStatus) for item in listed.nodes)}

    async def free_gpus(self):
        return {name: free.get(GPU, 0) for name, free in (await self.free()).items()}

    async def charged(self):
        """The GPUs that count against the queue."""
        listed = await self.admission.ListQueues(admission_pb2.ListQueuesRequest())
        (queue,) = (wire.decode(each, QueueStatus) for each in listed.queues if each.queue.name == "ClusterQueue/gpus")
        return sum(each.used for each in queue.usage if each.resource == GPU)

    async def intervals(self):
        listed = await ledger_pb2_grpc.LedgerStub(self._channel).ListIntervals(ledger_pb2.ListIntervalsRequest())
        return [wire.decode(each, Interval) for each in listed.intervals]

    async def becomes(self, read, wanted):
        async def holds():
            return await read() == wanted

        try:
            await eventually(holds)
        except TimeoutError:
            assert await read() == wanted

    async def until(self, name, check):
        try:
            return await super().until(name, check)
        except TimeoutError:
            raise AssertionError(await self.status(name)) from None

    async def waits(self, name, cause):
        return await self.until(name, lambda status: status.wait and status.wait.cause is cause)

    async def runs(self, *names):
        return [await self.reaches(name, State.RUNNING) for name in names][-1]

    async def bound(self, selector=""):
        """The pods that have a node, and have neither ended nor been told to go."""
        pods = (await self.get("pods", "-l", selector))["items"]
        pods = [pod for pod in pods if pod["spec"].get("nodeName") and "deletionTimestamp" not in pod["metadata"]]
        return [pod for pod in pods if pod["status"]["phase"] in ("Pending", "Running")]

    async def nodes_of(self, selector=""):
        return sorted(pod["spec"]["nodeName"] for pod in await self.bound(selector))

    async def end_pods(self, selector, phase="Succeeded"):
        for pod in await self.bound(selector):
            # Its controller may have removed it at the end of another.
            with suppress(MoorageError):
                await self.patch("pod", pod["metadata"]["name"], {"status": {"phase": phase}}, "--subresource=status")


@asynccontextmanager
async def scene_on(cluster, database_url, leftovers="", **options):
    try:
        async with Scene(cluster, database_url, **options) as running:
            yield running
    finally:
        delete_all(cluster, f"{leftovers}deployments,replicasets,statefulsets,jobs,pods,pdb,nodes,settings")
