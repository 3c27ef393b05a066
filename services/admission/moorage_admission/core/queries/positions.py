"""Puts workloads in the order in which they would start, from a copy of the state that no later step changes."""

from collections import Counter
from collections.abc import Container, Iterator
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from moorage.model.overview import Match, SearchWorkloadsRequest
from moorage.model.workload import WaitCause
from moorage.store.queue_tree import Ticket
from moorage.store.search import Entry, Search
from moorage_admission.core.scheduler import Scheduler


class _Lane(NamedTuple):
    # The shares of its holder, the holder's name, and its own queue's standing there.
    turn: tuple[list[float], str, list[float]]
    tickets: list[Ticket]
    is_first_choice: bool
    cause: WaitCause | None


class Lineup(Search):
    def __init__(self, scheduler: Scheduler, request: SearchWorkloadsRequest) -> None:
        state, stalled = scheduler.state, WaitCause.STALLED if scheduler.stalled else None
        stalled = WaitCause.PAUSED if state.brakes.admissions_paused else stalled
        super().__init__(state, request, state.fleet.tenants.get(request.node, ()))
        turns = {
            each: ([cell[0] for cell in each.holder.outer], each.holder.name, [cell[0] for cell in each.inner])
            for each in state.tree.values()
            if each.holder
        }
        self._lanes = [
            _Lane(turns[lane.branch], tickets, not lane.number, stalled or (bucket.wait.cause if bucket.wait else None))
            for bucket in state.backlog.buckets.values()
            for tickets in [bucket.tickets.copy()]
            for lane in bucket.lanes
        ]

    def _in_line(self, wanted: Container[str]) -> Iterator[Entry]:
        places = Counter[str]()
        for (_, holder, _), lanes in groupby(sorted(self._lanes, key=itemgetter(0)), itemgetter(0)):
            tied = sorted([(ticket, lane) for lane in lanes for ticket in lane.tickets], key=itemgetter(0))
            for place, (ticket, lane) in enumerate(tied, places[holder] + 1):
                if lane.is_first_choice and ticket.uid in wanted:
                    yield Entry(Match(self._workloads[ticket.uid], place, holder), lane.cause)
            places[holder] += len(tied)
