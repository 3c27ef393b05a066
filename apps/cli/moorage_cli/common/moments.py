"""Reads a moment that a command is given either as a time or as a duration from now."""

import time

from moorage.manifests.parsing.durations import own_duration_ms
from moorage.manifests.parsing.fields import Field, quoted
from moorage.manifests.parsing.times import parse_time
from moorage.model.validation import MAX_TIME_MS


def argument(name: str, value: str | None) -> Field:
    return Field(value, lambda _: name)


def length_ms(field: Field) -> int:
    """0 if it is not given."""
    length = own_duration_ms(field)
    if length == 0:
        raise field.error("must be more than 0. Write it like 90m, 2h or 7d.")
    return length or 0


def iso_time_ms(text: str) -> int:
    """A time with no zone is local."""
    return round(parse_time(text).timestamp() * 1000)


def is_now(at: Field) -> bool:
    return at.given and at.value.strip().lower() == "now"


def time_ms(at: Field) -> int:
    """It may be in the past."""
    if is_now(at):
        return now_ms()
    try:
        at_ms = iso_time_ms(at.value)
    except (ValueError, OverflowError):
        raise at.error(f"{quoted(at.value)} is not a time. Write it as 2026-01-31T12:00:00Z.") from None
    if not 0 < at_ms <= MAX_TIME_MS:
        raise at.error(f"{at.value} is {'in the past' if at_ms <= 0 else 'too far off'}. Check the date and zone.")
    return at_ms


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def moment_ms(at: Field, after: Field) -> int:
    """0 if neither is given."""
    if at.given and after.given:
        raise after.error(f"cannot go with {at.error('').subject}. Give one.")
    if not at.given:
        return now_ms() + (own_duration_ms(after) or 0) if after.given else 0
    if (at_ms := time_ms(at)) <= now_ms() and not is_now(at):
        raise at.error(f"{at.value} is in the past. Check the date and zone.")
    return at_ms
