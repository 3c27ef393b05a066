"""The queue tree, and how much of its quota each queue holds."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from moorage.model.config import ObjectRef, Queue
from moorage.model.workload import Wait, WaitCause
from moorage_admission.core.catalog import Catalog


class Slot(NamedTuple):
    """What quota is counted in."""

    flavor: str
    resource: str


Demand = Mapping[Slot, int]


def misconfigured(kind: str, name: str, message: str) -> Wait:
    return Wait(WaitCause.MISCONFIGURED, message, object=ObjectRef(kind, name))


class Branch:
    """A queue in its place in the tree."""

    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self.name = queue.name
        # From this queue up to its root.
        self.path: tuple[Branch, ...] = (self,)
        # The queue whose quota work submitted here uses.
        self.holder: Branch | None = None
        self.inactive: Wait | None = None
        self.nominal = {
            Slot(flavor.flavor, quota.resource): quota.nominal
            for group in queue.resource_groups
            for flavor in group.flavors
            for quota in flavor.quotas
        }
        # These three count this queue and all below it.
        self.held: dict[Slot, int] = {}
        self.pending = 0
        self.admitted = 0

    def charge(self, demand: Demand, sign: int) -> None:
        for branch in self.path:
            for slot, amount in demand.items():
                branch.held[slot] = branch.held.get(slot, 0) + sign * amount

    def available(self, slot: Slot) -> int:
        return self.nominal[slot] - self.held.get(slot, 0)

    def short_of(self, demand: Demand) -> Slot | None:
        return next((slot for slot, amount in demand.items() if amount > self.available(slot)), None)


def _ancestry(branch: Branch, tree: Mapping[str, Branch]) -> Iterator[Branch]:
    seen = set()
    current: Branch | None = branch
    while current and current not in seen:
        seen.add(current)
        yield current
        current = tree.get(current.queue.parent)


def _own_fault(branch: Branch, catalog: Catalog) -> Wait | None:
    for group in branch.queue.resource_groups:
        for name in (each.flavor for each in group.flavors):
            flavor = catalog.flavors.get(name)
            if flavor is None:
                message = f'{branch.name} uses the ResourceFlavor "{name}", which does not exist.'
                return misconfigured("flavors", name, message)
            if flavor.topology and flavor.topology not in catalog.topologies:
                message = f'ResourceFlavor "{name}" uses the Topology "{flavor.topology}", which does not exist.'
                return misconfigured("topologies", flavor.topology, message)
    return None


def _root_fault(top: Branch, tree: Mapping[str, Branch]) -> Wait | None:
    parent = top.queue.parent
    if parent in tree:
        return misconfigured("queues", parent, f"{parent} is its own ancestor. Break the cycle.")
    if parent:
        return misconfigured("queues", parent, f"{top.name} belongs to {parent}, which does not exist.")
    return None


def grow(catalog: Catalog) -> dict[str, Branch]:
    """Builds the tree with nothing charged. A fault makes only its own subtree inactive."""
    tree = {name: Branch(queue) for name, queue in sorted(catalog.queues.items())}
    faults = {branch: _own_fault(branch, catalog) for branch in tree.values()}
    for branch in tree.values():
        branch.path = tuple(_ancestry(branch, tree))
        holders = (each for each in branch.path if each.nominal or each.queue.kind == "ClusterQueue")
        branch.holder = next(holders, None)
        inherited = next((fault for each in branch.path if (fault := faults[each])), None)
        branch.inactive = inherited or _root_fault(branch.path[-1], tree)
    return tree
