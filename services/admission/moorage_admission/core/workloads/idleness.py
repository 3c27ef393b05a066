"""Records how busy an attempt's GPUs were, and warns and then evicts one that leaves them idle."""

from moorage.model.accelerators import MILLI_PER_GPU
from moorage.model.ledger import Utilisation
from moorage.model.quantities import shown_duration
from moorage.model.workload import StopCause, Workload, WorkloadState
from moorage.store.transitions import changed
from moorage_admission.core.cluster.allocations import milli_gpus_by_flavor, totals
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import evictions

# Two periods with no more than this between them count as one stretch.
GAP_MS = 15_000


def _milli_gpus_on_nodes(state: State, workload: Workload) -> dict[str, int]:
    pairs = zip(workload.spec.pod_sets, workload.status.assignments, strict=True)
    held = totals((pod_set, len(each.nodes) - each.nodes.count(""), each.flavors) for pod_set, each in pairs)
    return milli_gpus_by_flavor(held, state.catalog.accelerators)


def measure(state: State, workload: Workload, busy: float, from_ms: int, to_ms: int) -> None:
    spec, status = workload.spec, workload.status
    before_ms = state.measurements.measured_until_ms(spec.uid)
    from_ms, by_flavor = max(from_ms, status.admitted_at_ms, before_ms), _milli_gpus_on_nodes(state, workload)
    if to_ms <= from_ms or not by_flavor:
        return
    state.measurements.set_measured(spec.uid, to_ms)
    for flavor, milli_gpus in by_flavor.items():
        gpu_ms = milli_gpus * (to_ms - from_ms) // MILLI_PER_GPU
        busy_ms = round(gpu_ms * busy)
        row = Utilisation(spec.uid, status.attempt, status.queue, spec.submitter, flavor, to_ms, gpu_ms, busy_ms)
        state.journal.utilisation.append(row)
    if status.state is WorkloadState.STOPPING:
        return
    run_terms = state.terms_of(workload)
    if not run_terms.idle_after_ms or busy >= run_terms.idle_below:
        _reset(state, workload, 0)
        return
    if not status.idle_since_ms or from_ms - before_ms > GAP_MS:
        _reset(state, workload, from_ms)
    _stay_idle(state, state.workloads[spec.uid], to_ms)


def _reset(state: State, workload: Workload, idle_since_ms: int) -> None:
    if workload.status.idle_evict_at_ms:
        state.log(workload, "NOT_IDLE", message="Its GPUs are no longer known to have been idle, so it may stay.")
    if workload.status.idle_since_ms != idle_since_ms:
        state.put(changed(workload, idle_since_ms=idle_since_ms, idle_evict_at_ms=0))


def _stay_idle(state: State, workload: Workload, until_ms: int) -> None:
    status, run_terms = workload.status, state.terms_of(workload)
    idle_ms = until_ms - status.idle_since_ms
    if idle_ms < run_terms.idle_after_ms:
        return
    idle_for = shown_duration(idle_ms - idle_ms % 1000 or idle_ms)
    if not status.idle_evict_at_ms:
        then = f"It is evicted if they stay idle for {shown_duration(run_terms.idle_grace_ms)} more."
        state.log(workload, "IDLE", message=f"Its GPUs have been idle for {idle_for}. {then}")
        state.put(changed(workload, idle_evict_at_ms=state.now_ms + run_terms.idle_grace_ms))
    elif until_ms >= status.idle_evict_at_ms:
        message = f"Its GPUs were idle for {idle_for}."
        evictions.stop(state, changed(workload, held=True, held_for=message), StopCause.IDLE, message)
