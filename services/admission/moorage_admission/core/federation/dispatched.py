"""The workloads that a hub has given to this cluster. Each stay is stored until the hub drops it."""

from itertools import islice

import msgspec

from moorage.model.admission import HoldRequest, ReleaseRequest, WorkloadRef
from moorage.model.errors import MoorageError, Reason
from moorage.model.federation import BY_HUB, COPIED, Stay, StayNews
from moorage.model.validation import check_name, check_workload
from moorage.model.value import Value, replace
from moorage.model.workload import Origin, StopCause, Wait, WaitCause, Wish, Workload, WorkloadSpec, WorkloadStatus
from moorage.model.workload import WorkloadState as S
from moorage.store.store import changed, full_name
from moorage_admission.core.events import requests
from moorage_admission.core.events.cluster_sync import Mirror
from moorage_admission.core.federation.truncation import abridged
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import lifecycle, submission

_NOTE_PREFIX = "stay/"
_TO_RUN = (Wish.UNSPECIFIED, Wish.RELEASE, Wish.TRY)
_MOST_NEWS, _MOST_NEWS_PODS = 1_000, 200_000


class _Guest(Value, frozen=True):
    # Its spec has no pod sets.
    stay: Stay
    # The workload's uid here, once it has arrived.
    uid: str = ""
    withdrawn: bool = False
    # The workload's last status, which the hub may come for after the workload has been forgotten.
    end: WorkloadStatus | None = None

    @property
    def origin(self) -> Origin:
        return Origin(self.stay.spec.uid, self.stay.visit)


class Guests:
    def __init__(self, state: State, mirror: Mirror) -> None:
        self._state, self._mirror = state, mirror
        self.cluster = ""
        self._guests = {
            key.removeprefix(_NOTE_PREFIX): msgspec.msgpack.decode(value, type=_Guest)
            for key, value in state.notes.items()
            if key.startswith(_NOTE_PREFIX)
        }
        self._untold: dict[str, None] = {}
        # When each stay came whose copy has yet to arrive.
        self.expected: dict[str, int] = {}

    def _keep(self, guest: _Guest) -> None:
        uid = guest.origin.uid
        self._guests[uid], self._untold[uid] = guest, None
        self._state.set_note(_NOTE_PREFIX + uid, msgspec.msgpack.encode(guest))
        if guest.uid or guest.withdrawn:
            self.expected.pop(uid, None)

    def _workload(self, guest: _Guest) -> Workload | None:
        """Only while it has not finished."""
        found = self._state.workloads.get(guest.uid)
        return found if found and found.spec.origin == guest.origin and not found.status.state.finished else None

    def obstacle(self, spec: WorkloadSpec) -> Wait | None:
        """Why it cannot be given to this cluster at all."""
        adapter, known = self._mirror.adapter, self._state.workloads.get(spec.uid)
        try:
            check_name(spec.uid, "uid")
            check_workload(spec)
            if spec.source == COPIED and not adapter:
                raise MoorageError(Reason.INVALID_FIELD, "It has no Kubernetes adapter, so it cannot run a Job.")
            if adapter and spec.source == adapter:
                raise MoorageError(Reason.INVALID_FIELD, f'The source "{adapter}" is its own adapter.')
        except MoorageError as error:
            return Wait(WaitCause.UNSUPPORTED, str(error))
        if known and not (known.spec.origin and known.status.state.finished):
            return Wait(WaitCause.NOT_ALLOWED, "It has a workload with the same uid.")
        return None

    def as_workload(self, stay: Stay) -> Workload:
        return self._received(self._state.newcomer(replace(stay.spec, origin=Origin(stay.spec.uid, stay.visit))), stay)

    def _received(self, workload: Workload, stay: Stay) -> Workload:
        past = {"attempt": stay.attempt, "preemptions": stay.preemptions, "executed_ms": stay.executed_ms}
        return changed(workload, cluster=self.cluster, **past)

    def take(self, stay: Stay) -> None:
        uid, brief = stay.spec.uid, replace(stay, spec=replace(stay.spec, pod_sets=()))
        guest = self._guests.get(uid)
        if not guest or guest.stay.visit != stay.visit:
            if guest:
                self.drop(guest.origin)
            self._welcome(_Guest(brief), stay)
        elif stay.edition > guest.stay.edition:
            if stay.spec.source == COPIED and stay.spec.held != guest.stay.spec.held and stay.wish is not Wish.CANCEL:
                # The copy has its spec from its own Job, which knows nothing of a hold.
                brief = replace(brief, wish=Wish.HOLD if stay.spec.held else Wish.RELEASE)
            self._keep(replace(guest, stay=brief))
            if stay.spec.source != COPIED and (workload := self._workload(guest)):
                submission.accept(self._state, replace(stay.spec, origin=workload.spec.origin))
        self._grant_wish(self._guests[uid])

    def _welcome(self, guest: _Guest, stay: Stay) -> None:
        state, spec = self._state, stay.spec
        if self.obstacle(spec) or spec.held or stay.wish not in _TO_RUN:
            self._keep(replace(guest, withdrawn=True))
        elif spec.source == COPIED:
            self._keep(guest)
            self.expected[spec.uid] = state.now_ms
            for uid in state.named.get(full_name(spec), ()):
                self._vouch_for(state.workloads[uid])
        else:
            if earlier := state.workloads.get(spec.uid):
                state.forget(earlier)
            if stay.wish is Wish.TRY:
                state.on_trial[spec.uid] = None
            self._lodge(guest, self.as_workload(stay))

    def _lodge(self, guest: _Guest, workload: Workload) -> None:
        self._keep(replace(guest, uid=workload.spec.uid))
        self._state.log(workload, "SUBMITTED")
        self._state.put(workload)

    def _guest_behind(self, spec: WorkloadSpec) -> _Guest | None:
        """Anyone can write an origin on a Job, but only one Job can have the name that the hub gave."""
        guest = self._guests.get(spec.origin.uid) if spec.origin else None
        matches = guest and guest.origin == spec.origin and full_name(guest.stay.spec) == full_name(spec)
        return guest if matches else None

    def _dressed(self, spec: WorkloadSpec, guest: _Guest) -> WorkloadSpec:
        own = guest.stay.spec
        return replace(spec, submitter=own.submitter, created_at_ms=own.created_at_ms)

    def _vouch_for(self, copy: Workload) -> None:
        guest = self._guest_behind(copy.spec)
        if guest and not (guest.uid or guest.withdrawn) and copy.status.state is S.PENDING:
            self._lodge(guest, self._received(replace(copy, spec=self._dressed(copy.spec, guest)), guest.stay))

    def accept_from_adapter(self, spec: WorkloadSpec) -> None:
        state = self._state
        if (known := state.workloads.get(spec.uid)) and known.spec.origin != spec.origin:
            spec = replace(spec, origin=known.spec.origin)
        guest = self._guest_behind(spec) if spec.origin else None
        submission.accept(state, self._dressed(spec, guest) if guest else spec)
        if guest:
            self._vouch_for(state.workloads[spec.uid])

    def _grant_wish(self, guest: _Guest) -> None:
        state, wish, workload = self._state, guest.stay.wish, self._workload(guest)
        ref = WorkloadRef(guest.uid)
        if not workload:
            if not guest.uid and wish not in _TO_RUN:
                self._keep(replace(guest, withdrawn=True))
        elif wish is Wish.HOLD:
            requests.hold(state, HoldRequest(workload=ref), BY_HUB)
        elif wish is Wish.RELEASE and not (workload.spec.held and workload.spec.source):
            requests.release(state, ReleaseRequest(workload=ref), BY_HUB)
        elif wish is Wish.CANCEL:
            lifecycle.stop(state, workload, StopCause.CANCELLED, "It was cancelled at the hub.")
        elif wish is Wish.WITHDRAW:
            self._give_back(guest, workload, "The hub took it back, to start it in another cluster.")

    def _give_back(self, guest: _Guest, workload: Workload, why: str) -> None:
        state = self._state
        if workload.status.state is S.PENDING and not workload.status.moving_to:
            self._keep(replace(guest, withdrawn=True, end=abridged(workload).status))
            state.log(workload, "WITHDRAWN", message=why)
            copied = workload.spec.source == self._mirror.adapter
            # With no cluster, its end is no part of the story of the hub's workload.
            lifecycle.finish(state, changed(workload, cluster=""), S.CANCELLED, state.now_ms, False, why, not copied)

    def end_trials(self) -> None:
        tried = [self._guests[uid] for uid in self._state.on_trial if uid in self._guests]
        self._state.on_trial.clear()
        for guest in tried:
            if workload := self._workload(guest):
                self._give_back(guest, workload, "It could not start here at once.")

    def drop(self, origin: Origin) -> None:
        guest = self._guests.get(origin.uid)
        if not guest or guest.origin != origin:
            return
        del self._guests[origin.uid]
        self._untold.pop(origin.uid, None)
        self.expected.pop(origin.uid, None)
        self._state.set_note(_NOTE_PREFIX + origin.uid, None)
        if workload := self._workload(guest):
            lifecycle.stop(self._state, workload, StopCause.CANCELLED, "The hub no longer has it in this cluster.")
        ended = self._state.workloads.get(origin.uid)
        if ended and ended.spec.origin == origin and ended.status.state.finished and not ended.status.forget_at_ms:
            # Its source speaks through the hub, which has heard of the end.
            self._state.put(lifecycle.forget_later(self._state, ended))

    def disown(self) -> None:
        """Another hub has come. The work of the earlier one runs on."""
        for uid in self._guests:
            self._state.set_note(_NOTE_PREFIX + uid, None)
        self._guests, self._untold, self.expected = {}, {}, {}

    def follow(self) -> None:
        """Notes what the step has done to guests."""
        for workload in self._state.journal.workloads.values() if self._guests else ():
            guest = self._guest_behind(workload.spec) if workload else None
            if workload and guest and guest.uid == workload.spec.uid and not guest.end:
                self._untold[guest.origin.uid] = None
                if workload.status.state.finished:
                    self._keep(replace(guest, end=abridged(workload).status))

    def tell_all_again(self) -> None:
        self._untold = dict.fromkeys(self._guests)

    def take_news(self) -> tuple[tuple[StayNews, ...], bool]:
        """A page of it, and whether there is more."""
        news, pods = [], 0
        for uid in list(islice(self._untold, _MOST_NEWS)):
            guest, workload = self._guests[uid], self._workload(self._guests[uid])
            status = guest.end or (abridged(workload).status if workload else None)
            news.append(StayNews(guest.origin, guest.stay.edition, guest.uid, status, guest.withdrawn))
            del self._untold[uid]
            if (pods := pods + (workload.spec.pods if workload else 0)) > _MOST_NEWS_PODS:
                break
        return tuple(news), bool(self._untold)
