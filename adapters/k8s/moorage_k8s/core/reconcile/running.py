"""The next step for a workload that is admitted: resume it, bind its pods, and report how many of them run."""

from collections import Counter
from collections.abc import Collection, Iterator
from functools import partial

from moorage.model.admission import Observation
from moorage.model.admission import ObservationKind as Seen
from moorage.model.matching import affinity_allows, unmatched_label
from moorage.model.sizes import lowered_size
from moorage.model.value import replace
from moorage.model.workload import Workload, WorkloadState
from moorage_k8s.core.model import volumes
from moorage_k8s.core.model.job_objects import ReplicaGroup, WorkloadOwner, is_as_admitted
from moorage_k8s.core.model.objects import EventMessage, Pod
from moorage_k8s.core.model.unmanaged import why_node_closed
from moorage_k8s.core.reconcile import admission_checks, autoscaling, conflicts, failures, slow_starts, unreachable
from moorage_k8s.core.reconcile.actions import Bind, Binding, ChooseVolumes, Resume
from moorage_k8s.core.reconcile.inputs import ReconcileInput, ReconcileResult
from moorage_k8s.core.reconcile.ranks import RankMatch
from moorage_k8s.core.reconcile.room import CapacityCheck, asks_for_more
from moorage_k8s.core.reconcile.stopping import removal

_VOLUME_POLL_MS = 500
_LOST_POLL_MS = 1_000
# The Job controller makes this many pods at a time, and pauses between.
_FIRST_WAVE = 500
_REPLACED = "Its controller is replacing its pods, which a gang can do only by starting again."
_GATED = EventMessage("Waiting", "It is admitted, and waits for the scheduling gates of its pods to be removed.")


def _broken(inputs: ReconcileInput, why: str) -> ReconcileResult:
    return ReconcileResult(observations=(inputs.observation(Seen.BROKEN, why),))


def _trouble_with(inputs: ReconcileInput, workload: Workload, pod: Pod) -> str:
    """Why a pod of this attempt cannot stay where it is."""
    assignment, assignments = pod.assignment, workload.status.assignments
    assert assignment
    given = assignments[assignment.pod_set] if assignment.pod_set < len(assignments) else None
    if not given or given.nodes[assignment.rank : assignment.rank + 1] != (pod.node,):
        return f"pod {pod.name} runs on {pod.node}, which is not its rank's node."
    if pod.delegated:
        # It cannot be pinned to another node.
        return why_node_closed(pod.node, inputs.nodes.get(pod.node), workload.spec.pod_sets[assignment.pod_set], given)
    return ""


def reconcile(
    inputs: ReconcileInput, workload: Workload, owner: WorkloadOwner, undecided: Collection[str]
) -> ReconcileResult:
    """No pod is bound to the `undecided` nodes."""
    status = workload.status
    ranks_known = [len(each.nodes) for each in status.assignments] == [each.count for each in workload.spec.pod_sets]
    size_known = status.resized_at_ms or not lowered_size(workload)
    if owner.paused or not (ranks_known and size_known) or not is_as_admitted(owner, workload):
        return ReconcileResult()
    assigned, occupants = any(pod.assigned_in(status.attempt) for pod in inputs.pods), inputs.occupants()
    if owner.is_one_pod and assigned and not occupants:
        return ReconcileResult(observations=(inputs.observation(Seen.FAILED, "Its node is gone."),))
    begun = assigned or status.state is WorkloadState.RUNNING
    # A pod that was terminating when the others were adopted has no rank, and is no reason to stop them.
    occupants = [pod for pod in occupants if not (pod.adoptable and pod.terminating)]
    stale_pod = next((pod for pod in occupants if not pod.assigned_in(status.attempt)), None)
    if unresumed := tuple(obj for obj, each in owner.suspendable if each.attempt != status.attempt):
        if begun:
            return _broken(inputs, "it was suspended while it ran.")
        resumed_earlier = any(
            each.attempt and not each.suspended for obj, each in owner.suspendable if obj in unresumed
        )
        if stale_pod or resumed_earlier:
            return removal(inputs, owner) or ReconcileResult()
        if _would_count_stopped_pods(inputs, owner):
            return ReconcileResult()
        return ReconcileResult(autoscaling.resumption(workload, unresumed, status.attempt))
    if 0 < lowered_size(workload) < sum(each.size for each in owner.replica_groups):
        # Its manifest has been applied again.
        return ReconcileResult(Resume(owner.objects, status.attempt, lowered_size=lowered_size(workload)))
    if begun and any(obj.needs_restart for obj in owner.objects):
        return ReconcileResult(observations=(inputs.observation(Seen.REPLACED, _REPLACED),))
    if stale_pod:
        return _broken(inputs, f"pod {stale_pod.name} runs on {stale_pod.node} outside this attempt.")
    why = next(filter(None, (_trouble_with(inputs, workload, pod) for pod in occupants if not pod.terminating)), "")
    if why := why or unreachable.obstacle(inputs, owner) or failures.restarting_on_a_bad_node(inputs):
        return _broken(inputs, why)
    return _run(inputs, workload, owner, begun, undecided)


def _would_count_stopped_pods(inputs: ReconcileInput, owner: WorkloadOwner) -> bool:
    """A controller that is resumed beside the terminating pods of its last attempt may fail the whole job for them."""
    counts = any(each.awaits_exits and not each.has_failure_policy for _, each in owner.suspendable)
    return counts and any(pod.terminating for pod in inputs.pods)


def _with_fewer_tasks(group: ReplicaGroup, awaited: list[Pod], at_ms: int) -> ReplicaGroup:
    """A Job counts a pod whose exit it awaits among those that run at once."""
    absent = sum(pod.controller_key in group.controller_keys and pod.killed_at_ms <= at_ms for pod in awaited)
    if not (absent and group.demand.independent and group.demand.at_once):
        return group
    return replace(group, demand=replace(group.demand, at_once=max(0, group.demand.at_once - absent)))


def _run(
    inputs: ReconcileInput, workload: Workload, owner: WorkloadOwner, begun: bool, undecided: Collection[str]
) -> ReconcileResult:
    """Binds the pods that have a rank, once the gang may begin, and reports how many of its ranks run."""
    if not owner.replica_groups and owner.spec is None:
        return ReconcileResult()
    capacity, awaited = CapacityCheck(inputs.pods_on), unreachable.awaited(inputs, owner)
    if awaited:
        groups = tuple(_with_fewer_tasks(each, awaited, inputs.at_ms) for each in owner.replica_groups)
        owner = replace(owner, replica_groups=groups)
    matches = [
        RankMatch(inputs, workload, index, owner.groups_of(pod_set.name), capacity, undecided)
        for index, pod_set in enumerate(workload.spec.pod_sets)
    ]
    if any(each.outgrown for each in matches):
        return _broken(inputs, "it has pods again for ranks that it had given back.")
    observations = (*_resizes(inputs, workload), *_started_or_short(inputs, matches), *_rank_changes(inputs, matches))
    bindings = [each for match in matches for each in match.bindings]
    mismatch = any(_is_mismatch(inputs, workload, each) for each in bindings)
    if mismatch or (bindings and conflicts.needs_new_admission(inputs.related, workload, bindings)):
        return ReconcileResult(observations=observations, spec_mismatch=True)
    if not bindings or not (begun or _may_begin(matches, bindings)):
        result = _while_it_waits(inputs, owner, matches)
        times = (result.requeue_at_ms, *(pod.killed_at_ms for pod in awaited))
        requeue_at_ms = min((at_ms for at_ms in times if at_ms > inputs.at_ms), default=0)
        return replace(result, observations=observations + result.observations, requeue_at_ms=requeue_at_ms)
    return replace(_bind(inputs, workload, owner, bindings), observations=observations)


def _while_it_waits(inputs: ReconcileInput, owner: WorkloadOwner, matches: list[RankMatch]) -> ReconcileResult:
    """There is nothing to bind."""
    if any(each.gated for each in matches):
        # The pods of a Job that predates the policies wait for kube-scheduler instead.
        return ReconcileResult(event=None if any(obj.predates_policies for obj in owner.objects) else _GATED)
    if any(each.uncreated for each in matches):
        return slow_starts.while_pods_are_missing(inputs, owner)
    lacking = sum(each.lacking for each in matches)
    result = slow_starts.while_pods_start(inputs, lacking) if lacking else ReconcileResult()
    if any(each.lost for each in matches):
        # Admission leaves a rank where it is if its node has room again by then, and says nothing.
        return replace(result, requeue_at_ms=inputs.at_ms + _LOST_POLL_MS)
    return result


def _may_begin(matches: list[RankMatch], bindings: list[Binding]) -> bool:
    """Binding begins when every pod exists, or once the Job controller has made a full batch with some of each set."""
    if not any(each.empty for each in matches):
        return True
    on_their_way = all(not each.gated and (each.bindings or not each.empty) for each in matches)
    return on_their_way and len(bindings) >= _FIRST_WAVE and all(each.pod.by_parent for each in bindings)


def _bind(inputs: ReconcileInput, workload: Workload, owner: WorkloadOwner, bindings: list[Binding]) -> ReconcileResult:
    """Volumes come first, so that no pod runs while another may yet need a different node."""
    consumers = [(each.pod, inputs.nodes[each.node]) for each in bindings if each.pod.claims]
    if claim := next((name for pod, _ in consumers for name in volumes.unbound_claims(inputs.related, pod)), ""):
        chosen = volumes.choices(inputs.related, consumers)
        event = EventMessage("Waiting", f'It is admitted, and waits for its volume claim "{claim}" to be bound.')
        action = ChooseVolumes(tuple(chosen)) if chosen else None
        return ReconcileResult(action, requeue_at_ms=inputs.at_ms + _VOLUME_POLL_MS, event=event)
    if workload.status.checks:
        by_checks = partial(admission_checks.annotations_at_bind, inputs)
        bindings = [replace(each, annotations=by_checks(each.assignment.pod_set)) for each in bindings]
    return ReconcileResult(Bind(tuple(bindings), autoscaling.annotations_at_bind(workload, owner)))


def _is_mismatch(inputs: ReconcileInput, workload: Workload, binding: Binding) -> bool:
    """Whether the real pod asks for more than its pod set was admitted with, or may not use its node."""
    pod, node, admitted = binding.pod, inputs.nodes[binding.node], workload.spec.pod_sets[binding.assignment.pod_set]
    needs = pod.needs
    if asks_for_more(needs, admitted):
        return True
    if needs.node_selector and unmatched_label(needs.node_selector, node.labels):
        return True
    reaches = (volumes.reach(inputs.related, pod.namespace, name) for name in pod.claims)
    affinities = (needs.node_affinity, *reaches) if pod.claims else (needs.node_affinity,)
    return not all(isinstance(each, str) or affinity_allows(each, node) for each in affinities)


def _resizes(inputs: ReconcileInput, workload: Workload) -> Iterator[Observation]:
    """RESIZED, where the pods that run take more than admission charges for."""
    status, pod_sets = workload.status, workload.spec.pod_sets
    growth: dict[int, Counter[str]] = {}
    for pod in inputs.pods:
        assignment = pod.assignment
        if assignment and assignment.attempt == status.attempt and assignment.pod_set < len(pod_sets):
            admitted = pod_sets[assignment.pod_set].requests
            if pod.needs.requests != admitted and not pod.exited:
                growth.setdefault(assignment.pod_set, Counter()).update(Counter(pod.requests) - Counter(admitted))
    for index, given in enumerate(status.assignments):
        if (resized := dict(growth.get(index, ()))) != given.resized:
            unseen = not any(pod.grew and not pod.exited for pod in inputs.pods)
            yield replace(inputs.observation(Seen.RESIZED), pod_set=index, resized=resized, estimated=unseen)


def _started_or_short(inputs: ReconcileInput, matches: list[RankMatch]) -> Iterator[Observation]:
    """STARTED or SHORT, where admission believes otherwise."""
    status, lacking = inputs.status, sum(each.lacking for each in matches)
    believed_started = status.state is WorkloadState.RUNNING and not status.short_at_ms
    if lacking and believed_started:
        needed = sum(each.needed for each in matches)
        yield inputs.observation(Seen.SHORT, f"{lacking:,} of its {needed:,} ranks lack a running pod.")
    elif not (lacking or believed_started) and any(each.has_begun for each in matches):
        starts = (pod.started_at_ms for pod in inputs.pods if pod.assigned_in(status.attempt))
        yield inputs.observation(Seen.STARTED, at_ms=max(status.admitted_at_ms, *starts) if inputs.catching_up else 0)


def _rank_changes(inputs: ReconcileInput, matches: list[RankMatch]) -> Iterator[Observation]:
    # With no rank left, the owner's outcome is about to say the same and more.
    for index, match in enumerate(matches) if any(each.needed for each in matches) else ():
        if match.finished:
            yield inputs.ranks_finished(index, match.finished)
        if match.lost:
            why = next(iter(match.lost.values()))
            lost = replace(inputs.observation(Seen.RANKS_LOST, why), pod_set=index, ranks=tuple(match.lost))
            yield replace(lost, independent=match.lost_only_tasks)
