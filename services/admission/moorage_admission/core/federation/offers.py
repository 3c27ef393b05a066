"""Works out what this cluster could do with workloads that it does not have. It changes nothing."""

from collections.abc import Generator, Hashable, Sequence
from typing import TypeVar

from moorage.model.config import NEVER
from moorage.model.federation import Offer, Prospect
from moorage.model.placement import Answer, GangRequest, Plan, Refusal, RefusalCause
from moorage.model.value import replace
from moorage.model.workload import Wait, WaitCause, Workload
from moorage.store.queue_tree import FlavorResource, Preemptibility
from moorage_admission.core.accounting import quota
from moorage_admission.core.planning import reserving
from moorage_admission.core.planning.nominate import (
    Inadmissible,
    Nomination,
    RefusalCache,
    can_ever_start,
    nearest_to_start,
    nominate,
    over_quota,
    wait_for,
)
from moorage_admission.core.planning.placement_request import PlacementRequest
from moorage_admission.core.policy.budget.starts import BudgetStarts
from moorage_admission.core.queue.backlog import EquivalenceClass, QueueEntry
from moorage_admission.core.queue.flavors import FlavorOption
from moorage_admission.core.state.brakes import ADMISSIONS_PAUSED
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import evictions

T = TypeVar("T")
_Asking = Generator[PlacementRequest, None, T]

# After so many questions to placement the rest go unanswered, so that the hub hears of the first ones soon.
_MOST_REQUESTS = 16
_OWN_QUEUE, _LOWEST_PRIORITY = 2**33, -(2**31)
_FULL = Refusal(RefusalCause.FULL_NOW)


class _Interrupted(Exception):
    """Placement gave no answer, or the configuration has changed."""


class _Overlay(RefusalCache):
    """Adds refusals that hold for one round of questions to those of the cycle."""

    def __init__(self, shared: RefusalCache) -> None:
        super().__init__()
        self._shared, self.possible = shared, shared.possible

    def get(self, option: FlavorOption) -> Inadmissible | None:
        known = self._shared.get(option)
        return known if known and known.waits[0].cause is not WaitCause.FULL_NOW else super().get(option) or known


def _tier(state: State, entry: QueueEntry, uid: str) -> int:
    """Placement's tiers count within one request. These can be compared between clusters."""
    account = state.usage.accounts.get(uid)
    if not account or account.leaving:
        return 0
    if account.preemptibility:
        return 1 if account.preemptibility is Preemptibility.UNFUNDED else 2
    return 2 + _OWN_QUEUE * (account.quota_queue is entry.quota_queue) + account.priority - _LOWEST_PRIORITY


class Offers:
    def __init__(self, state: State, refusals: RefusalCache, asked: Sequence[tuple[Workload, bool]]) -> None:
        """With each workload, whether a promise is of interest."""
        self._state, self._tree, self._asked = state, state.tree, asked
        self._shared, self._refusals = refusals, _Overlay(refusals)
        self._requests = 0
        self._state_moved = False
        self._work = self._offer_all()
        self.offers: list[Offer] = []

    def next_request(self) -> PlacementRequest | None:
        """None once it is done."""
        try:
            return next(self._work, None)
        except _Interrupted:
            return None

    def _offer_all(self) -> _Asking[None]:
        known: dict[Hashable, Offer] = {}
        for number, (workload, promising) in enumerate(self._asked):
            equivalents = self._state.classifier.classify_apart(workload)
            if isinstance(equivalents, Wait):
                offer = Offer(prospect=Prospect.REFUSES, wait=equivalents)
            elif self._state.brakes.admissions_paused:
                offer = Offer(prospect=Prospect.REFUSES, wait=ADMISSIONS_PAUSED)
            elif (key := (equivalents.key, promising)) in known:
                offer = known[key]
            elif self._requests >= _MOST_REQUESTS:
                return
            elif starters := (yield from self._starters(equivalents, number)):
                # Whether the others could start depends on whether these are sent here.
                self.offers += (Offer(uid, Prospect.STARTS) for uid in starters)
                return
            else:
                offer = known[key] = yield from self._later(equivalents, promising)
            self.offers.append(replace(offer, uid=workload.spec.uid))

    def _ask(self, request: GangRequest, *others: GangRequest) -> _Asking[list[Answer]]:
        answers: list[Answer] = []

        def settle(answer: Answer, state_moved: bool) -> None:
            answers.append(answer)
            self._state_moved = state_moved

        self._requests += 1
        yield PlacementRequest(request, settle, bool(request.victims), others)
        if not answers or self._state.tree is not self._tree:
            raise _Interrupted
        return answers

    def _learn(self, option: FlavorOption, answer: Answer) -> None:
        refusal = answer.refusal
        if not refusal or refusal.cause in (RefusalCause.FULL_NOW, RefusalCause.OUT_OF_TIME):
            self._shared.possible.add(option.shape)
        if refusal:
            lasting = refusal.cause is RefusalCause.NEVER_FITS and not self._state_moved
            (self._shared if lasting else self._refusals).add(option, refusal, self._state.now_ms)

    def _free_option(self, equivalents: EquivalenceClass, free_gpus: int) -> tuple[QueueEntry, FlavorOption] | None:
        for entry in equivalents.entries:
            while isinstance(outcome := nominate(self._state, entry, self._refusals), Nomination):
                if outcome.strategy or outcome.option.order:
                    break
                if outcome.option.gpus <= free_gpus:
                    return entry, outcome.option
                self._refusals.add(outcome.option, _FULL, self._state.now_ms)
        return None

    def _run_of_starts(self, first: EquivalenceClass, number: int) -> list[tuple[str, FlavorOption]]:
        """It and those after it, for as long as each has quota and GPUs left."""
        run: list[tuple[QueueEntry, FlavorOption]] = []
        free_gpus, equivalents = self._state.fleet.free_gpus, first
        while (strategy := self._free_option(equivalents, self._state.fleet.free_gpus)) and strategy[
            1
        ].gpus <= free_gpus:
            run.append(strategy)
            free_gpus -= strategy[1].gpus
            quota.use(strategy[0].quota_queue, strategy[1].demand, +1)
            following = self._asked[number + len(run) : number + len(run) + 1]
            if not following or isinstance(filed := self._state.classifier.classify_apart(following[0][0]), Wait):
                break
            equivalents = filed
        for entry, option in run:
            quota.use(entry.quota_queue, option.demand, -1)
        return [(entry.first.uid, option) for entry, option in run]

    def _starters(self, equivalents: EquivalenceClass, number: int) -> _Asking[list[str]]:
        while run := self._run_of_starts(equivalents, number):
            answers = yield from self._ask(*(option.gang for _, option in run))
            self._learn(run[0][1], answers[0])
            if answers[0].plan:
                return [uid for (uid, _), answer in zip(run, answers, strict=False) if answer.plan]
        return []

    def _later(self, equivalents: EquivalenceClass, promising: bool) -> _Asking[Offer]:
        """For one that cannot start with no victims."""
        for entry, option in [(each, option) for each in equivalents.entries for option in each.options]:
            if not option.order and option.shape not in self._shared.possible and self._could_ever(entry, option):
                self._learn(option, (yield from self._ask(option.gang))[0])
        entries = [
            entry for entry in equivalents.entries if any(self._could_ever(entry, each) for each in entry.options)
        ]
        if not entries:
            return Offer(prospect=Prospect.REFUSES, wait=self._why_never(equivalents))
        promised_at_ms = 0
        for entry in entries:
            found = yield from (self._under_budgets if entry.quota_queue.has_budgets else self._under_quota)(
                entry, promising
            )
            if isinstance(found, Plan):
                if evictions.would_defer(self._state, found):
                    continue
                tier = max((_tier(self._state, entry, each.id) for each in found.victims), default=0)
                return Offer("", Prospect.EVICTS, tier, sum(each.lost_gpu_seconds for each in found.victims))
            promised_at_ms = promised_at_ms or found
        leaf = entries[0].queue if entries[0].quota_queue.has_budgets else entries[0].quota_queue
        prospect = Prospect.PROMISES if promised_at_ms else Prospect.WAITS
        return Offer(prospect=prospect, promised_at_ms=promised_at_ms, waiting=leaf.usage.pending)

    def _could_ever(self, entry: QueueEntry, option: FlavorOption) -> bool:
        return can_ever_start(entry, option, self._refusals)

    def _why_never(self, equivalents: EquivalenceClass) -> Wait:
        def why(entry: QueueEntry, option: FlavorOption) -> Wait:
            flavor_resource: FlavorResource | None = next(
                (s for s, n in option.demand.items() if n > entry.quota_queue.potential[s]), None
            )
            refused = self._refusals.get(option)
            if flavor_resource is None and refused:
                return refused.waits[0]
            shortage = next(
                each
                for each in quota.shortages(entry.quota_queue, option.demand)
                if each.flavor_resource == flavor_resource
            )
            return over_quota(entry.quota_queue, shortage, option.demand[shortage.flavor_resource], False).waits[0]

        return nearest_to_start(
            self._state, [why(entry, option) for entry in equivalents.entries for option in entry.options]
        )

    def _promise_in(self, entry: QueueEntry, answer: Answer) -> int:
        forecast = answer.refusal.forecast if answer.refusal else None
        return forecast.at_ms + entry.leaving_ms if forecast else 0

    def _under_budgets(self, entry: QueueEntry, promising: bool) -> _Asking[Plan | int]:
        """A plan with victims, or else the time of a promise, or 0."""
        for request in BudgetStarts(self._state, entry.quota_queue, self._refusals).requests_for_newcomer(
            entry, promising
        ):
            if request.victims:
                [answer] = yield from self._ask(request)
                if found := answer.plan or self._promise_in(entry, answer):
                    return found
        return 0

    def _under_quota(self, entry: QueueEntry, promising: bool) -> _Asking[Plan | int]:
        state, last = self._state, None
        while isinstance(outcome := nominate(state, entry, self._refusals), Nomination):
            if not outcome.strategy or outcome.option.order:
                return 0
            [answer] = yield from self._ask(last := outcome.strategy.request())
            if answer.plan:
                return answer.plan
            entry.refused[outcome.strategy.key] = wait_for(answer.refusal or _FULL)
        option = next(each for each in entry.options if self._could_ever(entry, each))
        if not (promising and state.usage.known_ends and self._would_reserve(entry, option)):
            return 0
        request = last or replace(option.gang, needs=reserving.quota_needs(entry, option))
        [answer] = yield from self._ask(
            replace(request, held_nodes=reserving.others_nodes(state, option), forecast=True)
        )
        return self._promise_in(entry, answer)

    def _would_reserve(self, entry: QueueEntry, option: FlavorOption) -> bool:
        state = self._state
        rivals = (each.first for each in state.backlog.entries_of(entry.quota_queue))
        return (
            entry.queue.run_terms.reserve_after_ms != NEVER
            and not (option.order or state.reservations.in_pool(option.pool))
            and all(entry.first < each for each in rivals)
        )
