"""Reads durations, such as 1h30m, as milliseconds."""

import math
import re
from fractions import Fraction

from moorage.manifests.parsing.fields import Field, quoted
from moorage.model.validation import MAX_DURATION_MS

_UNIT_MS: dict[str, Fraction | int] = {
    "ns": Fraction(1, 10**6),
    **dict.fromkeys(("us", "\N{MICRO SIGN}s", "\N{GREEK SMALL LETTER MU}s"), Fraction(1, 1000)),
    "ms": 1,
    "s": 1000,
    "m": 60_000,
    "h": 3_600_000,
    "d": 86_400_000,
}
_PART = re.compile(rf"([0-9]{{1,32}}(?:\.[0-9]{{0,32}})?|\.[0-9]{{1,32}})({'|'.join(_UNIT_MS)})")
_DURATION = re.compile(rf"[+-]?(?:0|(?:{_PART.pattern}){{1,8}})")
_SECONDS = re.compile(r"[0-9]{1,32}")


def duration_ms(field: Field) -> int | None:
    """As Go reads it, which knows no days. None if it is left out."""
    text = str(field.value).strip()
    if field.given and ("d" in text or not _DURATION.fullmatch(text)):
        raise field.error(f"{quoted(text)} is not a duration. Write it like 90s, 1h30m or 168h.")
    return own_duration_ms(field)


def duration_or_seconds_ms(field: Field) -> int | None:
    text = str(field.value).strip()
    with_unit = Field(f"{text}s", field.where, field.steps) if _SECONDS.fullmatch(text) else field
    return own_duration_ms(with_unit, " Or give a whole number of seconds.")


def own_duration_ms(field: Field, alternative: str = "") -> int | None:
    """Moorage's own fields also take days. It rounds up, as 0 often means never."""
    if not field.given:
        return None
    text = str(field.value).strip()
    if not _DURATION.fullmatch(text):
        raise field.error(f"{quoted(text)} is not a duration. Write it like 90s, 1h30m or 7d.{alternative}")
    total = math.ceil(sum(Fraction(number) * _UNIT_MS[unit] for number, unit in _PART.findall(text)))
    if total and text.startswith("-"):
        raise field.error(f"{text} is negative. Give 0 or more.")
    if total > MAX_DURATION_MS:
        raise field.error(f"{text} is above the limit of 100 years.")
    return total
