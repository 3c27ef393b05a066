"""The hub's Prometheus metrics."""

import collections
from functools import partial

from prometheus_client import Counter, Gauge, Histogram

from moorage.model.ledger import Record
from moorage_hub.core.state import State

COMMIT_SECONDS = Histogram("moorage_hub_commit_seconds", "Time that one commit to the hub's ledger took.")
SLOW_WATCHERS = Counter("moorage_hub_slow_watchers", "Watchers that were cut off for not reading.")
_EVENTS = Counter("moorage_hub_events", "Committed history entries, such as dispatches.", ["event"])
_LEADER = Gauge("moorage_hub_leader", "1 on the replica that leads.")
_REACHABLE = Gauge("moorage_hub_member_reachable", "1 for a member that the leader is in step with.", ["cluster"])


def export(state: State | None) -> None:
    """Points the gauges at the leader's state. A standby passes None."""
    _LEADER.set(state is not None)
    _REACHABLE.clear()
    for member in state.members.values() if state else ():
        _REACHABLE.labels(member.name).set_function(partial(getattr, member, "in_sync"))


def count(record: Record) -> None:
    for event, times in collections.Counter(entry.event for entry in record.history).items():
        _EVENTS.labels(event).inc(times)
