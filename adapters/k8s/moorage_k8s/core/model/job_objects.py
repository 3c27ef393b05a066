"""What the adapter keeps of each queued object, whatever its kind. One or several of them make a workload."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from moorage.model.sizes import resizes_in_place
from moorage.model.value import Value
from moorage.model.workload import Workload, WorkloadSpec
from moorage_k8s.core.model.objects import (
    NO_RULES,
    DeviceClaimRef,
    EventMessage,
    Labels,
    Pod,
    PodRules,
    RankAssignment,
    Subject,
)

# The kinds of workload that are made of several objects: pods alone, or objects of any kinds.
POD_GROUP, GROUP = "PodGroup", "Group"
# Those that are one gang of an object which cannot be suspended. Such a gang can end and form again, as a group can.
LEADER_WORKER_SET, STATEFUL_SET = "LeaderWorkerSet", "StatefulSet"
GANGS_OF_ONE_OBJECT = (LEADER_WORKER_SET, STATEFUL_SET)
GROUP_KINDS = (GROUP, POD_GROUP, *GANGS_OF_ONE_OBJECT)


class Demand(Value, frozen=True):
    """What a replica group still needs, by its controller's count."""

    # The most pods that will ever again run at once. None means that no more pods will be made.
    at_once: int | None = 0
    # Each pod's index is its rank. Otherwise pods take turns in the ranks that are free.
    pinned: bool = False
    # Indexes that will not run again, as inclusive ranges.
    done: tuple[tuple[int, int], ...] = ()
    # It has more tasks than run at once, so none of its pods can depend on another.
    independent: bool = False


class ReplicaGroup(Value, frozen=True):
    """Consecutive ranks of one pod set that one controller fills, such as one of a parent's Jobs."""

    pod_set: str = ""
    first: int = 0
    size: int = 0
    demand: Demand = Demand()
    # The controller keys of its pods. Where a key has a number, that replaces the pod's own index.
    controller_keys: dict[str, int | None] = {}
    # Its pods are made only once others run, so the gang does not wait for them.
    gradual: bool = False
    # It may be started over, so it keeps the ranks that have finished.
    restartable: bool = False
    # From this index on, its pods are made once the others are bound. The gang is short for as long as they lack.
    follows_from: int | None = None
    # If these are set, a pod's index is the sum of these labels, each times its number, less `first_index`.
    index_labels: tuple[tuple[str, int], ...] = ()
    first_index: int = 0

    def index_of(self, pod: Pod) -> int | None:
        if (fixed := self.controller_keys.get(pod.controller_key)) is not None or not self.index_labels:
            return pod.index if fixed is None else fixed
        labels = dict(pod.labels)
        terms = [(labels[key], times) for key, times in self.index_labels if labels.get(key, "").isdecimal()]
        return sum(int(text) * times for text, times in terms) - self.first_index if terms else None

    def is_awaited(self, rank: int) -> bool:
        """Whether the gang's pods are bound only once this rank has one too."""
        return not self.gradual and (self.follows_from is None or rank - self.first < self.follows_from)


def controller_keys_of(groups: Iterable[ReplicaGroup]) -> set[str]:
    return {key for group in groups for key in group.controller_keys}


class Template(Value, frozen=True):
    """What a pod set's pods will take from other objects."""

    claims: tuple[str, ...] = ()
    device_claims: tuple[DeviceClaimRef, ...] = ()
    runtime_class: str = ""
    # The sizes of its containers, as in a pod's spec. None for a pod, which has its defaults already.
    sizes: dict[str, Any] | None = None
    # What the scopes of a ResourceQuota go by.
    priority_class: str = ""
    has_deadline: bool = False
    # Without the labels that name a Job, as Jobs that are alike share their templates.
    labels: Labels = ()
    rules: PodRules = NO_RULES


class SuspendState(Value, frozen=True):
    """The state of an object that can be suspended."""

    suspended: bool = False
    # Its controller has seen that it is suspended, and makes no more pods.
    suspend_observed: bool = False
    # The attempt that Moorage resumed it for. Moorage clears it when it suspends the object.
    attempt: int = 0
    # A stopped pod counts as a failure unless it is first marked as preempted.
    has_failure_policy: bool = False
    # Moorage ended its workload, and it stays suspended.
    cancelled: bool = False
    # Its controller replaces a terminating pod only once that has exited.
    awaits_exits: bool = False
    # That is so only because Moorage gave it a failure policy, and Moorage may therefore fail an unreachable pod.
    may_fail_pods: bool = False


class Group(Value, frozen=True):
    kind: str = ""
    namespace: str = ""
    name: str = ""


class GroupMembership(Value, frozen=True):
    group: Group = Group()
    # How many objects the group has, or else the API group of the PodGroup that gives its least size.
    size: int = 0
    declared_in: str = ""
    index: int | None = None


class Outcome(Value, frozen=True):
    succeeded: bool = False
    message: str = ""
    at_ms: int = 0


class JobObject(Value, frozen=True):
    """A queued Kubernetes object: one of an integration's kind, or a pod that is queued by itself."""

    subject: Subject = Subject()
    # What its pods know it by: its uid, unless they cannot tell that.
    key: str = ""
    generation: int = 0
    # Changes whenever `spec`, `event`, `templates` or `membership` may have, as those are slow to read.
    digest: int = 0
    # None if the object cannot be read as a workload, or if it is queued through its parent.
    spec: WorkloadSpec | None = None
    # Why it cannot be read, or else which of its labels and annotations have no effect.
    event: EventMessage | None = None
    templates: tuple[Template, ...] = ()
    membership: GroupMembership | None = None
    replica_groups: tuple[ReplicaGroup, ...] = ()
    suspend_state: SuspendState | None = None
    # The uid of the queued object that created it. `first` then counts its replica groups, not ranks.
    parent: str = ""
    # For a pod.
    assignment: RankAssignment | None = None
    # When it last saved its work, by its own account.
    checkpoint_at_ms: int = 0
    outcome: Outcome | None = None
    deleted: bool = False
    # It is older than the admission policies, so its pods go to another scheduler.
    predates_policies: bool = False
    # Its templates still have what an order of nodes needed.
    has_edited_templates: bool = False
    # Its templates lack the marks by which its pods are known.
    unmarked: bool = False
    # It can go on only as a new attempt.
    needs_restart: bool = False
    # The fields of its spec that partial admission lowers, as they were written, and whether they are lowered now.
    size_fields: dict[str, int] = {}
    size_is_lowered: bool = False

    @property
    def ended(self) -> bool:
        return self.deleted or self.outcome is not None


def pod_set_prefix(obj: JobObject) -> str:
    """Starts the names of an object's pod sets in a group. It differs for a new object of the same name."""
    return f"{obj.subject.kind}/{obj.subject.name}.{obj.subject.uid[:8]}/"


class WorkloadOwner(Value, frozen=True):
    """The job objects behind one workload, and what they add up to."""

    objects: tuple[JobObject, ...] = ()
    spec: WorkloadSpec | None = None
    # Why it has no spec, where no single object is at fault.
    event: EventMessage | None = None
    # One per pod set.
    templates: tuple[Template, ...] = ()
    replica_groups: tuple[ReplicaGroup, ...] = ()
    outcome: Outcome | None = None
    deleted: bool = False
    # Pods for which a group of a fixed size has no place.
    surplus: tuple[Subject, ...] = ()

    @property
    def suspendable(self) -> list[tuple[JobObject, SuspendState]]:
        return [(obj, obj.suspend_state) for obj in self.objects if obj.suspend_state and not obj.ended]

    def groups_of(self, pod_set: str) -> list[ReplicaGroup]:
        return [each for each in self.replica_groups if each.pod_set == pod_set]

    @property
    def any_suspended(self) -> bool:
        return any(state.suspended for _, state in self.suspendable)

    @property
    def paused(self) -> bool:
        """Whether someone other than Moorage suspended it while it ran."""
        return any(suspend_state.suspended and suspend_state.attempt for _, suspend_state in self.suspendable)

    @property
    def cancelled(self) -> bool:
        return any(suspend_state.cancelled for _, suspend_state in self.suspendable)

    @property
    def is_one_pod(self) -> bool:
        return self.spec is not None and self.spec.kind == "Pod"


def is_as_admitted(owner: WorkloadOwner, workload: Workload) -> bool:
    """Members may have ended, but none may have joined or changed its count, unless that is done in place."""
    if resizes_in_place(workload.spec) and (owner.spec is None or resizes_in_place(owner.spec)):
        return True
    counts = {each.name: each.count for each in workload.spec.pod_sets}
    if owner.spec is None:
        sizes: Counter[str] = Counter()
        for group in owner.replica_groups:
            sizes[group.pod_set] += group.size
        return all(counts.get(name) == size for name, size in sizes.items())
    return all(counts.get(each.name) == each.count for each in owner.spec.pod_sets)


def workload_name(kind: str, name: str, uid: str) -> str:
    """Of the Workload object that stands for it."""
    return f"{kind.lower()}-{as_a_name(name[:200])}-{uid[:5]}"


def as_a_name(text: str) -> str:
    """With only the characters that every name in Kubernetes may have."""
    return "".join(each if each.isalnum() else "-" for each in text.lower()).strip("-")
