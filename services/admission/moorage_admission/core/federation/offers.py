"""Works out what this cluster could do with workloads that it does not have. It changes nothing."""

from collections.abc import Generator, Hashable, Sequence
from typing import TypeVar

from moorage.model.config import NEVER
from moorage.model.federation import Offer, Prospect
from moorage.model.placement import Answer, GangRequest, Plan, Refusal, RefusalCause
from moorage.model.value import replace
from moorage.model.workload import Wait, WaitCause, Workload
from moorage.store.queue_tree import Grip, Slot
from moorage_admission.core.accounting import quota
from moorage_admission.core.planning import reserving
from moorage_admission.core.planning.nominate import (
    Attempt,
    Blocked,
    Refusals,
    can_ever_start,
    most_hopeful,
    over_quota,
    verdict,
    wait_for,
)
from moorage_admission.core.planning.placement_request import Errand
from moorage_admission.core.policy.budget.starts import Slicer
from moorage_admission.core.queue.backlog import Bucket, Lane
from moorage_admission.core.queue.flavors import Option
from moorage_admission.core.state.brakes import ADMISSIONS_PAUSED
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import evictions

T = TypeVar("T")
_Asking = Generator[Errand, None, T]

# After so many questions to placement the rest go unanswered, so that the hub hears of the first ones soon.
_MOST_ERRANDS = 16
_OWN_QUEUE, _LOWEST_PRIORITY = 2**33, -(2**31)
_FULL = Refusal(RefusalCause.FULL_NOW)


class _Interrupted(Exception):
    """Placement gave no answer, or the configuration has changed."""


class _Overlay(Refusals):
    """Adds refusals that hold for one round of questions to those of the cycle."""

    def __init__(self, shared: Refusals) -> None:
        super().__init__()
        self._shared, self.possible = shared, shared.possible

    def get(self, option: Option) -> Blocked | None:
        known = self._shared.get(option)
        return known if known and known.waits[0].cause is not WaitCause.FULL_NOW else super().get(option) or known


def _tier(state: State, lane: Lane, uid: str) -> int:
    """Placement's tiers count within one request. These can be compared between clusters."""
    account = state.accounts.get(uid)
    if not account or account.leaving:
        return 0
    if account.grip:
        return 1 if account.grip is Grip.UNFUNDED else 2
    return 2 + _OWN_QUEUE * (account.holder is lane.holder) + account.priority - _LOWEST_PRIORITY


class Quotes:
    def __init__(self, state: State, refusals: Refusals, asked: Sequence[tuple[Workload, bool]]) -> None:
        """With each workload, whether a promise is of interest."""
        self._state, self._tree, self._asked = state, state.tree, asked
        self._shared, self._refusals = refusals, _Overlay(refusals)
        self._errands = 0
        self._state_moved = False
        self._work = self._quote_all()
        self.offers: list[Offer] = []

    def next_errand(self) -> Errand | None:
        """None once it is done."""
        try:
            return next(self._work, None)
        except _Interrupted:
            return None

    def _quote_all(self) -> _Asking[None]:
        known: dict[Hashable, Offer] = {}
        for number, (workload, promising) in enumerate(self._asked):
            bucket = self._state.filer.file_apart(workload)
            if isinstance(bucket, Wait):
                offer = Offer(prospect=Prospect.REFUSES, wait=bucket)
            elif self._state.brakes.admissions_paused:
                offer = Offer(prospect=Prospect.REFUSES, wait=ADMISSIONS_PAUSED)
            elif (key := (bucket.key, promising)) in known:
                offer = known[key]
            elif self._errands >= _MOST_ERRANDS:
                return
            elif starters := (yield from self._starters(bucket, number)):
                # Whether the others could start depends on whether these are sent here.
                self.offers += (Offer(uid, Prospect.STARTS) for uid in starters)
                return
            else:
                offer = known[key] = yield from self._later(bucket, promising)
            self.offers.append(replace(offer, uid=workload.spec.uid))

    def _ask(self, request: GangRequest, *others: GangRequest) -> _Asking[list[Answer]]:
        answers: list[Answer] = []

        def settle(answer: Answer, state_moved: bool) -> None:
            answers.append(answer)
            self._state_moved = state_moved

        self._errands += 1
        yield Errand(request, settle, bool(request.victims), others)
        if not answers or self._state.tree is not self._tree:
            raise _Interrupted
        return answers

    def _learn(self, option: Option, answer: Answer) -> None:
        refusal = answer.refusal
        if not refusal or refusal.cause in (RefusalCause.FULL_NOW, RefusalCause.OUT_OF_TIME):
            self._shared.possible.add(option.shape)
        if refusal:
            lasting = refusal.cause is RefusalCause.NEVER_FITS and not self._state_moved
            (self._shared if lasting else self._refusals).add(option, refusal, self._state.now_ms)

    def _free_way(self, bucket: Bucket, free_gpus: int) -> tuple[Lane, Option] | None:
        for lane in bucket.lanes:
            while isinstance(outcome := verdict(self._state, lane, self._refusals), Attempt):
                if outcome.way or outcome.option.order:
                    break
                if outcome.option.gpus <= free_gpus:
                    return lane, outcome.option
                self._refusals.add(outcome.option, _FULL, self._state.now_ms)
        return None

    def _run_of_starts(self, first: Bucket, number: int) -> list[tuple[str, Option]]:
        """It and those after it, for as long as each has quota and GPUs left."""
        run: list[tuple[Lane, Option]] = []
        free_gpus, bucket = self._state.fleet.free_gpus, first
        while (way := self._free_way(bucket, self._state.fleet.free_gpus)) and way[1].gpus <= free_gpus:
            run.append(way)
            free_gpus -= way[1].gpus
            quota.use(way[0].holder, way[1].demand, +1)
            following = self._asked[number + len(run) : number + len(run) + 1]
            if not following or isinstance(filed := self._state.filer.file_apart(following[0][0]), Wait):
                break
            bucket = filed
        for lane, option in run:
            quota.use(lane.holder, option.demand, -1)
        return [(lane.bucket.tickets[0].uid, option) for lane, option in run]

    def _starters(self, bucket: Bucket, number: int) -> _Asking[list[str]]:
        while run := self._run_of_starts(bucket, number):
            answers = yield from self._ask(*(option.gang for _, option in run))
            self._learn(run[0][1], answers[0])
            if answers[0].plan:
                return [uid for (uid, _), answer in zip(run, answers, strict=False) if answer.plan]
        return []

    def _later(self, bucket: Bucket, promising: bool) -> _Asking[Offer]:
        """For one that cannot start with no victims."""
        for lane, option in [(each, option) for each in bucket.lanes for option in each.options]:
            if not option.order and option.shape not in self._shared.possible and self._could_ever(lane, option):
                self._learn(option, (yield from self._ask(option.gang))[0])
        lanes = [lane for lane in bucket.lanes if any(self._could_ever(lane, each) for each in lane.options)]
        if not lanes:
            return Offer(prospect=Prospect.REFUSES, wait=self._why_never(bucket))
        promised_at_ms = 0
        for lane in lanes:
            found = yield from (self._under_budgets if lane.holder.sliced else self._under_quota)(lane, promising)
            if isinstance(found, Plan):
                if evictions.would_hold(self._state, found):
                    continue
                tier = max((_tier(self._state, lane, each.id) for each in found.victims), default=0)
                return Offer("", Prospect.EVICTS, tier, sum(each.lost_gpu_seconds for each in found.victims))
            promised_at_ms = promised_at_ms or found
        line = lanes[0].branch if lanes[0].holder.sliced else lanes[0].holder
        prospect = Prospect.PROMISES if promised_at_ms else Prospect.WAITS
        return Offer(prospect=prospect, promised_at_ms=promised_at_ms, waiting=line.pending)

    def _could_ever(self, lane: Lane, option: Option) -> bool:
        return can_ever_start(lane, option, self._refusals)

    def _why_never(self, bucket: Bucket) -> Wait:
        def why(lane: Lane, option: Option) -> Wait:
            slot: Slot | None = next((s for s, n in option.demand.items() if n > lane.holder.potential[s]), None)
            refused = self._refusals.get(option)
            if slot is None and refused:
                return refused.waits[0]
            shortage = next(each for each in quota.shortages(lane.holder, option.demand) if each.slot == slot)
            return over_quota(lane.holder, shortage, option.demand[shortage.slot], False).waits[0]

        return most_hopeful(self._state, [why(lane, option) for lane in bucket.lanes for option in lane.options])

    def _promise_in(self, lane: Lane, answer: Answer) -> int:
        forecast = answer.refusal.forecast if answer.refusal else None
        return forecast.at_ms + lane.leaving_ms if forecast else 0

    def _under_budgets(self, lane: Lane, promising: bool) -> _Asking[Plan | int]:
        """A plan with victims, or else the time of a promise, or 0."""
        for request in Slicer(self._state, lane.holder, self._refusals).requests_of_newcomer(lane, promising):
            if request.victims:
                [answer] = yield from self._ask(request)
                if found := answer.plan or self._promise_in(lane, answer):
                    return found
        return 0

    def _under_quota(self, lane: Lane, promising: bool) -> _Asking[Plan | int]:
        state, last = self._state, None
        while isinstance(outcome := verdict(state, lane, self._refusals), Attempt):
            if not outcome.way or outcome.option.order:
                return 0
            [answer] = yield from self._ask(last := outcome.way.request())
            if answer.plan:
                return answer.plan
            lane.refused[outcome.way.key] = wait_for(answer.refusal or _FULL)
        option = next(each for each in lane.options if self._could_ever(lane, each))
        if not (promising and state.known_ends and self._would_reserve(lane, option)):
            return 0
        request = last or replace(option.gang, needs=reserving.quota_needs(lane, option))
        [answer] = yield from self._ask(
            replace(request, held_nodes=reserving.others_nodes(state, option), forecast=True)
        )
        return self._promise_in(lane, answer)

    def _would_reserve(self, lane: Lane, option: Option) -> bool:
        state = self._state
        rivals = (each.bucket.tickets[0] for each in state.backlog.lanes_of(lane.holder))
        return (
            lane.branch.contract.reserve_after_ms != NEVER
            and not (option.order or state.reservations.in_pool(option.pool))
            and all(lane.bucket.tickets[0] < each for each in rivals)
        )
