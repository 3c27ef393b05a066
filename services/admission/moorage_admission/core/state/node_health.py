"""Keeps the record of each node on which pods have lately failed. `quarantine.py` decides what follows from it."""

from collections.abc import Collection, Mapping, Set

import msgspec

from moorage.model.admission import NodeFailure, NodeHealth
from moorage.model.workload import WorkloadSpec
from moorage_admission.core.state.deadlines import Deadlines, Due

NOTE_PREFIX = "health/"
# How long a failure counts against its node.
FAILURE_WINDOW_MS = 3_600_000


def submitter_of(spec: WorkloadSpec) -> str:
    return spec.submitter or spec.namespace


def are_one_submitters(failures: Collection[NodeFailure]) -> bool:
    """Whether they are all crashes, of one submitter's pods."""
    return not any(each.rejected for each in failures) and len({each.submitter for each in failures}) == 1


def is_suspect(record: NodeHealth) -> bool:
    """Whether other nodes should be preferred. One workload's crash is no sign, as most are the workload's own."""
    failed_workloads = {each.uid for each in record.failures}
    return bool(record.quarantines) or len(failed_workloads) > 1 or any(each.rejected for each in record.failures)


def _next_review_ms(record: NodeHealth) -> int:
    if record.quarantined_until_ms:
        return record.quarantined_until_ms
    expiries = (each.at_ms + FAILURE_WINDOW_MS for each in record.failures)
    return min((*expiries, *record.closed_until_ms.values()), default=0)


class NodeHealthTable:
    def __init__(self, notes: Mapping[str, bytes]) -> None:
        self.records: dict[str, NodeHealth] = {}
        self.quarantined: set[str] = set()
        # When each node's quarantine or closure ends, or its oldest failure stops counting.
        self.reviews = Deadlines()
        # The nodes that each submitter's pods have crashed on. Rejections are left out.
        self._crash_sites: dict[str, set[str]] = {}
        for key, value in notes.items():
            if key.startswith(NOTE_PREFIX):
                self.set(key.removeprefix(NOTE_PREFIX), msgspec.msgpack.decode(value, type=NodeHealth))

    def nodes_with_crashes_of(self, submitter: str) -> Set[str]:
        return self._crash_sites.get(submitter, frozenset())

    def reopens_by(self, name: str, at_ms: int) -> bool:
        """Whether it is in a quarantine that ends by then, and that rests on one submitter's crashes alone."""
        record = self.records.get(name)
        return bool(record and 0 < record.quarantined_until_ms <= at_ms and are_one_submitters(record.failures))

    def closed_to(self, submitter: str) -> dict[str, int]:
        """The nodes that take none of a submitter's new work, and until when."""
        times = ((name, self.records[name].closed_until_ms) for name in sorted(self.nodes_with_crashes_of(submitter)))
        return {name: until_ms[submitter] for name, until_ms in times if submitter in until_ms}

    def set(self, name: str, record: NodeHealth | None) -> tuple[str, bytes | None]:
        """Returns the note that stores it."""
        before = self.records.pop(name, NodeHealth())
        for submitter in {each.submitter for each in before.failures if not each.rejected}:
            self._crash_sites[submitter].discard(name)
            if not self._crash_sites[submitter]:
                del self._crash_sites[submitter]
        self.quarantined.discard(name)
        self.reviews.set(name, None)
        if record is None or record == NodeHealth():
            return NOTE_PREFIX + name, None
        self.records[name] = record
        for failure in record.failures:
            if not failure.rejected:
                self._crash_sites.setdefault(failure.submitter, set()).add(name)
        if record.quarantined_until_ms:
            self.quarantined.add(name)
        if at_ms := _next_review_ms(record):
            self.reviews.set(name, (at_ms, Due.NODE_REVIEW))
        return NOTE_PREFIX + name, msgspec.msgpack.encode(record)
