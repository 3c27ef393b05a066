"""What has happened since the cycle last looked that could help a parked queue entry."""

from collections.abc import Iterable

from moorage.store.queue_tree import FlavorResource, QueueNode
from moorage_admission.core.queue.backlog import FleetEvent, RequeueEvent


class Wakeups:
    def __init__(self) -> None:
        self._events: dict[RequeueEvent, None] = {}
        # Where a run has changed or another workload is first, so that a preemption may have become possible.
        self._changed_queues: dict[QueueNode, None] = {}

    def add(self, event: RequeueEvent) -> None:
        self._events[event] = None

    def add_freed_quota(self, quota_queue: QueueNode, freed: Iterable[FlavorResource]) -> None:
        for queue in quota_queue.path:
            for flavor_resource in freed:
                if flavor_resource in queue.quota:
                    self._events[queue, flavor_resource, False] = self._events[queue, flavor_resource, True] = None

    def add_changed_queue(self, quota_queue: QueueNode) -> None:
        self._changed_queues[quota_queue] = None

    def take_events(self, keep_room: bool) -> list[RequeueEvent]:
        """With `keep_room`, that nodes have more room is left for a later call."""
        events = self._events
        self._events = {FleetEvent.ROOM: None} if keep_room and FleetEvent.ROOM in events else {}
        return [each for each in events if each not in self._events]

    def take_changed_queues(self) -> Iterable[QueueNode]:
        changed, self._changed_queues = self._changed_queues, {}
        return changed
