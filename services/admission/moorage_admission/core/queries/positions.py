"""Puts workloads in the order in which they would start, from a copy of the state that no later step changes."""

from collections import Counter
from collections.abc import Container, Iterator
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from moorage.model.overview import Match, SearchWorkloadsRequest
from moorage.model.workload import WaitCause
from moorage.store.queue_tree import OrderKey
from moorage.store.search import Entry, Search
from moorage_admission.core.scheduler import Scheduler


class _Entry(NamedTuple):
    # The shares of its quota queue, that queue's name, and its own queue's scores within it.
    queue_order: tuple[list[float], str, list[float]]
    members: list[OrderKey]
    is_first_choice: bool
    cause: WaitCause | None


class QueuePositions(Search):
    def __init__(self, scheduler: Scheduler, request: SearchWorkloadsRequest) -> None:
        state, stalled = scheduler.state, WaitCause.STALLED if scheduler.stalled else None
        stalled = WaitCause.PAUSED if state.brakes.admissions_paused else stalled
        super().__init__(state, request, state.fleet.allocations_on.get(request.node, ()))
        queue_orders = {
            each: (
                [key[0] for key in each.quota_queue.cohort_order],
                each.quota_queue.name,
                [key[0] for key in each.local_order],
            )
            for each in state.tree.values()
            if each.quota_queue
        }
        self._entries = [
            _Entry(
                queue_orders[entry.queue],
                members,
                not entry.route_index,
                stalled or (equivalents.wait.cause if equivalents.wait else None),
            )
            for equivalents in state.backlog.classes.values()
            for members in [equivalents.members.copy()]
            for entry in equivalents.entries
        ]

    def _in_line(self, wanted: Container[str]) -> Iterator[Entry]:
        places = Counter[str]()
        for (_, quota_queue, _), entries in groupby(sorted(self._entries, key=itemgetter(0)), itemgetter(0)):
            tied = sorted([(order_key, entry) for entry in entries for order_key in entry.members], key=itemgetter(0))
            for place, (order_key, entry) in enumerate(tied, places[quota_queue] + 1):
                if entry.is_first_choice and order_key.uid in wanted:
                    yield Entry(Match(self._workloads[order_key.uid], place, quota_queue), entry.cause)
            places[quota_queue] += len(tied)
