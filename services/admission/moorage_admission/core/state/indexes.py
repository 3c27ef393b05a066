"""Small sets of workloads that a pass would otherwise have to search all workloads for. Each keeps its order."""

from moorage.model.workload import Workload, WorkloadState
from moorage_admission.core.cluster.allocations import seeks_nodes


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
