"""Reads the fields that Kubernetes objects of every kind share."""

import re
from datetime import datetime
from typing import Any

from moorage.manifests import keys
from moorage.manifests.fields import Field
from moorage.model.errors import MoorageError
from moorage_k8s.core.objects import Subject

Json = dict[str, Any]

_MAX_DIGITS = 9
_SECONDS = re.compile(r"[0-9]{9,11}")


def subject_of(item: Json) -> Subject:
    meta = item["metadata"]
    return Subject(item["apiVersion"], item["kind"], meta.get("namespace", ""), meta["name"], meta["uid"])


def annotations_of(item: Json) -> dict[str, str]:
    return item["metadata"].get("annotations") or {}


def controller_of(item: Json) -> Json:
    return next((ref for ref in item["metadata"].get("ownerReferences", ()) if ref.get("controller")), {})


def conditions_of(item: Json) -> dict[str, Json]:
    """The conditions that are true, by type."""
    conditions = item.get("status", {}).get("conditions") or ()
    return {each["type"]: each for each in conditions if each.get("status") == "True"}


def time_ms(stamp: str | None) -> int:
    return int(datetime.fromisoformat(stamp).timestamp() * 1000) if stamp else 0


def number(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() and len(text) <= _MAX_DIGITS else None


def last_checkpoint(item: Json) -> tuple[int, tuple[MoorageError, ...]]:
    """Its time, or else 0 and a warning. A slip in this annotation must not stop the work."""
    field = Field(item)["metadata"]["annotations"][keys.LAST_CHECKPOINT]
    try:
        return (int(field.value) * 1000 if _SECONDS.fullmatch(field.text()) else field.time_ms()), ()
    except MoorageError:
        return 0, (field.warning("is ignored. Write it as 2026-01-31T12:00:00Z, or in seconds since 1970."),)
