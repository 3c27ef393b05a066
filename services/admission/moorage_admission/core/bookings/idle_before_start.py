"""Counts the GPUs that stand idle because a booking begins within another queue's minimum runtime.

They count against the quota of the booking's queue while that other queue waits below its own. Otherwise a chain of
short bookings could keep nodes from everyone, while its queue used all its quota elsewhere.
"""

from moorage.store.queue_tree import Demand, QueueNode
from moorage_admission.core.state.bookings import ActiveBooking, turnover_ms
from moorage_admission.core.state.state import State


def _is_kept_off(state: State, booking: ActiveBooking, other: QueueNode) -> bool:
    if booking.admits(state.now_ms, other.run_terms.min_runtime_ms, turnover_ms(other), funded=False):
        return False
    return any(other.usage.used.get(what, 0) < other.quota.get(what, 0) for what in booking.quota_needed)


def _free(state: State, booking: ActiveBooking) -> Demand:
    fleet = state.fleet
    nodes = [fleet.nodes[name] for name in booking.config.nodes if name in fleet.nodes and fleet.takes_pods(name)]
    free = {what: sum(max(0, fleet.left(each, what.resource)) for each in nodes) for what in booking.quota_needed}
    return {what: min(amount, booking.quota_needed[what]) for what, amount in free.items() if amount}


def _set(state: State, booking: ActiveBooking, idle: tuple[QueueNode, Demand] | None) -> None:
    if (before := booking.idle_before_start) != idle:
        booking.idle_before_start = idle
        state.fleet.note_change()
        if before:
            state.wake_entries_of(before[0])


def forget(state: State, booking: ActiveBooking) -> None:
    _set(state, booking, None)


def count(state: State) -> None:
    """For each booking that does not hold its quota yet. Under budgets, work runs unfunded on such nodes."""
    bookings = [each for each in state.bookings.by_name.values() if each.quota_needed or each.idle_before_start]
    queues = state.backlog.everyone.lines if bookings else ()
    waiting = [each for each in queues if each.run_terms.min_runtime_ms and not each.has_budgets]
    for booking in bookings:
        queue = state.tree.get(booking.config.queue)
        own = queue.quota_queue if queue and not booking.held else None
        if own and any(_is_kept_off(state, booking, each) for each in waiting if each is not own):
            _set(state, booking, (own, _free(state, booking)))
        else:
            forget(state, booking)
