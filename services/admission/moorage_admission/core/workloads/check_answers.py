"""Acts on an outside admission check's refusal. Its approval is a matter for the source, which then starts the pods."""

from moorage.model.admission import Observation, ObservationKind
from moorage.model.workload import StopCause, Workload, WorkloadState
from moorage.store.transitions import changed
from moorage_admission.core.state import deadlines
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import lifecycle


def refuse(state: State, workload: Workload, seen: Observation, message: str) -> None:
    """A retry counts as no failure, since a check may have good cause to ask for one for days."""
    if workload.status.state not in (WorkloadState.ADMITTED, WorkloadState.RUNNING):
        return
    message = message or "An admission check refused it."
    if seen.kind is ObservationKind.CHECK_REJECTED:
        workload = changed(workload, held=True, held_for=message)
    else:
        pause_ms = seen.period_ms or deadlines.backoff_ms(state.catalog.settings, 1)
        workload = changed(workload, retry_at_ms=state.now_ms + pause_ms)
    lifecycle.stop(state, workload, StopCause.CHECK_FAILED, message)
