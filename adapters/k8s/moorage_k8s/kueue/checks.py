"""Says what in a cluster a takeover does not understand, and what Moorage would not honour."""

import re
from collections.abc import Iterator
from copy import deepcopy

from moorage.manifests import keys
from moorage.manifests.configuration.config import read_config
from moorage.model.errors import MoorageError
from moorage_k8s.cache import definitions
from moorage_k8s.cache.definitions import stored_version
from moorage_k8s.client.metadata import Json, labels_of
from moorage_k8s.core import label_names
from moorage_k8s.core.model.job_objects import JobObject
from moorage_k8s.install.editing import title, title_of_many
from moorage_k8s.install.kueue_check import manager_of
from moorage_k8s.kinds import INTEGRATIONS
from moorage_k8s.kinds.declared import declared
from moorage_k8s.kinds.integration import parent_of_gang
from moorage_k8s.kinds.pod import integration_of
from moorage_k8s.kinds.reading import has_managed_label, read_object
from moorage_k8s.kueue import edits, workloads
from moorage_k8s.kueue.survey import Survey, has_exited, is_suspended, templates_of

# The releases that label every template they admit, and whose gates and finalizers are known.
_OLDEST, _NEWEST = (0, 12), (0, 19)
_RELEASE = re.compile(r":v?([0-9]{1,4})\.([0-9]{1,4})\.[0-9]+[^:/@]*(@|$)")
_VERSIONS = ("v1alpha1", "v1beta1", "v1beta2")
_READ_KINDS = {each.kind for each in definitions.RESOURCES}


def of_installation(found: list[Json], controllers: list[Json]) -> Iterator[str]:
    for each in controllers:
        release = _RELEASE.search((manager_of(each) or {}).get("image", ""))
        if release and not _OLDEST <= (int(release[1]), int(release[2])) <= _NEWEST:
            known = " to ".join(f"{major}.{minor}" for major, minor in (_OLDEST, _NEWEST))
            yield f"{title(each)}: runs Kueue {release[1]}.{release[2]}. The takeover knows {known}."
    for each in found:
        if (version := stored_version(each)) not in _VERSIONS:
            yield f"{title(each)}: stores {version}. The takeover knows {', '.join(_VERSIONS)}."


def _of_workload(workload: Json) -> Iterator[str]:
    for kind in {each["kind"] for each in workloads.owners_of(workload)} - workloads.understood_kinds():
        owner = next(each["name"] for each in workloads.owners_of(workload) if each["kind"] == kind)
        yield f"belongs to the {kind} {owner}, a kind that Moorage does not take over. Let it finish, or delete it."


def _of_marks(item: Json) -> Iterator[str]:
    holders = [item] if item["kind"] == "Pod" else templates_of(item) if item["kind"] in INTEGRATIONS else []
    for gate in {gate["name"] for each in holders for gate in each["spec"].get("schedulingGates", ())}:
        if keys.is_kueues(gate) and gate not in label_names.KUEUE_GATES:
            yield f"has the scheduling gate {gate}, which Moorage does not know."
    for finalizer in item["metadata"].get("finalizers", ()):
        if keys.is_kueues(finalizer) and finalizer != edits.finalizer_for(item):
            yield f"has the finalizer {finalizer}, which Moorage does not know."


def _read(item: Json) -> JobObject:
    """As it will be once it has been taken over."""
    if item["kind"] != "Pod":
        edits.label_templates(item := deepcopy(item))
    return read_object(integration_of(item), item, None)


def _is_in_a_set(pod: Json) -> bool:
    return parent_of_gang(pod) in (label_names.OF_A_STATEFUL_SET, label_names.OF_A_LEADER_WORKER_SET)


def _work(found: Survey) -> list[Json]:
    pods = (each for each in found.pods if label_names.KUEUE_MANAGED in labels_of(each) and not has_exited(each))
    return [*found.jobs, *(each for each in pods if not _is_in_a_set(each))]


def _of_work(item: Json) -> Iterator[str]:
    if not (obj := _read(item)).spec and obj.event and not obj.event.warning:
        return
    if not obj.spec:
        yield f"cannot be read: {obj.event.message if obj.event else ''}"
    elif (kind := declared().get(item["kind"])) and not is_suspended(item) and kind.has_unknowable_pods(item):
        yield "was started with Kueue's TopologyAwareScheduling off, so nothing says whose its pods are. Let it finish."
    elif item["kind"] != "Pod" and not is_suspended(item) and not all(map(has_managed_label, templates_of(item))):
        yield "names a queue, and runs although Kueue did not admit it. Take its queue label off, or let it finish."


def _of_set(item: Json) -> Iterator[str]:
    if not (obj := read_object(integration_of(item), item, None)).spec:
        yield f"cannot be read: {obj.event.message if obj.event else ''}"


def _of_object(item: Json) -> Iterator[str]:
    if item["kind"] == "Workload" and not workloads.is_finished(item):
        yield from _of_workload(item)
    elif item["kind"] == "MultiKueueCluster":
        yield "sends work to another cluster. Take MultiKueue down first, and use a hub."
    elif item["kind"] in _READ_KINDS:
        try:
            read_config(item)
        except MoorageError as error:
            yield f"cannot be read: {error}"


def objections(found: Survey) -> list[str]:
    said = [(each, _of_object(each)) for each in found.objects] + [(each, _of_work(each)) for each in _work(found)]
    said += [(each, _of_set(each)) for each in found.sets]
    said += [(each, _of_marks(each)) for each in (*found.objects, *_work(found))]
    return [f"{title(item)}: {line}" for item, lines in said for line in lines]


def warnings(found: Survey) -> Iterator[str]:
    """Only for a cluster with no objections."""
    for item in found.objects:
        if item["kind"] in _READ_KINDS:
            yield from (f"{title(item)}: {each.field} {each.message}" for each in read_config(item)[1])
    said: dict[str, list[Json]] = {}
    for item in _work(found):
        obj = _read(item)
        if obj.event:
            said.setdefault(obj.event.message, []).append(item)
        if obj.spec and obj.spec.unsupported:
            fields = ", ".join(obj.spec.unsupported)
            yield f"{title(item)}: Moorage cannot honour {fields}, so it may run on, but will not be started."
    yield from (f"{title_of_many(items)}: {message}" for message, items in said.items())
