"""Kubernetes' rules for selectors, taints and host ports."""

import re
from collections.abc import Iterable, Mapping

from moorage.model.fleet import Node, PodSet, Requirement, Selector, Taint, Toleration

NODE_NAME_FIELD = "metadata.name"
# A host port that starts like this is no real port. It only keeps pods apart.
TOKEN = "Token/"
# These stand for pod anti-affinity. They come and go with other pods, so a change in them restarts nothing.
AFFINITY_TOKEN = f"{TOKEN}affinity-"
# Pods on one side of a token may share a node with each other, and with no other holder of the token.
SIDE_A, SIDE_B = "/a", "/b"
OPERATORS = ("In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt")
TOLERATION_OPERATORS = ("Equal", "Exists", "Gt", "Lt")
INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
# Taints and tolerations are compared as numbers only if they have no plus sign and no leading zero.
DECIMAL = re.compile(r"0|-?[1-9][0-9]{0,18}")


def holds(requirement: Requirement, value: str | None) -> bool:
    """Whether a label's value, or its absence, meets a requirement."""
    match requirement.operator:
        case "In":
            return value in requirement.values
        case "NotIn":
            return value not in requirement.values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
    if value is None or not INTEGER.fullmatch(value):
        return False
    bound = int(requirement.values[0])
    return int(value) > bound if requirement.operator == "Gt" else int(value) < bound


def selects(selector: Selector, labels: Mapping[str, str]) -> bool:
    return all(holds(requirement, labels.get(requirement.key)) for requirement in selector.requirements)


def affinity_allows(terms: tuple[Selector, ...], node: Node) -> bool:
    return not terms or any(
        all(
            holds(rule, node.name if rule.key == NODE_NAME_FIELD else node.labels.get(rule.key))
            for rule in term.requirements
        )
        for term in terms
    )


def unmatched_label(wanted: Mapping[str, str], labels: Mapping[str, str]) -> str | None:
    """The first key of a node selector that the labels do not satisfy."""
    return next((key for key, value in wanted.items() if labels.get(key) != value), None)


def _tolerates_value(toleration: Toleration, value: str) -> bool:
    if toleration.operator not in ("Gt", "Lt"):
        return toleration.value == value
    if not (DECIMAL.fullmatch(value) and DECIMAL.fullmatch(toleration.value)):
        return False
    bound = int(toleration.value)
    return int(value) > bound if toleration.operator == "Gt" else int(value) < bound


def tolerates(toleration: Toleration, taint: Taint) -> bool:
    return (
        toleration.effect in ("", taint.effect)
        and toleration.key in ("", taint.key)
        and (toleration.operator == "Exists" or _tolerates_value(toleration, taint.value))
    )


def untolerated(taints: Iterable[Taint], tolerations: tuple[Toleration, ...]) -> Taint | None:
    """The first taint that keeps a pod with these tolerations away."""
    for taint in taints:
        if taint.effect != "PreferNoSchedule" and not any(tolerates(each, taint) for each in tolerations):
            return taint
    return None


def suits(pod_set: PodSet, node: Node) -> bool:
    """Whether the node takes new pods, and these pods select and tolerate it."""
    return (
        not (node.cordoned or node.not_ready)
        and not unmatched_label(pod_set.node_selector, node.labels)
        and affinity_allows(pod_set.node_affinity, node)
        and not untolerated(node.taints, pod_set.tolerations)
    )


def is_token_side(port: str) -> bool:
    return port.startswith(TOKEN) and port.count("/") == 2


def whole_token(token: str) -> str:
    return token.rpartition("/")[0] if is_token_side(token) else token


def ports_clash(one: str, other: str) -> bool:
    """Whether two host ports cannot share a node. A port with no address holds every address."""
    if is_token_side(one) and is_token_side(other):
        return one != other and whole_token(one) == whole_token(other)
    return one == other or one.startswith(other + "/") or other.startswith(one + "/")
