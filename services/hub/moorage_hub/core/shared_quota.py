"""Keeps each queue within its quota across members, by telling every member what the others hold.

Two members that heard of the same free quota would both use it. So the hub sets quota aside for work that a member
may start at any moment: what has just been dispatched, and for a few seconds what waits there for quota.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from msgspec.structs import astuple

from moorage.model.federation import HeldQuota, WantedQuota
from moorage.model.fleet import PodSet
from moorage.model.sizes import at_minimum, extra_pods, is_elastic, pods_in
from moorage.model.value import count
from moorage.model.workload import WaitCause, Workload, WorkloadState
from moorage.store import quota
from moorage.store.catalog import Catalog
from moorage.store.queue_tree import FlavorResource, QueueNode
from moorage_hub.core.extra_limits import ExtraLimits, ExtraPods, Wanted

_SET_ASIDE_MS = 5_000
# How far down a queue's line to look for work that fits the free quota.
_DEPTH = 64

_Demand = dict[FlavorResource, int]


class _Held(NamedTuple):
    member: str
    quota_queue: QueueNode
    demand: _Demand
    # The part of that which pods above a minimum hold.
    extra: _Demand

    @property
    def firm(self) -> Counter[FlavorResource]:
        return Counter(self.demand) - Counter(self.extra)


def _held_by_attempt(workload: Workload, quota_queue: QueueNode) -> _Held:
    spec, status = workload.spec, workload.status
    held = _Held(status.cluster, quota_queue, {}, {})
    for pod_set, assignment in zip(spec.pod_sets, status.assignments, strict=False):
        pods, extra = pods_in(assignment), extra_pods(assignment)
        if not assignment.nodes:
            # A very large workload comes without its nodes.
            is_sized = status.size and (assignment.minimum or len(spec.pod_sets) == 1)
            pods = status.size - (spec.pods - pod_set.count) if is_sized else pod_set.count
            extra = max(0, pods - assignment.minimum) if assignment.minimum and is_elastic(spec) else 0
        footprint = pod_set.footprint()
        for resource, flavor in assignment.flavors.items():
            count(held.demand, FlavorResource(flavor, resource), pods * footprint.get(resource, 0))
            count(held.extra, FlavorResource(flavor, resource), extra * footprint.get(resource, 0))
    return held


def _demand_that_fits(pod_sets: tuple[PodSet, ...], quota_queue: QueueNode, catalog: Catalog) -> _Demand | None:
    """In the first flavors that have quota for it. Its member may choose others, and then says so."""
    demand: _Demand = {}
    for pod_set in pod_sets:
        footprint, selector = pod_set.footprint(), pod_set.node_selector
        for group in quota_queue.config.resource_groups:
            for each in group.flavors:
                labels = catalog.flavors[each.flavor].node_labels if each.flavor in catalog.flavors else {}
                keys = (FlavorResource(each.flavor, q.resource) for q in each.quotas if q.resource in footprint)
                more = {key: demand.get(key, 0) + pod_set.count * footprint[key.resource] for key in keys}
                suits = all(selector.get(key, value) == value for key, value in labels.items())
                if not more or (suits and not any(quota.shortages(quota_queue, more))):
                    demand |= more
                    break
            else:
                return None
    return demand


class SharedQuota:
    """Lives as long as one configuration does, and counts in that tree's usage."""

    def __init__(self, tree: Mapping[str, QueueNode], catalog: Catalog, workloads: Mapping[str, Workload]) -> None:
        self._tree, self._catalog, self._workloads = tree, catalog, workloads
        self._held: dict[str, _Held] = {}
        # By member: the keys in `_held` of the work that was submitted there.
        self._local_keys: dict[str, list[str]] = {}
        self._totals: dict[tuple[str, FlavorResource], int] = {}
        self._by_member: dict[str, dict[tuple[str, FlavorResource], int]] = {}
        self._extra: dict[ExtraPods, int] = {}
        # By member: the minimums that wait there for quota which extra pods hold. The limits follow from those.
        self._wanted: dict[str, tuple[WantedQuota, ...]] = {}
        self._limits: dict[str, tuple[HeldQuota, ...]] | None = None
        # Until when quota is set aside for each, soonest first.
        self._set_aside: dict[str, int] = {}
        # By quota queue: those that need quota set aside, and those that had it and did not start.
        self._waiting: dict[QueueNode, dict[str, None]] = {}
        self._passed: dict[QueueNode, dict[str, None]] = {}
        self._to_serve: set[QueueNode] = set()
        # The members in which work waits for quota, and which must therefore hear of each change.
        self.members_that_wait: dict[str, int] = {}

    def _quota_queue_of(self, workload: Workload) -> QueueNode | None:
        queue = self._tree.get(workload.status.quota_queue or workload.status.queue)
        return queue.quota_queue if queue and queue.quota_queue and queue.quota_queue.nominal else None

    def _count(self, held: _Held, sign: int) -> None:
        quota.use(held.quota_queue, held.demand, sign)
        self._limits = None
        for what, amount in held.extra.items():
            if what in held.quota_queue.quota:
                count(self._extra, ExtraPods(held.member, held.quota_queue, what), sign * amount)
        for what, amount in held.demand.items():
            for amounts in (self._totals, self._by_member.setdefault(held.member, {})):
                count(amounts, (held.quota_queue.name, what), sign * amount)

    def _hold(self, uid: str, held: _Held | None) -> None:
        before = self._held.pop(uid, None)
        if held:
            self._held[uid] = held
        if held == before:
            return
        if before:
            self._count(before, -1)
            root = before.quota_queue.path[-1]
            self._to_serve.update(each for each in self._waiting if each.path[-1] is root)
        if held:
            self._count(held, +1)

    def update(self, before: Workload | None, workload: Workload) -> None:
        uid, status, quota_queue = workload.spec.uid, workload.status, self._quota_queue_of(workload)
        for each, sign in ((before, -1), (workload, +1)):
            if each and _waits_for_quota(each):
                count(self.members_that_wait, each.status.cluster, sign)
        if before and (old := self._quota_queue_of(before)):
            self._waiting.get(old, {}).pop(uid, None)
            self._passed.get(old, {}).pop(uid, None)
            if before.status.state.holds_nodes and not status.state.holds_nodes:
                self._give_another_turn(old.path[-1])
        may_start = status.cluster and status.state is WorkloadState.PENDING and not status.wait
        wants = quota_queue and (may_start or _waits_for_quota(workload))
        if wants and uid in self._set_aside and self._held[uid][:2] == (status.cluster, quota_queue):
            return
        self._set_aside.pop(uid, None)
        given_up = status.state is WorkloadState.STOPPING and status.stop and status.stop.unreachable
        if quota_queue and status.cluster and status.state.holds_nodes and not given_up:
            self._hold(uid, _held_by_attempt(workload, quota_queue))
        else:
            self._hold(uid, None)
        if quota_queue and wants:
            self._waiting.setdefault(quota_queue, {})[uid] = None
            self._to_serve.add(quota_queue)

    def set_local(self, member: str, amounts: tuple[HeldQuota, ...]) -> bool:
        """Counts the work that was submitted to a member itself. Says whether it has grown past what was free."""
        local: dict[str, _Held] = {}
        for each in amounts:
            quota_queue, what = self._tree.get(each.queue), FlavorResource(each.flavor, each.resource)
            if quota_queue and what in quota_queue.nominal and each.amount > 0:
                held = local.setdefault(f"\0{member}\0{each.queue}", _Held(member, quota_queue, {}, {}))
                held.demand[what] = each.amount
                count(held.extra, what, each.extra)
        exceeded = False
        for key in dict.fromkeys((*self._local_keys.get(member, ()), *local)):
            before, after = self._held.get(key), local.get(key)
            if before and before != after:
                self._give_another_turn(before.quota_queue.path[-1])
            if after:
                growth = after.firm - before.firm if before else after.firm
                exceeded = exceeded or any(map(self._lasts, quota.shortages(after.quota_queue, growth)))
            self._hold(key, after)
        self._local_keys[member] = list(local)
        return exceeded

    def _lasts(self, shortage: quota.Shortage) -> bool:
        """Whether it would remain with every extra pod gone."""
        below = (each for each in self._extra if shortage.queue in each.quota_queue.path)
        return shortage.excess > sum(self._extra[each] for each in below if each.what == shortage.flavor_resource)

    def _give_another_turn(self, root: QueueNode) -> None:
        for quota_queue in [each for each in self._passed if each.path[-1] is root]:
            self._waiting.setdefault(quota_queue, {}).update(self._passed.pop(quota_queue))

    def _advance(self, now_ms: int) -> None:
        while self._set_aside and self._set_aside[uid := next(iter(self._set_aside))] <= now_ms:
            del self._set_aside[uid]
            self._passed.setdefault(self._held[uid].quota_queue, {})[uid] = None
            self._hold(uid, None)
        while self._to_serve:
            quota_queue = min(self._to_serve, key=lambda each: (each.share[0], each.name))
            self._to_serve.remove(quota_queue)
            waiting, misses = self._waiting[quota_queue], 0
            while uids := list(islice(waiting, misses, _DEPTH)):
                for uid in uids:
                    workload = self._workloads[uid]
                    least = at_minimum(workload.spec.pod_sets)
                    if (demand := _demand_that_fits(least, quota_queue, self._catalog)) is None:
                        misses += 1
                        continue
                    del waiting[uid]
                    self._set_aside[uid] = now_ms + _SET_ASIDE_MS
                    self._hold(uid, _Held(workload.status.cluster, quota_queue, demand, {}))

    def elsewhere(self, member: str, now_ms: int) -> tuple[HeldQuota, ...]:
        self._advance(now_ms)
        own = self._by_member.get(member, {})
        extra: dict[tuple[str, FlavorResource], int] = {}
        for each, amount in self._extra.items():
            count(extra, (each.quota_queue.name, each.what), 0 if each.member == member else amount)
        amounts = ((key, total - own.get(key, 0)) for key, total in self._totals.items())
        held = (
            HeldQuota(name, *what, amount, extra.get((name, what), 0)) for (name, what), amount in amounts if amount
        )
        return tuple(sorted(held, key=astuple))

    def set_wanted(self, member: str, wanted: tuple[WantedQuota, ...]) -> None:
        if wanted != self._wanted.get(member):
            self._wanted[member], self._limits = wanted, None

    def _all_wanted(self) -> Iterator[Wanted]:
        for member, wanted in self._wanted.items():
            for each in wanted:
                quota_queue = self._tree.get(each.demand[0].queue) if each.demand else None
                demand = {FlavorResource(part.flavor, part.resource): part.amount for part in each.demand}
                if quota_queue and demand.keys() <= quota_queue.nominal.keys():
                    yield Wanted(member, quota_queue, demand, each.workloads)

    def extra_limits(self, member: str) -> tuple[HeldQuota, ...]:
        if not (self._extra or any(self._wanted.values())):
            return ()
        if self._limits is None:
            waiting = (self._held[uid] for uid in self._set_aside if _waits_for_quota(self._workloads[uid]))
            set_aside = [(each.quota_queue, each.demand) for each in waiting]
            self._limits = ExtraLimits(self._extra).by_member(self._wanted, self._all_wanted(), set_aside)
        return self._limits.get(member, ())

    def wake_at_ms(self) -> int | None:
        return next(iter(self._set_aside.values()), None) if self.members_that_wait else None


def _waits_for_quota(workload: Workload) -> bool:
    status = workload.status
    waits = status.state is WorkloadState.PENDING and status.wait and status.wait.cause is WaitCause.OVER_QUOTA
    return bool(status.cluster and waits)
