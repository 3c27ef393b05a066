"""Decides whose extra pods give up quota: for minimums that wait in any member, and where growth passed a limit."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from moorage.model.federation import HeldQuota
from moorage.store import quota
from moorage.store.queue_tree import Demand, FlavorResource, QueueNode

# Of one class of waiting workloads, how many are made room for at a time.
_MOST_AT_ONCE = 256


class ExtraPods(NamedTuple):
    """Names what the extra pods of one queue hold in one member."""

    member: str
    quota_queue: QueueNode
    what: FlavorResource


class Wanted(NamedTuple):
    member: str
    quota_queue: QueueNode
    demand: Demand
    workloads: int


class ExtraLimits:
    """It plans in the tree's own usage, and `_restore` leaves that as it was."""

    def __init__(self, extra: Mapping[ExtraPods, int]) -> None:
        self._extra, self._left = extra, dict(extra)
        self._assumed: list[tuple[QueueNode, Demand, int]] = []
        self._wanted: dict[tuple[QueueNode, FlavorResource], None] = {}

    def _assume(self, quota_queue: QueueNode, demand: Demand, sign: int) -> None:
        quota.use(quota_queue, demand, sign)
        self._assumed.append((quota_queue, demand, sign))

    def _restore(self, steps: int) -> None:
        while len(self._assumed) > steps:
            quota_queue, demand, sign = self._assumed.pop()
            quota.use(quota_queue, demand, -sign)

    def _borrows_firmly(self, quota_queue: QueueNode, demand: Demand) -> bool:
        return any(
            excess > sum(amount for each, amount in self._left.items() if each[1:] == (quota_queue, what))
            for what, excess in quota.above_own_quota(quota_queue, demand)
        )

    def _make_room(self, member: str, quota_queue: QueueNode, demand: Demand) -> bool:
        """Borrowed quota goes first, and then that in the same member. A borrower leaves other queues their own."""

        def borrowed(each: ExtraPods) -> int:
            return each.quota_queue.usage.used.get(each.what, 0) - each.quota_queue.quota[each.what]

        takes_any = not self._borrows_firmly(quota_queue, demand)
        in_order = sorted(self._left, key=lambda each: (-borrowed(each), each.member != member, each.member))
        for each in in_order:
            shortages = quota.shortages(quota_queue, demand)
            eased = [s.excess for s in shortages if s.flavor_resource == each.what and s.queue in each.quota_queue.path]
            amount = min(self._left[each], max(eased, default=0))
            if not (takes_any or each.quota_queue is quota_queue):
                amount = min(amount, borrowed(each))
            if amount > 0:
                self._left[each] -= amount
                self._assume(each.quota_queue, {each.what: amount}, -1)
        return not any(quota.shortages(quota_queue, demand))

    def _serve(self, wanted: Wanted) -> None:
        for _ in range(min(wanted.workloads, _MOST_AT_ONCE)):
            left, steps = dict(self._left), len(self._assumed)
            if not self._make_room(wanted.member, wanted.quota_queue, wanted.demand):
                self._left = left
                self._restore(steps)
                return
            self._assume(wanted.quota_queue, wanted.demand, +1)
            self._wanted |= dict.fromkeys((wanted.quota_queue, what) for what in wanted.demand)

    def by_member(
        self, members: Iterable[str], wanted: Iterable[Wanted], set_aside: Iterable[tuple[QueueNode, Demand]]
    ) -> dict[str, tuple[HeldQuota, ...]]:
        """`set_aside` is counted in the usage already, and is among what is wanted."""
        for quota_queue, demand in set_aside:
            self._assume(quota_queue, demand, -1)
        for each in self._extra:
            if any(quota.shortages(each.quota_queue, {each.what: 0})):
                self._make_room("", each.quota_queue, {each.what: 0})
        for waiting in sorted(wanted, key=lambda each: (each.quota_queue.share[0], each.quota_queue.name, each.member)):
            self._serve(waiting)
        self._restore(0)
        lowered = [each[1:] for each, amount in self._left.items() if amount < self._extra[each]]
        limited = dict.fromkeys((*self._wanted, *lowered))
        return {
            member: tuple(
                HeldQuota(queue.name, *what, self._left.get(ExtraPods(member, queue, what), 0))
                for queue, what in limited
            )
            for member in members
        }
