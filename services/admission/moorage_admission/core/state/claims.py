"""Which victims each claim still waits for."""

from collections.abc import Iterator, Mapping

from moorage.model.workload import Workload, WorkloadState


def _still_leaving(claimant: Workload, workloads: Mapping[str, Workload]) -> Iterator[str]:
    wait = claimant.status.wait
    for uid in wait.workloads if wait else ():
        status = workloads[uid].status if uid in workloads else None
        stop = status.stop if status and status.state is WorkloadState.STOPPING else None
        # One that was told to stop later is in another attempt, and has long since left these nodes.
        if stop and stop.at_ms <= claimant.status.admitted_at_ms:
            yield uid


class Claims:
    def __init__(self) -> None:
        self._victims_of: dict[str, set[str]] = {}
        self.claimants_of: dict[str, dict[str, None]] = {}
        # The claims that wait for nobody.
        self.unblocked: dict[str, None] = {}

    def __contains__(self, uid: str) -> bool:
        return uid in self._victims_of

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
        for claimant in () if state.holds_nodes else self.claimants_of.pop(uid, ()):
            self._victims_of[claimant].remove(uid)
            if not self._victims_of[claimant]:
                self.unblocked[claimant] = None
