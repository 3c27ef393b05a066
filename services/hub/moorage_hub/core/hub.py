"""The one entry point to the hub's core: events and the time go in, records and requests to members come out."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

from moorage.model.config import Config
from moorage.model.federation import (
    DeclareLostRequest,
    DeclareLostResponse,
    FederateRequest,
    FederateResponse,
    Fence,
    QuotaElsewhere,
    RecountResponse,
)
from moorage.model.ledger import Record
from moorage.model.value import Value, replace
from moorage.model.workload import Interval, Origin
from moorage.store.authorization import Request, Signed
from moorage.store.journal import Journal
from moorage.store.problems import Reply, reply_to
from moorage_hub.core import accounting, lifecycle, losses, reports
from moorage_hub.core.members import UNREACHABLE_AFTER_MS, Member
from moorage_hub.core.offers import OfferRounds
from moorage_hub.core.rebalance import Rebalancer
from moorage_hub.core.requests import HubRequests
from moorage_hub.core.state import State

_MAX_STAYS, _MAX_OFFERS_WANTED = 1_000, 128
_USAGE_EVERY_MS = 900


class Opened(NamedTuple):
    """A new stream to a member. Nothing that was meant for an earlier one may be sent on it."""

    member: str


class Closed(NamedTuple):
    member: str
    trouble: str


class Poll(NamedTuple):
    """Send the member a request even if it is empty, so that it reports what has changed."""

    member: str


class Heard(NamedTuple):
    member: str
    response: FederateResponse | RecountResponse


class TakeSample(NamedTuple):
    period_ms: int


class DeclareLost(NamedTuple):
    request: DeclareLostRequest
    # The member's open intervals in the hub's ledger.
    still_open: Sequence[Interval]
    by: str = ""


Event = Request | Signed | DeclareLost | Opened | Closed | Poll | Heard | TakeSample


class Outcome(NamedTuple):
    # One per event. None may be sent until the journal is committed.
    replies: list[Reply]
    journal: Journal
    # By member. Each waits for the same commit, unless it is read-only.
    requests: dict[str, FederateRequest]
    wake_at_ms: int | None


def is_read_only(request: FederateRequest) -> bool:
    revokes = request.quota_elsewhere and request.quota_elsewhere.exceeded
    return not (request.name or request.config or request.dropped or request.stays or revokes)


class Hub:
    def __init__(self, stored: Sequence[Record], addresses: Mapping[str, str], now_ms: int, seed: str = "") -> None:
        """`seed` tells a new hub from any other that begins at the same moment."""
        self.state = State(stored, addresses, now_ms, seed)
        self.requests = HubRequests(self.state, stored)
        self._offer_rounds, self._rebalancer = OfferRounds(self.state), Rebalancer(self.state)

    def step(self, events: Iterable[Event], now_ms: int) -> Outcome:
        state = self.state
        now_ms = state.now_ms = max(state.now_ms, now_ms)
        replies = [reply_to(event, self._handle) for event in events]
        state.expire()
        members = state.members.values()
        for member in members:
            if not (member.in_sync or member.shown_unreachable) and member.is_silent(now_ms, UNREACHABLE_AFTER_MS):
                reports.mark_unreachable(state, member)
        self._offer_rounds.advance()
        to_send = {each.name: request for each in members if (request := self._request_for(each))}
        wake_times = [state.next_expiry_ms(), state.shared_quota.wake_at_ms()]
        wake_times += (self._rebalancer.due_at_ms(each) for each in members if not each.pending_request)
        awaited = (each for each in members if self._offer_rounds or not each.in_sync)
        wake_times += (at_ms for each in awaited for at_ms in each.timeouts_at_ms())
        wake_at_ms = min((at_ms for at_ms in wake_times if at_ms and at_ms > now_ms), default=None)
        return Outcome(replies, state.take_journal(), to_send, wake_at_ms)

    def _request_for(self, member: Member) -> FederateRequest | None:
        """The next request, if one is needed. A stream's first names the member and carries the configuration."""
        state = self.state
        if member.pending_request or not member.connected:
            return None
        request = self._next_batch(member) if member.in_sync else FederateRequest()
        if not member.fence:
            member.fence = Fence(state.identity, state.term, member.stream)
            names = tuple(each.name for each in state.members.values() if each.address)
            request = replace(request, name=member.name, names=names)
        if member.config_generation != state.config_generation:
            member.config_generation, member.usage_sent_at_ms = state.config_generation, 0
            # Prices from the hub would change the statements of months that the member has closed.
            request = replace(request, config=replace(Config.of(state.catalog.objects()), prices=()))
        is_needed = member.poll_due or request.questions or request.candidates or not is_read_only(request)
        quota = state.shared_quota
        is_affected = member.name in quota.members_that_wait or quota.extra_limits(member.name) != member.extra_limits
        if is_needed or member.exceeded_quota or is_affected:
            held, limits = quota.elsewhere(member.name, state.now_ms), quota.extra_limits(member.name)
            if (
                (held, limits) != (member.quota_elsewhere, member.extra_limits)
                or request.config
                or member.exceeded_quota
            ):
                request = replace(request, quota_elsewhere=QuotaElsewhere(held, member.exceeded_quota, limits))
                member.quota_elsewhere, member.extra_limits, member.exceeded_quota = held, limits, False
        if not (is_needed or request.quota_elsewhere):
            return None
        if self._usage_is_due(member):
            member.usage_sent_at_ms = state.now_ms
            request = replace(request, elsewhere=accounting.usage_elsewhere(state, member))
        member.pending_request = replace(request, fence=member.fence)
        member.poll_due, member.asked_at_ms = False, state.now_ms
        member.taken_when_asked = member.exclusive_offers_taken, member.wait_offers_taken
        return member.pending_request

    def _usage_is_due(self, member: Member) -> bool:
        return self.state.now_ms >= member.usage_sent_at_ms + _USAGE_EVERY_MS

    def _next_batch(self, member: Member) -> FederateRequest:
        self._offer_rounds.dispatch_speculatively(member, _MAX_OFFERS_WANTED)
        stays = []
        for uid in list(islice(member.stays_to_send, _MAX_STAYS)):
            del member.stays_to_send[uid]
            if uid in member.workloads:
                stays.append(lifecycle.stay_of(self.state.workloads[uid]))
        # Offers must allow for all that was dispatched to the member, so they are asked for only once all is sent.
        questions = [] if member.stays_to_send else self._offer_rounds.to_ask_about(member, _MAX_OFFERS_WANTED)
        candidates = [] if stays else self._rebalancer.candidates_for(member)
        dropped: list[Origin] = []
        # Drops are not urgent, and would make a read-only request wait for a commit.
        if stays or len(member.stays_to_drop) >= _MAX_STAYS or (self._usage_is_due(member) and not questions):
            dropped, member.stays_to_drop = member.stays_to_drop, []
        return FederateRequest(
            dropped=tuple(dropped),
            stays=tuple(stays),
            questions=tuple(map(lifecycle.stay_of, questions)),
            candidates=tuple(map(lifecycle.stay_of, candidates)),
            forecasts_wanted=self._offer_rounds.wanting_forecasts(questions),
        )

    def _on_response(self, member: Member, response: FederateResponse) -> None:
        state, request = self.state, member.pending_request
        assert request is not None
        if response.later_term:
            # Either the hub's ledger was restored from a backup, or this leader has been deposed and will find out.
            state.begin_term(response.later_term)
            member.end_stream("It has heard from a later leader of this hub.")
            return
        member.pending_request, member.answered_at_ms = None, state.now_ms
        member.last_response = replace(response, news=(), offers=(), forecasts=())
        member.poll_due |= response.more
        state.set_held_locally(member, response.held_locally)
        state.shared_quota.set_wanted(member.name, response.wanted)
        if response.tally:
            member.usage.take(response.tally, state)
            member.sample, member.complaints = response.sample, response.complaints
        for each in response.news:
            reports.apply_report(state, member, each)
        if not (member.in_sync or response.more):
            reports.finish_sync(state, member)
            losses.has_returned(state, member)
        if request.candidates:
            self._rebalancer.on_offers(member, response.offers)
        else:
            for offer in response.offers:
                self._offer_rounds.on_offer(member, offer, offer.uid in request.forecasts_wanted)
        self._offer_rounds.update_spare_milli_gpus(member)

    def _handle(self, event: Event) -> Value | None:
        state, members = self.state, self.state.members
        match event:
            case DeclareLost():
                declare = partial(losses.declare, state, *event)
                return self.requests.idempotency.once(event.request, DeclareLostResponse, declare)
            case Opened(name):
                members[name].begin_stream()
            case Closed(name, trouble):
                members[name].end_stream(trouble)
                state.shared_quota.set_wanted(name, ())
            case Poll(name):
                members[name].poll_due = True
            case Heard(name, FederateResponse() as response):
                self._on_response(members[name], response)
            case Heard(name, RecountResponse() as page):
                accounting.copy_history(state, members[name], page)
            case TakeSample(period_ms):
                accounting.record_sample(state, period_ms)
            case _:
                assert not isinstance(event, Heard)
                return self.requests.serve(event)
        return None
