"""Reads the fields that Kubernetes objects of every kind share."""

import time
from datetime import datetime
from typing import Any

from moorage_k8s.core.model.objects import Subject

Json = dict[str, Any]

_MAX_DIGITS = 9


def subject_of(item: Json) -> Subject:
    meta = item["metadata"]
    return Subject(item["apiVersion"], item["kind"], meta.get("namespace", ""), meta["name"], meta["uid"])


def full_name(item: Json) -> str:
    return f"{item['metadata'].get('namespace', '')}/{item['metadata']['name']}"


def annotations_of(item: Json) -> dict[str, str]:
    return item["metadata"].get("annotations") or {}


def labels_of(item: Json) -> dict[str, str]:
    """A template may have no metadata."""
    return (item.get("metadata") or {}).get("labels") or {}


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


def now_ms() -> int:
    return time.time_ns() // 1_000_000
