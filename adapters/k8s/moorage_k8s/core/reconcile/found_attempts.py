"""Finds an attempt that runs although admission does not have it, as after a restore or an adoption."""

from moorage.model.admission import Observation
from moorage.model.admission import ObservationKind as Seen
from moorage.model.fleet import Ranks
from moorage.model.value import replace
from moorage.model.workload import Assignment, Workload, WorkloadSpec, WorkloadState, WorkloadStatus
from moorage_k8s.core.model.job_objects import WorkloadOwner, controller_keys_of
from moorage_k8s.core.model.objects import RankAssignment
from moorage_k8s.core.reconcile.inputs import ReconcileInput
from moorage_k8s.core.reconcile.ranks import RankMatch
from moorage_k8s.core.reconcile.room import CapacityCheck


def _latest_assignments(
    inputs: ReconcileInput, owner: WorkloadOwner, spec: WorkloadSpec
) -> tuple[int, dict[RankAssignment, str]]:
    """The latest attempt that has pods, and their nodes. Only the owner's own pods count."""
    controller_keys = controller_keys_of(owner.replica_groups)
    assignments = {
        assignment: pod.node
        for pod in inputs.occupants()
        if (assignment := pod.assignment)
        and assignment.workload == spec.uid
        and pod.controller_key in controller_keys
        and not pod.terminating
        if assignment.pod_set < len(spec.pod_sets) and assignment.rank < spec.pod_sets[assignment.pod_set].count
    }
    attempt = max((assignment.attempt for assignment in assignments), default=0)
    return attempt, {assignment: node for assignment, node in assignments.items() if assignment.attempt == attempt}


def _admission_lacks(status: WorkloadStatus, attempt: int, assignments: dict[RankAssignment, str]) -> bool:
    if attempt != status.attempt or status.state not in (WorkloadState.ADMITTED, WorkloadState.RUNNING):
        return attempt > status.attempt
    given = [each.nodes for each in status.assignments]
    return any(
        assignment.pod_set < len(given)
        and given[assignment.pod_set][assignment.rank : assignment.rank + 1] not in ((node,), ())
        for assignment, node in assignments.items()
    )


def found_attempt(inputs: ReconcileInput) -> tuple[Observation, ...]:
    """FOUND, and then the ranks of that attempt that have finished."""
    owner, status = inputs.owner, inputs.status
    if not ((inputs.catching_up or inputs.adopting) and owner and owner.spec):
        return ()
    if owner.deleted or owner.outcome or status.state.finished:
        return ()
    spec = owner.spec
    attempt, assignments = _latest_assignments(inputs, owner, spec)
    resumed = all(each.attempt == attempt and not each.suspended for _, each in owner.suspendable)
    if not (assignments and resumed and _admission_lacks(status, attempt, assignments)):
        return ()
    nodes = [[""] * each.count for each in spec.pod_sets]
    for assignment, node in assignments.items():
        nodes[assignment.pod_set][assignment.rank] = node
    given = tuple(Assignment(tuple(each), vacant=tuple(n for n, name in enumerate(each) if not name)) for each in nodes)
    as_found = Workload(spec, replace(status, attempt=attempt, assignments=given))
    found = [Observation(spec.uid, attempt, Seen.FOUND, found=tuple(Ranks(each.nodes) for each in given))]
    for index, pod_set in enumerate(spec.pod_sets):
        replica_groups = owner.groups_of(pod_set.name)
        if finished := RankMatch(inputs, as_found, index, replica_groups, CapacityCheck(inputs.pods_on)).finished:
            found.append(Observation(spec.uid, attempt, Seen.RANKS_FINISHED, pod_set=index, ranks=tuple(finished)))
    return tuple(found)
