"""Reads selectors, taints and tolerations."""

from moorage.manifests.parsing.fields import Field
from moorage.model.fleet import Requirement, Selector, Taint, Toleration
from moorage.model.matching import OPERATORS, TOLERATION_OPERATORS
from moorage.model.validation import EFFECTS


def requirements(field: Field) -> tuple[Requirement, ...]:
    return tuple(_requirement(item) for item in field.items())


def _requirement(field: Field) -> Requirement:
    operator = field["operator"].required().choice(*OPERATORS)
    values = field["values"] if operator in ("Exists", "DoesNotExist") else field["values"].required()
    return Requirement(field["key"].required().text(), operator, tuple(value.text() for value in values.items()))


def node_term(term: Field) -> tuple[Requirement, ...]:
    return requirements(term["matchExpressions"]) + requirements(term["matchFields"])


def label_selector(field: Field) -> Selector:
    labels = (Requirement(key, "In", (value,)) for key, value in sorted(field["matchLabels"].texts().items()))
    return Selector((*labels, *requirements(field["matchExpressions"])))


def taints(field: Field) -> tuple[Taint, ...]:
    return tuple(
        Taint(item["key"].required().text(), item["value"].text(), item["effect"].required().choice(*EFFECTS))
        for item in field.items()
    )


def _toleration_seconds(toleration: Field) -> int | None:
    """Only a NoExecute taint evicts, and the API server refuses a pod that gives a time for any other effect."""
    seconds = toleration["tolerationSeconds"]
    if not seconds.given:
        return None
    if toleration["effect"].text() != "NoExecute":
        raise seconds.error("needs the effect NoExecute. Set that, or remove it.")
    return seconds.integer(least=-(2**63), most=2**63 - 1)


def tolerations(field: Field) -> tuple[Toleration, ...]:
    return tuple(
        Toleration(
            item["key"].text(),
            item["operator"].choice(*TOLERATION_OPERATORS),
            item["value"].text(),
            item["effect"].choice(*EFFECTS),
            _toleration_seconds(item),
        )
        for item in field.items()
    )
