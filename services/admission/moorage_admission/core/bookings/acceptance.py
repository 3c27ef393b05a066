"""Gives a booking nodes that it can be sure of, or refuses it with the earliest start that would work."""

from collections.abc import Collection, Iterator
from functools import partial
from math import inf

from moorage.model.admission import ApplyRequest
from moorage.model.config import KINDS, Booking
from moorage.model.errors import MoorageError, Reason
from moorage.model.fleet import level_name
from moorage.model.quantities import counted
from moorage.model.topologies import count_labels, level_called, recognised_levels
from moorage.model.utc import shown_utc
from moorage.model.validation import about, require
from moorage.model.value import replace
from moorage.store import edits
from moorage.store.queue_tree import build_tree
from moorage_admission.core.bookings.limits import Limits
from moorage_admission.core.bookings.supply import (
    Group,
    Setting,
    Timetable,
    close_together,
    cost_of,
    groups_for,
    kind_of,
)
from moorage_admission.core.state.state import State

# A start this little in the past means now, since a request takes a moment to arrive.
_SKEW_MS = 30_000
# The earliest start that a refusal names still works for this long, if nothing else changes.
_TIME_TO_RETRY_MS = 60_000
_SECOND_MS = 1_000
_MOST_PER_QUEUE = 100


def _whole_seconds(at_ms: int) -> int:
    return at_ms + -at_ms % _SECOND_MS


class Search:
    """For the nodes of one booking."""

    def __init__(self, state: State, setting: Setting, booking: Booking, kinds: Collection[str] = ()) -> None:
        """With `kinds`, it takes only nodes of those."""
        self._state, self._setting, self._booking, self._kinds = state, setting, booking, kinds
        groups = groups_for(state, setting, booking, mixed=False)
        # Its labels say which nodes will do, so they may differ if there are too few of one shape.
        mixed = groups_for(state, setting, booking, mixed=True) if booking.node_labels else []
        self._most = max((len(each.names) for each in groups + mixed), default=0)
        self._tiers = [[each for each in tier if len(each.names) >= booking.node_count] for tier in (groups, mixed)]
        self._groups = [each for tier in self._tiers for each in tier]
        self._limits = Limits(state, setting, booking)

    def _is_wanted(self, name: str) -> bool:
        return not self._kinds or kind_of(self._setting, self._booking, name) in self._kinds

    def _choices(self, timetable: Timetable, group: Group, start_at_ms: int) -> Iterator[list[str]]:
        """Nodes that are on hold for a waiting gang are taken only if there are too few others."""
        cost, count = partial(cost_of, self._state, self._setting, timetable, self._booking), self._booking.node_count
        names = (name for name in group.names if self._is_wanted(name))
        free = sorted((name for name in names if timetable.is_free(name, start_at_ms)), key=lambda n: cost([n]))
        not_held = [name for name in free if name not in timetable.on_hold]
        if len(free) >= count and not self._limits.objection(group.demand, start_at_ms):
            yield from close_together(self._setting, group, not_held if len(not_held) >= count else free, count)

    def nodes_at(self, start_at_ms: int, told_at_ms: int | None) -> tuple[str, ...]:
        """Empty if it cannot be kept."""
        timetable = Timetable(self._state, self._setting, self._booking, told_at_ms)
        for groups in self._tiers:
            if choices := [each for group in groups for each in self._choices(timetable, group, start_at_ms)]:
                cost = partial(cost_of, self._state, self._setting, timetable, self._booking)
                return tuple(sorted(min(choices, key=cost)))
        return ()

    def _first_within_limits(self, group: Group, first_ms: int, until_ms: float) -> int | None:
        first_ms = refused_ms = _whole_seconds(first_ms)
        last = [] if until_ms == inf else [int(until_ms - 1) // _SECOND_MS * _SECOND_MS]
        later = [at_ms for at_ms in map(_whole_seconds, self._limits.easings()) if at_ms > first_ms]
        for at_ms in (each for each in sorted({first_ms, *later, *last}) if first_ms <= each < until_ms):
            if not self._limits.objection(group.demand, at_ms):
                # Booked time leaves a budget's window little by little.
                while at_ms - refused_ms > _SECOND_MS:
                    middle_ms = _whole_seconds((refused_ms + at_ms) // 2 - _SECOND_MS // 2)
                    is_refused = self._limits.objection(group.demand, middle_ms)
                    refused_ms, at_ms = (middle_ms, at_ms) if is_refused else (refused_ms, middle_ms)
                return at_ms
            refused_ms = at_ms
        return None

    def earliest_from(self, from_ms: int) -> int | None:
        told_at_ms = self._state.now_ms + _TIME_TO_RETRY_MS
        timetable, best = Timetable(self._state, self._setting, self._booking, told_at_ms), None
        for group in self._groups:
            for first_ms, until_ms in timetable.free_periods(
                group.names, self._booking.node_count, max(from_ms, told_at_ms)
            ):
                if best is not None and first_ms >= best:
                    break
                if (found := self._first_within_limits(group, first_ms, until_ms)) is not None:
                    best = min(found, best or found)
        return best

    def _wanted(self) -> str:
        booking = self._booking
        alike = "with its labels" if booking.node_labels else "of one shape"
        domain = f" in one {level_name(booking.required_level)}" if booking.required_level else ""
        return f"{counted(booking.node_count, 'node')} with accelerators, {alike}{domain}"

    def _objection_at(self, start_at_ms: int) -> str:
        """Empty if some nodes would be within the limits."""
        objections = [self._limits.objection(each.demand, start_at_ms) for each in self._groups]
        return objections[0] if all(objections) else ""

    def why_not_at(self, start_at_ms: int) -> str:
        taken = f"it needs {self._wanted()}, and protected runs, promises, drains or other bookings leave too few then"
        return self._objection_at(start_at_ms) or taken

    def why_never(self) -> str:
        if not self._groups:
            return f"it needs {self._wanted()}, and its queue can use {self._most:,} at most. Book fewer or others"
        if objection := self._objection_at(max([self._state.now_ms, *self._limits.easings()])):
            return f"{objection}. Book less, or ask an admin for a higher limit"
        return f"it needs {self._wanted()}, and too many are drained with no end or have pods that do not leave"


def _check_selection(setting: Setting, booking: Booking) -> None:
    """Blames a label or a level that no node has, which no other size or start would mend."""
    wanted, level = booking.node_labels, booking.required_level
    selected = [each for each in setting.nodes.values() if wanted.items() <= each.labels.items()]
    labels = ", ".join(f"{key}={value}" for key, value in wanted.items())
    require(selected or not wanted, "node_labels", f"no node has {labels}. Check the spelling.")
    if level and setting.nodes and not any(level in each.labels for each in setting.nodes.values()):
        known = ", ".join(map(level_name, setting.catalog.fleet_levels))
        advice = f"Use one of {known}, or a label's key." if known else "Give a label's key, or no level."
        raise MoorageError(Reason.INVALID_FIELD, f'no node has the level "{level}". {advice}', field="required_level")


def _refusal(state: State, search: Search, booking: Booking) -> MoorageError:
    start_at_ms, is_past = booking.start_at_ms, booking.start_at_ms < state.now_ms - _SKEW_MS
    earliest_ms = search.earliest_from(start_at_ms)
    if earliest_ms is None:
        message = f"no start would work: {search.why_never()}."
        return MoorageError(Reason.INVALID_FIELD, message, field="node_count", subject=booking.name)
    why = "it is in the past" if is_past else search.why_not_at(max(start_at_ms, state.now_ms))
    message = f"cannot be booked from then: {why}. The earliest start that would work is {shown_utc(earliest_ms)}."
    reason = Reason.INVALID_FIELD if is_past else Reason.CONFLICT
    return MoorageError(reason, message, field="start_at_ms", subject=booking.name)


def _with_nodes(state: State, setting: Setting, booking: Booking) -> Booking:
    queue, standing = setting.queue_of(booking), state.bookings.by_name.get(booking.name)
    with about(booking.name):
        require(not state.shadow, "name", "cannot be booked in shadow mode, in which Moorage starts and stops nothing.")
        require(queue, "queue", f"{booking.queue} does not exist. Give a queue's full name, such as Queue/vision.")
        has_means = queue and queue.quota_queue and queue.config.kind != "Cohort"
        require(has_means, "queue", f"{booking.queue} admits no work itself. Book for a queue below it.")
        others = [
            each for each in setting.bookings.values() if each.queue == booking.queue and each.name != booking.name
        ]
        require(len(others) < _MOST_PER_QUEUE, "queue", f"has {_MOST_PER_QUEUE} bookings already. Cancel some first.")
        message = "has begun, and cannot be changed. Cancel it, or make another booking."
        require(not (standing and standing.has_begun), "name", message)
        _check_selection(setting, booking)
    search, is_past = Search(state, setting, booking), booking.start_at_ms < state.now_ms - _SKEW_MS
    is_over = booking.end_at_ms <= state.now_ms
    nodes = () if is_past or is_over else search.nodes_at(max(booking.start_at_ms, state.now_ms), state.now_ms)
    if not nodes:
        raise _refusal(state, search, booking)
    return replace(booking, nodes=nodes)


def _setting_after(state: State, request: ApplyRequest) -> Setting:
    catalog = edits.catalog_after(state, request)
    gone = {each.name for each in request.removed_config if each.kind == KINDS[Booking]}
    bookings = {name: each for name, each in state.catalog.bookings.items() if name not in gone}
    nodes = state.fleet.nodes | {each.name: each for each in request.nodes}
    for name in request.removed_nodes:
        nodes.pop(name, None)
    if request.nodes or request.removed_nodes:
        catalog.fleet_levels = recognised_levels(count_labels(nodes.values()))
    return Setting(catalog, build_tree(catalog), nodes, bookings)


def accepted(state: State, request: ApplyRequest) -> list[Booking]:
    """The request's new and changed bookings with their nodes. It changes nothing, and raises if one is refused."""
    if not request.config.bookings:
        return []
    setting, found = _setting_after(state, request), []
    present_name = setting.catalog.present_name
    for asked in request.config.bookings:
        level = asked.required_level and level_called(asked.required_level, setting.catalog.fleet_levels)
        booking = replace(asked, queue=present_name(asked.queue), required_level=level, nodes=())
        known = setting.bookings.get(booking.name)
        if not (known and replace(known, queue=present_name(known.queue), by=booking.by, nodes=()) == booking):
            setting.bookings[booking.name] = _with_nodes(state, setting, booking)
            found.append(setting.bookings[booking.name])
    return found
