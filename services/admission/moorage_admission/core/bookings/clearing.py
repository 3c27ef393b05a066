"""Stops the work that is in a booking's way: on its nodes by its start, and in its quota while it holds that."""

from collections.abc import Iterable, Iterator

from moorage.model.accelerators import MILLI_PER_GPU
from moorage.model.sizes import extra_ranks, leaving_ranks
from moorage.model.utc import shown_utc
from moorage.model.value import replace
from moorage.model.workload import Shrinking, StopCause, Workload, WorkloadState
from moorage.store.queue_tree import FlavorResource, QueueNode
from moorage.store.transitions import changed
from moorage_admission.core.accounting.accounts import Account
from moorage_admission.core.accounting.usage_windows import Series
from moorage_admission.core.cluster.allocations import nodes_of, nodes_of_minimum
from moorage_admission.core.state.bookings import ActiveBooking
from moorage_admission.core.state.deadlines import Due
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import evictions, shrinking


def note_displaced(state: State, booking: ActiveBooking, account: Account) -> None:
    """Its budget pays for the restart, so that no short or cancelled booking stops others for nothing."""
    queue = state.tree.get(booking.config.queue)
    if not (queue and queue.quota_queue):
        return
    booking.displaced_others = booking.displaced_others or account.quota_queue is not queue.quota_queue
    if queue.quota_queue.has_budgets and not booking.has_begun and queue not in account.queue.path:
        gpu_ms = account.milli_gpus / MILLI_PER_GPU * account.queue.run_terms.restart_cost_ms
        state.set_note(*state.usage.windows.add_once(Series.USED, queue.name, gpu_ms, state.now_ms))


def end_delay(state: State, uid: str, gone_at_ms: int) -> None:
    """No disruption budget forbids a stop for a booking, or delays it past this time."""
    workload = state.workloads[uid]
    if workload.status.state is WorkloadState.STOPPING and (why := workload.status.stop):
        latest_ms = max(state.now_ms, why.leave_at_ms, gone_at_ms - state.terms_of(workload).grace_for(workload.spec))
        if not 0 < why.force_at_ms <= latest_ms:
            state.put(changed(workload, stop=replace(why, force_at_ms=latest_ms)))


def _evict(state: State, workload: Workload, message: str) -> bool:
    is_stopped = evictions.stop(state, workload, StopCause.PREEMPTED, message)
    if not is_stopped:
        state.bookings.overdue.add(workload.spec.uid)
    return is_stopped


def _ranks_in_the_way(workload: Workload, booking: ActiveBooking) -> list[int]:
    told, assignments = leaving_ranks(workload.status), workload.status.assignments
    above = (pair for each in assignments for pair in extra_ranks(each))
    return [rank for rank, name in above if name in booking.node_set and rank not in told]


def _next_notice(state: State, workload: Workload) -> tuple[int, ActiveBooking] | None:
    """When it must be told to leave, or to shrink, and for which booking."""
    status, notices = workload.status, []
    leaving_ms = state.terms_of(workload).leaving_ms(workload.spec)
    for booking in state.bookings.on(nodes_of(workload)) if status.state.holds_nodes else ():
        at_ms = booking.config.start_at_ms - leaving_ms
        if booking.has_begun:
            continue
        if not booking.node_set.isdisjoint(nodes_of_minimum(workload)):
            is_protected = status.state in evictions.RUNS
            notices.append((max(at_ms, status.protected_until_ms) if is_protected else at_ms, booking))
        elif status.state in evictions.RUNS and _ranks_in_the_way(workload, booking):
            notices.append((at_ms, booking))
    return min(notices, key=lambda notice: notice[0], default=None)


def _give_notice(state: State, workload: Workload, booking: ActiveBooking) -> None:
    uid, config = workload.spec.uid, booking.config
    booked = f'the booking "{config.name}" of {config.queue}, which starts at {shown_utc(config.start_at_ms)}'
    if booking.node_set.isdisjoint(nodes_of_minimum(workload)):
        why = Shrinking(message=f"They make way for {booked}.")
        shrinking.shrink(state, uid, _ranks_in_the_way(workload, booking), why, promised_at_ms=config.start_at_ms)
        return
    if workload.status.state is not WorkloadState.STOPPING:
        account, has_run = state.usage.accounts.get(uid), workload.status.state in evictions.RUNS
        if _evict(state, workload, f"It was evicted for {booked}.") and account and has_run:
            note_displaced(state, booking, account)
    end_delay(state, uid, config.start_at_ms)


def empty_nodes(state: State) -> None:
    """Tells each run on booked nodes to leave, just in time for it to be gone at the start."""
    bookings = state.bookings
    while due := bookings.notices.pop(state.now_ms):
        bookings.changed_runs[due[0]] = None
    uids, bookings.changed_runs = bookings.changed_runs, {}
    for uid in uids:
        bookings.overdue.discard(uid)
        notice = _next_notice(state, state.workloads[uid]) if uid in state.workloads else None
        if notice and notice[0] <= state.now_ms:
            _give_notice(state, state.workloads[uid], notice[1])
        bookings.notices.set(uid, (notice[0], Due.BOOKING) if notice and notice[0] > state.now_ms else None)


def _borrows(account: Account, what: FlavorResource) -> bool:
    return account.quota_queue.usage.staying.get(what, 0) > account.quota_queue.quota.get(what, 0)


def _stoppable(state: State, booking: ActiveBooking, queue: QueueNode, what: FlavorResource) -> Iterator[str]:
    """Runs below the queue that hold this and are not protected. Those that lose least by a stop come first."""
    found = []
    for uid, account in state.usage.accounts.items():
        is_free = not (account.leaving or account.protected or uid in state.bookings.of_run)
        if is_free and account.firmly_held.get(what) and queue in account.quota_queue.path:
            status = state.workloads[uid].status
            stays = booking.has_begun or booking.node_set.isdisjoint(nodes_of_minimum(state.workloads[uid]))
            found.append((stays, account.funded, account.priority, -status.admitted_at_ms, -status.arrival, uid))
    return (uid for *_, uid in sorted(found))


def _bring_down_to(state: State, booking: ActiveBooking, queue: QueueNode, what: FlavorResource, limit: int) -> None:
    usage = queue.usage
    why = f'{queue.name} is above its quota with the booking "{booking.name}" of {booking.config.queue}.'
    excess = usage.staying.get(what, 0) - limit
    for uid in _stoppable(state, booking, queue, what) if excess > 0 else ():
        account = state.usage.accounts.get(uid)
        if excess > 0 and account and _borrows(account, what):
            excess -= account.firmly_held[what]
            _evict(state, state.workloads[uid], f"It was evicted, as {why}")
            if booking.held and account.quota_queue is booking.held[0]:
                # Or a queue could keep both its booking and all that runs under a disruption budget.
                end_delay(state, uid, state.now_ms)
    shrinkable = [] if state.brakes.evictions_paused else list(state.usage.shrinkable.get(queue, {}).items())
    excess = usage.staying.get(what, 0) + sum(each.extra.get(what, 0) for _, each in shrinkable) - limit
    for uid, account in shrinkable:
        status = state.workloads[uid].status
        ranks = [rank for each in status.assignments for rank, _ in extra_ranks(each)]
        if excess > 0 and (of_each := account.extra.get(what, 0) // max(1, len(ranks))):
            needed = ranks[-min(len(ranks), -(-excess // of_each)) :]
            excess -= of_each * len(needed)
            if not leaving_ranks(status).issuperset(needed):
                shrinking.shrink(state, uid, needed, Shrinking(message=why))


def free_quota(state: State, booking: ActiveBooking, quota_queue: QueueNode, wanted: Iterable[FlavorResource]) -> None:
    """Brings the queue and its cohort within their ceilings. If it has displaced others, it gives up its loans too."""
    for what in wanted:
        if booking.displaced_others and what in quota_queue.quota:
            _bring_down_to(state, booking, quota_queue, what, quota_queue.quota[what])
        for queue in (each for each in quota_queue.path if what in each.ceiling):
            _bring_down_to(state, booking, queue, what, queue.ceiling[what])
    booking.displaced_others = False
