"""Pods that are queued on their own account: each by itself, or as a member of a gang."""

from moorage.manifests import keys
from moorage.manifests.parsing.fields import Field, Reading
from moorage.manifests.pod_groups import group_index, group_name, pod_from
from moorage.manifests.preferences import default_spread
from moorage.model.value import replace
from moorage.model.workload import WorkloadSpec
from moorage_k8s.client.api import PODS, Resource
from moorage_k8s.client.metadata import Json, annotations_of, controller_of
from moorage_k8s.core import label_names
from moorage_k8s.core.model.job_objects import (
    POD_GROUP,
    Demand,
    Group,
    GroupMembership,
    JobObject,
    Outcome,
    ReplicaGroup,
    Template,
)
from moorage_k8s.core.model.objects import Phase, Pod
from moorage_k8s.kinds.integration import INTEGRATIONS, Integration

UPSTREAM_GANGS = Resource("scheduling.k8s.io", ("v1", "v1beta1", "v1alpha3", "v1alpha2"), "podgroups", "PodGroup", True)
COSCHEDULING_GANGS = Resource("scheduling.x-k8s.io", ("v1alpha1",), "podgroups", "PodGroup", True)
_REPLICATORS = ("ReplicaSet", "ReplicationController", "StatefulSet")


class PodIntegration(Integration):
    resource = PODS
    # A pod is its own template.
    template_path = ()

    def workload(self, root: Field) -> Reading[WorkloadSpec]:
        reading = pod_from(root, POD_GROUP if group_name(root).given else "Pod")
        gates = (each["name"].text() for each in root["spec"]["schedulingGates"].items())
        others = ", ".join(name for name in gates if name not in label_names.GATES)
        awaits = f"It waits for these scheduling gates to be removed: {others}." if others else ""
        controller, (pod_set,) = controller_of(root.value), reading.value.pod_sets
        if controller.get("kind") in _REPLICATORS:
            spread = default_spread(root["spec"], controller["uid"])
            pod_set = replace(pod_set, preferences=pod_set.preferences + spread)
        spec = replace(reading.value, kind="Pod", pod_sets=(pod_set,), once=not controller, awaits=awaits)
        return Reading(spec, root, reading.origins, reading.warnings)

    def size(self, item: Json) -> int:
        return 1

    def membership(self, root: Field, templates: list[Json]) -> GroupMembership | None:
        meta = root["metadata"]

        def gang(name: Field) -> Group:
            return Group(POD_GROUP, meta["namespace"].text(), name.required().text())

        if wider := super().membership(root, []):
            return wider
        if group_name(root).given:
            size, index = meta["annotations"][keys.GROUP_COUNT].digits(least=1), group_index(root)
            return GroupMembership(gang(group_name(root)), size, index=index.digits() if index.given else None)
        for declared_in, name in (
            (UPSTREAM_GANGS.group, root["spec"]["schedulingGroup"]["podGroupName"]),
            (COSCHEDULING_GANGS.group, meta["labels"][keys.COSCHEDULING_GROUP]),
        ):
            if name.text():
                return GroupMembership(gang(name), declared_in=declared_in)
        return None

    def with_state(self, item: Json, obj: JobObject) -> JobObject:
        # The pod's own size includes its defaults and overhead, and its claims are read from the pod.
        return replace(obj, templates=_AS_IT_IS, replica_groups=(ReplicaGroup("main", 0, 1, _ONE, {obj.key: None}),))


_AS_IT_IS, _ONE = (Template(),), Demand(1)
POD = PodIntegration()


def integration_of(item: Json) -> Integration:
    """A pod's is not in the registry, since pods have an informer of their own."""
    return POD if item["kind"] == PODS.kind else INTEGRATIONS[item["kind"]]


def as_asked(item: Json) -> Json:
    """A running pod without the node selectors that Kueue gave it, so that it is like the pod that would replace it."""
    spec, added = item["spec"], annotations_of(item).get(label_names.ADDED_SELECTORS, "").split(",")
    if not (spec.get("nodeName") and spec.get("nodeSelector") and any(added)):
        return item
    own = {key: value for key, value in spec["nodeSelector"].items() if key not in added}
    return item | {"spec": spec | {"nodeSelector": own}}


def with_pod_state(obj: JobObject, pod: Pod) -> JobObject:
    """A pod that exits once it has been told to go has not finished its work."""
    outcome = obj.outcome
    if pod.exited and not (outcome or pod.terminating):
        succeeded = pod.phase is Phase.SUCCEEDED
        outcome = Outcome(succeeded, "" if succeeded else f"Pod {pod.name} failed.", pod.exited_at_ms)
    return replace(obj, assignment=pod.assignment, outcome=outcome, deleted=pod.terminating)
