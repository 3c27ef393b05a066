"""Nodes, queues and workloads with their defaults filled in."""

from moorage.model.config import (
    Flavor,
    FlavorQuota,
    ObjectRef,
    Preemption,
    Queue,
    Quota,
    Reach,
    ResourceGroup,
    Settings,
)
from moorage.model.fleet import BLOCK, GPU, HOST, HOSTNAME, SUBBLOCK, Node, PodSet, Selector, TopologyRequest
from moorage.model.value import replace
from moorage.model.workload import WorkloadSpec

AMPLE = 1_000_000
HIGH = 10
WITHIN = Preemption(within=Reach.LOWER)
RECLAIM = Preemption(reclaim=Reach.ANY)


def node(name, gpus=8, block="b1", subblock="s1", labels=None, cpu=1_000_000, **fields):
    topology = {BLOCK: block, SUBBLOCK: subblock, HOST: name, HOSTNAME: name}
    return Node(name, topology | (labels or {}), allocatable={GPU: gpus, "cpu": cpu}, **fields)


def nodes(count, prefix="n", **fields):
    return [node(f"{prefix}{number}", **fields) for number in range(1, count + 1)]


def flavor(name, **fields):
    return Flavor(name, {"pool": name}, **fields)


def group(**nominal_by_flavor):
    return ResourceGroup(tuple(FlavorQuota(name, (Quota(GPU, gpus),)) for name, gpus in nominal_by_flavor.items()))


def quota(nominal, **limits):
    """GPUs of the flavor that every node has."""
    return (ResourceGroup((FlavorQuota("any", (Quota(GPU, nominal, **limits),)),)),)


def cohort(name, nominal=None, parent="", limits=None, **fields):
    groups = () if nominal is None else quota(nominal, **limits or {})
    return Queue(f"Cohort/{name}", f"Cohort/{parent}" if parent else "", groups, **fields)


def local(name, parent="a", namespace="default", **fields):
    return Queue(f"LocalQueue/{namespace}/{name}", f"ClusterQueue/{parent}", **fields)


def settings(**fields):
    return Settings("default", **fields)


def queue_refs(*names):
    return tuple(ObjectRef("queues", name) for name in names)


def team(name, nominal=AMPLE, groups=None, cohort="", namespace_selector=Selector(), limits=None, **fields):  # noqa: B008
    """A ClusterQueue, and a LocalQueue of the same name in the default namespace."""
    groups = groups or quota(nominal, **limits or {})
    parent = f"Cohort/{cohort}" if cohort else ""
    return [
        Queue(f"ClusterQueue/{name}", parent, tuple(groups), namespace_selector, **fields),
        Queue(f"LocalQueue/default/{name}", f"ClusterQueue/{name}"),
    ]


def job(name, size="1x8", queue="a", required="", cpu=0, select=None, source="runner", **fields):
    """`size` is pods x GPUs. With the default source, its pods stay until the test says that they are gone."""
    pods, gpus = map(int, size.split("x"))
    pod_set = PodSet("main", pods, {GPU: gpus, "cpu": cpu}, select or {}, topology=TopologyRequest(required))
    return WorkloadSpec(uid=name, name=name, queue=queue, pod_sets=(pod_set,), source=source, **fields)


def elastic(spec, least, **fields):
    return replace(spec, pod_sets=(replace(spec.pod_sets[0], min_count=least, **fields),))


def resized(spec, count):
    return replace(spec, pod_sets=(replace(spec.pod_sets[0], count=count),))


def with_resource(resource, item):
    """The node or the workload, with this resource in place of NVIDIA's GPUs."""

    def renamed(amounts):
        return {resource if name == GPU else name: amount for name, amount in amounts.items()}

    if isinstance(item, Node):
        return replace(item, allocatable=renamed(item.allocatable))
    return replace(item, pod_sets=tuple(replace(each, requests=renamed(each.requests)) for each in item.pod_sets))


def gpus_of(spec):
    return sum(each.count * each.requests.get(GPU, 0) for each in spec.pod_sets)


def jobs(count, queue="a", size="1x8", prefix="", **fields):
    """Named after their queue: a1, a2 and so on."""
    return [job(f"{prefix or queue}{number}", size, queue, **fields) for number in range(1, count + 1)]
