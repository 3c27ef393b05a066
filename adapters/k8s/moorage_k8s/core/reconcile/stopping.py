"""The next step for a workload that may not run, or has ended: take its pods away, and say when they are gone."""

from moorage.model.admission import Observation
from moorage.model.admission import ObservationKind as Seen
from moorage.model.value import replace
from moorage.model.workload import StopCause, WorkloadState
from moorage_k8s.core.model import disruptions
from moorage_k8s.core.model.job_objects import Owner
from moorage_k8s.core.reconcile.actions import Remove, Warn
from moorage_k8s.core.reconcile.inputs import Situation, Step
from moorage_k8s.core.reconcile.owner_events import blocked, stamp

# A Job's owner could suspend it whatever its budget says, so these stops are no disruption.
_OWNERS_WISH = (StopCause.CANCELLED, StopCause.HELD, StopCause.CHANGED, StopCause.TIME_LIMIT)
_FOR_ANOTHER = (StopCause.PREEMPTED, StopCause.MOVED)
# How long a kubelet may take to kill a pod and say so.
_KILL_MS = 3_000
_BUDGET_POLL_MS = 2_000
_SPARED_EVERY_MS = 30_000


def _notice(now: Situation, owner: Owner) -> Step | None:
    """None once the notice is over, or if no pod could use it."""
    status = now.status
    leave_at_ms = status.stop.leave_at_ms if status.state is WorkloadState.STOPPING and status.stop else 0
    if leave_at_ms <= now.at_ms or any(each.suspended for _, each in owner.switched) or not (pods := now.occupants()):
        return None
    leave_at = stamp(leave_at_ms)
    unaware = tuple(pod for pod in pods if pod.leave_at != leave_at)
    return Step(Warn(unaware, leave_at) if unaware else None, again_at_ms=leave_at_ms)


def spared(now: Situation, why: str) -> tuple[Observation, ...]:
    """A victim runs on only if it is untouched. The time tells one report from the next."""
    stop = now.status.stop
    if now.status.state is not WorkloadState.STOPPING or not stop:
        return ()
    if stop.cause not in _FOR_ANOTHER:
        return (now.news(Seen.SPARED, why, now.at_ms - now.at_ms % _SPARED_EVERY_MS),)
    suspended = now.owner and any(each.suspended for _, each in now.owner.switched)
    touched = suspended or now.vacated_at_ms >= stop.at_ms > 0 or any(pod.terminating for pod in now.occupants())
    return () if touched else (now.news(Seen.SPARED, why, stop.at_ms),)


def removal(now: Situation, owner: Owner) -> Step | None:
    """All of the pods go, or none while a disruption budget forbids any. None if they have all been told."""
    status, staying = now.status, [pod for pod in now.occupants() if not pod.terminating]
    for_good = status.state.finished
    switches = [
        (part, each) for part, each in owner.switched if not each.suspended or (for_good and not each.cancelled)
    ]
    # The pods of a Job that has ended are its controller's to remove. Those of a workload that admission does not know
    # could not be started again.
    evicted = tuple(pod for pod in staying if not pod.by_parent and now.workload)
    if not switches and not evicted:
        return None
    own_wish = status.stop is not None and status.stop.cause in _OWNERS_WISH
    going = disruptions.covered(now.around, evicted if own_wish or not switches else staying)
    if budget := disruptions.forbidding(now.around, going):
        why = f"The disruption budget {budget} does not allow {len(going[budget]):,} of its pods to go."
        return Step(None, spared(now, why), now.at_ms + _BUDGET_POLL_MS, blocked(why))
    judged = any(each.judges_exits for _, each in switches)
    marked = tuple(pod for pod in now.occupants() if judged and pod.by_parent and not pod.preempted)
    return Step(Remove(marked, evicted, tuple(part for part, _ in switches), for_good, going))


def next_step(now: Situation, owner: Owner) -> Step:
    status = now.status
    if step := _notice(now, owner) or removal(now, owner):
        return step
    unbound = any(pod.by_parent and not (pod.node or pod.exited) for pod in now.pods)
    at_rest = all(each.at_rest for _, each in owner.switched)
    if status.state is not WorkloadState.STOPPING or not at_rest or unbound or now.occupants():
        return Step()
    at_ms, estimated = _time_of_exit(now)
    unstarted = not (status.started_at_ms or now.vacated_at_ms or any(pod.seat for pod in now.pods))
    return Step(observations=(replace(now.news(Seen.STOPPED, at_ms=at_ms), estimated=estimated, unstarted=unstarted),))


def last_step(now: Situation) -> Step:
    """Its owner has finished or is gone."""
    workload, status = now.workload, now.status
    if workload and now.awaits_deletion and now.gone:
        return Step(observations=(Observation(workload.spec.uid, kind=Seen.DELETED),))
    if workload is None or status.state.finished:
        return Step()
    stopping = status.state is WorkloadState.STOPPING
    if now.occupants():
        # Pods that their owner has orphaned can still be evicted.
        return (_notice(now, Owner()) or removal(now, Owner()) or Step()) if stopping else _lingering(now)
    kind, message = Seen.DELETED, ""
    if outcome := now.owner and now.owner.outcome:
        kind, message = Seen.SUCCEEDED if outcome.succeeded else Seen.FAILED, outcome.message
    ended = Observation(workload.spec.uid, 0, kind, *_time_of_exit(now), message)
    # What runs only once fails by its eviction, and admission knows why.
    evicted = stopping and workload.spec.once and kind is not Seen.SUCCEEDED
    return Step(
        observations=(replace(ended, kind=Seen.STOPPED, attempt=status.attempt), ended) if evicted else (ended,)
    )


def _lingering(now: Situation) -> Step:
    """Pods that outlive their grace period come under admission's deadline for a stop."""
    deadlines = [pod.killed_at_ms for pod in now.occupants()]
    if not all(deadlines):
        return Step()
    if now.at_ms < (overdue_at_ms := max(deadlines) + _KILL_MS):
        return Step(again_at_ms=overdue_at_ms)
    return Step(observations=(now.news(Seen.BROKEN, "its pods were deleted, and have not gone."),))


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
