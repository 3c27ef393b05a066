"""What a check has found."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

_NAMES_SHOWN = 3


class Finding(NamedTuple):
    # A problem keeps Moorage from working, or from counting right.
    result: Literal["ok", "warning", "problem"]
    found: str
    advice: str = ""


def ok(found: str) -> Finding:
    return Finding("ok", found)


def warning(found: str, advice: str) -> Finding:
    return Finding("warning", found, advice)


def problem(found: str, advice: str) -> Finding:
    return Finding("problem", found, advice)


def some_of(names: Iterable[str]) -> str:
    listed = sorted(names)
    more = len(listed) - _NAMES_SHOWN
    return ", ".join(listed[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")
