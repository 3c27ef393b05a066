"""Reads Jobs and JobSets."""

from dataclasses import replace as with_fields

from moorage.manifests import keys
from moorage.manifests.parsing.fields import Field, Reading
from moorage.manifests.sizes import Sizing
from moorage.manifests.templates import Template, made_exclusive, template_from
from moorage.manifests.topology import constraint_keys, within_one_domain
from moorage.manifests.workloads import workload_from
from moorage.model.fleet import Slice
from moorage.model.value import replace
from moorage.model.workload import WorkloadSpec

_SIZING = Sizing("main", resizable=True, partial_admission=True)


def gang_size(spec: Field) -> tuple[int, Field]:
    """How many of a Job's pods run at once, and the field that decides it."""
    spec["completionMode"].choice("Indexed", "NonIndexed")
    parallelism = spec["parallelism"].integer(1)
    completions = spec["completions"].integer(parallelism)
    return (completions, spec["completions"]) if completions < parallelism else (parallelism, spec["parallelism"])


def _constrained(template: Template, job_spec: Field, job_size: int) -> Template:
    """Keeps each Job's pods in one domain, if it asks for that. The Jobs of one pod set are slices of it."""
    constraints, pod_set = job_spec["scheduling"]["schedulingConstraints"], template.pod_set
    if not (levels := constraint_keys(constraints)):
        return template
    asked = pod_set.topology
    if job_size == pod_set.count:
        topology = within_one_domain(asked, levels)
    elif len(levels) == 1 and not (asked.slices or asked.group):
        topology = replace(asked, slices=(Slice(levels[0], job_size),))
    else:
        topology = None
    if topology is None:
        return with_fields(template, unsupported=(constraints["topology"],))
    return with_fields(template, pod_set=replace(pod_set, topology=topology))


def job_template(spec: Field, name: str) -> Template:
    labels = {keys.JOB_NAME: name, keys.LEGACY_JOB_NAME: name}
    size, origin = gang_size(spec)
    return _constrained(template_from(spec["template"].required(), "main", size, origin, labels), spec, size)


def job_from(root: Field) -> Reading[WorkloadSpec]:
    spec, follows = root["spec"].required(), root["metadata"]["annotations"][keys.COMPLETIONS_EQUAL]
    reading = workload_from(root, "Job", [job_template(spec, root["metadata"]["name"].text())], sizing=_SIZING)
    if reading.value.partial_admission and follows.is_true():
        is_equal = spec["completions"].integer(0) == spec["parallelism"].integer(1)
        if not (is_equal and spec["completionMode"].text() == "Indexed"):
            raise follows.error("needs an Indexed Job whose completions equal its parallelism.")
    return reading


def exclusive_level(jobset: Field, replicated_job: Field) -> Field:
    """The annotation that gives each of its Jobs a domain to itself. It is absent if node selectors do that."""
    holders = [each["metadata"]["annotations"] for each in (replicated_job["template"], jobset)]
    levels = [each[keys.EXCLUSIVE_TOPOLOGY] for each in holders if each[keys.EXCLUSIVE_TOPOLOGY].given]
    by_selector = any(each[keys.EXCLUSIVE_BY_SELECTOR].given for each in holders)
    return levels[0] if levels and not by_selector else Field(None)


def starts_late(jobset: Field, replicated_job: Field) -> bool:
    """Whether its Jobs are made only once others run."""
    in_order = jobset["spec"]["startupPolicy"]["startupPolicyOrder"].text() == "InOrder"
    is_first = replicated_job["name"].value == replicated_jobs(jobset)[0]["name"].value
    return bool(replicated_job["dependsOn"].value) or (in_order and not is_first)


def replicated_jobs(jobset: Field) -> list[Field]:
    """Those that have replicas."""
    listed = jobset["spec"]["replicatedJobs"]
    if jobs := [job for job in listed.required().items() if job["replicas"].integer(1)]:
        return jobs
    raise listed.error("has no replicas. A workload needs at least one pod.")


def replicated_job_template(jobset: Field, field: Field) -> Template:
    spec, name = field["template"]["spec"].required(), field["name"].required().text()
    size, origin = gang_size(spec)
    labels = {keys.JOBSET_NAME: jobset["metadata"]["name"].text(), keys.REPLICATED_JOB: name}
    count = size * field["replicas"].integer(1)
    template = template_from(spec["template"].required(), name, count, origin, labels, slice_size=size)
    return made_exclusive(_constrained(template, spec, size), exclusive_level(jobset, field), size)


def jobset_from(root: Field) -> Reading[WorkloadSpec]:
    """One pod set for each replicated Job, ranked by replica and then by completion index."""
    jobs = replicated_jobs(root)
    templates = [replicated_job_template(root, job) for job in jobs]
    if (of_the_set := root["spec"]["scheduling"]).value:
        templates[0] = with_fields(templates[0], unsupported=(*templates[0].unsupported, of_the_set))
    return workload_from(root, "JobSet", templates, between=[job["template"] for job in jobs])
