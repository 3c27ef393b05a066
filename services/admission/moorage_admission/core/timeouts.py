"""Acts on the deadlines that have passed."""

from moorage.model.value import replace
from moorage.model.workload import StopCause, Workload
from moorage_admission.core import claims, deadlines, lifecycle
from moorage_admission.core.deadlines import Due
from moorage_admission.core.state import State


def _seconds(ms: int) -> str:
    return f"{ms / 1000:g} s"


def _give_up_on(state: State, workload: Workload) -> None:
    why = workload.status.stop
    assert why
    message = "Its pods have not left. They keep their nodes, and no longer count against its quota."
    state.log(workload, "STUCK", why.cause.name, message)
    state.put(lifecycle.changed(workload, stop=replace(why, stuck=True)))
    claims.abandon_those_on(state, workload)


def expire(state: State) -> None:
    settings = state.catalog.settings
    while found := state.deadlines.pop(state.now_ms):
        workload = state.workloads[found[0]]
        match found[1]:
            case Due.RETRY:
                state.put(lifecycle.changed(workload, retry_at_ms=0, wait=None))
            case Due.START:
                message = f"Its pods did not all start within {_seconds(deadlines.start_timeout_ms(settings))}."
                lifecycle.stop(state, workload, StopCause.NOT_READY, message)
            case Due.RECOVERY:
                message = f"It was short of a pod for {_seconds(deadlines.recovery_timeout_ms(settings))}."
                lifecycle.stop(state, workload, StopCause.NOT_READY, message)
            case Due.TIME_LIMIT:
                message = f"It reached its time limit of {_seconds(workload.spec.max_exec_ms)}."
                lifecycle.stop(state, workload, StopCause.TIME_LIMIT, message)
            case Due.STUCK:
                _give_up_on(state, workload)
            case Due.FORGET:
                state.forget(workload)
