"""Withdraws waiting work that another member could start. It is then offered to all, as if it were new."""

from collections.abc import Iterator, Sequence
from itertools import islice

from moorage.model.accelerators import MILLI_PER_GPU
from moorage.model.federation import Offer, Prospect
from moorage.model.workload import Wish, Workload
from moorage.store.queue_tree import OrderKey
from moorage_hub.core.members import OFFER_TIMEOUT_MS, Member
from moorage_hub.core.state import EquivalenceClass, State, dispatch_of, with_dispatch

_MAX_CLASSES, _MAX_PER_CLASS = 64, 8
_SCAN_AFTER_CHANGE_MS, _SCAN_ANYWAY_MS = 250, 60_000
# After a move that led to no start the next waits 4 s, and each later one four times as long, up to 10 minutes.
_BASE_COOLDOWN_MS, _MAX_COOLDOWN_MS = 1_000, 600_000


class _Scan:
    """The progress of asking one member whether it could start work that waits elsewhere."""

    def __init__(self) -> None:
        self.at_ms = 0
        self.versions = -1, -1  # The member's `changes` and the hub's `requeues` at the last full scan.
        self.classes_done = 0
        # The uids that were withdrawn for this member, and have not been dispatched again.
        self.withdrawn: list[str] = []


def _cooldown_ends_ms(workload: Workload) -> int:
    """The cooldown keeps two members from passing a workload to and fro."""
    dispatch = dispatch_of(workload)
    cooldown_ms = _BASE_COOLDOWN_MS * 4 ** min(dispatch.moves, 10) if dispatch.moves else 0
    return dispatch.moved_at_ms + min(cooldown_ms, _MAX_COOLDOWN_MS)


class Rebalancer:
    def __init__(self, state: State) -> None:
        self._state = state
        self._scans = {name: _Scan() for name in state.members}

    def _is_moving(self, uid: str) -> bool:
        state = self._state
        workload = state.workloads.get(uid)
        if not workload or dispatch_of(workload).wish is not Wish.WITHDRAW or workload.status.state.finished:
            return uid in state.undispatched
        return not state.members[workload.status.cluster].is_silent(state.now_ms, OFFER_TIMEOUT_MS)

    def due_at_ms(self, member: Member) -> int | None:
        """When to ask the member, if its cluster or the waiting work has changed since its last full scan."""
        scan, state = self._scans[member.name], self._state
        changed = scan.versions != (member.last_response.changes, state.requeues)
        return scan.at_ms + _SCAN_AFTER_CHANGE_MS if changed and member.in_sync and state.movable else None

    def _heads(self, member: Member, equivalents: EquivalenceClass) -> Iterator[OrderKey]:
        state, order_keys = self._state, self._state.movable[equivalents]
        current, spec = state.members.get(equivalents.cluster), state.workloads[order_keys[0].uid].spec
        cannot_withdraw = current and current.is_silent(state.now_ms, OFFER_TIMEOUT_MS)
        if current is member or not member.may_run(spec) or cannot_withdraw:
            return iter(())
        first = islice(order_keys, 2 * _MAX_PER_CLASS)
        cooled_down = (each for each in first if _cooldown_ends_ms(state.workloads[each.uid]) <= state.now_ms)
        asked = state.catalog.accelerators.of_gang(spec.pod_sets) or MILLI_PER_GPU
        room = member.last_response.free_milli_gpus // asked if current else 1
        return islice(cooled_down, min(max(1, room), _MAX_PER_CLASS))

    def candidates_for(self, member: Member) -> list[Workload]:
        state, scan = self._state, self._scans[member.name]
        scan.withdrawn = list(filter(self._is_moving, scan.withdrawn))
        due_at_ms = self.due_at_ms(member) or scan.at_ms + _SCAN_ANYWAY_MS
        if scan.withdrawn or member.offers_wanted or not state.movable or state.now_ms < due_at_ms:
            return []
        classes = list(islice(state.movable, scan.classes_done, scan.classes_done + _MAX_CLASSES))
        scan.at_ms, scan.classes_done = state.now_ms, scan.classes_done + _MAX_CLASSES
        if scan.classes_done >= len(state.movable):
            scan.versions, scan.classes_done = (member.last_response.changes, state.requeues), 0
        order_keys = sorted(order_key for each in classes for order_key in self._heads(member, each))
        return [state.workloads[each.uid] for each in order_keys]

    def on_offers(self, member: Member, offers: Sequence[Offer]) -> None:
        state, scan = self._state, self._scans[member.name]
        starts = any(each.prospect is Prospect.STARTS for each in offers)
        for offer in offers:
            if not (equivalents := state.class_of(offer.uid)):
                continue
            # Offers to evict all count on the same victims, so only one is acted on, and none beside a plain start.
            may_evict = not (starts or scan.withdrawn)
            if not equivalents.cluster:
                if offer.prospect is not Prospect.REFUSES:
                    state.retry_class(equivalents)
            elif offer.prospect is Prospect.STARTS or (offer.prospect is Prospect.EVICTS and may_evict):
                workload = state.workloads[offer.uid]
                moved = with_dispatch(workload, moves=dispatch_of(workload).moves + 1, moved_at_ms=state.now_ms)
                state.send_to_member(moved, Wish.WITHDRAW)
                scan.withdrawn.append(offer.uid)
        if scan.withdrawn:
            scan.at_ms, scan.versions = 0, (-1, -1)
