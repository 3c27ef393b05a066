"""From a workload, its owner and its pods as they are now, to the next write and the news for admission."""

from moorage.model.admission import Observation, ObservationKind
from moorage.model.value import replace
from moorage.model.workload import WorkloadState
from moorage_k8s.core.model.job_objects import Owner
from moorage_k8s.core.reconcile import failures, found_attempts, inheriting, running, stopping, unreachable
from moorage_k8s.core.reconcile.inputs import Situation, Step

# How far ahead of ours the clock of a pod may be.
_SKEW_MS = 60_000


def next_step(now: Situation) -> Step:
    # Failures go first, as admission takes no news of a workload that has ended.
    failed = failures.unreported(now)
    step = _next_step(now, {name for each in failed for name in each.nodes})
    return replace(step, observations=failed + step.observations) if failed else step


def _next_step(now: Situation, undecided: set[str]) -> Step:
    owner, workload = now.owner, now.workload
    if owner is None or owner.deleted or owner.outcome:
        return stopping.last_step(now)
    if adoption := inheriting.adoption(now):
        return Step(adoption)
    if news := found_attempts.found(now):
        return Step(observations=news)
    if workload and workload.status.state in (WorkloadState.ADMITTED, WorkloadState.RUNNING):
        step = running.next_step(now, workload, owner, undecided)
    else:
        step = inheriting.claim(now, owner) or stopping.next_step(now, owner)
    if not step.action and (failing := unreachable.to_fail(now, owner)):
        step = replace(step, action=failing)
    saved = _checkpoint(now, owner)
    return replace(step, observations=(saved, *step.observations)) if saved else step


def _checkpoint(now: Situation, owner: Owner) -> Observation | None:
    status, at_ms = now.status, max(part.checkpoint_at_ms for part in owner.parts)
    if not status.state.holds_nodes or status.state is WorkloadState.CLAIMED:
        return None
    # One from before this attempt saves none of its work.
    news = max(status.admitted_at_ms, status.checkpoint_at_ms) < at_ms <= now.at_ms + _SKEW_MS
    return now.news(ObservationKind.CHECKPOINTED, at_ms=at_ms) if news else None
