"""The little that the adapter keeps of each pod, and of the object that owns it, whatever its kind."""

from enum import Enum, auto

from moorage.model.fleet import Toleration
from moorage.model.value import Resources, Value
from moorage.model.workload import WorkloadSpec
from moorage_k8s.core.notices import Notice

# The index of a pod set, and a rank in it.
Slot = tuple[int, int]


class Subject(Value, frozen=True):
    """Names a Kubernetes object."""

    api_version: str = ""
    kind: str = ""
    namespace: str = ""
    name: str = ""
    uid: str = ""


class Phase(Enum):
    PENDING = auto()
    RUNNING = auto()
    SUCCEEDED = auto()
    FAILED = auto()


class Member(Value, frozen=True):
    """A pod's place in its workload."""

    owner: str = ""
    pod_set: int = 0
    index: int | None = None


class Seat(Value, frozen=True):
    """What Moorage bound a pod as. The pod carries it, so that it outlives the adapter."""

    attempt: int = 0
    rank: int = 0


class Pod(Value, frozen=True):
    uid: str = ""
    namespace: str = ""
    name: str = ""
    member: Member = Member()
    requests: Resources = {}
    host_ports: tuple[str, ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    node: str = ""
    seat: Seat | None = None
    phase: Phase = Phase.PENDING
    # It names Moorage as its scheduler and has no scheduling gate.
    bindable: bool = True
    terminating: bool = False
    preempted: bool = False
    # The end of its notice, as it was told.
    leave_at: str = ""
    started_at_ms: int = 0
    exited_at_ms: int = 0

    @property
    def exited(self) -> bool:
        return self.phase in (Phase.SUCCEEDED, Phase.FAILED)

    @property
    def occupies(self) -> bool:
        """Whether it takes room on a node. A terminating pod does."""
        return bool(self.node) and not self.exited

    def seated_in(self, attempt: int) -> bool:
        return self.seat is not None and self.seat.attempt == attempt


class Demand(Value, frozen=True):
    """What one pod set still needs, by its controller's count."""

    # The most pods that will ever again run at once. None means that no more pods will be made.
    at_once: int | None = 0
    # Each pod's index is its rank. Otherwise pods take turns in the ranks that are free.
    pinned: bool = False
    # Indexes that will not run again, as inclusive ranges.
    done: tuple[tuple[int, int], ...] = ()


class Outcome(Value, frozen=True):
    succeeded: bool = False
    message: str = ""
    at_ms: int = 0


class Owner(Value, frozen=True):
    """The object behind a workload, such as a Job."""

    subject: Subject = Subject()
    generation: int = 0
    # None if the object cannot be read as a workload.
    spec: WorkloadSpec | None = None
    # Why it cannot be read, or else which of its marks have no effect.
    notice: Notice | None = None
    demands: tuple[Demand, ...] = ()
    suspended: bool = False
    # Its controller has seen that it is suspended, and makes no more pods.
    at_rest: bool = False
    # The attempt that Moorage resumed it for. Moorage clears it when it suspends the object.
    attempt: int = 0
    # A stopped pod counts as a failure unless it is first marked as preempted.
    judges_exits: bool = False
    # Moorage ended its workload, and it stays suspended.
    cancelled: bool = False
    # When it last saved its work, by its own account.
    checkpoint_at_ms: int = 0
    outcome: Outcome | None = None
    deleted: bool = False

    @property
    def paused(self) -> bool:
        """Whether someone other than Moorage suspended it while it ran."""
        return self.suspended and self.attempt > 0
