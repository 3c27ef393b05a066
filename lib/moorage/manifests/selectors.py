"""Reads selectors, taints and tolerations."""

from moorage.manifests.fields import Field
from moorage.model.fleet import Requirement, Selector, Taint, Toleration
from moorage.model.matching import OPERATORS
from moorage.model.validation import EFFECTS


def requirements(field: Field) -> tuple[Requirement, ...]:
    return tuple(_requirement(item) for item in field.items())


def _requirement(field: Field) -> Requirement:
    operator = field["operator"].required().choice(*OPERATORS)
    values = field["values"] if operator in ("Exists", "DoesNotExist") else field["values"].required()
    return Requirement(field["key"].required().text(), operator, tuple(value.text() for value in values.items()))


def label_selector(field: Field) -> Selector:
    labels = (Requirement(key, "In", (value,)) for key, value in sorted(field["matchLabels"].texts().items()))
    return Selector((*labels, *requirements(field["matchExpressions"])))


def taints(field: Field) -> tuple[Taint, ...]:
    return tuple(
        Taint(item["key"].required().text(), item["value"].text(), item["effect"].required().choice(*EFFECTS))
        for item in field.items()
    )


def tolerations(field: Field) -> tuple[Toleration, ...]:
    return tuple(
        Toleration(
            item["key"].text(),
            item["operator"].choice("Equal", "Exists"),
            item["value"].text(),
            item["effect"].choice(*EFFECTS),
        )
        for item in field.items()
    )
