"""The little that the adapter keeps of each pod."""

from enum import Enum, auto

from moorage.manifests.pod_terms import PodTerm
from moorage.model.fleet import PodSet
from moorage.model.value import Resources, Value

# The index of a pod set, and a rank in it.
PodSetRank = tuple[int, int]
Labels = tuple[tuple[str, str], ...]


class Subject(Value, frozen=True):
    """Names a Kubernetes object."""

    api_version: str = ""
    kind: str = ""
    namespace: str = ""
    name: str = ""
    uid: str = ""

    @property
    def title(self) -> str:
        return f"{self.kind} {self.namespace}{'/' * bool(self.namespace)}{self.name}"


class Phase(Enum):
    PENDING = auto()
    RUNNING = auto()
    SUCCEEDED = auto()
    FAILED = auto()


class RankAssignment(Value, frozen=True):
    """The rank that a pod was bound as. It is in the pod's annotations, so it survives a restart of the adapter."""

    attempt: int = 0
    rank: int = 0
    pod_set: int = 0
    workload: str = ""


class Failure(Value, frozen=True):
    # Its kubelet refused it for a reason of the node's.
    rejected: bool = False
    at_ms: int = 0
    message: str = ""


class PodRules(Value, frozen=True):
    """What a pod, or a template of pods, asks about the other pods around it."""

    # Its required anti-affinity, and its preferences about pods of other kinds.
    terms: tuple[PodTerm, ...] = ()
    # The topology keys of anti-affinity within its own Job. That needs no token, so it is not among the terms.
    one_per: tuple[str, ...] = ()
    # The paths of the constraints that cannot be honoured.
    unsupported: tuple[str, ...] = ()


NO_RULES = PodRules()


class DeviceClaimRef(Value, frozen=True):
    """An entry of a pod's `resourceClaims`. It has both names once a pod's claim has been made from the template."""

    claim: str = ""
    template: str = ""


class Uncounted(Value, frozen=True):
    why: str = ""
    # It is no use to wait for another object.
    for_good: bool = False


class Pod(Value, frozen=True):
    uid: str = ""
    namespace: str = ""
    name: str = ""
    # The key of the job object that it is queued under, which may be the pod itself, and its index there.
    controller_key: str = ""
    index: int | None = None
    # It is stopped by suspending its Job, and not by an eviction.
    by_parent: bool = False
    # Shared by pods that are alike. A bound pod keeps only its requests and ports.
    needs: PodSet = PodSet()
    # Set if DRA adds to `needs`: what its spec itself asks for.
    own_needs: PodSet | None = None
    device_claims: tuple[DeviceClaimRef, ...] = ()
    # Why its devices cannot be counted, if that is so.
    uncounted: Uncounted | None = None
    # Keys of its node selector that its next pods will not have: those of an order, or of its leader's domain.
    passing_selectors: tuple[str, ...] = ()
    # It has the condition that makes an autoscaler add a node.
    unschedulable: bool = False
    # The names of its volume claims.
    claims: tuple[str, ...] = ()
    labels: Labels = ()
    rules: PodRules = NO_RULES
    node: str = ""
    assignment: RankAssignment | None = None
    phase: Phase = Phase.PENDING
    # It waits for Moorage, and for nobody else.
    bindable: bool = True
    # kube-scheduler is to bind it. If it has a node, it is only pinned there so far.
    delegated: bool = False
    # Kueue or kube-scheduler started it, and it has no rank assignment yet.
    adoptable: bool = False
    terminating: bool = False
    # When its grace period ends, once the watch has shown it as terminating.
    killed_at_ms: int = 0
    deletion_grace_ms: int = 0
    preempted: bool = False
    # The end of its notice, as it was told.
    leave_at: str = ""
    started_at_ms: int = 0
    exited_at_ms: int = 0
    # Kept for a Job's pod until it is bound.
    created_at_ms: int = 0
    # Where kube-scheduler is making room for it.
    nominated_node: str = ""
    # Also set while it is restarted in place, again and again.
    failure: Failure | None = None
    # Why a container of a pending pod cannot start.
    start_error: str = ""
    # The size of its LeaderWorkerSet's group, by the revision that it was made from.
    group_size: int = 0
    # The adapter has seen it resized upwards.
    grew: bool = False

    @property
    def requests(self) -> Resources:
        return self.needs.requests

    @property
    def key(self) -> str:
        """Its workload's uid once it has a rank, and until then its controller key."""
        return self.assignment.workload if self.assignment else self.controller_key

    @property
    def exited(self) -> bool:
        return self.phase is Phase.SUCCEEDED or self.phase is Phase.FAILED

    @property
    def occupies(self) -> bool:
        """Whether it takes room on a node. A terminating pod does."""
        return bool(self.node) and not self.exited

    @property
    def counts_on(self) -> str:
        """The node whose room it takes or is about to take, if any."""
        if self.exited:
            return ""
        return self.node or ("" if self.terminating else self.nominated_node)

    @property
    def waiting(self) -> bool:
        return not (self.node or self.terminating or self.exited)

    def assigned_in(self, attempt: int) -> bool:
        return self.assignment is not None and self.assignment.attempt == attempt


class EventMessage(Value, frozen=True):
    """What a Kubernetes Event says."""

    reason: str = ""
    message: str = ""
    warning: bool = False
