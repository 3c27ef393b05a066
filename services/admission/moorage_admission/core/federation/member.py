"""This cluster's side of a federation: takes the hub's requests one at a time, and answers each."""

import msgspec

from moorage.model.config import Config
from moorage.model.errors import MoorageError, Reason
from moorage.model.federation import FederateRequest, FederateResponse, Fence, Offer, Prospect, Tally
from moorage.model.validation import check_name
from moorage.model.value import replace
from moorage.model.workload import Wait, WaitCause
from moorage_admission.core.events import hub_config
from moorage_admission.core.events.cluster_sync import ClusterSync
from moorage_admission.core.federation.dispatched import DispatchedWorkloads
from moorage_admission.core.federation.offers import Offers
from moorage_admission.core.planning.placement_request import PlacementRequest
from moorage_admission.core.planning.refusal_cache import RefusalCache
from moorage_admission.core.policy.budget import budget_scores
from moorage_admission.core.state.state import State

_NOTE = "member"
_HUB_GONE_MS = 60_000
# A copy that is on its way will take room that a quote would offer again. Quotes wait this long for it.
_COPY_MS = 1_500
# The cycle goes first, but for no more questions than this.
_MOST_TURNS = 8


class Membership:
    def __init__(self, state: State, cluster_sync: ClusterSync, refusals: RefusalCache) -> None:
        self._state, self._cluster_sync, self._refusals = state, cluster_sync, refusals
        self._dispatched = DispatchedWorkloads(state, cluster_sync)
        cluster_sync.accept = self._dispatched.accept_from_adapter
        stored = state.notes.get(_NOTE)
        self._fence, self._dispatched.cluster = (
            msgspec.msgpack.decode(stored, type=tuple[Fence, str]) if stored else (Fence(), "")
        )
        self._heard_at_ms = state.now_ms
        self._config: Config | None = None
        self._followed_in: object = None
        self._complaints: tuple[str, ...] = ()
        # The request that has yet to be answered.
        self._request: FederateRequest | None = None
        self._offers: list[Offer] = []
        self._offer_round: Offers | None = None
        self._turns = 0
        self._offers_made = False

    def _check_newcomer(self, request: FederateRequest) -> None:
        name, own = request.name, self._dispatched.cluster
        check_name(name, "name")
        check_name(request.fence.hub, "fence.hub")
        if self._fence.hub == request.fence.hub:
            if own != name and own in request.names:
                message = f'this is the same cluster as the member "{own}". Remove one of the two.'
                raise MoorageError(Reason.OWNED_BY_SOURCE, message)
        elif self._fence.hub and self._state.now_ms < self._heard_at_ms + _HUB_GONE_MS:
            message = f'this cluster is the member "{own}" of another hub. Stop that hub, and wait a minute.'
            raise MoorageError(Reason.OWNED_BY_SOURCE, message)

    def _open_stream(self, request: FederateRequest) -> None:
        if request.fence.hub != self._fence.hub:
            self._dispatched.disown()
        self._fence, self._dispatched.cluster = request.fence, request.name
        self._state.set_note(_NOTE, msgspec.msgpack.encode((request.fence, request.name)))
        self._dispatched.tell_all_again()

    def _is_stale(self, request: FederateRequest) -> bool:
        fence, known = request.fence, self._fence
        if not request.name:
            return fence != known or not fence.hub
        return fence.hub == known.hub and (fence.term, fence.stream) <= (known.term, known.stream)

    def hear(self, request: FederateRequest) -> FederateResponse | None:
        """Only a refusal is returned. Any other answer comes from `answer`."""
        state = self._state
        if self._is_stale(request):
            return FederateResponse(later_term=self._fence.term or 1)
        if request.name:
            self._check_newcomer(request)
            self._open_stream(request)
        self._heard_at_ms = state.now_ms
        self._follow_config(request.config)
        if request.elsewhere:
            self._take_tally(request.elsewhere)
        for origin in request.dropped:
            self._dispatched.drop(origin)
        for stay in request.stays:
            self._dispatched.take(stay)
        self._request, self._offers, self._offer_round, self._turns, self._offers_made = request, [], None, 0, False
        return None

    def _follow_config(self, config: Config | None) -> None:
        """Also after a change here, which may have uncovered an object of the hub's."""
        self._config = config or self._config
        if self._config and (config or self._followed_in is not self._state.tree):
            self._complaints = hub_config.follow(self._state, self._cluster_sync, self._config)
            self._followed_in = self._state.tree

    def _take_tally(self, tally: Tally) -> None:
        state = self._state
        if note := state.usage.remote.take(tally, state.now_ms):
            state.set_note(state.usage.remote.key, note)
        for quota_queue in (each for each in state.tree.values() if each.has_budgets):
            budget_scores.rescore(state, quota_queue)

    def wake_at_ms(self) -> int | None:
        """Until when the quotes wait for copies."""
        request, expected = self._request, self._dispatched.expected
        if not (expected and request and (request.questions or request.candidates)) or self._offer_round:
            return None
        until_ms = next(reversed(expected.values())) + _COPY_MS
        return until_ms if until_ms > self._state.now_ms else None

    def _begin_offers(self, request: FederateRequest) -> Offers:
        asked = []
        for stays, promising in ((request.questions, True), (request.candidates, False)):
            for stay in stays:
                if wait := self._dispatched.obstacle(stay.spec):
                    self._offers.append(Offer(stay.spec.uid, Prospect.REFUSES, wait=wait))
                else:
                    asked.append((self._dispatched.as_workload(stay), promising))
        return Offers(self._state, self._refusals, asked)

    def next_request(self, cycle_at_rest: bool) -> PlacementRequest | None:
        if not self._request or self._offers_made or self.wake_at_ms():
            return None
        self._turns += 1
        if not cycle_at_rest and self._turns <= _MOST_TURNS:
            return None
        self._offer_round = self._offer_round or self._begin_offers(self._request)
        asked = self._offer_round.next_request()
        self._offers_made = asked is None
        return asked

    @property
    def is_answering(self) -> bool:
        return self._request is not None

    def follow(self) -> None:
        """Call it at the end of each step."""
        self._dispatched.follow()

    def answer(self, stalled: str) -> FederateResponse | None:
        """`stalled` says why nothing can be decided, if that is so."""
        state, request = self._state, self._request
        if not (request and (self._offers_made or stalled)):
            return None
        self._dispatched.end_trials()
        self._dispatched.follow()
        self._request = None
        offers = [*self._offers, *(self._offer_round.offers if self._offer_round else ())]
        if not self._offers_made:
            wait = Wait(WaitCause.STALLED, stalled)
            offers = [Offer(each.spec.uid, Prospect.REFUSES, wait=wait) for each in request.questions]
        news, more = self._dispatched.take_news()
        fleet = state.fleet
        response = FederateResponse(
            news=news,
            more=more,
            offers=tuple(offers),
            nodes=len(fleet.nodes),
            gpus=fleet.total_gpus,
            free_gpus=fleet.free_gpus,
            revision=state.revision,
            changes=-1 if stalled else state.fleet.changes,
        )
        if not request.elsewhere:
            return response
        return replace(
            response,
            tally=budget_scores.tally(state),
            complaints=self._complaints,
            sample=state.measurements.last_sample,
        )
