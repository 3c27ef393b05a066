"""Turns a ledger's history and intervals into a trace."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from moorage.model.accelerators import whole_gpus
from moorage.model.fleet import GPU
from moorage.model.ledger import HistoryEntry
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


def _pods(gpus: int, admitted: HistoryEntry, workload: Workload | None) -> tuple[int, bool]:
    """How many equal pods stand for the gang, and whether that is known to be its shape."""
    if workload and whole_gpus(workload.status.milli_gpus) == gpus:
        with_gpus = [each for each in workload.spec.pod_sets if each.requests.get(GPU)]
        return sum(each.count for each in with_gpus), len({each.requests[GPU] for each in with_gpus}) == 1
    counts = [len(ranks.nodes) for ranks in admitted.ranks]
    if len(counts) == 1:
        return counts[0], True
    # The history does not say which pod sets had the GPUs: all of them, or the workers beside a launcher.
    likely = (pods for pods in (sum(counts), max(counts, default=0)) if pods and not gpus % pods)
    return next((pods for pods in likely if (gpus // pods).bit_count() == 1), -(-gpus // _USUAL_NODE_GPUS)), False


def _job(
    entries: Sequence[HistoryEntry], intervals: Sequence[Interval], workload: Workload | None, now_ms: int
) -> tuple[Job, bool]:
    admissions = [entry for entry in entries if entry.event == "ADMITTED"]
    before = entries[: entries.index(admissions[0])]
    submit_ms = max((each.at_ms for each in before if each.event == "RELEASED"), default=entries[0].at_ms)
    last = [each for each in intervals if each.attempt == admissions[-1].attempt] or list(intervals[-1:])
    # An attempt begins with one interval per flavor. Later ones repeat a flavor, with the same GPUs or fewer.
    gpus = sum(max(each.gpus for each in last if each.flavor == flavor) for flavor in {each.flavor for each in last})
    pods, exact = _pods(gpus, admissions[-1], workload)
    job = Job(entries[0].subject, last[0].queue, submit_ms, _work_ms(intervals, now_ms), pods, -(-gpus // pods))
    if workload:
        level = next((each.topology.required for each in workload.spec.pod_sets if each.requests.get(GPU)), "")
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
    history: Iterable[HistoryEntry], intervals: Iterable[Interval], workloads: Iterable[Workload], now_ms: int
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
    made = [_job(stories[uid], held[uid], known.get(uid), now_ms) for uid in ran]
    first_ms = min((job.submit_ms for job, _ in made), default=0)
    jobs = [replace(job, submit_ms=job.submit_ms - first_ms) for job, _ in made]
    return Export(
        in_arrival_order(_with_own_names(jobs)),
        never_ran=len(stories) - len(ran),
        still_going=sum(events[uid].isdisjoint(("SUCCEEDED", "FAILED", "CANCELLED")) for uid in ran),
        reshaped=sum(not exact for _, exact in made),
    )
