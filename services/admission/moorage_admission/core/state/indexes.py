"""Small sets of workloads that a pass would otherwise have to search all workloads for. Each keeps its order."""

from collections.abc import Collection, Iterable

from moorage.model.config import Route
from moorage.model.sizes import index_with_minimum, missing_from_minimum, pods_in, wishes_of
from moorage.model.workload import Workload, WorkloadState
from moorage_admission.core.cluster.allocations import seeks_nodes


def _bare(queue: str) -> str:
    return queue.rpartition("/")[2]


class WorkloadsByQueue:
    """The unfinished workloads that use, or wait for, each queue and each route."""

    def __init__(self) -> None:
        self._uids: dict[str, set[str]] = {}
        self._keys: dict[str, tuple[str, ...]] = {}

    def update(self, workload: Workload) -> None:
        uid, status = workload.spec.uid, workload.status
        keys = () if status.state.finished else (status.queue, status.quota_queue, workload.spec.route)
        before = self._keys.pop(uid, ())
        if keys:
            self._keys[uid] = keys
        if keys != before:
            for key in filter(None, before):
                self._uids[key].discard(uid)
            for key in filter(None, keys):
                self._uids.setdefault(key, set()).add(uid)

    def concerned_by(self, queues: Collection[str], come_or_gone: Iterable[str], routes: Iterable[Route]) -> set[str]:
        """A queue that comes or goes may change which one a bare name stands for."""
        self._uids = {key: uids for key, uids in self._uids.items() if uids}
        ambiguous, named = set(map(_bare, come_or_gone)), set(map(_bare, queues))
        keys = [key for key in self._uids if key in queues or _bare(key) in ambiguous]
        keys += (each.name for each in routes if any(_bare(q) in named for rule in each.rules for q in rule.queues))
        return {uid for key in keys for uid in self._uids.get(key, ())}


class Migrations:
    """Workloads that a defragmentation moves to other nodes."""

    def __init__(self) -> None:
        # Those that have a new place kept for them, and those of them that have left their old one.
        self.moving: set[str] = set()
        self.stopped: dict[str, None] = {}

    def update(self, workload: Workload) -> bool:
        """Says whether a place is, or just was, kept for it."""
        uid, status = workload.spec.uid, workload.status
        if not (status.moving_to or uid in self.moving):
            return False
        (self.moving.add if status.moving_to else self.moving.discard)(uid)
        if status.moving_to and status.state is WorkloadState.PENDING:
            self.stopped[uid] = None
        else:
            self.stopped.pop(uid, None)
        return True


class Vacancies:
    """Workloads with vacant ranks that can be given nodes."""

    def __init__(self) -> None:
        self.uids: dict[str, None] = {}

    def update(self, workload: Workload, admissions_paused: bool) -> None:
        status = workload.status
        paused = admissions_paused and status.state is WorkloadState.CLAIMED
        if (status.loss or status.provisioning) and seeks_nodes(status) and not paused:
            self.uids[workload.spec.uid] = None
        elif self.uids:
            self.uids.pop(workload.spec.uid, None)


class Growing:
    """Runs that hold fewer pods than they wish for."""

    def __init__(self) -> None:
        # Those to which Moorage may add pods, with how many. One whose size is yet to be fixed is here even with none.
        self.room_for: dict[str, int] = {}
        # For a run that its owner has enlarged: the workload that asks for those pods.
        self.request_of: dict[str, str] = {}
        # The runs whose requests may be out of date.
        self.changed: dict[str, None] = {}

    def update(self, workload: Workload) -> None:
        spec, status = workload.spec, workload.status
        if spec.growth:
            self.changed[spec.growth.uid] = None
            if not status.state.finished:
                self.request_of[spec.growth.uid] = spec.uid
            elif self.request_of.get(spec.growth.uid) == spec.uid:
                del self.request_of[spec.growth.uid]
        elif spec.resizable or index_with_minimum(spec.pod_sets) is not None:
            self.changed[spec.uid] = None
            self.room_for.pop(spec.uid, None)
            if (missing := _missing_above_minimum(workload)) is not None:
                self.room_for[spec.uid] = missing
        elif spec.uid in self.request_of or spec.uid in self.room_for:
            self.changed[spec.uid] = None
            self.room_for.pop(spec.uid, None)


def _missing_above_minimum(workload: Workload) -> int | None:
    spec, status, index = workload.spec, workload.status, index_with_minimum(workload.spec.pod_sets)
    if index is None or status.state not in (WorkloadState.ADMITTED, WorkloadState.RUNNING):
        return None
    given = status.assignments[index]
    wish = wishes_of(workload)[index]
    missing = wish - pods_in(given)
    if spec.partial_admission:
        return missing if given.minimum and not status.resized_at_ms else None
    missing -= missing_from_minimum(given, wish)
    return missing if given.minimum and missing > 0 and not (status.loss or status.shrinks) else None
