"""Reads what was typed in a form, and words a refusal in terms of that form."""

from collections.abc import Mapping
from datetime import UTC, timedelta

from moorage.manifests.parsing.durations import own_duration_ms
from moorage.manifests.parsing.fields import INT32, Field, quoted
from moorage.manifests.parsing.times import parse_time
from moorage.model.errors import MoorageError, Reason
from moorage_console.visits import Visit

_STATUSES: dict[str, int] = {
    Reason.FORBIDDEN: 403,
    Reason.CONFLICT: 409,
    Reason.ALREADY_EXISTS: 409,
    Reason.UNAVAILABLE: 503,
}


def status_of(error: MoorageError | None) -> int:
    return _STATUSES.get(error.reason, 400) if error else 200


def labelled(error: MoorageError, labels: Mapping[str, str]) -> str:
    """`labels` are those of the form's inputs, by the API's field."""
    label = labels.get(error.field.partition("[")[0])
    text = str(error) if label is None else f"{label}: {error.message}" if label else error.message
    return text if label == "" else text[:1].upper() + text[1:]


def typed(visit: Visit, name: str, label: str, *, required: bool = False) -> Field:
    field = Field(visit.get(name).strip() or None, lambda _: label)
    if required and not field.given:
        raise field.error("is empty. Fill it in.")
    return field


def length_ms(visit: Visit, name: str, label: str, *, required: bool = False) -> int:
    """0 if it is left empty."""
    field = typed(visit, name, label, required=required)
    if (length := own_duration_ms(field)) == 0:
        raise field.error("must be more than 0. Write it like 90m, 2h or 7d.")
    return length or 0


def count(visit: Visit, name: str, label: str) -> int:
    field = typed(visit, name, label, required=True)
    if not (field.value.isdecimal() and len(field.value) <= len(str(INT32)) and 0 < int(field.value) <= INT32):
        raise field.error(f"{quoted(field.value)} is not a whole number from 1 to {INT32:,}.")
    return int(field.value)


def start_ms(visit: Visit) -> int:
    """0 if it is left empty. The page's script adds the zone's offset in minutes, and without it the time is UTC."""
    field = typed(visit, "from", "From")
    if not field.given:
        return 0
    try:
        moment = parse_time(field.value)
        if not moment.tzinfo:
            moment = moment.replace(tzinfo=UTC) - timedelta(minutes=int(visit.get("offset") or 0))
    except (ValueError, OverflowError):
        raise field.error(f"{quoted(field.value)} is not a time. Write it as 2026-01-31T12:00.") from None
    if (at_ms := round(moment.timestamp() * 1000)) <= visit.now_ms:
        raise field.error("is in the past. Choose a later time, or leave it empty to start now.")
    return at_ms
