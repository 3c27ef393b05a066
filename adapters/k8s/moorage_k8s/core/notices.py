"""What a workload's owner is told, as Kubernetes events."""

from moorage.model.value import Value
from moorage.model.workload import WaitCause, WorkloadState, WorkloadStatus

_NEEDS_A_PERSON = {
    WaitCause.MISCONFIGURED: "Misconfigured",
    WaitCause.UNSUPPORTED: "Unsupported",
    WaitCause.NOT_ALLOWED: "NotAllowed",
    WaitCause.NEVER_FITS: "NeverFits",
}
_NODES_NAMED = 4


class Notice(Value, frozen=True):
    reason: str = ""
    message: str = ""
    warning: bool = False


def invalid(message: str) -> Notice:
    return Notice("Invalid", message, warning=True)


def wait_notice(status: WorkloadStatus) -> Notice | None:
    if status.wait is None or status.state not in (WorkloadState.PENDING, WorkloadState.CLAIMED):
        return None
    cause = status.wait.cause
    return Notice(_NEEDS_A_PERSON.get(cause, "Waiting"), status.wait.message, cause in _NEEDS_A_PERSON)


def move_notice(before: WorkloadStatus, after: WorkloadStatus) -> Notice | None:
    if (before.state, before.attempt) == (after.state, after.attempt):
        return None
    if after.state is WorkloadState.ADMITTED:
        nodes = list(dict.fromkeys(node for each in after.assignments for node in each.nodes if node))
        more = f" and {len(nodes) - _NODES_NAMED} more" if len(nodes) > _NODES_NAMED else ""
        where = ", ".join(nodes[:_NODES_NAMED]) + more
        return Notice("Admitted", f"Attempt {after.attempt} was admitted by {after.queue}, on {where}.")
    if after.state is WorkloadState.STOPPING:
        why = after.stop.message if after.stop else ""
        return Notice("Stopped", f"Attempt {after.attempt} was stopped: {why}")
    if after.state is WorkloadState.CANCELLED:
        return Notice("Cancelled", "The workload was cancelled, and will not run again.")
    return None
