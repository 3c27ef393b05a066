"""Reads one group of a LeaderWorkerSet."""

from dataclasses import replace as with_fields

from moorage.manifests import keys
from moorage.manifests.parsing.fields import Field, Reading
from moorage.manifests.templates import Template, made_exclusive, template_from
from moorage.manifests.topology import sharing_domains
from moorage.manifests.workloads import workload_from
from moorage.model.value import replace
from moorage.model.workload import WorkloadSpec

KIND = "LeaderWorkerSet"


def _templates(root: Field) -> list[Template]:
    group = root["spec"]["leaderWorkerTemplate"].required()
    size, subgroup_size = group["size"].integer(1, least=1), group["subGroupPolicy"]["subGroupSize"].integer()
    leader, worker = group["leaderTemplate"], group["workerTemplate"].required()
    labels = {keys.LWS_NAME: root["metadata"]["name"].text()}
    # Where only the workers divide into subgroups, the leader is an extra pod.
    is_extra = subgroup_size > 1 and size % subgroup_size
    if not (leader.given or is_extra):
        return [template_from(worker, "main", size, group["size"], labels, subgroup_size)]
    first = template_from(leader if leader.given else worker, "leader", 1, group["size"], labels, 1)
    if size == 1:
        return [first]
    return [first, template_from(worker, "worker", size - 1, group["size"], labels, subgroup_size)]


def _with_exclusive_subgroups(root: Field, templates: list[Template]) -> list[Template]:
    """A leader that is a pod set of its own cannot be kept with the first subgroup of workers."""
    level = root["metadata"]["annotations"][keys.LWS_SUBGROUP_EXCLUSIVE]
    policy = root["spec"]["leaderWorkerTemplate"]["subGroupPolicy"]
    if not (level.text() and policy.given):
        return templates
    *leader, workers = templates
    if leader and policy["subGroupPolicyType"].text() != "LeaderExcluded":
        if replace(leader[0].pod_set, name="", count=0) != replace(workers.pod_set, name="", count=0):
            return [*leader, with_fields(workers, unsupported=(level,))]
        leader, workers = [], with_fields(workers, pod_set=replace(workers.pod_set, count=workers.pod_set.count + 1))
    size = policy["subGroupSize"].required().integer(least=1)
    if workers.pod_set.count % size:
        return [*leader, with_fields(workers, unsupported=(level,))]
    return [*leader, made_exclusive(workers, level, size)]


def group_templates(root: Field) -> list[Template]:
    """The leader is the first pod of the first of these."""
    level = root["metadata"]["annotations"][keys.LWS_EXCLUSIVE]
    templates = _with_exclusive_subgroups(root, _templates(root))
    templates = [made_exclusive(each, level, each.pod_set.count) for each in templates]
    if not level.text() or len(templates) == 1:
        return templates
    shared = sharing_domains([each.pod_set for each in templates])
    apart = () if all(each.topology.group for each in shared) else (level,)
    pairs = zip(templates, shared, strict=True)
    return [with_fields(each, pod_set=own, unsupported=each.unsupported + apart) for each, own in pairs]


def leader_worker_set_from(root: Field) -> Reading[WorkloadSpec]:
    return workload_from(root, KIND, group_templates(root))


def one_group_from(root: Field) -> Reading[WorkloadSpec]:
    """For a file, which has no controller to make the groups."""
    reading, replicas = leader_worker_set_from(root), root["spec"]["replicas"]
    note = replicas.warning("count as one here. In a cluster each group is a workload.")
    return with_fields(reading, warnings=(*reading.warnings, note)) if replicas.integer(1) > 1 else reading
