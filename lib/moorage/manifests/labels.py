"""Checks labels and annotations: the values that routes go by, and the marks that have no effect."""

from collections.abc import Collection, Iterator

from moorage.manifests import keys
from moorage.manifests.fields import Field
from moorage.model.errors import MoorageError

_VALUES = {keys.SPEND: ("low", "high"), keys.PREEMPTIBLE: ("true", "false")}


def route_label(key: str, field: Field) -> str:
    return field.required().choice(*_VALUES[key]) if key in _VALUES else field.text()


def idle_marks(
    holder: Field, labels: Collection[str] = (), annotations: Collection[str] = ()
) -> Iterator[MoorageError]:
    """A warning for each of Kueue's marks, and each misplaced one, given those that take effect on this holder."""
    for place, heeded in (("labels", labels), ("annotations", annotations)):
        for key, mark in holder["metadata"][place].entries().items():
            if key in heeded:
                continue
            if key in keys.TOPOLOGY:
                yield mark.warning("is ignored here. Make it an annotation of the pod template.")
            elif key in labels or key in annotations:
                yield mark.warning(f"is ignored here. Make it {'a label' if key in labels else 'an annotation'}.")
            elif keys.is_kueues(key):
                yield mark.warning("is ignored: Moorage does not act on it.")
