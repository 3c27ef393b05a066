"""Samples the figures of the whole fleet."""

from moorage.model.accelerators import MILLI_PER_GPU, bounded, whole_gpus
from moorage.model.ledger import UNQUEUED, Sample
from moorage.model.overview import Census
from moorage.model.value import Value, replace
from moorage.model.workload import Interval
from moorage_admission.core.accounting.accounts import NO_DEMAND
from moorage_admission.core.events import gpu_states
from moorage_admission.core.policy.budget import budget_scores
from moorage_admission.core.state.state import State


class TakeSample(Value, frozen=True):
    """The event that asks for one. What it sees stands for the `period_ms` before."""

    period_ms: int
    simulated: bool = False


def _census(state: State) -> Census:
    fleet, quarantined, totals = state.fleet, state.health.quarantined, gpu_states.no_gpus()
    for name, node in fleet.nodes.items():
        used = fleet.accelerators.milli_gpus(fleet.used[name]) if name in fleet.used else 0
        closed, booked = name in fleet.closed, state.bookings.is_in_use(name)
        gpu_states.count(totals, fleet.accelerators, node, used, closed, name in quarantined, False, booked)
    return Census(*totals)


def _waiting_milli_gpus(state: State) -> int:
    lines = (equivalents.members for equivalents in state.backlog.classes.values())
    firsts = ((len(members), state.workloads[members[0].uid].status) for members in lines)
    return sum([count * each.milli_gpus for count, each in firsts if not (each.wait and each.wait.cause in NO_DEMAND)])


def _charge_unqueued(state: State, period_ms: int) -> None:
    """Pods that no queue admitted are known only by what they take from each node."""
    milli_gpus_of = state.fleet.accelerators.milli_gpus
    milli_gpus = bounded(sum([milli_gpus_of(each.unmanaged) for each in state.fleet.nodes.values() if each.unmanaged]))
    if milli_gpus:
        period = Interval(f"{UNQUEUED}/{state.now_ms}", start_at_ms=state.now_ms - period_ms, end_at_ms=state.now_ms)
        state.journal.charge(replace(period, queue=UNQUEUED, gpus=whole_gpus(milli_gpus), milli_gpus=milli_gpus))


def take(state: State, asked: TakeSample) -> None:
    if not state.fleet.nodes:
        return
    _charge_unqueued(state, asked.period_ms)
    census, period_ms = _census(state), float(asked.period_ms)
    delivered, owed = budget_scores.delivered_and_owed(state)
    since, held_gpu_ms = state.measurements.since_sample, census.held / MILLI_PER_GPU * period_ms
    state.journal.samples.append(
        Sample(
            at_ms=state.now_ms,
            period_ms=period_ms,
            simulated_ms=period_ms * asked.simulated,
            fleet_gpu_ms=census.total / MILLI_PER_GPU * period_ms,
            available_gpu_ms=census.available / MILLI_PER_GPU * period_ms,
            held_gpu_ms=held_gpu_ms,
            stranded_gpu_ms=census.stranded / MILLI_PER_GPU * period_ms,
            waiting_gpu_ms=_waiting_milli_gpus(state) / MILLI_PER_GPU * period_ms,
            # One eviction can lose more than the fleet holds in a period. The next samples get the rest.
            lost_gpu_ms=float(min(since["lost"], int(held_gpu_ms))),
            measured_gpu_ms=float(since["measured"]),
            busy_gpu_ms=float(since["busy"]),
            owed_gpu_ms=owed / state.usage.windows.span_ms * period_ms,
            delivered_gpu_ms=delivered / state.usage.windows.span_ms * period_ms,
        )
    )
    state.measurements.set_sample(state.journal.samples[-1])
