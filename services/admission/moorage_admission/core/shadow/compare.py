"""Works out what Moorage would have done in the other scheduler's place, before its decision changes the state."""

from collections.abc import Generator, Iterable, Sequence
from typing import TypeVar

from moorage.model.admission import Observation
from moorage.model.fleet import HOSTNAME, Ranks
from moorage.model.placement import Answer, GangRequest, Plan, Refusal, RefusalCause
from moorage.model.shadow import ComparedGang, ComparedPreemption, Spread
from moorage.model.workload import Wait, Workload, WorkloadState
from moorage.store.store import title
from moorage_admission.core.planning.nominate import Attempt, Refusals, most_hopeful, verdict, wait_for
from moorage_admission.core.planning.placement_request import Errand
from moorage_admission.core.policy.budget.starts import Slicer
from moorage_admission.core.queue.backlog import Lane
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import adoption

T = TypeVar("T")
Asking = Generator[Errand, None, T]


class NoComparison(Exception):
    """Placement gave no answer, the configuration has changed, or the nodes have yet to be ordered."""


def _ask(state: State, request: GangRequest) -> Asking[Answer]:
    answers: list[Answer] = []
    tree = state.tree
    yield Errand(request, lambda answer, _: answers.append(answer), may_evict=False)
    if not answers or state.tree is not tree:
        raise NoComparison
    return answers[0]


def _plan_in(state: State, lane: Lane) -> Asking[Plan | Wait]:
    refusals = Refusals()
    while isinstance(outcome := verdict(state, lane, refusals), Attempt):
        if outcome.option.order:
            raise NoComparison
        answer = yield from _ask(state, outcome.way.request() if outcome.way else outcome.option.gang)
        if answer.plan:
            return answer.plan
        refusal = answer.refusal or Refusal(RefusalCause.OUT_OF_TIME)
        if outcome.way:
            lane.refused[outcome.way.key] = wait_for(refusal)
        else:
            refusals.add(outcome.option, refusal, state.now_ms)
    for request in Slicer(state, lane.holder, refusals).requests_of_newcomer(lane, False) if lane.holder.sliced else ():
        if request.victims and (plan := (yield from _ask(state, request)).plan):
            return plan
    return most_hopeful(state, outcome.waits)


def _staying_gpus(state: State, uids: Iterable[str]) -> int:
    statuses = (state.workloads[uid].status for uid in uids if uid in state.workloads)
    return sum(part.gpus for each in statuses if each.state is not WorkloadState.STOPPING for part in each.usage)


def preemption(state: State, preemptor: Workload, victims: Sequence[str]) -> Asking[ComparedPreemption]:
    bucket = state.filer.file_apart(preemptor)
    plan = bucket if isinstance(bucket, Wait) else (yield from _plan_in(state, bucket.lanes[0]))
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
    way_in = adoption.way_in(state, workload.spec, seen)
    if not way_in or way_in[2].order:
        raise NoComparison
    request = way_in[2].gang
    if not (plan := (yield from _ask(state, request)).plan):
        raise NoComparison
    levels = request.levels
    spreads = map(Spread, levels, _domains(state, seen.found, levels), _domains(state, plan.ranks, levels))
    return ComparedGang(state.now_ms, title(workload), workload.spec.gpus, tuple(spreads))
