"""Keeps the record of each node on which pods have lately failed. `quarantine.py` decides what follows from it."""

from collections.abc import Mapping, Set

import msgspec

from moorage.model.admission import NodeHealth
from moorage_admission.core.deadlines import Deadlines, Due

NOTE_PREFIX = "health/"
# How long a failure counts against its node.
FAILURE_WINDOW_MS = 3_600_000


def is_suspect(record: NodeHealth) -> bool:
    """Whether other nodes should be preferred. One workload's crash is no sign, as most are the workload's own."""
    failed_workloads = {each.uid for each in record.failures}
    return bool(record.quarantines) or len(failed_workloads) > 1 or any(each.rejected for each in record.failures)


def _next_review_ms(record: NodeHealth) -> int:
    if record.quarantined_until_ms:
        return record.quarantined_until_ms
    return min((each.at_ms + FAILURE_WINDOW_MS for each in record.failures), default=0)


class NodeHealthTable:
    def __init__(self, notes: Mapping[str, bytes]) -> None:
        self.records: dict[str, NodeHealth] = {}
        self.quarantined: set[str] = set()
        # When each node's quarantine ends, or its oldest failure stops counting.
        self.reviews = Deadlines()
        # The nodes that each submitter's pods have crashed on. Rejections are left out.
        self._crash_sites: dict[str, set[str]] = {}
        for key, value in notes.items():
            if key.startswith(NOTE_PREFIX):
                self.set(key.removeprefix(NOTE_PREFIX), msgspec.msgpack.decode(value, type=NodeHealth))

    def nodes_with_crashes_of(self, submitter: str) -> Set[str]:
        return self._crash_sites.get(submitter, frozenset())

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
