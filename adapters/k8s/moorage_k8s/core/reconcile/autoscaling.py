"""What autoscalers need to see on a workload's pods: to make their nodes, to know whose those are, and to keep them."""

from moorage.model.sizes import lowered_size
from moorage.model.workload import Workload, WorkloadState, WorkloadStatus
from moorage_k8s.core import label_names
from moorage_k8s.core.model.job_objects import (
    JobObject,
    WorkloadOwner,
    controller_keys_of,
    is_as_admitted,
    pod_set_prefix,
)
from moorage_k8s.core.reconcile.actions import Resume, ShowPods, TemplateEdit
from moorage_k8s.core.reconcile.inputs import ReconcileInput, ReconcileResult


def waits_for_autoscaler(status: WorkloadStatus) -> bool:
    order = status.provisioning
    return status.state is WorkloadState.CLAIMED and order is not None and order.provisioner.is_autoscaler


def _consuming(status: WorkloadStatus) -> dict[str, str]:
    order = status.provisioning
    if not order or order.provisioner.is_autoscaler:
        return {}
    return {label_names.CONSUMES: order.name, label_names.CONSUMES_CLASS: order.provisioner.class_name}


def annotations_at_bind(workload: Workload, owner: WorkloadOwner) -> dict[str, str]:
    """A lone replica can start again elsewhere, so an autoscaler may move it."""
    is_a_replica = owner.is_one_pod and not workload.spec.once
    return _consuming(workload.status) | ({} if is_a_replica else label_names.KEEPS_ITS_NODE)


def _edit(workload: Workload, pod_set: str) -> TemplateEdit:
    status = workload.status
    index = [each.name for each in workload.spec.pod_sets].index(pod_set)
    if not status.provisioning or index not in status.provisioning.pod_sets:
        return TemplateEdit()
    if status.provisioning.provisioner.is_autoscaler:
        return TemplateEdit(node_selector=status.assignments[index].node_labels)
    return TemplateEdit(_consuming(status))


def resumption(workload: Workload, objects: tuple[JobObject, ...], attempt: int) -> Resume:
    if not workload.status.provisioning:
        return Resume(objects, attempt, lowered_size=lowered_size(workload))
    edits = {}
    for obj in objects:
        prefix = pod_set_prefix(obj) if obj.membership else ""
        edits[obj.key] = tuple(_edit(workload, prefix + each.name) for each in (obj.spec.pod_sets if obj.spec else ()))
    return Resume(objects, attempt, edits)


def reconcile(inputs: ReconcileInput, workload: Workload, owner: WorkloadOwner) -> ReconcileResult | None:
    """For a gang that has quota and no nodes. Its pods are made for the attempt to come, and none is bound yet."""
    status, attempt = workload.status, workload.status.attempt + 1
    if owner.paused or inputs.occupants() or not is_as_admitted(owner, workload):
        return None
    if unresumed := tuple(obj for obj, each in owner.suspendable if each.attempt != attempt):
        # Pods of an earlier order may be there, and a template can be edited only once they have gone.
        is_suspended = all(each.suspended for obj, each in owner.suspendable if obj in unresumed)
        return ReconcileResult(resumption(workload, unresumed, attempt)) if is_suspended else None
    unshown = []
    for pod_set, given in zip(workload.spec.pod_sets, status.assignments, strict=True):
        keys = controller_keys_of(owner.groups_of(pod_set.name))
        for pod in (each for each in inputs.pods if each.controller_key in keys and each.waiting):
            missing = tuple(each for each in given.tolerations if each not in pod.needs.tolerations)
            if missing or not pod.unschedulable:
                unshown.append((pod, missing))
    return ReconcileResult(ShowPods(tuple(unshown), status.wait.message if status.wait else "") if unshown else None)
