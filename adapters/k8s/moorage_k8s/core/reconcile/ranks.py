"""Matches the pods of an attempt to the ranks that it was given."""

from collections.abc import Collection, Sequence
from functools import cache

from moorage.model.workload import Workload
from moorage_k8s.core.model.job_objects import Demand, Squad
from moorage_k8s.core.model.objects import Phase, Pod, Seat
from moorage_k8s.core.model.unmanaged import closure
from moorage_k8s.core.reconcile.actions import Binding
from moorage_k8s.core.reconcile.conflicts import why_to_move
from moorage_k8s.core.reconcile.inputs import Situation
from moorage_k8s.core.reconcile.room import Room, asks_for_more


class Seating:
    """How one pod set stands."""

    def __init__(
        self,
        now: Situation,
        workload: Workload,
        index: int,
        squads: Sequence[Squad],
        room: Room,
        undecided: Collection[str] = (),
    ) -> None:
        """`undecided` are the nodes where a pod has just failed, and of which admission has yet to say anything."""
        self._room, self._undecided = room, undecided
        self._avoided = {each.node: each for each in workload.status.failed_nodes if each.avoid_until_ms}
        self._workload, self._index, self._nodes = workload, index, now.nodes
        self._pod_set = pod_set = workload.spec.pod_sets[index]
        self._given = given = workload.status.assignments[index]
        self._closure = cache(lambda name: closure(name, now.nodes.get(name), pod_set, given))
        self._around = now.around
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
        # How many of the empty ranks have no pod at all.
        self.uncreated = 0
        # No other pod needs those of the lost ranks.
        self.lost_only_tasks = True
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
        # Tasks that have begun take turns on whichever nodes are left, so the ranks without one are given back first.
        as_tasks = squad.demand.independent and self._tasks_have_begun
        unusable = (
            {rank for rank in free if not nodes[rank] or self._why_closed(nodes[rank], bool(waiting))}
            if as_tasks
            else set()
        )
        free.sort(key=unusable.__contains__)
        finished = _finished(squad, free, len(ranks) - len(free), len(waiting))
        self.finished += () if squad.restartable else sorted(finished)
        open_ranks = [rank for rank in free if rank not in finished and rank not in unusable]
        arrivals = arrivals_in(squad.demand, waiting, open_ranks, everyone)
        for rank in ranks:
            if rank in finished:
                continue
            self.needed += 1
            if rank in unusable:
                self._lose(rank, nodes[rank] and self._why_closed(nodes[rank], bool(waiting)), as_tasks)
            elif rank not in self.running:
                self._attend_to(squad, rank, arrivals.get(rank), as_tasks)

    @property
    def _tasks_have_begun(self) -> bool:
        return self.has_begun or self._workload.status.started_at_ms > 0

    def _why_closed(self, node: str, has_new_pod: bool) -> str:
        """A rank that may come back to its node leaves only once it has a new pod, as its Job may fail instead."""
        avoided = self._avoided.get(node)
        if avoided and (has_new_pod or not avoided.may_return):
            return self._closure(node) or f"pods have failed on node {node}."
        return self._closure(node)

    def _lose(self, rank: int, why: str, is_a_task: bool) -> None:
        if why:
            self.lost[rank] = why
            self.lost_only_tasks &= is_a_task

    def _attend_to(self, squad: Squad, rank: int, arrival: Pod | None, is_a_task: bool) -> None:
        node, taken = self._given.nodes[rank], rank in self._taken
        # A rank whose pod succeeded is not short, or a Job with many brief completions might never be whole.
        self.lacking += rank not in self._succeeded and bool(arrival or taken or not squad.gradual)
        wants_a_pod = arrival or (squad.demand.at_once and rank not in self._succeeded)
        if node and wants_a_pod and (not taken or rank in self._leaving):
            self._lose(rank, self._why_closed(node, arrival is not None), is_a_task)
        may_bind = bool(node) and rank not in self.lost and node not in self._undecided
        # A pod that is larger than it was admitted as is not bound in any case, and admission must hear of its size.
        if arrival and may_bind and not asks_for_more(arrival.needs, self._pod_set):
            why = why_to_move(self._around, arrival, self._nodes[node], self._pod_set)
            self._lose(rank, why or self._room.take(self._nodes[node], arrival), is_a_task)
        if arrival and may_bind and rank not in self.lost:
            missing = tuple([each for each in self._given.tolerations if each not in arrival.needs.tolerations])
            seat = Seat(self._workload.status.attempt, rank, self._index, self._workload.spec.uid)
            self.bindings.append(Binding(arrival, node, seat, missing, self._nodes[node]))
        elif not taken and (arrival or not squad.gradual):
            self.empty += 1
            self.uncreated += arrival is None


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
