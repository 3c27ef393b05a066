"""Reads a queued object of any kind as a `JobObject`."""

import re
from collections.abc import Iterable, Iterator

import msgspec

from moorage.manifests import keys
from moorage.manifests.parsing.fields import Field
from moorage.manifests.parsing.times import read_time_ms
from moorage.model.errors import MoorageError, Reason
from moorage.model.fleet import PodSet
from moorage.model.value import fingerprint, replace
from moorage.model.workload import WorkloadSpec
from moorage_k8s.client.metadata import Json, annotations_of, labels_of, subject_of, time_ms
from moorage_k8s.core import label_names
from moorage_k8s.core.model.job_objects import JobObject, Template
from moorage_k8s.core.model.objects import DeviceClaimRef, EventMessage
from moorage_k8s.core.reconcile.owner_events import ignored, invalid
from moorage_k8s.kinds import template_edits
from moorage_k8s.kinds.integration import Integration
from moorage_k8s.kinds.job import GIVEN_TO_A_JOB, JOB
from moorage_k8s.kinds.pod_rules import rules_from

_OUR_ANNOTATIONS = (label_names.ATTEMPT, label_names.CANCELLED, label_names.LOWERED_SIZE)
# What a reader of files cannot honour, and the adapter can, as it sees the cluster.
_HONOURED = re.compile(
    r".*\.(volumes\[\d+\]\.(persistentVolumeClaim|ephemeral)|(schedulingGates|podAntiAffinity\.\w+)\[\d+\])"
)
# Labels and annotations that Kueue wrote, not the user.
_KUEUES_OWN = re.compile(
    r"kueue\.x-k8s\.io/(managed|podset|workload|role-hash|stopping|pod-suspending-parent|(local|cluster)-queue-name)\W*$"
)
_SECONDS = re.compile(r"[0-9]{9,11}")
_SIZE_FIELDS = ("resources", "restartPolicy")
_KEPT_SHAPES = 4_096
_KEPT_READINGS = 256
_shapes: dict[bytes, tuple[PodSet, ...]] = {}
_readings: dict[bytes, JobObject] = {}


def read_object(integration: Integration, item: Json, before: JobObject | None) -> JobObject:
    """Most changes are to an object's status, and then what it asks for is not read again."""
    stored, item = item, template_edits.as_written(integration, item)
    meta, subject = item["metadata"], subject_of(item)
    asked = integration.at_full_size(item)
    annotations = {key: value for key, value in annotations_of(item).items() if key not in _OUR_ANNOTATIONS}
    digest = hash(msgspec.json.encode((subject.uid, meta.get("labels"), annotations, integration.requested(asked))))
    obj = before
    if obj is None or obj.digest != digest:
        obj = _read_cached(integration, asked, JobObject(subject, integration.key(item)))
    if obj.spec and (queued_at_ms := queued_at(item)) > obj.spec.created_at_ms:
        obj = replace(obj, spec=replace(obj.spec, created_at_ms=queued_at_ms))
    obj = replace(obj, digest=digest, generation=meta.get("generation", 0), deleted="deletionTimestamp" in meta)
    return integration.with_state(item, replace(obj, has_edited_templates=item is not stored))


def _read_cached(integration: Integration, item: Json, obj: JobObject) -> JobObject:
    """The Jobs of a sweep come by the thousand, and share one reading."""
    sweep_key = integration.sweep_key(item)
    if sweep_key and (like := _readings.get(sweep_key)) and like.spec:
        subject, created_at_ms = obj.subject, time_ms(item["metadata"].get("creationTimestamp"))
        spec = replace(like.spec, uid=subject.uid, name=subject.name, created_at_ms=created_at_ms)
        return replace(like, subject=subject, key=obj.key, spec=spec)
    obj = _read_spec(integration, item, obj)
    if sweep_key and not obj.event:
        if len(_readings) > _KEPT_READINGS:
            _readings.clear()
        _readings[sweep_key] = obj
    return obj


def _read_spec(integration: Integration, item: Json, obj: JobObject) -> JobObject:
    root, templates = Field(item), integration.templates(item)
    checkpoint_at_ms, checkpoint_warnings = last_checkpoint(item)
    if integration.parent_of(item):
        return replace(obj, checkpoint_at_ms=checkpoint_at_ms)
    try:
        obj = replace(obj, membership=integration.membership(root, templates), checkpoint_at_ms=checkpoint_at_ms)
        reading = integration.workload(root)
        read = tuple(_templates(integration, reading.value, templates))
    except MoorageError as error:
        is_only_early = error.reason == Reason.INACTIVE
        return replace(obj, event=EventMessage("Waiting", str(error)) if is_only_early else invalid(str(error)))
    spec = reading.value
    spec = replace(spec, pod_sets=_shared(spec.pod_sets), unsupported=tuple(_unsupported(integration, spec, templates)))
    event = ignored((*user_warnings(reading.warnings), *checkpoint_warnings))
    obj = replace(obj, predates_policies=_predates_policies(integration, templates))
    return replace(obj, spec=spec, event=event, templates=read)


def user_warnings(warnings: Iterable[MoorageError]) -> list[MoorageError]:
    return [each for each in warnings if not _KUEUES_OWN.search(each.field)]


def is_honoured(path: str) -> bool:
    return bool(_HONOURED.fullmatch(path))


def has_managed_label(template: Json) -> bool:
    """Whether a policy gives the template's pods Moorage as their scheduler, or its gate."""
    return not labels_of(template).keys().isdisjoint((keys.MANAGED, label_names.KUEUE_POD_SET))


def _predates_policies(integration: Integration, templates: list[Json]) -> bool:
    """Whether another scheduler would bind its pods, wherever it liked."""
    if not integration.can_suspend:
        return False
    return not all(
        has_managed_label(each) or each["spec"].get("schedulerName") == label_names.SCHEDULER for each in templates
    )


def _shared(pod_sets: tuple[PodSet, ...]) -> tuple[PodSet, ...]:
    if len(_shapes) > _KEPT_SHAPES:
        _shapes.clear()
    return _shapes.setdefault(fingerprint(pod_sets), pod_sets)


def _template(spec: Json) -> Template:
    claims = (each["persistentVolumeClaim"] for each in spec.get("volumes") or () if each.get("persistentVolumeClaim"))
    sizes: Json = {field: spec[field] for field in ("resources", "overhead") if field in spec}
    for field in ("containers", "initContainers"):
        sizes[field] = [{key: each[key] for key in _SIZE_FIELDS if key in each} for each in spec.get(field) or ()]
    return Template(
        claims=tuple(each.get("claimName", "") for each in claims),
        device_claims=tuple(
            DeviceClaimRef(each.get("resourceClaimName", ""), each.get("resourceClaimTemplateName", ""))
            for each in spec.get("resourceClaims") or ()
        ),
        runtime_class=spec.get("runtimeClassName", ""),
        sizes=sizes,
        priority_class=spec.get("priorityClassName", ""),
        has_deadline="activeDeadlineSeconds" in spec,
    )


def _templates(integration: Integration, spec: WorkloadSpec, templates: list[Json]) -> Iterator[Template]:
    for pod_set, template in zip(spec.pod_sets, templates, strict=True):
        # A template of a kind with several pod sets lacks the labels that its controller will add.
        given = {}
        if integration.pod_set_label:
            given = dict.fromkeys(integration.name_labels, spec.name) | {integration.pod_set_label: pod_set.name}
        labels = given | labels_of(template)
        rules = rules_from(Field(template["spec"]), spec.namespace, labels, of_job=integration is JOB, is_pod=False)
        shared = tuple(label for label in labels.items() if label[0] not in GIVEN_TO_A_JOB)
        yield replace(_template(template["spec"]), labels=shared, rules=rules)


def _unsupported(integration: Integration, spec: WorkloadSpec, templates: list[Json]) -> Iterator[str]:
    """The fields that the file reader cannot honour, less those that the adapter or the policies see to."""
    is_pod = spec.kind == "Pod"
    handled = {"nodeName"} if is_pod else set()
    # The pods of a kind that cannot be suspended meet the policies one by one, when they are created.
    if not (is_pod or integration.can_suspend) or all(map(has_managed_label, templates)):
        handled.add("resourceClaims")
        if any(keys.COSCHEDULING_GROUP in labels_of(each) for each in templates):
            handled.add("schedulerName")
    paths = [path for path in spec.unsupported if not (is_honoured(path) or path.rpartition(".")[2] in handled)]
    if _predates_policies(integration, templates):
        paths.append("spec.template.spec.schedulerName")
    return iter(dict.fromkeys(paths))


def queued_at(item: Json) -> int:
    """When it last joined Kueue's queue, or 0. Its owner could write this, so it may only move an object back."""
    seconds = annotations_of(item).get(label_names.QUEUED_AT, "")
    return int(seconds) * 1000 if _SECONDS.fullmatch(seconds) else 0


def last_checkpoint(item: Json) -> tuple[int, tuple[MoorageError, ...]]:
    """Its time, or else 0 and a warning. A mistake in this annotation must not stop the work."""
    field = Field(item)["metadata"]["annotations"][keys.LAST_CHECKPOINT]
    try:
        return (int(field.value) * 1000 if _SECONDS.fullmatch(field.text()) else read_time_ms(field)), ()
    except MoorageError:
        return 0, (field.warning("is ignored. Write it as 2026-01-31T12:00:00Z, or in seconds since 1970."),)
