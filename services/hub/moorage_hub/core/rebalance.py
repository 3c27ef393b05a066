"""Withdraws waiting work that another member could start. It is then offered to all, as if it were new."""

from collections.abc import Iterator, Sequence
from itertools import islice

from moorage.model.federation import Offer, Prospect
from moorage.model.workload import Wish, Workload
from moorage.store.queue_tree import OrderKey
from moorage_hub.core.members import PATIENCE_MS, Member
from moorage_hub.core.state import Line, State, dispatch_of, redispatched

_MOST_CANDIDATES, _MOST_ALIKE = 64, 8
# A member is asked after a change, but no more often than the first, and with no change as often as the second.
_LOOK_MS, _IDLE_LOOK_MS = 250, 60_000
_FIRST_REST_MS, _LONGEST_REST_MS = 1_000, 600_000


class _Look:
    """The last time that one member was asked."""

    def __init__(self) -> None:
        self.at_ms = 0
        self.seen = -1, -1
        self.lines_skipped = 0
        # What was withdrawn for it, and has yet to be given to anyone.
        self.awaited: list[str] = []


def _rests_until_ms(workload: Workload) -> int:
    """A move that led to no start makes the next one wait, so that two members cannot pass it to and fro."""
    dispatch = dispatch_of(workload)
    return dispatch.moved_at_ms + min(_FIRST_REST_MS << 2 * min(dispatch.moves, 10), _LONGEST_REST_MS) * bool(
        dispatch.moves
    )


class Moves:
    def __init__(self, state: State) -> None:
        self._state = state
        self._looks = {name: _Look() for name in state.members}

    def _is_on_its_way(self, uid: str) -> bool:
        state = self._state
        workload = state.workloads.get(uid)
        if not workload or dispatch_of(workload).wish is not Wish.WITHDRAW or workload.status.state.finished:
            return uid in state.unplaced
        return not state.members[workload.status.cluster].is_silent(state.now_ms, PATIENCE_MS)

    def due_at_ms(self, member: Member) -> int | None:
        """When a change makes it worth asking."""
        look, state = self._looks[member.name], self._state
        changed = look.seen != (member.last.changes, state.requeues)
        return look.at_ms + _LOOK_MS if changed and member.listed and state.lines else None

    def _heads(self, member: Member, line: Line) -> Iterator[OrderKey]:
        state, tickets = self._state, self._state.lines[line]
        home, spec = state.members.get(line.cluster), state.workloads[tickets[0].uid].spec
        if home is member or not member.may_run(spec) or (home and home.is_silent(state.now_ms, PATIENCE_MS)):
            return iter(())
        first = islice(tickets, 2 * _MOST_ALIKE)
        rested = (each for each in first if _rests_until_ms(state.workloads[each.uid]) <= state.now_ms)
        room = member.last.free_gpus // (spec.gpus or 1) if home else 1
        return islice(rested, min(max(1, room), _MOST_ALIKE))

    def candidates_for(self, member: Member) -> list[Workload]:
        state, look = self._state, self._looks[member.name]
        look.awaited = list(filter(self._is_on_its_way, look.awaited))
        due_at_ms = self.due_at_ms(member) or look.at_ms + _IDLE_LOOK_MS
        if look.awaited or member.questions or not state.lines or state.now_ms < due_at_ms:
            return []
        lines = list(islice(state.lines, look.lines_skipped, look.lines_skipped + _MOST_CANDIDATES))
        look.at_ms, look.lines_skipped = state.now_ms, look.lines_skipped + _MOST_CANDIDATES
        if look.lines_skipped >= len(state.lines):
            look.seen, look.lines_skipped = (member.last.changes, state.requeues), 0
        tickets = sorted(ticket for line in lines for ticket in self._heads(member, line))
        return [state.workloads[each.uid] for each in tickets]

    def hear(self, member: Member, offers: Sequence[Offer]) -> None:
        state, look = self._state, self._looks[member.name]
        starts = any(each.prospect is Prospect.STARTS for each in offers)
        for offer in offers:
            if not (line := state.queue_of(offer.uid)):
                continue
            if not line.cluster:
                if offer.prospect is not Prospect.REFUSES:
                    state.ask_about(line)
            # Each offer to evict counts on the same victims.
            elif offer.prospect is Prospect.STARTS or (
                offer.prospect is Prospect.EVICTS and not (starts or look.awaited)
            ):
                workload = state.workloads[offer.uid]
                moved = redispatched(workload, moves=dispatch_of(workload).moves + 1, moved_at_ms=state.now_ms)
                state.tell_member(moved, Wish.WITHDRAW)
                look.awaited.append(offer.uid)
        if look.awaited:
            look.at_ms, look.seen = 0, (-1, -1)
