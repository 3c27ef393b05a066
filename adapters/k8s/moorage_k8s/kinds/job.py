"""batch/v1 Jobs."""

from moorage.manifests import keys
from moorage.manifests.jobs import read_job
from moorage.model.errors import MoorageError
from moorage.model.value import replace
from moorage.model.workload import WorkloadSpec
from moorage_k8s import marks
from moorage_k8s.api import Api, Resource
from moorage_k8s.core.actions import Suspend
from moorage_k8s.core.notices import ignored, invalid
from moorage_k8s.core.objects import Demand, Member, Outcome, Owner
from moorage_k8s.fields import (
    Json,
    annotations_of,
    conditions_of,
    controller_of,
    last_checkpoint,
    number,
    subject_of,
    time_ms,
)

JOB_CONTROLLER = "kubernetes.io/job-controller"
# The last two come first, while the Job's remaining pods are being removed.
_ENDINGS = {"Complete": True, "Failed": False, "SuccessCriteriaMet": True, "FailureTarget": False}


class JobKind:
    resource = Resource("batch", ("v1",), "jobs", "Job")

    def read(self, item: Json) -> Owner | None:
        if not _is_queued(item):
            return None
        meta, annotations, conditions = item["metadata"], annotations_of(item), conditions_of(item)
        checkpoint_at_ms, slips = last_checkpoint(item)
        try:
            written, warnings = read_job(item)
            spec, notice = _with_scheduler_checked(written, item), ignored((*warnings, *slips))
        except MoorageError as error:
            spec, notice = None, invalid(str(error))
        return Owner(
            subject=subject_of(item),
            generation=meta.get("generation", 0),
            spec=spec,
            notice=notice,
            demands=(_demand(item["spec"], item.get("status", {})),),
            suspended=item["spec"].get("suspend", False),
            at_rest="Suspended" in conditions,
            attempt=number(annotations.get(marks.ATTEMPT)) or 0,
            judges_exits="podFailurePolicy" in item["spec"],
            cancelled=marks.CANCELLED in annotations,
            checkpoint_at_ms=checkpoint_at_ms,
            outcome=_outcome(conditions),
            deleted="deletionTimestamp" in meta,
        )

    def member(self, pod: Json) -> Member | None:
        controller = controller_of(pod)
        if (controller.get("apiVersion"), controller.get("kind")) != ("batch/v1", "Job"):
            return None
        return Member(controller["uid"], index=number(annotations_of(pod).get(keys.COMPLETION_INDEX)))

    async def resume(self, api: Api, owner: Owner, attempt: int) -> Json:
        return await self._patch(api, owner, {marks.ATTEMPT: str(attempt)}, suspend=False)

    async def suspend(self, api: Api, owner: Owner, action: Suspend) -> Json:
        annotations = {marks.ATTEMPT: None, marks.CANCELLED: "true" if action.for_good else None}
        return await self._patch(api, owner, annotations, suspend=True)

    async def _patch(self, api: Api, owner: Owner, annotations: Json, *, suspend: bool) -> Json:
        job = owner.subject
        # With the UID in it, the patch fails on a newer Job of the same name.
        patch = {"metadata": {"uid": job.uid, "annotations": annotations}, "spec": {"suspend": suspend}}
        return await api.patch(self.resource.path(job.namespace, job.name), patch)


def _template_labels(job: Json) -> dict[str, str]:
    return job["spec"]["template"].get("metadata", {}).get("labels") or {}


def _is_queued(job: Json) -> bool:
    labels = _template_labels(job) | job["metadata"].get("labels", {})
    return (
        any(key in labels for key in keys.QUEUE_LABELS)
        and job["spec"].get("managedBy", JOB_CONTROLLER) == JOB_CONTROLLER
        and controller_of(job).get("kind") != "JobSet"
    )


def _with_scheduler_checked(spec: WorkloadSpec, job: Json) -> WorkloadSpec:
    scheduler = job["spec"]["template"]["spec"].get("schedulerName")
    if scheduler == marks.SCHEDULER or keys.MANAGED in _template_labels(job):
        return spec
    # Another scheduler would bind its pods, wherever it liked.
    unsupported = dict.fromkeys((*spec.unsupported, "spec.template.spec.schedulerName"))
    return replace(spec, unsupported=tuple(unsupported))


def _demand(spec: Json, status: Json) -> Demand:
    parallelism, completions = spec.get("parallelism", 1), spec.get("completions")
    if spec.get("completionMode") == "Indexed":
        done = _ranges(status.get("completedIndexes")) + _ranges(status.get("failedIndexes"))
        left = spec["completions"] - sum(last - first + 1 for first, last in done)
        pinned = spec["completions"] <= parallelism
        return Demand(min(parallelism, left), pinned, done if pinned else ())
    uncounted = status.get("uncountedTerminatedPods", {}).get("succeeded", ())
    succeeded = status.get("succeeded", 0) + len(uncounted)
    if completions is None:
        return Demand(None if succeeded else parallelism)
    return Demand(min(parallelism, completions - succeeded))


def _ranges(indexes: str | None) -> tuple[tuple[int, int], ...]:
    """Reads a list such as "1,3-5"."""
    spans = (part.split("-") for part in (indexes or "").split(",") if part)
    return tuple((int(span[0]), int(span[-1])) for span in spans)


def _outcome(conditions: dict[str, Json]) -> Outcome | None:
    for name, succeeded in _ENDINGS.items():
        if ending := conditions.get(name):
            return Outcome(succeeded, ending.get("message", ""), time_ms(ending.get("lastTransitionTime")))
    return None
