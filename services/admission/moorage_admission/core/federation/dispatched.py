"""The workloads that a hub has dispatched to this cluster. Each stay is stored until the hub drops it."""

from itertools import islice

import msgspec

from moorage.model.errors import MoorageError, Reason
from moorage.model.federation import BY_HUB, COPIED, Stay, StayNews
from moorage.model.validation import check_name, check_workload
from moorage.model.value import Value, replace
from moorage.model.workload import Origin, Wait, WaitCause, Wish, Workload, WorkloadSpec, WorkloadStatus
from moorage.model.workload import WorkloadState as S
from moorage.store.requests import Requests
from moorage.store.store import full_name
from moorage.store.transitions import changed
from moorage_admission.core.events.cluster_sync import ClusterSync
from moorage_admission.core.federation.truncation import truncated
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import lifecycle, submission

_KEY_PREFIX = "stay/"
_TO_RUN = (Wish.UNSPECIFIED, Wish.RELEASE, Wish.TRY)
_MAX_REPORTS, _MAX_REPORTED_PODS = 1_000, 200_000


class _Dispatched(Value, frozen=True):
    # Stored without the spec's pod sets.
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
    def __init__(self, state: State, cluster_sync: ClusterSync, requests: Requests) -> None:
        self._state, self._cluster_sync, self._requests = state, cluster_sync, requests
        self.cluster = ""
        self._dispatched = {
            key.removeprefix(_KEY_PREFIX): msgspec.msgpack.decode(value, type=_Dispatched)
            for key, value in state.notes.items()
            if key.startswith(_KEY_PREFIX)
        }
        self._unreported: dict[str, None] = {}
        # For each Kubernetes Job whose copy the adapter has yet to report: when its stay began.
        self.awaited_copies: dict[str, int] = {}

    def _save(self, dispatched: _Dispatched) -> None:
        uid = dispatched.origin.uid
        self._dispatched[uid], self._unreported[uid] = dispatched, None
        self._state.set_note(_KEY_PREFIX + uid, msgspec.msgpack.encode(dispatched))
        if dispatched.uid or dispatched.withdrawn:
            self.awaited_copies.pop(uid, None)

    def _workload(self, dispatched: _Dispatched) -> Workload | None:
        """Its workload, unless that has yet to arrive or has finished."""
        found = self._state.workloads.get(dispatched.uid)
        return found if found and found.spec.origin == dispatched.origin and not found.status.state.finished else None

    def refusal(self, spec: WorkloadSpec) -> Wait | None:
        """Why the workload cannot be dispatched to this cluster at all, if that is so."""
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
        spec = replace(stay.spec, origin=Origin(stay.spec.uid, stay.visit))
        return self._with_earlier_runs(self._state.newcomer(spec), stay)

    def _with_earlier_runs(self, workload: Workload, stay: Stay) -> Workload:
        workload = changed(workload, attempt=stay.attempt, preemptions=stay.preemptions, executed_ms=stay.executed_ms)
        return changed(workload, cluster=self.cluster)

    def apply_stay(self, stay: Stay) -> None:
        """Begins a stay if its number (`visit`) is new, or applies a later generation (`edition`) of this one."""
        uid, stored = stay.spec.uid, replace(stay, spec=replace(stay.spec, pod_sets=()))
        dispatched = self._dispatched.get(uid)
        if not dispatched or dispatched.stay.visit != stay.visit:
            if dispatched:
                self.drop(dispatched.origin)
            self._begin_stay(_Dispatched(stored), stay)
        elif stay.edition > dispatched.stay.edition:
            hold_changed = stay.spec.held != dispatched.stay.spec.held
            if stay.spec.source == COPIED and hold_changed and stay.wish is not Wish.CANCEL:
                # The copy has its spec from its own Job, which knows nothing of a hold.
                stored = replace(stored, wish=Wish.HOLD if stay.spec.held else Wish.RELEASE)
            self._save(replace(dispatched, stay=stored))
            if stay.spec.source != COPIED and (workload := self._workload(dispatched)):
                submission.accept(self._state, replace(stay.spec, origin=workload.spec.origin))
        self._apply_wish(self._dispatched[uid])

    def _begin_stay(self, dispatched: _Dispatched, stay: Stay) -> None:
        state, spec = self._state, stay.spec
        if self.refusal(spec) or spec.held or stay.wish not in _TO_RUN:
            self._save(replace(dispatched, withdrawn=True))
        elif spec.source == COPIED:
            self._save(dispatched)
            self.awaited_copies[spec.uid] = state.now_ms
            for uid in state.named.get(full_name(spec), ()):
                self._link_copy(state.workloads[uid])
        else:
            if earlier := state.workloads.get(spec.uid):
                state.forget(earlier)
            if stay.wish is Wish.TRY:
                state.begin_trial(spec.uid)
            self._submit(dispatched, self.as_workload(stay))

    def _submit(self, dispatched: _Dispatched, workload: Workload) -> None:
        self._save(replace(dispatched, uid=workload.spec.uid))
        self._state.log(workload, "SUBMITTED")
        self._state.put(workload)

    def _dispatch_of(self, spec: WorkloadSpec) -> _Dispatched | None:
        """Anyone can write an origin on a Job, so it must also have the name that the hub gave, which is unique."""
        dispatched = self._dispatched.get(spec.origin.uid) if spec.origin else None
        matches = dispatched and dispatched.origin == spec.origin and full_name(dispatched.stay.spec) == full_name(spec)
        return dispatched if matches else None

    def _with_hub_fields(self, spec: WorkloadSpec, dispatched: _Dispatched) -> WorkloadSpec:
        at_hub = dispatched.stay.spec
        return replace(spec, submitter=at_hub.submitter, created_at_ms=at_hub.created_at_ms)

    def _link_copy(self, copy: Workload) -> None:
        """Makes the adapter's copy of a hub's Job the workload of its stay. Either may arrive before the other."""
        dispatched = self._dispatch_of(copy.spec)
        if dispatched and not (dispatched.uid or dispatched.withdrawn) and copy.status.state is S.PENDING:
            copy = replace(copy, spec=self._with_hub_fields(copy.spec, dispatched))
            self._submit(dispatched, self._with_earlier_runs(copy, dispatched.stay))

    def accept_from_adapter(self, spec: WorkloadSpec) -> None:
        state = self._state
        if (known := state.workloads.get(spec.uid)) and known.spec.origin != spec.origin:
            spec = replace(spec, origin=known.spec.origin)
        dispatched = self._dispatch_of(spec) if spec.origin else None
        submission.accept(state, self._with_hub_fields(spec, dispatched) if dispatched else spec)
        if dispatched:
            self._link_copy(state.workloads[spec.uid])

    def _apply_wish(self, dispatched: _Dispatched) -> None:
        wish, workload = dispatched.stay.wish, self._workload(dispatched)
        if not workload:
            if not dispatched.uid and wish not in _TO_RUN:
                self._save(replace(dispatched, withdrawn=True))
        elif wish is Wish.HOLD:
            self._requests.hold(workload, BY_HUB)
        elif wish is Wish.RELEASE and not (workload.spec.held and workload.spec.source):
            self._requests.release(workload, BY_HUB)
        elif wish is Wish.CANCEL:
            self._requests.cancel(workload, "It was cancelled at the hub.")
        elif wish is Wish.WITHDRAW:
            self._withdraw(dispatched, workload, "The hub took it back, to start it in another cluster.")

    def _withdraw(self, dispatched: _Dispatched, workload: Workload, why: str) -> None:
        state = self._state
        if workload.status.state is S.PENDING and not workload.status.moving_to:
            self._save(replace(dispatched, withdrawn=True, end=truncated(workload).status))
            state.log(workload, "WITHDRAWN", message=why)
            copied = workload.spec.source == self._cluster_sync.adapter
            # Without a cluster, this local end stays out of the history that the hub copies.
            lifecycle.finish(state, changed(workload, cluster=""), S.CANCELLED, state.now_ms, False, why, not copied)

    def withdraw_unstarted_speculative(self) -> None:
        for dispatched in filter(None, map(self._dispatched.get, self._state.end_trials())):
            if workload := self._workload(dispatched):
                self._withdraw(dispatched, workload, "It could not start here at once.")

    def drop(self, origin: Origin) -> None:
        dispatched = self._dispatched.get(origin.uid)
        if not dispatched or dispatched.origin != origin:
            return
        del self._dispatched[origin.uid]
        self._unreported.pop(origin.uid, None)
        self.awaited_copies.pop(origin.uid, None)
        self._state.set_note(_KEY_PREFIX + origin.uid, None)
        if workload := self._workload(dispatched):
            self._requests.cancel(workload, "The hub no longer has it in this cluster.")
        ended = self._state.workloads.get(origin.uid)
        if ended and ended.spec.origin == origin and ended.status.state.finished and not ended.status.forget_at_ms:
            # Its source reports to the hub, which knows of the end, so no confirmation will come here.
            self._state.put(lifecycle.forget_later(self._state, ended))

    def forget_hub(self) -> None:
        """Forgets all stays, as another hub has taken over. Their workloads run on."""
        for uid in self._dispatched:
            self._state.set_note(_KEY_PREFIX + uid, None)
        self._dispatched, self._unreported, self.awaited_copies = {}, {}, {}

    def record_changes(self) -> None:
        """Marks the stays whose workloads this step has changed, so that the hub is told."""
        for workload in self._state.journal.workloads.values() if self._dispatched else ():
            dispatched = self._dispatch_of(workload.spec) if workload else None
            if workload and dispatched and dispatched.uid == workload.spec.uid and not dispatched.end:
                self._unreported[dispatched.origin.uid] = None
                if workload.status.state.finished:
                    self._save(replace(dispatched, end=truncated(workload).status))

    def report_all_again(self) -> None:
        self._unreported = dict.fromkeys(self._dispatched)

    def take_reports(self) -> tuple[tuple[StayNews, ...], bool]:
        """One page of reports, and whether there are more."""
        reports, pods = [], 0
        for uid in list(islice(self._unreported, _MAX_REPORTS)):
            dispatched, workload = self._dispatched[uid], self._workload(self._dispatched[uid])
            status = dispatched.end or (truncated(workload).status if workload else None)
            generation = dispatched.stay.edition
            reports.append(StayNews(dispatched.origin, generation, dispatched.uid, status, dispatched.withdrawn))
            del self._unreported[uid]
            if (pods := pods + (workload.spec.pods if workload else 0)) > _MAX_REPORTED_PODS:
                break
        return tuple(reports), bool(self._unreported)
