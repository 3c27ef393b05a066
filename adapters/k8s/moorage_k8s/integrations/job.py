"""batch/v1 Jobs."""

from moorage.manifests import keys
from moorage.manifests.jobs import job_from
from moorage.manifests.parsing.fields import Field, Reading
from moorage.model.value import replace
from moorage.model.workload import WorkloadSpec
from moorage_k8s.client.api import JOBS
from moorage_k8s.client.metadata import Json, controller_of, labels_of, names_a_queue, number, outcome_of, switch_of
from moorage_k8s.core.model.job_objects import Demand, Membership, Part, Squad
from moorage_k8s.integrations.integration import Kind
from moorage_k8s.integrations.pod_json import Metadata, Owner

JOB_CONTROLLER = "kubernetes.io/job-controller"
_JOB_INDEX = "jobset.sigs.k8s.io/job-index"
# The last two come first, while the Job's remaining pods are being removed.
_ENDINGS = {"Complete": True, "Failed": False, "SuccessCriteriaMet": True, "FailureTarget": False}


def _jobset_of(job: Json) -> str:
    controller = controller_of(job)
    return str(controller["uid"]) if controller.get("kind") == "JobSet" else ""


class JobKind(Kind):
    resource = JOBS

    def is_queued(self, item: Json) -> bool:
        runs_here = item["spec"].get("managedBy", JOB_CONTROLLER) == JOB_CONTROLLER
        return runs_here and bool(_jobset_of(item) or names_a_queue(item, item["spec"]["template"]))

    def workload(self, root: Field) -> Reading[WorkloadSpec] | None:
        return None if _jobset_of(root.value) else job_from(root)

    def templates(self, item: Json) -> list[Json]:
        return [item["spec"]["template"]]

    def membership(self, root: Field, templates: list[Json]) -> Membership | None:
        return None if _jobset_of(root.value) else super().membership(root, templates)

    def with_state(self, item: Json, part: Part) -> Part:
        spec, parent, labels = item["spec"], _jobset_of(item), labels_of(item)
        squad = Squad("main", 0, size_of(spec), demand_of(spec, item.get("status", {})), {part.key: None})
        if parent:
            squad = replace(
                squad, pod_set=labels.get(keys.REPLICATED_JOB, ""), first=number(labels.get(_JOB_INDEX)) or 0
            )
        switch = switch_of(item, [spec])
        return replace(part, squads=(squad,), parent=parent, switch=switch, outcome=outcome_of(item, _ENDINGS))

    def home_of(self, pod: Metadata, controller: Owner) -> tuple[str, int | None] | None:
        if (controller.api_version, controller.kind) != ("batch/v1", "Job"):
            return None
        by_itself = pod.labels.get(keys.MANAGED) == keys.BY_ITSELF
        return None if by_itself else (controller.uid, number(pod.annotations.get(keys.COMPLETION_INDEX)))


def size_of(spec: Json) -> int:
    parallelism, completions = spec.get("parallelism", 1), spec.get("completions")
    return int(parallelism if completions is None else min(parallelism, completions))


def demand_of(spec: Json, status: Json) -> Demand:
    parallelism, completions = spec.get("parallelism", 1), spec.get("completions")
    if spec.get("completionMode") == "Indexed" and completions is not None:
        done = _ranges(status.get("completedIndexes")) + _ranges(status.get("failedIndexes"))
        left = completions - sum(last - first + 1 for first, last in done)
        pinned = completions <= parallelism
        return Demand(min(parallelism, left), pinned, done if pinned else (), independent=not pinned)
    uncounted = status.get("uncountedTerminatedPods", {}).get("succeeded", ())
    succeeded = status.get("succeeded", 0) + len(uncounted)
    if completions is None:
        return Demand(None if succeeded else parallelism)
    return Demand(min(parallelism, completions - succeeded), independent=completions > parallelism)


def _ranges(indexes: str | None) -> tuple[tuple[int, int], ...]:
    """Reads a list such as "1,3-5"."""
    spans = (part.split("-") for part in (indexes or "").split(",") if part)
    return tuple((int(span[0]), int(span[-1])) for span in spans)
