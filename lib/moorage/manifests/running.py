"""Reads pods that already have a node as the gangs that hold those nodes."""

from moorage.manifests import keys
from moorage.manifests.fields import INT32, Field
from moorage.manifests.pod_groups import group_index, group_name
from moorage.manifests.pods import ports_from, requests_from
from moorage.model.fleet import PodSet, Ranks
from moorage.model.placement import Allocation
from moorage.model.value import Value, fingerprint, replace


class RunningPods(Value, frozen=True):
    """The highest priority among a gang's pods, and the earliest start."""

    priority: int = 0
    started_at_ms: int = 0


def controller_of(pod: Field) -> Field | None:
    return next((ref for ref in pod["metadata"]["ownerReferences"].items() if ref["controller"].flag()), None)


def gang_of(pod: Field) -> str:
    """KIND/NAMESPACE/NAME of the JobSet, pod group or Job that the pod is part of, or else of the pod."""
    meta, controller = pod["metadata"], controller_of(pod)
    owners = (
        ("JobSet", meta["labels"][keys.JOBSET_NAME]),
        ("PodGroup", group_name(pod)),
        ("Job", controller["name"] if controller and controller["kind"].value == "Job" else Field(None)),
        ("Job", meta["labels"][keys.JOB_NAME]),
        ("Job", meta["labels"][keys.LEGACY_JOB_NAME]),
    )
    kind, name = next((owner for owner in owners if owner[1].value), ("Pod", meta["name"]))
    return f"{kind}/{meta['namespace'].text('default')}/{name.required().text()}"


def _rank(pod: Field) -> tuple[int, ...]:
    labels, annotations = pod["metadata"]["labels"], pod["metadata"]["annotations"]
    completion = annotations if annotations[keys.COMPLETION_INDEX].given else labels
    indexes = labels[keys.JOBSET_JOB_INDEX], group_index(pod), completion[keys.COMPLETION_INDEX]
    return tuple(index.digits() if index.given else 0 for index in indexes)


def allocation_from(gang: str, pods: list[Field]) -> tuple[Allocation, RunningPods]:
    sizes: dict[bytes, tuple[PodSet, list[str]]] = {}
    for pod in sorted(pods, key=_rank):
        size = PodSet(requests=requests_from(pod["spec"]), host_ports=ports_from(pod["spec"]))
        sizes.setdefault(fingerprint(size), (size, []))[1].append(pod["spec"]["nodeName"].text())
    allocation = Allocation(
        id=gang,
        pod_sets=tuple(replace(size, count=len(nodes)) for size, nodes in sizes.values()),
        ranks=tuple(Ranks(tuple(nodes)) for _, nodes in sizes.values()),
    )
    priority = max(pod["spec"]["priority"].integer(least=-INT32 - 1) for pod in pods)
    starts = filter(None, (pod["status"]["startTime"].time_ms() for pod in pods))
    return allocation, RunningPods(priority, min(starts, default=0))
