"""Works out what Moorage would have done in the other scheduler's place, before its decision changes the state."""

from collections.abc import Iterable, Sequence

from moorage.model.accelerators import bounded, whole_gpus
from moorage.model.admission import Observation
from moorage.model.fleet import HOSTNAME, Ranks
from moorage.model.shadow import ComparedGang, ComparedPreemption, Spread
from moorage.model.workload import Reservation, Wait, Workload, WorkloadState
from moorage.store.store import title
from moorage_admission.core.cluster.allocations import charged_milli_gpus
from moorage_admission.core.planning import planner
from moorage_admission.core.planning.placement_request import WhatIf, ask
from moorage_admission.core.planning.refusal_cache import RefusalCache
from moorage_admission.core.policy.policies import policy_of
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import adoption


class NoComparison(Exception):
    """The nodes have yet to be ordered, or have gone."""


def _staying_milli_gpus(state: State, uids: Iterable[str]) -> int:
    statuses = (state.workloads[uid].status for uid in uids if uid in state.workloads)
    return bounded(sum(charged_milli_gpus(each) for each in statuses if each.state is not WorkloadState.STOPPING))


def preemption(state: State, preemptor: Workload, victims: Sequence[str]) -> WhatIf[ComparedPreemption]:
    equivalents = state.classifier.classify_apart(preemptor)
    if isinstance(equivalents, Wait):
        decision: planner.Start | Reservation | Wait = equivalents
    else:
        entry = equivalents.entries[0]
        policy = policy_of(state, entry.quota_queue, RefusalCache())
        decision = yield from planner.plan(policy, entry, preemptor, promising=False)
    if decision is planner.NEEDS_ORDER or isinstance(decision, Reservation):
        raise NoComparison
    evicted = _staying_milli_gpus(state, victims)
    facts = state.now_ms, title(preemptor), whole_gpus(evicted)
    if isinstance(decision, Wait):
        return ComparedPreemption(*facts, refusal=decision.message, evicted_milli_gpus=evicted)
    needed = _staying_milli_gpus(state, (each.id for each in decision.plan.victims))
    return ComparedPreemption(*facts, whole_gpus(needed), evicted_milli_gpus=evicted, needed_milli_gpus=needed)


def _domains(state: State, ranks: Sequence[Ranks], levels: Sequence[str]) -> list[int]:
    nodes = [state.fleet.nodes.get(name) for name in {name for each in ranks for name in each.nodes}]
    if not all(nodes):
        raise NoComparison
    paths = [[each.name if key == HOSTNAME else each.labels.get(key) for key in levels] for each in nodes if each]
    return [len({tuple(path[: depth + 1]) for path in paths}) for depth in range(len(levels))]


def gang(state: State, workload: Workload, seen: Observation) -> WhatIf[ComparedGang]:
    """In the flavors that it was really given."""
    _, _, option = adoption.candidacy(state, workload.spec, seen) or (None, None, None)
    if not option or option.order:
        raise NoComparison
    request = option.gang
    [answer], _ = yield from ask(state, request)
    if not (plan := answer.plan):
        raise NoComparison
    levels = request.levels
    spreads = map(Spread, levels, _domains(state, seen.found, levels), _domains(state, plan.ranks, levels))
    asked = workload.status.milli_gpus
    return ComparedGang(state.now_ms, title(workload), whole_gpus(asked), tuple(spreads), asked)
