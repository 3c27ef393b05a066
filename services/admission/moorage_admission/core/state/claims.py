"""Which victims each claim still waits for."""

from collections.abc import Iterator, Mapping

from moorage.model.workload import Workload, WorkloadState, WorkloadStatus


def _is_leaving_for(claimant: Workload, status: WorkloadStatus) -> bool:
    """One that was told to stop or shrink later has long since left the claim's nodes."""
    stopped_at_ms = [status.stop.at_ms] if status.stop and status.state is WorkloadState.STOPPING else []
    told_at_ms = (*stopped_at_ms, *(each.at_ms for each in status.shrinks))
    return any(at_ms <= claimant.status.admitted_at_ms for at_ms in told_at_ms)


def _still_leaving(claimant: Workload, workloads: Mapping[str, Workload]) -> Iterator[str]:
    wait = claimant.status.wait
    for uid in wait.workloads if wait else ():
        if uid in workloads and _is_leaving_for(claimant, workloads[uid].status):
            yield uid


class Claims:
    def __init__(self) -> None:
        self._victims_of: dict[str, set[str]] = {}
        self.claimants_of: dict[str, dict[str, None]] = {}
        # The claims that wait for nobody.
        self.unblocked: dict[str, None] = {}

    def __contains__(self, uid: str) -> bool:
        return uid in self._victims_of

    def __iter__(self) -> Iterator[str]:
        return iter(self._victims_of)

    def waits_for_victims(self, uid: str) -> bool:
        return bool(self._victims_of.get(uid))

    def mark_handled(self, uid: str) -> None:
        del self.unblocked[uid]

    def follow(self, workload: Workload, workloads: Mapping[str, Workload]) -> None:
        uid, state = workload.spec.uid, workload.status.state
        if state is not WorkloadState.CLAIMED:
            self.unblocked.pop(uid, None)
            for victim in self._victims_of.pop(uid, ()):
                del self.claimants_of[victim][uid]
        elif uid not in self._victims_of:
            self._victims_of[uid] = set(_still_leaving(workload, workloads))
            for victim in self._victims_of[uid]:
                self.claimants_of.setdefault(victim, {})[uid] = None
            if not self._victims_of[uid]:
                self.unblocked[uid] = None
        for claimant in list(self.claimants_of.get(uid, ())):
            if not _is_leaving_for(workloads[claimant], workload.status):
                del self.claimants_of[uid][claimant]
                self._victims_of[claimant].remove(uid)
                if not self._victims_of[claimant]:
                    self.unblocked[claimant] = None
        if not state.holds_nodes:
            self.claimants_of.pop(uid, None)
