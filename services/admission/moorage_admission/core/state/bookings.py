"""The bookings: whom each keeps off its nodes, and the work that waits for it or runs in it."""

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterable
from operator import attrgetter

import msgspec

from moorage.model.calendar import BOOKING_LABEL
from moorage.model.config import Booking, ref_of
from moorage.model.placement import Allocation
from moorage.model.workload import Interval, Workload, WorkloadState
from moorage.store import quota
from moorage.store.queue_tree import Demand, OrderKey, QueueNode
from moorage.store.store import Store
from moorage.store.terms import RunTerms
from moorage_admission.core.queue.backlog import EquivalenceClass
from moorage_admission.core.state.deadlines import Deadlines

NOTE_PREFIX = "booking/"
# Followed by a booking's name, once it has begun. It holds the open intervals of its idle GPUs.
_BEGUN_NOTE = f"{NOTE_PREFIX}begun/"
# Followed by a uid. It holds the name of the booking in which that attempt was started.
_RUN_NOTE = f"{NOTE_PREFIX}run/"
# Followed by the name of a booking that is over. Labelled work that had arrived by this revision is ordinary work.
_OVER_NOTE = f"{NOTE_PREFIX}over/"
# Work that takes longer than this to leave may not use a booking's idle nodes.
_LONGEST_GUEST_EXIT_MS = 300_000


def turnover_ms(queue: QueueNode | None) -> int:
    """How long a queue's work usually takes to leave."""
    return (queue.run_terms if queue else RunTerms()).usual_leaving_ms()


def _has_guests(queue: QueueNode, but: QueueNode) -> bool:
    """Whether work below it starts with no protection, as only that may run on idle booked nodes."""
    if queue is but:
        return False
    if queue.children:
        return any(_has_guests(each, but) for each in queue.children)
    return bool(queue.quota_queue and (queue.quota_queue.has_budgets or not queue.run_terms.min_runtime_ms))


def hold_quota(quota_queue: QueueNode, amounts: Demand, sign: int) -> None:
    """Idle booked GPUs count against the queue's own quota. Its cohort may still borrow them, to run on those nodes.

    A cohort that cannot would seem to have quota to spare, and borrowers would take the nodes of those within theirs.
    """
    quota.use(quota_queue, amounts, sign)
    if quota_queue.parent and _has_guests(quota_queue.path[-1], but=quota_queue):
        lent = {what: amount for what, amount in amounts.items() if what not in quota_queue.private}
        quota.use(quota_queue.parent, lent, -sign)


class ActiveBooking:
    def __init__(self, config: Booking) -> None:
        self.config, self.node_set = config, frozenset(config.nodes)
        self.has_begun = False
        # What its nodes have, and the part of that for which it holds quota. `keeping.py` works them out.
        self.milli_gpus = 0
        self.quota_needed: Demand = {}
        # The quota that it holds for its idle GPUs, and their open intervals.
        self.held: tuple[QueueNode, Demand] | None = None
        self.usage: tuple[Interval, ...] = ()
        # Until it holds any: the GPUs that it keeps idle ahead of its start, which its queue may not use elsewhere.
        self.idle_before_start: tuple[QueueNode, Demand] | None = None
        self.runs: dict[str, None] = {}
        # Its waiting work by equivalence class, once it has begun, and what placement has refused as things stand.
        self.lines: dict[Hashable, EquivalenceClass] = {}
        self.refused: set[Hashable] = set()
        # Whether its nodes, and the totals of its runs, must be looked at again.
        self.nodes_changed = self.runs_changed = True
        # Whether it has stopped another quota queue's work since its own queue was last brought within its quota.
        self.displaced_others = False
        self.review_at_ms = 0

    @property
    def name(self) -> str:
        return self.config.name

    def admits(self, now_ms: int, protection_ms: int, leaving_ms: int, funded: bool) -> bool:
        """Whether other work may start on its nodes: it can be gone by the start, or makes way while they are idle."""
        if self.has_begun:
            return not (protection_ms or funded) and leaving_ms <= _LONGEST_GUEST_EXIT_MS
        # Protection starts only once the run's own victims have left.
        protected_until_ms = now_ms + leaving_ms + protection_ms if protection_ms else now_ms
        return protected_until_ms + leaving_ms < self.config.start_at_ms


class Bookings:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.by_name = {name: ActiveBooking(each) for name, each in store.catalog.bookings.items()}
        self._index_nodes()
        # The booking of each attempt that was started in one.
        self.of_run: dict[str, ActiveBooking] = {}
        # The unfinished workloads with each booking's label.
        self.labelled: dict[str, dict[str, None]] = {}
        self._label_of: dict[str, str] = {}
        self._filed: dict[str, tuple[ActiveBooking, Hashable, OrderKey]] = {}
        # When other runs must be told to leave, and those for which that must be worked out again.
        self.notices = Deadlines()
        self.changed_runs: dict[str, None] = {}
        # Those that a brake has kept from being stopped for a booking.
        self.overdue: set[str] = set()
        self._load()

    def _load(self) -> None:
        for key, note in self._store.notes.items() if self.by_name else ():
            if key.startswith(_BEGUN_NOTE):
                booking = self.by_name[key.removeprefix(_BEGUN_NOTE)]
                booking.has_begun, booking.usage = True, msgspec.msgpack.decode(note, type=tuple[Interval, ...])
            elif key.startswith(_RUN_NOTE):
                self._add_run(self.by_name[note.decode()], key.removeprefix(_RUN_NOTE))

    def _index_nodes(self) -> None:
        self._by_node: dict[str, list[ActiveBooking]] = {}
        for booking in self.by_name.values():
            for name in booking.config.nodes:
                self._by_node.setdefault(name, []).append(booking)

    def on(self, names: Iterable[str]) -> list[ActiveBooking]:
        """Those that have any of these nodes, earliest first."""
        found = dict.fromkeys(each for name in names for each in self._by_node.get(name, ()))
        return sorted(found, key=attrgetter("config.start_at_ms"))

    def is_in_use(self, name: str) -> bool:
        """Whether a booking that has begun has this node."""
        return any(each.has_begun for each in self._by_node.get(name, ()))

    def closed_to(self, now_ms: int, protection_ms: int, leaving_ms: int, funded: bool = False) -> tuple[str, ...]:
        """The booked nodes on which such work may not start."""
        closed = (each for each in self.by_name.values() if not each.admits(now_ms, protection_ms, leaving_ms, funded))
        return tuple([name for each in closed for name in each.config.nodes])

    def put(self, config: Booking) -> ActiveBooking:
        """Stores a new booking, or one whose nodes or queue name have changed."""
        booking = self.by_name.setdefault(config.name, ActiveBooking(config))
        booking.config, booking.node_set, booking.nodes_changed = config, frozenset(config.nodes), True
        self._store.catalog.set(ref_of(config), config)
        self._store.journal.config[ref_of(config)] = config
        self._store.set_note(_OVER_NOTE + config.name, None)
        self._index_nodes()
        return booking

    def remove(self, booking: ActiveBooking) -> None:
        """Its labelled work must then be filed again."""
        store, ref = self._store, ref_of(booking.config)
        for uid in list(booking.runs):
            self._remove_run(uid)
        del self.by_name[booking.name]
        self.overdue.clear()
        store.catalog.set(ref, None)
        store.journal.config[ref] = None
        store.set_note(_BEGUN_NOTE + booking.name, None)
        if booking.name in self.labelled:
            store.set_note(_OVER_NOTE + booking.name, b"%d" % store.revision)
        self._index_nodes()

    def set_usage(self, booking: ActiveBooking, usage: tuple[Interval, ...]) -> None:
        """The first call is its beginning."""
        booking.has_begun, booking.usage = True, usage
        self._store.set_note(_BEGUN_NOTE + booking.name, msgspec.msgpack.encode(usage))

    def set_held(self, booking: ActiveBooking, held: tuple[QueueNode, Demand] | None) -> None:
        for each, sign in ((booking.held, -1), (held, +1)):
            if each:
                hold_quota(*each, sign)
        booking.held = held

    def add_run(self, booking: ActiveBooking, uid: str) -> None:
        self._add_run(booking, uid)
        self._store.set_note(_RUN_NOTE + uid, booking.name.encode())

    def _add_run(self, booking: ActiveBooking, uid: str) -> None:
        self.of_run[uid], booking.runs[uid] = booking, None

    def _remove_run(self, uid: str) -> None:
        booking = self.of_run.pop(uid)
        del booking.runs[uid]
        booking.runs_changed = True
        booking.refused.clear()
        self._store.set_note(_RUN_NOTE + uid, None)

    def wanted_by(self, workload: Workload) -> str:
        """The name in its label, unless that booking has ended or been cancelled since it arrived."""
        name = workload.spec.labels.get(BOOKING_LABEL, "")
        over_at = self._store.notes.get(_OVER_NOTE + name) if name else None
        return "" if over_at and 0 < workload.status.arrival <= int(over_at) else name

    def file(self, booking: ActiveBooking, equivalents: EquivalenceClass, order_key: OrderKey) -> None:
        """`equivalents` is new, and takes over its line's members, as it knows the present configuration."""
        if before := booking.lines.get(equivalents.key):
            equivalents.members, equivalents.wait = before.members, before.wait
        insort(equivalents.members, order_key)
        booking.lines[equivalents.key] = equivalents
        self._filed[order_key.uid] = booking, equivalents.key, order_key

    def line_of(self, uid: str) -> tuple[ActiveBooking, Hashable] | None:
        filed = self._filed.get(uid)
        return (filed[0], filed[1]) if filed else None

    def _unfile(self, uid: str) -> None:
        booking, key, order_key = self._filed.pop(uid)
        members = booking.lines[key].members
        del members[bisect_left(members, order_key)]
        if not members:
            del booking.lines[key]

    def follow(self, workload: Workload) -> None:
        """Call it for each change of a workload, before that is filed."""
        uid, state = workload.spec.uid, workload.status.state
        name = "" if state.finished else workload.spec.labels.get(BOOKING_LABEL, "")
        if name != self._label_of.get(uid, ""):
            self._relabel(uid, name)
        if uid in self._filed:
            self._unfile(uid)
        if state not in (WorkloadState.ADMITTED, WorkloadState.RUNNING):
            self.overdue.discard(uid)
        if booking := self.of_run.get(uid):
            booking.runs_changed = True
            if not state.holds_nodes:
                self._remove_run(uid)

    def _relabel(self, uid: str, name: str) -> None:
        if before := self._label_of.pop(uid, ""):
            del self.labelled[before][uid]
            if not self.labelled[before]:
                del self.labelled[before]
                self._store.set_note(_OVER_NOTE + before, None)
        if name:
            self._label_of[uid] = name
            self.labelled.setdefault(name, {})[uid] = None

    def follow_allocation(self, uid: str, before: Allocation | None, after: Allocation | None) -> None:
        if not self._by_node:
            return
        names = (name for each in (before, after) if each for ranks in each.ranks for name in ranks.nodes)
        for booking in self.on(names):
            self.changed_runs[uid] = None
            if before != after:
                booking.refused.clear()

    def follow_node(self, name: str) -> None:
        """One that is short of nodes may have use for any."""
        for booking in self.by_name.values():
            if name in booking.node_set or len(booking.node_set) < booking.config.node_count:
                booking.nodes_changed = True

    def before_reconfiguring(self) -> None:
        """Takes what they hold out of the queue tree. They take it again before anything is decided."""
        for booking in self.by_name.values():
            self.set_held(booking, None)
            booking.nodes_changed = True
