"""Keeps the queues that are ordered by usage scored, and their lines in that order."""

from collections.abc import Mapping

from moorage.model.config import Sharing
from moorage.model.value import Resources
from moorage.store.queue_tree import QueueNode
from moorage_admission.core.accounting.decayed_usage import DecayedUsage
from moorage_admission.core.queue.backlog import Backlog


class UsageOrder:
    """Lives as long as one configuration does."""

    def __init__(self, tree: Mapping[str, QueueNode], decayed_usage: DecayedUsage, backlog: Backlog) -> None:
        self._tree, self._decayed_usage, self._backlog = tree, decayed_usage, backlog
        self._scored = [each for each in tree.values() if any(b.sharing is Sharing.USAGE for b in each.path)]
        self._scored_at_ms = 0

    def refresh(self, now_ms: int) -> None:
        """Usage changes with time alone."""
        if self._scored and now_ms >= self._scored_at_ms + self._decayed_usage.refresh_ms:
            self._scored_at_ms = now_ms
            for queue in self._scored:
                queue.usage_score[0] = self._decayed_usage.score(queue, now_ms)
            for quota_queue in dict.fromkeys(queue.quota_queue for queue in self._scored if queue.quota_queue):
                self._backlog.reorder(quota_queue)

    def rescore(self, name: str, now_ms: int) -> None:
        leaf = self._tree.get(name) if self._scored else None
        if not (leaf and leaf.local_order):
            return
        for queue in leaf.path:
            if any(key is queue.usage_score for key in leaf.local_order):
                queue.usage_score[0] = self._decayed_usage.score(queue, now_ms)
        if leaf.quota_queue:
            self._backlog.reorder(leaf.quota_queue)

    def assume(self, leaf: QueueNode, resources: Resources, sign: int, now_ms: int) -> None:
        if not (leaf.local_order and self._scored):
            return
        assumed = self._decayed_usage.assumed
        if sign > 0:
            assumed[leaf.name] = assumed.get(leaf.name, 0) + self._decayed_usage.entry_penalty(resources)
        else:
            assumed.pop(leaf.name, None)
        self.rescore(leaf.name, now_ms)
