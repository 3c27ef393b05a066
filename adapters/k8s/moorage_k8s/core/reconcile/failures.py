"""Finds the failures of an attempt's pods that admission has yet to hear of."""

from moorage.model.admission import Observation
from moorage.model.admission import ObservationKind as Seen
from moorage.model.value import replace
from moorage.model.workload import WorkloadState
from moorage_k8s.core.model.job_objects import controller_keys_of
from moorage_k8s.core.model.objects import Failure, Phase, Pod
from moorage_k8s.core.reconcile.inputs import ReconcileInput

# When one rank fails, its peers give up on it within this time. PyTorch's collectives wait 10 minutes by default.
_PEERS_FAIL_WITHIN_MS = 15 * 60_000
# A node on which a task of the same Job succeeded this shortly before is not blamed for a crash.
_SUCCESS_COUNTS_MS = 10 * 60_000
_UNDER_WAY = (WorkloadState.ADMITTED, WorkloadState.RUNNING)


def _crashes_to_report(inputs: ReconcileInput, crashes: list[tuple[Pod, Failure]]) -> list[tuple[Pod, Failure]]:
    """Only the first crashes point to a node. Pods that ran beside an earlier failure are taken to have followed it."""
    last = max(inputs.status.failed_nodes, key=lambda each: each.failed_at_ms, default=None)
    replica_groups = inputs.owner.replica_groups if inputs.owner else ()
    tasks = controller_keys_of(each for each in replica_groups if each.demand.independent)
    succeeded_at_ms: dict[str, int] = {}
    for pod in inputs.pods:
        if pod.phase is Phase.SUCCEEDED:
            succeeded_at_ms[pod.node] = max(pod.exited_at_ms, succeeded_at_ms.get(pod.node, 0))

    def is_unreported(pod: Pod, failure: Failure) -> bool:
        if pod.node in succeeded_at_ms and succeeded_at_ms[pod.node] > pod.started_at_ms - _SUCCESS_COUNTS_MS:
            return False
        if last is None:
            return True
        restarted_there = not pod.exited and pod.node == last.node
        ran_beside_it = pod.started_at_ms <= last.failed_at_ms and not (restarted_there or pod.controller_key in tasks)
        return failure.at_ms > last.failed_at_ms + (_PEERS_FAIL_WITHIN_MS if ran_beside_it else 0)

    unheard = [each for each in crashes if is_unreported(*each)]
    first_at_ms = min((failure.at_ms for _, failure in unheard), default=0)
    first = [(pod, failure) for pod, failure in unheard if failure.at_ms == first_at_ms]
    # Pods that restart in place on several nodes are reported together, so that none of those nodes is blamed.
    looping = [(pod, failure) for pod, failure in crashes if not pod.exited and failure.at_ms != first_at_ms]
    return first + looping if first else []


def unreported(inputs: ReconcileInput) -> tuple[Observation, ...]:
    """No pod is bound to these observations' nodes until admission has said whether to avoid them."""
    status = inputs.status
    failed = [(pod, pod.failure) for pod in inputs.pods if pod.failure and pod.assigned_in(status.attempt)]
    if not failed or status.state not in _UNDER_WAY:
        return ()
    heard_until_ms = {each.node: each.failed_at_ms for each in status.failed_nodes}
    rejections = [(pod, why) for pod, why in failed if why.rejected and why.at_ms > heard_until_ms.get(pod.node, 0)]
    crashes = _crashes_to_report(inputs, [(pod, why) for pod, why in failed if not why.rejected])
    return tuple(
        replace(
            inputs.observation(kind, found[0][1].message, max(why.at_ms for _, why in found)),
            nodes=tuple(sorted({pod.node for pod, _ in found})),
        )
        for kind, found in ((Seen.POD_REJECTED, rejections), (Seen.POD_FAILED, crashes))
        if found
    )


def restarting_on_a_bad_node(inputs: ReconcileInput) -> str:
    """A pod that restarts in place can leave its node only with its whole attempt."""
    excluded = {each.node for each in inputs.status.failed_nodes if each.avoid_until_ms and not each.may_return}
    looping = (pod.failure for pod in inputs.pods if pod.node in excluded and not (pod.exited or pod.terminating))
    return next((failure.message for failure in looping if failure), "") if excluded else ""
