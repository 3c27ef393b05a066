"""This cluster's side of a federation: takes the hub's requests one at a time, and answers each."""

import msgspec

from moorage.model.accelerators import bounded, whole_gpus
from moorage.model.config import Config, ObjectRef
from moorage.model.errors import MoorageError, Reason
from moorage.model.federation import FederateRequest, FederateResponse, Fence, HeldQuota, Offer, Prospect
from moorage.model.validation import check_name
from moorage.model.value import replace
from moorage.model.workload import Wait, WaitCause
from moorage.store.requests import Requests
from moorage_admission.core.events import hub_config
from moorage_admission.core.events.cluster_sync import ClusterSync
from moorage_admission.core.federation import extra_pods
from moorage_admission.core.federation.dispatched import DispatchedWorkloads
from moorage_admission.core.federation.exceeded_quota import revoke_latest_starts
from moorage_admission.core.federation.offers import Offers
from moorage_admission.core.planning.placement_request import PlacementRequest
from moorage_admission.core.planning.refusal_cache import RefusalCache
from moorage_admission.core.policy.budget import budget_scores
from moorage_admission.core.state.state import State

_CHECKPOINT_KEY = "member"
_HUB_GONE_MS = 60_000
# A Job whose copy is on its way will take room that an offer would give out again, so offers wait this long for it.
_COPY_WAIT_MS = 1_500
# Offers yield to the scheduling cycle for at most this many calls to placement.
_MAX_YIELDS = 8


class Membership:
    def __init__(self, state: State, cluster_sync: ClusterSync, requests: Requests, refusals: RefusalCache) -> None:
        self._state, self._cluster_sync, self._refusals = state, cluster_sync, refusals
        self.dispatched = DispatchedWorkloads(state, cluster_sync, requests)
        cluster_sync.accept = self.dispatched.accept_from_adapter
        stored = state.notes.get(_CHECKPOINT_KEY)
        self._fence, self.dispatched.cluster = (
            msgspec.msgpack.decode(stored, type=tuple[Fence, str]) if stored else (Fence(), "")
        )
        self._last_request_at_ms = state.now_ms
        self._config: Config | None = None
        self._applied_to_tree: object = None
        self._complaints: tuple[str, ...] = ()
        self._request: FederateRequest | None = None
        self._offers: list[Offer] = []
        self._offer_round: Offers | None = None
        self._yields = 0
        self._offers_made = False
        self._wanted_quotas = extra_pods.WantedQuotas(state)

    def _check_new_stream(self, request: FederateRequest) -> None:
        name, own = request.name, self.dispatched.cluster
        check_name(name, "name")
        check_name(request.fence.hub, "fence.hub")
        if self._fence.hub == request.fence.hub:
            if own != name and own in request.names:
                message = f'this is the same cluster as the member "{own}". Remove one of the two.'
                raise MoorageError(Reason.OWNED_BY_SOURCE, message)
        elif self._fence.hub and self._state.now_ms < self._last_request_at_ms + _HUB_GONE_MS:
            message = f'this cluster is the member "{own}" of another hub. Stop that hub, and wait a minute.'
            raise MoorageError(Reason.OWNED_BY_SOURCE, message)

    def _open_stream(self, request: FederateRequest) -> None:
        if request.fence.hub != self._fence.hub:
            self.dispatched.forget_hub()
        self._fence, self.dispatched.cluster = request.fence, request.name
        self._state.set_note(_CHECKPOINT_KEY, msgspec.msgpack.encode((request.fence, request.name)))
        self.dispatched.report_all_again()

    def _is_stale(self, request: FederateRequest) -> bool:
        fence, known = request.fence, self._fence
        if not request.name:
            return fence != known or not fence.hub
        return fence.hub == known.hub and (fence.term, fence.stream) <= (known.term, known.stream)

    def hear(self, request: FederateRequest) -> FederateResponse | None:
        """Applies a request. It returns only a stale stream's refusal. Any other response comes from `answer`."""
        state = self._state
        if self._is_stale(request):
            return FederateResponse(later_term=self._fence.term or 1)
        if request.name:
            self._check_new_stream(request)
            self._open_stream(request)
        self._last_request_at_ms = state.now_ms
        self._apply_config(request.config)
        if request.elsewhere:
            state.usage.remote.take(request.elsewhere, state)
            state.usage.scored.clear()
            for quota_queue in state.queues_with_budgets:
                budget_scores.rescore(state, quota_queue)
        if request.quota_elsewhere:
            held = request.quota_elsewhere.held
            state.set_quota_elsewhere(tuple(each for each in held if self._is_the_hubs_queue(each.queue)))
            if request.quota_elsewhere.exceeded:
                revoke_latest_starts(state)
            limits = request.quota_elsewhere.extra_limits
            state.set_extra_limits(tuple(each for each in limits if self._is_the_hubs_queue(each.queue)))
        extra_pods.keep_to_limits(state)
        for origin in request.dropped:
            self.dispatched.drop(origin)
        for stay in request.stays:
            self.dispatched.apply_stay(stay)
        self._wanted_quotas.begin_round()
        self._request, self._offers, self._offer_round, self._yields, self._offers_made = request, [], None, 0, False
        return None

    def _is_the_hubs_queue(self, name: str) -> bool:
        """A queue that this cluster defines for itself, and differently, has a quota of its own."""
        ref = ObjectRef("queues", name)
        if not self._cluster_sync.owns(ref):
            return True
        return bool(self._config and self._state.catalog.get(ref) in self._config.queues)

    def _held_locally(self) -> tuple[HeldQuota, ...]:
        held, extra = self._state.usage.held_locally.items(), self._state.usage.extra_locally
        under_quota = (
            HeldQuota(queue, *what, amount, extra.get((queue, what), 0))
            for (queue, what), amount in held
            if what.flavor
        )
        return tuple(each for each in under_quota if self._is_the_hubs_queue(each.queue))

    def _apply_config(self, config: Config | None) -> None:
        """Also applies the last again after a local change, which may have removed an override of a hub's object."""
        self._config = config or self._config
        if self._config and (config or self._applied_to_tree is not self._state.tree):
            self._complaints = hub_config.follow(self._state, self._cluster_sync, self._config)
            self._applied_to_tree = self._state.tree

    def limits_lapse_at_ms(self) -> int | None:
        """Without a hub, nobody would ever lift its limits on extra pods."""
        return self._last_request_at_ms + _HUB_GONE_MS if self._state.extra_limits else None

    def wake_at_ms(self) -> int | None:
        """Until when offers wait for the copies of Jobs."""
        request, awaited_copies = self._request, self.dispatched.awaited_copies
        if not (awaited_copies and request and (request.questions or request.candidates)) or self._offer_round:
            return None
        until_ms = next(reversed(awaited_copies.values())) + _COPY_WAIT_MS
        return until_ms if until_ms > self._state.now_ms else None

    def _begin_offers(self, request: FederateRequest) -> Offers:
        asked = []
        for stays, may_promise in ((request.questions, True), (request.candidates, False)):
            for stay in stays:
                if wait := self.dispatched.refusal(stay.spec):
                    self._offers.append(Offer(stay.spec.uid, Prospect.REFUSES, wait=wait))
                else:
                    asked.append((self.dispatched.as_workload(stay), may_promise))
        return Offers(self._state, self._refusals, asked)

    def next_request(self, cycle_at_rest: bool) -> PlacementRequest | None:
        if not self._request or self._offers_made or self.wake_at_ms():
            return None
        self._yields += 1
        if not cycle_at_rest and self._yields <= _MAX_YIELDS:
            return None
        if probe := self._wanted_quotas.next_request():
            return probe
        self._offer_round = self._offer_round or self._begin_offers(self._request)
        asked = self._offer_round.next_request()
        self._offers_made = asked is None
        return asked

    @property
    def is_answering(self) -> bool:
        return self._request is not None

    def answer(self, stalled: str) -> FederateResponse | None:
        """`stalled` says why nothing can be decided, if that is so."""
        state, request = self._state, self._request
        if not (request and (self._offers_made or stalled)):
            return None
        self.dispatched.withdraw_unstarted_speculative()
        self.dispatched.record_changes()
        self._request = None
        offers = [*self._offers, *(self._offer_round.offers if self._offer_round else ())]
        if not self._offers_made:
            wait = Wait(WaitCause.STALLED, stalled)
            offers = [Offer(each.spec.uid, Prospect.REFUSES, wait=wait) for each in request.questions]
        reports, more = self.dispatched.take_reports()
        fleet = state.fleet
        response = FederateResponse(
            news=reports,
            more=more,
            offers=tuple(offers),
            nodes=len(fleet.nodes),
            gpus=whole_gpus(bounded(fleet.total_milli_gpus)),
            free_gpus=whole_gpus(bounded(fleet.free_milli_gpus)),
            milli_gpus=bounded(fleet.total_milli_gpus),
            free_milli_gpus=bounded(fleet.free_milli_gpus),
            revision=state.revision,
            held_locally=self._held_locally(),
            wanted=() if stalled else self._wanted_quotas.wanted(),
            changes=-1 if stalled else state.fleet.changes,
        )
        if not request.elsewhere:
            return response
        usage = budget_scores.tally(state)
        return replace(response, tally=usage, complaints=self._complaints, sample=state.measurements.last_sample)
