"""Writes an order for nodes as the autoscaler's objects, and reads the autoscaler's answer."""

from moorage.manifests.kubernetes_shapes import HARD
from moorage.manifests.node_features import FEATURE_LABEL
from moorage.model.admission import Observation, ObservationKind
from moorage.model.fleet import ATTACHED_VOLUMES, PODS, PodSet, Selector
from moorage.model.quantities import shown
from moorage.model.value import replace
from moorage.model.workload import Assignment, ProvisioningOrder, Workload, WorkloadState
from moorage_k8s.client.metadata import Json, conditions_of

# A label, whose value is the order's name.
ORDER = "moorage.dev/order"
_POD_SET = "moorage.dev/order-pod-set"
_NODE_NAME = "metadata.name"
_MAX_MESSAGE = 300
_MAX_LABEL_VALUE = 63


def _node_term(selector: Selector) -> Json:
    term: Json = {}
    for each in selector.requirements:
        place = "matchFields" if each.key == _NODE_NAME else "matchExpressions"
        term.setdefault(place, []).append({"key": each.key, "operator": each.operator, "values": each.values})
    return term


def _affinity(pod_set: PodSet, labels: dict[str, str]) -> Json:
    affinity: Json = {}
    if pod_set.node_affinity:
        affinity["nodeAffinity"] = {HARD: {"nodeSelectorTerms": list(map(_node_term, pod_set.node_affinity))}}
    if pod_set.one_per:
        terms = [{"topologyKey": key, "labelSelector": {"matchLabels": labels}} for key in pod_set.one_per]
        affinity["podAntiAffinity"] = {HARD: terms}
    return affinity


def _ports(pod_set: PodSet) -> list[Json]:
    held = (port.split("/") for port in pod_set.host_ports if not port.startswith("Token/"))
    return [
        {"protocol": protocol, "containerPort": int(number), "hostPort": int(number), "hostIP": "".join(address)}
        for protocol, number, *address in held
    ]


def _is_real(resource: str) -> bool:
    """Whether a container can ask for it."""
    return resource != PODS and not resource.startswith(ATTACHED_VOLUMES)


def _template(order: str, index: int, pod_set: PodSet, assignment: Assignment) -> Json:
    """It has what decides where a pod fits. No pod is ever made from it."""
    labels = {ORDER: order, _POD_SET: str(index)}
    amounts = {name: shown(amount, name) for name, amount in pod_set.footprint().items() if _is_real(name)}
    resources = {"requests": amounts, "limits": amounts}
    selector = {key: value for key, value in pod_set.node_selector.items() if not key.startswith(FEATURE_LABEL)}
    spec = {
        "containers": [{"name": "main", "image": "pause", "resources": resources, "ports": _ports(pod_set)}],
        "nodeSelector": selector | assignment.node_labels,
        "tolerations": [
            {"key": each.key, "operator": each.operator, "value": each.value, "effect": each.effect}
            for each in dict.fromkeys((*pod_set.tolerations, *assignment.tolerations))
        ],
        "affinity": _affinity(pod_set, labels),
    }
    return {
        "metadata": {"name": f"{order}-{index}", "labels": {ORDER: order}},
        "template": {"metadata": {"labels": labels}, "spec": spec},
    }


def templates(workload: Workload, order: ProvisioningOrder) -> list[Json]:
    pod_sets, assignments = workload.spec.pod_sets, workload.status.assignments
    return [_template(order.name, index, pod_sets[index], assignments[index]) for index in order.pod_sets]


def request(workload: Workload, order: ProvisioningOrder, api_version: str) -> Json:
    pod_sets = [
        {"podTemplateRef": {"name": f"{order.name}-{index}"}, "count": workload.spec.pod_sets[index].count}
        for index in order.pod_sets
    ]
    provisioner = order.provisioner
    return {
        "apiVersion": api_version,
        "kind": "ProvisioningRequest",
        "metadata": {"name": order.name, "labels": {ORDER: order.name}},
        "spec": {
            "provisioningClassName": provisioner.class_name,
            "parameters": provisioner.parameters,
            "podSets": pod_sets,
        },
    }


def failure(workload: Workload, order: ProvisioningOrder, why: str) -> Observation:
    kind = ObservationKind.NOT_PROVISIONED
    return Observation(workload.spec.uid, workload.status.attempt, kind, message=why[:_MAX_MESSAGE], request=order.name)


def answer(workload: Workload, order: ProvisioningOrder, item: Json) -> Observation | None:
    """What a ProvisioningRequest says that admission does not know yet."""
    conditions = conditions_of(item)
    # A booking always expires some minutes after the nodes come. That matters only until pods are on them.
    waiting = workload.status.state is WorkloadState.CLAIMED
    for kind in ("Failed", "CapacityRevoked", *(("BookingExpired",) if waiting else ())):
        if kind in conditions:
            words = (kind, conditions[kind].get("reason"), conditions[kind].get("message"))
            return failure(workload, order, ": ".join(dict.fromkeys(filter(None, words))))
    if "Provisioned" not in conditions or order.provisioned_at_ms:
        return None
    details = item["status"].get("provisioningClassDetails") or {}
    labels = {key: details[name] for key, name in order.provisioner.node_labels_from.items() if name in details}
    if key := next((key for key, value in labels.items() if len(value) > _MAX_LABEL_VALUE), None):
        return failure(workload, order, f"The autoscaler's value for the node label {key} is too long for a label.")
    return replace(failure(workload, order, ""), kind=ObservationKind.PROVISIONED, node_labels=labels)
