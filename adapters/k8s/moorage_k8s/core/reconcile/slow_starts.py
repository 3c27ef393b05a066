"""Tells a gang whose nodes are still at work on its pods from one whose pods cannot be created or started."""

from moorage.model.admission import ObservationKind as Seen
from moorage.model.value import replace
from moorage.model.workload import WorkloadState
from moorage_k8s.core.model.job_objects import WorkloadOwner
from moorage_k8s.core.model.objects import EventMessage, Phase, Pod
from moorage_k8s.core.model.related_objects import WarningEvent
from moorage_k8s.core.reconcile.inputs import ReconcileInput, ReconcileResult

# The reasons of the warning events that say why a pod does not exist, and why one does not start.
CREATION_REFUSED = (
    "FailedCreate",
    "JobCreationFailed",
    "FailedCreatePod",
    "FailedToCreateHeadPod",
    "FailedToCreateWorkerPod",
)
NO_SANDBOX = "FailedCreatePodSandBox"
START_BLOCKED = (NO_SANDBOX, "FailedMount", "FailedAttachVolume", "FailedPrepareDynamicResources", "NetworkNotReady")

# How long a gang keeps its nodes while its pods are refused and none is created.
_REFUSED_MS = 30_000
# How long a node may fail to create a pod's sandbox or containers.
_RUNTIME_FAILS_MS = 60_000
_RUNTIME_ERRORS = ("CreateContainerError", "RunContainerError")
# A kubelet may repeat an event on one pod only every five minutes.
_WARNING_HOLDS_MS = 11 * 60_000
_PROGRESS_EVERY_MS = 5 * 60_000


def creation_refusal(inputs: ReconcileInput, owner: WorkloadOwner) -> WarningEvent | None:
    if not inputs.related.warning_events:
        return None
    keys = (
        *(obj.key for obj in owner.objects),
        *(key for each in owner.replica_groups for key in each.controller_keys),
    )
    warning_events = filter(None, map(inputs.related.warning_events.get, keys))
    return next((each for each in warning_events if each.reason in CREATION_REFUSED), None)


def while_pods_are_missing(inputs: ReconcileInput, owner: WorkloadOwner) -> ReconcileResult:
    """A gang that has started keeps running, as the cause may pass before its recovery timeout."""
    refusal = creation_refusal(inputs, owner)
    # Kubernetes soon stops repeating an event, so an older one still counts after an attempt that failed.
    if refusal is None or not (refusal.last_at_ms >= inputs.status.admitted_at_ms or inputs.status.failures):
        return ReconcileResult()
    message = f"its pods cannot be created. {refusal.message}"
    event = EventMessage("CreationRefused", f"It is admitted, but {message}", warning=True)
    if inputs.status.state is not WorkloadState.ADMITTED:
        return ReconcileResult(event=event)
    give_up_at_ms = max([inputs.status.admitted_at_ms, *(pod.created_at_ms for pod in inputs.pods)]) + _REFUSED_MS
    # Bound pods and no recent refusal show that the controller is making progress.
    has_bound_pods = any(pod.assigned_in(inputs.status.attempt) for pod in inputs.pods)
    binding = has_bound_pods and refusal.last_at_ms < inputs.at_ms - _REFUSED_MS
    if binding:
        return ReconcileResult()
    if inputs.at_ms < give_up_at_ms:
        return ReconcileResult(requeue_at_ms=give_up_at_ms, event=event)
    return ReconcileResult(observations=(inputs.observation(Seen.BROKEN, message),), event=event)


def _runtime_failure(inputs: ReconcileInput, pod: Pod) -> str:
    warning = inputs.related.warning_events.get(pod.uid)
    if warning and warning.reason == NO_SANDBOX:
        since_ms = max(warning.first_at_ms, inputs.at_ms - 2 * _RUNTIME_FAILS_MS)
        lasting = warning.last_at_ms >= since_ms + _RUNTIME_FAILS_MS
        if lasting:
            return warning.message
    overdue = pod.start_error in _RUNTIME_ERRORS and inputs.at_ms >= pod.started_at_ms + _RUNTIME_FAILS_MS
    return f"{pod.start_error}." if overdue else ""


def _is_blocked(inputs: ReconcileInput, pod: Pod) -> bool:
    """Only its events tell a pod whose volume cannot be mounted from one whose image is being pulled."""
    warning, node = inputs.related.warning_events.get(pod.uid), inputs.nodes.get(pod.node)
    warned = warning is not None and warning.last_at_ms > inputs.at_ms - _WARNING_HOLDS_MS
    return bool(pod.start_error) or warned or node is None or node.not_ready


def while_pods_start(inputs: ReconcileInput, lacking: int) -> ReconcileResult:
    """`lacking` is the number of ranks that have no running pod."""
    status = inputs.status
    accepted = (pod for pod in inputs.pods if pod.started_at_ms and pod.phase is Phase.PENDING and not pod.terminating)
    starting = [pod for pod in accepted if pod.assigned_in(status.attempt)]
    if not starting:
        return ReconcileResult()
    for pod in starting:
        if why := _runtime_failure(inputs, pod):
            message = f"pod {pod.name} cannot start on {pod.node}: {why}"
            failed = replace(inputs.observation(Seen.POD_FAILED, message, pod.started_at_ms), nodes=(pod.node,))
            return ReconcileResult(observations=(inputs.observation(Seen.BROKEN, message), failed))
    since_ms = max(status.admitted_at_ms, status.short_at_ms, status.progress_at_ms)
    whole_minute_ms = inputs.at_ms - inputs.at_ms % 60_000
    at_work = len(starting) >= lacking and not any(_is_blocked(inputs, pod) for pod in starting)
    due = at_work and whole_minute_ms >= since_ms + _PROGRESS_EVERY_MS
    progress = (inputs.observation(Seen.STARTING, at_ms=whole_minute_ms),) if due else ()
    return ReconcileResult(observations=progress, requeue_at_ms=inputs.at_ms + _RUNTIME_FAILS_MS)
