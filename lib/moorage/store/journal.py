"""Collects changes until they are committed as one record."""

from collections.abc import Mapping
from typing import TypeVar

from moorage.model.config import Config, ConfigObject, ObjectRef
from moorage.model.fleet import Node
from moorage.model.ledger import ClockCorrection, HistoryEntry, Note, Receipt, Record, Sample, Utilisation
from moorage.model.workload import Interval, Workload

K = TypeVar("K")
V = TypeVar("V")


def _kept(changes: Mapping[K, V | None]) -> tuple[V, ...]:
    return tuple(value for value in changes.values() if value is not None)


def _removed(changes: Mapping[K, V | None]) -> tuple[K, ...]:
    return tuple(key for key, value in changes.items() if value is None)


class Journal:
    """The latest value of everything that changed, with None for what was removed."""

    def __init__(self) -> None:
        self.config: dict[ObjectRef, ConfigObject | None] = {}
        self.nodes: dict[str, Node | None] = {}
        self.workloads: dict[str, Workload | None] = {}
        self.intervals: dict[tuple[str, int, int], Interval] = {}
        self.receipts: dict[str, Receipt | None] = {}
        self.notes: dict[str, Note | None] = {}
        self.history: list[HistoryEntry] = []
        self.utilisation: list[Utilisation] = []
        self.samples: list[Sample] = []
        self.clock_correction: ClockCorrection | None = None

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def note(self, key: str, value: bytes | None) -> None:
        self.notes[key] = None if value is None else Note(key, value)

    def charge(self, interval: Interval) -> None:
        self.intervals[interval.uid, interval.attempt, interval.part] = interval

    def extend(self, later: "Journal") -> None:
        self.config |= later.config
        self.nodes |= later.nodes
        self.workloads |= later.workloads
        self.intervals |= later.intervals
        self.receipts |= later.receipts
        self.notes |= later.notes
        self.history += later.history
        self.utilisation += later.utilisation
        self.samples += later.samples
        self.clock_correction = later.clock_correction or self.clock_correction

    def defer_removals(self, later: "Journal", deferred: set[str]) -> None:
        """Moves to `deferred` the removals in `later` that would hide from watchers an end that is recorded here."""
        deferred.difference_update(later.workloads if deferred else ())
        for uid in [uid for uid, workload in later.workloads.items() if not workload and self.workloads.get(uid)]:
            deferred.add(uid)
            del later.workloads[uid]

    def record(self) -> Record:
        return Record(
            config=Config.of(_kept(self.config)),
            removed_config=_removed(self.config),
            nodes=_kept(self.nodes),
            removed_nodes=_removed(self.nodes),
            workloads=_kept(self.workloads),
            removed_workloads=_removed(self.workloads),
            history=tuple(self.history),
            intervals=tuple(self.intervals.values()),
            receipts=_kept(self.receipts),
            removed_receipts=_removed(self.receipts),
            notes=_kept(self.notes),
            removed_notes=_removed(self.notes),
            utilisation=tuple(self.utilisation),
            samples=tuple(self.samples),
            clock_correction=self.clock_correction,
        )
