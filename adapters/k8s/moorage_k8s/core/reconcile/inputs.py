"""All that is known of one workload at one moment, and what can come of looking at it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from moorage.model.admission import Observation, ObservationKind
from moorage.model.fleet import Node
from moorage.model.value import Value
from moorage.model.workload import Workload, WorkloadStatus
from moorage_k8s.core.model.job_objects import Owner
from moorage_k8s.core.model.objects import Notice, Pod, Slot
from moorage_k8s.core.model.related_objects import Surroundings
from moorage_k8s.core.reconcile.actions import Action


@dataclass(frozen=True, slots=True)
class Situation:
    workload: Workload | None
    owner: Owner | None
    pods: Sequence[Pod]
    nodes: Mapping[str, Node]
    around: Surroundings = field(default_factory=Surroundings)
    # Ranks already reported as finished, which the workload may not show yet.
    released: frozenset[Slot] = frozenset()
    # Admission has been out of touch, so what is seen now may have happened a while ago.
    catching_up: bool = False
    # When one of its pods was last seen to leave a node, if the adapter was there to see it.
    vacated_at_ms: int = 0
    at_ms: int = 0
    # Its pods have just been given seats, of which admission may not know yet.
    adopting: bool = False
    # Every pod that takes room on a node or is about to, whosever it is.
    pods_on: Callable[[str], Iterable[Pod]] = lambda _: ()
    # When the adapter last asked the policies to claim its objects.
    claimed_at_ms: int = 0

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

    def news(self, kind: ObservationKind, message: str = "", at_ms: int = 0) -> Observation:
        assert self.workload
        return Observation(self.workload.spec.uid, self.status.attempt, kind, at_ms, message=message)


class Step(Value, frozen=True):
    action: Action | None = None
    observations: tuple[Observation, ...] = ()
    # When to look again, even if nothing changes.
    again_at_ms: int = 0
    # What holds an attempt up, or keeps it from ending.
    notice: Notice | None = None
    # A pod needs more than the workload was admitted with, or other nodes.
    misfit: bool = False
