"""What other controllers have said of a workload's admission checks, in its Workload object."""

from moorage.model.value import Value

PENDING, READY, RETRY, REJECTED = "Pending", "Ready", "Retry", "Rejected"


class PodSetUpdate(Value, frozen=True):
    # The index of the pod set.
    pod_set: int = 0
    annotations: dict[str, str] = {}
    labels: dict[str, str] = {}
    node_selector: dict[str, str] = {}


class CheckAnswer(Value, frozen=True):
    state: str = PENDING
    message: str = ""
    requeue_after_ms: int = 0
    updates: tuple[PodSetUpdate, ...] = ()


class CheckAnswers(Value, frozen=True):
    # When the admission that they are about was made, as RFC 3339.
    reserved_at: str = ""
    by_check: dict[str, CheckAnswer] = {}
