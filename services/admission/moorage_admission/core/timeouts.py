"""Acts on the deadlines that have passed."""

from moorage.model.config import ref_of
from moorage.model.value import replace
from moorage.model.workload import Funding, StopCause, Workload
from moorage_admission.core import claims, deadlines, lifecycle, reserving
from moorage_admission.core.deadlines import Due
from moorage_admission.core.state import State


def _seconds(ms: int) -> str:
    return f"{ms / 1000:g} s"


def _give_up_on(state: State, workload: Workload) -> None:
    why = workload.status.stop
    assert why
    message = "Its pods have not left. They keep their nodes, and no longer count against its quota."
    state.log(workload, "STUCK", why.cause.name, message)
    state.put(lifecycle.changed(workload, stop=replace(why, stuck=True), moving_to=()))
    claims.abandon_those_on(state, workload)


def _time_out(state: State, workload: Workload, due: Due) -> None:
    settings, cause = state.catalog.settings, StopCause.NOT_READY
    if due is Due.START:
        message = f"Its pods did not all start within {_seconds(deadlines.start_timeout_ms(settings))}."
    elif due is Due.RECOVERY:
        message = f"It was short of a pod for {_seconds(deadlines.recovery_timeout_ms(settings))}."
    else:
        cause, message = StopCause.TIME_LIMIT, f"It reached its time limit of {_seconds(workload.spec.max_exec_ms)}."
    lifecycle.stop(state, workload, cause, message)


def _leave_for_maintenance(state: State, workload: Workload) -> None:
    leaving = state.drained_at(workload)
    assert leaving
    message = f"Its node {leaving[1]} is {state.drains.nodes[leaving[1]][0].why}."
    lifecycle.stop(state, workload, StopCause.MAINTENANCE, message)


def _end_protection(state: State, workload: Workload) -> None:
    if workload.status.funding is Funding.FAST:
        lifecycle.fund(state, workload, Funding.UNFUNDED, 0)
    else:
        state.put(lifecycle.changed(workload, protected_until_ms=0))


def _lapse(state: State, workload: Workload) -> None:
    terms = workload.status.reservation
    promised = bool(terms and terms.promised_at_ms)
    reserving.drop(
        state, workload.spec.uid, "Its promise could not be kept." if promised else "No blocker left for 8 hours."
    )
    if not promised:
        state.resting[workload.spec.uid] = state.now_ms + deadlines.HOLD_MS


def _expire_budget_changes(state: State) -> None:
    if state.config_expires_at_ms and state.config_expires_at_ms <= state.now_ms:
        for change in list(state.catalog.budget_changes.values()):
            if 0 < change.expires_at_ms <= state.now_ms:
                state.set_config(ref_of(change), None)
        claims.reconfigure(state)


def expire(state: State) -> None:
    _expire_budget_changes(state)
    state.close_drained_nodes()
    while found := state.deadlines.pop(state.now_ms):
        workload = state.workloads[found[0]]
        match found[1]:
            case Due.RETRY:
                state.put(lifecycle.changed(workload, retry_at_ms=0, wait=None))
            case Due.STUCK:
                _give_up_on(state, workload)
            case Due.FORGET:
                state.forget(workload)
            case Due.UNPROTECTED:
                _end_protection(state, workload)
            case Due.MAINTENANCE:
                _leave_for_maintenance(state, workload)
            case Due.NOTICE_OVER:
                lifecycle.release(state, workload, state.now_ms)
            case Due.PROMISE_DUE:
                state.put(workload)
            case Due.LAPSE:
                _lapse(state, workload)
            case due:
                _time_out(state, workload, due)
