"""Keeps the state equal to the cluster that an adapter describes."""

from collections.abc import Callable
from functools import partial

from moorage.model.admission import (
    DisruptionBudget,
    NamespaceQuota,
    Observation,
    ObservationKind,
    PastUsage,
    Problem,
    SyncRequest,
    SyncResponse,
)
from moorage.model.config import Booking, ConfigObject, ObjectRef, in_force, ref_of
from moorage.model.config_rules import check_config_object
from moorage.model.errors import MoorageError, Reason
from moorage.model.fleet import Node
from moorage.model.validation import (
    MAX_TOTAL,
    about,
    check_disruption_budget,
    check_name,
    check_namespace_quota,
    check_node,
    check_observation,
    check_time,
    require,
)
from moorage.model.value import replace
from moorage.model.workload import WorkloadSpec
from moorage.store.problems import problem_of, problems_in
from moorage_admission.core.shadow.follow import Shadow
from moorage_admission.core.state import node_changes
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import cancelled_evictions, quarantine, starting, submission
from moorage_admission.core.workloads.observations import observe

_ADAPTER_NOTE = "adapter"


def _owner_note(ref: ObjectRef) -> str:
    return f"mirrored/{ref.kind}/{ref.name}"


class ClusterSync:
    def __init__(self, state: State) -> None:
        self._state = state
        self.shadow = Shadow(state)
        self.accept: Callable[[WorkloadSpec], object] = partial(submission.accept, state)
        self.reset()

    def reset(self) -> None:
        """A stream has opened or closed, so the view is partial."""
        for name in list(self._state.disruption_budgets.allowed):
            self._state.disruption_budgets.allow(name, None)
        for name in list(self._state.namespace_quotas.quotas):
            self._state.namespace_quotas.set(name, None)
        self.shadow.catch_up()
        self._complete = False
        self._forget_seen()

    def _forget_seen(self) -> None:
        self._seen_config: set[ObjectRef] = set()
        self._seen_nodes: set[str] = set()
        self._seen_workloads: set[str] = set()
        # Attempts that the ledger lacks wait until it is known what else has ended, and so does later news of them.
        self._found: dict[str, list[Observation]] = {}

    @property
    def adapter(self) -> str:
        """The name of the cluster's adapter, if it has ever had one."""
        return self._state.notes.get(_ADAPTER_NOTE, b"").decode()

    @property
    def trusted(self) -> bool:
        return self._complete or not self.adapter

    def owns(self, ref: ObjectRef) -> bool:
        return _owner_note(ref) in self._state.notes

    def sync(self, request: SyncRequest) -> SyncResponse:
        state = self._state
        self._take_source(request)
        if not self._complete:
            self._seen_config.update(map(ref_of, request.config.objects()))
            self._seen_nodes.update(node.name for node in request.nodes)
            self._seen_workloads.update(each.uid for each in request.workloads)
            self._seen_workloads.update(each.uid for each in request.observations)
        problems = problems_in(request.disruption_budgets, self._take_disruption_budget)
        for name in request.removed_disruption_budgets:
            cancelled_evictions.set_disruption_budget(state, name, None)
        problems += problems_in(request.config.objects(), self._take_config)
        for ref in request.removed_config:
            self._drop_config(ref)
        starting.reconfigure(state)
        if request.config.queues:
            # A cluster's objects change one at a time, so budgets that pass 100% are scaled down and not refused.
            problems += map(problem_of, state.catalog.overspent(queue.name for queue in request.config.queues))
        problems += problems_in(request.nodes, self._take_node)
        for name in request.removed_nodes:
            node_changes.set_node(state, name, None)
        starting.reconfigure(state)
        problems += problems_in(request.namespace_quotas, self._take_namespace_quota)
        for name in request.removed_namespace_quotas:
            state.namespace_quotas.set(name, None)
        problems += problems_in(request.workloads, self._take_workload)
        earlier_entries = len(state.journal.history)
        problems += problems_in(request.observations, self._take_observation)
        quarantined = {
            entry.subject.partition("/")[2]: entry.message
            for entry in state.journal.history[earlier_entries:]
            if entry.event == quarantine.QUARANTINED
        }
        if request.complete and not self._complete:
            problems += self._sweep()
        problems += problems_in(request.past_usage, self._take_past_usage)
        if request.shadow and request.ignored:
            self.shadow.findings.set_ignored(request.ignored)
        return SyncResponse(tuple(problems), quarantined=quarantined)

    def _take_source(self, request: SyncRequest) -> None:
        state = self._state
        check_name(request.source, "source")
        if request.shadow and not state.shadow:
            if self.adapter or state.workloads:
                message = "needs a ledger that has never scheduled. Give shadow mode a new database."
                raise MoorageError(Reason.INVALID_FIELD, message, field="shadow")
            self.shadow.begin()
        elif state.shadow and not request.shadow:
            self.shadow.end(self.adapter)
        elif self.adapter not in ("", request.source):
            message = f'this cluster is mirrored by "{self.adapter}", and can have only one adapter.'
            raise MoorageError(Reason.OWNED_BY_SOURCE, message, field="source")
        state.set_note(_ADAPTER_NOTE, request.source.encode())

    def _take_past_usage(self, past: PastUsage) -> None:
        state = self._state
        with about(past.queue):
            check_time(past.at_ms, "at_ms")
            require(all(0 <= each <= MAX_TOTAL for each in past.average.values()), "average", "is not an amount.")
        if past.queue in state.tree:
            state.usage.decayed.raise_to(past, state.now_ms)
            state.usage_order.rescore(past.queue, state.now_ms)

    def _take_disruption_budget(self, budget: DisruptionBudget) -> None:
        try:
            check_disruption_budget(budget)
        except MoorageError:
            cancelled_evictions.set_disruption_budget(self._state, budget.name, None)
            raise
        cancelled_evictions.set_disruption_budget(self._state, budget.name, budget.allowed)

    def _take_namespace_quota(self, quota: NamespaceQuota) -> None:
        check_namespace_quota(quota)
        self._state.namespace_quotas.set(quota.name, quota)

    def _take_config(self, item: ConfigObject) -> None:
        check_config_object(item)
        with about(item.name):
            require(not isinstance(item, Booking), "config", "has a booking, which only Apply can make.")
        self._state.set_config(ref_of(item), in_force(item, self._state.now_ms))
        self._state.set_note(_owner_note(ref_of(item)), b"")

    def _drop_config(self, ref: ObjectRef) -> None:
        if self.owns(ref):
            self._state.set_config(ref, None)
            self._state.set_note(_owner_note(ref), None)

    def _take_node(self, node: Node) -> None:
        try:
            check_node(node)
        except MoorageError:
            # What was known of the node is out of date, and nothing may be placed on a guess.
            node_changes.set_node(self._state, node.name, None)
            raise
        node_changes.set_node(self._state, node.name, node)

    def _take_workload(self, spec: WorkloadSpec) -> None:
        check_name(spec.uid, "uid")
        spec = replace(spec, source=self.adapter)
        self._state.check(spec)
        self.accept(spec)

    def _take_observation(self, seen: Observation) -> None:
        if seen.uid in self._found or (seen.kind is ObservationKind.FOUND and not self._complete):
            self._found.setdefault(seen.uid, []).append(seen)
        elif self._state.shadow and self._complete:
            check_observation(seen)
            self.shadow.hear(seen)
        else:
            observe(self._state, seen)

    def _sweep(self) -> list[Problem]:
        state, adapter = self._state, self.adapter
        for ref in [ref for ref in map(ref_of, state.catalog.objects()) if ref not in self._seen_config]:
            self._drop_config(ref)
        starting.reconfigure(state)
        for name in [name for name in state.fleet.nodes if name not in self._seen_nodes]:
            node_changes.set_node(state, name, None)
        starting.reconfigure(state)
        for uid, workload in list(state.workloads.items()):
            if workload.spec.source == adapter and uid not in self._seen_workloads:
                message = "It left the cluster while Moorage was not watching."
                observe(state, Observation(uid, kind=ObservationKind.DELETED, estimated=True, message=message))
        found = [seen for news in self._found.values() for seen in news]
        self._forget_seen()
        self._complete = True
        return problems_in(found, partial(observe, state))
