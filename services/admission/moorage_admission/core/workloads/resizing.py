"""Lets an attempt grow on the nodes that it has: for a sidecar that its pods were given, or a pod's own resize."""

from collections import Counter

from moorage.model.fleet import PodSet, Ranks, TopologyRequest
from moorage.model.placement import GangRequest, Plan
from moorage.model.quantities import shown
from moorage.model.value import Resources, replace
from moorage.model.workload import Assignment, StopCause, Workload, WorkloadSpec, WorkloadState
from moorage.store import quota
from moorage.store.transitions import changed
from moorage_admission.core.cluster.allocations import flavored, held_by, under_quota, with_assignment
from moorage_admission.core.plan_checks.plan_check import violation_in
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import evictions, lifecycle


def _with_flavors_for(state: State, workload: Workload, pod_sets: tuple[PodSet, ...]) -> Workload | None:
    """The workload with a flavor for each resource of these pod sets, if its queue has one that its nodes belong to."""
    status = workload.status

    def keeps(old: Assignment, new: Assignment) -> bool:
        nodes = filter(None, map(state.fleet.nodes.get, set(old.nodes)))
        in_flavor = all(new.node_labels.items() <= node.labels.items() for node in nodes)
        return in_flavor and old.flavors.items() <= new.flavors.items()

    for queue, _, option in state.classifier.options(replace(workload.spec, pod_sets=pod_sets)):
        pairs = list(zip(status.assignments, option.assignments, strict=True))
        if queue.name == status.queue and all(keeps(old, new) for old, new in pairs):
            return changed(workload, assignments=tuple(replace(old, flavors=new.flavors) for old, new in pairs))
    return None


def _has_quota(state: State, before: Workload, after: Workload) -> bool:
    account = state.usage.accounts.get(before.spec.uid)
    if account is None:
        return True
    more = Counter(under_quota(held_by(after))) - Counter(held_by(before))
    return not any(quota.shortages(account.quota_queue, more))


def _has_room(state: State, workload: Workload) -> bool:
    pod_sets, ranks = [], []
    for pod_set, assignment in zip(workload.spec.pod_sets, workload.status.assignments, strict=True):
        nodes = tuple(filter(None, assignment.nodes))
        # The ranks stay where they are, so their topology needs no second check.
        pod_sets.append(replace(flavored(pod_set, assignment), count=len(nodes), topology=TopologyRequest()))
        ranks.append(Ranks(nodes))
    gang = GangRequest(tuple(pod_sets), workload.status.levels)
    with state.fleet.without([workload.spec.uid]):
        return violation_in(Plan(tuple(ranks)), gang, state.fleet) is None


def _outline(spec: WorkloadSpec) -> list[tuple[str, int, TopologyRequest]]:
    return [(each.name, each.count, each.topology) for each in spec.pod_sets]


def grow_in_place(state: State, workload: Workload, spec: WorkloadSpec) -> bool:
    """Gives the attempt the larger pods of `spec` if its nodes and its quota allow, and says whether it did."""
    old, running = workload.spec, workload.status.state in (WorkloadState.ADMITTED, WorkloadState.RUNNING)
    if not running or spec.injected == old.injected or _outline(spec) != _outline(old):
        return False
    flavored_workload = _with_flavors_for(state, workload, spec.pod_sets)
    if flavored_workload is None:
        return False
    grown = changed(replace(flavored_workload, spec=spec), next_spec=None)
    if not (_has_quota(state, workload, grown) and _has_room(state, grown)):
        return False
    state.log(workload, "RESIZED", message="Its pods are larger than their template, and it has grown where it is.")
    lifecycle.recharge(state, grown, state.now_ms)
    return True


def charge_resized(state: State, workload: Workload, index: int, resized: Resources, seen_growing: bool) -> None:
    """The pods have grown already, and their source counts that against their nodes. Quota is left to count here.

    Pods that were merely found to be larger, as adopted ones with sidecars are, run on whatever the quota.
    """
    resized = {resource: amount for resource, amount in resized.items() if amount}
    if resized == workload.status.assignments[index].resized:
        return
    pod_sets = list(workload.spec.pod_sets)
    # A pod can gain a resource that its template did not ask for, and that has no flavor yet.
    pod_sets[index] = replace(pod_sets[index], requests=pod_sets[index].requests | resized)
    after = _with_flavors_for(state, workload, tuple(pod_sets)) or workload
    after = with_assignment(after, index, replace(after.status.assignments[index], resized=resized))
    allowed = _has_quota(state, workload, after)
    growth = ", ".join(f"{shown(amount, resource)} {resource}" for resource, amount in sorted(resized.items()))
    state.log(workload, "RESIZED", message=f"Its pods have grown by {growth}." if growth else "Its pods have shrunk.")
    lifecycle.recharge(state, after, state.now_ms)
    if seen_growing and not allowed:
        message = f"Its pods grew by {growth}, for which {workload.status.quota_queue} has no quota."
        evictions.stop(state, state.workloads[workload.spec.uid], StopCause.CHANGED, message)
