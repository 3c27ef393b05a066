"""Everything that admission knows, as a composition of parts.

Each part writes only its own fields. `put` is the one way to change a workload: it updates the parts in order, and
journals the change. `verify.py` checks that their totals agree with the workloads.
"""

from collections.abc import Collection, Iterable

from moorage.model import workload_facts
from moorage.model.config import Brake, BudgetChange, ConfigObject, Drain, Namespace, ObjectRef, Price, Queue
from moorage.model.federation import HeldQuota
from moorage.model.ledger import ClockCorrection, Record
from moorage.model.placement import Allocation
from moorage.model.sizes import size_of
from moorage.model.value import replace
from moorage.model.workload import Interval, Wait, WaitCause, Workload, WorkloadState
from moorage.store import history, quota
from moorage.store.journal import Journal
from moorage.store.queue_tree import QueueNode, build_tree
from moorage.store.remote_usage import StoredQuotaElsewhere
from moorage.store.routes import first_queue
from moorage.store.store import REVISION_NOTE, Store
from moorage.store.terms import RunTerms
from moorage.store.transitions import changed
from moorage_admission.core.accounting import accounts, for_placement, past_queues
from moorage_admission.core.accounting.accounts import Account, order_key_for
from moorage_admission.core.accounting.measurements import Measurements
from moorage_admission.core.accounting.namespace_quotas import NamespaceQuotas
from moorage_admission.core.accounting.usage import Usage
from moorage_admission.core.cluster.allocations import intervals_of
from moorage_admission.core.cluster.disruption_budgets import DisruptionBudgets
from moorage_admission.core.cluster.drains import Drains
from moorage_admission.core.cluster.fleet import Fleet
from moorage_admission.core.cluster.stranding import stranded_by
from moorage_admission.core.queue import avoidance
from moorage_admission.core.queue.backlog import (
    Backlog,
    EquivalenceClass,
    FleetEvent,
    QueueEntry,
    RequeueEvent,
    until_a_reservation_changes,
)
from moorage_admission.core.queue.classify import Classifier
from moorage_admission.core.queue.flavors import FlavorOption
from moorage_admission.core.queue.usage_order import UsageOrder
from moorage_admission.core.queue.wakeups import Wakeups
from moorage_admission.core.state import booked_work, brakes, clock, node_changes, reconfigured, tree_edit
from moorage_admission.core.state.bookings import Bookings
from moorage_admission.core.state.calendar import Calendar
from moorage_admission.core.state.claims import Claims
from moorage_admission.core.state.deadlines import Due, next_deadline
from moorage_admission.core.state.indexes import Growing, Migrations, Vacancies, WorkloadsByQueue
from moorage_admission.core.state.node_health import NodeHealthTable
from moorage_admission.core.state.reservations import ActiveReservation, Reservations
from moorage_admission.core.state.timers import Timers

# This note exists while Moorage is in shadow mode.
_SHADOW_NOTE = "shadow"


class State(Store):
    def __init__(self, records: Iterable[Record], now_ms: int) -> None:
        super().__init__(now_ms)
        self.fleet = Fleet()
        for record in records:
            self._load(record)
        correction = clock.resume(self)
        self.drains = Drains(self.catalog)
        self.health = NodeHealthTable(self.notes)
        self.disruption_budgets = DisruptionBudgets()
        self.usage = Usage(self.notes, self.fleet, self.workloads)
        if correction:
            self._correct_clock(correction)
        self.quota_elsewhere = StoredQuotaElsewhere(self.notes)
        # The most that extra pods may hold, as a hub last said.
        self.extra_limits: tuple[HeldQuota, ...] = ()
        self.namespace_quotas = NamespaceQuotas()
        self.measurements = Measurements()
        self.wakeups = Wakeups()
        self.reservations = Reservations(self.drains, self.health)
        self.bookings = Bookings(self)
        self.calendar = Calendar(self.reservations, self.drains, self.bookings)
        self.claims = Claims()
        self.migrations = Migrations()
        self.vacancies = Vacancies()
        self.growing = Growing()
        self.by_queue = WorkloadsByQueue()
        self.timers = Timers(self.now_ms)
        self.brakes = brakes.Brakes(self.notes)
        # A hub's workloads that go back to it unless they start at once.
        self._on_trial: dict[str, None] = {}
        # `settle_config` makes the parts that last as long as one configuration: backlog, classifier and usage_order.
        self._needs_recount = True
        # Whether queues, budgets, drains or brakes have changed, which leaves most workloads as they are.
        self._edited = False
        self._new_names: dict[str, str] = {}
        for name in self.health.records:
            node_changes.update_parts(self, name, self.fleet.nodes[name], drain_changed=False)
        for workload in self._index_loaded():
            self.namespace_quotas.follow(None, workload)
            self.claims.follow(workload, self.workloads)
        self.settle_config()

    def _load(self, record: Record) -> None:
        super()._load(record)
        for node in record.nodes:
            self.fleet.set_node(node.name, node)

    def _correct_clock(self, correction: ClockCorrection) -> None:
        self.journal.clock_correction = correction
        self.revision = int(self.notes.get(REVISION_NOTE, b"0"))
        for workload in list(self.workloads.values()):
            if (after := clock.corrected_workload(workload, correction)) != workload:
                self._stamp(after)
        self.set_note(REVISION_NOTE, b"%d" % self.revision)
        for name, record in list(self.health.records.items()):
            self.set_note(*self.health.set(name, clock.corrected(record, correction)))
        for key, note in self.usage.windows.correct_clock(correction):
            self.set_note(key, note)
        self.usage.decayed.correct_clock(correction)

    @property
    def shadow(self) -> bool:
        return _SHADOW_NOTE in self.notes

    def set_shadow(self, on: bool) -> None:
        """Call `settle_config` after it."""
        self.set_note(_SHADOW_NOTE, b"" if on else None)
        self._needs_recount = True

    def level_of(self, event: RequeueEvent) -> int:
        """What a queueing hint's level is compared with. More is always better for the work that waits."""
        match event:
            case FleetEvent.ROOM:
                return self.fleet.free_milli_gpus
            case FleetEvent.CLOCK:
                return self.now_ms
            case (queue, flavor_resource, deferring):
                reserved = queue.usage.reserved.get(flavor_resource, 0) if deferring else 0
                return queue.ceiling.get(flavor_resource, 0) - queue.usage.used.get(flavor_resource, 0) - reserved
        return 0

    def take_journal(self) -> Journal:
        for key, meter in self.usage.decayed.take_notes().items():
            self.set_note(key, meter)
        if self.brakes.unsaved:
            self.set_note(brakes.NOTE, self.brakes.take_note())
        if self.journal.workloads or self.journal.samples:
            clock.note_time(self)
        journal = super().take_journal()
        for each in journal.utilisation:
            self.measurements.add(measured=each.measured_gpu_ms, busy=each.busy_gpu_ms)
        return journal

    def workloads_on(self, names: Iterable[str]) -> list[Workload]:
        uids = {uid for name in names for uid in self.fleet.allocations_on.get(name, ())}
        return [self.workloads[uid] for uid in sorted(uids) if uid in self.workloads]

    def _with_drain(self, workload: Workload) -> Workload:
        if not (self.drains.nodes or workload.status.drain_at_ms):
            return workload
        return self.drains.applied_to(workload, self.terms_of(workload).notice_for(workload.spec))

    def follow_drains(self, workload: Workload) -> None:
        """Call it when the drains of one of its nodes have changed."""
        if self._with_drain(workload) is workload:
            self._set_deadline(workload)
        else:
            self.put(workload)

    def terms_of(self, workload: Workload) -> RunTerms:
        queue = accounts.queue_of(workload, self.tree)
        return queue.run_terms if queue else RunTerms()

    def deadline_of(self, workload: Workload) -> tuple[int, Due] | None:
        spec, status, stops = workload.spec, workload.status, []
        if self.drains.nodes and (leaving := self.drains.leaving(status)):
            stops.append((max(1, leaving[0] - self.terms_of(workload).notice_for(spec)), Due.MAINTENANCE))
        if self.drains.nodes and status.size and not (self.brakes.evictions_paused or self.shadow):
            first = min(self.drains.extra_ranks_leaving(status), default=None)
            stops += (
                [(max(1, first[0] - self.terms_of(workload).notice_for(spec)), Due.SHRINK_FOR_DRAIN)] if first else []
            )
        if self.reservations.holding_nodes and status.state in (WorkloadState.ADMITTED, WorkloadState.RUNNING):
            leaving_ms = self.terms_of(workload).leaving_ms(spec)
            if reserved := self.reservations.promise_over(workload, slower_than_ms=leaving_ms):
                at_ms = max(reserved.terms.promised_at_ms - leaving_ms, status.protected_until_ms)
                stops += [(at_ms, Due.PROMISE_NEEDS_NODES)] if at_ms < reserved.terms.evict_at_ms else []
        return next_deadline(workload, self.catalog.settings, self.now_ms, stops)

    def _set_deadline(self, workload: Workload) -> None:
        self.timers.deadlines.set(workload.spec.uid, self.deadline_of(workload))

    def set_config(self, ref: ObjectRef, item: ConfigObject | None, by: str = "") -> None:
        """Call `settle_config` after a run of these."""
        before = self.catalog.get(ref)
        if item == before:
            return
        self.catalog.set(ref, item)
        self.journal.config[ref] = item
        if isinstance(item or before, Namespace):
            selectors = (queue.namespace_selector for queue in self.catalog.queues.values())
            self._needs_recount = self._needs_recount or any(each and each.requirements for each in selectors)
            return
        if isinstance(item or before, Queue | BudgetChange | Drain | Brake):
            self._edited = True
        elif not isinstance(item or before, Price):
            self._needs_recount = True
        self.journal.history.append(history.about_config(self.catalog, self.now_ms, ref, before, by))

    def settle_config(self) -> list[str]:
        """Puts changed configuration into effect. Returns the uids of the workloads that it has counted again."""
        catalog, fleet_levels = self.catalog, self.fleet.levels()
        recounts_all = self._needs_recount or fleet_levels != catalog.fleet_levels
        if not (recounts_all or self._edited):
            return []
        recounts_all = recounts_all or catalog.new_names != self._new_names
        self._needs_recount = self._edited = False
        catalog.fleet_levels, self._new_names, tree_before = fleet_levels, catalog.new_names, self.tree
        self.bookings.before_reconfiguring()
        uids = self._start_from_nothing() if recounts_all else tree_edit.edit_in_place(self)
        self.queues_with_budgets = [each for each in self.tree.values() if each.has_budgets]
        self.classifier = Classifier(self.tree, catalog, self.backlog, self._on_trial, self.usage.unusable)
        self.usage.count_elsewhere(self.quota_elsewhere.held)
        past_queues.follow(self, self.usage.windows, tree_before)
        self.usage_order = UsageOrder(self.tree, self.usage.decayed, self.backlog)
        self.brakes.configure(catalog, self.now_ms, self.shadow)
        self.timers.configure(catalog)
        self.note_more_room()
        for workload in [self.workloads[uid] for uid in uids]:
            current = self._as_configured(workload if tree_before else reconfigured.with_ancestors(workload, self.tree))
            current = self._update_parts(current)
            if current != workload:
                self._store(current, workload)
        # The drains that are found at a start are in the history already.
        is_news = self.drains.is_configured
        if self.drains.configure():
            node_changes.update_drains(self, list(self.fleet.nodes), is_news)
        return uids

    def _start_from_nothing(self) -> list[str]:
        """Makes a new tree and new parts, in which every workload is yet to be counted."""
        self.tree, self.backlog = build_tree(self.catalog), Backlog(self.level_of)
        self.fleet.set_accelerators(self.catalog.accelerators)
        self.usage.configure(self.catalog, self.now_ms)
        self.usage.start_count(self.tree)
        self.reservations.clear()
        self.disruption_budgets.forget_attempts()
        self.wakeups.take_changed_queues()
        return list(self.workloads)

    def _as_configured(self, workload: Workload) -> Workload:
        workload = reconfigured.with_present_names(self._with_milli_gpus(workload), self.catalog)
        if change := reconfigured.change_of_charge(workload, self.tree, self.catalog.accelerators):
            # Its past stays as it was charged.
            workload = self.reopen_usage(workload, self.now_ms)
            self.log(workload, "RECOUNTED", message=change)
        priority = self.classifier.priority_of(workload.spec) if workload.status.state.holds_nodes else None
        return workload if priority in (None, workload.status.priority) else changed(workload, priority=priority)

    def set_quota_elsewhere(self, held: tuple[HeldQuota, ...]) -> None:
        self.quota_elsewhere.take(held, self)
        for quota_queue in self.usage.count_elsewhere(held):
            self.wakeups.add_freed_quota(quota_queue, quota_queue.nominal)
            self.backlog.reorder(quota_queue)
            self.fleet.note_change()

    def set_extra_limits(self, limits: tuple[HeldQuota, ...]) -> None:
        if limits != self.extra_limits:
            self.extra_limits = limits
            self.fleet.note_change()

    def put(self, workload: Workload) -> None:
        uid = workload.spec.uid
        before = self.workloads.get(uid)
        workload = self._with_drain(self._with_milli_gpus(workload, before))
        if workload.status.drain_at_ms and not (before and before.status.drain_at_ms == workload.status.drain_at_ms):
            message = f"{self.drains.warning(workload.status)} {workload_facts.drain(workload.status)}"
            self.log(workload, "DRAIN_SET", message=message)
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
        for each in (before, workload):
            if each and each.status.state is WorkloadState.CLAIMED:
                self._update_only_victim_of(each)

    def _update_only_victim_of(self, claim: Workload) -> None:
        """Its quota may be offset by the claim's."""
        victims = claim.status.wait.workloads if claim.status.wait else ()
        if len(victims) == 1 and (account := self.usage.accounts.get(victims[0])) and account.leaving:
            self._update_allocation(self.workloads[victims[0]])

    def set_reservation_cooldown(self, uid: str, until_ms: int) -> None:
        """Unlike `put`, it leaves the workload's place in the backlog alone."""
        self._stamp(changed(self.workloads[uid], reserve_again_at_ms=until_ms))

    def keep_from_borrowers(self, reserved: ActiveReservation) -> None:
        if reserved.entry.quota_queue.parent and not reserved.terms.keeps_from_borrowers:
            self.reservations.keep_from_borrowers(reserved)
            self.wake_entries_of(reserved.entry.quota_queue)
            self._stamp(changed(self.workloads[reserved.order_key.uid], reservation=reserved.terms))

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
        accelerators = self.catalog.accelerators
        stranded = stranded_by(workload, self.fleet.nodes, self.fleet.shape_of, accelerators)
        ancestors = reconfigured.ancestors_of(workload, self.tree)
        usage = intervals_of(workload, first_part, at_ms, accelerators, ancestors, stranded)
        for interval in usage:
            self.charge(interval, +1, at_ms, is_admission=not first_part)
        return changed(workload, usage=usage, size=size_of(workload.status))

    def close_usage(self, workload: Workload, at_ms: int, estimated: bool) -> Workload:
        for interval in workload.status.usage:
            end_at_ms = max(at_ms, interval.start_at_ms)
            self.charge(replace(interval, end_at_ms=end_at_ms, estimated=estimated), -1, end_at_ms)
        return changed(workload, usage=(), size=0)

    def reopen_usage(self, workload: Workload, at_ms: int) -> Workload:
        """Charges what it holds now from `at_ms` on."""
        usage, stop = workload.status.usage, workload.status.stop
        if workload.status.state is WorkloadState.STOPPING and stop and stop.unreachable:
            return workload
        at_ms = max([at_ms, *(interval.start_at_ms for interval in usage)])
        next_part = max((interval.part + 1 for interval in usage), default=0)
        self.close_usage(workload, at_ms, estimated=False)
        return self.open_usage(workload, next_part, at_ms)

    def charge(self, interval: Interval, sign: int, since_ms: int, is_admission: bool = False) -> None:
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
        # Each member must know that it never fits, or no longer, since such work is nobody's demand.
        last = self.workloads[equivalents.members[-1].uid].status.wait
        to_all = (wait.cause is WaitCause.NEVER_FITS) != bool(last and last.cause is WaitCause.NEVER_FITS)
        uids = equivalents.set_reason(wait)
        for uid in [each.uid for each in equivalents.members] if to_all else uids:
            if (workload := self.workloads[uid]).status.wait != wait:
                self.set_wait(workload, wait)

    def set_wait(self, workload: Workload, wait: Wait) -> None:
        """Unlike `put`, it leaves the workload's place in line alone."""
        explained = changed(workload, wait=wait)
        self.usage.count_workload(workload, -1)
        self.usage.count_workload(explained, +1)
        self._store(explained, workload)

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
        self.bookings.follow(workload)
        if workload.status.state is WorkloadState.PENDING:
            booking = "" if self.shadow else self.bookings.wanted_by(workload)
            workload = booked_work.enqueue(self, workload, booking) if booking else self._enqueue(workload)
        if workload.status.reservation or uid in self.reservations.by_uid:
            workload = self._update_reservation(workload)
        if workload.status.state.holds_nodes or uid in self.fleet.allocations:
            self._update_allocation(workload)
        if self.migrations.update(workload):
            self._allocate(for_placement.move_id(uid), for_placement.new_place(workload))
            self.wakeups.add(FleetEvent.ROOM)
        self.vacancies.update(workload, self.brakes.admissions_paused)
        self.growing.update(workload)
        self.by_queue.update(workload)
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
        if terms and terms.promised_at_ms and not (before and before.terms is terms):
            for each in self.workloads_on(terms.nodes):
                self._set_deadline(each)
        if before:
            quota_queue = before.entry.quota_queue
            self.wakeups.add(FleetEvent.ROOM)
            self.wakeups.add_freed_quota(quota_queue, before.option.demand)
            if uid not in self.reservations.by_uid and not quota_queue.has_budgets:
                self.wake_entries_of(quota_queue)
        if (keeping := self.reservations.keeping_quota.get(uid)) and not (before and before.terms is terms):
            # Work in its own queue may have been waiting on another queue's reservation, and no longer defers to it.
            self.wake_entries_of(keeping.entry.quota_queue)
        either = before or self.reservations.by_uid.get(uid)
        if either and not (before and terms and before.terms.promised_at_ms == terms.promised_at_ms):
            self.backlog.wake_all(until_a_reservation_changes(either.entry.quota_queue))
        return workload if terms is status.reservation else changed(workload, reservation=terms)

    def wake_entries_of(self, quota_queue: QueueNode) -> None:
        for entry in [each for each in self.backlog.entries_of(quota_queue) if each.wait_lists]:
            self.backlog.wake(entry)

    def _update_allocation(self, workload: Workload) -> None:
        """Charges the quota and takes the nodes of an attempt, or frees them."""
        uid, holds_nodes = workload.spec.uid, workload.status.state.holds_nodes
        could_shrink = self.usage.has_had_extra_pods
        old_account, account = self.usage.update_account(workload)
        for quota_queue in list(self.backlog.everyone.lines) if self.usage.has_had_extra_pods != could_shrink else ():
            # They were parked as entries that no eviction could help.
            self.wake_entries_of(quota_queue)
        if account != old_account:
            self.follow_account(uid, old_account, account)
        before = self.fleet.allocations.get(uid)
        after = for_placement.allocation_with_account(workload, account) if holds_nodes else None
        self._allocate(uid, after)
        if before and not (after and after.ranks == before.ranks):
            self.note_more_room()
        if before and not after:
            self.measurements.set_measured(uid, None)
            self.reservations.note_vacated(before, old_account.quota_queue if old_account else None)

    def _allocate(self, name: str, allocation: Allocation | None) -> None:
        before = self.fleet.allocations.get(name)
        self.fleet.set_allocation(name, allocation)
        self.bookings.follow_allocation(name, before, allocation)
        if self.usage.unusable.has_scattered_pods:
            for each in filter(None, (before, allocation)):
                self.usage.unusable.follow([name for ranks in each.ranks for name in ranks.nodes])

    def follow_account(self, uid: str, before: Account | None, after: Account | None) -> None:
        self.fleet.note_change()
        for account, sign in ((before, -1), (after, +1)):
            if account:
                if account.budgets or account.spared:
                    self.disruption_budgets.count(
                        uid, account.budgets, account.leaving, account.guarantee, account.spared, sign
                    )
                self.backlog.reorder(account.quota_queue)
        if before:
            self.wakeups.add_changed_queue(before.quota_queue)
            self.wakeups.add_freed_quota(before.quota_queue, before.held)

    def note_more_room(self) -> None:
        self.wakeups.add(FleetEvent.ROOM)
        self.fleet.note_change()
