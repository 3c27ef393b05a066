"""Works out what admission must hear of one of Kueue's workloads. It does no I/O and reads no clock."""

from collections import Counter
from collections.abc import Iterator, Sequence

from moorage.model.admission import Observation
from moorage.model.admission import ObservationKind as Seen
from moorage.model.fleet import Ranks
from moorage.model.value import replace
from moorage.model.workload import Workload, WorkloadSpec, WorkloadState
from moorage_k8s.core.model.objects import Phase, Pod
from moorage_k8s.shadow.records import Record

# Pods that have yet to be bound hold quota after the first of these. A gang is told of in part only after the second,
# since only a whole one can be compared.
_BINDING_MS, _WHOLE_MS = 3_000, 30_000


def _filled(before: Sequence[str], present: Counter[str], closed: set[int]) -> list[str]:
    """Each rank keeps its node while a pod is there. A rank with no pod is empty."""
    left, nodes = present.copy(), [""] * len(before)
    for rank, name in enumerate(before):
        if left[name] > 0 and rank not in closed:
            nodes[rank] = name
            left[name] -= 1
    free = [rank for rank, name in enumerate(nodes) if not name and rank not in closed]
    for rank, name in zip(free, sorted(left.elements()), strict=False):
        nodes[rank] = name
    return nodes


class Run:
    """What admission has been told of a workload's latest attempt."""

    def __init__(self, known: Workload | None, record: Record) -> None:
        status = (known or Workload()).status
        self._uid, self._attempt = record.subject.uid, status.attempt
        self._open, self._started = status.state.holds_nodes, status.state is WorkloadState.RUNNING
        # Which of Kueue's admissions it is, and when that was first seen.
        self._admitted_at_ms = (
            record.admitted_at_ms if self._open and 0 < record.admitted_at_ms <= status.admitted_at_ms else -1
        )
        self._seen_at_ms = 0
        self._nodes = [list(each.nodes) for each in status.assignments]
        self._closed = [
            {rank for rank, name in enumerate(each.nodes) if not name} - set(each.vacant) for each in status.assignments
        ]
        # When to look again, even if nothing changes.
        self.again_at_ms = 0

    def news(self, kind: Seen, message: str = "") -> Observation:
        return Observation(self._uid, self._attempt, kind, message=message)

    def endings(self, record: Record, pods: Sequence[Pod]) -> Iterator[Observation]:
        occupied = any(pod.occupies for pod in pods)
        if record.outcome and not occupied:
            kind = Seen.SUCCEEDED if record.outcome.succeeded else Seen.FAILED
            yield Observation(self._uid, kind=kind, message=record.outcome.message)
        elif record.deleted and not occupied:
            yield Observation(self._uid, kind=Seen.DELETED)
        elif self._open and record.admitted_at_ms != self._admitted_at_ms and (record.admitted_at_ms or not occupied):
            self._open = False
            yield self.news(Seen.STOPPED, record.eviction.message if record.eviction else "Kueue stopped it.")

    def progress(self, record: Record, pods: Sequence[Pod], now_ms: int, *, at_once: bool) -> Iterator[Observation]:
        """`at_once` is for an admission that must hold its quota now, whether or not its pods are bound."""
        spec, self.again_at_ms = record.spec, 0
        if not (spec and record.admitted_at_ms) or record.outcome or record.deleted or (record.eviction and self._open):
            return
        if not self._open and record.admitted_at_ms != self._admitted_at_ms:
            self._admitted_at_ms, self._seen_at_ms = record.admitted_at_ms, now_ms
            self._nodes, self._closed = [[""] * each.count for each in spec.pod_sets], [set() for _ in spec.pod_sets]
        running = [pod for pod in pods if pod.occupies and not pod.terminating]
        nodes = self._places(spec, running)
        spare = [record.spare.get(each.name, 0) for each in spec.pod_sets]
        whole = all(each.count("") <= allowed for each, allowed in zip(nodes, spare, strict=True))
        if not (whole or any(map(any, self._nodes)) or now_ms >= self._seen_at_ms + _WHOLE_MS):
            patient = not (self._open or at_once) and now_ms < self._seen_at_ms + _BINDING_MS
            self.again_at_ms = self._seen_at_ms + (_BINDING_MS if patient else _WHOLE_MS)
            if patient:
                return
            nodes = self._nodes
        yield from self._place(record, nodes, spare)
        if whole and running and not self._started and all(pod.phase is Phase.RUNNING for pod in running):
            self._started = True
            yield self.news(Seen.STARTED)

    def _places(self, spec: WorkloadSpec, running: list[Pod]) -> list[list[str]]:
        present = {each.name: Counter[str]() for each in spec.pod_sets}
        for pod in running:
            name = spec.pod_sets[0].name if len(present) == 1 else "".join(value for _, value in pod.labels)
            present.get(name, Counter())[pod.node] += 1
        return list(map(_filled, self._nodes, present.values(), self._closed))

    def _place(self, record: Record, nodes: list[list[str]], spare: list[int]) -> Iterator[Observation]:
        pairs = (pair for both in zip(nodes, self._nodes, strict=True) for pair in zip(*both, strict=True))
        if not self._open or any(new and new != old for new, old in pairs):
            if not self._open:
                self._attempt, self._open, self._started = self._attempt + 1, True, False
            self._nodes = nodes
            yield replace(self.news(Seen.FOUND), found=tuple(Ranks(tuple(n)) for n in nodes), flavors=record.flavors)
        for index, closed in enumerate(self._closed):
            empty = [rank for rank, name in enumerate(nodes[index]) if not name and rank not in closed]
            if finished := empty[: max(0, spare[index] - len(closed))]:
                closed.update(finished)
                yield replace(self.news(Seen.RANKS_FINISHED), pod_set=index, ranks=tuple(finished))
