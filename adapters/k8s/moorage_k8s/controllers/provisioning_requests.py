"""Writes an order for nodes as the autoscaler's objects, and reads the autoscaler's answer."""

from moorage.manifests.kubernetes_shapes import HARD
from moorage.manifests.node_features import FEATURE_LABEL
from moorage.model.admission import Observation, ObservationKind
from moorage.model.fleet import (
    ATTACHED_VOLUMES,
    DEVICE_CLASS_RESOURCE,
    DEVICES_LABEL,
    PODS,
    SELECTED_DEVICES_LABEL,
    PodSet,
    Selector,
)
from moorage.model.quantities import shown
from moorage.model.value import replace
from moorage.model.workload import Assignment, ProvisioningOrder, Workload, WorkloadState
from moorage_k8s.client.metadata import Json, conditions_of

# A label, whose value is the order's name.
ORDER = "moorage.dev/order"
_POD_SET = "moorage.dev/order-pod-set"
_NODE_NAME = "metadata.name"
# Labels that only Moorage gives nodes.
_OWN_LABELS = (FEATURE_LABEL, DEVICES_LABEL, SELECTED_DEVICES_LABEL)
# GKE's admission controller gives a template with this label what it gives a pod.
_AS_A_POD = {"cloud.google.com/apply-warden-policies": "true"}
_MAX_MESSAGE = 300
_MAX_LABEL_VALUE = 63


def _node_term(selector: Selector) -> Json:
    term: Json = {}
    for each in (each for each in selector.requirements if not each.key.startswith(_OWN_LABELS)):
        place = "matchFields" if each.key == _NODE_NAME else "matchExpressions"
        term.setdefault(place, []).append({"key": each.key, "operator": each.operator, "values": each.values})
    return term


def _affinity(pod_set: PodSet, labels: dict[str, str]) -> Json:
    affinity: Json = {}
    node_terms = list(map(_node_term, pod_set.node_affinity))
    if node_terms and all(node_terms):
        affinity["nodeAffinity"] = {HARD: {"nodeSelectorTerms": node_terms}}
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
    return resource != PODS and not resource.startswith((ATTACHED_VOLUMES, DEVICE_CLASS_RESOURCE))


def _template(order: str, index: int, pod_set: PodSet, assignment: Assignment) -> Json:
    """It has what decides where a pod fits. No pod is ever made from it."""
    labels = {ORDER: order, _POD_SET: str(index)}
    amounts = {name: shown(amount, name) for name, amount in pod_set.footprint().items() if _is_real(name)}
    resources = {"requests": amounts, "limits": amounts}
    selector = {key: value for key, value in pod_set.node_selector.items() if not key.startswith(_OWN_LABELS)}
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
        "metadata": {"name": f"{order}-{index}", "labels": {ORDER: order} | _AS_A_POD},
        "template": {"metadata": {"labels": labels}, "spec": spec},
    }


def _counted_templates(workload: Workload, order: ProvisioningOrder) -> list[tuple[Json, int]]:
    counted: list[tuple[Json, int]] = []
    for index in order.pod_sets:
        pod_set = workload.spec.pod_sets[index]
        template, count = _template(order.name, index, pod_set, workload.status.assignments[index]), pod_set.count
        for place, (other, more) in enumerate(counted) if order.provisioner.merges_pod_sets else ():
            if other["template"]["spec"] == template["template"]["spec"]:
                counted[place] = other, more + count
                break
        else:
            counted.append((template, count))
    return counted


def templates(workload: Workload, order: ProvisioningOrder) -> list[Json]:
    return [template for template, _ in _counted_templates(workload, order)]


def request(workload: Workload, order: ProvisioningOrder, api_version: str) -> Json:
    pod_sets = [
        {"podTemplateRef": {"name": template["metadata"]["name"]}, "count": count}
        for template, count in _counted_templates(workload, order)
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


def _progress(workload: Workload, order: ProvisioningOrder, item: Json) -> Observation | None:
    for each in item.get("status", {}).get("conditions") or ():
        if each["type"] == "Provisioned" and (words := list(filter(None, (each.get("reason"), each.get("message"))))):
            why = f"The autoscaler says: {': '.join(dict.fromkeys(words))}"
            return replace(failure(workload, order, why), kind=ObservationKind.PROVISIONING)
    return None


def answer(workload: Workload, order: ProvisioningOrder, item: Json) -> Observation | None:
    """What a ProvisioningRequest says that admission does not know yet."""
    conditions = conditions_of(item)
    # A booking always expires some minutes after the nodes come. That matters only until pods are on them.
    waiting = workload.status.state is WorkloadState.CLAIMED
    for kind in ("Failed", "CapacityRevoked", *(("BookingExpired",) if waiting else ())):
        if kind in conditions:
            words = (kind, conditions[kind].get("reason"), conditions[kind].get("message"))
            return failure(workload, order, ": ".join(dict.fromkeys(filter(None, words))))
    if order.provisioned_at_ms:
        return None
    if "Provisioned" not in conditions:
        return _progress(workload, order, item)
    details = item["status"].get("provisioningClassDetails") or {}
    labels = {key: details[name] for key, name in order.provisioner.node_labels_from.items() if name in details}
    if key := next((key for key, value in labels.items() if len(value) > _MAX_LABEL_VALUE), None):
        return failure(workload, order, f"The autoscaler's value for the node label {key} is too long for a label.")
    return replace(failure(workload, order, ""), kind=ObservationKind.PROVISIONED, node_labels=labels)
