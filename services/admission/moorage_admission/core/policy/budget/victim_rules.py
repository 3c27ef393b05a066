"""Whom the head of a budgeted queue may evict, and how many GPUs that could free."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from math import inf
from operator import attrgetter

from moorage.model.config import Reach, Sharing
from moorage.model.placement import VictimRule
from moorage.store.queue_tree import Preemptibility, QueueNode
from moorage_admission.core.accounting.accounts import LEAVING, budget_group_name, order_key_for
from moorage_admission.core.policy.quota.making_way import stranders
from moorage_admission.core.queue.backlog import QueueEntry
from moorage_admission.core.queue.flavors import FlavorOption
from moorage_admission.core.state.state import State

UNFUNDED_TIER, FUNDED_TIER, LAST_RESORT_TIER = 1, 2, 3
# How far above a head's score, start charge included, a score must be to count as clearly above it.
MARGIN = 1.05


class ExcludedCapacity:
    """What lies on the nodes that a start may not use, and so does it no good."""

    def __init__(self, state: State, nodes: tuple[str, ...]) -> None:
        # A node is named once for each promise that it has.
        fleet, on = state.fleet, set(nodes)
        self.free_milli_gpus = sum([fleet.usable_milli_gpus(name) for name in on])
        self.milli_gpus: dict[tuple[QueueNode, Preemptibility], int] = {}
        self._rivals: dict[QueueNode, _Rivals] = {}
        self._scorings = -1
        for uid in {uid for name in on for uid in fleet.allocations_on.get(name, ())}:
            account, held = state.usage.accounts.get(uid), fleet.allocations[uid]
            if account and account.preemptibility:
                pairs = zip(held.pod_sets, held.ranks, strict=True)
                milli_gpus = sum(
                    fleet.accelerators.milli_gpus(each.requests)
                    * sum(map(on.__contains__, ranks.nodes[: each.min_count or None]))
                    for each, ranks in pairs
                )
                for queue in account.queue.path:
                    key = queue, account.preemptibility
                    self.milli_gpus[key] = self.milli_gpus.get(key, 0) + milli_gpus

    def evictable(self, queue: QueueNode, preemptibility: Preemptibility) -> int:
        """What a queue's runs hold on the other nodes."""
        held = queue.usage.milli_gpus_by_preemptibility.get(preemptibility, 0)
        return held - self.milli_gpus.get((queue, preemptibility), 0) if self.milli_gpus else held

    def rivals_under(self, state: State, parent: QueueNode) -> "_Rivals":
        if self._scorings != state.usage.scorings:
            self._rivals, self._scorings = {}, state.usage.scorings
        if parent not in self._rivals:
            self._rivals[parent] = _Rivals(parent, self)
        return self._rivals[parent]


class _ByScore:
    """Some children of one queue, highest score first, with running totals. So those above a score are a prefix."""

    def __init__(self, queues: list[QueueNode], funded: bool, excluded: ExcludedCapacity) -> None:
        now = Preemptibility.UNPROTECTED if funded else Preemptibility.UNFUNDED
        self._minus_scores = [-each.budget_score[0] for each in queues]
        self.rules = [
            VictimRule(budget_group_name(each, funded, False), FUNDED_TIER if funded else UNFUNDED_TIER)
            for each in queues
        ]
        self.milli_gpus_now = [0, *accumulate([excluded.evictable(each, now) for each in queues])]
        protected = [excluded.evictable(each, Preemptibility.PROTECTED) if funded else 0 for each in queues]
        self.milli_gpus_protected = [0, *accumulate(protected)]

    def count_above(self, score: float) -> int:
        return bisect_left(self._minus_scores, -score)


class _Rivals:
    def __init__(self, parent: QueueNode, excluded: ExcludedCapacity) -> None:
        running = (each for each in parent.children if each.usage.milli_gpus_by_preemptibility)
        queues = [each for each in running if each.quota_queue is parent.quota_queue]
        queues.sort(key=attrgetter("budget_score"), reverse=True)
        unfunded = [each for each in queues if Preemptibility.UNFUNDED in each.usage.milli_gpus_by_preemptibility]
        self.unfunded = _ByScore(unfunded, False, excluded)
        self.funded = _ByScore([each for each in queues if each.usage.funded_milli_gpus], True, excluded)


class VictimRules:
    """Victim rules, and no fewer than the GPUs that they could free: now, and once all protection has ended."""

    def __init__(self, state: State, quota_queue: QueueNode, excluded: ExcludedCapacity) -> None:
        self._state, self._excluded = state, excluded
        self.rules: list[VictimRule] = []
        self._may_shrink = False
        leaving = quota_queue.usage.milli_gpus_by_preemptibility.get(Preemptibility.LEAVING, 0)
        self.milli_gpus_now = self.milli_gpus_later = state.fleet.free_milli_gpus - excluded.free_milli_gpus + leaving

    def _count(self, queue: QueueNode, preemptibility: Preemptibility) -> None:
        milli_gpus = self._excluded.evictable(queue, preemptibility)
        self.milli_gpus_later += milli_gpus
        self.milli_gpus_now += 0 if preemptibility is Preemptibility.PROTECTED else milli_gpus

    def add_unfunded(self, queue: QueueNode, single: bool = False, direct: bool = False) -> None:
        if Preemptibility.UNFUNDED in queue.usage.milli_gpus_by_preemptibility:
            self._count(queue, Preemptibility.UNFUNDED)
            self.rules.append(VictimRule(budget_group_name(queue, False, single, direct), UNFUNDED_TIER))

    def add_funded(self, queue: QueueNode, single: bool = False, tier: int = FUNDED_TIER) -> None:
        if queue.usage.funded_milli_gpus:
            self._count(queue, Preemptibility.UNPROTECTED)
            self._count(queue, Preemptibility.PROTECTED)
            self.rules.append(VictimRule(budget_group_name(queue, True, single), tier))

    def add_above(self, score: float, queues: _ByScore) -> None:
        count = queues.count_above(score)
        self.rules += queues.rules[:count]
        self.milli_gpus_now += queues.milli_gpus_now[count]
        self.milli_gpus_later += queues.milli_gpus_now[count] + queues.milli_gpus_protected[count]

    def add_one(self, uid: str) -> None:
        if (account := self._state.usage.accounts.get(uid)) and not account.leaving:
            self.milli_gpus_now += account.milli_gpus
            self.milli_gpus_later += account.milli_gpus
            tier = UNFUNDED_TIER if account.preemptibility is Preemptibility.UNFUNDED else FUNDED_TIER
            self.rules.append(VictimRule(uid, tier))

    def add_group(self, group: str, most_milli_gpus: int) -> None:
        """Runs outside these budgets, or that make way whatever their score. They go first."""
        self.milli_gpus_now += most_milli_gpus
        self.milli_gpus_later += most_milli_gpus
        self.rules.append(VictimRule(group, UNFUNDED_TIER))

    def add_extra_pods(self) -> None:
        """The planner names them, for every request that may evict."""
        self._may_shrink = bool(self._state.usage.shrinkable)
        self.milli_gpus_now += self._state.usage.extra_milli_gpus
        self.milli_gpus_later += self._state.usage.extra_milli_gpus

    def victims(self) -> tuple[VictimRule, ...]:
        return (VictimRule(LEAVING), *self.rules) if self.rules or self._may_shrink else ()


def _levels(leaf: QueueNode) -> Iterator[tuple[QueueNode, QueueNode]]:
    """Each queue on the leaf's path that has a budget, with its parent."""
    return ((child, parent) for child, parent in pairwise(leaf.path) if parent.sharing is Sharing.BUDGET)


def _rivals(mine: QueueNode, parent: QueueNode, quota_queue: QueueNode) -> list[QueueNode]:
    """The siblings that run something and have a higher score."""
    running = [each for each in parent.children if each.usage.milli_gpus_by_preemptibility]
    return [each for each in running if each.budget_score[0] > mine.budget_score[0] and each.quota_queue is quota_queue]


def _outranked_in_own_queue(state: State, entry: QueueEntry) -> Iterator[str]:
    """The funded runs of its own queue that the preemption policy `within` lets it evict."""
    within, priority = entry.quota_queue.config.preemption.within, -entry.first.minus_priority
    for (theirs, _), group in entry.quota_queue.usage.priority_groups.items() if within else ():
        if theirs < priority or (theirs == priority and within is Reach.LOWER_OR_NEWER):
            for uid in group.members:
                account = state.usage.accounts[uid]
                if (
                    account.queue is entry.queue
                    and account.funded
                    and order_key_for(state.workloads[uid], theirs) > entry.first
                ):
                    yield uid


def of_head(state: State, entry: QueueEntry, option: FlavorOption, excluded: ExcludedCapacity) -> VictimRules:
    leaf, rules = entry.queue, VictimRules(state, entry.quota_queue, excluded)
    rules.add_extra_pods()
    older = bisect_right(leaf.usage.unfunded, entry.first)
    if leaf.usage.unfunded and not older:
        rules.add_unfunded(leaf, direct=True)
    for order_key in leaf.usage.unfunded[older:] if older else ():
        rules.add_one(order_key.uid)
    for uid in dict.fromkeys(_outranked_in_own_queue(state, entry)):
        rules.add_one(uid)
    for owner, cap in stranders(state, entry, option):
        if not cap:
            rules.add_group(owner.stranding_group, 0)
    start_charge = state.usage.windows.weighed(option.gpus_by_flavor) * leaf.run_terms.min_runtime_ms / 2
    for mine, parent in _levels(leaf):
        score = mine.budget_score[0]
        clearly_above = (score + start_charge / mine.fraction) * MARGIN if mine.fraction else inf
        if parent.usage.unfunded:
            rules.add_unfunded(parent, direct=True)
        rivals = excluded.rivals_under(state, parent)
        rules.add_above(score, rivals.unfunded)
        rules.add_above(max(score, clearly_above), rivals.funded)
    return rules


def in_turn(
    state: State, entry: QueueEntry, unsatisfied: Iterable[QueueNode], excluded: ExcludedCapacity
) -> VictimRules:
    """The runs of its own and of higher-scoring queues, and last of the queues that want more than their share."""
    leaf, rules = entry.queue, VictimRules(state, entry.quota_queue, excluded)
    rules.add_extra_pods()
    rules.add_unfunded(entry.quota_queue)
    for mine, parent in _levels(leaf):
        rules.add_above(mine.budget_score[0], excluded.rivals_under(state, parent).funded)
    for (priority, _), group in entry.quota_queue.usage.priority_groups.items():
        for uid in group.members if priority <= -entry.first.minus_priority else ():
            if state.usage.accounts[uid].queue is leaf:
                rules.add_one(uid)
    for queue in unsatisfied:
        if queue is not leaf:
            rules.add_funded(queue, tier=LAST_RESORT_TIER)
    return rules


def of_fast_lane(state: State, entry: QueueEntry, excluded: ExcludedCapacity) -> VictimRules:
    quota_queue, rules = entry.quota_queue, VictimRules(state, entry.quota_queue, excluded)
    rules.add_extra_pods()
    rules.add_unfunded(quota_queue, single=True)
    rules.add_funded(entry.queue, single=True)
    for mine, parent in _levels(entry.queue):
        for rival in _rivals(mine, parent, quota_queue):
            rules.add_funded(rival, single=True)
    if quota_queue.config.reserve_gpus and Preemptibility.UNFUNDED in quota_queue.usage.milli_gpus_by_preemptibility:
        # The reserve is there for the fast lane, so a wide run that fills it may be evicted, as a last resort.
        rules.rules.append(VictimRule(budget_group_name(quota_queue, False, False), LAST_RESORT_TIER))
    return rules
