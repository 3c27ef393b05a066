"""Reads a moment that a command is given either as a time or as a duration from now."""

import time
from datetime import datetime

from moorage.manifests.parsing.durations import own_duration_ms
from moorage.manifests.parsing.fields import Field, quoted
from moorage.model.validation import MAX_TIME_MS


def argument(name: str, value: str | None) -> Field:
    return Field(value, lambda _: name)


def moment_ms(at: Field, after: Field) -> int:
    """0 if neither is given. A time with no zone is local."""
    now_ms = time.time_ns() // 1_000_000
    if at.given and after.given:
        raise after.error(f"cannot go with {at.error('').subject}. Give one.")
    if not at.given:
        return now_ms + (own_duration_ms(after) or 0) if after.given else 0
    try:
        at_ms = round(datetime.fromisoformat(at.value.strip().upper()).timestamp() * 1000)
    except (ValueError, OverflowError):
        raise at.error(f"{quoted(at.value)} is not a time. Write it as 2026-01-31T12:00:00Z.") from None
    if not now_ms < at_ms <= MAX_TIME_MS:
        raise at.error(f"{at.value} is {'in the past' if at_ms <= now_ms else 'too far off'}. Check the date and zone.")
    return at_ms
