"""Matches the pods of an attempt to the ranks that it was given."""

from collections.abc import Collection, Sequence
from functools import cache

from moorage.model.sizes import leaving_ranks, resizes_in_place
from moorage.model.value import replace
from moorage.model.workload import Workload, WorkloadState
from moorage_k8s.core.model.job_objects import Demand, ReplicaGroup
from moorage_k8s.core.model.objects import Phase, Pod, RankAssignment
from moorage_k8s.core.model.unmanaged import why_node_closed
from moorage_k8s.core.reconcile.actions import Binding
from moorage_k8s.core.reconcile.conflicts import why_to_move
from moorage_k8s.core.reconcile.inputs import ReconcileInput
from moorage_k8s.core.reconcile.room import CapacityCheck, asks_for_more
from moorage_k8s.core.reconcile.slow_starts import creation_refusal


class RankMatch:
    """Matches one pod set's pods to its ranks: which to bind, and which ranks have finished, are lost or lack a pod."""

    def __init__(
        self,
        inputs: ReconcileInput,
        workload: Workload,
        index: int,
        replica_groups: Sequence[ReplicaGroup],
        capacity: CapacityCheck,
        undecided: Collection[str] = (),
    ) -> None:
        """`undecided` are the nodes where a pod has just failed, and of which admission has yet to say anything."""
        self._capacity, self._undecided = capacity, undecided
        self._avoided = {each.node: each for each in workload.status.failed_nodes if each.avoid_until_ms}
        self._workload, self._index, self._nodes = workload, index, inputs.nodes
        self._pod_set = pod_set = workload.spec.pod_sets[index]
        self._given = given = workload.status.assignments[index]
        self._node_closed = cache(lambda name: why_node_closed(name, inputs.nodes.get(name), pod_set, given))
        self._related = inputs.related
        self._vacant = set(given.vacant)
        self._released = {rank for pod_set, rank in inputs.released if pod_set == index}
        self._released |= leaving_ranks(workload.status) if given.minimum else set()
        # Its controller may have more pods than it has ranks, or fewer. It has one replica group.
        self._resizes = resizes_in_place(workload.spec)
        self._pods_are_refused = self._resizes and _are_pods_refused(inputs)
        self._bound_indexes: set[int | None] = set()
        self._replica_groups = replica_groups or (ReplicaGroup(size=pod_set.count),)
        # By controller key: the position of its replica group.
        self._controller_keys = {key: n for n, each in enumerate(self._replica_groups) for key in each.controller_keys}
        self._waiting: list[list[tuple[int | None, Pod]]] = [[] for _ in self._replica_groups]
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
        # The lost ranks are independent tasks, so the other pods can go on without them.
        self.lost_only_tasks = True
        # A replica group that gave all its ranks back wants pods again, like a Deployment scaled to zero and back.
        self.outgrown = False
        self._classify_pods(inputs)
        for group, waiting in zip(self._replica_groups, self._waiting, strict=True):
            self._match(group, waiting)

    @property
    def has_begun(self) -> bool:
        return bool(self.running or self._succeeded)

    def _classify_pods(self, inputs: ReconcileInput) -> None:
        attempt, nodes = self._workload.status.attempt, self._given.nodes
        for pod in inputs.pods:
            if (assignment := pod.assignment) is None:
                if pod.controller_key in self._controller_keys and pod.waiting:
                    number = self._controller_keys[pod.controller_key]
                    if pod.uncounted:
                        continue
                    if pod.bindable:
                        self._waiting[number].append((self._replica_groups[number].index_of(pod), pod))
                    else:
                        self.gated = True
            elif assignment.attempt != attempt or assignment.pod_set != self._index or assignment.rank >= len(nodes):
                continue
            elif pod.phase is Phase.SUCCEEDED:
                self._succeeded.add(assignment.rank)
            elif pod.node == nodes[assignment.rank] and inputs.is_there(pod):
                self._taken.add(assignment.rank)
                if self._resizes and not pod.terminating:
                    self._bound_indexes.add(self._replica_groups[0].index_of(pod))
                if pod.terminating:
                    self._leaving.add(assignment.rank)
                elif pod.phase is Phase.RUNNING:
                    self.running.add(assignment.rank)

    def _match(self, group: ReplicaGroup, waiting: list[tuple[int | None, Pod]]) -> None:
        """Gives back the free ranks that the group no longer needs, and hands the others to its waiting pods."""
        nodes, everyone = self._given.nodes, range(group.first, group.first + group.size)
        everyone = range(len(nodes)) if self._resizes else everyone
        ranks = [rank for rank in everyone if (nodes[rank] or rank in self._vacant) and rank not in self._released]
        self.outgrown |= bool(waiting and group.demand.at_once and not (ranks or self._resizes))
        free = [rank for rank in ranks if rank not in self._taken]
        # Tasks that have begun take turns on whichever nodes are left, so the ranks without one are given back first.
        as_tasks = group.demand.independent and self._tasks_have_begun
        unusable: set[int] = set()
        if as_tasks:
            unusable = {rank for rank in free if not nodes[rank] or self._why_closed(nodes[rank], bool(waiting))}
        done = _done(group) if self._resizes and not group.demand.independent else ()
        free.sort(key=lambda rank: (rank in unusable, rank in done))
        unpinned = replace(group, demand=replace(group.demand, pinned=False, done=())) if self._resizes else group
        finished = _finished(unpinned, free, len(ranks) - len(free), len(waiting))
        if self._pods_are_refused:
            podless = [rank for rank in free if rank not in finished and rank not in self._succeeded][len(waiting) :]
            finished.update(rank for rank in podless if 0 < self._given.minimum <= rank)
        self.finished += () if group.restartable else sorted(finished)
        open_ranks = [rank for rank in free if rank not in finished and rank not in unusable]
        if self._resizes:
            new_pods = self._match_to_granted_ranks(group, waiting, open_ranks)
        else:
            new_pods = match_to_free_ranks(group.demand, waiting, open_ranks, everyone)
        for rank in ranks:
            if rank in finished:
                continue
            self.needed += 1
            if rank in unusable:
                self._lose(rank, nodes[rank] and self._why_closed(nodes[rank], bool(waiting)), as_tasks)
            elif rank not in self.running:
                self._fill_rank(group, rank, new_pods.get(rank), as_tasks)

    def _match_to_granted_ranks(
        self, group: ReplicaGroup, waiting: list[tuple[int | None, Pod]], free: list[int]
    ) -> dict[int, Pod]:
        """The lowest indexes go first. An elastic gang keeps a rank for the pod of that index while that may come."""
        if not free:
            return {}
        in_order = sorted(waiting, key=lambda each: (each[0] or 0, each[1].name))
        if group.demand.independent:
            return dict(zip(free, (pod for _, pod in in_order), strict=False))
        own = set(free)
        new_pods = {index: pod for index, pod in in_order if index is not None and index in own}
        fixed = 0 if any(index is None for index, _ in waiting) else self._given.minimum
        kept = set(range(group.size) if fixed else ()) - _done(group) - self._bound_indexes
        held = {rank for rank in range(fixed) if self._given.nodes[rank] or rank in self._vacant}
        others = (pod for index, pod in in_order if index not in new_pods and index not in held)
        spare = (rank for rank in free if rank not in new_pods and rank not in kept)
        return new_pods | dict(zip(spare, others, strict=False))

    def _is_optional(self, group: ReplicaGroup, rank: int) -> bool:
        """Whether the workload is whole without it: it is above the minimum, or its owner has removed its pod."""
        if not self._resizes:
            return False
        is_surplus = rank in self._leaving and len(self._taken) - len(self._leaving) >= (group.demand.at_once or 0)
        return is_surplus or 0 < self._given.minimum <= rank

    @property
    def _tasks_have_begun(self) -> bool:
        return self.has_begun or self._workload.status.started_at_ms > 0

    def _why_closed(self, node: str, has_new_pod: bool) -> str:
        """A rank that may come back to its node leaves only once it has a new pod, as its Job may fail instead."""
        avoided = self._avoided.get(node)
        if avoided and (has_new_pod or not avoided.may_return):
            return self._node_closed(node) or f"pods have failed on node {node}."
        return self._node_closed(node)

    def _lose(self, rank: int, why: str, is_a_task: bool) -> None:
        if why:
            self.lost[rank] = why
            self.lost_only_tasks &= is_a_task

    def _fill_rank(self, group: ReplicaGroup, rank: int, new_pod: Pod | None, is_a_task: bool) -> None:
        """For a rank with no running pod: plans a bind, or counts the rank as lost or empty."""
        node, taken = self._given.nodes[rank], rank in self._taken
        # A rank whose pod succeeded is not short, or a Job with many brief completions might never be whole.
        is_needed = not self._is_optional(group, rank)
        self.lacking += is_needed and rank not in self._succeeded and bool(new_pod or taken or not group.gradual)
        wants_a_pod = new_pod or (group.demand.at_once and rank not in self._succeeded)
        if node and wants_a_pod and (not taken or rank in self._leaving):
            self._lose(rank, self._why_closed(node, new_pod is not None), is_a_task)
        may_bind = bool(node) and rank not in self.lost and node not in self._undecided
        # A pod that is larger than it was admitted as is not bound in any case, and admission must hear of its size.
        if new_pod and may_bind and not asks_for_more(new_pod.needs, self._pod_set):
            why = why_to_move(self._related, new_pod, self._nodes[node], self._pod_set)
            self._lose(rank, why or self._capacity.take(self._nodes[node], new_pod), is_a_task)
        if new_pod and may_bind and rank not in self.lost:
            missing = tuple([each for each in self._given.tolerations if each not in new_pod.needs.tolerations])
            assignment = RankAssignment(self._workload.status.attempt, rank, self._index, self._workload.spec.uid)
            self.bindings.append(Binding(new_pod, node, assignment, missing, self._nodes[node]))
        elif is_needed and not taken and (new_pod or group.is_awaited(rank)):
            self.empty += 1
            self.uncreated += new_pod is None


def _are_pods_refused(inputs: ReconcileInput) -> bool:
    """As by a ResourceQuota, while it runs. Ranks above its minimum would then stand idle."""
    refusal = inputs.owner and creation_refusal(inputs, inputs.owner)
    runs = inputs.status.state is WorkloadState.RUNNING
    return bool(runs and refusal and refusal.last_at_ms >= inputs.status.admitted_at_ms)


def _done(group: ReplicaGroup) -> set[int]:
    return {group.first + index for first, last in group.demand.done for index in range(first, last + 1)}


def _finished(group: ReplicaGroup, free: list[int], running: int, waiting: int) -> set[int]:
    demand = group.demand
    done = _done(group).intersection(free)
    if demand.pinned:
        return done
    still_to_come = waiting if demand.at_once is None else max(demand.at_once - running, 0)
    return done.union([rank for rank in free if rank not in done][still_to_come:])


def match_to_free_ranks(
    demand: Demand, waiting: list[tuple[int | None, Pod]], free: list[int], ranks: range
) -> dict[int, Pod]:
    """A pod takes the rank of its index if that is free. Unless ranks are pinned, other pods take the rest in order."""
    left = dict.fromkeys(free)
    new_pods: dict[int, Pod] = {}
    others = []
    for index, pod in sorted(waiting, key=lambda each: (each[0] or 0, each[1].name)):
        if index is not None and (rank := ranks[index % len(ranks)]) in left:
            del left[rank]
            new_pods[rank] = pod
        elif not demand.pinned:
            others.append(pod)
    return new_pods | dict(zip(left, others, strict=False))
