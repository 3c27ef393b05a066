"""Matches the pods of an attempt to the ranks that it was given."""

from collections.abc import Sequence
from functools import cache

from moorage.model.workload import Workload
from moorage_k8s.core.actions import Binding
from moorage_k8s.core.objects import Phase, Pod, Seat
from moorage_k8s.core.parts import Demand, Squad
from moorage_k8s.core.situation import Situation, closure


class Seating:
    """How one pod set stands."""

    def __init__(self, now: Situation, workload: Workload, index: int, squads: Sequence[Squad]) -> None:
        self._workload, self._index, self._nodes = workload, index, now.nodes
        self._pod_set = pod_set = workload.spec.pod_sets[index]
        self._given = given = workload.status.assignments[index]
        self._closure = cache(lambda name: closure(name, now.nodes.get(name), pod_set, given))
        self._vacant = set(given.vacant)
        self._released = {rank for pod_set, rank in now.released if pod_set == index}
        self._squads = squads or (Squad(size=pod_set.count),)
        self._homes = {home: (n, hint) for n, squad in enumerate(self._squads) for home, hint in squad.homes.items()}
        self._waiting: list[list[tuple[int | None, Pod]]] = [[] for _ in self._squads]
        # Ranks by what their pods do.
        self._taken: set[int] = set()
        self._leaving: set[int] = set()
        self._succeeded: set[int] = set()
        self.running: set[int] = set()
        self.bindings: list[Binding] = []
        # Ranks that no pod will need again, and those that need another node, with the cause.
        self.finished: list[int] = []
        self.lost: dict[int, str] = {}
        # How many ranks are still needed, how many of those could get no pod now, and how many have none that runs.
        self.needed = self.empty = self.lacking = 0
        self.gated = False
        # A squad that gave all its ranks back wants pods again, as a Deployment does that was scaled to zero and back.
        self.outgrown = False
        self._sort_pods(now)
        for squad, waiting in zip(self._squads, self._waiting, strict=True):
            self._seat(squad, waiting)

    @property
    def has_begun(self) -> bool:
        return bool(self.running or self._succeeded)

    def _sort_pods(self, now: Situation) -> None:
        attempt, nodes = self._workload.status.attempt, self._given.nodes
        for pod in now.pods:
            if (seat := pod.seat) is None:
                if pod.home in self._homes and pod.waiting:
                    number, hint = self._homes[pod.home]
                    if pod.bindable:
                        self._waiting[number].append((pod.index if hint is None else hint, pod))
                    else:
                        self.gated = True
            elif seat.attempt != attempt or seat.pod_set != self._index or seat.rank >= len(nodes):
                continue
            elif pod.phase is Phase.SUCCEEDED:
                self._succeeded.add(seat.rank)
            elif pod.node == nodes[seat.rank] and now.is_there(pod):
                self._taken.add(seat.rank)
                if pod.terminating:
                    self._leaving.add(seat.rank)
                elif pod.phase is Phase.RUNNING:
                    self.running.add(seat.rank)

    def _seat(self, squad: Squad, waiting: list[tuple[int | None, Pod]]) -> None:
        nodes, everyone = self._given.nodes, range(squad.first, squad.first + squad.size)
        ranks = [rank for rank in everyone if (nodes[rank] or rank in self._vacant) and rank not in self._released]
        self.outgrown |= bool(waiting and squad.demand.at_once and not ranks)
        free = [rank for rank in ranks if rank not in self._taken]
        finished = _finished(squad, free, len(ranks) - len(free), len(waiting))
        self.finished += () if squad.restartable else sorted(finished)
        arrivals = arrivals_in(squad.demand, waiting, [rank for rank in free if rank not in finished], everyone)
        for rank in ranks:
            if rank not in finished:
                self.needed += 1
                if rank not in self.running:
                    self._attend_to(squad, rank, arrivals.get(rank))

    def _attend_to(self, squad: Squad, rank: int, arrival: Pod | None) -> None:
        node, taken = self._given.nodes[rank], rank in self._taken
        # A rank whose pod succeeded is not short, or a Job with many brief completions might never be whole.
        self.lacking += rank not in self._succeeded and bool(arrival or taken or not squad.gradual)
        wants_a_pod = arrival or (squad.demand.at_once and rank not in self._succeeded)
        if node and wants_a_pod and (not taken or rank in self._leaving) and (why := self._closure(node)):
            self.lost[rank] = why
        if arrival and node and rank not in self.lost:
            missing = tuple([each for each in self._given.tolerations if each not in arrival.needs.tolerations])
            seat = Seat(self._workload.status.attempt, rank, self._index, self._workload.spec.uid)
            self.bindings.append(Binding(arrival, node, seat, missing, self._nodes[node]))
        elif not taken and (arrival or not squad.gradual):
            self.empty += 1


def _finished(squad: Squad, free: list[int], running: int, waiting: int) -> set[int]:
    demand = squad.demand
    done = {squad.first + index for first, last in demand.done for index in range(first, last + 1)}.intersection(free)
    if demand.pinned:
        return done
    still_to_come = waiting if demand.at_once is None else max(demand.at_once - running, 0)
    return done.union([rank for rank in free if rank not in done][still_to_come:])


def arrivals_in(demand: Demand, waiting: list[tuple[int | None, Pod]], free: list[int], ranks: range) -> dict[int, Pod]:
    left = dict.fromkeys(free)
    arrivals: dict[int, Pod] = {}
    others = []
    for index, pod in sorted(waiting, key=lambda each: (each[0] or 0, each[1].name)):
        if index is not None and (rank := ranks[index % len(ranks)]) in left:
            del left[rank]
            arrivals[rank] = pod
        elif not demand.pinned:
            others.append(pod)
    return arrivals | dict(zip(left, others, strict=False))
