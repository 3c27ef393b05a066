"""The writes that the adapter can make to a cluster."""

from moorage.model.fleet import Node, Toleration
from moorage.model.value import Value
from moorage_k8s.core.model.job_objects import JobObject
from moorage_k8s.core.model.objects import Pod, RankAssignment
from moorage_k8s.core.model.volumes import VolumeChoice


class TemplateEdit(Value, frozen=True):
    """What an autoscaler must find on a pod from its creation on."""

    annotations: dict[str, str] = {}
    node_selector: dict[str, str] = {}


class Resume(Value, frozen=True):
    objects: tuple[JobObject, ...] = ()
    attempt: int = 0
    # By an object's key, one for each of its templates. Any earlier edit is undone.
    edits: dict[str, tuple[TemplateEdit, ...]] = {}
    # Set if only so many of its pods were admitted.
    lowered_size: int = 0


class ShowPods(Value, frozen=True):
    """Gives pods tolerations and marks them as unschedulable, so that an autoscaler makes nodes for them."""

    pods: tuple[tuple[Pod, tuple[Toleration, ...]], ...] = ()
    message: str = ""


class Remove(Value, frozen=True):
    """Takes a workload's pods away."""

    # The pods to mark as preempted first.
    marked: tuple[Pod, ...] = ()
    evicted: tuple[Pod, ...] = ()
    suspended: tuple[JobObject, ...] = ()
    for_good: bool = False
    # The uids of the pods that this takes from each disruption budget.
    disruptions: dict[str, set[str]] = {}


class Delete(Value, frozen=True):
    """Deletes pods whatever their disruption budgets say, or shortens the grace of those that are terminating."""

    pods: tuple[Pod, ...] = ()
    # None leaves each its own.
    grace_ms: int | None = None
    # Their Job is to count their ends neither as failures nor as successes.
    uncounted: bool = False


class Warn(Value, frozen=True):
    pods: tuple[Pod, ...] = ()
    leave_at: str = ""


class Binding(Value, frozen=True):
    pod: Pod = Pod()
    node: str = ""
    assignment: RankAssignment = RankAssignment()
    missing_tolerations: tuple[Toleration, ...] = ()
    as_seen: Node | None = None
    # What admission checks add to the pod.
    annotations: dict[str, str] = {}


class Bind(Value, frozen=True):
    bindings: tuple[Binding, ...] = ()
    # For every pod, beside those of its rank assignment.
    annotations: dict[str, str] = {}


class ChooseVolumes(Value, frozen=True):
    choices: tuple[VolumeChoice, ...] = ()


class Adopt(Value, frozen=True):
    """Marks pods that run already as an attempt of Moorage's."""

    attempt: int = 0
    objects: tuple[JobObject, ...] = ()
    # One batch for each pod set, in order.
    assignments: tuple[tuple[tuple[Pod, RankAssignment], ...], ...] = ()


class FailPods(Value, frozen=True):
    """Marks terminating pods as failed, since their kubelets cannot, so that their Job replaces them."""

    pods: tuple[Pod, ...] = ()


class ReapplyPolicies(Value, frozen=True):
    """Sends suspended objects that predate the admission policies through them."""

    objects: tuple[JobObject, ...] = ()


class MarkTemplates(Value, frozen=True):
    """Gives the templates of running objects the marks by which their pods are known."""

    objects: tuple[JobObject, ...] = ()


Action = (
    Resume
    | ShowPods
    | Warn
    | Remove
    | Delete
    | Bind
    | ChooseVolumes
    | Adopt
    | FailPods
    | ReapplyPolicies
    | MarkTemplates
)
