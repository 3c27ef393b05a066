"""The queue tree: its shape, and what follows from the configuration alone."""

from collections.abc import Iterator, Mapping
from enum import IntEnum
from itertools import pairwise
from math import inf
from typing import NamedTuple

from moorage.model.config import NEVER, Budget, ObjectRef, Queue, Sharing, StopPolicy
from moorage.model.shares import parts_of
from moorage.model.workload import Wait, WaitCause
from moorage.store.catalog import Catalog
from moorage.store.terms import Contract, contract

MAX_DEPTH = 30


class Slot(NamedTuple):
    """What quota is counted in."""

    flavor: str
    resource: str


Demand = Mapping[Slot, int]
# A number that many sort keys share, so that one write reorders them all.
Cell = list[float]
# A few siblings, whose order among themselves changes only when one of them does.
Heat = tuple[str, int]
_HEAT_SIZE = 32


def misconfigured(kind: str, name: str, message: str) -> Wait:
    return Wait(WaitCause.MISCONFIGURED, message, object=ObjectRef(kind, name))


class Ticket(NamedTuple):
    """A workload's place in line. The lowest goes first."""

    minus_priority: int
    queued_at_ms: int
    # Orders a batch, whose members all have the same time.
    arrival: int
    uid: str


class Grip(IntEnum):
    """How firmly a run under budgets holds its GPUs."""

    LEAVING = 1
    UNFUNDED = 2
    UNPROTECTED = 3
    PROTECTED = 4


class Crowd:
    """The workloads of one priority that hold one flavor of a queue's quota, and have not been told to go."""

    __slots__ = ("held", "members")

    def __init__(self) -> None:
        self.members: dict[str, None] = {}
        self.held: dict[Slot, int] = {}


class Branch:
    """A queue in its place in the tree."""

    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self.name = queue.name
        self.weight = 1.0 if queue.weight is None else queue.weight
        self.sharing = queue.sharing
        # From this queue up to its root.
        self.path: tuple[Branch, ...] = (self,)
        self.children: list[Branch] = []
        # How many levels of queues with quota lie below it.
        self.height = 0
        # The queue whose quota work submitted here uses.
        self.holder: Branch | None = None
        self.inactive: Wait | None = None
        self.draining = False

        self.nominal = {Slot(flavor, quota.resource): quota.nominal for flavor, quota in queue.quotas()}
        # Its own quota, and what its children lend.
        self.quota = self.nominal.copy()
        # The part of that which it does not lend.
        self.private: dict[Slot, int] = {}
        # The most that it may use. A slot that is not listed is limited only further up.
        self.ceiling: dict[Slot, int] = {}
        # The most that it could use if nobody else used anything.
        self.potential: dict[Slot, int] = {}
        # By resource: the most that its parent could ever supply.
        self.lendable: dict[str, int] = {}
        self.all_lent = True

        # Its own use of quota, and its children's beyond their private parts. Then the same without what is leaving.
        self.used: dict[Slot, int] = {}
        self.staying: dict[Slot, int] = {}
        self.crowds: dict[tuple[int, str], Crowd] = {}
        # The children that use more than their quota.
        self.borrowers: dict[Branch, None] = {}
        self.top_share: float | None = None
        # These count this queue and all below it.
        self.held: dict[Slot, int] = {}
        self.priorities: dict[int, int] = {}
        self.pending = 0
        self.admitted = 0

        # What reservations below it keep from queues that borrow.
        self.kept: dict[Slot, int] = {}

        self.contract = Contract()
        # For a holder: whether its quota is shared by budget, and whether any of its queues makes reservations.
        self.sliced = False
        self.reserves = False
        # Its part of its holder's GPU time, and whether work submitted here may be charged to that.
        self.fraction = 1.0
        self.funded = False
        # Under budgets, for this queue and all below it: GPUs by how firmly they are held, the charge for the funded
        # ones, and the GPUs that wait. Then by their flavors' weights: those that run, and those that run unfunded.
        self.gripped: dict[Grip, int] = {}
        self.running_charge = 0.0
        self.demand = 0
        self.weighed_demand = self.weighed_unfunded = 0.0
        # The tickets of its own unfunded runs, in order.
        self.unfunded: list[Ticket] = []

        self.score: Cell = [0.0]
        self.share: Cell = [0.0]
        self.usage: Cell = [0.0]
        # What orders a holder among holders, from the root down, and a queue among those that share its holder.
        self.outer: list[Cell] = []
        self.inner: list[Cell] = []
        self.heat: Heat = ("", 0)

    @property
    def parent(self) -> "Branch | None":
        return self.path[1] if len(self.path) > 1 else None

    @property
    def funded_gpus(self) -> int:
        return self.gripped.get(Grip.PROTECTED, 0) + self.gripped.get(Grip.UNPROTECTED, 0)

    def lines(self) -> Iterator["Branch"]:
        """This queue and those below it that use the same quota."""
        yield self
        for child in self.children:
            if child.holder is self.holder:
                yield from child.lines()


def _ancestry(branch: Branch, tree: Mapping[str, Branch]) -> Iterator[Branch]:
    seen: set[Branch] = set()
    current: Branch | None = branch
    while current and current not in seen and len(seen) <= MAX_DEPTH:
        seen.add(current)
        yield current
        current = tree.get(current.queue.parent)


def _own_fault(branch: Branch, catalog: Catalog) -> Wait | None:
    for name in dict.fromkeys(slot.flavor for slot in branch.nominal):
        flavor = catalog.flavors.get(name)
        if flavor is None:
            message = f'{branch.name} uses the ResourceFlavor "{name}", which does not exist.'
            return misconfigured("flavors", name, message)
        if flavor.topology and flavor.topology not in catalog.topologies:
            message = f'ResourceFlavor "{name}" uses the Topology "{flavor.topology}", which does not exist.'
            return misconfigured("topologies", flavor.topology, message)
    if branch.queue.stop_policy:
        return Wait(WaitCause.HELD, f"{branch.name} is on hold.", object=ObjectRef("queues", branch.name))
    return None


def _root_fault(path: tuple[Branch, ...], tree: Mapping[str, Branch]) -> Wait | None:
    parent = path[-1].queue.parent
    if len(path) > MAX_DEPTH:
        return misconfigured("queues", path[0].name, f"{path[0].name} is more than {MAX_DEPTH} queues deep.")
    if parent in tree:
        return misconfigured("queues", parent, f"{parent} is its own ancestor. Break the cycle.")
    if parent:
        return misconfigured("queues", parent, f"{path[-1].name} belongs to {parent}, which does not exist.")
    return None


def _holder(path: tuple[Branch, ...]) -> Branch | None:
    """A tree of native queues with no quota at all is limited by the nodes alone."""
    unlimited = path[-1] if path[-1].queue.kind == "Queue" else None
    return next((each for each in path if each.nominal or each.queue.kind == "ClusterQueue"), unlimited)


def _sharing(branch: Branch, catalog: Catalog) -> Sharing:
    if branch.sharing is Sharing.USAGE and branch.queue.kind == "ClusterQueue" and not catalog.settings.usage:
        return Sharing.PRIORITY
    asked = Sharing.UNSPECIFIED if branch.sharing is Sharing.BUDGET else branch.sharing
    return asked or (Sharing.DOMINANT_SHARE if catalog.settings.fair_sharing else Sharing.PRIORITY)


def _pool_quota(branch: Branch) -> None:
    """Passes what the branch lends to its parent. Its children must have done the same."""
    parent = branch.parent
    limits = {Slot(flavor, quota.resource): quota for flavor, quota in branch.queue.quotas()}
    for slot, amount in branch.quota.items():
        own = limits.get(slot)
        if parent is None:
            branch.ceiling[slot] = amount
            continue
        if own and own.borrowing_limit is not None:
            branch.ceiling[slot] = amount + own.borrowing_limit
        # As in Kueue, a queue that admits nothing lends nothing.
        lent = 0 if branch.inactive else own.lending_limit if own else None
        if lent is not None and amount > lent:
            branch.private[slot] = amount - lent
        parent.quota[slot] = parent.quota.get(slot, 0) + amount - branch.private.get(slot, 0)
    if parent:
        parent.all_lent = parent.all_lent and branch.all_lent and not branch.private
        parent.height = max(parent.height, branch.height + 1 if branch.quota else 0)


def _inherit(branch: Branch) -> None:
    """Its parent must have been through this."""
    parent = branch.parent
    if parent is None:
        branch.potential = branch.quota
    elif branch.quota:
        for slot, amount in parent.potential.items():
            reach = amount + branch.private.get(slot, 0)
            branch.potential[slot] = min(reach, branch.ceiling.get(slot, reach))
            branch.lendable[slot.resource] = branch.lendable.get(slot.resource, 0) + amount
    if parent:
        branch.outer = parent.outer + [branch.share] * (parent.sharing is Sharing.DOMINANT_SHARE)
    below_holder = [each for each in reversed(branch.path) if each.holder is branch.holder]
    for above, child in pairwise([*below_holder, branch]):
        if above.sharing is Sharing.USAGE:
            branch.inner.append(child.usage)
        elif above.sharing is Sharing.BUDGET:
            # Work in a queue whose children divide its budget has no part of that budget.
            branch.inner.append([inf] if child is above else child.score)


def _divide(parent: Branch, catalog: Catalog) -> None:
    """Gives each child its fraction. One with no budget of its own but budgets below it has the weight 1."""
    children = [child for child in parent.children if child.holder is parent.holder]
    budgets = [catalog.budget_of(c.queue) or Budget(weight=c.sharing is Sharing.BUDGET) for c in children]
    for child, part in zip(children, parts_of(budgets), strict=True):
        child.fraction = parent.fraction * (part if parent.sharing is Sharing.BUDGET else 1)


def _set_terms(branch: Branch, catalog: Catalog) -> None:
    holder = branch.holder
    sliced = bool(holder and holder.sliced)
    branch.contract = contract([each.queue.terms for each in branch.path], catalog.settings, sliced)
    branch.funded = sliced and branch.fraction > 0 and branch.sharing is not Sharing.BUDGET
    if holder and branch.contract.reserve_after_ms != NEVER:
        holder.reserves = True
    if sliced:
        _divide(branch, catalog)


def grow(catalog: Catalog) -> dict[str, Branch]:
    """Builds the tree with nothing charged. A fault makes only its own subtree inactive."""
    named = {each.parent: Queue(each.parent) for each in catalog.queues.values() if each.parent.startswith("Cohort/")}
    tree = {name: Branch(queue) for name, queue in sorted((named | catalog.queues).items())}
    faults = {branch: _own_fault(branch, catalog) for branch in tree.values()}
    rooted = []
    for branch in tree.values():
        branch.path = tuple(_ancestry(branch, tree))
        branch.holder = _holder(branch.path)
        branch.sharing = _sharing(branch, catalog)
        branch.draining = any(each.queue.stop_policy is StopPolicy.DRAIN for each in branch.path)
        uprooted = _root_fault(branch.path, tree)
        branch.inactive = uprooted or next((fault for each in branch.path if (fault := faults[each])), None)
        if not uprooted:
            rooted.append(branch)
    rooted.sort(key=lambda branch: len(branch.path))
    for branch in reversed(rooted):
        _pool_quota(branch)
        parent, holder = branch.parent, branch.holder
        if (
            parent
            and holder
            and holder is not branch
            and (catalog.budget_of(branch.queue) or branch.sharing is Sharing.BUDGET)
        ):
            parent.sharing, holder.sliced = Sharing.BUDGET, True
    for number, branch in enumerate(rooted):
        branch.heat = branch.queue.parent, (len(branch.parent.children) if branch.parent else number) // _HEAT_SIZE
        if branch.parent:
            branch.parent.children.append(branch)
        _inherit(branch)
    for branch in rooted:
        _set_terms(branch, catalog)
    return tree
