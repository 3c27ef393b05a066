"""Sizes that change: a workload's wish, its minimum, and the extra pods that it holds above that."""

from collections.abc import Collection, Iterator, Sequence

from moorage.model.fleet import PodSet
from moorage.model.value import replace
from moorage.model.workload import Assignment, Workload, WorkloadSpec, WorkloadStatus


def step_of(pod_set: PodSet) -> int:
    """By how many pods it grows and shrinks."""
    return pod_set.topology.slices[0].size if pod_set.topology.slices else 1


def index_with_minimum(pod_sets: Sequence[PodSet]) -> int | None:
    for index, each in enumerate(pod_sets):
        if each.min_count:
            return index
    return None


def at_minimum(pod_sets: tuple[PodSet, ...]) -> tuple[PodSet, ...]:
    if index_with_minimum(pod_sets) is None:
        return pod_sets
    return tuple(replace(each, count=each.min_count or each.count, min_count=0) for each in pod_sets)


def is_elastic(spec: WorkloadSpec) -> bool:
    """Whether Moorage grows and shrinks it."""
    return not spec.partial_admission and index_with_minimum(spec.pod_sets) is not None


def resizes_in_place(spec: WorkloadSpec) -> bool:
    return spec.resizable or is_elastic(spec)


def wishes_of(workload: Workload) -> list[int]:
    """By pod set. An attempt keeps its rank numbers when its owner lowers a count, and the next spec has that."""
    latest = workload.status.next_spec
    if not (latest and resizes_in_place(workload.spec)):
        return [each.count for each in workload.spec.pod_sets]
    counts = {each.name: each.count for each in latest.pod_sets}
    return [min(each.count, counts.get(each.name, 0)) for each in workload.spec.pod_sets]


def pods_in(assignment: Assignment) -> int:
    return len(assignment.nodes) - assignment.nodes.count("") + len(assignment.vacant)


def size_of(status: WorkloadStatus) -> int:
    """How many pods it holds room for."""
    return sum(map(pods_in, status.assignments))


def minimum_nodes(assignment: Assignment) -> tuple[str, ...]:
    """Those of the ranks that cannot be taken back."""
    return assignment.nodes[: assignment.minimum] if assignment.minimum else assignment.nodes


def extra_pods(assignment: Assignment) -> int:
    above = assignment.nodes[assignment.minimum :] if assignment.minimum else ()
    return len(above) - above.count("")


def missing_from_minimum(assignment: Assignment, wish: int) -> int:
    """Ranks of the minimum that it gave back, and that it wishes for again."""
    empty = assignment.nodes[: assignment.minimum].count("") - len(assignment.vacant)
    return max(0, min(empty, wish - pods_in(assignment)))


def extra_ranks(assignment: Assignment) -> Iterator[tuple[int, str]]:
    """Each with its node."""
    above = assignment.nodes[assignment.minimum :] if assignment.minimum else ()
    return ((rank, name) for rank, name in enumerate(above, assignment.minimum) if name)


def leaving_ranks(status: WorkloadStatus) -> set[int]:
    return {rank for each in status.shrinks for rank in each.ranks}


def without_ranks(nodes: Sequence[str], ranks: Collection[int]) -> tuple[str, ...]:
    left = list(nodes)
    for rank in ranks:
        left[rank] = ""
    return tuple(left)


def lowered_size(workload: Workload) -> int:
    """Under partial admission: how many pods its pod set was admitted with, if that is not all of them. Otherwise 0."""
    pairs = zip(workload.spec.pod_sets, workload.status.assignments, strict=False)
    return (
        next((given.minimum for each, given in pairs if 0 < given.minimum < each.count), 0)
        if workload.spec.partial_admission
        else 0
    )


def shown_size(workload: Workload) -> str:
    """Such as "4 of 8", for one whose size can change and that holds nodes. Otherwise it is empty."""
    spec, status = workload.spec, workload.status
    if not (status.size and (spec.partial_admission or resizes_in_place(spec))):
        return ""
    return f"{status.size:,} of {sum(wishes_of(workload)):,}"


def shown_milli_gpus(workload: Workload) -> int:
    """What it asks for, or what it holds where that may be less."""
    status = workload.status
    return sum(each.milli_gpus for each in status.usage) if shown_size(workload) else status.milli_gpus
