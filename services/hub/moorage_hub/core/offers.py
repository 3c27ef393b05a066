"""Asks members what they could do with each workload that needs one, and picks.

No offer beats a start with no victims, so members with free GPUs are first asked one at a time. The one that last had
room stays first, which makes larger batches and leaves the others whole. While it keeps having room, it is not
even asked, but given workloads on trial.
"""

from typing import NamedTuple

from moorage.model.federation import COPIED, Offer, Prospect
from moorage.model.workload import Wait, WaitCause, Wish, Workload
from moorage.store.transitions import changed
from moorage_hub.core import lifecycle
from moorage_hub.core.members import PATIENCE_MS, PROMPT_MS, Member
from moorage_hub.core.state import State

_MOST_OPEN, _MOST_ALONE = 512, 3
# A member that froze would keep what it was given, so only one that has just answered gets trials.
_TRIAL_MS = 100
_CLAIMING = (Prospect.EVICTS, Prospect.PROMISES)
_WHY = {
    Prospect.STARTS: "which has room for it",
    Prospect.EVICTS: "which has the cheapest victims",
    Prospect.PROMISES: "which can promise the earliest start",
    Prospect.WAITS: "which has the shortest line for its size",
}
_OF_SIZE = (WaitCause.NEVER_FITS, WaitCause.OVER_QUOTA)


class _Bid(NamedTuple):
    member: Member
    offer: Offer
    # The member's counts when it was asked.
    claims: int
    queued: int

    def rank(self) -> tuple[int, int, int, int, float, str]:
        offer, member = self.offer, self.member
        line = (offer.waiting + member.queued - self.queued + 1) / (member.last.gpus or 1)
        return offer.prospect, offer.tier, offer.lost_gpu_seconds, offer.promised_at_ms, line, member.name

    @property
    def is_spent(self) -> bool:
        return self.offer.prospect in _CLAIMING and self.member.claims != self.claims


class _Inquiry:
    def __init__(self, revision: int) -> None:
        # Of the workload. Any change to it starts a new inquiry.
        self.revision = revision
        # Those that have been asked alone.
        self.tried: list[Member] = []
        self.wide = False
        self.bids: dict[str, _Bid] = {}


def _refusal(eligible: list[Member], bids: dict[str, _Bid]) -> Wait:
    waits = {
        each.name: (bids[each.name].offer.wait if each.name in bids else None)
        or Wait(WaitCause.STALLED, f"It cannot be reached. {each.trouble}".strip())
        for each in eligible
    }
    causes = {each.cause for each in waits.values()}
    reasons = " ".join(f"{name}: {wait.message}" for name, wait in waits.items())
    if passing := causes & {WaitCause.STALLED, WaitCause.HELD, WaitCause.INCOMPLETE, WaitCause.PAUSED}:
        return Wait(min(passing), f"No cluster can take it now. {reasons}")
    cause = WaitCause.NEVER_FITS if causes.intersection(_OF_SIZE) else min(causes, default=WaitCause.MISCONFIGURED)
    return Wait(cause, f"No cluster could ever run it. {reasons or 'None that it names is a member.'}")


class Inquiries:
    def __init__(self, state: State) -> None:
        self._state = state
        self._open: dict[str, _Inquiry] = {}
        self._favourite: Member | None = None
        self._conditions: list[tuple[bool, ...]] = []

    def __bool__(self) -> bool:
        return bool(self._open)

    def _current(self, uid: str) -> _Inquiry | None:
        inquiry, state = self._open.get(uid), self._state
        if inquiry and not (uid in state.unplaced and state.workloads[uid].status.revision == inquiry.revision):
            self._close(uid)
            return None
        return inquiry

    def _close(self, uid: str) -> None:
        del self._open[uid]
        for member in self._state.members.values():
            member.questions.pop(uid, None)

    def questions_for(self, member: Member, most: int) -> list[Workload]:
        """Each stays a question until it has been answered."""
        asked = [self._state.workloads[uid] for uid in list(member.questions) if self._current(uid)]
        return sorted(asked, key=lambda each: each.status.arrival)[:most]

    def recount_room(self, member: Member) -> None:
        """It has just answered."""
        meant = (self._state.workloads.get(uid) for uid in (*member.questions, *member.unsent))
        member.spare_gpus = member.last.free_gpus - sum(each.spec.gpus for each in meant if each)

    def begin_trials(self, member: Member, most: int) -> None:
        """Call it just before a request goes to the member."""
        state, free_gpus = self._state, member.last.free_gpus
        if not member.questions or state.now_ms > member.had_room_at_ms + _TRIAL_MS:
            return
        free_gpus -= sum(state.workloads[uid].spec.gpus for uid in member.unsent if uid in member.workloads)
        for workload in self.questions_for(member, most):
            spec = workload.spec
            if self._open[spec.uid].wide or workload.status.dispatch or spec.source == COPIED or spec.gpus > free_gpus:
                return
            free_gpus -= spec.gpus
            self._close(spec.uid)
            lifecycle.give(state, workload, member, _WHY[Prospect.STARTS], Wish.TRY)

    def hear(self, member: Member, offer: Offer) -> None:
        if offer.uid not in member.questions or not (inquiry := self._current(offer.uid)):
            return
        del member.questions[offer.uid]
        inquiry.bids[member.name] = _Bid(member, offer, *member.given_when_asked)
        member.had_room_at_ms = self._state.now_ms * (offer.prospect is Prospect.STARTS)
        if offer.prospect is Prospect.STARTS:
            self._choose(offer.uid, inquiry.bids[member.name])
        else:
            self._review(offer.uid)

    def advance(self) -> None:
        state, now_ms = self._state, self._state.now_ms
        conditions: list[tuple[bool, ...]] = [
            (each.listed, each.is_silent(now_ms, PROMPT_MS), each.is_silent(now_ms, PATIENCE_MS))
            for each in state.members.values()
        ]
        if conditions != self._conditions:
            self._conditions = conditions
            for uid in [uid for uid in list(self._open) if self._current(uid)]:
                self._review(uid)
        for uid in list(self._open) if not state.unplaced else ():
            self._close(uid)
        while state.unasked and len(self._open) < _MOST_OPEN:
            uid, _ = state.unasked.popitem(last=False)
            if uid in state.unplaced and not self._current(uid):
                self._open[uid] = _Inquiry(state.workloads[uid].status.revision)
                self._review(uid)

    def _asks_one(self, workload: Workload, inquiry: _Inquiry, eligible: list[Member]) -> bool:
        """Whether there is one member whose answer is worth waiting for."""
        now_ms, gpus, tried = self._state.now_ms, workload.spec.gpus, inquiry.tried
        prompt = [each for each in eligible if each.listed and not each.is_silent(now_ms, PROMPT_MS)]
        if not (tried and tried[-1] in prompt and tried[-1].name not in inquiry.bids):
            roomy = [each for each in prompt if each.spare_gpus >= gpus and each not in tried]
            if not roomy or len(tried) == _MOST_ALONE:
                return False
            tried.append(max(roomy, key=lambda each: (bool(each.questions), each is self._favourite, each.spare_gpus)))
            tried[-1].spare_gpus -= gpus
        tried[-1].questions[workload.spec.uid] = None
        return True

    def _review(self, uid: str) -> None:
        state, inquiry, workload = self._state, self._open[uid], self._state.workloads[uid]
        eligible = [each for each in state.members.values() if each.may_run(workload.spec)]
        inquiry.wide = inquiry.wide or not self._asks_one(workload, inquiry, eligible)
        if not inquiry.wide:
            return
        bids = inquiry.bids = {name: bid for name, bid in inquiry.bids.items() if bid.member.listed}
        awaited = [each for each in eligible if each.name not in bids]
        for member in (each for each in awaited if each.listed):
            member.questions[uid] = None
        if not all(each.is_silent(state.now_ms, PATIENCE_MS) for each in awaited):
            return
        best = min(bids.values(), key=_Bid.rank, default=None)
        if best and best.is_spent:
            del bids[best.member.name]
            self._review(uid)
        elif best and best.offer.prospect is not Prospect.REFUSES:
            self._choose(uid, best)
        elif not any(each.listed for each in awaited):
            self._set_aside(workload, _refusal(eligible, bids))

    def _choose(self, uid: str, bid: _Bid) -> None:
        member, prospect = bid.member, bid.offer.prospect
        member.claims += prospect in _CLAIMING
        member.queued += prospect is Prospect.WAITS
        self._favourite = member if prospect is Prospect.STARTS else self._favourite
        self._close(uid)
        lifecycle.give(self._state, self._state.workloads[uid], member, _WHY[prospect])

    def _set_aside(self, workload: Workload, wait: Wait) -> None:
        state, before = self._state, workload.status.wait
        self._close(workload.spec.uid)
        if wait == before:
            state.unplaced.remove(workload.spec.uid)
            return
        if not before or before.cause is not wait.cause:
            state.log(workload, "WAITING", wait.cause.name, wait.message)
        state.put(changed(workload, wait=wait))
