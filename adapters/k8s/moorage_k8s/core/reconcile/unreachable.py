"""Deals with a Job's terminating pods on nodes that cannot be reached, where no kubelet will report their exit.

A Job that has a podFailurePolicy replaces a pod only once it has exited. If the policy is its owner's, so is the wish
never to have two pods of one index, and the Job waits. If Moorage added the policy, it fails the pod.
"""

from moorage_k8s.core.model.job_objects import WorkloadOwner
from moorage_k8s.core.model.objects import Pod
from moorage_k8s.core.reconcile.actions import FailPods
from moorage_k8s.core.reconcile.inputs import ReconcileInput


def _unreachable_pods(inputs: ReconcileInput, owner: WorkloadOwner, *, may_fail: bool) -> list[Pod]:
    if not any(each.awaits_exits and each.may_fail_pods == may_fail for _, each in owner.suspendable):
        return []
    leaving = (pod for pod in inputs.pods if pod.terminating and pod.by_parent and pod.occupies)
    return [pod for pod in leaving if not inputs.is_there(pod)]


def to_fail(inputs: ReconcileInput, owner: WorkloadOwner) -> FailPods | None:
    pods = _unreachable_pods(inputs, owner, may_fail=True)
    return FailPods(tuple(pods)) if pods else None


def awaited(inputs: ReconcileInput, owner: WorkloadOwner) -> list[Pod]:
    """Those that get no replacement for now. Kubernetes itself soon fails the pods of a deleted node."""
    return [pod for pod in _unreachable_pods(inputs, owner, may_fail=False) if pod.node in inputs.nodes]


def obstacle(inputs: ReconcileInput, owner: WorkloadOwner) -> str:
    """Why the workload cannot be whole. Independent tasks need only some of their pods."""
    overdue = [pod for pod in awaited(inputs, owner) if pod.killed_at_ms <= inputs.at_ms]
    for group in owner.replica_groups if overdue else ():
        pods = [pod for pod in overdue if pod.controller_key in group.controller_keys]
        if pods and (not group.demand.independent or len(pods) >= (group.demand.at_once or 0)):
            return (
                f"Pod {pods[0].name} is terminating on {pods[0].node}, which is not ready, and is replaced "
                "only once it has exited. Delete the node, or taint it node.kubernetes.io/out-of-service."
            )
    return ""
