"""Puts a change of a node, of its health or of its drains into effect in each part of the state."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from moorage.model.admission import NodeHealth
from moorage.model.fleet import Node
from moorage.model.value import replace
from moorage.store import history
from moorage_admission.core.cluster import node_events
from moorage_admission.core.queue.backlog import FleetEvent
from moorage_admission.core.state.node_health import is_suspect

if TYPE_CHECKING:
    from moorage_admission.core.state.state import State


def _stored(node: Node | None) -> Node | None:
    """What other schedulers' pods use changes too often to store, and is reported again after a restart."""
    return replace(node, unmanaged={}, unmanaged_ports=()) if node else None


def set_node(state: "State", name: str, node: Node | None) -> None:
    before = state.fleet.nodes.get(name)
    if node == before:
        return
    if node is None and name in state.health.records:
        # A machine that joins under the same name is most likely its replacement.
        state.set_note(*state.health.set(name, None))
    if before and node:
        state.reservations.follow_edit(before, node)
    if before:
        _log(state, name, node_events.of_edit(before, node))
    update_parts(state, name, node, _update_drain(state, name, node))
    if _stored(node) != _stored(before):
        state.journal.nodes[name] = _stored(node)
        state.wakeups.add(FleetEvent.NODES)


def set_health(state: "State", name: str, record: NodeHealth) -> None:
    was_quarantined = name in state.health.quarantined
    state.set_note(*state.health.set(name, record))
    update_parts(state, name, state.fleet.nodes[name], drain_changed=False)
    if was_quarantined != (name in state.health.quarantined):
        state.wakeups.add(FleetEvent.NODES)


def update_parts(state: "State", name: str, node: Node | None, drain_changed: bool) -> None:
    closed, record = state.drains.is_closed(name) or name in state.health.quarantined, state.health.records.get(name)
    state.fleet.set_node(name, node, closed, suspect=record is not None and is_suspect(record))
    state.usage.unusable.follow((name,))
    state.bookings.follow_node(name)
    state.note_more_room()
    state.reservations.follow_node(name, state.fleet)
    if drain_changed:
        state.wakeups.add(FleetEvent.NODES)
        for workload in state.workloads_on((name,)):
            state.follow_drains(workload)


def _log(state: "State", name: str, events: Iterable[tuple[str, str]]) -> None:
    state.journal.history.extend(history.about_node(state.now_ms, name, *each) for each in events)


def _update_drain(state: "State", name: str, node: Node | None, is_news: bool = True) -> bool:
    """Says whether anything changed."""
    before = state.drains.nodes.get(name, ())
    has_changed = state.drains.update(name, node, state.now_ms)
    if has_changed and node and is_news:
        _log(state, name, node_events.of_drains(before, state.drains.nodes.get(name, ()), state.now_ms))
    return has_changed


def update_drains(state: "State", names: Iterable[str], is_news: bool = True) -> None:
    for name in names:
        if _update_drain(state, name, state.fleet.nodes[name], is_news):
            update_parts(state, name, state.fleet.nodes[name], drain_changed=True)


def close_drained_nodes(state: "State") -> None:
    update_drains(state, state.drains.due_by(state.now_ms + 1))
