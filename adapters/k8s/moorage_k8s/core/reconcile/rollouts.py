"""A group of a LeaderWorkerSet keeps the pod sets that it was admitted with for as long as its leader pod runs.

So an edit changes the groups one at a time, in the order in which their controller replaces them.
"""

import dataclasses
from collections.abc import Sequence

from moorage.manifests import keys
from moorage.model.fleet import PodSet
from moorage.model.validation import MAX_PODS
from moorage.model.value import replace
from moorage.model.workload import WorkloadSpec
from moorage_k8s.core.model.job_objects import LEADER_WORKER_SET, Demand, ReplicaGroup, Template, is_as_admitted
from moorage_k8s.core.reconcile.inputs import ReconcileInput

_AWAITS_LEADER = "It waits for its leader pod to be created."


def leader_key(group_key: str) -> str:
    return f"{group_key}/leader"


def workers_key(group_key: str) -> str:
    return f"{group_key}/workers"


def replica_groups_of(key: str, pod_sets: Sequence[PodSet], *, workers_follow: bool) -> tuple[ReplicaGroup, ...]:
    """The leader is the first rank of the first pod set, and the workers are all the others."""
    leader = ReplicaGroup(pod_sets[0].name, 0, 1, Demand(1), {leader_key(key): 0})
    count = sum(each.count for each in pod_sets) - 1
    workers = ReplicaGroup(
        pod_set=pod_sets[-1].name,
        first=pod_sets[-1].count - count,
        size=count,
        demand=Demand(count, pinned=True),
        controller_keys={workers_key(key): None},
        follows_from=0 if workers_follow else None,
        index_labels=((keys.LWS_WORKER_INDEX, 1),),
        first_index=1,
    )
    return (leader, workers) if count else (leader,)


def _is_a_group(inputs: ReconcileInput) -> bool:
    return bool(inputs.owner and inputs.owner.spec and inputs.owner.spec.kind == LEADER_WORKER_SET)


def _leader_runs(inputs: ReconcileInput) -> bool:
    ranks = (pod.assignment for pod in inputs.occupants() if pod.assigned_in(inputs.status.attempt))
    return inputs.status.state.holds_nodes and any(each and (each.pod_set, each.rank) == (0, 0) for each in ranks)


def is_between_leaders(inputs: ReconcileInput) -> bool:
    return _is_a_group(inputs) and not _leader_runs(inputs)


def is_reshaped(inputs: ReconcileInput, spec: WorkloadSpec) -> bool:
    """Whether its new pods must wait until admission has seen this spec."""
    return bool(is_between_leaders(inputs) and inputs.workload and inputs.workload.spec.pod_sets != spec.pod_sets)


def _with_size(pod_sets: tuple[PodSet, ...], size: int) -> tuple[PodSet, ...]:
    """A group that has yet to be rolled is made in the size of its leader's revision."""
    *leader, workers = pod_sets
    return (*leader, replace(workers, count=size - len(leader))) if size > len(leader) else tuple(leader)


def as_its_leader_has_it(inputs: ReconcileInput) -> ReconcileInput:
    owner, workload = inputs.owner, inputs.workload
    if not (_is_a_group(inputs) and owner and owner.spec):
        return inputs
    key = owner.objects[0].key
    if (
        workload
        and _leader_runs(inputs)
        and not (is_as_admitted(owner, workload) and owner.spec.pods == workload.spec.pods)
    ):
        pod_sets = workload.spec.pod_sets
        groups = replica_groups_of(key, pod_sets, workers_follow=True)
        spec, templates = replace(owner.spec, pod_sets=pod_sets), (Template(),) * len(pod_sets)
        return dataclasses.replace(inputs, owner=replace(owner, spec=spec, templates=templates, replica_groups=groups))
    leaders = [pod for pod in inputs.pods if pod.controller_key == leader_key(key)]
    size = next((pod.group_size for pod in leaders if pod.waiting), 0)
    if size and size != owner.spec.pods and size <= MAX_PODS:
        pod_sets = _with_size(owner.spec.pod_sets, size)
        groups, templates = replica_groups_of(key, pod_sets, workers_follow=True), owner.templates[: len(pod_sets)]
        spec = replace(owner.spec, pod_sets=pod_sets)
        return dataclasses.replace(inputs, owner=replace(owner, spec=spec, templates=templates, replica_groups=groups))
    if inputs.status.state.holds_nodes or leaders:
        return inputs
    return dataclasses.replace(inputs, owner=replace(owner, spec=replace(owner.spec, awaits=_AWAITS_LEADER)))
