"""A cursor over parsed input, whose errors say where they are."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, Generic, Self, TypeVar

from moorage.model.errors import MoorageError, Reason

Json = dict[str, Any]
Steps = tuple[str | int, ...]
T = TypeVar("T", covariant=True)

INT32 = 2**31 - 1
_SHOWN = 80
_WORD = re.compile(r"\w+")
_DIGITS = re.compile(r"[0-9]{1,18}")
_NOUNS = {dict: "a mapping", list: "a list", str: "text", bool: "true or false", int: "a whole number"}


def quoted(value: object) -> str:
    text = str(value)
    return json.dumps(text[:_SHOWN] + ("..." if len(text) > _SHOWN else ""), ensure_ascii=False)


def advice(wrong: str, choices: Collection[str]) -> str:
    by_lower = {choice.lower(): choice for choice in choices}
    close = get_close_matches(wrong[: 2 * _SHOWN].lower(), by_lower, n=1)
    return f'Did you mean "{by_lower[close[0]]}"?' if close else f"Use one of {', '.join(choices)}."


def error_at(file: str, line: int, message: str, reason: str = Reason.INVALID_FIELD) -> MoorageError:
    return MoorageError(reason, message, subject=f"{file}:{line}")


class Field:
    """One value, or the place of an absent one. An absent or null value reads as empty."""

    __slots__ = ("steps", "value", "where")

    def __init__(self, value: Any, where: Callable[[Steps], str] | None = None, steps: Steps = ()) -> None:
        self.value = value
        # Gives the file, line and object of a field.
        self.where = where
        self.steps = steps

    @property
    def given(self) -> bool:
        return self.value is not None

    @property
    def path(self) -> str:
        words = (f".{step}" if isinstance(step, str) and _WORD.fullmatch(step) else f"[{step}]" for step in self.steps)
        return "".join(words).removeprefix(".")

    def error(self, message: str, reason: str = Reason.INVALID_FIELD) -> MoorageError:
        return MoorageError(reason, message, field=self.path, subject=self.where(self.steps) if self.where else "")

    def warning(self, message: str) -> MoorageError:
        return self.error(message, Reason.INACTIVE)

    def required(self) -> "Field":
        if self.value in (None, "", []):
            raise self.error("is missing or empty. Give a value.")
        return self

    def _typed(self, wanted: type, default: Any) -> Any:
        if self.value is None:
            return default
        if type(self.value) is wanted:
            return self.value
        if isinstance(self.value, dict | list):
            raise self.error(f"must be {_NOUNS[wanted]}, not {_NOUNS[type(self.value)]}.")
        if wanted is str:
            raise self.error("must be text. Put it in quotes.")
        found = f"the text {quoted(self.value)}" if isinstance(self.value, str) else str(self.value).lower()
        raise self.error(f"must be {_NOUNS[wanted]}, not {found}.")

    def __getitem__(self, key: str) -> "Field":
        return Field(self._typed(dict, {}).get(key), self.where, (*self.steps, key))

    def entries(self) -> dict[str, "Field"]:
        mapping = self._typed(dict, {})
        return {str(key): Field(value, self.where, (*self.steps, str(key))) for key, value in mapping.items()}

    def items(self) -> list["Field"]:
        return [Field(value, self.where, (*self.steps, index)) for index, value in enumerate(self._typed(list, []))]

    def text(self, default: str = "") -> str:
        return self._typed(str, "") or default

    def texts(self) -> dict[str, str]:
        return {key: entry.text() for key, entry in self.entries().items()}

    def names(self) -> tuple[str, ...]:
        """A list of texts, none of which is empty."""
        return tuple(each.required().text() for each in self.items())

    def flag(self) -> bool:
        return bool(self._typed(bool, False))

    def is_true(self) -> bool:
        """Of a label or an annotation, whose values are text."""
        return self.choice("true", "false", "True", "False").lower() == "true"

    def integer(self, default: int = 0, *, least: int = 0, most: int = INT32) -> int:
        number: int = self._typed(int, default)
        if self.given and not least <= number <= most:
            raise self.error(f"{quoted(number)} is out of range. Give {least:,} to {most:,}.")
        return number

    def digits(self, *, least: int = 0) -> int:
        """A whole number that is written as text, as in a label."""
        if not _DIGITS.fullmatch(self.required().text()):
            raise self.error(f"{quoted(self.value)} is not a whole number of {least} or more.")
        return Field(int(self.value), self.where, self.steps).integer(least=least)

    def choice(self, *choices: str) -> str:
        text = self.text()
        if text and text not in choices:
            raise self.error(f"{quoted(text)} is not allowed. {advice(text, choices)}")
        return text


@dataclass(frozen=True, slots=True)
class Reading(Generic[T]):
    """A domain value, and where its parts came from."""

    value: T
    root: Field
    # By the start of a domain field's path, such as "pod_sets[0].topology".
    origins: Mapping[str, Field]
    warnings: tuple[MoorageError, ...] = ()
    # For a workload: the pod spec and the labels of each pod set.
    pod_templates: tuple[tuple[Field, Mapping[str, str]], ...] = ()

    def origin(self, field: str) -> Field | None:
        starts = [start for start in self.origins if field.startswith(start)]
        return self.origins[max(starts, key=len)] if starts else None

    def locate(self, error: MoorageError) -> MoorageError:
        """Restates an error about the value in the terms of its input."""
        origin = self.origin(error.field)
        located = (origin or self.root).error(error.message, error.reason)
        located.field = located.field if origin else error.field
        return located

    def checked(self, check: Callable[[T], object]) -> Self:
        """The check's error is raised in the terms of the input."""
        try:
            check(self.value)
        except MoorageError as error:
            raise self.locate(error) from None
        return self
