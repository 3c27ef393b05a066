"""A cache of the committed workloads. Readers and watchers see only these, and never an uncommitted decision."""

import asyncio
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence

from sortedcontainers import SortedDict

from moorage.model.workload import Workload
from moorage.v1 import workload_pb2


class ReadCache:
    def __init__(self, workloads: Iterable[Workload], forgotten: int) -> None:
        self.by_uid: SortedDict[str, Workload] = SortedDict()
        self._by_revision: dict[int, Workload] = {}
        # Sorted. Superseded revisions are removed now and then.
        self._revisions: list[int] = []
        self.revision = forgotten
        # A watcher that has not come this far may have missed the end of a workload that is gone.
        self.forgotten = forgotten
        self._changed = asyncio.Event()
        # The last commit's encoded workloads by revision, so that a watcher that keeps up needs no encoding.
        self.messages: dict[int, workload_pb2.Workload] = {}
        self.update(list(workloads), (), ())

    def update(
        self, workloads: Sequence[Workload], removed: Iterable[str], messages: Iterable[workload_pb2.Workload]
    ) -> None:
        self.messages = {each.status.revision: message for each, message in zip(workloads, messages, strict=False)}
        for uid in removed:
            if gone := self.by_uid.pop(uid, None):
                del self._by_revision[gone.status.revision]
                self.forgotten = max(self.forgotten, gone.status.revision)
        for workload in workloads:
            if before := self.by_uid.get(workload.spec.uid):
                del self._by_revision[before.status.revision]
            self.by_uid[workload.spec.uid] = self._by_revision[workload.status.revision] = workload
        self._revisions += sorted([each.status.revision for each in workloads])
        self.revision = max([self.revision, *self._revisions[-1:]])
        if len(self._revisions) > 1_000 + 2 * len(self._by_revision):
            self._revisions = [each for each in self._revisions if each in self._by_revision]
        self._changed.set()
        self._changed = asyncio.Event()

    def after(self, revision: int) -> Iterator[Workload]:
        """In order of revision. A watcher keeps only a number, so a slow one costs no memory."""
        places = range(bisect_right(self._revisions, revision), len(self._revisions))
        return filter(None, map(self._by_revision.get, map(self._revisions.__getitem__, places)))

    async def wait_past(self, revision: int) -> None:
        while self.revision <= revision:
            await self._changed.wait()
