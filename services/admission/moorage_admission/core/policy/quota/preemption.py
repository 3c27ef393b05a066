"""Whom a waiting workload may evict, in which tier and within which bounds. Placement then picks the cheapest."""

from collections.abc import Container, Hashable, Iterator
from itertools import pairwise
from math import ceil, floor, inf
from typing import NamedTuple

from moorage.model.config import Reach, ShareRule, Sharing
from moorage.model.placement import Cap, GangRequest, Need, VictimRule, VictimSet
from moorage.model.value import replace
from moorage.store import quota
from moorage.store.queue_tree import FlavorResource, QueueNode
from moorage.store.quota import Shortage
from moorage_admission.core.accounting.accounts import (
    LEAVING,
    charge_key,
    direct_group,
    movable_group,
    no_accelerated_victims,
    order_key_for,
    priority_group_name,
)
from moorage_admission.core.planning.exclusions import short_beside_promises, shortages_for
from moorage_admission.core.policy.quota.making_way import scatterers, stranders
from moorage_admission.core.queue.backlog import QueueEntry
from moorage_admission.core.queue.flavors import FlavorOption
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads.migration import TIME_LIMIT_MS

_EPSILON = 1e-9
_BELOW_EVERY_PRIORITY, _ABOVE_EVERY_PRIORITY = -(2**63), 2**63


class VictimGroup(NamedTuple):
    """Workloads that may be evicted."""

    own: bool
    priority: int
    group: str
    quota_queue: QueueNode
    held: dict[FlavorResource, int]

    @property
    def tier_order(self) -> tuple[bool, int]:
        """Other queues' work goes before one's own, and then the lowest priority."""
        return self.own, self.priority


class PreemptionStrategy:
    """One set of victim rules under which a queue entry could make room."""

    def __init__(
        self, key: Hashable, queue: QueueNode, option: FlavorOption, own: list[VictimGroup], shortages: list[Shortage]
    ) -> None:
        self.key = option.shape_with_exclusions, key
        self.quota_queue, self.option, self.shortages = queue, option, shortages
        self.victims = own.copy()
        self.caps: list[Cap] = []
        # It must end up within its own quota.
        self.within_own_quota = False
        # Its victims start again elsewhere.
        self.moves = False
        self.why = "which has a higher priority"

    def _frees(self, queue: QueueNode, wanted: FlavorResource) -> int:
        """No fewer than the victims could free there."""
        leaving = queue.usage.used.get(wanted, 0) - queue.usage.staying.get(wanted, 0)
        leaving = max(0, leaving - queue.usage.extra_elsewhere.get(wanted, 0))
        return leaving + sum(each.held.get(wanted, 0) for each in self.victims if queue in each.quota_queue.path)

    @property
    def borrows(self) -> bool:
        """Whether it borrows even with its own victims gone."""
        return any(
            excess > self._frees(self.quota_queue, wanted)
            for wanted, excess in quota.above_own_quota(self.quota_queue, self.option.demand)
        )

    @property
    def could_work(self) -> bool:
        return bool(self.victims) and self.frees_enough

    @property
    def frees_enough(self) -> bool:
        return all(each.excess <= self._frees(each.queue, each.flavor_resource) for each in self.shortages)

    def _victim_set(
        self, queue: QueueNode, wanted: FlavorResource, added: dict[QueueNode, int], limit: int = 0
    ) -> VictimSet:
        """What a child frees counts for its parent only down to the child's private quota."""
        if queue.all_lent:
            return VictimSet((queue.name,), (), limit)
        subsets = []
        for child in queue.children:
            beyond_private = child.usage.used.get(wanted, 0) + added.get(child, 0) - child.private.get(wanted, 0)
            if beyond_private > 0:
                subsets.append(self._victim_set(child, wanted, added, beyond_private))
        return VictimSet((direct_group(queue),), tuple(subsets), limit)

    def _need(self, queue: QueueNode, wanted: FlavorResource, excess: int) -> Need:
        added = dict(quota.reaching(self.quota_queue, wanted, self.option.demand[wanted]))
        return Need(charge_key(wanted), excess, self._victim_set(queue, wanted, added))

    def request(self) -> GangRequest:
        needs = [self._need(each.queue, each.flavor_resource, each.excess) for each in self.shortages]
        if self.within_own_quota:
            needs += [
                self._need(self.quota_queue, wanted, excess)
                for wanted, excess in quota.above_own_quota(self.quota_queue, self.option.demand)
            ]
        tiers = {order: tier for tier, order in enumerate(sorted({each.tier_order for each in self.victims}), 1)}
        rules = (VictimRule(LEAVING), *(VictimRule(each.group, tiers[each.tier_order]) for each in self.victims))
        others = tuple([each.group for each in self.victims if each.quota_queue is not self.quota_queue])
        spared = [no_accelerated_victims(others)] if others and not self.option.milli_gpus else []
        request = replace(self.option.gang, victims=rules, needs=tuple(needs), caps=(*self.caps, *spared))
        if self.moves:
            return replace(request, victims=rules[1:], defragment=True, time_limit_ms=TIME_LIMIT_MS)
        return request


def _quota_cap(queue: QueueNode, group: str, wanted: FlavorResource, borrowed: int) -> Cap:
    """Victims may take a queue down to its quota, and only the last of them below it."""
    return Cap(charge_key(wanted), borrowed, (group,), True, f"the quota of {queue.name}")


class _VictimPolicy:
    """Applies a queue's preemption settings to the tree. `below` is always a bound on the victims' priority."""

    def __init__(self, state: State, entry: QueueEntry, option: FlavorOption) -> None:
        self._state, self._entry, self._option = state, entry, option
        self._quota_queue = entry.quota_queue
        self._policy = entry.quota_queue.config.preemption
        self._may_reclaim = bool(self._policy.reclaim and entry.quota_queue.parent)
        self._priority = -entry.first.minus_priority
        self._flavors = {each.flavor for each in option.demand} or {""}
        self._shortages, _ = shortages_for(state, entry, option)
        # What it is short of, or else all that it asks for, with accelerators first.
        contested = dict.fromkeys(each.flavor_resource for each in self._shortages) or option.demand
        self._contested = sorted(contested, key=lambda each: not state.catalog.accelerators.worth(each.resource))

    def _own(self) -> list[VictimGroup]:
        """Under budgets, it is their rules that say who may go inside the quota queue."""
        state, queue, victims = self._state, self._quota_queue, []
        within = self._policy.within and not queue.has_budgets
        for (priority, flavor), group in queue.usage.priority_groups.items() if within else ():
            if flavor in self._flavors and priority < self._priority:
                name = priority_group_name(queue, priority, flavor)
                victims.append(VictimGroup(True, priority, name, queue, group.held))
            elif flavor in self._flavors and priority == self._priority and self._policy.within is Reach.LOWER_OR_NEWER:
                for uid in group.members:
                    if order_key_for(state.workloads[uid], priority) > self._entry.first:
                        victims.append(VictimGroup(True, priority, uid, queue, state.usage.accounts[uid].held))
        return victims

    def _add_own_work(self, strategy: PreemptionStrategy, queue: QueueNode, below: float) -> None:
        """Work that a queue runs itself, as far as it is above that queue's nominal quota."""
        groups = [
            (priority, flavor, group.held)
            for (priority, flavor), group in queue.usage.priority_groups.items()
            if flavor in self._flavors
        ]
        for wanted in self._contested if groups else ():
            in_use = sum(held.get(wanted, 0) for _, _, held in groups) + queue.usage.elsewhere.get(wanted, 0)
            borrowed = in_use - queue.nominal.get(wanted, 0)
            if borrowed > 0:
                victims = [
                    VictimGroup(False, priority, priority_group_name(queue, priority, flavor), queue, held)
                    for priority, flavor, held in groups
                    if priority < below
                ]
                if victims and queue.nominal.get(wanted):
                    strategy.caps.append(_quota_cap(queue, direct_group(queue), wanted, borrowed))
                strategy.victims += victims
                return

    def _add_borrowers(self, strategy: PreemptionStrategy, queue: QueueNode, below: float) -> None:
        """The work in that part of a subtree which borrows at every level."""
        usage = queue.usage
        wanted = next((each for each in self._contested if usage.staying.get(each, 0) > queue.quota.get(each, 0)), None)
        if wanted is None or min(usage.priorities, default=inf) >= below:
            return
        self._add_own_work(strategy, queue, below)
        for child in usage.borrowers:
            self._add_borrowers(strategy, child, below)
        if usage.borrowers and queue.quota.get(wanted):
            strategy.caps.append(_quota_cap(queue, queue.name, wanted, usage.staying[wanted] - queue.quota[wanted]))

    def _fair_cap(self, rival: QueueNode, mine: float, rule: ShareRule) -> Cap | None:
        """How much the rival can lose before the rule stops holding."""
        borrowed = quota.borrowed(rival)
        for flavor_resource in self._contested:
            keeps = mine * rival.weight * rival.lendable.get(flavor_resource.resource, 0) if rival.weight else 1e-3
            spare = borrowed.get(flavor_resource.resource, 0) - keeps
            at_most = floor(spare + _EPSILON) if rule is ShareRule.FINAL else ceil(spare - _EPSILON)
            if at_most > 0 and rival.usage.staying.get(flavor_resource, 0) > rival.quota.get(flavor_resource, 0):
                name = f"the fair share of {rival.name}"
                return Cap(charge_key(flavor_resource), at_most, (rival.name,), rule is ShareRule.INITIAL, name)
        return None

    def _share_with(self, mine: QueueNode) -> float:
        reaching = (
            (flavor_resource, amount)
            for flavor_resource, asked in self._option.demand.items()
            for queue, amount in quota.reaching(self._quota_queue, flavor_resource, asked, staying=True)
            if queue is mine
        )
        return quota.share(mine, dict(reaching))

    def _add_by_share(
        self, strategy: PreemptionStrategy, mine: QueueNode, above: QueueNode, below: float, rule: ShareRule
    ) -> None:
        share = self._share_with(mine)
        for rival in above.usage.borrowers if share < quota.top_share(above) else ():
            if rival is not mine and rival.share[0] > share and (cap := self._fair_cap(rival, share, rule)):
                before = len(strategy.victims)
                self._add_borrowers(strategy, rival, below)
                if len(strategy.victims) > before:
                    strategy.caps.append(cap)
                    strategy.why = "which has a lower share"

    def _add_other_queues(self, strategy: PreemptionStrategy, rule: ShareRule, but: Container[QueueNode] = ()) -> None:
        """Level by level: reclaim where its side is within quota, and otherwise by share or by priority."""
        policy = self._policy
        below = inf if policy.reclaim is Reach.ANY else self._priority
        most = policy.max_borrowing_victim
        below_borrowing = min(self._priority, inf if most is None else most + 1) if policy.while_borrowing else -inf
        within_quota_from = 0 if strategy.within_own_quota else self._entry.height(self._option)
        for step, (mine, above) in enumerate(pairwise(self._quota_queue.path)):
            entitled = step >= within_quota_from
            if above.sharing is Sharing.DOMINANT_SHARE and not entitled:
                if min(above.usage.priorities, default=inf) < below:
                    self._add_by_share(strategy, mine, above, below, rule)
                continue
            limit, before = below if entitled else below_borrowing, len(strategy.victims)
            if min(above.usage.priorities, default=inf) < limit:
                self._add_own_work(strategy, above, limit)
                for rival in above.usage.borrowers:
                    if rival is not mine and rival not in but:
                        self._add_borrowers(strategy, rival, limit)
            if entitled and len(strategy.victims) > before:
                strategy.why = "which takes back quota that was lent"

    def _rules(self) -> tuple[ShareRule, ...]:
        if not any(above.sharing is Sharing.DOMINANT_SHARE for above in self._quota_queue.path[1:]):
            return (ShareRule.UNSPECIFIED,)
        rules = self._state.catalog.settings.share_rules or (ShareRule.FINAL, ShareRule.INITIAL)
        # Evicting by the initial share can leave the victim's side the poorer. If victims could do the same in
        # return, two queues would evict each other for ever.
        return (ShareRule.FINAL,) if self._entry.equivalents.evicted_before else rules

    def _strategy(self, key: Hashable, own: list[VictimGroup]) -> PreemptionStrategy:
        strategy = PreemptionStrategy(key, self._quota_queue, self._option, own, self._shortages)
        for owner, cap in stranders(self._state, self._entry, self._option):
            group = owner.stranding_group
            strategy.victims.append(VictimGroup(False, _BELOW_EVERY_PRIORITY, group, owner.queue, {}))
            strategy.caps += [cap] if cap else []
            strategy.why = strategy.why if own else "which needs the GPUs that it leaves unusable"
        return strategy

    def reclaiming(self, own: list[VictimGroup]) -> PreemptionStrategy | None:
        """By evicting some of its own work it could fit its quota, and would then have the right to reclaim."""
        quota_queue = self._quota_queue
        if own and self._entry.equivalents.often_evicted:
            # Its own victims could start again by borrowing, and so have it reclaimed in their place for ever.
            return None
        if not all(quota_queue.usage.staying.get(each, 0) < quota_queue.quota[each] for each in self._contested):
            return None
        if not quota_queue.has_budgets and self._entry.borrows_unusable_gpus(self._option):
            return None
        strategy = self._strategy("within own quota", own)
        strategy.within_own_quota, before = True, len(strategy.victims)
        self._add_other_queues(strategy, ShareRule.UNSPECIFIED)
        return strategy if len(strategy.victims) > before else None

    def strategies(self) -> Iterator[PreemptionStrategy]:
        own = self._own()
        yield from self._in_cohort(own) if self._may_reclaim else (self._strategy("own", own),)
        if self._state.usage.unusable.has_scattered_pods and (last_resort := self._against_scattered_pods(own)):
            yield last_resort
        if self._may_reclaim and (moving := self._moving_budgeted_runs()):
            yield moving

    def _moving_budgeted_runs(self) -> PreemptionStrategy | None:
        """For a gang with quota of its own and GPUs enough, in the wrong places. Budgeted runs expect to be moved."""
        state, entry, option = self._state, self._entry, self._option
        has_gpus = option.needs_several_devices and 0 < option.fleet_milli_gpus <= state.fleet.free_milli_gpus
        if not has_gpus or option.order or self._shortages or self._quota_queue.has_budgets or entry.borrows(option):
            return None
        strategy = PreemptionStrategy("moves", self._quota_queue, option, [], [])
        strategy.moves, strategy.why = True, "which needs whole nodes"
        for pool in (each for each in state.queues_with_budgets if each.path[-1] is self._quota_queue.path[-1]):
            strategy.victims += (
                VictimGroup(False, funded, movable_group(pool, funded), pool, {}) for funded in (False, True)
            )
        return strategy if strategy.victims else None

    def _in_cohort(self, own: list[VictimGroup]) -> Iterator[PreemptionStrategy]:
        reclaiming = self.reclaiming(own) if own and self._entry.height(self._option) else None
        if reclaiming and not reclaiming.borrows:
            yield reclaiming
        seen: list[Cap] | None = None
        for rule in self._rules():
            ordinary = self._strategy(rule, own)
            self._add_other_queues(ordinary, rule)
            if ordinary.caps != seen:
                seen = ordinary.caps
                yield ordinary

    def _against_scattered_pods(self, own: list[VictimGroup]) -> PreemptionStrategy | None:
        if not (found := scatterers(self._state, self._entry, self._option)):
            return None
        strategy = self._strategy("scattered pods", own)
        if self._may_reclaim:
            # The caps on what their queues borrow would count the scattered runs too.
            scattering = {queue for each in found for queue in each.queue.path}
            self._add_other_queues(strategy, ShareRule.FINAL, but=scattering)
        for owner in found:
            at_most = owner.queue.usage.staying
            strategy.victims.append(
                VictimGroup(False, _ABOVE_EVERY_PRIORITY, owner.scattered_group, owner.queue, at_most)
            )
        strategy.why = "which needs whole nodes, and its queue had scattered pods over more than its quota covers"
        return strategy


def may_preempt(state: State, quota_queue: QueueNode) -> bool:
    """Whether any of its work could evict when its turn comes in queue order."""
    policy = quota_queue.config.preemption
    if state.usage.has_had_extra_pods:
        return True
    if quota_queue.has_budgets:
        return bool((policy.reclaim and quota_queue.parent) or state.usage.unusable.some_runs_make_way)
    return bool(policy.within or policy.reclaim or state.usage.unusable.some_runs_make_way)


def reclaim_beside_own_victims(state: State, entry: QueueEntry, option: FlavorOption) -> PreemptionStrategy | None:
    """For a quota queue with budgets, whose own victims those choose: the borrowers of its quota."""
    quota_queue = entry.quota_queue
    may_reclaim = quota_queue.config.preemption.reclaim and quota_queue.parent and option.demand
    return _VictimPolicy(state, entry, option).reclaiming([]) if may_reclaim else None


def request_apart_from_quota(state: State, entry: QueueEntry, option: FlavorOption) -> GangRequest:
    """The gang with the victims that it may evict for their nodes."""
    strategies = _VictimPolicy(state, entry, option).strategies() if entry.equivalents.preempts else ()
    return next(
        (replace(each.request(), needs=()) for each in strategies if each.victims and not each.moves), option.gang
    )


def _has_any_right(entry: QueueEntry, option: FlavorOption) -> bool:
    """A quick test that spares most entries the search. False means that it may evict nobody."""
    quota_queue, priority = entry.quota_queue, -entry.first.minus_priority
    policy = quota_queue.config.preemption
    below = priority + 1 if policy.within is Reach.LOWER_OR_NEWER else priority
    if policy.within and not quota_queue.has_budgets and min(quota_queue.usage.priorities, default=inf) < below:
        return True
    if not (policy.reclaim and quota_queue.parent):
        return False
    by_share = bool(quota_queue.cohort_order)
    return by_share or policy.while_borrowing or entry.height(option) < len(quota_queue.path) - 1


def preemption_strategies(state: State, entry: QueueEntry, option: FlavorOption) -> Iterator[PreemptionStrategy]:
    """The strategies that quota alone does not rule out, in the order in which to try them."""
    if entry.equivalents.on_trial or not option.may_evict:
        return
    if state.usage.shrinkable:
        # Every request that may evict may also shrink, so this one names nobody.
        shrinking = PreemptionStrategy("shrink", entry.quota_queue, option, [], shortages_for(state, entry, option)[0])
        if shrinking.frees_enough:
            yield shrinking
    if entry.equivalents.preempts:
        yield from _evicting_strategies(state, entry, option)


def _evicting_strategies(state: State, entry: QueueEntry, option: FlavorOption) -> Iterator[PreemptionStrategy]:
    reserved = state.reservations.by_uid.get(entry.first.uid)
    is_due = reserved and reserved.entry is entry and reserved.is_due(state.now_ms)
    if reserved and is_due and not (option.order or entry.quota_queue.has_budgets):
        in_the_way = ((uid, state.usage.accounts.get(uid)) for uid in sorted(reserved.in_the_way(state.fleet)))
        victims = [VictimGroup(True, 0, uid, each.quota_queue, each.held) for uid, each in in_the_way if each]
        beside_promises, _ = short_beside_promises(state, entry, option)
        shortages = [*quota.shortages(entry.quota_queue, option.demand), *beside_promises]
        promised = PreemptionStrategy("promise", entry.quota_queue, option, victims, shortages)
        promised.why = "which was promised its nodes"
        if promised.could_work:
            yield promised
    within_own_quota = not entry.equivalents.evicts_to_borrow
    has_right = state.usage.unusable.some_runs_make_way or _has_any_right(entry, option)
    for strategy in _VictimPolicy(state, entry, option).strategies() if has_right else ():
        strategy.within_own_quota = strategy.within_own_quota or within_own_quota
        if strategy.could_work and not (within_own_quota and strategy.borrows):
            yield strategy
