"""Admission's Prometheus metrics."""

import collections

from prometheus_client import Counter, Gauge, Histogram

from moorage.model.ledger import Record
from moorage_admission.core.state import State

STEP_SECONDS = Histogram("moorage_admission_step_seconds", "Time that the core took over one batch of events.")
COMMIT_SECONDS = Histogram("moorage_admission_commit_seconds", "Time that one commit to the ledger took.")
SLOW_WATCHERS = Counter("moorage_admission_slow_watchers", "Watchers that were cut off for not reading.")
_EVENTS = Counter("moorage_admission_events", "Committed history entries, such as admissions.", ["event"])
_LEADER = Gauge("moorage_admission_leader", "1 on the replica that leads.")
_WAITING = Gauge("moorage_admission_waiting_workloads", "Workloads that are in line for quota or nodes.")
_ADMITTED = Gauge("moorage_admission_admitted_workloads", "Workloads that hold nodes.")
_NODES = Gauge("moorage_admission_nodes", "Nodes in the fleet.")
_FREE_GPUS = Gauge("moorage_admission_free_gpus", "Free GPUs on nodes that take pods.")


def follow(state: State | None) -> None:
    """A standby has no state."""
    _LEADER.set(state is not None)
    _WAITING.set_function(lambda: len(state.backlog) if state else 0)
    _ADMITTED.set_function(lambda: len(state.fleet.allocations) if state else 0)
    _NODES.set_function(lambda: len(state.fleet.nodes) if state else 0)
    _FREE_GPUS.set_function(lambda: state.fleet.free_gpus if state else 0)


def count(record: Record) -> None:
    for event, times in collections.Counter(entry.event for entry in record.history).items():
        _EVENTS.labels(event).inc(times)
