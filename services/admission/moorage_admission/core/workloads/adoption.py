"""Takes on an attempt that runs although the ledger does not have it: one of Kueue's, or after a restore."""

from collections.abc import Sequence
from contextlib import suppress

from moorage.model.admission import Observation
from moorage.model.errors import MoorageError
from moorage.model.fleet import HOSTNAME, PodSet, Ranks
from moorage.model.topologies import levels_with
from moorage.model.validation import check_levels, check_levels_known, check_text, require
from moorage.model.value import replace
from moorage.model.workload import Assignment, Funding, Loss, Stop, StopCause, WaitCause, Workload, WorkloadSpec
from moorage.model.workload import WorkloadState as S
from moorage.store.queue_tree import QueueNode
from moorage.store.transitions import changed
from moorage_admission.core.queue.flavors import FlavorOption
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import lifecycle
from moorage_admission.core.workloads.repairs import NOT_READY_MS

_FOUND = "It was found running, and the ledger did not know. It is charged from now."
_OUTDATED = "Its attempt had ended, and the ledger did not know."
# Attempts stay below this, with room for those that follow.
_MOST_ATTEMPTS = 2**30


def _retire(state: State, workload: Workload) -> None:
    """Its GPUs have been another's for a while. When it left them is not known, so its time limit is not spent."""
    status = workload.status
    ordered = status.state is S.STOPPING and status.stop and status.stop.cause is not StopCause.BROKEN
    why = status.stop if ordered else Stop(StopCause.OUTDATED, _OUTDATED, status.admitted_at_ms)
    lifecycle.release(state, changed(workload, stop=why), state.now_ms, estimated=True, unstarted=True)


def _matches(state: State, option: FlavorOption, seen: Observation) -> bool:
    if seen.flavors:
        return all(flavor in seen.flavors for each in option.assignments for flavor in each.flavors.values())
    nodes = state.fleet.nodes
    return all(
        assignment.node_labels.items() <= nodes[name].labels.items()
        for assignment, ranks in zip(option.assignments, seen.found, strict=True)
        for name in set(ranks.nodes) & nodes.keys()
    )


def candidacy(state: State, spec: WorkloadSpec, seen: Observation) -> tuple[QueueNode, QueueNode, FlavorOption] | None:
    """Its queue, the one whose quota it uses, and the flavors that it has."""
    options = state.classifier.options(spec)
    return next(
        ((queue, quota_queue, each) for queue, quota_queue, each in options if _matches(state, each, seen)), None
    )


def _levels(state: State, spec: WorkloadSpec) -> tuple[str, ...]:
    """Any in which placement could read its pod sets."""
    named = (level for each in spec.pod_sets for level in each.topology.named_levels() if level != HOSTNAME)
    own = (*dict.fromkeys(named), HOSTNAME)
    for levels in (
        levels_with(own, state.catalog.fleet_levels),
        *(each.levels for each in state.catalog.topologies.values()),
    ):
        with suppress(MoorageError):
            check_levels_known(spec.pod_sets, levels)
            return levels
    check_levels(own, "found")
    check_levels_known(spec.pod_sets, own)
    return own


def _in_its_queue(state: State, workload: Workload, seen: Observation) -> Workload:
    """With the flavors that its nodes have. If no queue of its own has them, it counts against its nodes alone."""
    spec, status = workload.spec, workload.status
    if found := candidacy(state, spec, seen):
        queue, quota_queue, option = found
        funding = (
            Funding.FUNDED if queue.funded else Funding.UNFUNDED if quota_queue.has_budgets else Funding.UNSPECIFIED
        )
        protection_ms = 0 if funding is Funding.UNFUNDED else queue.run_terms.protection_ms(spec)
        return changed(
            workload,
            assignments=option.assignments,
            levels=option.gang.levels,
            queue=queue.name,
            quota_queue=quota_queue.name,
            funding=funding,
            protected_until_ms=protection_ms and state.now_ms + protection_ms,
        )
    barred = status.wait and status.wait.cause is WaitCause.NOT_ALLOWED
    assignments = tuple(Assignment() for _ in seen.found)
    return changed(workload, assignments=assignments, levels=_levels(state, spec), queue="" if barred else status.queue)


def _as_found(spec: WorkloadSpec, pod_set: PodSet, given: Assignment, ranks: Ranks) -> Assignment:
    """A rank with no pod is vacant, unless the workload may be smaller than its wish."""
    minimum = pod_set.min_count
    if minimum and spec.partial_admission:
        minimum = max([minimum, *(rank + 1 for rank, name in enumerate(ranks.nodes) if name)])
    needed = minimum or (0 if spec.resizable else pod_set.count)
    vacant = tuple(rank for rank, name in enumerate(ranks.nodes[:needed]) if not name)
    return replace(given, nodes=ranks.nodes, vacant=vacant, minimum=minimum)


def _begin(state: State, workload: Workload, seen: Observation) -> None:
    workload = _in_its_queue(state, workload, seen)
    found = zip(workload.spec.pod_sets, workload.status.assignments, seen.found, strict=True)
    assignments = tuple(_as_found(workload.spec, *each) for each in found)
    workload = changed(
        workload,
        assignments=assignments,
        attempt=seen.attempt - 1,
        admitted_at_ms=state.now_ms,
        loss=Loss((), state.now_ms + NOT_READY_MS) if any(each.vacant for each in assignments) else None,
        held=False,
        held_for="",
        retry_at_ms=0,
        reservation=None,
        moving_to=(),
        resized_at_ms=state.now_ms if workload.spec.partial_admission else 0,
    )
    lifecycle.admit(state, workload)
    if workload.spec.held:
        lifecycle.stop(state, state.workloads[seen.uid], StopCause.HELD, "It was put on hold.")


def _follow_repairs(state: State, workload: Workload, found: Sequence[Ranks]) -> None:
    status, assignments = workload.status, []
    for given, ranks in zip(status.assignments, found, strict=True):
        vacant = set(given.vacant)
        pairs = enumerate(zip(given.nodes, ranks.nodes, strict=True))
        nodes = tuple((new or old) if old or rank in vacant else "" for rank, (old, new) in pairs)
        assignments.append(replace(given, nodes=nodes, vacant=tuple(rank for rank in given.vacant if not nodes[rank])))
    if tuple(assignments) != status.assignments:
        loss = status.loss if any(each.vacant for each in assignments) else None
        workload = changed(workload, assignments=tuple(assignments), loss=loss, repairs=status.repairs + 1)
        state.log(workload, "REPAIRED", message="Some ranks were found on nodes that the ledger did not have.")
        state.put(workload)


def _make_room(state: State, uid: str) -> None:
    """Ends the attempts that cannot be where the ledger has them. Claims are checked again in any case."""
    fleet, workload = state.fleet, state.workloads[uid]
    for pod_set, assignment in zip(workload.spec.pod_sets, workload.status.assignments, strict=False):
        for name in sorted(set(assignment.nodes) & fleet.nodes.keys()):
            on_node = filter(None, map(state.workloads.get, sorted(fleet.allocations_on[name])))
            there = {each.spec.uid: each for each in on_node if each.status.state is not S.CLAIMED}
            suspects = (each for each in there.values() if each.spec.uid != uid)
            for other in sorted(suspects, key=lambda each: each.status.state is not S.STOPPING):
                with fleet.without(fleet.allocations_on[name] - there.keys()):
                    fits = all(fleet.used[name][r] <= fleet.nodes[name].capacity(r) for r in pod_set.footprint())
                if not fits and not (other.status.state is S.RUNNING and other.spec.source):
                    _retire(state, other)


def adopt(state: State, workload: Workload, seen: Observation) -> None:
    status, later = workload.status, seen.attempt > workload.status.attempt
    spec = (later and status.next_spec) or workload.spec
    require(0 < seen.attempt < _MOST_ATTEMPTS, "attempt", "is not the number of an attempt.")
    complete = [len(each.nodes) for each in seen.found] == [each.count for each in spec.pod_sets]
    require(complete, "found", "must have a name for each rank of each pod set.")
    for name in {name for each in seen.found for name in each.nodes}:
        check_text(name, "found")
    if later:
        # This may raise, so it comes before any change.
        _levels(state, spec)
        if status.state.holds_nodes:
            _retire(state, changed(workload, stop=None))
        if (workload := state.workloads[seen.uid]).status.state.finished:
            return
        state.log(workload, "FOUND", message="Kueue started it." if state.shadow else _FOUND)
        _begin(state, workload, seen)
    elif seen.attempt == status.attempt and status.state in (S.ADMITTED, S.RUNNING):
        _follow_repairs(state, workload, seen.found)
    else:
        return
    _make_room(state, seen.uid)
