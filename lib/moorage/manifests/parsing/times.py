"""Reads a timestamp. It is apart from `Field`, which deciding code imports, because it needs `datetime`."""

import re
from datetime import UTC, datetime

from moorage.manifests.parsing.fields import Field, quoted

_DATE = r"[0-9]{4}-[0-9]{1,2}-[0-9]{1,2}|[0-9]{8}"
_CLOCK = r"[0-9]{1,2}:[0-9]{2}(?::[0-9]{2}(?:[.,][0-9]+)?)?|[0-9]{4}|[0-9]{6}|[0-9]{2}(?![+-])"
_ZONE = r"Z|UTC|GMT|[+-][0-9]{2}(?::?[0-9]{2})?"
_TIME = re.compile(rf"(?P<date>{_DATE})(?:(?:T| +)(?P<clock>{_CLOCK}) *(?P<zone>{_ZONE})?)?")


def parse_time(text: str) -> datetime:
    """Raises ValueError. Left to itself, `fromisoformat` takes "08.30" for 08:00, and an offset for a time of day."""
    found = _TIME.fullmatch(text.strip().upper())
    if not found:
        raise ValueError(text)
    date = "-".join(part.zfill(2) for part in found["date"].split("-"))
    hour, colon, rest = (found["clock"] or "00").partition(":")
    zone = "Z" if found["zone"] in ("UTC", "GMT") else found["zone"] or ""
    return datetime.fromisoformat(f"{date}T{hour.zfill(2)}{colon}{rest}{zone}")


def read_time_ms(field: Field) -> int:
    if not field.text():
        return 0
    try:
        moment = parse_time(field.value)
    except ValueError:
        raise field.error(f"{quoted(field.value)} is not a time. Write it as 2026-01-31T12:00:00Z.") from None
    return int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000)
