"""Makes a workload of an object's pod sets, and reads what every kind says alike: queue, priority and hold."""

from collections.abc import Iterable, Iterator

from moorage.manifests import keys
from moorage.manifests.fields import INT32, Field, Reading
from moorage.manifests.templates import Template, unsupported_in
from moorage.model.errors import MoorageError
from moorage.model.validation import check_workload
from moorage.model.workload import WorkloadSpec


def _label(holders: list[Field], key: str) -> Field:
    """From the first object or template that has it."""
    labels = [holder["metadata"]["labels"][key] for holder in holders]
    return next((label for label in labels if label.given), labels[0])


def queue_of(holders: list[Field]) -> str:
    """Empty if none is named."""
    local, native = _label(holders, keys.LOCAL_QUEUE), _label(holders, keys.QUEUE)
    if local.given and native.given:
        raise native.error(f"cannot go with {keys.LOCAL_QUEUE}. Keep one.")
    if native.given:
        return f"Queue/{native.required().text()}"
    return local.required().text() if local.given else ""


def _priority_class(holders: list[Field], templates: list[Template]) -> str:
    if name := _label(holders, keys.PRIORITY_CLASS).text():
        return f"WorkloadPriorityClass/{name}"
    names = (template.root["spec"]["priorityClassName"].text() for template in templates)
    return next((f"PriorityClass/{name}" for name in names if name), "")


def _unsupported(holders: list[Field], templates: list[Template]) -> Iterator[Field]:
    for template in templates:
        yield from unsupported_in(template, [other for other in templates if other is not template])
    for holder in holders:
        meta = holder["metadata"]
        marks = meta["labels"][keys.ROUTE], meta["annotations"][keys.GATED_BY]
        yield from (mark for mark in (*marks, meta["annotations"][keys.EXCLUSIVE_TOPOLOGY]) if mark.value)


def _warnings(holders: list[Field], templates: list[Template]) -> Iterator[MoorageError]:
    for holder in dict.fromkeys(holders):
        marks = holder["metadata"]["labels"].entries() | holder["metadata"]["annotations"].entries()
        for key, mark in marks.items():
            if key in keys.UNUSED:
                yield mark.warning("is ignored: Moorage does not act on it.")
            elif key in keys.TOPOLOGY and (
                "labels" in mark.steps[-2:-1] or not any(holder is template.root for template in templates)
            ):
                yield mark.warning("is ignored here. Make it an annotation of the pod template.")


def _name(meta: Field) -> Field:
    return meta["generateName"] if meta["generateName"].value and not meta["name"].value else meta["name"]


def workload_from(
    root: Field, kind: str, templates: list[Template], *, name: Field | None = None, between: Iterable[Field] = ()
) -> Reading[WorkloadSpec]:
    """`between` is any templates that lie between the object and its pods."""
    meta, holders = root["metadata"], [root, *between, *(template.root for template in templates)]
    name = name or _name(meta)
    spec = WorkloadSpec(
        uid=meta["uid"].text(),
        name=name.required().text(),
        namespace=meta["namespace"].text("default"),
        queue=queue_of(holders),
        pod_sets=tuple(template.pod_set for template in templates),
        priority_class=_priority_class(holders, templates),
        priority=templates[0].root["spec"]["priority"].integer(least=-INT32 - 1),
        submitter=meta["annotations"][keys.SUBMITTER].text(),
        created_at_ms=meta["creationTimestamp"].time_ms(),
        held=meta["annotations"][keys.HOLD].given and meta["annotations"][keys.HOLD].text().lower() != "false",
        unsupported=tuple(dict.fromkeys(field.path for field in _unsupported(holders, templates))),
        kind=kind,
    )
    origins = {"name": name, "namespace": meta["namespace"], "pod_sets": templates[0].count_origin}
    for index, template in enumerate(templates):
        origins |= {f"pod_sets[{index}].{field}": origin for field, origin in template.origins().items()}
    reading = Reading(spec, root, origins, tuple(_warnings(holders, templates)))
    with reading.locating():
        check_workload(spec)
    return reading
