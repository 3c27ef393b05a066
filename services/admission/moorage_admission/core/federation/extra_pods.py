"""Lets minimums take quota from extra pods in other members: says what is wanted, and keeps to the hub's limits."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

from moorage.model.federation import HeldQuota, WantedQuota
from moorage.model.placement import Answer
from moorage.model.sizes import extra_ranks, leaving_ranks
from moorage.model.workload import Shrinking, WaitCause
from moorage.store import quota
from moorage.store.queue_tree import FlavorResource, QueueNode
from moorage_admission.core.planning.exclusions import with_exclusions
from moorage_admission.core.planning.placement_request import PlacementRequest, single
from moorage_admission.core.planning.shrink_rights import with_shrink_rights
from moorage_admission.core.policy.quota.preemption import request_apart_from_quota
from moorage_admission.core.queue.backlog import QueueEntry
from moorage_admission.core.queue.flavors import FlavorOption
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import shrinking

# How far down each queue's line to look.
_DEPTH = 8
_ASK_AGAIN_MS = 1_000


def _short_of_quota(state: State) -> Iterator[tuple[QueueEntry, FlavorOption]]:
    """The first few in each queue that lack quota of which extra pods elsewhere hold some, or just have."""
    for quota_queue, lines in () if state.brakes.admissions_paused else state.backlog.everyone.lines.items():
        elsewhere = quota_queue.path[-1].usage.extra_elsewhere
        if not (elsewhere or state.extra_limits):
            continue
        depth = 1 if quota_queue.config.strict_fifo else _DEPTH
        for *_, entry in islice((head for line in sorted(lines.values()) for head in line.heads), depth):
            waits_for_quota = entry.wait and entry.wait.cause is WaitCause.OVER_QUOTA
            for option in entry.options:
                is_short = waits_for_quota or any(quota.shortages(quota_queue, option.demand))
                if is_short and (state.extra_limits or not option.demand.keys().isdisjoint(elsewhere)):
                    yield entry, option


class WantedQuotas:
    """Quota is wanted only for workloads that placement has found nodes for, or pods would shrink in vain."""

    def __init__(self, state: State) -> None:
        self._state = state
        # By entry and shape: when placement was last asked, and whether it had a plan.
        self._has_nodes: dict[tuple[QueueEntry, bytes], tuple[int, bool]] = {}
        self._to_ask: list[tuple[QueueEntry, FlavorOption]] = []

    def begin_round(self) -> None:
        short, known = list(_short_of_quota(self._state)), self._has_nodes
        self._has_nodes = {key: known.get(key, (0, False)) for key in ((each, option.shape) for each, option in short)}
        stale_ms = self._state.now_ms - _ASK_AGAIN_MS
        self._to_ask = [(each, option) for each, option in short if self._has_nodes[each, option.shape][0] <= stale_ms]

    def next_request(self) -> PlacementRequest | None:
        state = self._state
        while self._to_ask:
            entry, plain = self._to_ask.pop()
            if entry.equivalents.members and state.backlog.class_of(entry.first.uid) is entry.equivalents:
                *_, option = with_exclusions(state, entry, plain)
                gang = with_shrink_rights(state, entry, option, request_apart_from_quota(state, entry, option))
                return single(gang, partial(self._note, (entry, plain.shape)), takes_nodes=False)
        return None

    def _note(self, key: tuple[QueueEntry, bytes], answer: Answer, _state_moved: bool) -> None:
        self._has_nodes[key] = self._state.now_ms, answer.plan is not None

    def wanted(self) -> tuple[WantedQuota, ...]:
        state, by_entry = self._state, dict[QueueEntry, WantedQuota]()
        for entry, option in _short_of_quota(state):
            if entry not in by_entry and self._has_nodes.get((entry, option.shape), (0, False))[1]:
                workloads = len(entry.equivalents.members)
                if option.fleet_milli_gpus:
                    workloads = min(workloads, max(1, state.fleet.free_milli_gpus // option.fleet_milli_gpus))
                demand = (HeldQuota(entry.quota_queue.name, *what, amount) for what, amount in option.demand.items())
                by_entry[entry] = WantedQuota(tuple(demand), workloads)
        return tuple(by_entry.values())


def _shrink_to(state: State, quota_queue: QueueNode, what: FlavorResource, limit: int) -> None:
    """The lowest priority goes first, and then the run with the most extra pods."""
    accounts = {uid: each for uid, each in state.usage.shrinkable.get(quota_queue, {}).items() if what in each.extra}
    staying: list[tuple[str, list[int], int]] = []
    for uid in sorted(accounts, key=lambda uid: (accounts[uid].priority, -accounts[uid].extra[what], uid)):
        status = state.workloads[uid].status
        extra = {rank for each in status.assignments for rank, _ in extra_ranks(each)}
        staying.append((uid, sorted(extra - leaving_ranks(status)), accounts[uid].extra[what] // len(extra)))
    excess = sum(len(ranks) * per_pod for _, ranks, per_pod in staying) - limit
    for uid, ranks, per_pod in staying:
        if excess > 0 and ranks and per_pod:
            highest = ranks[-excess // per_pod :]
            excess -= len(highest) * per_pod
            shrinking.shrink(state, uid, highest, Shrinking(message="Work in another cluster needs their quota."))


def keep_to_limits(state: State) -> None:
    for each in () if state.brakes.evictions_paused else state.extra_limits:
        if quota_queue := state.tree.get(each.queue):
            _shrink_to(state, quota_queue, FlavorResource(each.flavor, each.resource), each.amount)
