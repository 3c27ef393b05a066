"""Reads a Kueue Workload as what it asks for, and what Kueue has done about it."""

import re

from moorage.manifests import keys
from moorage.manifests.parsing.fields import Field
from moorage.manifests.templates import Template, template_from
from moorage.manifests.topology import sharing_domains
from moorage.manifests.workloads import workload_from
from moorage.model.errors import MoorageError
from moorage.model.value import Value, replace
from moorage.model.workload import WorkloadSpec
from moorage_k8s.client.metadata import Json, conditions_of, full_name, subject_of, time_ms
from moorage_k8s.core.model.job_objects import POD_GROUP, Outcome
from moorage_k8s.core.model.objects import Subject
from moorage_k8s.kinds import INTEGRATIONS
from moorage_k8s.kinds.reading import is_honoured, user_warnings
from moorage_k8s.kueue import workloads

SOURCE = "kueue"
_PREEMPTOR = re.compile(r"\(UID: ([^\s,)]+)")


class Eviction(Value, frozen=True):
    message: str = ""
    # The uid of the preemptor's Workload, if it was preempted.
    by: str = ""


class Record(Value, frozen=True):
    subject: Subject = Subject()
    # None if it cannot be read.
    spec: WorkloadSpec | None = None
    # The keys under which its pods are found.
    controller_keys: tuple[str, ...] = ()
    # When it was given the quota that it holds, and which flavors of it.
    admitted_at_ms: int = 0
    flavors: tuple[str, ...] = ()
    # By pod set: how many of its pods need no place, or no longer.
    spare: dict[str, int] = {}
    eviction: Eviction | None = None
    outcome: Outcome | None = None
    deleted: bool = False
    # What of it Moorage would not honour.
    ignored: tuple[str, ...] = ()


def _template(pod_set: Field, owner: str) -> Template:
    count, jobs = pod_set["count"].integer(1), pod_set["topologyRequest"]["subGroupCount"].integer()
    labels = {key: owner for each in INTEGRATIONS.values() for key in each.name_labels}
    name = pod_set["name"].text("main")
    return template_from(pod_set["template"], name, count, pod_set["count"], labels, jobs and count // jobs)


def _spec(item: Json) -> tuple[WorkloadSpec, list[str]]:
    meta, spec = item["metadata"], Field(item)["spec"]
    owner = next(iter(workloads.owners_of(item)), {"kind": "Workload", "name": meta["name"]})
    kind, name = (POD_GROUP, meta["name"]) if workloads.is_group(item) else (owner["kind"], owner["name"])
    pod_sets = [each for each in spec["podSets"].items() if each["count"].integer(1)]
    if not pod_sets:
        raise spec["podSets"].error("has no pods.")
    head = {"uid": meta["uid"], "name": name, "namespace": meta["namespace"]}
    root = Field({"metadata": head | {"labels": {keys.LOCAL_QUEUE: spec["queueName"].required().text()}}})
    reading = workload_from(root, kind, [_template(each, name) for each in pod_sets])
    read = reading.value
    unsupported = [each for each in read.unsupported if not (is_honoured(each) or each.endswith("resourceClaims"))]
    ignored = [*map(str, user_warnings(reading.warnings)), *(f"Moorage cannot honour {each}." for each in unsupported)]
    if owner["kind"] not in workloads.understood_kinds():
        ignored.append(f"Moorage does not take over work of the kind {owner['kind']}.")
    if any(each["minCount"].given for each in pod_sets):
        ignored.append("Partial admission is not supported: a gang starts whole or waits.")
    return replace(
        read,
        pod_sets=tuple(sharing_domains(list(read.pod_sets))) if kind == POD_GROUP else read.pod_sets,
        priority_class="",
        priority=item["spec"].get("priority", 0),
        created_at_ms=workloads.queued_at_ms(item),
        held=not workloads.is_active(item),
        unsupported=tuple(unsupported),
        source=SOURCE,
        max_exec_ms=spec["maximumExecutionTimeSeconds"].integer() * 1000,
        # Whether it runs again is for Kueue to say.
        once=False,
    ), ignored


def _spare(item: Json) -> dict[str, int]:
    spare = {each["name"]: each["count"] for each in item.get("status", {}).get("reclaimablePods", ())}
    for asked, given in zip(item["spec"]["podSets"], workloads.assignments_of(item), strict=False):
        if "minCount" in asked and "count" in given:
            spare[given["name"]] = spare.get(given["name"], 0) + asked["count"] - given["count"]
    return spare


def _eviction(conditions: dict[str, Json]) -> Eviction | None:
    if not (evicted := conditions.get("Evicted")):
        return None
    message = evicted.get("message", "")
    preemptor = _PREEMPTOR.search(message) if evicted.get("reason") == "Preempted" else None
    return Eviction(message, preemptor[1] if preemptor else "")


def read_record(item: Json, before: Record | None = None) -> Record:
    """`before` is its record at the same generation, whose spec is not read again."""
    try:
        spec, ignored = (before.spec, list(before.ignored)) if before else _spec(item)
    except MoorageError as error:
        spec, ignored = None, [str(error)]
    conditions, given = conditions_of(item), workloads.assignments_of(item)
    ending, reserved = conditions.get("Finished"), conditions.get("QuotaReserved") if given else None
    return Record(
        subject=subject_of(item),
        spec=spec,
        controller_keys=(full_name(item), *(each["uid"] for each in workloads.owners_of(item))),
        admitted_at_ms=time_ms(reserved["lastTransitionTime"]) if reserved else 0,
        flavors=tuple(sorted({flavor for each in given for flavor in each.get("flavors", {}).values()})),
        spare=_spare(item),
        eviction=_eviction(conditions),
        outcome=Outcome(ending.get("reason") == "Succeeded", ending.get("message", "")) if ending else None,
        ignored=tuple(ignored),
    )
