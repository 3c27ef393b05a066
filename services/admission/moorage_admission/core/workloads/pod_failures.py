"""Takes in the failures of a workload's pods, and keeps its next pods off the nodes that may be to blame."""

from collections.abc import Sequence

from moorage.model.admission import Observation, ObservationKind
from moorage.model.fleet import Node, PodSet
from moorage.model.matching import suits
from moorage.model.placement import GangRequest, Plan
from moorage.model.value import replace
from moorage.model.workload import FailedNode, StopCause, Workload, WorkloadState
from moorage.store.transitions import changed
from moorage_admission.core.cluster.allocations import flavored
from moorage_admission.core.state.node_health import submitter_of
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import lifecycle, quarantine

_MINUTE_MS = 60_000
# How long a workload keeps off a node after its first, second and later rejections there. The first may be a race
# with a DaemonSet's pod or with a device plugin's restart, which is soon over.
_AFTER_REJECTIONS_MS = (_MINUTE_MS, 10 * _MINUTE_MS, 60 * _MINUTE_MS)
_AFTER_CRASH_MS = 10 * _MINUTE_MS
_REMEMBERED_MS = 180 * _MINUTE_MS
# A workload that has crashed on this many nodes is not moved again.
_MOST_CRASH_SITES = 3
_KEPT_CRASH_SITES = 16
# A gang that this many more nodes have rejected than it needs is itself the likely cause.
_MOST_SPARE_REJECTIONS = 10


def _pod_sets_on(workload: Workload, name: str) -> list[PodSet]:
    pairs = zip(workload.spec.pod_sets, workload.status.assignments, strict=True)
    return [flavored(pod_set, assignment) for pod_set, assignment in pairs if name in assignment.nodes]


def _pods_that_fit(pod_set: PodSet, node: Node) -> int:
    return min(node.capacity(resource) // amount for resource, amount in pod_set.footprint().items())


def _could_run_without(state: State, pod_set: PodSet, name: str) -> bool:
    """Whether the other nodes would hold the pod set, if they were empty."""
    pods = 0
    for node in state.fleet.nodes.values():
        if node.name != name and state.fleet.takes_pods(node.name) and suits(pod_set, node):
            pods += _pods_that_fit(pod_set, node)
            if pods >= pod_set.count:
                return True
    return False


def requeue_if_on_closed_nodes(state: State, workload: Workload, gang: GangRequest, plan: Plan) -> bool:
    """Files a waiting workload again if its plan uses a node that is closed to its submitter. Says whether it did.

    Telling each workload only now spares a write for all of a submitter's backlog whenever a node closes.
    """
    closed = state.health.closed_to(submitter_of(workload.spec))
    if not closed:
        return False
    entries = {each.node: each for each in workload.status.failed_nodes}
    pairs = zip(gang.pod_sets, plan.ranks, strict=False)
    used = {
        name
        for pods, ranks in pairs
        for name in closed.keys() & set(ranks.nodes)
        if _could_run_without(state, pods, name)
    }
    for name in sorted(used):
        entries[name] = replace(entries.get(name, FailedNode(name)), avoid_until_ms=closed[name], may_return=False)
    if used:
        state.put(changed(workload, failed_nodes=tuple(entries.values())))
    return bool(used)


def _after_crash(state: State, workload: Workload, entry: FailedNode, other_sites: int) -> FailedNode:
    """A rank moves to idle GPUs if there are any. A workload waits for them only once the node is the likely cause."""
    pod_sets, until_ms = _pod_sets_on(workload, entry.node), state.now_ms + _AFTER_CRASH_MS
    if not pod_sets or entry.node not in state.fleet.nodes or other_sites + 1 >= _MOST_CRASH_SITES:
        return entry
    blames_node = not other_sites and (entry.failures > 1 or workload.status.state is WorkloadState.STOPPING)
    if blames_node and all(_could_run_without(state, each, entry.node) for each in pod_sets):
        return replace(entry, avoid_until_ms=until_ms)
    idle_elsewhere = state.fleet.free_milli_gpus - state.fleet.usable_milli_gpus(entry.node)
    largest_pod = max(state.fleet.accelerators.milli_gpus(each.requests) for each in pod_sets)
    if len(state.fleet.nodes) > 1 and largest_pod <= idle_elsewhere:
        return replace(entry, avoid_until_ms=until_ms, may_return=True)
    return entry


def _is_recent(state: State, entry: FailedNode) -> bool:
    return entry.failures > 0 and entry.failed_at_ms > state.now_ms - _REMEMBERED_MS


def _trimmed(entries: Sequence[FailedNode]) -> tuple[FailedNode, ...]:
    """A source knows that a crash has been heard of by the latest entry alone, so older ones can go."""
    crashes = [each.node for each in entries if not (each.rejected or each.avoid_until_ms)]
    dropped = set(crashes[:-_KEPT_CRASH_SITES])
    return tuple(each for each in entries if each.node not in dropped)


def record(state: State, workload: Workload, seen: Observation, at_ms: int, message: str) -> None:
    uid, rejected, failed_at_ms = workload.spec.uid, seen.kind is ObservationKind.POD_REJECTED, seen.at_ms or at_ms
    entries = {each.node: each for each in workload.status.failed_nodes}
    names = [
        name for name in dict.fromkeys(seen.nodes) if name not in entries or entries[name].failed_at_ms < failed_at_ms
    ]
    if not names:
        return
    crashes = (each for each in entries.values() if _is_recent(state, each) and not each.rejected)
    other_sites = [each.node for each in crashes if each.node not in names]
    counted = []
    for name in names:
        before = entries.pop(name, FailedNode(name))
        if before.avoid_until_ms and not before.may_return:
            # This pod was sent along with the one that the workload avoids the node for.
            entries[name] = replace(before, failed_at_ms=failed_at_ms, rejected=rejected or before.rejected)
            continue
        entry = FailedNode(name, failed_at_ms, before.failures + 1 if _is_recent(state, before) else 1, rejected)
        if rejected:
            pause_ms = _AFTER_REJECTIONS_MS[min(entry.failures, len(_AFTER_REJECTIONS_MS)) - 1]
            entry = replace(entry, avoid_until_ms=state.now_ms + pause_ms)
        elif len(names) == 1:
            entry = _after_crash(state, workload, entry, len(other_sites))
        entries[name] = entry
        counted.append(name)
    state.log(workload, seen.kind.name, message=message)
    state.put(changed(workload, failed_nodes=_trimmed(list(entries.values()))))
    if not rejected and (other_sites or len(names) > 1):
        quarantine.discount_crashes(state, uid, (*other_sites, *names))
        return
    for name in counted:
        quarantine.count_failure(state, name, workload, rejected, at_ms, message)
    if rejected:
        _stop_if_rejected_everywhere(state, state.workloads[uid], message)


def _stop_if_rejected_everywhere(state: State, workload: Workload, message: str) -> None:
    """Rejections spend no retries, so nothing else would end the tries of a pod that no node can admit."""
    status = workload.status
    rejecting = sum(each.rejected and _is_recent(state, each) for each in status.failed_nodes)
    needed = len({name for each in status.assignments for name in each.nodes})
    if status.state is WorkloadState.ADMITTED and rejecting >= needed + _MOST_SPARE_REJECTIONS:
        lifecycle.stop(state, workload, StopCause.BROKEN, f"{rejecting:,} nodes have rejected its pods. {message}")
