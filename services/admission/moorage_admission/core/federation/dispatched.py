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
from moorage.store.store import full_name
from moorage.store.transitions import changed
from moorage_admission.core.events import requests
from moorage_admission.core.events.cluster_sync import ClusterSync
from moorage_admission.core.federation.truncation import truncated
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import lifecycle, submission

_NOTE_PREFIX = "stay/"
_TO_RUN = (Wish.UNSPECIFIED, Wish.RELEASE, Wish.TRY)
_MOST_NEWS, _MOST_NEWS_PODS = 1_000, 200_000


class _Dispatched(Value, frozen=True):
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


class DispatchedWorkloads:
    def __init__(self, state: State, cluster_sync: ClusterSync) -> None:
        self._state, self._cluster_sync = state, cluster_sync
        self.cluster = ""
        self._dispatched = {
            key.removeprefix(_NOTE_PREFIX): msgspec.msgpack.decode(value, type=_Dispatched)
            for key, value in state.notes.items()
            if key.startswith(_NOTE_PREFIX)
        }
        self._untold: dict[str, None] = {}
        # When each stay came whose copy has yet to arrive.
        self.expected: dict[str, int] = {}

    def _keep(self, dispatched: _Dispatched) -> None:
        uid = dispatched.origin.uid
        self._dispatched[uid], self._untold[uid] = dispatched, None
        self._state.set_note(_NOTE_PREFIX + uid, msgspec.msgpack.encode(dispatched))
        if dispatched.uid or dispatched.withdrawn:
            self.expected.pop(uid, None)

    def _workload(self, dispatched: _Dispatched) -> Workload | None:
        """Only while it has not finished."""
        found = self._state.workloads.get(dispatched.uid)
        return found if found and found.spec.origin == dispatched.origin and not found.status.state.finished else None

    def obstacle(self, spec: WorkloadSpec) -> Wait | None:
        """Why it cannot be given to this cluster at all."""
        adapter, known = self._cluster_sync.adapter, self._state.workloads.get(spec.uid)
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
        workload = changed(workload, attempt=stay.attempt, preemptions=stay.preemptions, executed_ms=stay.executed_ms)
        return changed(workload, cluster=self.cluster)

    def take(self, stay: Stay) -> None:
        uid, brief = stay.spec.uid, replace(stay, spec=replace(stay.spec, pod_sets=()))
        dispatched = self._dispatched.get(uid)
        if not dispatched or dispatched.stay.visit != stay.visit:
            if dispatched:
                self.drop(dispatched.origin)
            self._welcome(_Dispatched(brief), stay)
        elif stay.edition > dispatched.stay.edition:
            if (
                stay.spec.source == COPIED
                and stay.spec.held != dispatched.stay.spec.held
                and stay.wish is not Wish.CANCEL
            ):
                # The copy has its spec from its own Job, which knows nothing of a hold.
                brief = replace(brief, wish=Wish.HOLD if stay.spec.held else Wish.RELEASE)
            self._keep(replace(dispatched, stay=brief))
            if stay.spec.source != COPIED and (workload := self._workload(dispatched)):
                submission.accept(self._state, replace(stay.spec, origin=workload.spec.origin))
        self._grant_wish(self._dispatched[uid])

    def _welcome(self, dispatched: _Dispatched, stay: Stay) -> None:
        state, spec = self._state, stay.spec
        if self.obstacle(spec) or spec.held or stay.wish not in _TO_RUN:
            self._keep(replace(dispatched, withdrawn=True))
        elif spec.source == COPIED:
            self._keep(dispatched)
            self.expected[spec.uid] = state.now_ms
            for uid in state.named.get(full_name(spec), ()):
                self._vouch_for(state.workloads[uid])
        else:
            if earlier := state.workloads.get(spec.uid):
                state.forget(earlier)
            if stay.wish is Wish.TRY:
                state.on_trial[spec.uid] = None
            self._lodge(dispatched, self.as_workload(stay))

    def _lodge(self, dispatched: _Dispatched, workload: Workload) -> None:
        self._keep(replace(dispatched, uid=workload.spec.uid))
        self._state.log(workload, "SUBMITTED")
        self._state.put(workload)

    def _guest_behind(self, spec: WorkloadSpec) -> _Dispatched | None:
        """Anyone can write an origin on a Job, but only one Job can have the name that the hub gave."""
        dispatched = self._dispatched.get(spec.origin.uid) if spec.origin else None
        matches = dispatched and dispatched.origin == spec.origin and full_name(dispatched.stay.spec) == full_name(spec)
        return dispatched if matches else None

    def _dressed(self, spec: WorkloadSpec, dispatched: _Dispatched) -> WorkloadSpec:
        own = dispatched.stay.spec
        return replace(spec, submitter=own.submitter, created_at_ms=own.created_at_ms)

    def _vouch_for(self, copy: Workload) -> None:
        dispatched = self._guest_behind(copy.spec)
        if dispatched and not (dispatched.uid or dispatched.withdrawn) and copy.status.state is S.PENDING:
            self._lodge(
                dispatched, self._received(replace(copy, spec=self._dressed(copy.spec, dispatched)), dispatched.stay)
            )

    def accept_from_adapter(self, spec: WorkloadSpec) -> None:
        state = self._state
        if (known := state.workloads.get(spec.uid)) and known.spec.origin != spec.origin:
            spec = replace(spec, origin=known.spec.origin)
        dispatched = self._guest_behind(spec) if spec.origin else None
        submission.accept(state, self._dressed(spec, dispatched) if dispatched else spec)
        if dispatched:
            self._vouch_for(state.workloads[spec.uid])

    def _grant_wish(self, dispatched: _Dispatched) -> None:
        state, wish, workload = self._state, dispatched.stay.wish, self._workload(dispatched)
        ref = WorkloadRef(dispatched.uid)
        if not workload:
            if not dispatched.uid and wish not in _TO_RUN:
                self._keep(replace(dispatched, withdrawn=True))
        elif wish is Wish.HOLD:
            requests.hold(state, HoldRequest(workload=ref), BY_HUB)
        elif wish is Wish.RELEASE and not (workload.spec.held and workload.spec.source):
            requests.release(state, ReleaseRequest(workload=ref), BY_HUB)
        elif wish is Wish.CANCEL:
            lifecycle.stop(state, workload, StopCause.CANCELLED, "It was cancelled at the hub.")
        elif wish is Wish.WITHDRAW:
            self._give_back(dispatched, workload, "The hub took it back, to start it in another cluster.")

    def _give_back(self, dispatched: _Dispatched, workload: Workload, why: str) -> None:
        state = self._state
        if workload.status.state is S.PENDING and not workload.status.moving_to:
            self._keep(replace(dispatched, withdrawn=True, end=truncated(workload).status))
            state.log(workload, "WITHDRAWN", message=why)
            copied = workload.spec.source == self._cluster_sync.adapter
            # With no cluster, its end is no part of the story of the hub's workload.
            lifecycle.finish(state, changed(workload, cluster=""), S.CANCELLED, state.now_ms, False, why, not copied)

    def end_trials(self) -> None:
        tried = [self._dispatched[uid] for uid in self._state.on_trial if uid in self._dispatched]
        self._state.on_trial.clear()
        for dispatched in tried:
            if workload := self._workload(dispatched):
                self._give_back(dispatched, workload, "It could not start here at once.")

    def drop(self, origin: Origin) -> None:
        dispatched = self._dispatched.get(origin.uid)
        if not dispatched or dispatched.origin != origin:
            return
        del self._dispatched[origin.uid]
        self._untold.pop(origin.uid, None)
        self.expected.pop(origin.uid, None)
        self._state.set_note(_NOTE_PREFIX + origin.uid, None)
        if workload := self._workload(dispatched):
            lifecycle.stop(self._state, workload, StopCause.CANCELLED, "The hub no longer has it in this cluster.")
        ended = self._state.workloads.get(origin.uid)
        if ended and ended.spec.origin == origin and ended.status.state.finished and not ended.status.forget_at_ms:
            # Its source speaks through the hub, which has heard of the end.
            self._state.put(lifecycle.forget_later(self._state, ended))

    def disown(self) -> None:
        """Another hub has come. The work of the earlier one runs on."""
        for uid in self._dispatched:
            self._state.set_note(_NOTE_PREFIX + uid, None)
        self._dispatched, self._untold, self.expected = {}, {}, {}

    def follow(self) -> None:
        """Notes what the step has done to guests."""
        for workload in self._state.journal.workloads.values() if self._dispatched else ():
            dispatched = self._guest_behind(workload.spec) if workload else None
            if workload and dispatched and dispatched.uid == workload.spec.uid and not dispatched.end:
                self._untold[dispatched.origin.uid] = None
                if workload.status.state.finished:
                    self._keep(replace(dispatched, end=truncated(workload).status))

    def tell_all_again(self) -> None:
        self._untold = dict.fromkeys(self._dispatched)

    def take_news(self) -> tuple[tuple[StayNews, ...], bool]:
        """A page of it, and whether there is more."""
        news, pods = [], 0
        for uid in list(islice(self._untold, _MOST_NEWS)):
            dispatched, workload = self._dispatched[uid], self._workload(self._dispatched[uid])
            status = dispatched.end or (truncated(workload).status if workload else None)
            news.append(
                StayNews(dispatched.origin, dispatched.stay.edition, dispatched.uid, status, dispatched.withdrawn)
            )
            del self._untold[uid]
            if (pods := pods + (workload.spec.pods if workload else 0)) > _MOST_NEWS_PODS:
                break
        return tuple(news), bool(self._untold)
