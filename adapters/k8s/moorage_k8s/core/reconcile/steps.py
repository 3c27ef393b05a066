"""Reconciles one workload: from its decision, its objects and its pods to the next write and what to report."""

from moorage.model.admission import Observation, ObservationKind
from moorage.model.value import replace
from moorage.model.workload import WorkloadState
from moorage_k8s.core.model.job_objects import WorkloadOwner
from moorage_k8s.core.reconcile import (
    admission_checks,
    adoption,
    autoscaling,
    failures,
    found_attempts,
    running,
    shrinking,
    stopping,
    unreachable,
)
from moorage_k8s.core.reconcile.inputs import ReconcileInput, ReconcileResult

# How far ahead of ours the clock of a pod may be.
_SKEW_MS = 60_000


def reconcile(inputs: ReconcileInput) -> ReconcileResult:
    # Failures go first, as admission ignores observations of a workload that has ended.
    failed = failures.unreported(inputs)
    result = shrinking.with_shrinks(inputs, _reconcile(inputs, {name for each in failed for name in each.nodes}))
    return replace(result, observations=failed + result.observations) if failed else result


def _reconcile(inputs: ReconcileInput, undecided: set[str]) -> ReconcileResult:
    owner, workload = inputs.owner, inputs.workload
    if owner is None or owner.deleted or owner.outcome:
        return stopping.reconcile_ended(inputs)
    if adopt := adoption.plan_adoption(inputs):
        return ReconcileResult(adopt)
    if found := found_attempts.found_attempt(inputs):
        return ReconcileResult(observations=found)
    if workload and workload.status.state in (WorkloadState.ADMITTED, WorkloadState.RUNNING):
        result = admission_checks.reconcile(inputs, workload) or running.reconcile(inputs, workload, owner, undecided)
        if not result.action and (marking := adoption.mark_again(inputs, owner)):
            result = replace(result, action=marking.action, requeue_at_ms=marking.requeue_at_ms or result.requeue_at_ms)
    elif workload and autoscaling.waits_for_autoscaler(workload.status):
        result = autoscaling.reconcile(inputs, workload, owner) or stopping.reconcile(inputs, owner)
    else:
        result = adoption.reapply_policies(inputs, owner) or stopping.reconcile(inputs, owner)
    if not result.action and (failing := unreachable.to_fail(inputs, owner)):
        result = replace(result, action=failing)
    saved = _checkpoint(inputs, owner)
    return replace(result, observations=(saved, *result.observations)) if saved else result


def _checkpoint(inputs: ReconcileInput, owner: WorkloadOwner) -> Observation | None:
    status, at_ms = inputs.status, max(obj.checkpoint_at_ms for obj in owner.objects)
    if not status.state.holds_nodes or status.state is WorkloadState.CLAIMED:
        return None
    # One from before this attempt saves none of its work.
    unreported = max(status.admitted_at_ms, status.checkpoint_at_ms) < at_ms <= inputs.at_ms + _SKEW_MS
    return inputs.observation(ObservationKind.CHECKPOINTED, at_ms=at_ms) if unreported else None
