"""What a takeover changes on single objects, and how each change is undone.

An object records what was done to it in the same write, so that nothing is lost to an interruption.
"""

from collections.abc import Container, Mapping

from moorage.manifests import keys
from moorage_k8s.client.metadata import Json, annotations_of, labels_of, time_ms
from moorage_k8s.core import label_names
from moorage_k8s.kinds import template_edits
from moorage_k8s.kinds.integration import suspendable, with_value
from moorage_k8s.kinds.reading import has_managed_label
from moorage_k8s.kueue import workloads
from moorage_k8s.kueue.survey import has_exited, is_bound, is_suspended, kueues_own_flag, templates_of

_FINALIZER, _LABEL, _HOLD, _QUEUED, _AUTOSCALED = "finalizer", "label", "hold", "queued", "autoscaled"
_GATE, _ELASTIC_GATE = "gate", {"name": keys.ELASTIC_JOB}
ROLE = f"{keys.KUEUE}role-hash"


def finalizer_for(item: Json) -> str:
    return label_names.KUEUE_MANAGED if item["kind"] == "Pod" else f"{keys.KUEUE}resource-in-use"


def _annotate(item: Json, key: str, value: str) -> None:
    item["metadata"].setdefault("annotations", {})[key] = value


def _strip(item: Json, *annotations: str) -> None:
    for key in annotations:
        annotations_of(item).pop(key, None)


def _done(item: Json) -> list[str]:
    return list(filter(None, annotations_of(item).get(label_names.TAKEN_OVER, "").split(",")))


def _record(item: Json, what: str) -> None:
    _annotate(item, label_names.TAKEN_OVER, ",".join(dict.fromkeys((*_done(item), what))))


def retire_finalizer(item: Json) -> None:
    if finalizer_for(item) in (finalizers := item["metadata"].get("finalizers", [])):
        finalizers.remove(finalizer_for(item))
        _record(item, _FINALIZER)


def mark_autoscaled(flavor: Json) -> None:
    if keys.AUTOSCALED not in annotations_of(flavor):
        _annotate(flavor, keys.AUTOSCALED, "true")
        _record(flavor, _AUTOSCALED)


def label_templates(job: Json) -> None:
    for template in templates_of(job) if is_suspended(job) else ():
        if not has_managed_label(template):
            template.setdefault("metadata", {}).setdefault("labels", {})[keys.MANAGED] = keys.BY_PARENT
            _record(job, _LABEL)


def forget_start(job: Json) -> None:
    """A Job's template can change only while its status has no start time."""
    kind = suspendable()[job["kind"]]
    if kind.start_time_locks_template and is_suspended(job) and not kind.has_ended(job):
        job.get("status", {}).pop("startTime", None)


def _keep_position(item: Json, workload: Json | None, failures_keep_age: bool) -> None:
    if not workload:
        return
    at_ms = workloads.queued_at_ms(workload, failures_keep_age)
    if at_ms > time_ms(item["metadata"]["creationTimestamp"]):
        _annotate(item, label_names.QUEUED_AT, str(at_ms // 1000))
    if not workloads.is_active(workload) and keys.HOLD not in annotations_of(item):
        _annotate(item, keys.HOLD, "true")
        _record(item, _HOLD)


def _note_lowered_size(job: Json, workload: Json | None) -> None:
    """Of a Job that Kueue admitted in part, only the Workload has the size that its owner wrote."""
    if workload and job["kind"] == "Job" and keys.MIN_PARALLELISM in annotations_of(job):
        counts = [each.get("count") for each in workloads.assignments_of(workload)]
        written, admitted = workload["spec"]["podSets"][0]["count"], job["spec"].get("parallelism", 1)
        if counts == [admitted] and admitted < written and not (is_suspended(job) or _done(job)):
            _annotate(job, label_names.LOWERED_SIZE, f"{written}/{admitted}")


def _lift_elastic_gate(job: Json) -> None:
    """Kueue gives it to the template when the Job is created."""
    if job["kind"] == "Job" and _ELASTIC_GATE in job["spec"]["template"]["spec"].get("schedulingGates", ()):
        lift_gates((keys.ELASTIC_JOB,), job["spec"]["template"])
        _record(job, _GATE)


def take_job(by_owner: Mapping[str, Json], failures_keep_age: bool, job: Json) -> None:
    """A running Job is left to the adapter, and one that has been taken over keeps what its owner did since."""
    _note_lowered_size(job, by_owner.get(job["metadata"]["uid"]))
    if is_suspended(job) and not _done(job):
        _lift_elastic_gate(job)
        _strip(job, label_names.ATTEMPT)
        label_templates(job)
        if flag := kueues_own_flag(job):
            job.update(suspendable()[job["kind"]].with_suspend(with_value(job, flag, False), True))
        _keep_position(job, by_owner.get(job["metadata"]["uid"]), failures_keep_age)
        _record(job, _QUEUED)


def take_set(inactive_owners: Container[str], item: Json) -> None:
    """A hold is on a whole LeaderWorkerSet, so one inactive group holds them all."""
    if item["metadata"]["uid"] in inactive_owners and keys.HOLD not in annotations_of(item) and not _done(item):
        _annotate(item, keys.HOLD, "true")
        _record(item, _HOLD)


def take_pod(by_owner: Mapping[str, Json], failures_keep_age: bool, pod: Json) -> None:
    workload, fresh = by_owner.get(pod["metadata"]["uid"]), not _done(pod)
    retire_finalizer(pod)
    if not (workload and fresh) or has_exited(pod):
        return
    if not is_bound(pod):
        _keep_position(pod, workload, failures_keep_age)
    for pod_set in workload["spec"]["podSets"] if workloads.is_group(workload) else ():
        added = pod["spec"].get("nodeSelector", {}).keys() - pod_set["template"]["spec"].get("nodeSelector", {}).keys()
        if added and pod_set["name"] == annotations_of(pod).get(ROLE):
            _annotate(pod, label_names.ADDED_SELECTORS, ",".join(sorted(added)))


def was_bound_by_moorage(pod: Json) -> bool:
    return pod["spec"].get("schedulerName") == label_names.SCHEDULER or label_names.NODE in annotations_of(pod)


def _restore_suspended(kueue_returns: bool, job: Json) -> None:
    kind = suspendable()[job["kind"]]
    for template in kind.open_templates(job):
        template_edits.undo(template)
    kind.unmark(job)
    if (flag := kueues_own_flag(job)) and kueue_returns and keys.LOCAL_QUEUE in labels_of(job):
        job.update(kind.with_suspend(with_value(job, flag, True), False))


def give_back(kueue_returns: bool, item: Json) -> None:
    """A finalizer comes back only with a controller to remove it. A template that has run cannot be changed."""
    done, meta = _done(item), item["metadata"]
    disowned = item["kind"] == "Pod" and label_names.KUEUE_MANAGED not in labels_of(item)
    if _FINALIZER in done and kueue_returns and not disowned and "deletionTimestamp" not in meta:
        meta["finalizers"] = list(dict.fromkeys((*meta.get("finalizers", ()), finalizer_for(item))))
    for template in templates_of(item) if _LABEL in done and is_suspended(item) else ():
        labels_of(template).pop(keys.MANAGED, None)
    if is_suspended(item):
        _restore_suspended(kueue_returns, item)
    if is_suspended(item) and _GATE in done and kueue_returns:
        item["spec"]["template"]["spec"].setdefault("schedulingGates", []).append(dict(_ELASTIC_GATE))
    if kueue_returns:
        _strip(item, label_names.LOWERED_SIZE)
    if item["kind"] == "Workload":
        _strip(item, label_names.WORKLOAD, label_names.KNOWN_ACTIVE)
    if _AUTOSCALED in done:
        _strip(item, keys.AUTOSCALED)
    _strip(item, label_names.TAKEN_OVER, label_names.QUEUED_AT, label_names.ADDED_SELECTORS)
    if _HOLD in done and kueue_returns:
        _strip(item, keys.HOLD)


def remove_rank_annotations(item: Json) -> None:
    _strip(item, *label_names.RANK_ANNOTATIONS)


def lift_gates(gates: tuple[str, ...], holder: Json) -> None:
    """Of a pod, or of a template."""
    if present := holder["spec"].get("schedulingGates"):
        holder["spec"]["schedulingGates"] = [each for each in present if each["name"] not in gates]
