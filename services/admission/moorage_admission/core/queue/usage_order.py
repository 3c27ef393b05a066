"""Keeps the queues that are ordered by usage scored, and their lines in that order."""

from collections.abc import Mapping

from moorage.model.config import Sharing
from moorage.model.value import Resources
from moorage.store.queue_tree import Branch
from moorage_admission.core.accounting.decayed_usage import Meters
from moorage_admission.core.queue.backlog import Backlog


class UsageScores:
    """Lives as long as one configuration does."""

    def __init__(self, tree: Mapping[str, Branch], meters: Meters, backlog: Backlog) -> None:
        self._tree, self._meters, self._backlog = tree, meters, backlog
        self._scored = [each for each in tree.values() if any(b.sharing is Sharing.USAGE for b in each.path)]
        self._scored_at_ms = 0

    def refresh(self, now_ms: int) -> None:
        """Usage changes with time alone."""
        if self._scored and now_ms >= self._scored_at_ms + self._meters.refresh_ms:
            self._scored_at_ms = now_ms
            for branch in self._scored:
                branch.usage[0] = self._meters.score(branch, now_ms)
            for holder in dict.fromkeys(branch.holder for branch in self._scored if branch.holder):
                self._backlog.reorder(holder)

    def rescore(self, queue: str, now_ms: int) -> None:
        line = self._tree.get(queue) if self._scored else None
        if not (line and line.inner):
            return
        for branch in line.path:
            if any(cell is branch.usage for cell in line.inner):
                branch.usage[0] = self._meters.score(branch, now_ms)
        if line.holder:
            self._backlog.reorder(line.holder)

    def pencil(self, line: Branch, resources: Resources, sign: int, now_ms: int) -> None:
        if not (line.inner and self._scored):
            return
        pencilled = self._meters.pencilled
        if sign > 0:
            pencilled[line.name] = pencilled.get(line.name, 0) + self._meters.entry_penalty(resources)
        else:
            pencilled.pop(line.name, None)
        self.rescore(line.name, now_ms)
