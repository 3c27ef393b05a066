"""Whom a waiting workload may evict, in which tier and within which bounds. Placement then picks the cheapest."""

from collections.abc import Hashable, Iterator
from itertools import pairwise
from math import ceil, floor, inf
from typing import NamedTuple

from moorage.model.config import Reach, ShareRule, Sharing
from moorage.model.fleet import GPU
from moorage.model.placement import Cap, GangRequest, Need, VictimRule, VictimSet
from moorage.model.value import replace
from moorage.store.queue_tree import Branch, Slot
from moorage_admission.core.accounting import quota
from moorage_admission.core.accounting.accounts import LEAVING, charge_key, crowd_group, direct_group, ticket_for
from moorage_admission.core.accounting.quota import Shortage
from moorage_admission.core.planning.exclusions import shortages_for
from moorage_admission.core.queue.backlog import Lane
from moorage_admission.core.queue.flavors import Option
from moorage_admission.core.state.state import State

_EPSILON = 1e-9


class Prey(NamedTuple):
    """Workloads that may be evicted. They sort by tier: other queues before one's own, then by priority."""

    own: bool
    priority: int
    group: str
    holder: Branch
    held: dict[Slot, int]


class Way:
    """One set of rights under which a lane could make room."""

    def __init__(
        self, key: Hashable, holder: Branch, option: Option, own: list[Prey], shortages: list[Shortage]
    ) -> None:
        self.key = key
        self.holder, self.option = holder, option
        self.prey = own.copy()
        self.caps: list[Cap] = []
        self.shortages = shortages
        # It must end up within its own quota.
        self.modest = False
        self.why = "which has a higher priority"

    def _frees(self, branch: Branch, slot: Slot) -> int:
        """No fewer than the victims could free there."""
        leaving = branch.used.get(slot, 0) - branch.staying.get(slot, 0)
        return leaving + sum(prey.held.get(slot, 0) for prey in self.prey if branch in prey.holder.path)

    def _above_own_quota(self) -> Iterator[tuple[Slot, int]]:
        for slot, amount in self.option.demand.items():
            if (excess := self.holder.used.get(slot, 0) + amount - self.holder.quota[slot]) > 0:
                yield slot, excess

    @property
    def borrows(self) -> bool:
        """Whether it borrows even with its own victims gone."""
        return any(excess > self._frees(self.holder, slot) for slot, excess in self._above_own_quota())

    @property
    def could_work(self) -> bool:
        return bool(self.prey) and all(each.excess <= self._frees(each.branch, each.slot) for each in self.shortages)

    def _victim_set(self, branch: Branch, slot: Slot, reaching: dict[Branch, int], limit: int = 0) -> VictimSet:
        """What a child frees counts for its parent only down to the child's private quota."""
        if branch.all_lent:
            return VictimSet((branch.name,), (), limit)
        spills = ((c, c.used.get(slot, 0) + reaching.get(c, 0) - c.private.get(slot, 0)) for c in branch.children)
        subsets = tuple(self._victim_set(child, slot, reaching, spill) for child, spill in spills if spill > 0)
        return VictimSet((direct_group(branch),), subsets, limit)

    def request(self) -> GangRequest:
        wanted = [(each.branch, each.slot, each.excess) for each in self.shortages]
        wanted += [(self.holder, slot, excess) for slot, excess in self._above_own_quota() if self.modest]
        needs = (
            Need(
                charge_key(slot),
                excess,
                self._victim_set(branch, slot, dict(quota.reaching(self.holder, slot, self.option.demand[slot]))),
            )
            for branch, slot, excess in wanted
        )
        tiers = {tier: number for number, tier in enumerate(sorted({prey[:2] for prey in self.prey}), 1)}
        rules = (VictimRule(LEAVING), *(VictimRule(prey.group, tiers[prey[:2]]) for prey in self.prey))
        return replace(self.option.gang, victims=rules, needs=tuple(needs), caps=tuple(self.caps))


class _Rights:
    def __init__(self, state: State, lane: Lane, option: Option) -> None:
        self._state, self._lane, self._option = state, lane, option
        self._holder = lane.holder
        self._policy = lane.holder.queue.preemption
        self._priority = -lane.bucket.tickets[0].minus_priority
        self._flavors = {slot.flavor for slot in option.demand} or {""}
        self._shortages = shortages_for(state, lane, option)[0]
        contested = dict.fromkeys(each.slot for each in self._shortages) or option.demand
        self._contested = sorted(contested, key=lambda slot: slot.resource != GPU)

    def _own(self) -> list[Prey]:
        holder, ticket, prey = self._holder, self._lane.bucket.tickets[0], []
        for (priority, flavor), crowd in holder.crowds.items() if self._policy.within else ():
            if flavor in self._flavors and priority < self._priority:
                prey.append(Prey(True, priority, crowd_group(holder, priority, flavor), holder, crowd.held))
            elif flavor in self._flavors and priority == self._priority and self._policy.within is Reach.LOWER_OR_NEWER:
                newer = (uid for uid in crowd.members if ticket_for(self._state.workloads[uid], priority) > ticket)
                prey += (Prey(True, priority, uid, holder, self._state.accounts[uid].held) for uid in newer)
        return prey

    def _hunt_own_work(self, way: Way, holder: Branch, below: float) -> None:
        """Work that a queue runs itself, as far as it is above that queue's nominal quota."""
        crowds = [(key, crowd) for key, crowd in holder.crowds.items() if key[1] in self._flavors]
        for slot in self._contested if crowds else ():
            over = sum(crowd.held.get(slot, 0) for _, crowd in crowds) - holder.nominal.get(slot, 0)
            if over > 0:
                prey = [
                    Prey(False, key[0], crowd_group(holder, *key), holder, c.held)
                    for key, c in crowds
                    if key[0] < below
                ]
                if prey and holder.nominal.get(slot):
                    way.caps.append(
                        Cap(charge_key(slot), over, (direct_group(holder),), True, f"the quota of {holder.name}")
                    )
                way.prey += prey
                return

    def _hunt(self, way: Way, branch: Branch, below: float) -> None:
        """Priorities below a limit, in the part of a subtree that borrows at every level."""
        slot = next((s for s in self._contested if branch.staying.get(s, 0) > branch.quota.get(s, 0)), None)
        if slot is None or min(branch.priorities, default=inf) >= below:
            return
        self._hunt_own_work(way, branch, below)
        for child in branch.borrowers:
            self._hunt(way, child, below)
        if branch.borrowers and branch.quota.get(slot):
            over = branch.staying[slot] - branch.quota[slot]
            way.caps.append(Cap(charge_key(slot), over, (branch.name,), True, f"the quota of {branch.name}"))

    def _fair_cap(self, rival: Branch, mine: float, rule: ShareRule) -> Cap | None:
        """How much the rival can lose before the rule stops holding."""
        borrowed = quota.borrowed(rival)
        for slot in self._contested:
            keeps = mine * rival.weight * rival.lendable.get(slot.resource, 0) if rival.weight else 1e-3
            spare = borrowed.get(slot.resource, 0) - keeps
            at_most = floor(spare + _EPSILON) if rule is ShareRule.FINAL else ceil(spare - _EPSILON)
            if at_most > 0 and rival.staying.get(slot, 0) > rival.quota.get(slot, 0):
                name = f"the fair share of {rival.name}"
                return Cap(charge_key(slot), at_most, (rival.name,), rule is ShareRule.INITIAL, name)
        return None

    def _share_with(self, mine: Branch) -> float:
        reaching = (
            (slot, amount)
            for slot, asked in self._option.demand.items()
            for branch, amount in quota.reaching(self._holder, slot, asked, staying=True)
            if branch is mine
        )
        return quota.share(mine, dict(reaching))

    def _hunt_by_share(self, way: Way, mine: Branch, above: Branch, below: float, rule: ShareRule) -> None:
        share = self._share_with(mine)
        for rival in above.borrowers if share < quota.top_share(above) else ():
            if rival is not mine and rival.share[0] > share and (cap := self._fair_cap(rival, share, rule)):
                before = len(way.prey)
                self._hunt(way, rival, below)
                if len(way.prey) > before:
                    way.caps.append(cap)
                    way.why = "which has a lower share"

    def _hunt_around(self, way: Way, rule: ShareRule) -> None:
        """Level by level: reclaim where its side is within quota, and otherwise by share or by priority."""
        policy = self._policy
        below = inf if policy.reclaim is Reach.ANY else self._priority
        most = policy.max_borrowing_victim
        below_borrowing = min(self._priority, inf if most is None else most + 1) if policy.while_borrowing else -inf
        within_quota_from = 0 if way.modest else quota.height(self._holder, self._option.demand)
        for step, (mine, above) in enumerate(pairwise(self._holder.path)):
            entitled = step >= within_quota_from
            if above.sharing is Sharing.DOMINANT_SHARE and not entitled:
                if min(above.priorities, default=inf) < below:
                    self._hunt_by_share(way, mine, above, below, rule)
                continue
            limit, before = below if entitled else below_borrowing, len(way.prey)
            if min(above.priorities, default=inf) < limit:
                self._hunt_own_work(way, above, limit)
                for rival in above.borrowers:
                    if rival is not mine:
                        self._hunt(way, rival, limit)
            if entitled and len(way.prey) > before:
                way.why = "which takes back quota that was lent"

    def _rules(self) -> tuple[ShareRule, ...]:
        if not any(above.sharing is Sharing.DOMINANT_SHARE for above in self._holder.path[1:]):
            return (ShareRule.UNSPECIFIED,)
        rules = self._state.catalog.settings.share_rules or (ShareRule.FINAL, ShareRule.INITIAL)
        # Evicting by the initial share can leave the victim's side the poorer. If victims could do the same in
        # return, two queues would evict each other for ever.
        return (ShareRule.FINAL,) if self._lane.bucket.evicted_before else rules

    def ways(self) -> Iterator[Way]:
        holder, option, own = self._holder, self._option, self._own()

        def way(key: Hashable) -> Way:
            return Way((option.fenced_shape, key), holder, option, own, self._shortages)

        if not (self._policy.reclaim and holder.parent):
            yield way("own")
            return
        under = all(holder.staying.get(slot, 0) < holder.quota[slot] for slot in self._contested)
        if own and under and quota.height(holder, option.demand):
            modest = way("modest")
            modest.modest = True
            if not modest.borrows:
                self._hunt_around(modest, ShareRule.UNSPECIFIED)
                if len(modest.prey) > len(own):
                    yield modest
        seen: list[Cap] | None = None
        for rule in self._rules():
            ordinary = way(rule)
            self._hunt_around(ordinary, rule)
            if ordinary.caps != seen:
                seen = ordinary.caps
                yield ordinary


def _has_any_right(lane: Lane, option: Option) -> bool:
    """A quick test that spares most lanes the search. False means that there is nobody whom it may evict."""
    holder, priority = lane.holder, -lane.bucket.tickets[0].minus_priority
    policy = holder.queue.preemption
    if policy.within and min(holder.priorities, default=inf) < priority + (policy.within is Reach.LOWER_OR_NEWER):
        return True
    if not (policy.reclaim and holder.parent):
        return False
    by_share = bool(holder.outer)
    return by_share or policy.while_borrowing or quota.height(holder, option.demand) < len(holder.path) - 1


def ways_for(state: State, lane: Lane, option: Option) -> Iterator[Way]:
    """The ways that quota alone does not rule out, in the order in which to try them."""
    if lane.holder.sliced or lane.bucket.on_trial or not lane.bucket.preempts:
        return
    reserved = state.reservations.by_uid.get(lane.bucket.tickets[0].uid)
    if reserved and reserved.lane is lane and reserved.is_due(state.now_ms) and not option.order:
        in_the_way = ((uid, state.accounts.get(uid)) for uid in sorted(reserved.in_the_way(state.fleet)))
        prey = [Prey(True, 0, uid, each.holder, each.held) for uid, each in in_the_way if each]
        promised = Way(
            (option.fenced_shape, "promise"),
            lane.holder,
            option,
            prey,
            list(quota.shortages(lane.holder, option.demand)),
        )
        promised.why = "which was promised its nodes"
        if promised.could_work:
            yield promised
    # With a route, it could evict in one queue in order to borrow, lose the loan to its victim from another queue,
    # and do the same there, for ever.
    modest = lane.bucket.evicted_before and len(lane.bucket.lanes) > 1
    for way in _Rights(state, lane, option).ways() if _has_any_right(lane, option) else ():
        way.modest = way.modest or modest
        if way.could_work and not (modest and way.borrows):
            yield way
