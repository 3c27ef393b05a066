"""The one entry point to the hub's core: events and the time go in, records and requests to members come out."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from moorage.model import admission as api
from moorage.model.access import Caller
from moorage.model.config import Config
from moorage.model.errors import MoorageError
from moorage.model.federation import (
    DeclareLostRequest,
    DeclareLostResponse,
    FederateRequest,
    FederateResponse,
    Fence,
    RecountResponse,
)
from moorage.model.ledger import Record
from moorage.model.value import Value, replace
from moorage.model.workload import Interval, Origin
from moorage.store import authorization
from moorage.store.authorization import Request, Signed
from moorage.store.idempotency import IdempotencyRecords, R
from moorage.store.journal import Journal
from moorage_hub.core import accounts, lifecycle, losses, reports, requests
from moorage_hub.core.members import CUT_OFF_MS, Member
from moorage_hub.core.offers import Inquiries
from moorage_hub.core.rebalance import Moves
from moorage_hub.core.state import State

_MOST_STAYS, _MOST_QUESTIONS = 1_000, 128
_TALLY_MS = 900


class Opened(NamedTuple):
    """A new stream to a member. Nothing that was meant for an earlier one may be sent on it."""

    member: str


class Closed(NamedTuple):
    member: str
    trouble: str


class Poll(NamedTuple):
    """Ask the member for its news."""

    member: str


class Heard(NamedTuple):
    member: str
    response: FederateResponse | RecountResponse


class TakeSample(NamedTuple):
    period_ms: int


class Lose(NamedTuple):
    request: DeclareLostRequest
    # The member's open intervals in the hub's ledger.
    still_open: Sequence[Interval]
    by: str = ""


Event = Request | Signed | Lose | Opened | Closed | Poll | Heard | TakeSample
Reply = Value | MoorageError | None


class Outcome(NamedTuple):
    # One per event. Nobody may hear of them until the journal is committed.
    replies: list[Reply]
    journal: Journal
    # By member. Each waits for the same commit, unless it only asks.
    requests: dict[str, FederateRequest]
    wake_at_ms: int | None


def only_asks(request: FederateRequest) -> bool:
    return not (request.name or request.config or request.dropped or request.stays)


class Hub:
    def __init__(self, stored: Sequence[Record], addresses: Mapping[str, str], now_ms: int, seed: str = "") -> None:
        """`seed` tells a new hub from any other that begins at the same moment."""
        self.state = State(stored, addresses, now_ms, seed)
        self.receipts = IdempotencyRecords(self.state, (each for record in stored for each in record.receipts))
        self._inquiries, self._moves = Inquiries(self.state), Moves(self.state)
        self._exclusions: dict[str, Fence] = {}

    def step(self, events: Iterable[Event], now_ms: int) -> Outcome:
        state = self.state
        now_ms = state.now_ms = max(state.now_ms, now_ms)
        replies = [self._reply_to(event) for event in events]
        state.expire()
        members = state.members.values()
        for member in members:
            if not (member.listed or member.shown_unreachable) and member.is_silent(now_ms, CUT_OFF_MS):
                reports.show_unreachable(state, member)
        self._inquiries.advance()
        asked = {each.name: request for each in members if (request := self._request_for(each))}
        times = [state.next_expiry_ms(), *(self._moves.due_at_ms(each) for each in members if not each.request)]
        times += (
            at_ms for each in members if self._inquiries or not each.listed for at_ms in each.falls_silent_at_ms()
        )
        wake_at_ms = min((at_ms for at_ms in times if at_ms and at_ms > now_ms), default=None)
        return Outcome(replies, state.take_journal(), asked, wake_at_ms)

    def _request_for(self, member: Member) -> FederateRequest | None:
        state = self.state
        if member.request or not member.connected:
            return None
        request = self._wishes(member) if member.listed else FederateRequest()
        if member.name not in self._exclusions:
            self._exclusions[member.name] = Fence(state.identity, state.term, member.stream)
            names = tuple(each.name for each in state.members.values() if each.address)
            request = replace(request, name=member.name, names=names)
        if member.config_edition != state.config_edition:
            member.config_edition, member.tallied_at_ms = state.config_edition, 0
            request = replace(request, config=Config.of(state.catalog.objects()))
        if not (member.polled or request.questions or request.candidates) and only_asks(request):
            return None
        if self._tally_is_due(member):
            member.tallied_at_ms = state.now_ms
            request = replace(request, elsewhere=accounts.elsewhere(state, member))
        member.request = replace(request, fence=self._exclusions[member.name])
        member.polled, member.asked_at_ms, member.given_when_asked = False, state.now_ms, (member.claims, member.queued)
        return member.request

    def _tally_is_due(self, member: Member) -> bool:
        return self.state.now_ms >= member.tallied_at_ms + _TALLY_MS

    def _wishes(self, member: Member) -> FederateRequest:
        self._inquiries.begin_trials(member, _MOST_QUESTIONS)
        stays = []
        for uid in list(islice(member.unsent, _MOST_STAYS)):
            del member.unsent[uid]
            if uid in member.workloads:
                stays.append(lifecycle.stay_of(self.state.workloads[uid]))
        # An answer must know of all that the member has been given.
        questions = [] if member.unsent else self._inquiries.questions_for(member, _MOST_QUESTIONS)
        candidates = [] if stays else self._moves.candidates_for(member)
        dropped: list[Origin] = []
        # They are in no hurry, and would make a request that only asks wait for a commit.
        if stays or len(member.undropped) >= _MOST_STAYS or (self._tally_is_due(member) and not questions):
            dropped, member.undropped = member.undropped, []
        return FederateRequest(
            dropped=tuple(dropped),
            stays=tuple(stays),
            questions=tuple(map(lifecycle.stay_of, questions)),
            candidates=tuple(map(lifecycle.stay_of, candidates)),
        )

    def _hear(self, member: Member, response: FederateResponse) -> None:
        state, request = self.state, member.request
        assert request is not None
        if response.later_term:
            # The ledger was restored from a backup, or else this leader is about to find that it is none.
            state.begin_term(response.later_term)
            member.end_stream("It has heard from a later leader of this hub.")
            return
        member.request, member.heard_at_ms = None, state.now_ms
        member.last, member.polled = replace(response, news=(), offers=()), member.polled or response.more
        if response.tally:
            accounts.take_tally(state, member, response.tally)
            member.sample, member.complaints = response.sample, response.complaints
        for each in response.news:
            reports.hear(state, member, each)
        if not (member.listed or response.more):
            reports.settle_listing(state, member)
            losses.has_returned(state, member)
        if request.candidates:
            self._moves.hear(member, response.offers)
        else:
            for offer in response.offers:
                self._inquiries.hear(member, offer)
        self._inquiries.recount_room(member)

    def _reply_to(self, event: Event) -> Reply:
        try:
            return self._handle(event)
        except MoorageError as error:
            return error

    def _handle(self, event: Event) -> Value | None:
        state, members = self.state, self.state.members
        match event:
            case Signed(caller, request):
                return self._serve(authorization.stamped(caller, request), caller)
            case Lose():
                return self.receipts.once(event.request, DeclareLostResponse, lambda: losses.declare(state, *event))
            case Opened(name):
                members[name].begin_stream()
                self._exclusions.pop(name, None)
            case Closed(name, trouble):
                members[name].end_stream(trouble)
            case Poll(name):
                members[name].polled = True
            case Heard(name, FederateResponse() as response):
                self._hear(members[name], response)
            case Heard(name, RecountResponse() as page):
                accounts.take(state, members[name], page)
            case TakeSample(period_ms):
                accounts.take_sample(state, period_ms)
            case _:
                assert not isinstance(event, Heard)
                return self._serve(event)
        return None

    def _serve(self, request: Request, caller: Caller | None = None) -> Value:
        state, by = self.state, caller.name if caller else ""

        def once(response_type: type[R], act: Callable[[], R]) -> R:
            return self.receipts.once_if_allowed(caller, request, response_type, act)

        match request:
            case api.SubmitRequest():
                return once(api.SubmitResponse, lambda: requests.submit(state, request))
            case api.ApplyRequest():
                return once(api.ApplyResponse, lambda: requests.apply(state, request))
            case api.ReportRequest():
                return once(api.ReportResponse, lambda: requests.report(state, request))
            case api.CancelRequest():
                return once(api.CancelResponse, lambda: requests.cancel(state, request, by))
            case api.HoldRequest():
                return once(api.HoldResponse, lambda: requests.hold(state, request, by))
            case api.ReleaseRequest():
                return once(api.ReleaseResponse, lambda: requests.release(state, request, by))
