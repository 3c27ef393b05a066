"""The writes that the adapter can make to a cluster."""

from moorage.model.fleet import Toleration
from moorage.model.value import Value
from moorage_k8s.core.objects import Pod, Seat


class Resume(Value, frozen=True):
    attempt: int = 0


class Suspend(Value, frozen=True):
    # The pods to mark as preempted first.
    victims: tuple[Pod, ...] = ()
    for_good: bool = False


class Warn(Value, frozen=True):
    pods: tuple[Pod, ...] = ()
    leave_at: str = ""


class Binding(Value, frozen=True):
    pod: Pod = Pod()
    node: str = ""
    seat: Seat = Seat()
    missing_tolerations: tuple[Toleration, ...] = ()


class Bind(Value, frozen=True):
    bindings: tuple[Binding, ...] = ()


Action = Resume | Warn | Suspend | Bind
