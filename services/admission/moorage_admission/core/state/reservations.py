"""A standing reservation, and whom it keeps off its nodes and quota."""

from itertools import chain

from moorage.model.config import NEVER, Reach
from moorage.model.validation import MAX_DURATION_MS
from moorage.model.value import replace
from moorage.model.workload import Funding, Reservation
from moorage.store.queue_tree import Branch, Demand, Slot, Ticket
from moorage_admission.core.accounting import quota
from moorage_admission.core.cluster.fleet import Fleet
from moorage_admission.core.queue.backlog import Bucket, Lane, turn
from moorage_admission.core.queue.flavors import Option


def borrows(holder: Branch, demand: Demand) -> bool:
    return any(holder.used.get(slot, 0) + amount > holder.quota[slot] for slot, amount in demand.items())


def standing_of(lane: Lane, ticket: Ticket) -> tuple[object, ...]:
    steps = min(quota.height(lane.holder, option.demand) for option in lane.options)
    return *turn(lane.holder, steps), lane.branch.inner, ticket


def needed_until_ms(lane: Lane, promised_at_ms: int) -> int:
    """Until when a promised node must stay open: through the run's protection, and the time that it takes to leave."""
    return promised_at_ms + lane.protection_ms + lane.leaving_ms


class Reserved:
    def __init__(self, lane: Lane, terms: Reservation) -> None:
        self.lane = lane
        self.option: Option = lane.options[terms.choice]
        self.terms = terms
        self.ticket = lane.bucket.tickets[0]
        self.promised = terms.promised_at_ms > 0
        # From then on it binds everyone, and not only lower priorities.
        self.aged_at_ms = 0 if self.promised else self.ticket.queued_at_ms + lane.branch.contract.reserve_after_ms
        # What it keeps from other queues that borrow, in the queues above its own.
        self.kept: list[tuple[Branch, Slot, int]] = []

    def is_due(self, now_ms: int) -> bool:
        return self.promised and now_ms >= self.terms.evict_at_ms

    def in_the_way(self, fleet: Fleet) -> set[str]:
        on_nodes = {uid for name in self.terms.nodes for uid in fleet.tenants.get(name, ())}
        return on_nodes.union(self.terms.blockers) if self.promised else on_nodes

    def may_evict(self, holder: Branch, priority: int, is_borrowed: bool) -> bool:
        """Whether its queue's policy lets it evict some work later."""
        if not self.lane.bucket.preempts:
            return False
        own, lower = self.lane.holder, priority < -self.ticket.minus_priority
        policy = own.queue.preemption
        if holder is own:
            return bool(policy.within) and lower
        reaches = policy.reclaim is Reach.ANY or (bool(policy.reclaim) and lower)
        return reaches and is_borrowed and holder.path[-1] is own.path[-1] and not borrows(own, self.option.demand)

    def _clear_in_time(self, lane: Lane | None, protection_ms: int, now_ms: int) -> bool:
        """Whether a run that starts now could be gone by the promised time, if it is evicted or ends."""
        if not self.promised:
            return protection_ms == 0
        leaving_ms = lane.leaving_ms if lane else 0
        # Protection starts only once the run's own victims have left.
        protected_until_ms = now_ms + protection_ms + leaving_ms if protection_ms else 0
        return (
            protected_until_ms <= self.terms.evict_at_ms
            and self.terms.evict_at_ms + leaving_ms <= self.terms.promised_at_ms
        )

    def _yields_to(self, lane: Lane, ticket: Ticket) -> bool:
        """A hold is there to stop small work from starving large work, and not to overturn the order."""
        own = self.lane
        if lane.branch is own.branch:
            return ticket < self.ticket
        if lane.options[0].gpus < self.option.gpus:
            return False
        return standing_of(lane, ticket) < standing_of(own, self.ticket)

    def binds(
        self,
        line: Branch,
        protection_ms: int,
        funding: Funding,
        lane: Lane | None,
        now_ms: int,
        demand: Demand | None = None,
    ) -> bool:
        """`lane` is None for a run that is promoted where it stands."""
        own = self.lane
        if lane and lane.bucket is own.bucket:
            return False
        if own.holder.sliced and line.holder is own.holder:
            if self.promised:
                return not self._clear_in_time(lane, protection_ms, now_ms)
            ahead = lane is not None and line is own.branch and lane.bucket.tickets[0] < self.ticket
            # Unfunded work may use held nodes only because the holder can evict it.
            stays = funding is Funding.FUNDED or not own.bucket.preempts
            return stays and line.inner >= own.branch.inner and not ahead
        if not lane:
            return True
        ticket = lane.bucket.tickets[0]
        if not self.promised and self._yields_to(lane, ticket):
            return False
        if now_ms < self.aged_at_ms and ticket.minus_priority <= self.ticket.minus_priority:
            return False
        if self.promised and self._clear_in_time(lane, lane.bucket.limit_ms or MAX_DURATION_MS, now_ms):
            return False
        is_borrowed = any(lane.holder.used.get(slot, 0) >= lane.holder.quota[slot] for slot in demand or ())
        evictable = self.may_evict(lane.holder, -ticket.minus_priority, is_borrowed)
        return not (evictable and self._clear_in_time(lane, protection_ms, now_ms))


class Reservations:
    """The standing reservations, and what has happened that bears on them."""

    def __init__(self) -> None:
        # Until when each workload makes no new hold.
        self.resting: dict[str, int] = {}
        # Since they were last tended: the quota and nodes that each workload left, and reserved nodes that are lost.
        self.vacated: dict[str, tuple[Branch | None, list[str]]] = {}
        self.lost_nodes: set[str] = set()
        self.clear()

    def clear(self) -> None:
        """Each is filed again under a new configuration."""
        self.by_uid: dict[str, Reserved] = {}
        self.by_holder: dict[Branch, Reserved] = {}
        self.holding_nodes: dict[str, Reserved] = {}
        self.keeping_quota: dict[str, Reserved] = {}

    def in_pool(self, pool: bytes) -> Reserved | None:
        standing = chain(self.holding_nodes.values(), self.keeping_quota.values())
        return next((each for each in standing if each.option.pool == pool), None)

    def follow_node(self, name: str, takes_pods: bool, closes_at_ms: int | None) -> None:
        if not takes_pods:
            self.lost_nodes.add(name)
        elif closes_at_ms:
            for each in self.holding_nodes.values():
                too_soon = not each.promised or closes_at_ms < needed_until_ms(each.lane, each.terms.promised_at_ms)
                if too_soon and name in each.terms.nodes:
                    self.lost_nodes.add(name)

    def refile(self, uid: str, terms: Reservation | None, bucket: Bucket | None, fleet: Fleet) -> Reservation | None:
        """A reservation lasts for as long as the workload is in line for the flavors that it was made for."""
        before = self._remove(uid)
        lane = (
            next((each for each in bucket.lanes if each.branch.name == terms.queue), None) if bucket and terms else None
        )
        if not (lane and terms and (terms.promised_at_ms or lane.branch.contract.reserve_after_ms != NEVER)):
            return None
        if before and before.terms is terms and before.lane.options is not lane.options:
            # A flavor that has finished backing off shifts the numbers of those after it.
            same = (n for n, each in enumerate(lane.options) if each.assignments == before.option.assignments)
            terms = replace(terms, choice=next(same, len(lane.options)))
        if terms.choice >= len(lane.options):
            return None
        reserved = Reserved(lane, terms)
        self._add(reserved)
        self.lost_nodes.update(name for name in terms.nodes if not fleet.takes_pods(name))
        if reserved.promised or (before and before.kept):
            self.keep_from_borrowers(reserved)
        return terms

    def keep_from_borrowers(self, reserved: Reserved) -> None:
        holder = reserved.lane.holder
        if reserved.ticket.uid not in self.keeping_quota and holder.parent:
            self.keeping_quota[reserved.ticket.uid] = reserved
            reaching = (
                (b, slot, n)
                for slot, asked in reserved.option.demand.items()
                for b, n in quota.reaching(holder, slot, asked)
            )
            reserved.kept = [each for each in reaching if each[0] is not holder]
            for branch, slot, amount in reserved.kept:
                branch.kept[slot] = branch.kept.get(slot, 0) + amount

    def _remove(self, uid: str) -> Reserved | None:
        reserved = self.by_uid.pop(uid, None)
        if reserved:
            if self.by_holder.get(reserved.lane.holder) is reserved:
                del self.by_holder[reserved.lane.holder]
            self.holding_nodes.pop(uid, None)
            self.keeping_quota.pop(uid, None)
            for branch, slot, amount in reserved.kept:
                branch.kept[slot] -= amount
        return reserved

    def _add(self, reserved: Reserved) -> None:
        self.by_uid[reserved.ticket.uid] = self.by_holder[reserved.lane.holder] = reserved
        if reserved.terms.nodes:
            self.holding_nodes[reserved.ticket.uid] = reserved
