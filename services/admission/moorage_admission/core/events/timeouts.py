"""Acts on the deadlines that have passed."""

from collections.abc import Callable
from operator import itemgetter

from moorage.model.config import Drain, in_force, ref_of
from moorage.model.ledger import HistoryEntry
from moorage.model.quantities import shown_duration
from moorage.model.value import replace
from moorage.model.workload import Funding, StopCause, Workload
from moorage.store.store import title
from moorage.store.transitions import changed
from moorage_admission.core.cluster.allocations import nodes_of
from moorage_admission.core.planning import reserving
from moorage_admission.core.queue import avoidance
from moorage_admission.core.state import deadlines, node_changes
from moorage_admission.core.state.brakes import MINUTE_MS
from moorage_admission.core.state.deadlines import Due
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import evictions, lifecycle, provisioning, quarantine, shrinking, starting


def _seconds(ms: int) -> str:
    return f"{ms / 1000:g} s"


def _give_up_on(state: State, workload: Workload) -> None:
    """It is looked at again from time to time, since a node may go out of reach later."""
    why = workload.status.stop
    assert why
    nodes = map(state.fleet.nodes.get, nodes_of(workload))
    unreachable = any(node is None or node.not_ready for node in nodes)
    if unreachable:
        message = "Its pods have not left, and a node is out of reach. They keep their nodes, but no quota."
        workload = state.close_usage(workload, state.now_ms, estimated=True)
    elif why.stuck:
        state.timers.deadlines.set(workload.spec.uid, (state.now_ms + deadlines.CHECK_STUCK_EVERY_MS, Due.STUCK))
        return
    else:
        message = "Its pods have not left. They keep their nodes and their quota."
    state.log(workload, "STUCK", why.cause.name, message)
    state.put(changed(workload, stop=replace(why, stuck=True, unreachable=unreachable), moving_to=()))
    starting.abandon_those_on(state, workload, f"The pods of {title(workload)} did not leave.")


def _give_up_shrinking(state: State, workload: Workload) -> None:
    if state.timers.is_catching_up(workload.status.shrinks[0].at_ms, state.now_ms):
        state.timers.deadlines.set(workload.spec.uid, (state.timers.caught_up_at_ms, Due.SHRINK_STUCK))
    else:
        lifecycle.stop(state, workload, StopCause.BROKEN, "The pods that it had to give up have not left.")


def _evict(state: State, workload: Workload, cause: StopCause, message: str, by: str = "") -> None:
    """While a brake holds the stop back, the deadlines that it would hide still pass."""
    if not evictions.stop(state, workload, cause, message, by):
        status = workload.status
        others = [(status.protected_until_ms, Due.UNPROTECTED), (status.spared_until_ms, Due.UNSPARED)]
        first = min(filter(itemgetter(0), others), key=itemgetter(0), default=None)
        state.timers.deadlines.set(workload.spec.uid, first)


def _time_out(state: State, workload: Workload, due: Due) -> None:
    settings, cause, status = state.catalog.settings, StopCause.NOT_READY, workload.status
    since_ms = status.admitted_at_ms if due is Due.START else status.short_at_ms
    if due is not Due.TIME_LIMIT and state.timers.is_catching_up(since_ms, state.now_ms):
        state.timers.deadlines.set(workload.spec.uid, (state.timers.caught_up_at_ms, due))
        return
    if due is Due.START:
        message = f"Its pods did not all start within {_seconds(deadlines.start_timeout_ms(settings))}."
    elif due is Due.RECOVERY:
        message = f"It was short of a pod for {_seconds(deadlines.recovery_timeout_ms(settings))}."
    else:
        cause, message = StopCause.TIME_LIMIT, f"It reached its time limit of {_seconds(workload.spec.max_exec_ms)}."
    _evict(state, workload, cause, message)


def _leave_for_maintenance(state: State, workload: Workload) -> None:
    leaving = state.drains.leaving(workload.status)
    assert leaving
    _, name = leaving
    _evict(state, workload, StopCause.MAINTENANCE, f"Its node {name} is {state.drains.phrase(name)}.")


def _leave_for_promise(state: State, workload: Workload) -> None:
    """It would be too slow to leave if it were told with the promise's other blockers."""
    deadline, reserved = state.deadline_of(workload), state.reservations.promise_over(workload)
    if not (reserved and deadline and deadline[1] is Due.PROMISE_NEEDS_NODES and deadline[0] <= state.now_ms):
        state.timers.deadlines.set(workload.spec.uid, deadline)
        return
    uid, queue = reserved.order_key.uid, reserved.entry.queue.name
    message = f"It was evicted for {title(state.workloads[uid])} of {queue}, which was promised its nodes."
    _evict(state, workload, StopCause.PREEMPTED, message, uid)


def _end_protection(state: State, workload: Workload) -> None:
    if workload.status.funding is Funding.FAST:
        lifecycle.fund(state, workload, Funding.UNFUNDED, 0)
    else:
        state.put(changed(workload, protected_until_ms=0, undrained_protection_until_ms=0))


def _lapse(state: State, workload: Workload) -> None:
    terms = workload.status.reservation
    if terms and terms.promised_at_ms:
        reserving.drop(state, workload.spec.uid, "Its promise could not be kept.")
    else:
        state.set_reservation_cooldown(workload.spec.uid, state.now_ms + deadlines.UNTIMED_RESERVATION_MS)
        reserving.drop(state, workload.spec.uid, "No blocker left for 8 hours.")


def _give_up_order(state: State, workload: Workload) -> None:
    order = workload.status.provisioning
    if order and order.provisioned_at_ms:
        asked = "The autoscaler was shown its pods" if order.provisioner.is_autoscaler else "It was provisioned"
        why = f"{asked}, but for {shown_duration(deadlines.JOINING_MS)} no nodes had room for all its pods."
    else:
        why = f"It had no answer for {shown_duration(deadlines.ORDER_MS)}."
    provisioning.fail(state, workload, why)


def _end_avoidance(state: State, workload: Workload) -> None:
    state.put(avoidance.ended(workload, lambda entry: entry.avoid_until_ms <= state.now_ms))


_ACTIONS: dict[Due, Callable[[State, Workload], None]] = {
    Due.RETRY: lambda state, workload: state.put(changed(workload, retry_at_ms=0, wait=None)),
    Due.STUCK: _give_up_on,
    Due.FORGET: State.forget,
    Due.UNPROTECTED: _end_protection,
    Due.MAINTENANCE: _leave_for_maintenance,
    Due.PROMISE_NEEDS_NODES: _leave_for_promise,
    Due.OVERSTAY: lambda state, workload: lifecycle.fund(state, workload, Funding.FUNDED, 0),
    Due.NOTICE_OVER: lambda state, workload: lifecycle.release(state, workload, state.now_ms),
    Due.SHRINK_NOTICE_OVER: shrinking.end_notice,
    Due.SHRINK_OVERSTAY: shrinking.charge_overstay,
    Due.SHRINK_STUCK: _give_up_shrinking,
    Due.SHRINK_FOR_DRAIN: shrinking.leave_drained_nodes,
    Due.PROMISE_DUE: State.put,
    Due.LAPSE: _lapse,
    Due.ORDER: _give_up_order,
    Due.AVOIDANCE_OVER: _end_avoidance,
    Due.REORDER: provisioning.end_backoffs,
    Due.UNSPARED: lambda state, workload: state.put(changed(workload, spared_until_ms=0)),
}


def _expire_config(state: State) -> None:
    if state.timers.config_expires_at_ms and state.timers.config_expires_at_ms <= state.now_ms:
        for item in state.catalog.outdated(state.now_ms):
            ref = ref_of(item)
            if isinstance(item, Drain):
                subject, message = f"{ref.kind}/{ref.name}", "The drain ended, as its time was over."
                state.journal.history.append(
                    HistoryEntry(at_ms=state.now_ms, subject=subject, event="ENDED", message=message)
                )
            state.set_config(ref, in_force(item, state.now_ms))
        starting.reconfigure(state)


def _is_excused(state: State, workload: Workload, due: Due) -> bool:
    """A reservation or a provisioned order does not run out because a brake kept it from starting."""
    order = workload.status.provisioning
    waits_to_start = due is Due.LAPSE or (due is Due.ORDER and bool(order and order.provisioned_at_ms))
    return waits_to_start and (state.brakes.was_just_paused(state.now_ms) or workload.spec.uid in state.brakes.line)


def expire(state: State) -> None:
    _expire_config(state)
    node_changes.close_drained_nodes(state)
    quarantine.review_due(state)
    while found := state.timers.deadlines.pop(state.now_ms):
        workload, due = state.workloads[found[0]], found[1]
        if _is_excused(state, workload, due):
            state.timers.deadlines.set(found[0], (state.now_ms + MINUTE_MS, due))
        elif due in _ACTIONS:
            _ACTIONS[due](state, workload)
        else:
            _time_out(state, workload, due)
