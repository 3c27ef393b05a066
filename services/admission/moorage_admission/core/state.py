"""Everything that admission knows. Each change passes through here, which keeps the totals and the journal in step."""

from collections.abc import Iterable

from moorage.model.config import ConfigObject, Namespace, ObjectRef, ref_of
from moorage.model.fleet import Node, Ranks
from moorage.model.ledger import HistoryEntry, Record
from moorage.model.value import replace
from moorage.model.workload import Wait, Workload, WorkloadState
from moorage_admission.core.backlog import Backlog, Bucket, Gauge, Signal, Ticket
from moorage_admission.core.catalog import Catalog
from moorage_admission.core.filing import bucket_for, queue_name
from moorage_admission.core.fleet import Fleet
from moorage_admission.core.holdings import allocation_of, held_by, under_quota
from moorage_admission.core.journal import Journal
from moorage_admission.core.tree import Branch, Demand, grow

REVISION_NOTE = "revision"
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
        # Gauges that have risen since the cycle last looked.
        self.risen: dict[Gauge, None] = {}
        self._regrow = True
        for record in records:
            self._load(record)
        self.revision = int(self.notes.get(REVISION_NOTE, b"0"))
        for workload in sorted(self.workloads.values(), key=lambda each: each.status.arrival):
            self._name(workload)
            if workload.status.state.holds_nodes:
                self.fleet.set_allocation(workload.spec.uid, allocation_of(workload))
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
                return branch.available(slot)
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

    def settle_config(self) -> None:
        """Rebuilds the tree and recounts it from the workloads, so that no edit can leave phantom quota."""
        if not self._regrow:
            return
        self._regrow = False
        self.tree = grow(self.catalog)
        self.backlog = Backlog(self.read)
        for workload in list(self.workloads.values()):
            if workload.status.state is WorkloadState.PENDING:
                filed = self._file(workload)
                self._tally(filed, +1)
                if filed != workload:
                    self._store(filed, workload)
            else:
                self._tally(workload, +1)
                self._charge(workload, +1)

    def put(self, workload: Workload) -> None:
        uid, status = workload.spec.uid, workload.status
        before = self.workloads.get(uid)
        if before is None:
            self._name(workload)
        else:
            self._tally(before, -1)
            self._unfile(uid)
        was_holding = before is not None and before.status.state.holds_nodes
        same = before and was_holding and status.state.holds_nodes and before.status.assignments is status.assignments
        if not same:
            if before and was_holding:
                self._charge(before, -1)
                self.risen[Signal.ROOM] = None
            self._charge(workload, +1)
            if was_holding or status.state.holds_nodes:
                self.fleet.set_allocation(uid, allocation_of(workload) if status.state.holds_nodes else None)
        if status.state is WorkloadState.PENDING:
            workload = self._file(workload)
        self._tally(workload, +1)
        self._store(workload, before)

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

    def log(self, workload: Workload, event: str, cause: str = "", message: str = "") -> None:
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
            queue=status.queue or queue_name(spec),
            ranks=tuple(Ranks(each.nodes) for each in status.assignments) if placed else (),
        )
        self.journal.history.append(entry)

    def charge(self, branch: Branch, demand: Demand, sign: int) -> None:
        branch.charge(demand, sign)
        if sign < 0:
            self.risen |= {(each, slot): None for each in branch.path for slot in demand}

    def _name(self, workload: Workload) -> None:
        self.named.setdefault((workload.spec.namespace, workload.spec.name), []).append(workload.spec.uid)

    def _store(self, workload: Workload, before: Workload | None) -> None:
        self.revision += 1
        workload = replace(workload, status=replace(workload.status, revision=self.revision))
        self.workloads[workload.spec.uid] = self.journal.workloads[workload.spec.uid] = workload
        wait, waited = workload.status.wait, before.status.wait if before else None
        if wait and (waited is None or waited.cause != wait.cause):
            self.log(workload, "WAITING", wait.cause.name, wait.message)

    def _account(self, workload: Workload) -> Branch | None:
        """An attempt stays charged to the quota that admitted it, even if its own queue is moved or deleted."""
        status = workload.status
        branch = self.tree.get(status.queue)
        if not status.state.holds_nodes or (branch and branch.holder and branch.holder.name == status.quota_queue):
            return branch
        return self.tree.get(status.quota_queue, branch)

    def _charge(self, workload: Workload, sign: int) -> None:
        if workload.status.state.holds_nodes and (branch := self._account(workload)):
            self.charge(branch, under_quota(held_by(workload)), sign)

    def _tally(self, workload: Workload, sign: int) -> None:
        state = workload.status.state
        if not state.finished and (branch := self._account(workload)):
            for each in branch.path:
                if state.holds_nodes:
                    each.admitted += sign
                else:
                    each.pending += sign

    def _unfile(self, uid: str) -> None:
        if bucket := self.backlog.bucket_of(uid):
            bucket.untold.pop(uid, None)
            self.backlog.remove(uid)

    def _file(self, workload: Workload) -> Workload:
        spec, status = workload.spec, workload.status
        priority = self.catalog.priority_of(spec) or 0
        found = bucket_for(spec, self.tree, self.catalog, self.backlog)
        if isinstance(found, Wait):
            wait: Wait | None = found
        else:
            self.backlog.add(found, Ticket(-priority, spec.created_at_ms, status.arrival, spec.uid))
            wait = found.wait or (status.wait if status.wait and status.wait.cause.is_transient else None)
            if wait is None:
                found.untold[spec.uid] = None
        return replace(workload, status=replace(status, queue=queue_name(spec), priority=priority, wait=wait))
