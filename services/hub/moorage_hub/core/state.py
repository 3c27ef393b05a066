"""Everything that the hub knows. Each change to a workload passes through here, which keeps the indexes in step."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from heapq import heappop, heappush
from typing import Any, NamedTuple

from sortedcontainers import SortedList

from moorage.model.config import ConfigObject, ObjectRef, ref_of
from moorage.model.errors import MoorageError, Reason
from moorage.model.federation import COPIED
from moorage.model.ledger import Record
from moorage.model.value import fingerprint, replace
from moorage.model.workload import Dispatch, WaitCause, Wish, Workload, WorkloadSpec
from moorage.model.workload import WorkloadState as S
from moorage.store import history, overload
from moorage.store.queue_tree import OrderKey, build_tree
from moorage.store.routes import first_queue
from moorage.store.store import HUB_NOTE, Store, new_uid
from moorage.store.transitions import changed
from moorage_hub.core.members import Member

_TERM_NOTE = "term"
# No other cluster would end these waits.
_OF_ITS_OWN = (WaitCause.BACKING_OFF, WaitCause.VICTIMS_LEAVING)


class Line(NamedTuple):
    """Waiting workloads that any member would answer alike."""

    # Empty for those that no member would take.
    cluster: str
    likeness: bytes


def dispatch_of(workload: Workload) -> Dispatch:
    return workload.status.dispatch or Dispatch()


def redispatched(workload: Workload, **fields: Any) -> Workload:
    return changed(workload, dispatch=replace(dispatch_of(workload), **fields))


def is_held(workload: Workload) -> bool:
    return workload.spec.held or workload.status.held


def _likeness(spec: WorkloadSpec) -> bytes:
    own = {"uid": "", "name": "", "submitter": "", "created_at_ms": 0, "labels": spec.labels if spec.route else {}}
    return fingerprint(replace(spec, **own))


def _may_move(workload: Workload) -> bool:
    spec, status, dispatch = workload.spec, workload.status, dispatch_of(workload)
    if status.state is not S.PENDING or is_held(workload) or not status.wait or status.wait.cause in _OF_ITS_OWN:
        return False
    # A Job that has run has its finished pods and its volumes where it is.
    ran_there = spec.source == COPIED and status.cluster and status.stop
    return not ran_there and dispatch.edition == dispatch.confirmed and dispatch.wish is Wish.UNSPECIFIED


class State(Store):
    def __init__(self, records: Iterable[Record], addresses: Mapping[str, str], now_ms: int, seed: str) -> None:
        super().__init__(now_ms)
        has_nodes = False
        for record in records:
            self._load(record)
            has_nodes = has_nodes or bool(record.nodes)
        if HUB_NOTE not in self.notes and (has_nodes or self.workloads or any(self.catalog.objects())):
            raise MoorageError(Reason.INVALID_FIELD, "this ledger is a cluster's. Give the hub a database of its own.")
        self.identity = self.notes.get(HUB_NOTE, b"").decode() or new_uid(seed, now_ms)
        self.set_note(HUB_NOTE, self.identity.encode())
        self.term = 0
        self.begin_term(int(self.notes.get(_TERM_NOTE, b"0")))
        names = sorted({*addresses, *(each.status.cluster for each in self.workloads.values() if _is_away(each))})
        self.members = {name: Member(name, addresses.get(name, ""), self.notes, now_ms) for name in names}
        # Workloads that need a member, and those of them that nobody has been asked about, in order.
        self.unplaced: set[str] = set()
        self.unasked: OrderedDict[str, None] = OrderedDict()
        self.lines: dict[Line, SortedList[OrderKey]] = {}
        self._filed: dict[str, tuple[Line, OrderKey]] = {}
        # Rises when a workload that has run comes to wait again.
        self.requeues = 0
        self.config_edition = 0
        self._forgetting: list[tuple[int, str]] = []
        for workload in self._index_loaded():
            self._enter(workload)
        self.settle_config()

    def begin_term(self, after: int) -> None:
        """It is committed before any member hears of it, which a leader that has been deposed cannot do."""
        self.term = max(self.term, after) + 1
        self.set_note(_TERM_NOTE, b"%d" % self.term)

    def set_config(self, ref: ObjectRef, item: ConfigObject | None) -> None:
        """Call `settle_config` after a run of these."""
        if item != self.catalog.get(ref):
            self.catalog.set(ref, item)
            self.journal.config[ref] = item
            self.journal.history.append(history.about_config(self.now_ms, ref, item))

    def settle_config(self) -> None:
        self.tree = build_tree(self.catalog)
        self.config_edition += 1
        for workload in self.workloads.values():
            self._tally(workload, +1)
        self.ask_again()

    def ask_again(self) -> None:
        """For all that no member would take."""
        for line in [each for each in self.lines if not each.cluster]:
            self.ask_about(line)

    def ask_about(self, line: Line) -> None:
        for ticket in self.lines[line]:
            self._need_member(ticket.uid)

    def _need_member(self, uid: str) -> None:
        self.unplaced.add(uid)
        self.unasked[uid] = None

    def put(self, workload: Workload) -> None:
        uid = workload.spec.uid
        if before := self.workloads.get(uid):
            self._tally(before, -1)
            self._leave(before)
            self.requeues += before.status.state.holds_nodes and workload.status.state is S.PENDING
        if workload.status.state.finished and not workload.status.forget_at_ms:
            workload = changed(workload, forget_at_ms=overload.forget_at_ms(self))
        self._index(workload, before)
        self._enter(workload := self._stamp(workload))
        self._tally(workload, +1)

    def tell_member(self, workload: Workload, wish: Wish) -> None:
        self.put(redispatched(workload, wish=wish, edition=dispatch_of(workload).edition + 1))
        self.members[workload.status.cluster].unsent[workload.spec.uid] = None

    def log(self, workload: Workload, event: str, cause: str = "", message: str = "") -> None:
        queue = workload.status.queue or first_queue(workload.spec, self.catalog)
        entry = history.about_workload(self.now_ms, workload, queue, event, cause, message, ())
        self.journal.history.append(replace(entry, cluster=workload.status.cluster))

    def next_expiry_ms(self) -> int | None:
        ends = (each.expires_at_ms for each in self.catalog.budget_changes.values())
        return min(filter(None, (*ends, *(at_ms for at_ms, _ in self._forgetting[:1]))), default=None)

    def expire(self) -> None:
        while self._forgetting and self._forgetting[0][0] <= self.now_ms:
            at_ms, uid = heappop(self._forgetting)
            if (workload := self.workloads.get(uid)) and workload.status.forget_at_ms == at_ms:
                self.forget(workload)
        overload.forget_surplus(self)
        if over := [each for each in self.catalog.budget_changes.values() if 0 < each.expires_at_ms <= self.now_ms]:
            for change in over:
                self.set_config(ref_of(change), None)
            self.settle_config()

    def _tally(self, workload: Workload, sign: int) -> None:
        if workload.status.state is S.PENDING and (branch := self.tree.get(workload.status.queue)):
            for each in branch.path:
                each.usage.pending += sign

    def _enter(self, workload: Workload) -> None:
        spec, status, uid = workload.spec, workload.status, workload.spec.uid
        if status.state.finished:
            heappush(self._forgetting, (status.forget_at_ms, uid))
        elif status.cluster:
            self.members[status.cluster].workloads[uid] = None
        elif not (status.wait or is_held(workload)):
            self._need_member(uid)
        if _may_move(workload):
            line = Line(status.cluster, _likeness(spec))
            ticket = OrderKey(-status.priority, spec.created_at_ms, status.arrival, uid)
            self._filed[uid] = line, ticket
            if line not in self.lines:
                self.lines[line] = SortedList()
            self.lines[line].add(ticket)

    def _leave(self, workload: Workload) -> None:
        uid = workload.spec.uid
        self.unplaced.discard(uid)
        if member := self.members.get(workload.status.cluster):
            member.workloads.pop(uid, None)
        if filed := self._filed.pop(uid, None):
            self.lines[filed[0]].remove(filed[1])
            if not self.lines[filed[0]]:
                del self.lines[filed[0]]

    def queue_of(self, uid: str) -> Line | None:
        """None unless it could move."""
        return self._filed[uid][0] if uid in self._filed else None


def _is_away(workload: Workload) -> bool:
    return bool(workload.status.cluster) and not workload.status.state.finished
