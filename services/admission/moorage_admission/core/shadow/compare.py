"""Works out what Moorage would have done in the other scheduler's place, before its decision changes the state."""

from collections.abc import Generator, Iterable, Sequence
from typing import TypeVar

from moorage.model.admission import Observation
from moorage.model.fleet import HOSTNAME, Ranks
from moorage.model.placement import Answer, GangRequest, Plan, Refusal, RefusalCause
from moorage.model.shadow import ComparedGang, ComparedPreemption, Spread
from moorage.model.workload import Wait, Workload, WorkloadState
from moorage.store.store import title
from moorage_admission.core.planning.nominate import Nomination, RefusalCache, nearest_to_start, nominate, wait_for
from moorage_admission.core.planning.placement_request import PlacementRequest
from moorage_admission.core.policy.budget.starts import BudgetStarts
from moorage_admission.core.queue.backlog import QueueEntry
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import adoption

T = TypeVar("T")
Asking = Generator[PlacementRequest, None, T]


class NoComparison(Exception):
    """Placement gave no answer, the configuration has changed, or the nodes have yet to be ordered."""


def _ask(state: State, request: GangRequest) -> Asking[Answer]:
    answers: list[Answer] = []
    tree = state.tree
    yield PlacementRequest(request, lambda answer, _: answers.append(answer), may_evict=False)
    if not answers or state.tree is not tree:
        raise NoComparison
    return answers[0]


def _plan_in(state: State, entry: QueueEntry) -> Asking[Plan | Wait]:
    refusals = RefusalCache()
    while isinstance(outcome := nominate(state, entry, refusals), Nomination):
        if outcome.option.order:
            raise NoComparison
        answer = yield from _ask(state, outcome.strategy.request() if outcome.strategy else outcome.option.gang)
        if answer.plan:
            return answer.plan
        refusal = answer.refusal or Refusal(RefusalCause.OUT_OF_TIME)
        if outcome.strategy:
            entry.refused[outcome.strategy.key] = wait_for(refusal)
        else:
            refusals.add(outcome.option, refusal, state.now_ms)
    for request in (
        BudgetStarts(state, entry.quota_queue, refusals).requests_for_newcomer(entry, False)
        if entry.quota_queue.has_budgets
        else ()
    ):
        if request.victims and (plan := (yield from _ask(state, request)).plan):
            return plan
    return nearest_to_start(state, outcome.waits)


def _staying_gpus(state: State, uids: Iterable[str]) -> int:
    statuses = (state.workloads[uid].status for uid in uids if uid in state.workloads)
    return sum(part.gpus for each in statuses if each.state is not WorkloadState.STOPPING for part in each.usage)


def preemption(state: State, preemptor: Workload, victims: Sequence[str]) -> Asking[ComparedPreemption]:
    equivalents = state.classifier.classify_apart(preemptor)
    plan = equivalents if isinstance(equivalents, Wait) else (yield from _plan_in(state, equivalents.entries[0]))
    facts = state.now_ms, title(preemptor), _staying_gpus(state, victims)
    if isinstance(plan, Wait):
        return ComparedPreemption(*facts, refusal=plan.message)
    return ComparedPreemption(*facts, _staying_gpus(state, (each.id for each in plan.victims)))


def _domains(state: State, ranks: Sequence[Ranks], levels: Sequence[str]) -> list[int]:
    nodes = [state.fleet.nodes.get(name) for name in {name for each in ranks for name in each.nodes}]
    if not all(nodes):
        raise NoComparison
    paths = [[each.name if key == HOSTNAME else each.labels.get(key) for key in levels] for each in nodes if each]
    return [len({tuple(path[: depth + 1]) for path in paths}) for depth in range(len(levels))]


def gang(state: State, workload: Workload, seen: Observation) -> Asking[ComparedGang]:
    """In the flavors that it was really given."""
    candidacy = adoption.candidacy(state, workload.spec, seen)
    if not candidacy or candidacy[2].order:
        raise NoComparison
    request = candidacy[2].gang
    if not (plan := (yield from _ask(state, request)).plan):
        raise NoComparison
    levels = request.levels
    spreads = map(Spread, levels, _domains(state, seen.found, levels), _domains(state, plan.ranks, levels))
    return ComparedGang(state.now_ms, title(workload), workload.spec.gpus, tuple(spreads))
