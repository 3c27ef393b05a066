"""JobSets. Each replicated Job is a pod set, and each of its Jobs a replica group."""

from moorage.manifests import keys
from moorage.manifests.jobs import exclusive_level, jobset_from, starts_late
from moorage.manifests.parsing.fields import Field, Reading
from moorage.model.value import replace
from moorage.model.workload import WorkloadSpec
from moorage_k8s.client.api import Resource
from moorage_k8s.client.metadata import Json
from moorage_k8s.core.model.job_objects import JobObject, ReplicaGroup
from moorage_k8s.kinds import cel, failure_policy
from moorage_k8s.kinds.cel import LABELS
from moorage_k8s.kinds.integration import SuspendableIntegration, names_a_queue
from moorage_k8s.kinds.job import demand_of, size_of
from moorage_k8s.kinds.pod_json import Metadata, OwnerReference


def _replicated(jobset: Json) -> list[Json]:
    return [each for each in jobset["spec"].get("replicatedJobs", ()) if each.get("replicas", 1)]


class JobSetIntegration(SuspendableIntegration):
    resource = Resource("jobset.x-k8s.io", ("v1alpha2",), "jobsets", "JobSet", optional=True)
    pod_owner = "Job"
    managed_by = "jobset.sigs.k8s.io/jobset-controller"
    name_labels = (keys.JOBSET_NAME,)
    pod_set_label = keys.REPLICATED_JOB
    child_index_label = keys.JOBSET_INDEX_IN_SET
    endings = (("Completed", True), ("Failed", False))

    def is_queued(self, item: Json) -> bool:
        jobs = (each["template"] for each in _replicated(item))
        return self.runs_here(item) and names_a_queue(item, *jobs, *self.templates(item))

    def workload(self, root: Field) -> Reading[WorkloadSpec]:
        return jobset_from(root)

    def templates(self, item: Json) -> list[Json]:
        return [each["template"]["spec"]["template"] for each in _replicated(item)]

    def pod_sets(self, item: Json) -> list[tuple[str, int, Json]]:
        listed = item["spec"]["replicatedJobs"]
        jobs = ((each["name"], each.get("replicas", 1), each["template"]["spec"]) for each in listed)
        return [(name, replicas * size_of(job), job["template"]) for name, replicas, job in jobs]

    def with_state(self, item: Json, obj: JobObject) -> JobObject:
        spec, jobs = item["spec"], _replicated(item)
        restartable = any(spec.get("failurePolicy", {}).get(field) for field in ("maxRestarts", "rules"))
        groups: list[ReplicaGroup] = []
        for job in jobs if obj.spec else ():
            size, demand = size_of(job["template"]["spec"]), demand_of(job["template"]["spec"], {})
            late = starts_late(Field(item), Field(job))
            # JobSet lets the other pods of an exclusive Job be created only once the first has a node.
            follows_from = 1 if exclusive_level(Field(item), Field(job)).given else None
            group = ReplicaGroup(job["name"], 0, size, demand, {}, late, restartable, follows_from)
            groups += (replace(group, first=first) for first in range(0, size * job.get("replicas", 1), size))
        state = self.suspend_state(item, [job["template"]["spec"] for job in jobs])
        return replace(obj, replica_groups=tuple(groups), suspend_state=state, outcome=self.outcome(item))

    def controller_key_of(self, pod: Metadata, controller: OwnerReference) -> None:
        """Its pods are found under its Jobs."""

    def cel_runs_here(self) -> str:
        return f"has(object.spec) && {super().cel_runs_here()}"

    def cel_templates(self) -> str:
        complete = "job.template.?spec.?template.?spec.hasValue()"
        return f"{_cel_jobs('object')}.map(job, {complete}, job.template.spec.template)"

    def cel_queued(self, holder: str) -> str:
        return cel.any_names_a_queue(self.cel_label_maps(holder))

    def cel_label_maps(self, holder: str) -> str:
        inner = cel.all_of("job.template.?spec.?template", LABELS)
        return f"([{cel.all_of(holder, LABELS)}] + {_cel_jobs(holder)}.map(job, {inner}))"

    def cel_prepare(self, *, is_update: bool) -> str:
        template, template_open = "job.template.spec.template", "true"
        edits = list(failure_policy.on_create("job.template"))
        # A second `kubectl apply` replaces the whole list, and JobSet refuses changes to most of it.
        if is_update:
            before = f"{_cel_jobs('oldObject')}.exists(was, was.name == job.name && "
            labelled = cel.has("was.template.?spec.?template", LABELS, keys.MANAGED)
            template_open = f"({self.cel_suspended('oldObject')} || {before}{labelled}))"
            was = f"{_cel_jobs('oldObject')}.filter(was, was.name == job.name)[0].template"
            existed = f"{before}has(was.template.spec))"
            restored = failure_policy.on_update("job.template", was)
            edits = [(f"{existed} && {due}", path, value) for due, path, value in restored]
        label = cel.pointer("spec.template", "metadata", LABELS, keys.MANAGED)
        return cel.joined(
            _in_each_job(f"{template_open} && !has({template}.metadata)", "'/template/metadata'", "{}"),
            _in_each_job(
                f"{template_open} && !{template}.?metadata.?labels.hasValue()", "'/template/metadata/labels'", "{}"
            ),
            _in_each_job(template_open, label, cel.BY_PARENT),
            *(_in_each_job(due, f"'{path}'", value) for due, path, value in edits),
        )


def _cel_jobs(jobset: str) -> str:
    return f"{jobset}.spec.?replicatedJobs.orValue([])"


def _in_each_job(condition: str, path: str, value: str) -> str:
    """Sets a value inside the spec of each replicated Job, `job`, that meets the condition."""
    index = f"string({_cel_jobs('object')}.map(each, string(each.name)).indexOf(string(job.name)))"
    operation = cel.operation(f"'/spec/replicatedJobs/' + {index} + '/template/spec' + {path}", value)
    chosen = f"{_cel_jobs('object')}.filter(job, job.template.?spec.?template.hasValue() && {condition})"
    return f"{chosen}.map(job, {operation})"
