"""The roles of a Job or a JobSet that another kind wraps."""

from collections.abc import Iterator
from functools import partial

from moorage.manifests import jobs, keys
from moorage.manifests.kinds.roles import Role, opened
from moorage.manifests.parsing.fields import Field


def job_role(root: Field) -> Role:
    spec = root["spec"].required()
    count, origin = jobs.gang_size(spec)
    open_template = partial(opened, steps=("spec", "template"))
    return Role("main", count, origin, spec["template"], open_template, rank=((keys.COMPLETION_INDEX, 1),))


def jobset_roles(root: Field) -> Iterator[Role]:
    for job in root["spec"]["replicatedJobs"].required().items():
        spec, replicas = job["template"]["spec"], job["replicas"].integer(1)
        size, origin = jobs.gang_size(spec)
        # Most pods of an exclusive Job are made only once its first one is bound.
        late = bool(replicas) and (jobs.starts_late(root, job) or jobs.exclusive_level(root, job).given)
        yield Role(
            name=job["name"].required().text(),
            count=size * replicas,
            origin=origin,
            template=spec["template"],
            open_template=partial(opened, steps=spec["template"].steps[len(root.steps) :]),
            late=late,
            rank=((keys.JOBSET_INDEX_IN_SET, size), (keys.COMPLETION_INDEX, 1)),
            read=jobs.replicated_job_template(root, job) if size * replicas else None,
        )
