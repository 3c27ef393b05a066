"""Reads a timestamp. It is apart from `Field`, which deciding code imports, because it needs `datetime`."""

from datetime import UTC, datetime

from moorage.manifests.parsing.fields import Field, quoted


def read_time_ms(field: Field) -> int:
    if not field.text():
        return 0
    try:
        moment = datetime.fromisoformat(field.value)
    except ValueError:
        raise field.error(f"{quoted(field.value)} is not a time. Write it as 2026-01-31T12:00:00Z.") from None
    return int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000)
