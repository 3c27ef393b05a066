"""Tells a gang whose nodes are still at work on its pods from one whose pods cannot be created or started."""

from moorage.model.admission import ObservationKind as Seen
from moorage.model.value import replace
from moorage.model.workload import WorkloadState
from moorage_k8s.core.model.job_objects import Owner
from moorage_k8s.core.model.objects import Notice, Phase, Pod
from moorage_k8s.core.reconcile.inputs import Situation, Step

# The reasons of the warning events that say why a pod does not exist, and why one does not start.
CREATION_REFUSED = ("FailedCreate", "JobCreationFailed")
NO_SANDBOX = "FailedCreatePodSandBox"
START_BLOCKED = (NO_SANDBOX, "FailedMount", "FailedAttachVolume", "FailedPrepareDynamicResources", "NetworkNotReady")

# How long a gang keeps its nodes while its pods are refused and none is created.
_REFUSED_MS = 30_000
# How long a node may fail to create a pod's sandbox or containers.
_RUNTIME_FAILS_MS = 60_000
_RUNTIME_ERRORS = ("CreateContainerError", "RunContainerError")
# A kubelet may repeat an event on one pod only every five minutes.
_COMPLAINT_HOLDS_MS = 11 * 60_000
_PROGRESS_EVERY_MS = 5 * 60_000


def while_pods_are_missing(now: Situation, owner: Owner) -> Step:
    """A gang that has started keeps running, as the cause may pass before its recovery timeout."""
    keys = (*(part.key for part in owner.parts), *(home for squad in owner.squads for home in squad.homes))
    complaints = filter(None, map(now.around.complaints.get, keys)) if now.around.complaints else ()
    refusal = next((each for each in complaints if each.reason in CREATION_REFUSED), None)
    # Kubernetes soon stops repeating an event, so an older one still counts after an attempt that failed.
    if refusal is None or not (refusal.last_at_ms >= now.status.admitted_at_ms or now.status.failures):
        return Step()
    message = f"its pods cannot be created. {refusal.message}"
    notice = Notice("CreationRefused", f"It is admitted, but {message}", warning=True)
    if now.status.state is not WorkloadState.ADMITTED:
        return Step(notice=notice)
    give_up_at_ms = max([now.status.admitted_at_ms, *(pod.created_at_ms for pod in now.pods)]) + _REFUSED_MS
    # Binds show as well as new pods do that the controller gets on.
    binding = (
        any(pod.seated_in(now.status.attempt) for pod in now.pods) and refusal.last_at_ms < now.at_ms - _REFUSED_MS
    )
    if binding:
        return Step()
    if now.at_ms < give_up_at_ms:
        return Step(again_at_ms=give_up_at_ms, notice=notice)
    return Step(observations=(now.news(Seen.BROKEN, message),), notice=notice)


def _runtime_failure(now: Situation, pod: Pod) -> str:
    complaint = now.around.complaints.get(pod.uid)
    if complaint and complaint.reason == NO_SANDBOX:
        lasting = (
            complaint.last_at_ms >= max(complaint.first_at_ms, now.at_ms - 2 * _RUNTIME_FAILS_MS) + _RUNTIME_FAILS_MS
        )
        if lasting:
            return complaint.message
    overdue = pod.start_error in _RUNTIME_ERRORS and now.at_ms >= pod.started_at_ms + _RUNTIME_FAILS_MS
    return f"{pod.start_error}." if overdue else ""


def _is_blocked(now: Situation, pod: Pod) -> bool:
    """Only its events tell a pod whose volume cannot be mounted from one whose image is being pulled."""
    complaint, node = now.around.complaints.get(pod.uid), now.nodes.get(pod.node)
    complained = complaint is not None and complaint.last_at_ms > now.at_ms - _COMPLAINT_HOLDS_MS
    return bool(pod.start_error) or complained or node is None or node.not_ready


def while_pods_start(now: Situation, lacking: int) -> Step:
    """`lacking` is the number of ranks that have no running pod."""
    status = now.status
    accepted = (pod for pod in now.pods if pod.started_at_ms and pod.phase is Phase.PENDING and not pod.terminating)
    starting = [pod for pod in accepted if pod.seated_in(status.attempt)]
    if not starting:
        return Step()
    for pod in starting:
        if why := _runtime_failure(now, pod):
            message = f"pod {pod.name} cannot start on {pod.node}: {why}"
            failed = replace(now.news(Seen.POD_FAILED, message, pod.started_at_ms), nodes=(pod.node,))
            return Step(observations=(now.news(Seen.BROKEN, message), failed))
    since_ms = max(status.admitted_at_ms, status.short_at_ms, status.progress_at_ms)
    whole_minute_ms = now.at_ms - now.at_ms % 60_000
    at_work = len(starting) >= lacking and not any(_is_blocked(now, pod) for pod in starting)
    due = at_work and whole_minute_ms >= since_ms + _PROGRESS_EVERY_MS
    progress = (now.news(Seen.STARTING, at_ms=whole_minute_ms),) if due else ()
    return Step(observations=progress, again_at_ms=now.at_ms + _RUNTIME_FAILS_MS)
