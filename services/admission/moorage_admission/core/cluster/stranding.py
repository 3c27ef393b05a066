"""How many GPUs a pod leaves unusable, by taking more than its share of a node's CPU or memory."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from moorage.model.accelerators import Accelerators, bounded
from moorage.model.fleet import PODS, Node, PodSet
from moorage.model.value import Resources
from moorage.model.workload import Workload

HOST_RESOURCES = ("cpu", "memory")


class NodeShape(NamedTuple):
    """Of a node with accelerators."""

    accelerators: tuple[str, ...]
    milli_gpus: int
    # In the order of HOST_RESOURCES.
    host: tuple[int, ...]


def shape_of(node: Node, accelerators: Accelerators) -> NodeShape | None:
    has = node.allocatable
    if not (milli_gpus := accelerators.milli_gpus(has)):
        return None
    names = accelerators.among([resource for resource, amount in has.items() if amount])
    return NodeShape(names, milli_gpus, tuple([has.get(each, 0) for each in HOST_RESOURCES]))


def _by_one_pod(requests: Resources, own_milli_gpus: int, node: NodeShape) -> int:
    """Its largest part of the node's CPU or memory, as that part of the node's GPUs, less those that it holds."""
    amounts = zip(HOST_RESOURCES, node.host, strict=True)
    parts = [node.milli_gpus * min(requests.get(name, 0), whole) // whole for name, whole in amounts if whole]
    return max(0, max(parts, default=0) - own_milli_gpus)


def _by_pod_with_no_accelerator(takes: Resources, node: Node, milli_gpus: int) -> int:
    """Any resource counts, as work with accelerators may need it."""
    amounts = ((amount, node.capacity(name)) for name, amount in takes.items())
    return max((milli_gpus * min(amount, whole) // whole for amount, whole in amounts if whole), default=0)


def stranded_by(
    workload: Workload, nodes: Mapping[str, Node], shapes: Mapping[str, NodeShape], accelerators: Accelerators
) -> int:
    """In thousandths of a GPU. `shapes` is by the node's name."""
    total = 0
    for pod_set, assignment in zip(workload.spec.pod_sets, workload.status.assignments, strict=True):
        requests = pod_set.requests
        if assignment.resized:
            grown = assignment.resized.items()
            requests = requests | {name: requests.get(name, 0) + more // pod_set.count for name, more in grown}
        if not (own := accelerators.milli_gpus(requests)):
            # Its pod slot counts too, unless it is part of a gang with accelerators.
            takes = requests if workload.status.milli_gpus else requests | {PODS: 1}
            names = filter(shapes.__contains__, assignment.nodes)
            total += sum([_by_pod_with_no_accelerator(takes, nodes[name], shapes[name].milli_gpus) for name in names])
        elif requests.get("cpu") or requests.get("memory"):
            pods_by_shape = Counter(filter(None, map(shapes.get, assignment.nodes)))
            total += sum([pods * _by_one_pod(requests, own, shape) for shape, pods in pods_by_shape.items()])
    return bounded(total)


def least_and_most_stranded_by(
    pod_sets: Iterable[PodSet], shapes: Iterable[NodeShape], accelerators: Accelerators
) -> tuple[int, int]:
    """Wherever a gang is placed."""
    least = most = 0
    for pod_set in pod_sets:
        if pod_set.requests.get("cpu") or pod_set.requests.get("memory"):
            asked, own = set(accelerators.among(pod_set.requests)), accelerators.milli_gpus(pod_set.requests)
            amounts = [_by_one_pod(pod_set.requests, own, each) for each in shapes if asked.issubset(each.accelerators)]
            least += pod_set.count * min(amounts, default=0)
            most += pod_set.count * max(amounts, default=0)
    return least, most
