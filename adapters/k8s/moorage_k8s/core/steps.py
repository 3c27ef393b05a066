"""From a workload, its owner and its pods as they are now, to the next write and the news for admission."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from moorage.model.admission import Observation, ObservationKind
from moorage.model.fleet import Node
from moorage.model.matching import untolerated
from moorage.model.value import Value, replace
from moorage.model.workload import Workload, WorkloadState, WorkloadStatus
from moorage_k8s.core.actions import Action, Bind, Binding, Resume, Suspend, Warn
from moorage_k8s.core.notices import stamp
from moorage_k8s.core.objects import Owner, Phase, Pod, Seat, Slot
from moorage_k8s.core.seating import Seating, seat_pods

# How far ahead of ours the clock of a pod may be.
_SKEW_MS = 60_000


@dataclass(frozen=True, slots=True)
class Situation:
    workload: Workload | None
    owner: Owner | None
    pods: Sequence[Pod]
    nodes: Mapping[str, Node]
    # Ranks already reported as finished, which the workload may not show yet.
    released: frozenset[Slot] = frozenset()
    # Admission has been out of touch, so what is seen now may have happened a while ago.
    catching_up: bool = False
    # When one of its pods was last seen to leave a node, if the adapter was there to see it.
    vacated_at_ms: int = 0
    at_ms: int = 0

    @property
    def status(self) -> WorkloadStatus:
        return self.workload.status if self.workload else WorkloadStatus()

    @property
    def gone(self) -> bool:
        return self.owner is None or self.owner.deleted

    @property
    def awaits_deletion(self) -> bool:
        return self.status.state.finished and not self.status.forget_at_ms

    def occupants(self) -> list[Pod]:
        # No kubelet is left to say that a pod on a deleted node has exited.
        return [pod for pod in self.pods if pod.occupies and pod.node in self.nodes]


class Step(Value, frozen=True):
    action: Action | None = None
    observations: tuple[Observation, ...] = ()
    # When to look again, even if nothing changes.
    again_at_ms: int = 0


def next_step(now: Situation) -> Step:
    owner, workload = now.owner, now.workload
    if owner is None or owner.deleted or owner.outcome:
        return _end(now)
    if workload and workload.status.state in (WorkloadState.ADMITTED, WorkloadState.RUNNING):
        step = _start(now, workload, owner)
    else:
        step = _notice(now, owner) or _stop(now, owner)
    return replace(step, observations=(*_checkpoint(now, owner), *step.observations))


def _checkpoint(now: Situation, owner: Owner) -> list[Observation]:
    status, at_ms = now.status, owner.checkpoint_at_ms
    if not status.state.holds_nodes or status.state is WorkloadState.CLAIMED:
        return []
    # One from before this attempt saves none of its work.
    news = max(status.admitted_at_ms, status.checkpoint_at_ms) < at_ms <= now.at_ms + _SKEW_MS
    return [Observation(owner.subject.uid, status.attempt, ObservationKind.CHECKPOINTED, at_ms)] if news else []


def _notice(now: Situation, owner: Owner) -> Step | None:
    """None once the notice is over, or if no pod could use it."""
    status = now.status
    leave_at_ms = status.stop.leave_at_ms if status.state is WorkloadState.STOPPING and status.stop else 0
    if leave_at_ms <= now.at_ms or owner.suspended or not (pods := now.occupants()):
        return None
    leave_at = stamp(leave_at_ms)
    unaware = tuple(pod for pod in pods if pod.leave_at != leave_at)
    return Step(Warn(unaware, leave_at) if unaware else None, again_at_ms=leave_at_ms)


def _end(now: Situation) -> Step:
    if now.workload and now.awaits_deletion and now.gone:
        return Step(observations=(Observation(now.workload.spec.uid, kind=ObservationKind.DELETED),))
    if now.workload is None or now.status.state.finished or now.occupants():
        return Step()
    kind, message = ObservationKind.DELETED, ""
    if outcome := now.owner and now.owner.outcome:
        kind = ObservationKind.SUCCEEDED if outcome.succeeded else ObservationKind.FAILED
        message = outcome.message
    at_ms, estimated = _time_of_exit(now)
    ended = Observation(now.workload.spec.uid, 0, kind, at_ms, estimated, message)
    return Step(observations=(ended,))


def _time_of_exit(now: Situation) -> tuple[int, bool]:
    """When the last pod left, and whether that is a guess. 0 stands for the present."""
    if not now.catching_up:
        return 0, False
    outcome = now.owner and now.owner.outcome
    exits = [pod.exited_at_ms for pod in now.pods if pod.seated_in(now.status.attempt)]
    if outcome and outcome.succeeded and exits and all(exits):
        at_ms, estimated = max(exits), False
    else:
        # A deleted pod leaves no trace, and may have outlived those that remain.
        traces = (*exits, now.vacated_at_ms, outcome.at_ms if outcome else 0)
        at_ms, estimated = max(traces) if outcome or now.vacated_at_ms else 0, True
    # Kubernetes rounds its times down to the second.
    return at_ms and max(at_ms, now.status.admitted_at_ms, now.status.started_at_ms), estimated


def _suspend(now: Situation, owner: Owner) -> Step:
    victims = [pod for pod in now.occupants() if owner.judges_exits and not pod.preempted]
    return Step(Suspend(tuple(victims), for_good=now.status.state.finished))


def _stop(now: Situation, owner: Owner) -> Step:
    status = now.status
    if not owner.suspended or (status.state.finished and not owner.cancelled):
        return _suspend(now, owner)
    unbound = any(not (pod.node or pod.exited) for pod in now.pods)
    if status.state is not WorkloadState.STOPPING or not owner.at_rest or unbound or now.occupants():
        return Step()
    stopped = Observation(owner.subject.uid, status.attempt, ObservationKind.STOPPED, *_time_of_exit(now))
    return Step(observations=(stopped,))


def _broken(workload: Workload, why: str) -> Step:
    broken = Observation(workload.spec.uid, workload.status.attempt, ObservationKind.BROKEN, message=why)
    return Step(observations=(broken,))


def _start(now: Situation, workload: Workload, owner: Owner) -> Step:
    status = workload.status
    if owner.paused:
        return Step()
    begun = status.state is WorkloadState.RUNNING or any(pod.seated_in(status.attempt) for pod in now.pods)
    stranger = next((pod for pod in now.occupants() if not pod.seated_in(status.attempt)), None)
    if owner.attempt == status.attempt:
        if stranger:
            return _broken(workload, f"pod {stranger.name} runs on {stranger.node} outside this attempt.")
        return _run(now, workload, owner, begun)
    if begun:
        return _broken(workload, "it was suspended while it ran.")
    if stranger and not owner.suspended:
        return _suspend(now, owner)
    return Step() if stranger else Step(Resume(status.attempt))


def _run(now: Situation, workload: Workload, owner: Owner, begun: bool) -> Step:
    sizes = [len(assignment.nodes) for assignment in workload.status.assignments]
    if sizes != [pod_set.count for pod_set in workload.spec.pod_sets]:
        return Step()
    seatings = [_seating(now, workload, owner, index) for index in range(len(sizes))]
    bindings = [each for index, seats in enumerate(seatings) for each in _bindings(workload, index, seats)]
    if why := _lost_node(now, workload, seatings) or _obstacle(now, bindings):
        return _broken(workload, why)
    missing = sum(seating.empty for seating in seatings)
    # A pod that outgrew its template has its workload admitted again, at the real size.
    fits = not any(_outgrew(workload, binding.pod) for binding in bindings)
    action = Bind(tuple(bindings)) if bindings and fits and (begun or not missing) else None
    return Step(action, (*_wholeness(now, workload, seatings), *_ranks_finished(workload, seatings)))


def _open_ranks(now: Situation, workload: Workload, index: int) -> dict[int, str]:
    nodes = enumerate(workload.status.assignments[index].nodes)
    return {rank: node for rank, node in nodes if node and (index, rank) not in now.released}


def _seating(now: Situation, workload: Workload, owner: Owner, index: int) -> Seating:
    attempt = workload.status.attempt
    pods = [pod for pod in now.pods if pod.member.pod_set == index and (not pod.node or pod.seated_in(attempt))]
    count = workload.spec.pod_sets[index].count
    return seat_pods(owner.demands[index], _open_ranks(now, workload, index), count, pods)


def _bindings(workload: Workload, index: int, seating: Seating) -> list[Binding]:
    given = workload.status.assignments[index]
    return [
        Binding(
            pod,
            given.nodes[rank],
            Seat(workload.status.attempt, rank),
            tuple(each for each in given.tolerations if each not in pod.tolerations),
        )
        for pod, rank in seating.arrivals
    ]


def _lost_node(now: Situation, workload: Workload, seatings: list[Seating]) -> str:
    for index, seating in enumerate(seatings):
        for rank, node in _open_ranks(now, workload, index).items():
            if node not in now.nodes and rank not in seating.finished:
                return f"node {node}, which had rank {rank}, is gone."
    return ""


def _obstacle(now: Situation, bindings: list[Binding]) -> str:
    """What has closed a node to new pods since the workload was placed on it."""
    for binding in bindings:
        node, pod = now.nodes[binding.node], binding.pod
        if node.cordoned or node.not_ready:
            return f"node {node.name} is {'cordoned' if node.cordoned else 'not ready'}."
        if taint := untolerated(node.taints, pod.tolerations + binding.missing_tolerations):
            return f"node {node.name} has the taint {taint.key}, which pod {pod.name} does not tolerate."
    return ""


def _outgrew(workload: Workload, pod: Pod) -> bool:
    admitted = workload.spec.pod_sets[pod.member.pod_set]
    bigger = any(amount > admitted.requests.get(resource, 0) for resource, amount in pod.requests.items())
    return bigger or any(port not in admitted.host_ports for port in pod.host_ports)


def _wholeness(now: Situation, workload: Workload, seatings: list[Seating]) -> list[Observation]:
    """STARTED or SHORT, where admission believes otherwise."""
    status = workload.status
    seated = [pod for pod in now.pods if pod.seated_in(status.attempt)]
    # A rank whose pod succeeded counts, or a Job with many short completions might never be whole.
    up = [pod for pod in seated if pod.phase is Phase.SUCCEEDED or (pod.phase is Phase.RUNNING and not pod.terminating)]
    ranks = {(pod.member.pod_set, pod.seat.rank) for pod in up if pod.seat}
    ranks |= now.released | {(index, rank) for index, each in enumerate(seatings) for rank in each.finished}
    needed = {(index, rank) for index in range(len(seatings)) for rank in _open_ranks(now, workload, index)}
    believed_whole = status.state is WorkloadState.RUNNING and not status.short_at_ms
    if (lacking := needed - ranks) and believed_whole:
        message = f"{len(lacking):,} of its {len(needed):,} ranks lack a running pod."
        return [Observation(workload.spec.uid, status.attempt, ObservationKind.SHORT, message=message)]
    if lacking or believed_whole or not up:
        return []
    at_ms = max(status.admitted_at_ms, *(pod.started_at_ms for pod in up)) if now.catching_up else 0
    return [Observation(workload.spec.uid, status.attempt, ObservationKind.STARTED, at_ms)]


def _ranks_finished(workload: Workload, seatings: list[Seating]) -> list[Observation]:
    # With no rank left, the owner's outcome is about to say the same and more.
    if not any(seating.needed for seating in seatings):
        return []
    uid, attempt = workload.spec.uid, workload.status.attempt
    return [
        Observation(uid, attempt, ObservationKind.RANKS_FINISHED, pod_set=index, ranks=seating.finished)
        for index, seating in enumerate(seatings)
        if seating.finished
    ]
