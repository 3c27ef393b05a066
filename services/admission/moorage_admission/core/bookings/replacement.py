"""Finds other nodes for a booking when some of its own are lost or are to be drained."""

from moorage.model.config import Booking
from moorage.model.value import replace
from moorage_admission.core.bookings.acceptance import Search
from moorage_admission.core.bookings.supply import Group, Setting, Timetable, cost_of, groups_for, kind_of, nearest_to
from moorage_admission.core.state.bookings import NOTE_PREFIX, ActiveBooking
from moorage_admission.core.state.state import State

# Followed by a booking's name. It holds the kinds of node that the booking was given, one on each line.
_KINDS_NOTE = f"{NOTE_PREFIX}kinds/"


def note_kinds(state: State, config: Booking) -> None:
    """They are stored, as a booking that has lost all its nodes must still know what to look for."""
    setting = Setting.of(state)
    kinds = {kind_of(setting, config, name) for name in config.nodes if name in setting.nodes}
    state.set_note(_KINDS_NOTE + config.name, "\n".join(sorted(kinds)).encode())


def forget_kinds(state: State, config: Booking) -> None:
    state.set_note(_KINDS_NOTE + config.name, None)


def _own_group(state: State, setting: Setting, config: Booking) -> Group | None:
    """The nodes that are like most of those it has."""
    groups = groups_for(state, setting, config, mixed=False)
    own = set(config.nodes)
    if config.node_labels and sum(not own.isdisjoint(each.names) for each in groups) > 1:
        groups = groups_for(state, setting, config, mixed=True)
    best = max(groups, key=lambda each: len(own.intersection(each.names)), default=None)
    return best if best and own.intersection(best.names) else None


def _is_whole(state: State, setting: Setting, timetable: Timetable, config: Booking) -> bool:
    """It looks at the booking's own nodes alone, so that its cost does not follow the size of the fleet."""
    own = {name: setting.nodes[name] for name in config.nodes if name in setting.nodes}
    group = _own_group(state, setting._replace(nodes=own), config)
    drained = timetable.drained_in(config.start_at_ms, config.end_at_ms)
    return bool(group and len(group.names) == config.node_count and drained.isdisjoint(own))


def nodes_for(state: State, booking: ActiveBooking) -> tuple[tuple[str, ...], bool]:
    """The nodes that it should have, and whether all are there and can be had for all the time that it has left."""
    setting, from_ms = Setting.of(state), max(booking.config.start_at_ms, state.now_ms)
    rest, told_at_ms = replace(booking.config, start_at_ms=from_ms), state.now_ms if from_ms > state.now_ms else None
    if not ((queue := setting.queue_of(rest)) and queue.quota_queue):
        return tuple(filter(state.fleet.takes_pods, rest.nodes)), False
    timetable = Timetable(state, setting, rest, told_at_ms)
    if _is_whole(state, setting, timetable, rest):
        return rest.nodes, True
    group = _own_group(state, setting, rest)
    alike = group.names if group else []
    closed, drained = timetable.drained_in(from_ms, from_ms + 1), timetable.drained_in(from_ms, rest.end_at_ms)
    kept = [name for name in alike if name in booking.node_set and name not in closed]
    in_use = {name for name in kept if not booking.runs.keys().isdisjoint(state.fleet.allocations_on.get(name, ()))}
    # One that is drained later serves until there is another, and for as long as the booking's work runs on it.
    drained_later = [name for name in kept if name in drained]
    sound = [name for name in kept if name in in_use or name not in drained_later]
    if group and len(sound) < rest.node_count:
        free = (name for name in alike if name not in sound and timetable.is_free(name, from_ms))
        best_first = sorted(free, key=lambda name: cost_of(state, setting, timetable, rest, [name]))
        sound += nearest_to(setting, group, best_first, kept)[: rest.node_count - len(sound)]
    if len(sound) < rest.node_count and not booking.runs:
        kinds = state.notes.get(_KINDS_NOTE + rest.name, b"").decode().splitlines()
        if moved := Search(state, setting, rest, kinds).nodes_at(from_ms, told_at_ms):
            return moved, True
    # One that opens again in time is kept if there is no other, or a short window would lose it to others for good.
    closed_to_the_end = timetable.drained_throughout(from_ms, rest.end_at_ms)
    reopening = sorted((closed - closed_to_the_end).intersection(booking.node_set, alike))
    nodes = list(dict.fromkeys(sound + drained_later + reopening))[: rest.node_count]
    return tuple(sorted(nodes)), len(nodes) == rest.node_count and drained.isdisjoint(nodes)
