"""Everything that admission knows, as a composition of parts.

Each part writes only its own fields. `put` is the one way to change a workload: it updates the parts in order, and
journals the change. `verify.py` checks that their totals agree with the workloads.
"""

from collections.abc import Collection, Iterable

from moorage.model.accelerators import shown_gpus
from moorage.model.admission import NodeHealth
from moorage.model.config import ConfigObject, Namespace, ObjectRef
from moorage.model.fleet import Node
from moorage.model.ledger import Record
from moorage.model.value import replace
from moorage.model.workload import Interval, Wait, Workload, WorkloadState
from moorage.store import history
from moorage.store.journal import Journal
from moorage.store.queue_tree import build_tree
from moorage.store.routes import first_queue
from moorage.store.store import Store
from moorage.store.terms import RunTerms
from moorage.store.transitions import changed
from moorage_admission.core.accounting import accounts, quota
from moorage_admission.core.accounting.accounts import Account, order_key_for
from moorage_admission.core.accounting.measurements import Measurements
from moorage_admission.core.accounting.namespace_quotas import NamespaceQuotas
from moorage_admission.core.accounting.usage import Usage
from moorage_admission.core.cluster.allocations import charged_milli_gpus, intervals_of
from moorage_admission.core.cluster.disruption_budgets import DisruptionBudgets
from moorage_admission.core.cluster.drains import Drains
from moorage_admission.core.cluster.fleet import Fleet
from moorage_admission.core.queue import avoidance
from moorage_admission.core.queue.backlog import Backlog, EquivalenceClass, FleetEvent, QueueEntry, RequeueEvent
from moorage_admission.core.queue.enqueue import Classifier
from moorage_admission.core.queue.flavors import FlavorOption
from moorage_admission.core.queue.usage_order import UsageOrder
from moorage_admission.core.queue.wakeups import Wakeups
from moorage_admission.core.state import brakes
from moorage_admission.core.state.claims import Claims
from moorage_admission.core.state.deadlines import Due, next_deadline
from moorage_admission.core.state.indexes import Migrations, Vacancies
from moorage_admission.core.state.node_health import NodeHealthTable, is_suspect
from moorage_admission.core.state.reservations import Reservations
from moorage_admission.core.state.timers import Timers

# This note exists while Moorage is in shadow mode.
_SHADOW_NOTE = "shadow"
# When GPU time was last charged. A leader whose clock is behind starts from there, so that no two runs overlap in the
# account. A time that is much further ahead came from a clock that was wrong.
_CLOCK_NOTE = "clock"
_MOST_SKEW_MS = 3_600_000


def _stored(node: Node | None) -> Node | None:
    """What other schedulers' pods use changes too often to store, and is reported again after a restart."""
    return replace(node, unmanaged={}, unmanaged_ports=()) if node else None


class State(Store):
    def __init__(self, records: Iterable[Record], now_ms: int) -> None:
        super().__init__(now_ms)
        self.fleet = Fleet()
        for record in records:
            self._load(record)
        if now_ms < (charged_at_ms := int(self.notes.get(_CLOCK_NOTE, b"0"))) <= now_ms + _MOST_SKEW_MS:
            self.now_ms = charged_at_ms
        self.drains = Drains(self.catalog)
        self.health = NodeHealthTable(self.notes)
        self.disruption_budgets = DisruptionBudgets()
        self.usage = Usage(self.notes)
        self.namespace_quotas = NamespaceQuotas()
        self.measurements = Measurements()
        self.wakeups = Wakeups()
        self.reservations = Reservations()
        self.claims = Claims()
        self.migrations = Migrations()
        self.vacancies = Vacancies()
        self.timers = Timers(self.now_ms)
        self.brakes = brakes.Brakes(self.notes)
        # A hub's workloads that go back to it unless they start at once.
        self._on_trial: dict[str, None] = {}
        # `settle_config` makes the parts that last as long as one configuration: backlog, classifier and usage_order.
        self._config_changed = True
        for name in self.health.records:
            self._place_node(name, self.fleet.nodes[name], False)
        for workload in self._index_loaded():
            self.namespace_quotas.follow(None, workload)
            self.claims.follow(workload, self.workloads)
        self.settle_config()

    def _load(self, record: Record) -> None:
        super()._load(record)
        for node in record.nodes:
            self.fleet.set_node(node.name, node)

    @property
    def shadow(self) -> bool:
        return _SHADOW_NOTE in self.notes

    def set_shadow(self, on: bool) -> None:
        """Call `settle_config` after it."""
        self.set_note(_SHADOW_NOTE, b"" if on else None)
        self._config_changed = True

    def level_of(self, event: RequeueEvent) -> int:
        """What a queueing hint's level is compared with. More is always better for the work that waits."""
        match event:
            case FleetEvent.ROOM:
                return self.fleet.free_milli_gpus
            case FleetEvent.CLOCK:
                return self.now_ms
            case (queue, flavor_resource, deferring):
                reserved = queue.usage.reserved.get(flavor_resource, 0) if deferring else 0
                return -queue.usage.used.get(flavor_resource, 0) - reserved
        return 0

    def take_journal(self) -> Journal:
        for key, meter in self.usage.decayed.take_notes().items():
            self.set_note(key, meter)
        if self.brakes.unsaved:
            self.set_note(brakes.NOTE, self.brakes.take_note())
        journal = super().take_journal()
        for each in journal.utilisation:
            self.measurements.add(measured=each.measured_gpu_ms, busy=each.busy_gpu_ms)
        if journal.intervals:
            journal.note(_CLOCK_NOTE, b"%d" % self.now_ms)
        return journal

    def set_node(self, name: str, node: Node | None) -> None:
        before = self.fleet.nodes.get(name)
        if node == before:
            return
        if node is None and name in self.health.records:
            # A machine that joins under the same name is most likely its replacement.
            self.set_note(*self.health.set(name, None))
        self._place_node(name, node, self.drains.update(name, node, self.now_ms))
        if _stored(node) != _stored(before):
            self.journal.nodes[name] = _stored(node)
            self.wakeups.add(FleetEvent.NODES)

    def set_health(self, name: str, record: NodeHealth) -> None:
        was_quarantined = name in self.health.quarantined
        self.set_note(*self.health.set(name, record))
        self._place_node(name, self.fleet.nodes[name], False)
        if was_quarantined != (name in self.health.quarantined):
            self.wakeups.add(FleetEvent.NODES)

    def _place_node(self, name: str, node: Node | None, drain_changed: bool) -> None:
        closed, record = self.drains.is_closed(name) or name in self.health.quarantined, self.health.records.get(name)
        self.fleet.set_node(name, node, closed, suspect=record is not None and is_suspect(record))
        self._note_more_room()
        if self.reservations.holding_nodes:
            closes_at_ms = self.drains.timed.get(name) if drain_changed else None
            self.reservations.follow_node(name, self.fleet.takes_pods(name), closes_at_ms)
        if drain_changed:
            self.wakeups.add(FleetEvent.NODES)
            for uid in self.fleet.allocations_on.get(name, ()):
                if uid in self.workloads:
                    self._set_deadline(self.workloads[uid])

    def _update_drains(self, names: Iterable[str]) -> None:
        for name in names:
            if self.drains.update(name, self.fleet.nodes[name], self.now_ms):
                self._place_node(name, self.fleet.nodes[name], True)

    def close_drained_nodes(self) -> None:
        self._update_drains(self.drains.due_by(self.now_ms + 1))

    def terms_of(self, workload: Workload) -> RunTerms:
        queue = accounts.queue_of(workload, self.tree)
        return queue.run_terms if queue else RunTerms()

    def deadline_of(self, workload: Workload) -> tuple[int, Due] | None:
        leaving = self.drains.leaving(workload.status) if self.drains.nodes else None
        warn_at_ms = max(1, leaving[0] - self.terms_of(workload).notice_for(workload.spec)) if leaving else None
        return next_deadline(workload, self.catalog.settings, self.now_ms, warn_at_ms)

    def _set_deadline(self, workload: Workload) -> None:
        self.timers.deadlines.set(workload.spec.uid, self.deadline_of(workload))

    def set_config(self, ref: ObjectRef, item: ConfigObject | None, removed_by: str = "") -> None:
        """Call `settle_config` after a run of these."""
        before = self.catalog.get(ref)
        if item == before:
            return
        self.catalog.set(ref, item)
        self.journal.config[ref] = item
        if isinstance(item or before, Namespace):
            selectors = (queue.namespace_selector for queue in self.catalog.queues.values())
            self._config_changed = self._config_changed or any(each and each.requirements for each in selectors)
            return
        self._config_changed = True
        self.journal.history.append(history.about_config(self.now_ms, ref, item, removed_by))

    def settle_config(self) -> bool:
        """Rebuilds the tree and recounts it from the workloads, so that no edit can leave phantom quota."""
        if not self._config_changed:
            return False
        self._config_changed = False
        self.tree = build_tree(self.catalog)
        self.queues_with_budgets = [each for each in self.tree.values() if each.has_budgets]
        self.backlog = Backlog(self.level_of)
        self.classifier = Classifier(self.tree, self.catalog, self.backlog, self._on_trial)
        self.fleet.set_accelerators(self.catalog.accelerators)
        self.usage.configure(self.catalog, self.now_ms)
        self.usage.start_count(self.tree)
        self.usage_order = UsageOrder(self.tree, self.usage.decayed, self.backlog)
        self.brakes.configure(self.catalog, self.now_ms, self.shadow)
        self.timers.configure(self.catalog)
        self.reservations.clear()
        self.disruption_budgets.forget_attempts()
        self.wakeups.take_changed_queues()
        self._note_more_room()
        for workload in list(self.workloads.values()):
            current = self._charged_at_present_worth(self._with_milli_gpus(workload))
            if workload.status.state.holds_nodes:
                priority = self.classifier.priority_of(workload.spec)
                if priority is not None and priority != workload.status.priority:
                    current = changed(current, priority=priority)
            current = self._update_parts(current)
            if current != workload:
                self._store(current, workload)
        if self.drains.configure():
            self._update_drains(list(self.fleet.nodes))
        return True

    def _charged_at_present_worth(self, workload: Workload) -> Workload:
        """If its accelerators have another worth now, its time until now keeps the old one."""
        usage, accelerators = workload.status.usage, self.catalog.accelerators
        if all(each.milli_gpus == accelerators.milli_gpus(each.resources) for each in usage):
            return workload
        was = shown_gpus(charged_milli_gpus(workload.status))
        workload = self.reopen_usage(workload, self.now_ms)
        now = shown_gpus(charged_milli_gpus(workload.status))
        self.log(workload, "RECOUNTED", message=f"The worth of its accelerators in GPUs went from {was} to {now}.")
        return workload

    def put(self, workload: Workload) -> None:
        uid = workload.spec.uid
        before = self.workloads.get(uid)
        workload = self._with_milli_gpus(workload, before)
        if before:
            self.usage.count_workload(before, -1)
            self.backlog.discard(uid)
        self._index(workload, before)
        if workload.spec.namespace_quotas or (before and before.spec.namespace_quotas):
            self.namespace_quotas.follow(before, workload)
        if before and workload.status.loss and workload.status.failed_nodes != before.status.failed_nodes:
            # Its vacant ranks may have a node more to go to.
            self.fleet.note_change()
        self._store(self._update_parts(workload), before)
        self.claims.follow(workload, self.workloads)

    def begin_trial(self, uid: str) -> None:
        self._on_trial[uid] = None

    def end_trials(self) -> list[str]:
        uids = list(self._on_trial)
        self._on_trial.clear()
        return uids

    def park_if_over_namespace_quota(self, workload: Workload, victims: Collection[str]) -> bool:
        """Takes a waiting workload out of line if its pods could not be created even with these victims gone."""
        if not workload.spec.namespace_quotas:
            return False
        order_key = self.backlog.order_key_of(workload.spec.uid)
        if parked := self.namespace_quotas.park_unless_it_fits(workload, order_key, victims, self.now_ms):
            self.put(workload)
        return parked

    def forget(self, workload: Workload) -> None:
        super().forget(workload)
        self.timers.deadlines.set(workload.spec.uid, None)

    def open_usage(self, workload: Workload, first_part: int, at_ms: int) -> Workload:
        usage = intervals_of(workload, first_part, at_ms, self.catalog.accelerators)
        for interval in usage:
            self._charge(interval, +1, at_ms, is_admission=not first_part)
        return changed(workload, usage=usage)

    def close_usage(self, workload: Workload, at_ms: int, estimated: bool) -> Workload:
        for interval in workload.status.usage:
            end_at_ms = max(at_ms, interval.start_at_ms)
            self._charge(replace(interval, end_at_ms=end_at_ms, estimated=estimated), -1, end_at_ms)
        return changed(workload, usage=())

    def reopen_usage(self, workload: Workload, at_ms: int) -> Workload:
        """Charges what it holds now from `at_ms` on."""
        usage = workload.status.usage
        at_ms = max([at_ms, *(interval.start_at_ms for interval in usage)])
        next_part = max((interval.part + 1 for interval in usage), default=0)
        return self.open_usage(self.close_usage(workload, at_ms, estimated=False), next_part, at_ms)

    def _charge(self, interval: Interval, sign: int, since_ms: int, is_admission: bool = False) -> None:
        """Opens an interval of GPU time with the sign +1, and closes it with -1."""
        self.journal.charge(interval)
        for key, note in self.usage.charge(interval, sign, since_ms, self.now_ms, is_admission):
            self.set_note(key, note)
        self.usage_order.rescore(interval.queue, self.now_ms)

    def assume(self, entry: QueueEntry, option: FlavorOption, sign: int) -> None:
        """Charges, or takes back, an admission that is only proposed."""
        quota.use(entry.quota_queue, option.demand, sign)
        self.usage_order.assume(entry.queue, option.resources, sign, self.now_ms)
        self.backlog.reorder(entry.quota_queue)
        if sign < 0:
            self.wakeups.add_freed_quota(entry.quota_queue, option.demand)

    def set_reason(self, equivalents: EquivalenceClass, wait: Wait) -> None:
        """Says why a class of workloads waits. Only the members that need it store it, however long the backlog."""
        if equivalents.excluded_nodes:
            wait = avoidance.explained(wait, equivalents.excluded_nodes)
        for uid in equivalents.set_reason(wait):
            if (workload := self.workloads[uid]).status.wait != wait:
                self._store(changed(workload, wait=wait), workload)

    def log(
        self, workload: Workload, event: str, cause: str = "", message: str = "", related: tuple[str, ...] = ()
    ) -> None:
        if workload.spec.origin and not workload.status.cluster:
            # A copy has no history until the hub has vouched for it.
            return
        queue = workload.status.queue or first_queue(workload.spec, self.catalog)
        entry = history.about_workload(self.now_ms, workload, queue, event, cause, message, related)
        self.journal.history.append(entry)

    def _store(self, workload: Workload, before: Workload | None) -> None:
        workload = self._stamp(workload)
        wait, waited = workload.status.wait, before.status.wait if before else None
        if wait and workload.status.state is WorkloadState.PENDING and (waited is None or waited.cause != wait.cause):
            self.log(workload, "WAITING", wait.cause.name, wait.message)

    def _update_parts(self, workload: Workload) -> Workload:
        """Returns the workload with what the parts have made of it: its queue, priority, reason and reservation."""
        uid = workload.spec.uid
        if workload.status.state is WorkloadState.PENDING:
            workload = self._enqueue(workload)
        else:
            self.reservations.set_cooldown(uid, None)
        if workload.status.reservation or uid in self.reservations.by_uid:
            workload = self._update_reservation(workload)
        if workload.status.state.holds_nodes or uid in self.fleet.allocations:
            self._update_allocation(workload)
        if self.migrations.update(workload):
            self.fleet.set_allocation(accounts.move_id(uid), accounts.new_place(workload))
            self.wakeups.add(FleetEvent.ROOM)
        self.vacancies.update(workload, self.brakes.admissions_paused)
        self.usage.count_workload(workload, +1)
        self._set_deadline(workload)
        return workload

    def _enqueue(self, workload: Workload) -> Workload:
        """Puts a waiting workload into the backlog, unless something keeps it out."""
        queue, priority, found = self.classifier.classify(workload)
        order_key, wait = order_key_for(workload, priority), workload.status.wait
        if workload.spec.namespace_quotas and isinstance(found, EquivalenceClass):
            found = self.namespace_quotas.wait_of(workload, order_key) or found
        if isinstance(found, Wait):
            return changed(workload, queue=queue, priority=priority, wait=found)
        self.backlog.add(found, order_key)
        if found.members[0] is order_key and len(found.members) > 1:
            for entry in found.entries:
                self.wakeups.add_changed_queue(entry.quota_queue)
        wait = found.wait or (wait if wait and wait.cause.is_transient else None)
        if wait is None:
            self.backlog.ask_for_reason(found, order_key.uid)
        return changed(workload, queue=queue, priority=priority, wait=wait)

    def _update_reservation(self, workload: Workload) -> Workload:
        uid, status = workload.spec.uid, workload.status
        before = self.reservations.by_uid.get(uid)
        terms = self.reservations.refile(uid, status.reservation, self.backlog.class_of(uid), self.fleet)
        self.fleet.note_change()
        if before:
            quota_queue = before.entry.quota_queue
            self.wakeups.add(FleetEvent.ROOM)
            self.wakeups.add_freed_quota(quota_queue, before.option.demand)
            if uid not in self.reservations.by_uid and not quota_queue.has_budgets:
                for entry in [each for each in self.backlog.entries_of(quota_queue) if each.wait_lists]:
                    self.backlog.wake(entry)
        return workload if terms is status.reservation else changed(workload, reservation=terms)

    def _update_allocation(self, workload: Workload) -> None:
        """Charges the quota and takes the nodes of an attempt, or frees them."""
        uid, holds_nodes = workload.spec.uid, workload.status.state.holds_nodes
        old_account, account = self.usage.update_account(workload)
        if account != old_account:
            self._follow_account(uid, old_account, account)
        before = self.fleet.allocations.get(uid)
        after = accounts.allocation_with_account(workload, account) if holds_nodes else None
        self.fleet.set_allocation(uid, after)
        if before and not (after and after.ranks == before.ranks):
            self._note_more_room()
        if before and not after:
            self.measurements.set_measured(uid, None)
            self.reservations.note_vacated(before, old_account.quota_queue if old_account else None)

    def _follow_account(self, uid: str, before: Account | None, after: Account | None) -> None:
        self.fleet.note_change()
        for account, sign in ((before, -1), (after, +1)):
            if account:
                if account.budgets or account.spared:
                    self.disruption_budgets.count(uid, account.budgets, account.leaving, account.spared, sign)
                self.backlog.reorder(account.quota_queue)
        if before:
            self.wakeups.add_changed_queue(before.quota_queue)
            self.wakeups.add_freed_quota(before.quota_queue, before.held)

    def _note_more_room(self) -> None:
        self.wakeups.add(FleetEvent.ROOM)
        self.fleet.note_change()
