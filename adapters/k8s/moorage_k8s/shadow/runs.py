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

# An admitted workload whose pods are unbound is charged after the first delay. Only a whole gang can be compared, so
# one that is bound in part is reported as such only after the second.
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


class AttemptTracker:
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
        # When to report again, even if nothing changes.
        self.requeue_at_ms = 0

    def observation(self, kind: Seen, message: str = "") -> Observation:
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
            yield self.observation(Seen.STOPPED, record.eviction.message if record.eviction else "Kueue stopped it.")

    def progress(self, record: Record, pods: Sequence[Pod], now_ms: int, *, at_once: bool) -> Iterator[Observation]:
        """`at_once` is for an admission that must hold its quota now, whether or not its pods are bound."""
        spec, self.requeue_at_ms = record.spec, 0
        if not (spec and record.admitted_at_ms) or record.outcome or record.deleted or (record.eviction and self._open):
            return
        if not self._open and record.admitted_at_ms != self._admitted_at_ms:
            self._admitted_at_ms, self._seen_at_ms = record.admitted_at_ms, now_ms
            self._nodes, self._closed = [[""] * each.count for each in spec.pod_sets], [set() for _ in spec.pod_sets]
        running = [pod for pod in pods if pod.occupies and not pod.terminating]
        nodes = self._nodes_by_rank(spec, running)
        spare = [record.spare.get(each.name, 0) for each in spec.pod_sets]
        whole = all(each.count("") <= allowed for each, allowed in zip(nodes, spare, strict=True))
        if not (whole or any(map(any, self._nodes)) or now_ms >= self._seen_at_ms + _WHOLE_MS):
            patient = not (self._open or at_once) and now_ms < self._seen_at_ms + _BINDING_MS
            self.requeue_at_ms = self._seen_at_ms + (_BINDING_MS if patient else _WHOLE_MS)
            if patient:
                return
            nodes = self._nodes
        yield from self._place(record, nodes, spare)
        if whole and running and not self._started and all(pod.phase is Phase.RUNNING for pod in running):
            self._started = True
            yield self.observation(Seen.STARTED)

    def _nodes_by_rank(self, spec: WorkloadSpec, running: list[Pod]) -> list[list[str]]:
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
            yield replace(
                self.observation(Seen.FOUND), found=tuple(Ranks(tuple(n)) for n in nodes), flavors=record.flavors
            )
        for index, closed in enumerate(self._closed):
            empty = [rank for rank, name in enumerate(nodes[index]) if not name and rank not in closed]
            if finished := empty[: max(0, spare[index] - len(closed))]:
                closed.update(finished)
                yield replace(self.observation(Seen.RANKS_FINISHED), pod_set=index, ranks=tuple(finished))
