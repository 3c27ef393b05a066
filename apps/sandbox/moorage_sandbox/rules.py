"""A kubelet's check of a pod's selectors, host ports and tolerations. It shares no code with the scheduler."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from moorage_sandbox.pod_status import rejected

Json = dict[str, Any]

_EVERY_ADDRESS = "0.0.0.0"


class Port(NamedTuple):
    protocol: str
    number: int
    address: str

    def clashes_with(self, other: "Port") -> bool:
        same_address = self.address == other.address or _EVERY_ADDRESS in (self.address, other.address)
        return same_address and (self.protocol, self.number) == (other.protocol, other.number)


def host_ports(spec: Json) -> list[Port]:
    sidecars = [each for each in spec.get("initContainers", ()) if each.get("restartPolicy") == "Always"]
    return [
        Port(port.get("protocol", "TCP"), port["hostPort"], port.get("hostIP") or _EVERY_ADDRESS)
        for container in (*sidecars, *spec["containers"])
        for port in container.get("ports", ())
        if port.get("hostPort")
    ]


def rejection(spec: Json, node: Json, taken: Iterable[Port]) -> dict[str, str] | None:
    """The status of a pod that may not run on the node."""
    if not _selects(spec, node["metadata"]):
        return _rejected("NodeAffinity", "didn't match Pod's node affinity/selector")
    wanted = host_ports(spec)
    if any(port.clashes_with(other) for other in taken for port in wanted):
        return _rejected("NodePorts", "didn't have free ports for the requested pod ports")
    # The other effects are the scheduler's to honour. A kubelet does not look at them.
    for taint in node.get("spec", {}).get("taints", ()):
        if taint["effect"] == "NoExecute" and not any(_tolerates(each, taint) for each in spec.get("tolerations", ())):
            return _rejected("TaintToleration", "had taints that the pod didn't tolerate")
    return None


def _rejected(reason: str, why: str) -> dict[str, str]:
    return rejected(reason, f"Predicate {reason} failed: node(s) {why}")


def _selects(spec: Json, node: Json) -> bool:
    labels = node.get("labels", {})
    if not spec.get("nodeSelector", {}).items() <= labels.items():
        return False
    required = spec.get("affinity", {}).get("nodeAffinity", {}).get("requiredDuringSchedulingIgnoredDuringExecution")
    if required is None:
        return True
    for term in required["nodeSelectorTerms"]:
        answers = [_holds(each, labels.get(each["key"])) for each in term.get("matchExpressions", ())]
        answers += [_holds(each, node["name"]) for each in term.get("matchFields", ())]
        if answers and all(answers):
            return True
    return False


def _holds(requirement: Json, value: str | None) -> bool:
    values = requirement.get("values", ())
    match requirement["operator"]:
        case "In":
            return value in values
        case "NotIn":
            return value not in values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
        case operator:
            try:
                difference = int(value or "") - int(values[0])
            except ValueError:
                return False
            return difference > 0 if operator == "Gt" else difference < 0


def _tolerates(toleration: Json, taint: Json) -> bool:
    if any(toleration.get(field) and toleration[field] != taint[field] for field in ("key", "effect")):
        return False
    return bool(toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", ""))
