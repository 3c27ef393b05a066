"""JobSets. Each replicated Job is a pod set, and each of its Jobs a squad."""

from moorage.manifests.jobs import jobset_from
from moorage.manifests.parsing.fields import Field, Reading
from moorage.model.value import replace
from moorage.model.workload import WorkloadSpec
from moorage_k8s.client.api import Resource
from moorage_k8s.client.metadata import Json, names_a_queue, outcome_of, switch_of
from moorage_k8s.core.model.job_objects import Part, Squad
from moorage_k8s.integrations.integration import Kind
from moorage_k8s.integrations.job import demand_of, size_of

JOBSET_CONTROLLER = "jobset.sigs.k8s.io/jobset-controller"
_ENDINGS = {"Completed": True, "Failed": False}


def _replicated(jobset: Json) -> list[Json]:
    return [each for each in jobset["spec"].get("replicatedJobs", ()) if each.get("replicas", 1)]


class JobSetKind(Kind):
    resource = Resource("jobset.x-k8s.io", ("v1alpha2",), "jobsets", "JobSet", optional=True)

    def is_queued(self, item: Json) -> bool:
        jobs = (each["template"] for each in _replicated(item))
        runs_here = item["spec"].get("managedBy", JOBSET_CONTROLLER) == JOBSET_CONTROLLER
        return runs_here and names_a_queue(item, *jobs, *self.templates(item))

    def workload(self, root: Field) -> Reading[WorkloadSpec]:
        return jobset_from(root)

    def templates(self, item: Json) -> list[Json]:
        return [each["template"]["spec"]["template"] for each in _replicated(item)]

    def with_state(self, item: Json, part: Part) -> Part:
        spec, jobs = item["spec"], _replicated(item)
        in_order = spec.get("startupPolicy", {}).get("startupPolicyOrder") == "InOrder"
        restartable = any(spec.get("failurePolicy", {}).get(field) for field in ("maxRestarts", "rules"))
        squads: list[Squad] = []
        for number, job in enumerate(jobs if part.spec else ()):
            size, demand = size_of(job["template"]["spec"]), demand_of(job["template"]["spec"], {})
            gradual = bool(job.get("dependsOn") or (in_order and number))
            firsts = range(0, size * job.get("replicas", 1), size)
            squads += (Squad(job["name"], first, size, demand, {}, gradual, restartable) for first in firsts)
        switch = switch_of(item, [job["template"]["spec"] for job in jobs])
        return replace(part, squads=tuple(squads), switch=switch, outcome=outcome_of(item, _ENDINGS))
