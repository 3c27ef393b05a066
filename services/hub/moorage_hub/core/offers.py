"""Asks members for offers for each workload that needs a cluster, and dispatches it to the best.

No offer beats a start with no victims, so members with free GPUs are first asked one at a time, and only then all at
once. The one that last had room stays first, which makes larger batches and keeps the others free for large gangs.
While it keeps having room, it gets workloads speculatively: it starts each at once, or gives it back.
A forecast costs a member far more than an offer, so it is asked for only where no member seems able to start the work.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from moorage.model.accelerators import MILLI_PER_GPU
from moorage.model.calendar import BOOKING_LABEL
from moorage.model.federation import COPIED, Offer, Prospect
from moorage.model.workload import Wait, WaitCause, Wish, Workload
from moorage.store.transitions import changed
from moorage_hub.core import lifecycle
from moorage_hub.core.members import OFFER_TIMEOUT_MS, SLOW_AFTER_MS, Member
from moorage_hub.core.state import State

_MAX_OPEN_ROUNDS, _MAX_ASKED_ALONE = 512, 3
# A member that froze would keep its workloads, so only one that had room this recently gets them speculatively.
_SPECULATE_WITHIN_MS = 100
_EXCLUSIVE = (Prospect.EVICTS, Prospect.PROMISES)
_WHY = {
    Prospect.STARTS: "which has room for it",
    Prospect.EVICTS: "which has the cheapest victims",
    Prospect.PROMISES: "which can promise the earliest start",
    Prospect.WAITS: "which has the shortest line for its size",
}
_WHY_BY_FORECAST = "where it is expected to start soonest"
# Between forecasts that are this close, a promise or the shorter line decides.
_ALIKE_WITHIN_MS = 60_000
_TOO_LARGE = (WaitCause.NEVER_FITS, WaitCause.OVER_QUOTA)


class _ReceivedOffer(NamedTuple):
    member: Member
    offer: Offer
    was_forecast_wanted: bool
    exclusive_offers_taken: int
    wait_offers_taken: int

    def rank(self) -> tuple[int, int, int, int, float, str]:
        offer, member = self.offer, self.member
        waiting = offer.waiting + member.wait_offers_taken - self.wait_offers_taken + 1
        backlog = waiting / (member.last_response.milli_gpus / MILLI_PER_GPU or 1)
        return offer.prospect, offer.tier, offer.lost_gpu_seconds, offer.promised_at_ms, backlog, member.name

    def expected_wait_ms(self, now_ms: int) -> int | None:
        """A forecast allows for none of the work that has been sent there since, so the wait grows with the line."""
        offer = self.offer
        expected_at_ms = offer.forecast.expected_at_ms if offer.forecast else 0
        at_ms = min(filter(None, (offer.promised_at_ms, expected_at_ms)), default=0)
        if not at_ms:
            return None
        sent_since = 0 if offer.promised_at_ms else self.member.wait_offers_taken - self.wait_offers_taken
        return max(_ALIKE_WITHIN_MS, at_ms - now_ms) * (offer.waiting + sent_since + 1) // (offer.waiting + 1)

    @property
    def is_stale(self) -> bool:
        return self.offer.prospect in _EXCLUSIVE and self.member.exclusive_offers_taken != self.exclusive_offers_taken


class _Round:
    def __init__(self, revision: int) -> None:
        # The workload's revision. Any change to the workload starts a new round.
        self.revision = revision
        self.asked_alone: list[Member] = []
        self.asks_all = self.wants_forecasts = False
        self.offers: dict[str, _ReceivedOffer] = {}


def _to_compare_by_forecast(offers: Collection[_ReceivedOffer]) -> list[_ReceivedOffer]:
    """Empty if one starts it now, or there is no choice."""
    usable = [each for each in offers if each.offer.prospect is not Prospect.REFUSES]
    starts_now = any(each.offer.prospect in (Prospect.STARTS, Prospect.EVICTS) for each in usable)
    return [] if starts_now or len(usable) < 2 else usable


def _soonest_by_forecast(usable: Collection[_ReceivedOffer], now_ms: int) -> _ReceivedOffer | None:
    """Only if each member can say for how long it would wait."""
    waits_ms = [wait_ms for each in usable if (wait_ms := each.expected_wait_ms(now_ms))]
    if len(waits_ms) < len(usable) or not any(each.offer.forecast for each in usable):
        return None
    soonest = (
        each for each, wait_ms in zip(usable, waits_ms, strict=True) if wait_ms < min(waits_ms) + _ALIKE_WITHIN_MS
    )
    return min(soonest, key=_ReceivedOffer.rank)


def _refusal(eligible: list[Member], offers: dict[str, _ReceivedOffer]) -> Wait:
    waits = {
        each.name: (offers[each.name].offer.wait if each.name in offers else None)
        or Wait(WaitCause.STALLED, f"It cannot be reached. {each.trouble}".strip())
        for each in eligible
    }
    causes = {each.cause for each in waits.values()}
    reasons = " ".join(f"{name}: {wait.message}" for name, wait in waits.items())
    if transient := causes & {
        WaitCause.STALLED,
        WaitCause.HELD,
        WaitCause.INCOMPLETE,
        WaitCause.PAUSED,
        WaitCause.FULL_NOW,
    }:
        return Wait(min(transient), f"No cluster can take it now. {reasons}")
    cause = WaitCause.NEVER_FITS if causes.intersection(_TOO_LARGE) else min(causes, default=WaitCause.MISCONFIGURED)
    return Wait(cause, f"No cluster could ever run it. {reasons or 'None that it names is a member.'}")


class OfferRounds:
    def __init__(self, state: State) -> None:
        self._state = state
        self._open: dict[str, _Round] = {}
        self._last_with_room: Member | None = None
        self._member_states: list[tuple[bool, bool, bool]] = []

    def __bool__(self) -> bool:
        return bool(self._open)

    def _current(self, uid: str) -> _Round | None:
        offer_round, state = self._open.get(uid), self._state
        revision = state.workloads[uid].status.revision if uid in state.undispatched else None
        if offer_round and offer_round.revision != revision:
            self._close(uid)
            return None
        return offer_round

    def _close(self, uid: str) -> None:
        del self._open[uid]
        for member in self._state.members.values():
            member.offers_wanted.pop(uid, None)

    def to_ask_about(self, member: Member, limit: int) -> list[Workload]:
        """Each is asked about again until the member has answered."""
        asked = [self._state.workloads[uid] for uid in list(member.offers_wanted) if self._current(uid)]
        return sorted(asked, key=lambda each: each.status.arrival)[:limit]

    def wanting_forecasts(self, asked: Iterable[Workload]) -> tuple[str, ...]:
        return tuple(each.spec.uid for each in asked if self._open[each.spec.uid].wants_forecasts)

    def update_spare_milli_gpus(self, member: Member) -> None:
        earmarked = (self._state.workloads.get(uid) for uid in (*member.offers_wanted, *member.stays_to_send))
        member.spare_milli_gpus = member.last_response.free_milli_gpus - sum(
            each.status.milli_gpus for each in earmarked if each
        )

    def dispatch_speculatively(self, member: Member, limit: int) -> None:
        """Dispatches what the member was about to be asked about. Call it just before a request goes to the member."""
        state, free_milli_gpus = self._state, member.last_response.free_milli_gpus
        if not member.offers_wanted or state.now_ms > member.had_room_at_ms + _SPECULATE_WITHIN_MS:
            return
        free_milli_gpus -= sum(
            state.workloads[uid].status.milli_gpus for uid in member.stays_to_send if uid in member.workloads
        )
        for workload in self.to_ask_about(member, limit):
            spec = workload.spec
            needs_offer = self._open[spec.uid].asks_all or workload.status.dispatch or spec.source == COPIED
            if needs_offer or BOOKING_LABEL in spec.labels or workload.status.milli_gpus > free_milli_gpus:
                return
            free_milli_gpus -= workload.status.milli_gpus
            self._close(spec.uid)
            lifecycle.dispatch_to(state, workload, member, _WHY[Prospect.STARTS], Wish.TRY)

    def on_offer(self, member: Member, offer: Offer, was_forecast_wanted: bool) -> None:
        if offer.uid not in member.offers_wanted or not (offer_round := self._current(offer.uid)):
            return
        del member.offers_wanted[offer.uid]
        offer_round.offers[member.name] = _ReceivedOffer(member, offer, was_forecast_wanted, *member.taken_when_asked)
        member.had_room_at_ms = self._state.now_ms if offer.prospect is Prospect.STARTS else 0
        if offer.prospect is Prospect.STARTS:
            self._choose(offer.uid, offer_round.offers[member.name])
        else:
            self._advance_round(offer.uid)

    def advance(self) -> None:
        state, now_ms = self._state, self._state.now_ms
        member_states = [
            (each.in_sync, each.is_silent(now_ms, SLOW_AFTER_MS), each.is_silent(now_ms, OFFER_TIMEOUT_MS))
            for each in state.members.values()
        ]
        if member_states != self._member_states:
            self._member_states = member_states
            for uid in [uid for uid in list(self._open) if self._current(uid)]:
                self._advance_round(uid)
        for uid in list(self._open) if not state.undispatched else ():
            self._close(uid)
        while state.awaiting_offer_round and len(self._open) < _MAX_OPEN_ROUNDS:
            uid, _ = state.awaiting_offer_round.popitem(last=False)
            if uid in state.undispatched and not self._current(uid):
                self._open[uid] = _Round(state.workloads[uid].status.revision)
                self._advance_round(uid)

    def _preference(self, member: Member) -> tuple[bool, bool, int]:
        return bool(member.offers_wanted), member is self._last_with_room, member.spare_milli_gpus

    def _ask_one_member(self, workload: Workload, offer_round: _Round, eligible: list[Member]) -> bool:
        """Asks the next member with room, or goes on waiting for the last. False once it is time to ask all."""
        now_ms, milli_gpus, asked_alone = self._state.now_ms, workload.status.milli_gpus, offer_round.asked_alone
        responsive = [each for each in eligible if each.in_sync and not each.is_silent(now_ms, SLOW_AFTER_MS)]
        answer_due = asked_alone and asked_alone[-1] in responsive and asked_alone[-1].name not in offer_round.offers
        if not answer_due:
            with_room = [each for each in responsive if each.spare_milli_gpus >= milli_gpus and each not in asked_alone]
            if not with_room or len(asked_alone) == _MAX_ASKED_ALONE:
                return False
            asked_alone.append(max(with_room, key=self._preference))
            asked_alone[-1].spare_milli_gpus -= milli_gpus
        asked_alone[-1].offers_wanted[workload.spec.uid] = None
        return True

    def _advance_round(self, uid: str) -> None:
        """Asks whoever is still to be asked. Once all have answered or timed out, it takes the best offer."""
        state, offer_round, workload = self._state, self._open[uid], self._state.workloads[uid]
        eligible = [each for each in state.members.values() if each.may_run(workload.spec)]
        offer_round.asks_all = offer_round.asks_all or not self._ask_one_member(workload, offer_round, eligible)
        if not offer_round.asks_all:
            return
        offers = offer_round.offers = {name: each for name, each in offer_round.offers.items() if each.member.in_sync}
        offer_round.wants_forecasts |= all(each.spare_milli_gpus < workload.status.milli_gpus for each in eligible)
        awaited = [each for each in eligible if each.name not in offers]
        for member in (each for each in awaited if each.in_sync):
            member.offers_wanted[uid] = None
        if not all(each.is_silent(state.now_ms, OFFER_TIMEOUT_MS) for each in awaited):
            return
        compared = _to_compare_by_forecast(offers.values())
        if lacking := [each.member.name for each in compared if not each.was_forecast_wanted]:
            offer_round.wants_forecasts = True
            offer_round.offers = {name: each for name, each in offers.items() if name not in lacking}
            self._advance_round(uid)
            return
        soonest = _soonest_by_forecast(compared, state.now_ms)
        best = soonest or min(offers.values(), key=_ReceivedOffer.rank, default=None)
        if best and best.is_stale:
            del offers[best.member.name]
            self._advance_round(uid)
        elif best and best.offer.prospect is not Prospect.REFUSES:
            self._choose(uid, best, _WHY_BY_FORECAST if soonest else "")
        elif not any(each.in_sync for each in awaited):
            self._mark_refused(workload, _refusal(eligible, offers))

    def _choose(self, uid: str, received: _ReceivedOffer, why: str = "") -> None:
        member, prospect = received.member, received.offer.prospect
        member.exclusive_offers_taken += prospect in _EXCLUSIVE
        member.wait_offers_taken += prospect is Prospect.WAITS
        self._last_with_room = member if prospect is Prospect.STARTS else self._last_with_room
        self._close(uid)
        lifecycle.dispatch_to(self._state, self._state.workloads[uid], member, why or _WHY[prospect])

    def _mark_refused(self, workload: Workload, wait: Wait) -> None:
        state, before = self._state, workload.status.wait
        self._close(workload.spec.uid)
        if wait == before:
            state.undispatched.remove(workload.spec.uid)
            return
        if not before or before.cause is not wait.cause:
            state.log(workload, "WAITING", wait.cause.name, wait.message)
        state.put(changed(workload, wait=wait))
