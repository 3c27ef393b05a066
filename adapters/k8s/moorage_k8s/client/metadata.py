"""Reads the fields that Kubernetes objects of every kind share."""

import re
from datetime import datetime
from typing import Any

from moorage.manifests import keys
from moorage.manifests.parsing.fields import Field
from moorage.model.errors import MoorageError
from moorage_k8s.core import label_names
from moorage_k8s.core.model.job_objects import GROUP, Group, Membership, Outcome, Switch
from moorage_k8s.core.model.objects import Subject

Json = dict[str, Any]

_MAX_DIGITS = 9
_SECONDS = re.compile(r"[0-9]{9,11}")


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


def names_a_queue(*holders: Json) -> bool:
    return any(key in labels for labels in map(labels_of, holders) for key in keys.QUEUE_LABELS)


def group_of_objects(holders: list[Field]) -> Membership | None:
    """`holders` are an object and its templates."""
    metas = [each["metadata"] for each in holders]
    name = next(filter(None, (meta["labels"][keys.GROUP].text() for meta in metas)), "")
    if not name:
        return None
    sizes = (meta[where][keys.GROUP_SIZE] for meta in metas for where in ("labels", "annotations"))
    size = next((each.digits(least=1) for each in sizes if each.given), 0)
    return Membership(Group(GROUP, metas[0]["namespace"].text(), name), size)


def controller_of(item: Json) -> Json:
    return next((ref for ref in item["metadata"].get("ownerReferences", ()) if ref.get("controller")), {})


def conditions_of(item: Json) -> dict[str, Json]:
    """The conditions that are true, by type."""
    conditions = item.get("status", {}).get("conditions") or ()
    return {each["type"]: each for each in conditions if each.get("status") == "True"}


def _awaits_exits(job_spec: Json) -> bool:
    return "podFailurePolicy" in job_spec or job_spec.get("podReplacementPolicy") == "Failed"


def _may_fail_pods(job_spec: Json) -> bool:
    first_rules = job_spec.get("podFailurePolicy", {}).get("rules", [])[:1]
    return any(
        each.get("type") == label_names.UNREACHABLE
        for rule in first_rules
        for each in rule.get("onPodConditions") or ()
    )


def switch_of(item: Json, job_specs: list[Json]) -> Switch:
    annotations, awaiting = annotations_of(item), list(filter(_awaits_exits, job_specs))
    return Switch(
        suspended=bool(item["spec"].get("suspend")),
        at_rest="Suspended" in conditions_of(item),
        attempt=number(annotations.get(label_names.ATTEMPT)) or 0,
        judges_exits=any("podFailurePolicy" in each for each in job_specs),
        cancelled=label_names.CANCELLED in annotations,
        awaits_exits=bool(awaiting),
        may_fail_pods=bool(awaiting) and all(map(_may_fail_pods, awaiting)),
    )


def outcome_of(item: Json, endings: dict[str, bool]) -> Outcome | None:
    """`endings` says of each final condition whether it is a success."""
    conditions = conditions_of(item)
    for name, succeeded in endings.items():
        if ending := conditions.get(name):
            return Outcome(succeeded, ending.get("message", ""), time_ms(ending.get("lastTransitionTime")))
    return None


def time_ms(stamp: str | None) -> int:
    return int(datetime.fromisoformat(stamp).timestamp() * 1000) if stamp else 0


def number(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() and len(text) <= _MAX_DIGITS else None


def place_in_line(item: Json) -> int:
    """When it last joined Kueue's line, or 0. Its owner could write this, so it may only move an object back."""
    seconds = annotations_of(item).get(label_names.QUEUED_AT, "")
    return int(seconds) * 1000 if _SECONDS.fullmatch(seconds) else 0


def last_checkpoint(item: Json) -> tuple[int, tuple[MoorageError, ...]]:
    """Its time, or else 0 and a warning. A slip in this annotation must not stop the work."""
    field = Field(item)["metadata"]["annotations"][keys.LAST_CHECKPOINT]
    try:
        return (int(field.value) * 1000 if _SECONDS.fullmatch(field.text()) else field.time_ms()), ()
    except MoorageError:
        return 0, (field.warning("is ignored. Write it as 2026-01-31T12:00:00Z, or in seconds since 1970."),)
