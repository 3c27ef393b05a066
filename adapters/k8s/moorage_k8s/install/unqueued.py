"""Lets the namespaces that run accelerator pods without a queue go on doing so, when such pods are first refused."""

from moorage.manifests import keys
from moorage.model.accelerators import Accelerators
from moorage_k8s.client.api import JOBS, PODS, Api
from moorage_k8s.client.metadata import Json, annotations_of, controller_of, labels_of
from moorage_k8s.core import label_names
from moorage_k8s.install.editing import Editor
from moorage_k8s.install.policies import guards
from moorage_k8s.install.policies.policy import GROUP

POLICY = f"/apis/{GROUP}/v1/validatingadmissionpolicies/{guards.UNQUEUED}.moorage.dev"
_SIGNS_OF_A_QUEUE = (*keys.QUEUE_LABELS, keys.MANAGED, label_names.KUEUE_MANAGED, label_names.KUEUE_POD_SET)


def _is_queued(item: Json) -> bool:
    return not labels_of(item).keys().isdisjoint(_SIGNS_OF_A_QUEUE)


def _needs_the_label(pod: Json, queued_jobs: set[str], accelerators: Accelerators) -> bool:
    owner, containers = controller_of(pod), (*pod["spec"]["containers"], *pod["spec"].get("initContainers", ()))
    serves_a_node = owner.get("kind") == "DaemonSet" or "kubernetes.io/config.mirror" in annotations_of(pod)
    if serves_a_node or _is_queued(pod) or owner.get("uid") in queued_jobs:
        return False
    limits = (each for container in containers for each in container.get("resources", {}).get("limits", {}).items())
    if pod["spec"].get("resourceClaims"):
        return True
    return any(accelerators.worth(resource) and amount != "0" for resource, amount in limits)


async def _namespaces(api: Api, accelerators: Accelerators) -> list[str]:
    queued_jobs = {each["metadata"]["uid"] for each in await api.items(JOBS) if _is_queued(each)}
    pods = await api.items(PODS, fieldSelector="status.phase!=Succeeded,status.phase!=Failed")
    names = {pod["metadata"]["namespace"] for pod in pods if _needs_the_label(pod, queued_jobs, accelerators)}
    return sorted(names - {"kube-system"})


def _allow(namespace: Json) -> None:
    namespace["metadata"].setdefault("labels", {}).setdefault(label_names.ALLOW_UNQUEUED, "true")


async def allow_those_that_run(editor: Editor, accelerators: Accelerators) -> None:
    """Once the policy knows the label, a namespace that lacks it has had it taken away, or never needed it."""
    if label_names.ALLOW_UNQUEUED in str((await editor.api.find(POLICY) or {}).get("spec")):
        return
    what = f"runs accelerator pods with no queue, and may go on while it has the label {label_names.ALLOW_UNQUEUED}"
    for name in await _namespaces(editor.api, accelerators):
        await editor.edit_all([await editor.api.get(f"/api/v1/namespaces/{name}")], _allow, what)
