"""Puts pods on their nodes, and finds out what became of a bind that got no clear answer."""

from collections.abc import Callable
from http import HTTPStatus

from moorage.manifests.kubernetes_shapes import HARD
from moorage.manifests.parsing.fields import Field
from moorage.manifests.parsing.selectors import tolerations
from moorage.model.fleet import Toleration
from moorage.model.matching import NODE_NAME_FIELD
from moorage.model.value import replace
from moorage_k8s import metrics
from moorage_k8s.cache.pod_index import Pods
from moorage_k8s.cache.pods import read_pod
from moorage_k8s.client.api import JSON_PATCH, MERGE_PATCH, PODS, Api, ApiError, tolerating
from moorage_k8s.client.metadata import Json
from moorage_k8s.core import label_names
from moorage_k8s.core.model.indexes import unindex
from moorage_k8s.core.model.objects import Pod, RankAssignment
from moorage_k8s.core.reconcile.actions import Binding
from moorage_k8s.kinds import pod_json

# What the API server gives every pod that has no toleration for these taints.
_DEFAULT_TOLERATIONS = frozenset(
    Toleration(f"node.kubernetes.io/{state}", "Exists", "", "NoExecute", 300) for state in ("not-ready", "unreachable")
)


class BindRefused(Exception):
    """The API server will not let a pod onto its node."""


class StalePlan(Exception):
    """The attempt or the node has changed since the bind was planned."""


async def read_again(api: Api, pod: Pod) -> Pod | None:
    """None if the pod is gone, even if another has its name."""
    with tolerating(HTTPStatus.NOT_FOUND):
        actual = read_pod(pod_json.decode(await api.call_raw("GET", PODS.path(pod.namespace, pod.name))))
        return actual if actual.uid == pod.uid else None
    return None


class Binder:
    def __init__(self, api: Api, pods: Pods) -> None:
        self._api, self._pods = api, pods
        # Binds that were sent and never answered, by workload and pod. Such a pod may be on a node that the copy
        # does not show, so nothing can be planned for its workload.
        self.in_doubt: dict[str, dict[str, Binding]] = {}

    async def bind(self, annotations: dict[str, str], is_current: Callable[[Binding], bool], binding: Binding) -> None:
        def check() -> None:
            if not is_current(binding):
                raise StalePlan

        check()
        pod = binding.pod
        self.in_doubt.setdefault(binding.assignment.workload, {})[pod.uid] = binding
        self._pods.assume(pod, binding.node)
        try:
            send = self._pin if pod.delegated else self._send
            await send(binding, binding.annotations | rank_annotations(binding.assignment) | annotations, check)
        except ApiError as error:
            if error.retryable:
                raise
            # A conflict may be our own bind, repeated after a lost reply, or the pod's deletion.
            actual = await self.read_back(binding)
            if actual and actual.waiting and pod.delegated and error.status == HTTPStatus.CONFLICT:
                raise
            if actual and actual.waiting:
                raise BindRefused(f"pod {pod.name} could not be bound to {binding.node}: {error}") from error
        else:
            metrics.BINDS.inc()
            self._pods.assume_written(pod.uid, node=binding.node, assignment=binding.assignment)
            self._resolved(binding)

    async def read_back(self, binding: Binding) -> Pod | None:
        actual = await read_again(self._api, binding.pod)
        if actual is None:
            self._pods.drop(binding.pod.uid)
        elif actual.node:
            self._pods.assume_written(actual.uid, node=actual.node, assignment=actual.assignment)
        self._resolved(binding)
        return actual

    def _resolved(self, binding: Binding) -> None:
        self._pods.stop_assuming(binding.pod, binding.node)
        unindex(self.in_doubt, binding.assignment.workload, binding.pod.uid)

    async def _send(self, binding: Binding, annotations: dict[str, str], check: Callable[[], None]) -> None:
        pod, path = binding.pod, PODS.path(binding.pod.namespace, binding.pod.name)
        if binding.missing_tolerations:
            await add_tolerations(self._api, pod, binding.missing_tolerations)
        meta = {"name": pod.name, "uid": pod.uid, "annotations": annotations}
        body = {"metadata": meta, "target": {"name": binding.node}}
        await self._api.call_raw("POST", f"{path}/binding", body, check=check)

    async def _pin(self, binding: Binding, annotations: dict[str, str], check: Callable[[], None]) -> None:
        """Leaves kube-scheduler one node to choose, and opens the gate. A gated pod's affinity may only be narrowed."""
        path = PODS.path(binding.pod.namespace, binding.pod.name)
        item = await self._api.get(path)
        spec, only = item["spec"], {"key": NODE_NAME_FIELD, "operator": "In", "values": [binding.node]}
        if item["metadata"]["uid"] != binding.pod.uid or not spec.get("schedulingGates"):
            raise ApiError(HTTPStatus.CONFLICT, "the pod is no longer gated.")
        terms = spec.get("affinity", {}).get("nodeAffinity", {}).get(HARD, {}).get("nodeSelectorTerms") or [{}]
        narrowed = [term | {"matchFields": [*term.get("matchFields", ()), only]} for term in terms]
        meta = {
            "resourceVersion": item["metadata"]["resourceVersion"],
            "annotations": annotations | {label_names.NODE: binding.node},
        }
        own = spec.get("tolerations", [])
        at = _place_for_more(tolerations(Field(own)))
        change = {
            "schedulingGates": None,
            "affinity": {"nodeAffinity": {HARD: {"nodeSelectorTerms": narrowed}}},
            "tolerations": [*own[:at], *map(_as_json, binding.missing_tolerations), *own[at:]],
        }
        body, query = {"metadata": meta, "spec": change}, {"fieldManager": label_names.FIELD_MANAGER}
        await self._api.call_raw("PATCH", path, body, MERGE_PATCH, query, check=check)
        if spec["schedulerName"] == label_names.SCHEDULER:
            # It is a new pod of a template in which Kueue had put a gate.
            await self._send(replace(binding, missing_tolerations=()), annotations, check)


def rank_annotations(assignment: RankAssignment) -> dict[str, str]:
    annotations = {
        label_names.WORKLOAD: assignment.workload,
        label_names.ATTEMPT: str(assignment.attempt),
        label_names.RANK: str(assignment.rank),
    }
    return annotations | {label_names.POD_SET: str(assignment.pod_set)} if assignment.pod_set else annotations


def _as_json(toleration: Toleration) -> Json:
    texts = {name: text for name in ("key", "operator", "value", "effect") if (text := getattr(toleration, name))}
    return texts if toleration.seconds is None else texts | {"tolerationSeconds": toleration.seconds}


def _place_for_more(own: tuple[Toleration, ...]) -> int:
    """The first toleration that matches a taint says how long the pod stays, so a flavor's go before the defaults."""
    return next((index for index, each in enumerate(own) if each in _DEFAULT_TOLERATIONS), len(own))


async def add_tolerations(api: Api, pod: Pod, missing: tuple[Toleration, ...]) -> None:
    added = list(map(_as_json, missing))
    patch: list[Json] = [{"op": "test", "path": "/metadata/uid", "value": pod.uid}]
    if pod.needs.tolerations:
        places = enumerate(added, _place_for_more(pod.needs.tolerations))
        patch += ({"op": "add", "path": f"/spec/tolerations/{at}", "value": each} for at, each in places)
    else:
        patch.append({"op": "add", "path": "/spec/tolerations", "value": added})
    await api.patch(PODS.path(pod.namespace, pod.name), patch, JSON_PATCH)
