"""Everything that admission knows. Each change passes through here, which keeps the totals and the journal in step."""

from collections.abc import Iterable

from moorage.model.config import ConfigObject, Namespace, ObjectRef, Sharing, ref_of
from moorage.model.fleet import Node, Ranks
from moorage.model.ledger import HistoryEntry, Record
from moorage.model.value import replace
from moorage.model.workload import Interval, Wait, Workload, WorkloadSpec, WorkloadState
from moorage_admission.core import accounts, quota
from moorage_admission.core.accounts import Account
from moorage_admission.core.backlog import Backlog, Bucket, Gauge, Lane, Signal
from moorage_admission.core.catalog import Catalog
from moorage_admission.core.deadlines import Deadlines, next_deadline
from moorage_admission.core.filing import Filer, ticket_for
from moorage_admission.core.flavors import Option
from moorage_admission.core.fleet import Fleet
from moorage_admission.core.journal import Journal
from moorage_admission.core.meters import NOTE_PREFIX, Meters
from moorage_admission.core.tree import Branch, grow

REVISION_NOTE = "revision"
# The revision of the latest workload to be forgotten. A watcher that is further back may have missed its end.
FORGOTTEN_NOTE = "forgotten"
MAX_INLINE_RANKS = 10_000


def _stored(node: Node | None) -> Node | None:
    return replace(node, unmanaged={}, unmanaged_ports=()) if node else None


class State:
    def __init__(self, records: Iterable[Record], now_ms: int) -> None:
        self.now_ms = now_ms
        self.journal = Journal()
        self.catalog = Catalog()
        self.fleet = Fleet()
        self.workloads: dict[str, Workload] = {}
        # The uids that have each (namespace, name), oldest first.
        self.named: dict[tuple[str, str], list[str]] = {}
        self.notes: dict[str, bytes] = {}
        self.tree: dict[str, Branch] = {}
        self.backlog = Backlog(self.read)
        self.accounts: dict[str, Account] = {}
        self.deadlines = Deadlines()
        # For each claim, the victims that have yet to leave; the reverse of that; and the claims that wait for none.
        self.claims: dict[str, set[str]] = {}
        self.awaited: dict[str, dict[str, None]] = {}
        self.ripe: dict[str, None] = {}
        # Since the cycle last looked: the gauges that have risen, and the holders whose work has changed.
        self.risen: dict[Gauge, None] = {}
        self.stirred: dict[Branch, None] = {}
        # Counts the changes to what runs where.
        self.changes = 0
        self._regrow = True
        self._by_usage: list[Branch] = []
        self._scored_at_ms = 0
        for record in records:
            self._load(record)
        self.revision = int(self.notes.get(REVISION_NOTE, b"0"))
        self.meters = Meters(self.notes)
        for workload in sorted(self.workloads.values(), key=lambda each: each.status.arrival):
            self._name(workload)
            self._follow_claims(workload)
        self.settle_config()

    def _load(self, record: Record) -> None:
        for item in record.config.objects():
            self.catalog.set(ref_of(item), item)
        for node in record.nodes:
            self.fleet.set_node(node.name, node)
        self.workloads |= {workload.spec.uid: workload for workload in record.workloads}
        self.notes |= {note.key: note.value for note in record.notes}

    def read(self, gauge: Gauge) -> int:
        match gauge:
            case Signal.ROOM:
                return self.fleet.free_gpus
            case Signal.CLOCK:
                return self.now_ms
            case (branch, slot):
                return -branch.used.get(slot, 0)
        return 0

    def take_journal(self) -> Journal:
        journal, self.journal = self.journal, Journal()
        if journal.workloads:
            journal.note(REVISION_NOTE, b"%d" % self.revision)
        return journal

    def set_note(self, key: str, value: bytes | None) -> None:
        if self.notes.get(key) == value:
            return
        if value is None:
            del self.notes[key]
        else:
            self.notes[key] = value
        self.journal.note(key, value)

    def set_node(self, name: str, node: Node | None) -> None:
        before = self.fleet.nodes.get(name)
        if node == before:
            return
        self.fleet.set_node(name, node)
        self.risen[Signal.ROOM] = None
        self.changes += 1
        if _stored(node) != _stored(before):
            self.journal.nodes[name] = _stored(node)
            self.risen[Signal.NODES] = None

    def set_config(self, ref: ObjectRef, item: ConfigObject | None) -> None:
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
        event = "CONFIGURED" if item else "REMOVED"
        self.journal.history.append(HistoryEntry(at_ms=self.now_ms, subject=f"{ref.kind}/{ref.name}", event=event))

    def settle_config(self) -> bool:
        """Rebuilds the tree and recounts it from the workloads, so that no edit can leave phantom quota."""
        if not self._regrow:
            return False
        self._regrow = False
        self.tree = grow(self.catalog)
        self.backlog = Backlog(self.read)
        self._filer = Filer(self.tree, self.catalog, self.backlog)
        self.accounts, self.stirred = {}, {}
        self.changes += 1
        self.meters.configure(self.catalog.settings.usage)
        self._by_usage = [each for each in self.tree.values() if any(b.sharing is Sharing.USAGE for b in each.path)]
        self._scored_at_ms = 0
        for workload in list(self.workloads.values()):
            current = workload
            if workload.status.state.holds_nodes:
                priority = self._filer.priority_of(workload.spec)
                if priority is not None and priority != workload.status.priority:
                    current = replace(workload, status=replace(workload.status, priority=priority))
            current = self._enter(current)
            if current != workload:
                self._store(current, workload)
        return True

    def put(self, workload: Workload) -> None:
        uid = workload.spec.uid
        before = self.workloads.get(uid)
        if before is None:
            self._name(workload)
        else:
            self._tally(before, -1)
            if bucket := self.backlog.bucket_of(uid):
                bucket.untold.pop(uid, None)
                self.backlog.remove(uid)
        self._store(self._enter(workload), before)
        self._follow_claims(workload)

    def priority_of(self, spec: WorkloadSpec) -> int | None:
        return self._filer.priority_of(spec)

    def forget(self, workload: Workload) -> None:
        """Drops a finished workload. Its history and usage stay in the ledger."""
        spec = workload.spec
        del self.workloads[spec.uid]
        self.journal.workloads[spec.uid] = None
        self.named[spec.namespace, spec.name].remove(spec.uid)
        if not self.named[spec.namespace, spec.name]:
            del self.named[spec.namespace, spec.name]
        self.set_note(FORGOTTEN_NOTE, b"%d" % max(self.forgotten, workload.status.revision))

    @property
    def forgotten(self) -> int:
        return int(self.notes.get(FORGOTTEN_NOTE, b"0"))

    def meter(self, interval: Interval, sign: int, since_ms: int, entry: bool = False) -> None:
        """An interval has opened or closed."""
        self.journal.charge(interval)
        stored = self.meters.add(interval.queue, interval.resources, sign, since_ms, self.now_ms, entry)
        self.set_note(NOTE_PREFIX + interval.queue, stored)
        if branch := self.tree.get(interval.queue):
            self._score(branch)

    def pencil(self, lane: Lane, option: Option, sign: int) -> None:
        """Charges, or takes back, an admission that is only proposed."""
        quota.use(lane.holder, option.demand, sign)
        if lane.branch.inner:
            pencilled, name = self.meters.pencilled, lane.branch.name
            if sign > 0:
                pencilled[name] = pencilled.get(name, 0) + self.meters.entry_penalty(option.resources)
            else:
                pencilled.pop(name, None)
            self._score(lane.branch)
        self.backlog.reorder(lane.holder)
        if sign < 0:
            for gauge in [(each, slot) for each in lane.holder.path for slot in option.demand]:
                self.risen[gauge] = None

    def refresh_scores(self) -> None:
        """Usage changes with time alone."""
        if self._by_usage and self.now_ms >= self._scored_at_ms + self.meters.refresh_ms:
            self._scored_at_ms = self.now_ms
            for branch in self._by_usage:
                branch.usage[0] = self.meters.score(branch, self.now_ms)
            for holder in dict.fromkeys(branch.holder for branch in self._by_usage if branch.holder):
                self.backlog.reorder(holder)

    def _score(self, line: Branch) -> None:
        for branch in line.path if line.inner else ():
            if any(cell is branch.usage for cell in line.inner):
                branch.usage[0] = self.meters.score(branch, self.now_ms)
        if line.inner and line.holder:
            self.backlog.reorder(line.holder)

    def tell(self, bucket: Bucket, wait: Wait) -> None:
        """Gives a bucket its reason. Storing it on every member at each change would cost as much as the backlog."""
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
        spec, status = workload.spec, workload.status
        placed = event == WorkloadState.ADMITTED.name and spec.pods <= MAX_INLINE_RANKS
        entry = HistoryEntry(
            at_ms=self.now_ms,
            uid=spec.uid,
            subject=f"{spec.namespace}/{spec.name}",
            attempt=status.attempt,
            event=event,
            cause=cause,
            message=message,
            queue=status.queue or self._filer.first_queue(spec),
            related=related,
            ranks=tuple(Ranks(each.nodes) for each in status.assignments) if placed else (),
        )
        self.journal.history.append(entry)

    def _name(self, workload: Workload) -> None:
        self.named.setdefault((workload.spec.namespace, workload.spec.name), []).append(workload.spec.uid)

    def _store(self, workload: Workload, before: Workload | None) -> None:
        self.revision += 1
        workload = replace(workload, status=replace(workload.status, revision=self.revision))
        self.workloads[workload.spec.uid] = self.journal.workloads[workload.spec.uid] = workload
        wait, waited = workload.status.wait, before.status.wait if before else None
        if wait and workload.status.state is WorkloadState.PENDING and (waited is None or waited.cause != wait.cause):
            self.log(workload, "WAITING", wait.cause.name, wait.message)

    def _enter(self, workload: Workload) -> Workload:
        """Brings every index up to date with a workload, and returns it as it was filed."""
        if workload.status.state is WorkloadState.PENDING:
            workload = self._file(workload)
        self._hold(workload)
        self._tally(workload, +1)
        self.deadlines.set(workload.spec.uid, next_deadline(workload, self.catalog.settings))
        return workload

    def _hold(self, workload: Workload) -> None:
        uid, holds = workload.spec.uid, workload.status.state.holds_nodes
        held = self.fleet.allocations.get(uid)
        if not (holds or held):
            return
        before, account = self.accounts.pop(uid, None), accounts.account_of(workload, self.tree)
        if account:
            self.accounts[uid] = account
        if account != before:
            self.changes += 1
            for each, sign in ((before, -1), (account, +1)):
                if each:
                    accounts.charge(uid, each, sign)
                    self.backlog.reorder(each.holder)
            if before:
                self.stirred[before.holder] = None
                self.risen |= {(each, slot): None for each in before.holder.path for slot in before.held}
        allocation = accounts.described(workload, account) if holds else None
        self.fleet.set_allocation(uid, allocation)
        if held and not (allocation and allocation.ranks == held.ranks):
            self.risen[Signal.ROOM] = None
            self.changes += 1

    def _follow_claims(self, workload: Workload) -> None:
        uid, status = workload.spec.uid, workload.status
        if status.state is not WorkloadState.CLAIMED:
            self.ripe.pop(uid, None)
            for victim in self.claims.pop(uid, ()):
                del self.awaited[victim][uid]
        elif uid not in self.claims:
            named = (self.workloads.get(victim) for victim in (status.wait.workloads if status.wait else ()))
            # One that was told to stop later is in another attempt, and has long since left these nodes.
            self.claims[uid] = {
                each.spec.uid
                for each in named
                if each
                and each.status.state is WorkloadState.STOPPING
                and each.status.stop
                and each.status.stop.at_ms <= status.admitted_at_ms
            }
            for victim in self.claims[uid]:
                self.awaited.setdefault(victim, {})[uid] = None
            if not self.claims[uid]:
                self.ripe[uid] = None
        for claimant in () if status.state.holds_nodes else self.awaited.pop(uid, ()):
            self.claims[claimant].remove(uid)
            if not self.claims[claimant]:
                self.ripe[claimant] = None

    def _tally(self, workload: Workload, sign: int) -> None:
        state = workload.status.state
        if not state.finished and (branch := accounts.line_of(workload, self.tree)):
            for each in branch.path:
                if state is WorkloadState.PENDING:
                    each.pending += sign
                else:
                    each.admitted += sign

    def _file(self, workload: Workload) -> Workload:
        uid, status = workload.spec.uid, workload.status
        queue, priority, found = self._filer.file(workload)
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
