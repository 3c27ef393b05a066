"""A reservation, and whom it keeps off its nodes and quota."""

from collections.abc import Iterator

from moorage.model.config import NEVER, Reach
from moorage.model.fleet import Node
from moorage.model.matching import suits
from moorage.model.placement import Allocation, GangRequest
from moorage.model.sizes import minimum_nodes
from moorage.model.validation import MAX_DURATION_MS
from moorage.model.value import replace
from moorage.model.workload import Funding, Reservation, Workload
from moorage.store import quota
from moorage.store.queue_tree import Demand, FlavorResource, OrderKey, QueueNode
from moorage_admission.core.cluster.drains import Drains
from moorage_admission.core.cluster.fleet import Fleet
from moorage_admission.core.cluster.scattering import is_pinned
from moorage_admission.core.queue.backlog import EquivalenceClass, QueueEntry, cohort_rank
from moorage_admission.core.queue.flavors import FlavorOption
from moorage_admission.core.state.deadlines import UNTIMED_RESERVATION_MS
from moorage_admission.core.state.node_health import NodeHealthTable

Vacated = dict[str, tuple[QueueNode | None, list[str]]]


def place_in_order(entry: QueueEntry, order_key: OrderKey) -> tuple[object, ...]:
    return *cohort_rank(entry.quota_queue, entry.steps_to_borrow()), entry.queue.local_order, order_key


def needed_until_ms(entry: QueueEntry, promised_at_ms: int) -> int:
    """Until when a promised node must stay open: through the run's protection, and the time that it takes to leave."""
    return promised_at_ms + entry.protection_ms + entry.leaving_ms


def hold_needed_until_ms(entry: QueueEntry, progress_at_ms: int) -> int:
    """The same for an untimed reservation, if it starts just before it would lapse."""
    return needed_until_ms(entry, progress_at_ms + UNTIMED_RESERVATION_MS)


def _serves_worse(gang: GangRequest, before: Node, after: Node) -> bool:
    asked = {resource for pod_set in gang.pod_sets for resource in pod_set.requests}
    return (
        any(before.labels.get(level) != after.labels.get(level) for level in gang.levels)
        or any(after.allocatable.get(each, 0) < before.allocatable.get(each, 0) for each in asked)
        or any(suits(pod_set, before) and not suits(pod_set, after) for pod_set in gang.pod_sets)
    )


def _is_pinned(entry: QueueEntry, option: FlavorOption, fleet: Fleet) -> bool:
    return not entry.quota_queue.has_budgets and any(is_pinned(each, fleet) for each in option.gang.pod_sets)


class ActiveReservation:
    def __init__(self, entry: QueueEntry, terms: Reservation) -> None:
        self.entry = entry
        self.option: FlavorOption = entry.options[terms.choice]
        self.terms = terms
        self.order_key = entry.first
        self.promised = terms.promised_at_ms > 0
        self.node_set = frozenset(terms.nodes)
        # From then on it binds everyone, and not only lower priorities.
        self.aged_at_ms = 0 if self.promised else self.order_key.queued_at_ms + entry.queue.run_terms.reserve_after_ms
        # What it keeps from other queues that borrow, in the queues above its own.
        self.kept: list[tuple[QueueNode, FlavorResource, int]] = []
        # Runs that a plan chose as its victims, and that would not be gone by the promised time.
        self.too_slow: set[str] = set()

    def excludes(self, entry: QueueEntry, option: FlavorOption, fleet: Fleet) -> bool:
        """A pool has one untimed reservation, and one more for pinned work, which may wait for a node for ever.

        Budgets and plain quota each have their own, since no order says which of their workloads comes first.
        """
        same_policy = self.entry.quota_queue.has_budgets == entry.quota_queue.has_budgets
        same_pool = same_policy and self.option.pool == option.pool
        return same_pool and _is_pinned(self.entry, self.option, fleet) == _is_pinned(entry, option, fleet)

    def is_due(self, now_ms: int) -> bool:
        return self.promised and now_ms >= self.terms.evict_at_ms

    def is_distant(self, now_ms: int) -> bool:
        """Whether a funded run with the usual protection could still start on its nodes, and be gone in time."""
        is_under_budgets = self.promised and self.entry.quota_queue.has_budgets
        return is_under_budgets and now_ms + self.entry.queue.run_terms.min_runtime_ms < self.terms.evict_at_ms

    def latest_protection_ms(self, leaving_ms: int) -> int:
        """For a run that is in this promise's way, and takes so long to leave."""
        return min(self.terms.evict_at_ms, self.terms.promised_at_ms - leaving_ms)

    def in_the_way(self, fleet: Fleet) -> set[str]:
        on_nodes = {uid for name in self.terms.nodes for uid in fleet.minimums_on(name)}
        return on_nodes.union(self.terms.blockers) if self.promised else on_nodes

    def may_evict(self, quota_queue: QueueNode, priority: int, is_borrowed: bool) -> bool:
        """Whether its queue's policy lets it evict some work later."""
        if not self.entry.equivalents.preempts:
            return False
        own, lower = self.entry.quota_queue, priority < -self.order_key.minus_priority
        policy = own.config.preemption
        if quota_queue is own:
            return bool(policy.within) and lower
        reaches = policy.reclaim is Reach.ANY or (bool(policy.reclaim) and lower)
        return reaches and is_borrowed and quota_queue.path[-1] is own.path[-1] and not self.entry.borrows(self.option)

    def clear_in_time(self, entry: QueueEntry | None, protection_ms: int, now_ms: int) -> bool:
        """Whether a run that starts now could be gone by the promised time, if it is evicted or ends."""
        if not self.promised:
            return protection_ms == 0
        leaving_ms = entry.leaving_ms if entry else 0
        # Protection starts only once the run's own victims have left.
        protected_until_ms = now_ms + protection_ms + leaving_ms if protection_ms else 0
        # One that is slow to leave is told earlier than the blockers are.
        gone_at_ms = max(now_ms, protected_until_ms) + leaving_ms
        return protected_until_ms <= self.terms.evict_at_ms and gone_at_ms <= self.terms.promised_at_ms

    def _yields_to(self, entry: QueueEntry, order_key: OrderKey) -> bool:
        """An untimed reservation stops small work from starving large work. It does not overturn the order."""
        own = self.entry
        if entry.queue is own.queue:
            return order_key < self.order_key
        if entry.options[0].milli_gpus < self.option.milli_gpus:
            return False
        return place_in_order(entry, order_key) < place_in_order(own, self.order_key)

    def binds(
        self,
        leaf: QueueNode,
        protection_ms: int,
        funding: Funding,
        entry: QueueEntry | None,
        now_ms: int,
        demand: Demand | None = None,
    ) -> bool:
        """`entry` is None for a run that is promoted where it stands."""
        own = self.entry
        if entry and entry.equivalents is own.equivalents:
            return False
        if own.quota_queue.has_budgets and leaf.quota_queue is own.quota_queue:
            if self.promised:
                return not self.clear_in_time(entry, protection_ms, now_ms)
            ahead = entry is not None and leaf is own.queue and entry.first < self.order_key
            # Unfunded work may use reserved nodes only because the reserving workload can evict it.
            stays = funding is Funding.FUNDED or not own.equivalents.preempts
            return stays and leaf.local_order >= own.queue.local_order and not ahead
        if not entry:
            return True
        order_key = entry.first
        if not self.promised and self._yields_to(entry, order_key):
            return False
        if now_ms < self.aged_at_ms and order_key.minus_priority <= self.order_key.minus_priority:
            return False
        if self.promised and self.clear_in_time(entry, entry.equivalents.limit_ms or MAX_DURATION_MS, now_ms):
            return False
        used, own_quota = entry.quota_queue.usage.used, entry.quota_queue.quota
        is_borrowed = any(used.get(each, 0) >= own_quota[each] for each in demand or ())
        evictable = self.may_evict(entry.quota_queue, -order_key.minus_priority, is_borrowed)
        return not (evictable and self.clear_in_time(entry, protection_ms, now_ms))


class Reservations:
    """The reservations, and what has happened that bears on them."""

    def __init__(self, drains: Drains, health: NodeHealthTable) -> None:
        self._drains, self._health = drains, health
        # Since the last `take_changes`: the quota queue and nodes that each workload left, and who has lost a node.
        self._vacated: Vacated = {}
        self._broken: set[str] = set()
        self.clear()

    def clear(self) -> None:
        """Each is filed again under a new configuration."""
        self.by_uid: dict[str, ActiveReservation] = {}
        # Outside budgets, a quota queue has one reservation at most.
        self.by_quota_queue: dict[QueueNode, ActiveReservation] = {}
        self.holding_nodes: dict[str, ActiveReservation] = {}
        self.keeping_quota: dict[str, ActiveReservation] = {}

    def is_due(self, uid: str, now_ms: int) -> bool:
        """Whether the workload has a promise for which it must evict now."""
        return uid in self.by_uid and self.by_uid[uid].is_due(now_ms)

    def promises_over(self, workload: Workload, slower_than_ms: int = MAX_DURATION_MS) -> list[ActiveReservation]:
        """The promises in whose way a run is, of those that leave their blockers less than this time to go."""
        uid, assignments = workload.spec.uid, workload.status.assignments
        return [
            each
            for each in self.holding_nodes.values()
            if each.promised
            and each.terms.promised_at_ms - each.terms.evict_at_ms < slower_than_ms
            and each.order_key.uid != uid
            and (any(not each.node_set.isdisjoint(minimum_nodes(a)) for a in assignments) or uid in each.terms.blockers)
        ]

    def promise_over(self, workload: Workload, slower_than_ms: int = MAX_DURATION_MS) -> ActiveReservation | None:
        """The one of those that starts first. Another may have to evict sooner, if its blockers are slow."""
        promises = self.promises_over(workload, slower_than_ms)
        return min(promises, key=lambda each: each.terms.promised_at_ms, default=None)

    def note_vacated(self, allocation: Allocation, quota_queue: QueueNode | None) -> None:
        if self.by_uid:
            self._vacated[allocation.id] = quota_queue, [name for each in allocation.ranks for name in each.nodes]

    def take_changes(self) -> tuple[Vacated, set[str]]:
        changes = self._vacated, self._broken
        self._vacated, self._broken = {}, set()
        return changes

    def rivals_of(self, entry: QueueEntry, option: FlavorOption, fleet: Fleet) -> Iterator[ActiveReservation]:
        """The reservations in its pool, its own among them."""
        standing = (self.holding_nodes | self.keeping_quota).values()
        return (each for each in standing if each.excludes(entry, option, fleet))

    def in_the_way_of(self, workload: Workload, gone_by_ms: int, now_ms: int) -> list[ActiveReservation]:
        """Those whose nodes a run had better not put further pods on. A distant promise can evict it in time."""
        return [
            each
            for each in self.holding_nodes.values()
            if not each.is_distant(now_ms)
            or each.entry.quota_queue.name != workload.status.quota_queue
            or gone_by_ms > each.terms.evict_at_ms
        ]

    def promises_of(self, quota_queue: QueueNode) -> list[ActiveReservation]:
        """The soonest first."""
        own = (each for each in self.holding_nodes.values() if each.promised and each.entry.quota_queue is quota_queue)
        return sorted(own, key=lambda each: (each.terms.evict_at_ms, each.order_key))

    def follow_edit(self, before: Node, after: Node) -> None:
        """A reserved node is lost if it has left its domain, no longer matches the gang, or has shrunk."""
        for uid, each in self.holding_nodes.items():
            if after.name in each.node_set and _serves_worse(each.option.gang, before, after):
                self._broken.add(uid)

    def _can_count_on(self, reserved: ActiveReservation, name: str, fleet: Fleet) -> bool:
        """A node may be down during a window that ends before it is needed. It is judged again when that ends."""
        if not reserved.promised:
            since_ms = reserved.terms.progress_at_ms
            is_clear = self._drains.is_clear(name, since_ms, hold_needed_until_ms(reserved.entry, since_ms))
            return is_clear and fleet.takes_pods(name)
        until_ms = needed_until_ms(reserved.entry, reserved.terms.promised_at_ms)
        is_clear = self._drains.is_clear(name, reserved.terms.evict_at_ms, until_ms)
        if fleet.takes_pods(name) or self._drains.is_closed(name):
            return is_clear
        node = fleet.nodes.get(name)
        is_up = node is not None and not (node.cordoned or node.not_ready)
        return is_clear and is_up and self._health.reopens_by(name, reserved.terms.evict_at_ms)

    def follow_node(self, name: str, fleet: Fleet) -> None:
        for uid, each in self.holding_nodes.items():
            if name in each.node_set and not self._can_count_on(each, name, fleet):
                self._broken.add(uid)

    def refile(
        self, uid: str, terms: Reservation | None, equivalents: EquivalenceClass | None, fleet: Fleet
    ) -> Reservation | None:
        """A reservation lasts for as long as the workload is in line for the flavors that it was made for."""
        before = self._remove(uid)
        entries = equivalents.entries if equivalents else ()
        entry = next((each for each in entries if terms and each.queue.name == terms.queue), None)
        if not (entry and terms and (terms.promised_at_ms or entry.queue.run_terms.reserve_after_ms != NEVER)):
            return None
        if before and before.terms is terms and before.entry.options is not entry.options:
            # A flavor that has finished backing off shifts the numbers of those after it.
            same = (n for n, each in enumerate(entry.options) if each.is_same_choice(before.option))
            terms = replace(terms, choice=next(same, len(entry.options)))
        if terms.choice >= len(entry.options):
            return None
        reserved = ActiveReservation(entry, terms)
        self._add(reserved)
        if not all(self._can_count_on(reserved, name, fleet) for name in terms.nodes):
            self._broken.add(uid)
        if reserved.promised or terms.keeps_from_borrowers:
            self._set_quota_aside(reserved)
        return terms

    def keep_from_borrowers(self, reserved: ActiveReservation) -> None:
        reserved.terms = replace(reserved.terms, keeps_from_borrowers=True)
        self._set_quota_aside(reserved)

    def _set_quota_aside(self, reserved: ActiveReservation) -> None:
        quota_queue = reserved.entry.quota_queue
        if reserved.order_key.uid not in self.keeping_quota and quota_queue.parent:
            self.keeping_quota[reserved.order_key.uid] = reserved
            for wanted, asked in reserved.option.demand.items():
                reaching = quota.reaching(quota_queue, wanted, asked)
                reserved.kept += [(queue, wanted, amount) for queue, amount in reaching if queue is not quota_queue]
            quota.reserve(reserved.kept, +1)

    def _remove(self, uid: str) -> ActiveReservation | None:
        reserved = self.by_uid.pop(uid, None)
        if reserved:
            if self.by_quota_queue.get(reserved.entry.quota_queue) is reserved:
                del self.by_quota_queue[reserved.entry.quota_queue]
            self.holding_nodes.pop(uid, None)
            self.keeping_quota.pop(uid, None)
            quota.reserve(reserved.kept, -1)
        return reserved

    def _add(self, reserved: ActiveReservation) -> None:
        self.by_uid[reserved.order_key.uid] = reserved
        if not reserved.entry.quota_queue.has_budgets:
            self.by_quota_queue[reserved.entry.quota_queue] = reserved
        if reserved.terms.nodes:
            self.holding_nodes[reserved.order_key.uid] = reserved
