"""Checks that promises, bookings, windows, protection and scheduled budgets are kept.

Nothing can be on time while Moorage cannot decide or tell, so times are checked only some while after that.
"""

from collections import Counter, defaultdict

from moorage.model.calendar import BOOKING_LABEL
from moorage.model.config import Booking, Drain
from moorage.model.sizes import minimum_nodes
from moorage.model.workload import Funding
from moorage.model.workload import WorkloadState as S

RUNS = (S.ADMITTED, S.RUNNING)
# Longer than any run takes to leave.
CALM_MS = 45_000
# A leader looks at its timers once a second, and placement's answer may take two slow messages.
SLACK_MS = 8_000


def _nodes_of(status):
    return {name for each in status.assignments for name in minimum_nodes(each) if name}


def _promise_of(status):
    return status.reservation if status.reservation and status.reservation.promised_at_ms else None


class CalendarChecks:
    def __init__(self, world, ledger, node_gpus):
        self._world, self._ledger, self._node_gpus = world, ledger, node_gpus
        # What has been seen to hold, by kind.
        self.kept = Counter()
        self._hindered_at_ms, self._clock_offset_ms = world.now_ms, 0
        # When each node was last down or given a window, and when the queues were last edited.
        self._troubled_at_ms, self._edited_at_ms = defaultdict(int), 0
        # When each promise and booking that stands was made.
        self._made_at_ms = {}
        self._begun, self._replaced, self._idle_since_ms = {}, set(), {}
        # Every booking that was stored, and the periods for which those that are over must have paid.
        self._terms, self._to_charge = {}, []
        self._budgets = defaultdict(dict)

    def _stored(self, kind):
        return {ref.name: each for ref, each in self._ledger.config.items() if isinstance(each, kind)}

    @property
    def bookings(self):
        return self._stored(Booking)

    @property
    def _is_calm(self):
        return self._world.now_ms > self._hindered_at_ms + CALM_MS

    def _is_excused(self, name, nodes):
        """Whether it has lost a node, or the queues have changed, since about the time that it was made."""
        since_ms = self._made_at_ms.get(name, self._world.now_ms) - SLACK_MS
        return any(at_ms >= since_ms for at_ms in (self._edited_at_ms, *(self._troubled_at_ms[n] for n in nodes)))

    def note_trouble(self, nodes):
        self._troubled_at_ms |= dict.fromkeys(nodes, self._world.now_ms)

    # At each commit.

    def before_storing(self, journal):
        if any(ref.kind == "queues" for ref in journal.config):
            self._edited_at_ms = self._world.now_ms
        self.note_trouble(journal.nodes)
        self.note_trouble(name for each in journal.config.values() if isinstance(each, Drain) for name in each.nodes)
        for uid, workload in journal.workloads.items():
            if before := self._ledger.workloads.get(uid):
                events = [each for each in journal.history if each.uid == uid]
                self._check_promise(uid, before, workload, events)
                self._check_protection(uid, before, workload.status, events)
            if _promise_of(workload.status):
                self._made_at_ms.setdefault(uid, self._world.now_ms)
            else:
                self._made_at_ms.pop(uid, None)

    def _check_promise(self, uid, before, workload, events):
        promise, status = _promise_of(before.status), workload.status
        by_owner = before.spec != workload.spec or any(e.event in ("HELD", "CANCELLED") for e in events)
        if not promise or by_owner or self._is_excused(uid, promise.nodes):
            return
        was_late = not self._is_calm and any(each.at_ms >= promise.evict_at_ms for each in events)
        if any(each.event in ("CLAIMED", "ADMITTED") for each in events):
            self.kept["promise"] += 1
        elif not was_late:
            after = _promise_of(status)
            assert after, f"the promise to {uid} was withdrawn: {[each.message for each in events]}"
            assert after.promised_at_ms <= promise.promised_at_ms, f"the promise to {uid} was put off"

    def _check_protection(self, uid, before, status, events):
        """A window may cut it short, and a booking's own runs lose it with the booking."""
        until_ms = before.status.protected_until_ms
        if before.status.state not in RUNS or BOOKING_LABEL in before.spec.labels:
            return
        if self._is_excused(uid, ()) or any(_nodes_of(before.status) & set(n) for n in self._windows_nodes()):
            return
        stop = next((each for each in events if each.event == "STOPPING"), None)
        if stop and stop.cause == "PREEMPTED":
            assert stop.at_ms >= until_ms, f"{uid} was evicted while it was protected: {stop.message}"
            self.kept["protection"] += 1
        elif not stop and status.state in RUNS and status.protected_until_ms:
            assert status.protected_until_ms >= until_ms, f"the protection of {uid} was cut short"

    def _windows_nodes(self):
        yield from (each.nodes for each in self._stored(Drain).values())
        yield [name for name, at_ms in self._troubled_at_ms.items() if at_ms == self._world.now_ms]

    def after_storing(self, journal):
        for ref, item in journal.config.items():
            if isinstance(item, Booking):
                self._made_at_ms.setdefault(ref.name, self._world.now_ms)
                before, self._terms[ref.name] = self._terms.get(ref.name, item), item
                lost = set(before.nodes) - set(item.nodes)
                is_short = len(before.nodes) < before.node_count
                assert not lost or is_short or self._is_excused(ref.name, lost), f"{ref.name} lost {lost} for no reason"
            for each in getattr(item, "scheduled", ()):
                self._budgets[ref.name][each.starts_at_ms] = each.budget
        for entry in journal.history:
            kind, _, name = entry.subject.partition("/")
            if kind == "bookings" and name in self._terms:
                self._follow_booking(self._terms[name], entry)
        self._replaced.update(name for name, each in self.bookings.items() if self._has_a_drained_node(each))

    def _has_a_drained_node(self, booking):
        """With no other to be had, it keeps that node and does not pay for it."""
        now_ms = self._world.now_ms + self._clock_offset_ms
        begun = (each for each in self._stored(Drain).values() if max(each.at_ms, booking.start_at_ms) <= now_ms)
        return any(set(each.nodes) & set(booking.nodes) for each in begun)

    def _follow_booking(self, booking, entry):
        if entry.event == "REPLACED":
            self._replaced.add(booking.name)
        elif entry.event == "BEGUN":
            assert entry.at_ms >= booking.start_at_ms and booking.name not in self._begun, f"{booking} began wrongly"
            self._begun[booking.name] = entry.at_ms
        elif entry.event in ("ENDED", "CANCELLED"):
            assert entry.event == "CANCELLED" or entry.at_ms >= booking.end_at_ms, f"{booking.name} ended early"
            if begun_ms := self._begun.get(booking.name):
                self._to_charge.append((booking, begun_ms, max(begun_ms, min(entry.at_ms, booking.end_at_ms))))

    def check_charges(self):
        """At the end. Between them, a booking and its runs have paid once for all its GPUs."""
        for booking, from_ms, until_ms in self._to_charge:
            own = {uid for uid, w in self._ledger.workloads.items() if w.spec.labels.get(BOOKING_LABEL) == booking.name}
            paid = sum(
                each.milli_gpus * max(0, min(each.end_at_ms, until_ms) - max(each.start_at_ms, from_ms))
                for each in self._ledger.intervals.values()
                if each.uid == f"booking/{booking.name}" or (each.uid in own and each.funding is not Funding.UNFUNDED)
            )
            due = booking.node_count * self._node_gpus * 1000 * (until_ms - from_ms)
            if booking.name not in self._replaced:
                assert paid == due, f"{booking.name} was charged {paid / 1e6} GPU-seconds, and not {due / 1e6}"
                self.kept["used booking's charge" if own else "idle booking's charge"] += 1

    # Each second.

    def check_times(self, leader):
        """`leader` is None while none can decide and be heard."""
        offset_ms = leader.now_ms - self._world.now_ms if leader else self._clock_offset_ms
        has_jumped, self._clock_offset_ms = offset_ms != self._clock_offset_ms, offset_ms
        if not leader or has_jumped or self._pods_overstay(leader.scheduler.state, leader.now_ms):
            self._hindered_at_ms = self._world.now_ms
        if leader and self._is_calm:
            state, due_ms = leader.scheduler.state, leader.now_ms - SLACK_MS
            self._check_promised_starts(state, due_ms)
            self._check_windows(state, due_ms)
            self._check_budgets(state, due_ms)
            for booking in state.catalog.bookings.values():
                stored = self._terms.get(booking.name)
                is_settled = stored and stored.nodes == booking.nodes and booking.start_at_ms <= due_ms
                if is_settled and not self._is_excused(booking.name, booking.nodes):
                    self._check_booking(state, booking)

    @staticmethod
    def _pods_overstay(state, now_ms):
        stopping = (each for each in state.workloads.values() if each.status.state is S.STOPPING)
        leaving = [(each, each.status.stop) for each in stopping]
        leaving += [(each, shrink) for each in state.workloads.values() for shrink in each.status.shrinks]
        return any(now_ms > why.leave_at_ms + each.spec.grace_ms for each, why in leaving)

    def _check_promised_starts(self, state, due_ms):
        for uid, workload in state.workloads.items():
            if (promise := _promise_of(workload.status)) and not self._is_excused(uid, promise.nodes):
                assert promise.promised_at_ms > due_ms, f"{uid} has not started by its promised time"

    def _check_windows(self, state, due_ms):
        for drain in state.catalog.drains.values():
            assert drain.until_ms > due_ms, f"the window {drain.name} has not ended"
            if drain.at_ms <= due_ms and max(self._troubled_at_ms[each] for each in drain.nodes) < self._world.now_ms:
                running = [each.spec.uid for each in state.workloads_on(drain.nodes) if self._stays(each, drain.nodes)]
                assert not running, f"{running} run in the window {drain.name}"
                self.kept["window"] += 1

    @staticmethod
    def _stays(workload, nodes):
        return workload.status.state in RUNS and not _nodes_of(workload.status).isdisjoint(nodes)

    def _check_budgets(self, state, due_ms):
        for name, scheduled in self._budgets.items():
            begun = [at_ms for at_ms in scheduled if at_ms <= due_ms + SLACK_MS]
            if begun and max(begun) <= due_ms and name in state.tree:
                budget = state.catalog.budget_of(state.tree[name].config)
                assert budget == scheduled[max(begun)], f"{name} lacks its scheduled budget"
                self.kept["scheduled budget"] += 1

    def _check_booking(self, state, booking):
        name = booking.name
        if name in self._replaced:
            return
        assert len(booking.nodes) == booking.node_count, f"the booking {name} lacks nodes"
        is_used, waiting = False, []
        for uid, workload in state.workloads.items():
            status, is_own = workload.status, workload.spec.labels.get(BOOKING_LABEL) == name
            if is_own and status.state.holds_nodes:
                assert _nodes_of(status) <= set(booking.nodes), f"{uid} runs outside its booking"
                is_used = True
            elif is_own and status.state is S.PENDING:
                pods = workload.spec.pod_sets[0]
                fits = pods.count <= booking.node_count and not pods.topology.required
                waiting += [uid] if fits and not (status.held or status.retry_at_ms) else []
            elif self._stays(workload, booking.nodes):
                is_guest = status.admitted_at_ms >= booking.start_at_ms and not status.protected_until_ms
                assert is_guest, f"{uid} is in the way of the booking {name}"
        since_ms = self._idle_since_ms.pop(name, self._world.now_ms)
        is_on_hold = any(each.config.stop_policy for each in state.tree[booking.queue].path)
        if waiting and not (is_used or is_on_hold):
            assert self._world.now_ms - max(since_ms, self._hindered_at_ms + CALM_MS) <= SLACK_MS, (
                f"{waiting} wait, though their booking {name} is idle"
            )
            self._idle_since_ms[name] = since_ms
        self.kept["booking"] += 1
