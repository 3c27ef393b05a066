"""Adoption: gives ranks to the pods that another scheduler started, so that they are found running like any others."""

import dataclasses

from moorage.model.value import replace
from moorage.model.workload import WorkloadState
from moorage_k8s.core.model.job_objects import POD_GROUP, ReplicaGroup, WorkloadOwner, controller_keys_of
from moorage_k8s.core.model.objects import Pod, RankAssignment
from moorage_k8s.core.reconcile.actions import Adopt, MarkTemplates, ReapplyPolicies
from moorage_k8s.core.reconcile.inputs import ReconcileInput, ReconcileResult
from moorage_k8s.core.reconcile.ranks import match_to_free_ranks

_UNDER_WAY = (WorkloadState.ADMITTED, WorkloadState.RUNNING)
# With no policies in force the write does nothing, so it is repeated only this often.
_REAPPLY_EVERY_MS = 60_000
_MARK_AGAIN_AFTER_MS = 5_000


def with_preexisting_pods(inputs: ReconcileInput) -> ReconcileInput:
    """Marks as adoptable the pods of a Job that ran before Moorage was installed, until that Job is first stopped.

    A Job that starts outside the policies while the adapter watches has jumped the queue, and is not adopted.
    """
    owner = inputs.owner
    if not (owner and any(obj.predates_policies for obj in owner.objects)):
        return inputs
    found_at_the_start = inputs.catching_up and inputs.workload is None
    if not (found_at_the_start or any(each.attempt for _, each in owner.suspendable)):
        return inputs
    pods = [replace(p, adoptable=True) if p.by_parent and p.node and not p.assignment else p for p in inputs.pods]
    return dataclasses.replace(inputs, pods=pods)


def reapply_policies(inputs: ReconcileInput, owner: WorkloadOwner) -> ReconcileResult | None:
    """Once a Job that predates the policies is suspended, they can label its template, and so hold its next pods."""
    stopped = (obj for obj, each in owner.suspendable if each.suspended and each.suspend_observed)
    objects = tuple(obj for obj in stopped if obj.predates_policies)
    if not objects or inputs.status.state is not WorkloadState.PENDING or inputs.occupants():
        return None
    if inputs.reapplied_at_ms and inputs.at_ms < (requeue_at_ms := inputs.reapplied_at_ms + _REAPPLY_EVERY_MS):
        return ReconcileResult(requeue_at_ms=requeue_at_ms)
    return ReconcileResult(ReapplyPolicies(objects))


def mark_again(inputs: ReconcileInput, owner: WorkloadOwner) -> ReconcileResult | None:
    """A manifest that is applied again can take the marks off the templates of an object that runs."""
    objects = tuple(obj for obj, each in owner.suspendable if obj.unmarked and not each.suspended)
    if not objects:
        return None
    if inputs.reapplied_at_ms and inputs.at_ms < (requeue_at_ms := inputs.reapplied_at_ms + _MARK_AGAIN_AFTER_MS):
        return ReconcileResult(requeue_at_ms=requeue_at_ms)
    return ReconcileResult(MarkTemplates(objects))


def _attempt(inputs: ReconcileInput, running: list[Pod]) -> int:
    """One that has been begun, or else one that admission has never had. 0 if the workload is being stopped."""
    status, begun = inputs.status, max((pod.assignment.attempt for pod in running if pod.assignment), default=0)
    if begun > status.attempt or (begun and begun == status.attempt and status.state in _UNDER_WAY):
        return begun
    return 0 if begun else status.attempt + 1


def _ranks(group: ReplicaGroup, pods: list[Pod]) -> dict[int, Pod]:
    mine = [pod for pod in pods if pod.controller_key in group.controller_keys]
    ranks, taken = range(group.first, group.first + group.size), {pod.assignment.rank for pod in mine if pod.assignment}
    indexed = [(group.index_of(pod), pod) for pod in mine if pod.adoptable]
    return match_to_free_ranks(group.demand, indexed, [rank for rank in ranks if rank not in taken], ranks)


def _pod_sets(owner: WorkloadOwner, running: list[Pod]) -> list[list[ReplicaGroup]]:
    assert owner.spec
    pod_sets = [owner.groups_of(each.name) for each in owner.spec.pod_sets]
    if owner.spec.kind == POD_GROUP:
        # A group's pod sets are read back from its rank assignments, whose pod set numbers must then have no gap.
        controller_keys = {pod.controller_key for pod in running}
        pod_sets.sort(key=lambda groups: controller_keys.isdisjoint(controller_keys_of(groups)))
    return pod_sets


def plan_adoption(inputs: ReconcileInput) -> Adopt | None:
    owner = inputs.owner
    if not (any(pod.adoptable for pod in inputs.pods) and owner and owner.spec) or inputs.status.state.finished:
        return None
    running = [pod for pod in inputs.occupants() if not pod.terminating]
    attempt = _attempt(inputs, running)
    if not attempt or owner.deleted or owner.outcome or owner.any_suspended:
        return None
    assignments = tuple(
        tuple(
            (pod, RankAssignment(attempt, rank, number, owner.spec.uid))
            for group in groups
            for rank, pod in _ranks(group, running).items()
        )
        for number, groups in enumerate(_pod_sets(owner, running))
    )
    unmarked = tuple(obj for obj, each in owner.suspendable if each.attempt != attempt)
    return Adopt(attempt, unmarked, assignments) if any(assignments) else None
