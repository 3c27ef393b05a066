"""The input and the result of reconciling one workload."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from moorage.model.admission import Observation, ObservationKind
from moorage.model.fleet import Node
from moorage.model.sizes import resizes_in_place
from moorage.model.value import Value, replace
from moorage.model.workload import Workload, WorkloadStatus
from moorage_k8s.core.model.job_objects import WorkloadOwner
from moorage_k8s.core.model.objects import EventMessage, Pod, PodSetRank
from moorage_k8s.core.model.related_objects import RelatedObjects
from moorage_k8s.core.reconcile.actions import Action


@dataclass(frozen=True, slots=True)
class ReconcileInput:
    workload: Workload | None
    owner: WorkloadOwner | None
    pods: Sequence[Pod]
    nodes: Mapping[str, Node]
    related: RelatedObjects = field(default_factory=RelatedObjects)
    # Ranks already reported as finished, which the workload may not show yet.
    released: frozenset[PodSetRank] = frozenset()
    # This is the first pass after a restart, so what is seen now may have happened a while ago.
    catching_up: bool = False
    # When one of its pods was last seen to leave a node, if the adapter was there to see it.
    vacated_at_ms: int = 0
    at_ms: int = 0
    # Its pods have just been adopted, which admission may not know yet.
    adopting: bool = False
    # Every pod that takes room on a node or is about to, of any workload or none.
    pods_on: Callable[[str], Iterable[Pod]] = lambda _: ()
    # When the adapter last had the policies applied to its objects again.
    reapplied_at_ms: int = 0

    @property
    def status(self) -> WorkloadStatus:
        return self.workload.status if self.workload else WorkloadStatus()

    @property
    def gone(self) -> bool:
        return self.owner is None or self.owner.deleted

    @property
    def awaits_deletion(self) -> bool:
        return self.status.state.finished and not self.status.forget_at_ms

    def is_there(self, pod: Pod) -> bool:
        """No kubelet will ever say that a pod has left a deleted node, and none may for one that is down."""
        if not pod.occupies:
            return False
        node = self.nodes.get(pod.node)
        return pod.delegated or (node is not None and not (pod.terminating and node.not_ready))

    def occupants(self) -> list[Pod]:
        return [pod for pod in self.pods if self.is_there(pod)]

    def observation(self, kind: ObservationKind, message: str = "", at_ms: int = 0) -> Observation:
        assert self.workload
        return Observation(self.workload.spec.uid, self.status.attempt, kind, at_ms, message=message)

    def ranks_finished(self, pod_set: int, ranks: Iterable[int]) -> Observation:
        growths = self.status.growths if self.workload and resizes_in_place(self.workload.spec) else None
        seen = self.observation(ObservationKind.RANKS_FINISHED)
        return replace(seen, pod_set=pod_set, ranks=tuple(ranks), growths=growths)


class ReconcileResult(Value, frozen=True):
    action: Action | None = None
    observations: tuple[Observation, ...] = ()
    # When to reconcile again, even if nothing changes.
    requeue_at_ms: int = 0
    # What holds an attempt up, or keeps it from ending.
    event: EventMessage | None = None
    # A pod needs more than the workload was admitted with, or other nodes.
    spec_mismatch: bool = False
