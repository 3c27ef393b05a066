"""Everything that admission knows. Each change passes through here, which keeps the totals and the journal in step."""

from collections import Counter
from collections.abc import Collection, Iterable

from moorage.deciding import history
from moorage.deciding.books import Books
from moorage.deciding.journal import Journal
from moorage.deciding.routes import first_queue
from moorage.deciding.tallies import TallyKeeper
from moorage.deciding.terms import Contract
from moorage.deciding.tree import Branch, Slot, grow
from moorage.model.admission import NodeHealth
from moorage.model.config import ConfigObject, Namespace, ObjectRef
from moorage.model.fleet import Node
from moorage.model.ledger import Record, Sample
from moorage.model.value import replace
from moorage.model.workload import Funding, Interval, Wait, Workload, WorkloadState
from moorage_admission.core import accounts, avoidance, brakes, quota
from moorage_admission.core.accounts import Account, ticket_for
from moorage_admission.core.backlog import Backlog, Bucket, Gauge, Lane, Signal
from moorage_admission.core.claim_index import ClaimIndex
from moorage_admission.core.deadlines import CATCH_UP_MS, Deadlines, Due, next_deadline
from moorage_admission.core.disruptions import Disruptions
from moorage_admission.core.drains import Drains
from moorage_admission.core.filing import Filer
from moorage_admission.core.flavors import Option
from moorage_admission.core.fleet import Fleet
from moorage_admission.core.holdings import seeks_nodes
from moorage_admission.core.meters import Meters
from moorage_admission.core.namespace_quotas import NamespaceQuotas
from moorage_admission.core.node_health import NodeHealthTable, is_suspect
from moorage_admission.core.reservations import Reservations
from moorage_admission.core.usage_scores import UsageScores
from moorage_admission.core.windows import Series, Windows

# What budgets have been charged in the other clusters of a federation.
ELSEWHERE_NOTE = "elsewhere"
# It is there while another scheduler decides.
_SHADOW_NOTE = "shadow"
# When GPU time was last charged. A leader whose clock is behind starts from there, so that no two runs overlap in the
# account. A time that is much further ahead came from a clock that was wrong.
_CLOCK_NOTE = "clock"
_MOST_SKEW_MS = 3_600_000


def _stored(node: Node | None) -> Node | None:
    return replace(node, unmanaged={}, unmanaged_ports=()) if node else None


class State(Books):
    def __init__(self, records: Iterable[Record], now_ms: int) -> None:
        super().__init__(now_ms)
        self.fleet = Fleet()
        self.backlog = Backlog(self.read)
        self.accounts: dict[str, Account] = {}
        self.deadlines = Deadlines()
        self.claims = ClaimIndex()
        # Since the cycle last looked: the gauges that have risen, and the holders whose work has changed.
        self.risen: dict[Gauge, None] = {}
        self.stirred: dict[Branch, None] = {}
        self.reservations = Reservations()
        # How many attempts outside budgets have a protection or a time limit.
        self.known_ends = 0
        # Workloads that have a new place kept for them, and those of them that have stopped in order to move.
        self.moving: set[str] = set()
        self.movers: dict[str, None] = {}
        # Workloads whose vacant ranks can be given nodes.
        self.vacancies: dict[str, None] = {}
        self.disruptions = Disruptions()
        self.namespace_quotas = NamespaceQuotas()
        # Until when the utilisation of each attempt's GPUs has been reported.
        self.measured_until_ms: dict[str, int] = {}
        # GPU-milliseconds since the last sample: "lost", "measured" and "busy".
        self.unsampled = Counter[str]()
        # A hub's workloads that go back to it unless they start at once.
        self.on_trial: dict[str, None] = {}
        self.last_sample: Sample | None = None
        self.demand_changed: dict[Branch, None] = {}
        self.drains = Drains(self.catalog)
        self.config_expires_at_ms: int | None = None
        # Counts the changes to what runs where.
        self.changes = 0
        self._regrow = True
        for record in records:
            self._load(record)
        if now_ms < (charged_at_ms := int(self.notes.get(_CLOCK_NOTE, b"0"))) <= now_ms + _MOST_SKEW_MS:
            self.now_ms = charged_at_ms
        # When sources could last not report or act, and by when they must have made up for it.
        self.deaf_until_ms, self.caught_up_at_ms = self.now_ms, self.now_ms + CATCH_UP_MS
        self.meters = Meters(self.notes)
        self.windows = Windows(self.notes)
        self.brakes = brakes.Brakes(self.notes)
        self.elsewhere = TallyKeeper(ELSEWHERE_NOTE, self.notes)
        self.health = NodeHealthTable(self.notes)
        for name in self.health.records:
            self._place_node(name, self.fleet.nodes[name], False)
        for workload in self._index_loaded():
            self.namespace_quotas.follow(None, workload)
            self.claims.follow(workload, self.workloads)
        self.settle_config()
        self.limit_starts(self.health.unproven)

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
        self._regrow = True

    def read(self, gauge: Gauge) -> int:
        match gauge:
            case Signal.ROOM:
                return self.fleet.free_gpus
            case Signal.CLOCK:
                return self.now_ms
            case (branch, slot, deferring):
                return -branch.used.get(slot, 0) - (branch.kept.get(slot, 0) if deferring else 0)
        return 0

    def take_journal(self) -> Journal:
        for key, meter in self.meters.take_notes().items():
            self.set_note(key, meter)
        if self.brakes.unsaved:
            self.set_note(brakes.NOTE, self.brakes.take_note())
        journal = super().take_journal()
        for each in journal.utilisation:
            self.unsampled.update(measured=each.measured_gpu_ms, busy=each.busy_gpu_ms)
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
            self.limit_starts([name])
        self._place_node(name, node, self.drains.update(name, node, self.now_ms))
        if _stored(node) != _stored(before):
            self.journal.nodes[name] = _stored(node)
            self.risen[Signal.NODES] = None

    def set_health(self, name: str, record: NodeHealth) -> None:
        was_quarantined = name in self.health.quarantined
        self.set_note(*self.health.set(name, record))
        self._place_node(name, self.fleet.nodes[name], False)
        self.limit_starts([name])
        if was_quarantined != (name in self.health.quarantined):
            self.risen[Signal.NODES] = None

    def limit_starts(self, names: Iterable[str]) -> None:
        for name in sorted(names):
            on_node = filter(None, map(self.workloads.get, self.fleet.tenants.get(name, ())))
            if self.health.limit_starts(name, on_node, self.now_ms):
                self.risen[Signal.ROOM] = None
                self.changes += 1

    def _place_node(self, name: str, node: Node | None, drain_changed: bool) -> None:
        closed, record = self.drains.is_closed(name) or name in self.health.quarantined, self.health.records.get(name)
        self.fleet.set_node(name, node, closed, suspect=record is not None and is_suspect(record))
        self.risen[Signal.ROOM] = None
        self.changes += 1
        if self.reservations.holding_nodes:
            closes_at_ms = self.drains.timed.get(name) if drain_changed else None
            self.reservations.follow_node(name, self.fleet.takes_pods(name), closes_at_ms)
        if drain_changed:
            self.risen[Signal.NODES] = None
            for uid in self.fleet.tenants.get(name, ()):
                if uid in self.workloads:
                    self._set_deadline(self.workloads[uid])

    def _update_drains(self, names: Iterable[str]) -> None:
        for name in names:
            if self.drains.update(name, self.fleet.nodes[name], self.now_ms):
                self._place_node(name, self.fleet.nodes[name], True)

    def close_drained_nodes(self) -> None:
        self._update_drains(self.drains.due_by(self.now_ms + 1))

    def contract_of(self, workload: Workload) -> Contract:
        branch = accounts.line_of(workload, self.tree)
        return branch.contract if branch else Contract()

    def deadline_of(self, workload: Workload) -> tuple[int, Due] | None:
        leaving = self.drains.leaving(workload.status) if self.drains.nodes else None
        warn_at_ms = max(1, leaving[0] - self.contract_of(workload).notice_for(workload.spec)) if leaving else None
        return next_deadline(workload, self.catalog.settings, self.now_ms, warn_at_ms)

    def _set_deadline(self, workload: Workload) -> None:
        self.deadlines.set(workload.spec.uid, self.deadline_of(workload))

    def set_config(self, ref: ObjectRef, item: ConfigObject | None, removed_by: str = "") -> None:
        """Call `settle_config` after a run of these."""
        before = self.catalog.get(ref)
        if item == before:
            return
        self.catalog.set(ref, item)
        self.journal.config[ref] = item
        if isinstance(item or before, Namespace):
            selectors = (queue.namespace_selector for queue in self.catalog.queues.values())
            self._regrow = self._regrow or any(each and each.requirements for each in selectors)
            return
        self._regrow = True
        self.journal.history.append(history.about_config(self.now_ms, ref, item, removed_by))

    def settle_config(self) -> bool:
        """Rebuilds the tree and recounts it from the workloads, so that no edit can leave phantom quota."""
        if not self._regrow:
            return False
        self._regrow = False
        self.tree = grow(self.catalog)
        self.brakes.configure(self.catalog, self.now_ms, self.shadow)
        self.backlog = Backlog(self.read)
        self.filer = Filer(self.tree, self.catalog, self.backlog, self.on_trial)
        self.accounts, self.stirred, self.known_ends = {}, {}, 0
        self.reservations.clear()
        self.disruptions.forget_attempts()
        self.changes += 1
        self.risen[Signal.ROOM] = None
        self.windows.configure(self.catalog.settings, self.now_ms)
        self.demand_changed = dict.fromkeys(each for each in self.tree.values() if each.holder and each.holder.sliced)
        self.config_expires_at_ms = min(
            filter(None, (each.expires_at_ms for each in self.catalog.budget_changes.values())), default=None
        )
        self.meters.configure(self.catalog.settings.usage)
        self.scores = UsageScores(self.tree, self.meters, self.backlog)
        for workload in list(self.workloads.values()):
            current = workload
            if workload.status.state.holds_nodes:
                priority = self.filer.priority_of(workload.spec)
                if priority is not None and priority != workload.status.priority:
                    current = replace(workload, status=replace(workload.status, priority=priority))
            current = self._enter(current)
            if current != workload:
                self._store(current, workload)
        if self.drains.configure():
            self._update_drains(list(self.fleet.nodes))
        return True

    def put(self, workload: Workload) -> None:
        uid = workload.spec.uid
        before = self.workloads.get(uid)
        if before:
            self._tally(before, -1)
            if bucket := self.backlog.bucket_of(uid):
                bucket.untold.pop(uid, None)
                self.backlog.remove(uid)
        self._index(workload, before)
        if workload.spec.namespace_quotas or (before and before.spec.namespace_quotas):
            self.namespace_quotas.follow(before, workload)
        if before and workload.status.loss and workload.status.failed_nodes != before.status.failed_nodes:
            # Its vacant ranks may have a node more to go to.
            self.changes += 1
        self._store(self._enter(workload), before)
        self.claims.follow(workload, self.workloads)
        if self.health.unproven:
            assignments = (*workload.status.assignments, *(before.status.assignments if before else ()))
            self.limit_starts(self.health.unproven.intersection(name for each in assignments for name in each.nodes))

    def parks_for_namespace_quota(self, workload: Workload, victims: Collection[str]) -> bool:
        """Takes a waiting workload out of line if its pods could not be created even with these victims gone."""
        if not workload.spec.namespace_quotas:
            return False
        ticket = self.backlog.ticket_of(workload.spec.uid)
        if parked := self.namespace_quotas.park_unless_it_fits(workload, ticket, victims, self.now_ms):
            self.put(workload)
        return parked

    def forget(self, workload: Workload) -> None:
        super().forget(workload)
        self.deadlines.set(workload.spec.uid, None)

    def meter(self, interval: Interval, sign: int, since_ms: int, entry: bool = False) -> None:
        """An interval has opened or closed."""
        self.journal.charge(interval)
        self.meters.add(interval.queue, interval.resources, sign, since_ms, self.now_ms, entry)
        if interval.funding and interval.funding is not Funding.UNFUNDED and interval.gpus:
            gpus = {interval.flavor: float(sign * interval.gpus)}
            for series in (Series.USED, Series.FAST) if interval.funding is Funding.FAST else (Series.USED,):
                self.set_note(*self.windows.add(series, interval.queue, gpus, since_ms, self.now_ms))
        self.scores.rescore(interval.queue, self.now_ms)

    def pencil(self, lane: Lane, option: Option, sign: int) -> None:
        """Charges, or takes back, an admission that is only proposed."""
        quota.use(lane.holder, option.demand, sign)
        self.scores.pencil(lane.branch, option.resources, sign, self.now_ms)
        self.backlog.reorder(lane.holder)
        if sign < 0:
            self._freed(lane.holder, option.demand)

    def _freed(self, holder: Branch, slots: Iterable[Slot]) -> None:
        for branch in holder.path:
            for slot in slots:
                if slot in branch.quota:
                    self.risen[branch, slot, False] = self.risen[branch, slot, True] = None

    def tell(self, bucket: Bucket, wait: Wait) -> None:
        """Gives a bucket its reason. Storing it on every member at each change would cost as much as the backlog."""
        if bucket.excluded_nodes:
            wait = avoidance.explained(wait, bucket.excluded_nodes)
        if bucket.wait is None or bucket.wait.cause != wait.cause:
            bucket.untold[bucket.tickets[0].uid] = None
        bucket.wait = wait
        for uid in bucket.untold:
            workload = self.workloads[uid]
            if workload.status.wait != wait:
                self._store(replace(workload, status=replace(workload.status, wait=wait)), workload)
        bucket.untold = {}

    def log(
        self, workload: Workload, event: str, cause: str = "", message: str = "", related: tuple[str, ...] = ()
    ) -> None:
        if workload.spec.origin and not workload.status.cluster:
            # A copy has no story until the hub has vouched for it.
            return
        queue = workload.status.queue or first_queue(workload.spec, self.catalog)
        self.journal.history.append(
            history.about_workload(self.now_ms, workload, queue, event, cause, message, related)
        )

    def _store(self, workload: Workload, before: Workload | None) -> None:
        workload = self._stamp(workload)
        wait, waited = workload.status.wait, before.status.wait if before else None
        if wait and workload.status.state is WorkloadState.PENDING and (waited is None or waited.cause != wait.cause):
            self.log(workload, "WAITING", wait.cause.name, wait.message)

    def _enter(self, workload: Workload) -> Workload:
        """Brings every index up to date with a workload, and returns it as it was filed."""
        if workload.status.state is WorkloadState.PENDING:
            workload = self._file(workload)
        elif self.reservations.resting:
            self.reservations.resting.pop(workload.spec.uid, None)
        if workload.status.reservation or workload.spec.uid in self.reservations.by_uid:
            workload = self._reserve(workload)
        self._hold(workload)
        if workload.status.moving_to or self.moving:
            self._keep_new_place(workload)
        if self.vacancies or workload.status.loss or workload.status.provisioning:
            self._note_vacancies(workload)
        self._tally(workload, +1)
        self._set_deadline(workload)
        return workload

    def _reserve(self, workload: Workload) -> Workload:
        uid, status = workload.spec.uid, workload.status
        before = self.reservations.by_uid.get(uid)
        terms = self.reservations.refile(uid, status.reservation, self.backlog.bucket_of(uid), self.fleet)
        if terms is not status.reservation:
            workload = replace(workload, status=replace(status, reservation=terms))
        self.changes += 1
        if before:
            self.risen[Signal.ROOM] = None
            self._freed(before.lane.holder, before.option.demand)
        if before and uid not in self.reservations.by_uid and not before.lane.holder.sliced:
            for other in [each for each in self.backlog.lanes_of(before.lane.holder) if each.gates]:
                self.backlog.wake(other)
        return workload

    def _keep_new_place(self, workload: Workload) -> None:
        uid, status = workload.spec.uid, workload.status
        if status.moving_to and status.state is WorkloadState.PENDING:
            self.movers[uid] = None
        else:
            self.movers.pop(uid, None)
        if status.moving_to or uid in self.moving:
            (self.moving.add if status.moving_to else self.moving.discard)(uid)
            self.fleet.set_allocation(accounts.move_id(uid), accounts.new_place(workload))
            self.risen[Signal.ROOM] = None

    def _note_vacancies(self, workload: Workload) -> None:
        status = workload.status
        paused = self.brakes.admissions_paused and status.state is WorkloadState.CLAIMED
        if (status.loss or status.provisioning) and seeks_nodes(status) and not paused:
            self.vacancies[workload.spec.uid] = None
        else:
            self.vacancies.pop(workload.spec.uid, None)

    def _hold(self, workload: Workload) -> None:
        uid, holds = workload.spec.uid, workload.status.state.holds_nodes
        held = self.fleet.allocations.get(uid)
        if not (holds or held):
            return
        before, account = self.accounts.pop(uid, None), accounts.account_of(workload, self.tree, self.windows)
        if account:
            self.accounts[uid] = account
        if account != before:
            self.changes += 1
            for each, sign in ((before, -1), (account, +1)):
                if each:
                    accounts.charge(uid, each, sign)
                    self.known_ends += sign * each.timed
                    if each.budgets or each.spared:
                        self.disruptions.count(uid, each.budgets, each.leaving, each.spared, sign)
                    self.backlog.reorder(each.holder)
            if before:
                self.stirred[before.holder] = None
                self._freed(before.holder, before.held)
        allocation = accounts.described(workload, account) if holds else None
        self.fleet.set_allocation(uid, allocation)
        if not holds:
            self.measured_until_ms.pop(uid, None)
        if held and not (allocation and allocation.ranks == held.ranks):
            self.risen[Signal.ROOM] = None
            self.changes += 1
            if self.reservations.by_uid and not allocation:
                names = [name for each in held.ranks for name in each.nodes]
                self.reservations.vacated[uid] = before.holder if before else None, names

    def _tally(self, workload: Workload, sign: int) -> None:
        state = workload.status.state
        if not state.finished and (branch := accounts.line_of(workload, self.tree)):
            for each in branch.path:
                if state is WorkloadState.PENDING:
                    each.pending += sign
                else:
                    each.admitted += sign
            if branch.holder and branch.holder.sliced:
                path = branch.path[: branch.path.index(branch.holder) + 1]
                accounts.tally_demand(workload, path, sign, self.windows)
                for each in path:
                    self.demand_changed[each] = None

    def _file(self, workload: Workload) -> Workload:
        uid, status = workload.spec.uid, workload.status
        queue, priority, found = self.filer.file(workload)
        if workload.spec.namespace_quotas and isinstance(found, Bucket):
            found = self.namespace_quotas.wait_of(workload, ticket_for(workload, priority)) or found
        if isinstance(found, Wait):
            wait: Wait | None = found
        else:
            self.backlog.add(found, ticket_for(workload, priority))
            if found.tickets[0].uid == uid and len(found.tickets) > 1:
                self.stirred |= dict.fromkeys(lane.holder for lane in found.lanes)
            wait = found.wait or (status.wait if status.wait and status.wait.cause.is_transient else None)
            if wait is None:
                found.untold[uid] = None
                self.backlog.ask_again(found)
        return replace(workload, status=replace(status, queue=queue, priority=priority, wait=wait))
