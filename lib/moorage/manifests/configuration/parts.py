"""Builds a configuration value from parts, each of which knows the field that it was read from."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from moorage.manifests.parsing.fields import Field, Reading, quoted
from moorage.manifests.parsing.shapes import check_shape
from moorage.model.config import ConfigObject
from moorage.model.config_rules import check_config_object
from moorage.model.errors import MoorageError

T = TypeVar("T")
C = TypeVar("C", bound=ConfigObject)

# By a key of a manifest: the field of the value that it sets, and how it is read.
Table = Mapping[str, tuple[str, Callable[[Field], Any]]]


class Parts:
    def __init__(self, root: Field, warnings: Iterable[MoorageError] = ()) -> None:
        self.root = root
        self.warnings = list(warnings)
        # By the start of a path in the value, so that a broken rule is shown at its line.
        self.origins: dict[str, Field] = {"name": root["metadata"]["name"]}
        self._values: dict[str, Any] = {}

    def set(self, name: str, value: object, origin: Field) -> None:
        self._values[name], self.origins[name] = value, origin

    def take(self, mapping: Field, table: Table) -> None:
        """Reads those of the table's keys that are there. The others keep the value's defaults."""
        for key, (name, read) in table.items():
            if mapping[key].given:
                self.set(name, read(mapping[key]), mapping[key])

    def build(self, kind: type[C], name: str) -> Reading[C]:
        value: Any = kind(name=name, **self._values)
        return Reading(value, self.root, self.origins, tuple(self.warnings)).checked(check_config_object)


def only(mapping: Field, *keys: str) -> Field:
    """Refuses any other key."""
    check_shape(mapping, dict.fromkeys(keys))
    return mapping


def word(meanings: Mapping[str, T]) -> Callable[[Field], T]:
    """Reads one of some words. The first is the default."""
    return lambda field: meanings[field.choice(*meanings) or next(iter(meanings))]


def plain_name(field: Field, default: str = "") -> str:
    name = field.text(default) or field.required().text()
    if "/" in name:
        raise field.error(f"{quoted(name)} has a slash, which a name cannot have.")
    return name
