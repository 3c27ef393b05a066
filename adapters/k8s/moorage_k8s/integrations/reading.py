"""Reads a queued object of any kind as a part."""

import re
from collections.abc import Iterable, Iterator

import msgspec

from moorage.manifests import keys
from moorage.manifests.parsing.fields import Field
from moorage.model.errors import MoorageError
from moorage.model.fleet import PodSet
from moorage.model.value import fingerprint, replace
from moorage.model.workload import WorkloadSpec
from moorage_k8s.client.metadata import (
    Json,
    annotations_of,
    labels_of,
    last_checkpoint,
    place_in_line,
    subject_of,
    time_ms,
)
from moorage_k8s.core import label_names
from moorage_k8s.core.model.job_objects import Part, Template
from moorage_k8s.core.reconcile.owner_events import ignored, invalid
from moorage_k8s.integrations.integration import Kind
from moorage_k8s.integrations.pod_rules import rules_from

_OUR_NOTES = (label_names.ATTEMPT, label_names.CANCELLED)
# What a reader of files cannot honour, and the adapter can, as it sees the cluster.
_HONOURED = re.compile(
    r".*\.(volumes\[\d+\]\.(persistentVolumeClaim|ephemeral)|(schedulingGates|podAntiAffinity\.\w+)\[\d+\])"
)
# Marks that no user wrote.
_KUEUES_OWN = re.compile(
    r"kueue\.x-k8s\.io/(managed|podset|workload|role-hash|stopping|pod-suspending-parent|(local|cluster)-queue-name)\W*$"
)
_SIZE_FIELDS = ("resources", "restartPolicy")
_KEPT_SHAPES = 4_096
_KEPT_READINGS = 256
# What differs between Jobs that are otherwise alike.
GIVEN_TO_A_JOB = (keys.JOB_NAME, keys.LEGACY_JOB_NAME, "batch.kubernetes.io/controller-uid", "controller-uid")
LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_shapes: dict[bytes, tuple[PodSet, ...]] = {}
_readings: dict[bytes, Part] = {}


def read_part(kind: Kind, item: Json, before: Part | None) -> Part:
    """Most changes are to an object's status, and then what it asks for is not read again."""
    meta, subject = item["metadata"], subject_of(item)
    notes = {key: value for key, value in annotations_of(item).items() if key not in _OUR_NOTES}
    digest = hash(msgspec.json.encode((subject.uid, meta.get("labels"), notes, item["spec"] | {"suspend": None})))
    part = before if before and before.digest == digest else _recognised(kind, item, Part(subject, kind.key(item)))
    if part.spec and (queued_at_ms := place_in_line(item)) > part.spec.created_at_ms:
        part = replace(part, spec=replace(part.spec, created_at_ms=queued_at_ms))
    part = replace(part, digest=digest, generation=meta.get("generation", 0), deleted="deletionTimestamp" in meta)
    return kind.with_state(item, part)


def _likeness(item: Json) -> bytes | None:
    """Equal for Jobs that differ in their identity alone. Only a rule about other pods can make that matter."""
    template = item["spec"].get("template")
    if item["kind"] != "Job" or "affinity" in template["spec"] or "ownerReferences" in item["metadata"]:
        return None
    if "topologySpreadConstraints" in template["spec"]:
        return None
    labels = [
        {key: value for key, value in labels_of(each).items() if key not in GIVEN_TO_A_JOB} for each in (item, template)
    ]
    notes = annotations_of(item) | {LAST_APPLIED: ""}, template.get("metadata", {}).get("annotations")
    spec = item["spec"] | {"selector": None, "template": template["spec"]}
    return msgspec.json.encode((item["metadata"]["namespace"], labels, notes, spec))


def _recognised(kind: Kind, item: Json, part: Part) -> Part:
    """The Jobs of a sweep come by the thousand, and share one reading."""
    likeness = _likeness(item)
    if likeness and (like := _readings.get(likeness)) and like.spec:
        subject, created_at_ms = part.subject, time_ms(item["metadata"].get("creationTimestamp"))
        spec = replace(like.spec, uid=subject.uid, name=subject.name, created_at_ms=created_at_ms)
        return replace(like, subject=subject, key=part.key, spec=spec)
    part = _described(kind, item, part)
    if likeness and not part.notice:
        if len(_readings) > _KEPT_READINGS:
            _readings.clear()
        _readings[likeness] = part
    return part


def _described(kind: Kind, item: Json, part: Part) -> Part:
    root, templates = Field(item), kind.templates(item)
    checkpoint_at_ms, slips = last_checkpoint(item)
    try:
        part = replace(part, membership=kind.membership(root, templates), checkpoint_at_ms=checkpoint_at_ms)
        reading = kind.workload(root)
        read = tuple(_templates(reading.value, templates)) if reading else ()
    except MoorageError as error:
        return replace(part, notice=invalid(str(error)))
    if reading is None:
        return part
    spec = reading.value
    spec = replace(spec, pod_sets=_shared(spec.pod_sets), unsupported=tuple(_unsupported(spec, item, templates)))
    notice = ignored((*worth_telling(reading.warnings), *slips))
    part = replace(part, unclaimed=_is_unclaimed(spec, templates))
    return replace(part, spec=spec, notice=notice, templates=read)


def worth_telling(warnings: Iterable[MoorageError]) -> list[MoorageError]:
    return [each for each in warnings if not _KUEUES_OWN.search(each.field)]


def is_honoured(path: str) -> bool:
    return bool(_HONOURED.fullmatch(path))


def is_claimed(template: Json) -> bool:
    """Whether a policy gives its pods their scheduler, or their gate."""
    return not labels_of(template).keys().isdisjoint((keys.MANAGED, label_names.KUEUE_POD_SET))


def _is_unclaimed(spec: WorkloadSpec, templates: list[Json]) -> bool:
    """Whether another scheduler would bind its pods, wherever it liked."""
    if spec.kind in ("Pod", "Deployment", "StatefulSet"):
        return False
    return not all(is_claimed(each) or each["spec"].get("schedulerName") == label_names.SCHEDULER for each in templates)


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
        runtime_class=spec.get("runtimeClassName", ""),
        sizes=sizes,
        priority_class=spec.get("priorityClassName", ""),
        has_deadline="activeDeadlineSeconds" in spec,
    )


def _templates(spec: WorkloadSpec, templates: list[Json]) -> Iterator[Template]:
    for pod_set, template in zip(spec.pod_sets, templates, strict=True):
        given = {keys.JOBSET_NAME: spec.name, keys.REPLICATED_JOB: pod_set.name} if spec.kind == "JobSet" else {}
        labels = given | labels_of(template)
        rules = rules_from(Field(template["spec"]), spec.namespace, labels, of_job=spec.kind == "Job", is_pod=False)
        shared = tuple(label for label in labels.items() if label[0] not in GIVEN_TO_A_JOB)
        yield replace(_template(template["spec"]), labels=shared, rules=rules)


def _unsupported(spec: WorkloadSpec, item: Json, templates: list[Json]) -> Iterator[str]:
    is_pod = spec.kind == "Pod"
    claimed = [is_claimed(each) or spec.kind in ("Deployment", "StatefulSet") for each in templates]
    coscheduled = any(keys.COSCHEDULING_GROUP in labels_of(each) for each in templates)
    settled = (
        ["nodeName"] * is_pod + ["resourceClaims"] * all(claimed) + ["schedulerName"] * (coscheduled and all(claimed))
    )
    paths = [path for path in spec.unsupported if not (is_honoured(path) or path.rpartition(".")[2] in settled)]
    if _is_unclaimed(spec, templates):
        paths.append("spec.template.spec.schedulerName")
    return iter(dict.fromkeys(paths))
