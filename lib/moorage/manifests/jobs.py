"""Reads Jobs and JobSets."""

from moorage.manifests import keys
from moorage.manifests.fields import Field, Reading
from moorage.manifests.templates import Template, template_from
from moorage.manifests.workloads import workload_from
from moorage.model.workload import WorkloadSpec


def gang_size(spec: Field) -> tuple[int, Field]:
    """How many of a Job's pods run at once, and the field that decides it."""
    spec["completionMode"].choice("Indexed", "NonIndexed")
    parallelism = spec["parallelism"].integer(1)
    completions = spec["completions"].integer(parallelism)
    return (completions, spec["completions"]) if completions < parallelism else (parallelism, spec["parallelism"])


def job_from(root: Field) -> Reading[WorkloadSpec]:
    spec, name = root["spec"].required(), root["metadata"]["name"].text()
    labels = {keys.JOB_NAME: name, keys.LEGACY_JOB_NAME: name}
    return workload_from(root, "Job", [template_from(spec["template"].required(), "main", *gang_size(spec), labels)])


def _replicated_job(field: Field, jobset: str) -> Template:
    spec, name = field["template"]["spec"].required(), field["name"].required().text()
    size, origin = gang_size(spec)
    labels = {keys.JOBSET_NAME: jobset, keys.REPLICATED_JOB: name}
    count = size * field["replicas"].integer(1)
    return template_from(spec["template"].required(), name, count, origin, labels, slice_size=size)


def jobset_from(root: Field) -> Reading[WorkloadSpec]:
    """One pod set for each replicated Job, ranked by replica and then by completion index."""
    listed = root["spec"]["replicatedJobs"]
    jobs = [job for job in listed.required().items() if job["replicas"].integer(1)]
    if not jobs:
        raise listed.error("has no replicas. A workload needs at least one pod.")
    templates = [_replicated_job(job, root["metadata"]["name"].text()) for job in jobs]
    return workload_from(root, "JobSet", templates, between=[job["template"] for job in jobs])
