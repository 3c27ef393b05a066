"""Reads from a pod's status why it failed, or why it does not start."""

from moorage_k8s.client.metadata import time_ms
from moorage_k8s.core import label_names
from moorage_k8s.core.model.objects import Failure
from moorage_k8s.kinds.pod_json import PodJson, Status, Terminated

_CRASH_LOOP = "CrashLoopBackOff"
# Why a container waits while its kubelet is at work on it. Any other reason is an error.
_AT_WORK = ("", "ContainerCreating", "PodInitializing")
# A pod that ends so has passed a limit of its own.
_OWN_LIMITS = ("OOMKilled", "DeadlineExceeded", "Evicted")
_DISRUPTIONS = ("DisruptionTarget", label_names.PREEMPTED)


def _was_rejected(status: Status) -> bool:
    if status.reason == "Evicted":
        return status.message.startswith(label_names.REJECTION_MESSAGE)
    return status.reason.startswith("OutOf") or status.reason in label_names.NODE_REJECTIONS


def _crash(item: PodJson, container: str, end: Terminated) -> Failure | None:
    how = f"container {container} exited with code {end.exit_code}"
    message = f"Pod {item.metadata.name} failed on {item.spec.node_name}: {how}."
    at_ms = time_ms(end.finished_at) or _begun_at_ms(item)
    return None if end.reason in _OWN_LIMITS else Failure(False, at_ms, message)


def _begun_at_ms(item: PodJson) -> int:
    return time_ms(item.status.start_time or item.metadata.creation_timestamp)


def failure_of(item: PodJson, *, in_a_job: bool) -> Failure | None:
    """How a pod that nobody was stopping has failed, if its node may be to blame."""
    status, name, node = item.status, item.metadata.name, item.spec.node_name
    containers = status.init_container_statuses + status.container_statuses
    if status.phase != "Failed":
        # A Job's pod that restarts in place spends the Job's retries all the same.
        looping = (each for each in containers if in_a_job and each.state.waiting.reason == _CRASH_LOOP)
        return next((_crash(item, each.name, each.last_state.terminated) for each in looping), None)
    if _was_rejected(status):
        why = status.message.removeprefix(label_names.REJECTION_MESSAGE).lstrip(": ").rstrip(".")
        return Failure(True, _begun_at_ms(item), f"{node} rejected pod {name} as {status.reason}: {why}.")
    disrupted = any(each.type in _DISRUPTIONS and each.status == "True" for each in status.conditions)
    if disrupted or item.metadata.deletion_timestamp or status.reason in _OWN_LIMITS:
        return None
    if failed := next((each for each in containers if each.state.terminated.exit_code), None):
        return _crash(item, failed.name, failed.state.terminated)
    return Failure(False, _begun_at_ms(item), f"Pod {name} failed on {node}. {status.message}".strip())


def start_error_of(status: Status) -> str:
    """Such as ImagePullBackOff."""
    for each in status.init_container_statuses:
        if each.last_state.terminated.exit_code and not each.state.terminated.finished_at:
            return _CRASH_LOOP
    reasons = (each.state.waiting.reason for each in status.init_container_statuses + status.container_statuses)
    return next((reason for reason in reasons if reason not in _AT_WORK), "")
