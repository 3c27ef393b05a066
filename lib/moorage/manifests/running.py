"""Reads the gangs that hold nodes now: from pods that have a node, or from the rows of a table."""

import re
from collections.abc import Callable

from moorage.manifests import keys
from moorage.manifests.parsing.fields import INT32, Field, advice, quoted
from moorage.manifests.parsing.tables import accelerator_in, whole_number
from moorage.manifests.parsing.times import read_time_ms
from moorage.manifests.pod_groups import group_index, group_name
from moorage.manifests.templates import template_from
from moorage.model.errors import MoorageError
from moorage.model.fleet import SHORT_LEVELS, PodSet, Ranks, TopologyRequest
from moorage.model.placement import Allocation
from moorage.model.validation import MAX_QUANTITY, check_name
from moorage.model.value import Value, fingerprint, replace

COLUMNS = ("name", "nodes", "gpus_per_pod")
OPTIONAL_COLUMNS = ("priority", "unsaved_s", "topology", "resource")


class RunningPods(Value, frozen=True):
    """The highest priority among a gang's pods, and the earliest start."""

    priority: int = 0
    started_at_ms: int = 0


def _name(name: str, source: Field) -> str:
    try:
        check_name(name, "")
    except MoorageError as error:
        raise source.error(error.message, error.reason) from None
    return name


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


def allocation_from(
    gang: str, pods: list[Field], tokens_of: Callable[[Field], tuple[str, ...]]
) -> tuple[Allocation, RunningPods]:
    sizes: dict[bytes, tuple[PodSet, list[str]]] = {}
    for pod in sorted(pods, key=_rank):
        size = template_from(pod, "", 1, pod, {}, slice_size=1).pod_set
        size = replace(size, host_ports=size.host_ports + tokens_of(pod))
        sizes.setdefault(fingerprint(size), (size, []))[1].append(pod["spec"]["nodeName"].text())
    allocation = Allocation(
        id=_name(gang, pods[0]["metadata"]),
        pod_sets=tuple(replace(size, count=len(nodes)) for size, nodes in sizes.values()),
        ranks=tuple(Ranks(tuple(nodes)) for _, nodes in sizes.values()),
    )
    priority = max(pod["spec"]["priority"].integer(least=-INT32 - 1) for pod in pods)
    starts = filter(None, (read_time_ms(pod["status"]["startTime"]) for pod in pods))
    return allocation, RunningPods(priority, min(starts, default=0))


def _number(cell: Field, limit: int) -> int:
    return whole_number(cell, limit) if cell.given else 0


def allocation_from_row(row: Field, now_ms: int) -> tuple[Allocation, RunningPods]:
    names = re.split(r"[\s,;]+", row["nodes"].required().text().strip(",; "))
    nodes = tuple(_name(name, row["nodes"]) for name in names)
    level = row["topology"].text().lower()
    if level and level not in SHORT_LEVELS:
        raise row["topology"].error(f"unknown topology level {quoted(level)}. {advice(level, SHORT_LEVELS)}")
    pod_set = PodSet(
        count=len(nodes),
        requests={accelerator_in(row): whole_number(row["gpus_per_pod"], MAX_QUANTITY)},
        topology=TopologyRequest(required=SHORT_LEVELS.get(level, "")),
    )
    unsaved_ms = _number(row["unsaved_s"], INT32) * 1000
    pods = RunningPods(_number(row["priority"], INT32), max(1, now_ms - unsaved_ms) if unsaved_ms else 0)
    return Allocation(_name(row["name"].required().text(), row["name"]), (pod_set,), (Ranks(nodes),)), pods
