"""Takes a booking through its life: made, given other nodes, begun, and ended or cancelled."""

from moorage.model.config import KINDS, Booking
from moorage.model.ledger import HistoryEntry
from moorage.model.quantities import counted, shown_names
from moorage.model.utc import shown_utc
from moorage.model.value import replace
from moorage.model.workload import Funding, WorkloadState
from moorage.store import history
from moorage.store.transitions import changed
from moorage_admission.core.bookings import charges, clearing, idle_before_start, limits, replacement
from moorage_admission.core.bookings.supply import Setting
from moorage_admission.core.cluster.allocations import under_quota
from moorage_admission.core.planning import reserving
from moorage_admission.core.queue.backlog import FleetEvent
from moorage_admission.core.state.bookings import NOTE_PREFIX, ActiveBooking, turnover_ms
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import lifecycle

# How often a booking that lacks a node looks for one, and work that was refused in it is tried again.
_REVIEW_MS = 60_000
# Followed by a booking's name. It holds the time at which that was made.
_MADE_NOTE = f"{NOTE_PREFIX}made/"


def _log(state: State, config: Booking, event: str, message: str) -> None:
    subject = f"{KINDS[Booking]}/{config.name}"
    entry = HistoryEntry(at_ms=state.now_ms, subject=subject, event=event, message=message, queue=config.queue)
    state.journal.history.append(entry)


def _file_again(state: State, name: str) -> None:
    for uid in list(state.bookings.labelled.get(name, ())):
        if (workload := state.workloads[uid]).status.state is WorkloadState.PENDING:
            state.put(changed(workload, wait=None))


def _note_other_exclusions(state: State) -> None:
    state.wakeups.add(FleetEvent.NODES)
    state.wakeups.add(FleetEvent.ROOM)
    state.fleet.note_change()


def _store(state: State, config: Booking) -> None:
    booking, setting = state.bookings.put(config), Setting.of(state)
    booking.milli_gpus = setting.milli_gpus(setting.supply_on(config, config.nodes))
    _note_other_exclusions(state)
    _file_again(state, config.name)


def _remember(state: State, config: Booking) -> None:
    limits.remember(state, config, int(state.notes.get(_MADE_NOTE + config.name, b"0")))


def make(state: State, config: Booking) -> None:
    """`acceptance.py` has given it its nodes."""
    period = f"from {shown_utc(config.start_at_ms)} to {shown_utc(config.end_at_ms)}"
    message = f"{config.by or 'Somebody'} booked {counted(config.node_count, 'node')} for {config.queue} {period}."
    _log(state, config, "BOOKED", message)
    if replaced := state.bookings.by_name.get(config.name):
        _remember(state, replaced.config)
    state.set_note(_MADE_NOTE + config.name, b"%d" % state.now_ms)
    replacement.note_kinds(state, config)
    _store(state, config)


def _make_ordinary(state: State, uid: str) -> None:
    """It started out of turn, so it keeps no protection and no funding."""
    workload = state.workloads[uid]
    if workload.status.state is WorkloadState.STOPPING:
        return
    if workload.status.funding:
        lifecycle.fund(state, workload, Funding.UNFUNDED, 0)
    else:
        state.put(changed(workload, protected_until_ms=0, undrained_protection_until_ms=0))


def _end(state: State, booking: ActiveBooking, event: str, message: str) -> None:
    config, runs = booking.config, list(booking.runs)
    charges.close(state, booking, min(state.now_ms, config.end_at_ms))
    charges.set_held(state, booking, None)
    idle_before_start.forget(state, booking)
    _remember(state, config)
    state.set_note(_MADE_NOTE + config.name, None)
    replacement.forget_kinds(state, config)
    state.bookings.remove(booking)
    _log(state, config, event, message)
    for uid in runs:
        _make_ordinary(state, uid)
    accounts = filter(None, map(state.usage.accounts.get, runs))
    booking.displaced_others = False
    for quota_queue, what in dict.fromkeys((e.quota_queue, what) for e in accounts for what in under_quota(e.held)):
        clearing.free_quota(state, booking, quota_queue, (what,))
    _note_other_exclusions(state)
    _file_again(state, config.name)


def cancel(state: State, name: str, by: str) -> None:
    if booking := state.bookings.by_name.get(name):
        _end(state, booking, "CANCELLED", history.done("cancelled", by))


def _about_new_nodes(before: Booking, after: Booking) -> str:
    lost, got = sorted(set(before.nodes) - set(after.nodes)), sorted(set(after.nodes) - set(before.nodes))
    changes = [f"{verb} {shown_names(names)}" for verb, names in (("gave up", lost), ("took", got)) if names]
    short = after.node_count - len(after.nodes)
    return f"It {' and '.join(changes)}." + (f" It lacks {counted(short, 'node')} for now." if short else "")


def _review(state: State, booking: ActiveBooking) -> None:
    """Follows a change of its nodes, of the drains or of the queues."""
    before, setting = booking.config, Setting.of(state)
    nodes, is_whole = replacement.nodes_for(state, booking)
    config = replace(before, nodes=nodes, queue=state.catalog.present_name(before.queue))
    if nodes != before.nodes:
        _log(state, config, "REPLACED", _about_new_nodes(before, config))
    if config != before or booking.milli_gpus != setting.milli_gpus(setting.supply_on(config, nodes)):
        _store(state, config)
    booking.quota_needed = charges.quota_needed(state, booking)
    booking.nodes_changed, booking.runs_changed = False, True
    booking.review_at_ms = 0 if is_whole else state.now_ms + _REVIEW_MS
    booking.refused.clear()
    state.bookings.changed_runs |= dict.fromkeys(each.spec.uid for each in state.workloads_on(nodes))


def _begin(state: State, booking: ActiveBooking) -> None:
    charges.charge_idle_gpus(state, booking)
    _log(state, booking.config, "BEGUN", "")
    for uid, each in list(state.reservations.holding_nodes.items()):
        # A hold, or a promise that is overdue.
        if each.terms.evict_at_ms < booking.config.end_at_ms and not booking.node_set.isdisjoint(each.node_set):
            state.set_reservation_cooldown(uid, 0)
            reserving.drop(state, uid, "Some of its nodes are booked.")
    _note_other_exclusions(state)
    _file_again(state, booking.name)


def _holds_quota_from_ms(state: State, booking: ActiveBooking) -> int:
    """Early enough for its queue's other work to leave."""
    return booking.config.start_at_ms - turnover_ms(state.tree.get(booking.config.queue))


def _keep_totals(state: State, booking: ActiveBooking) -> None:
    queue, runs_changed, booking.runs_changed = state.tree.get(booking.config.queue), booking.runs_changed, False
    if runs_changed and booking.has_begun:
        charges.charge_idle_gpus(state, booking)
    if queue and queue.quota_queue and state.now_ms >= _holds_quota_from_ms(state, booking):
        if runs_changed or not booking.held:
            charges.hold_idle_quota(state, booking, queue.quota_queue)
        clearing.free_quota(state, booking, queue.quota_queue, booking.quota_needed)
    else:
        charges.set_held(state, booking, None)


def settle(state: State) -> None:
    """Does what is due. Call it again while `is_unsettled`."""
    bookings, now_ms = state.bookings, state.now_ms
    for booking in [each for each in bookings.by_name.values() if each.config.end_at_ms <= now_ms]:
        _end(state, booking, "ENDED", "Its time is over.")
    if state.shadow:
        return
    for booking in bookings.by_name.values():
        is_due = 0 < booking.review_at_ms <= now_ms or (not booking.has_begun and booking.config.start_at_ms <= now_ms)
        if booking.nodes_changed or is_due:
            _review(state, booking)
    clearing.empty_nodes(state)
    for booking in bookings.by_name.values():
        if not booking.has_begun and booking.config.start_at_ms <= now_ms:
            _begin(state, booking)
        _keep_totals(state, booking)
    idle_before_start.count(state)


def is_unsettled(state: State) -> bool:
    changed_bookings = (each.nodes_changed or each.runs_changed for each in state.bookings.by_name.values())
    return not state.shadow and (bool(state.bookings.changed_runs) or any(changed_bookings))


def review_later(state: State, booking: ActiveBooking) -> None:
    booking.review_at_ms = booking.review_at_ms or state.now_ms + _REVIEW_MS


def wake_at_ms(state: State) -> int | None:
    times = [state.bookings.notices.first_at_ms()]
    for each in state.bookings.by_name.values():
        times += (_holds_quota_from_ms(state, each), each.config.start_at_ms, each.config.end_at_ms, each.review_at_ms)
    return min((at_ms for at_ms in times if at_ms and at_ms > state.now_ms), default=None)
