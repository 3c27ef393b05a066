"""Carries out the calls with which clients change things."""

from collections.abc import Iterable

from moorage.model.admission import ApplyRequest, ApplyResponse, ExtendResponse, Observation, Problem
from moorage.model.config import KINDS, SETTINGS_NAME, Booking, Sharing, Topology, ref_of
from moorage.model.errors import MoorageError, Reason
from moorage.model.ledger import Record
from moorage.model.topologies import KNOWN_LEVELS
from moorage.model.validation import about, check_distinct, check_node, require
from moorage.model.value import Value, replace
from moorage.model.workload import StopCause, Wait, WaitCause, Workload, WorkloadSpec, WorkloadState
from moorage.store import edits, history, overload
from moorage.store.authorization import Request, Signed
from moorage.store.queue_tree import QueueNode, build_tree, misconfigured
from moorage.store.requests import Requests, held_by
from moorage.store.routes import resolve_route
from moorage.store.transitions import changed
from moorage_admission.core.bookings import acceptance, keeping
from moorage_admission.core.events import hub_config
from moorage_admission.core.events.cluster_sync import ClusterSync
from moorage_admission.core.planning import extensions
from moorage_admission.core.queue import avoidance
from moorage_admission.core.shadow.follow import IDLE
from moorage_admission.core.state import node_changes
from moorage_admission.core.state.state import State
from moorage_admission.core.wait_reasons.outside_backlog import above_min_runtime_cap
from moorage_admission.core.workloads import cancelled_evictions, lifecycle, quarantine, starting, submission
from moorage_admission.core.workloads.observations import is_stale, observe

_INTENDED = (WaitCause.VICTIMS_LEAVING, WaitCause.BACKING_OFF, WaitCause.INCOMPLETE, WaitCause.PROVISIONING)


def _check_levels(spec: WorkloadSpec, topologies: dict[str, Topology], fleet_levels: tuple[str, ...]) -> None:
    """A level that no topology has is a typing mistake, which is better refused than left waiting."""
    own = [*(level for each in topologies.values() for level in each.levels), *fleet_levels]
    for index, pod_set in enumerate(spec.pod_sets):
        for level in pod_set.topology.named_levels():
            if level not in own and level not in KNOWN_LEVELS:
                message = f'unknown topology level "{level}". Use one of {", ".join(dict.fromkeys(own))}.'
                raise MoorageError(Reason.INVALID_FIELD, message, field=f"pod_sets[{index}].topology")


def _warnings(state: State, request: ApplyRequest, uids: tuple[str, ...]) -> tuple[Problem, ...]:
    waits = {queue.name: state.tree[queue.name].inactive for queue in request.config.queues}
    for queue in request.config.queues:
        if queue.sharing is Sharing.USAGE and state.tree[queue.name].sharing is not Sharing.USAGE:
            message = "Order by usage is off until the settings have admissionFairSharing. Apply those too."
            waits[queue.name] = waits[queue.name] or misconfigured("settings", SETTINGS_NAME, message)
    for spec, uid in zip(request.workloads, uids, strict=True):
        if not (state.backlog.class_of(uid) or spec.held or state.bookings.line_of(uid)):
            waits[spec.uid or spec.name] = state.workloads[uid].status.wait
    return tuple(
        Problem(Reason.INACTIVE.value, name, message=wait.message)
        for name, wait in waits.items()
        if wait and wait.cause not in _INTENDED
    )


class ClusterRequests(Requests):
    def __init__(self, state: State, cluster_sync: ClusterSync, stored: Iterable[Record]) -> None:
        super().__init__(state, stored)
        self._state, self._cluster_sync = state, cluster_sync

    def serve(self, event: Request | Signed) -> Value:
        request = event.request if isinstance(event, Signed) else event
        if self._state.shadow and (not isinstance(request, ApplyRequest) or request.workloads):
            raise MoorageError(Reason.OWNED_BY_SOURCE, f"{IDLE} Change the work in the cluster.")
        return super().serve(event)

    def _owned(self, subject: str) -> MoorageError:
        message = f'the cluster is mirrored from "{self._cluster_sync.adapter}", which owns this. Change it there.'
        return MoorageError(Reason.OWNED_BY_SOURCE, message, subject=subject)

    def check_spec(self, spec: WorkloadSpec) -> None:
        self._check_spec_against(spec, self._state.catalog.topologies, self._state.tree)

    def _check_spec_against(
        self, spec: WorkloadSpec, topologies: dict[str, Topology], tree: dict[str, QueueNode]
    ) -> None:
        self._state.check_from_client(spec)
        with about(spec.uid or spec.name):
            _check_levels(spec, topologies, self._state.catalog.fleet_levels)
            if spec.min_runtime_ms and not isinstance(route := resolve_route(spec, self._state.catalog), Wait):
                faults = [above_min_runtime_cap(spec, tree[name]) for name in route.queues if name in tree]
                if faults and faults[0]:
                    require(not all(faults), "min_runtime_ms", faults[0].message)
        if spec.source and spec.source == self._cluster_sync.adapter:
            raise self._owned(spec.uid or spec.name)

    def accept(self, spec: WorkloadSpec) -> str:
        return submission.accept(self._state, spec)

    def _check_apply(self, request: ApplyRequest) -> None:
        state, cluster_sync = self._state, self._cluster_sync
        refs = edits.checked_refs(request)
        changed = (ref_of(item) for item in request.config.objects() if item != state.catalog.get(ref_of(item)))
        for ref in (*changed, *request.removed_config):
            if cluster_sync.owns(ref):
                raise self._owned(ref.name)
            if hub_config.is_the_hubs(state, ref):
                raise MoorageError(Reason.OWNED_BY_SOURCE, "the hub has sent this. Change it there.", subject=ref.name)
        for node in request.nodes:
            check_node(node)
        names = [*(node.name for node in request.nodes), *request.removed_nodes]
        if names and cluster_sync.adapter:
            raise self._owned(names[0])
        check_distinct(names, "nodes")
        for name in request.unquarantined_nodes:
            if name not in state.fleet.nodes:
                raise MoorageError(
                    Reason.NOT_FOUND, "no node has this name.", subject=name, field="unquarantined_nodes"
                )
        tree = state.tree
        if refs:
            catalog = edits.catalog_after(state, request)
            tree = build_tree(catalog) if any(spec.min_runtime_ms for spec in request.workloads) else tree
        topologies = state.catalog.topologies | {each.name: each for each in request.config.topologies}
        for spec in request.workloads:
            self._check_spec_against(spec, topologies, tree)

    def apply(self, request: ApplyRequest, by: str) -> ApplyResponse:
        state = self._state
        self._check_apply(request)
        overload.check_queues(state, request.workloads)
        unneeded = edits.needless_removals(state, request)
        bookings = acceptance.accepted(state, request)
        stored, authors = edits.as_stored(state, request), edits.authors(request)
        for item in replace(stored.config, bookings=()).objects():
            state.set_config(ref_of(item), item, by or authors.get(ref_of(item), ""))
        for ref in stored.removed_config:
            if ref.kind == KINDS[Booking]:
                keeping.cancel(state, ref.name, by)
            else:
                state.set_config(ref, None, by or authors.get(ref, ""))
        starting.reconfigure(state)
        if request.config.brakes and state.brakes.evictions_paused:
            cancelled_evictions.call_off_evictions(state)
        for name in request.unquarantined_nodes:
            quarantine.lift(state, name, by)
        for node in request.nodes:
            node_changes.set_node(state, node.name, node)
        for name in request.removed_nodes:
            node_changes.set_node(state, name, None)
        starting.reconfigure(state)
        for booking in bookings:
            keeping.make(state, booking)
        uids = tuple(map(self.accept, request.workloads))
        return ApplyResponse(uids, _warnings(state, request, uids) + unneeded)

    def observe(self, seen: Observation) -> None:
        workload = self._state.workloads.get(seen.uid)
        observe(self._state, seen)
        if workload and is_stale(seen, workload.status):
            message = f"is {seen.attempt}, and the workload is in attempt {workload.status.attempt}. Read it again."
            raise MoorageError(Reason.STALE_ATTEMPT, message, field="attempt", subject=seen.uid)

    def cancel(self, workload: Workload, message: str) -> None:
        lifecycle.stop(self._state, workload, StopCause.CANCELLED, message)

    def hold(self, workload: Workload, by: str) -> None:
        state, message = self._state, history.done("put on hold", by)
        if not workload.status.held or held_by(workload, by) != workload.status.held_by:
            state.log(workload, "HELD", message=by and message)
            state.put(changed(workload, held=True, held_by=held_by(workload, by), retry_at_ms=0))
            if workload.status.state is not WorkloadState.PENDING:
                lifecycle.stop(state, state.workloads[workload.spec.uid], StopCause.HELD, message)

    def release(self, workload: Workload, by: str) -> None:
        state, spec, status = self._state, workload.spec, workload.status
        if spec.held or status.held or status.retry_at_ms or status.setbacks or avoidance.excluded(status):
            state.log(workload, "RELEASED", message=by and history.done("released", by))
            workload = replace(workload, spec=replace(spec, held=False))
            workload = avoidance.ended(workload, lambda entry: entry.node not in state.health.quarantined)
            state.put(changed(workload, held=False, held_for="", held_by="", retry_at_ms=0, failures=0, setbacks=()))

    def extend(self, workload: Workload, by_ms: int, by: str) -> ExtendResponse:
        return ExtendResponse(workload.spec.uid, extensions.extend(self._state, workload, by_ms, by))
