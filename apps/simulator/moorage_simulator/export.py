"""Turns a ledger's history and intervals into a trace."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from moorage.model.accelerators import DEFAULT_ACCELERATORS, whole_gpus
from moorage.model.config import Queue
from moorage.model.fleet import GPU
from moorage.model.ledger import HistoryEntry
from moorage.model.sizes import is_elastic
from moorage.model.value import replace
from moorage.model.workload import Funding, Interval, Workload
from moorage_simulator.figures import DEBUG_MS
from moorage_simulator.runs import RESTART_MS
from moorage_simulator.trace import Job, in_arrival_order

_USUAL_NODE_GPUS = 8


class Export(NamedTuple):
    jobs: list[Job]
    # Counts of workloads: left out because they never held a GPU, cut off at the present, and given another shape.
    never_ran: int
    still_going: int
    reshaped: int


def _work_ms(intervals: Sequence[Interval], now_ms: int) -> int:
    """A replay charges for restarts anew, so their time is not part of the job."""
    attempts: dict[int, list[Interval]] = defaultdict(list)
    for interval in intervals:
        attempts[interval.attempt].append(interval)
    first, *resumed = (
        max(each.end_at_ms or max(now_ms, each.start_at_ms) for each in parts) - min(each.start_at_ms for each in parts)
        for _, parts in sorted(attempts.items())
    )
    return first + sum(max(0, ms - RESTART_MS) for ms in resumed)


def _pods(gpus: int, resource: str, admitted: HistoryEntry, workload: Workload | None) -> tuple[int, bool]:
    """How many equal pods stand for the gang, and whether that is known to be its shape."""
    with_gpus = [each for each in workload.spec.pod_sets if each.requests.get(resource)] if workload else []
    if sum(each.count * each.requests[resource] for each in with_gpus) == gpus:
        return sum(each.count for each in with_gpus), len({each.requests[resource] for each in with_gpus}) == 1
    counts = [len(ranks.nodes) for ranks in admitted.ranks]
    if len(counts) == 1:
        return counts[0], True
    # The history does not say which pod sets had the GPUs: all of them, or the workers beside a launcher.
    likely = (pods for pods in (sum(counts), max(counts, default=0)) if pods and not gpus % pods)
    return next((pods for pods in likely if (gpus // pods).bit_count() == 1), -(-gpus // _USUAL_NODE_GPUS)), False


def _accelerators_held(attempt: Sequence[Interval]) -> tuple[str, int]:
    """A resource and its amount. Several kinds, or one that a trace cannot name, are written as whole GPUs."""
    # An attempt begins with one interval per flavor. Later ones repeat a flavor, with the same GPUs or fewer.
    flavors = {each.flavor for each in attempt}
    largest = [
        max((each for each in attempt if each.flavor == flavor), key=attrgetter("milli_gpus")) for flavor in flavors
    ]
    milli_gpus = sum(each.milli_gpus for each in largest)
    for resource in DEFAULT_ACCELERATORS.among({name for each in largest for name in each.resources}):
        amount = sum(each.resources.get(resource, 0) for each in largest)
        if amount * DEFAULT_ACCELERATORS.worth(resource) == milli_gpus:
            return resource, amount
    return GPU, whole_gpus(milli_gpus)


def _present_queue(interval: Interval, present_names: Mapping[str, str]) -> str:
    """For a queue that has been deleted, the nearest above it that is left."""
    path = (each for each in (interval.queue, *interval.ancestors) if not each.startswith("Cohort/"))
    return next(filter(None, map(present_names.get, path)), interval.queue)


def _as_elastic(job: Job, admitted: HistoryEntry, first: Interval, workload: Workload | None) -> Job | None:
    """It was admitted with the ranks of its minimum, and none of the others."""
    if workload and is_elastic(workload.spec) and len(workload.spec.pod_sets) == 1:
        [pod_set] = workload.spec.pod_sets
        each = pod_set.requests.get(job.resource, 0)
        return replace(job, pods=pod_set.count, gpus_per_pod=each, min_pods=pod_set.min_count) if each else None
    nodes = admitted.ranks[0].nodes if len(admitted.ranks) == 1 else ()
    gpus = first.resources.get(job.resource, 0)
    if gpus and 0 < (least := len(nodes) - nodes.count("")) < len(nodes) and not gpus % least:
        return replace(job, pods=len(nodes), gpus_per_pod=gpus // least, min_pods=least)
    return None


def _work_at_full_size_ms(job: Job, intervals: Sequence[Interval], now_ms: int) -> int:
    spans = (
        (each.milli_gpus, (each.end_at_ms or max(now_ms, each.start_at_ms)) - each.start_at_ms) for each in intervals
    )
    return sum(milli_gpus * ms for milli_gpus, ms in spans) // (job.pods * job.milli_gpus_per_pod)


def _job(
    entries: Sequence[HistoryEntry],
    intervals: Sequence[Interval],
    workload: Workload | None,
    now_ms: int,
    present_names: Mapping[str, str],
) -> tuple[Job, bool]:
    admissions = [entry for entry in entries if entry.event == "ADMITTED"]
    before = entries[: entries.index(admissions[0])]
    submit_ms = max((each.at_ms for each in before if each.event == "RELEASED"), default=entries[0].at_ms)
    last = [each for each in intervals if each.attempt == admissions[-1].attempt] or list(intervals[-1:])
    resource, gpus = _accelerators_held(last)
    queue, work_ms = _present_queue(last[0], present_names), _work_ms(intervals, now_ms)
    job = Job(entries[0].subject, queue, submit_ms, work_ms, 1, gpus, resource=resource)
    if elastic := _as_elastic(job, admissions[-1], min(last, key=attrgetter("part")), workload):
        job, exact = replace(elastic, duration_ms=_work_at_full_size_ms(elastic, intervals, now_ms)), True
    else:
        pods, exact = _pods(gpus, resource, admissions[-1], workload)
        job = replace(job, pods=pods, gpus_per_pod=-(-gpus // pods))
    if workload:
        level = next((each.topology.required for each in workload.spec.pod_sets if each.requests.get(resource)), "")
        job = replace(job, min_runtime_ms=workload.spec.min_runtime_ms, priority=workload.status.priority, level=level)
    elif any(each.funding is Funding.FAST for each in intervals):
        job = replace(job, min_runtime_ms=DEBUG_MS)
    return job, exact


def _with_own_names(jobs: Sequence[Job]) -> Iterator[Job]:
    """A name may be used again once its workload has finished, and a trace needs one per job."""
    taken = {job.name for job in jobs}
    uses: Counter[str] = Counter()
    for job in jobs:
        uses[job.name] += 1
        while uses[job.name] > 1 and f"{job.name}#{uses[job.name]}" in taken:
            uses[job.name] += 1
        yield job if uses[job.name] == 1 else replace(job, name=f"{job.name}#{uses[job.name]}")


def export(
    history: Iterable[HistoryEntry],
    intervals: Iterable[Interval],
    workloads: Iterable[Workload],
    now_ms: int,
    queues: Sequence[Queue] = (),
) -> Export:
    """The workloads that admission still has add what the history lacks: priority, topology and minimum runtime."""
    stories: dict[str, list[HistoryEntry]] = defaultdict(list)
    for entry in history:
        if entry.uid:
            stories[entry.uid].append(entry)
    held: dict[str, list[Interval]] = defaultdict(list)
    for interval in intervals:
        if interval.gpus:
            held[interval.uid].append(interval)
    known = {workload.spec.uid: workload for workload in workloads}
    events = {uid: {entry.event for entry in entries} for uid, entries in stories.items()}
    ran = [uid for uid in stories if uid in held and "ADMITTED" in events[uid]]
    present_names = {former: queue.name for queue in queues for former in queue.full_former_names()}
    present_names |= {queue.name: queue.name for queue in queues}
    made = [_job(stories[uid], held[uid], known.get(uid), now_ms, present_names) for uid in ran]
    first_ms = min((job.submit_ms for job, _ in made), default=0)
    jobs = [replace(job, submit_ms=job.submit_ms - first_ms) for job, _ in made]
    return Export(
        in_arrival_order(_with_own_names(jobs)),
        never_ran=len(stories) - len(ran),
        still_going=sum(events[uid].isdisjoint(("SUCCEEDED", "FAILED", "CANCELLED")) for uid in ran),
        reshaped=sum(not exact for _, exact in made),
    )
