"""Says which fields an object may have, and checks an object against that."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from moorage.manifests.parsing.fields import Field, advice
from moorage.model.errors import MoorageError

# A dict is a mapping with only those keys, a list of one shape is a list of them, a function checks a single value,
# and None is anything.
Shape: TypeAlias = "dict[str, Shape] | list[Shape] | Callable[[Field], object] | Unused | None"


@dataclass(frozen=True, slots=True)
class Unused:
    """A real field that Moorage does not act on. To act on it, read it and take this wrapper off."""

    shape: Shape
    # What happens in its place.
    instead: str
    # Values that ask for what Moorage does anyway.
    harmless: tuple[object, ...] = ()


def names(text: str) -> dict[str, Shape]:
    return dict.fromkeys(text.split())


def check_shape(field: Field, shape: Shape) -> tuple[MoorageError, ...]:
    """Raises on a field that the shape lacks, and returns a warning for each unused one."""
    return tuple(_walk(field, shape))


def _walk(field: Field, shape: Shape) -> Iterator[MoorageError]:
    if shape is None or not field.given:
        return
    if isinstance(shape, Unused):
        check_shape(field, shape.shape)
        if field.value not in ("", [], {}, *shape.harmless):
            yield field.warning(f"is ignored: {shape.instead}.")
    elif isinstance(shape, list):
        for item in field.items():
            yield from _walk(item, shape[0])
    elif isinstance(shape, dict):
        for key, entry in field.entries().items():
            if key not in shape:
                raise entry.error(f"unknown field. {advice(key, shape)}")
            yield from _walk(entry, shape[key])
    else:
        shape(field)
