"""The queue tree: its shape, and what follows from the configuration alone."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import pairwise
from math import inf
from typing import NamedTuple

from moorage.model.config import NEVER, Budget, ObjectRef, Queue, Sharing, StopPolicy
from moorage.model.shares import parts_of
from moorage.model.value import replace
from moorage.model.workload import Wait, WaitCause
from moorage.store.catalog import Catalog
from moorage.store.terms import RunTerms, run_terms

MAX_DEPTH = 30


class FlavorResource(NamedTuple):
    """What quota is counted in."""

    flavor: str
    resource: str


Demand = Mapping[FlavorResource, int]
# A number that many sort keys share, so that one write reorders them all.
SharedKey = list[float]
# A few siblings, whose order among themselves changes only when one of them does.
TournamentGroup = tuple[str, int]
_TOURNAMENT_GROUP_SIZE = 32


def misconfigured(kind: str, name: str, message: str) -> Wait:
    return Wait(WaitCause.MISCONFIGURED, message, object=ObjectRef(kind, name))


class OrderKey(NamedTuple):
    """A workload's place in line. The lowest goes first."""

    minus_priority: int
    queued_at_ms: int
    # Orders a batch, whose members all have the same time.
    arrival: int
    uid: str


class Preemptibility(IntEnum):
    """How firmly a run under budgets holds its GPUs."""

    LEAVING = 1
    UNFUNDED = 2
    UNPROTECTED = 3
    PROTECTED = 4


@dataclass(slots=True)
class PriorityGroup:
    """The workloads of one priority that hold one flavor of a queue's quota, and have not been told to stop."""

    members: dict[str, None] = field(default_factory=dict)
    held: dict[FlavorResource, int] = field(default_factory=dict)


class QueueUsage:
    """What runs and waits in a queue. These totals follow from the workloads, and only accounting writes them."""

    def __init__(self) -> None:
        # Its own use of quota, and its children's beyond their private quota. `staying` leaves out what is stopping,
        # and pods above a minimum.
        self.used: dict[FlavorResource, int] = {}
        self.staying: dict[FlavorResource, int] = {}
        # What reservations below it keep from queues that borrow.
        self.reserved: dict[FlavorResource, int] = {}
        # In a hub's member: what its own minimums hold in the other members.
        self.elsewhere: dict[FlavorResource, int] = {}
        # By priority and flavor.
        self.priority_groups: dict[tuple[int, str], PriorityGroup] = {}
        # The children that use more than their quota, and the highest dominant share among them, once it is asked for.
        self.borrowers: dict[QueueNode, None] = {}
        self.top_share: float | None = None
        # Its own unfunded runs, in queue order.
        self.unfunded: list[OrderKey] = []

        # The rest count this queue and all below it.
        self.held: dict[FlavorResource, int] = {}
        # The part of that, and the GPUs, which pods above a minimum hold.
        self.extra: dict[FlavorResource, int] = {}
        self.extra_milli_gpus = 0
        # In a hub's member: what such pods hold in the other members, which only the hub can take back.
        self.extra_elsewhere: dict[FlavorResource, int] = {}
        # How many runs of each priority there are.
        self.priorities: dict[int, int] = {}
        self.pending = 0
        self.admitted = 0
        # Under budgets alone.
        self.milli_gpus_by_preemptibility: dict[Preemptibility, int] = {}
        # The part of that which only stands for runs with no GPU.
        self.notional_milli_gpus: dict[Preemptibility, int] = {}
        # What the funded runs add to its score in advance: half a minimum runtime each.
        self.running_charge = 0.0
        self.waiting_milli_gpus = 0
        # Each GPU counts with its flavor's weight.
        self.weighted_running_gpus = self.weighted_unfunded_gpus = 0.0

    @property
    def funded_milli_gpus(self) -> int:
        held = self.milli_gpus_by_preemptibility
        return held.get(Preemptibility.PROTECTED, 0) + held.get(Preemptibility.UNPROTECTED, 0)

    def real_milli_gpus(self, *kinds: Preemptibility) -> int:
        held, notional = self.milli_gpus_by_preemptibility, self.notional_milli_gpus
        return sum(held.get(each, 0) - notional.get(each, 0) for each in kinds)


class QueueNode:
    """A queue in its place in the tree. Only `usage` and the shared sort keys change until the next edit."""

    def __init__(self, config: Queue) -> None:
        self.usage = QueueUsage()
        # One of these orders it among its siblings, as its parent's `sharing` says.
        self.budget_score: SharedKey = [0.0]
        # The same with its unfunded time added, which is what unfunded starts go by.
        self.backfill_score: SharedKey = [0.0]
        self.share: SharedKey = [0.0]
        self.usage_score: SharedKey = [0.0]
        # The funded GPU-milliseconds of its subtree that went into its scores.
        self.scored_use = 0.0
        self.configure(config)

    def configure(self, config: Queue) -> None:
        """Forgets all that followed from the configuration, and keeps what it uses."""
        self.config = config
        self.name = config.name
        # Its name, and those of queues that are gone and whose past use counts as its own.
        self.names = [config.name]
        self.weight = 1.0 if config.weight is None else config.weight
        self.sharing = config.sharing
        # From this queue up to its root.
        self.path: tuple[QueueNode, ...] = (self,)
        self.parent: QueueNode | None = None
        self.ancestors: tuple[str, ...] = ()
        self.children: list[QueueNode] = []
        # How many levels of queues with quota lie below it.
        self.height = 0
        # The queue whose quota work submitted here uses.
        self.quota_queue: QueueNode | None = None
        # Why it admits nothing, if that is so.
        self.inactive: Wait | None = None
        self.draining = False
        self.run_terms = RunTerms()

        self.nominal = {FlavorResource(flavor, quota.resource): quota.nominal for flavor, quota in config.quotas()}
        # Its nominal quota, and what its children lend.
        self.quota = self.nominal.copy()
        # The part of that which it does not lend.
        self.private: dict[FlavorResource, int] = {}
        # The most that it may use. What is not listed is limited only further up.
        self.ceiling: dict[FlavorResource, int] = {}
        # The most that it could use if nobody else used anything.
        self.potential: dict[FlavorResource, int] = {}
        # By resource: the most that its parent could ever supply.
        self.lendable: dict[str, int] = {}
        # Whether no queue below it has private quota.
        self.all_lent = True

        # For a quota queue: whether budgets share its quota, or else whether any of its queues makes reservations.
        self.has_budgets = False
        self.reserves = False
        # For a quota queue: whether it is in a cohort, or shares the fleet with another quota queue.
        self.has_rivals = False
        # Its part of its quota queue's GPU time, and whether work submitted here may be charged to that.
        self.fraction = 1.0
        self.funded = False

        # From the root down, the keys that order a quota queue in its cohort, and a leaf within its quota queue.
        self.cohort_order: list[SharedKey] = []
        self.local_order: list[SharedKey] = []
        self.backfill_order: list[SharedKey] = []
        self.tournament_group: TournamentGroup = ("", 0)

    def subtree(self) -> Iterator["QueueNode"]:
        """This queue and those below it that use the same quota."""
        yield self
        for child in self.children:
            if child.quota_queue is self.quota_queue:
                yield from child.subtree()


def _ancestry(queue: QueueNode, tree: Mapping[str, QueueNode]) -> Iterator[QueueNode]:
    seen: set[QueueNode] = set()
    current: QueueNode | None = queue
    while current and current not in seen and len(seen) <= MAX_DEPTH:
        seen.add(current)
        yield current
        current = tree.get(current.config.parent)


def _own_fault(queue: QueueNode, catalog: Catalog) -> Wait | None:
    for name in dict.fromkeys(flavor_resource.flavor for flavor_resource in queue.nominal):
        flavor = catalog.flavors.get(name)
        if flavor is None:
            message = f'{queue.name} uses the ResourceFlavor "{name}", which does not exist.'
            return misconfigured("flavors", name, message)
        if flavor.topology and flavor.topology not in catalog.topologies:
            message = f'ResourceFlavor "{name}" uses the Topology "{flavor.topology}", which does not exist.'
            return misconfigured("topologies", flavor.topology, message)
    if queue.config.stop_policy:
        return Wait(WaitCause.HELD, f"{queue.name} is on hold.", object=ObjectRef("queues", queue.name))
    return None


def _root_fault(path: tuple[QueueNode, ...], tree: Mapping[str, QueueNode]) -> Wait | None:
    parent = path[-1].config.parent
    if len(path) > MAX_DEPTH:
        return misconfigured("queues", path[0].name, f"{path[0].name} is more than {MAX_DEPTH} queues deep.")
    if parent in tree:
        return misconfigured("queues", parent, f"{parent} is its own ancestor. Break the cycle.")
    if parent:
        return misconfigured("queues", parent, f"{path[-1].name} belongs to {parent}, which does not exist.")
    return None


def _quota_queue(path: tuple[QueueNode, ...]) -> QueueNode | None:
    """A tree of native queues with no quota at all is limited by the nodes alone."""
    unlimited = path[-1] if path[-1].config.kind == "Queue" else None
    return next((each for each in path if each.nominal or each.config.kind == "ClusterQueue"), unlimited)


def _sharing(queue: QueueNode, catalog: Catalog) -> Sharing:
    if queue.sharing is Sharing.USAGE and queue.config.kind == "ClusterQueue" and not catalog.settings.usage:
        return Sharing.PRIORITY
    asked = Sharing.UNSPECIFIED if queue.sharing is Sharing.BUDGET else queue.sharing
    return asked or (Sharing.DOMINANT_SHARE if catalog.settings.fair_sharing else Sharing.PRIORITY)


def _pool_quota(queue: QueueNode) -> None:
    """Passes what the queue lends to its parent. Its children must have done the same."""
    parent = queue.parent
    limits = {FlavorResource(flavor, quota.resource): quota for flavor, quota in queue.config.quotas()}
    for flavor_resource, amount in queue.quota.items():
        own = limits.get(flavor_resource)
        if parent is None:
            queue.ceiling[flavor_resource] = amount
            continue
        if own and own.borrowing_limit is not None:
            queue.ceiling[flavor_resource] = amount + own.borrowing_limit
        # As in Kueue, a queue that admits nothing lends nothing.
        lent = 0 if queue.inactive else own.lending_limit if own else None
        if lent is not None and amount > lent:
            queue.private[flavor_resource] = amount - lent
        pooled = amount - queue.private.get(flavor_resource, 0)
        parent.quota[flavor_resource] = parent.quota.get(flavor_resource, 0) + pooled
    if parent:
        parent.all_lent = parent.all_lent and queue.all_lent and not queue.private
        parent.height = max(parent.height, queue.height + 1 if queue.quota else 0)


def _inherit(queue: QueueNode) -> None:
    """Its parent must have been through this."""
    parent = queue.parent
    if parent is None:
        queue.potential = queue.quota
    elif queue.quota:
        for flavor_resource, amount in parent.potential.items():
            reach = amount + queue.private.get(flavor_resource, 0)
            queue.potential[flavor_resource] = min(reach, queue.ceiling.get(flavor_resource, reach))
            queue.lendable[flavor_resource.resource] = queue.lendable.get(flavor_resource.resource, 0) + amount
    if parent:
        queue.cohort_order = parent.cohort_order + [queue.share] * (parent.sharing is Sharing.DOMINANT_SHARE)
    within_quota_queue = [each for each in reversed(queue.path) if each.quota_queue is queue.quota_queue]
    for above, child in pairwise([*within_quota_queue, queue]):
        if above.sharing is Sharing.USAGE:
            queue.local_order.append(child.usage_score)
            queue.backfill_order.append(child.usage_score)
        elif above.sharing is Sharing.BUDGET:
            # Work in a queue whose children divide its budget has no part of that budget.
            queue.local_order.append([inf] if child is above else child.budget_score)
            queue.backfill_order.append([inf] if child is above else child.backfill_score)


def parts_below(parent: QueueNode, catalog: Catalog, at_ms: int = 0) -> dict[QueueNode, float]:
    """Each child's part of it, now or then. One with no budget of its own but budgets below it has the weight 1."""
    children = [child for child in parent.children if child.quota_queue is parent.quota_queue]
    budgets = [catalog.budget_of(c.config, at_ms) or Budget(weight=c.sharing is Sharing.BUDGET) for c in children]
    budgets = [Budget() if catalog.awaits_rename(c.config) else each for c, each in zip(children, budgets, strict=True)]
    parts = parts_of(budgets) if parent.sharing is Sharing.BUDGET else [1] * len(children)
    return dict(zip(children, parts, strict=True))


def _set_terms(queue: QueueNode, catalog: Catalog) -> None:
    quota_queue = queue.quota_queue
    has_budgets = bool(quota_queue and quota_queue.has_budgets)
    queue.run_terms = run_terms([each.config.terms for each in queue.path], catalog.settings, has_budgets)
    queue.funded = has_budgets and queue.fraction > 0 and queue.sharing is not Sharing.BUDGET
    if has_budgets:
        for child, part in parts_below(queue, catalog).items():
            child.fraction = queue.fraction * part
    elif quota_queue and queue.run_terms.reserve_after_ms != NEVER:
        quota_queue.reserves = True


def build_tree(catalog: Catalog, kept: Mapping[str, QueueNode] | None = None) -> dict[str, QueueNode]:
    """Builds the tree with nothing charged, or out of the nodes of `kept`. A fault makes only its subtree inactive."""
    queues = {name: replace(each, parent=catalog.present_name(each.parent)) for name, each in catalog.queues.items()}
    named = {each.parent: Queue(each.parent) for each in queues.values() if each.parent.startswith("Cohort/")}
    tree = {name: QueueNode(config) for name, config in sorted((named | queues).items())}
    for name, queue in (kept or {}).items():
        if name in tree:
            queue.configure(tree[name].config)
            tree[name] = queue
    for former, name in catalog.new_names.items():
        tree[name].names.append(former)
    faults = {queue: _own_fault(queue, catalog) for queue in tree.values()}
    rooted = []
    for queue in tree.values():
        queue.path = tuple(_ancestry(queue, tree))
        queue.parent = queue.path[1] if len(queue.path) > 1 else None
        queue.ancestors = tuple([each.name for each in queue.path[1:]])
        queue.quota_queue = _quota_queue(queue.path)
        queue.sharing = _sharing(queue, catalog)
        queue.draining = any(each.config.stop_policy is StopPolicy.DRAIN for each in queue.path)
        uprooted = _root_fault(queue.path, tree)
        queue.inactive = uprooted or next((fault for each in queue.path if (fault := faults[each])), None)
        if not uprooted:
            rooted.append(queue)
    rooted.sort(key=lambda queue: len(queue.path))
    for queue in reversed(rooted):
        _pool_quota(queue)
        parent, quota_queue = queue.parent, queue.quota_queue
        by_budget = catalog.budget_of(queue.config) or queue.sharing is Sharing.BUDGET
        if by_budget and parent and quota_queue and quota_queue is not queue:
            parent.sharing, quota_queue.has_budgets = Sharing.BUDGET, True
    for number, queue in enumerate(rooted):
        among_siblings = len(queue.parent.children) if queue.parent else number
        queue.tournament_group = queue.config.parent, among_siblings // _TOURNAMENT_GROUP_SIZE
        if queue.parent:
            queue.parent.children.append(queue)
        _inherit(queue)
    for queue in rooted:
        _set_terms(queue, catalog)
    quota_queues = [each for each in rooted if each.quota_queue is each]
    for queue in quota_queues:
        queue.has_rivals = bool(queue.parent or (queue.nominal and len(quota_queues) > 1))
    return tree
