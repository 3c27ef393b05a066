"""A caller's fleet, and answers to batches of requests on it."""

from collections.abc import Iterator
from contextlib import ExitStack

from moorage.model.accelerators import Accelerators
from moorage.model.config_rules import check_accelerators
from moorage.model.errors import MoorageError, Reason
from moorage.model.fleet import Ranks
from moorage.model.placement import (
    AcceleratorWorths,
    Allocation,
    Answer,
    FleetChange,
    GangRequest,
    PlaceRequest,
    PlaceResponse,
    Plan,
    ProposeRequest,
    ProposeResponse,
    Refusal,
    RefusalCause,
)
from moorage.model.sizes import without_ranks
from moorage.model.validation import at_most, check_distinct, check_node, check_time
from moorage.model.value import replace
from moorage_placement.core.batch_caps import BatchCaps
from moorage_placement.core.index.fleet import Fleet
from moorage_placement.core.index.view import ViewCache
from moorage_placement.core.solver import Carryover, answer
from moorage_placement.core.validation import MAX_REQUESTS, check_allocation, check_request


def _shrunk(held: Allocation, given_up: tuple[int, ...]) -> Allocation:
    pairs = zip(held.pod_sets, held.ranks, strict=True)
    ranks = tuple(Ranks(without_ranks(own.nodes, given_up)) if each.min_count else own for each, own in pairs)
    charges = {name: max(0, n - held.pod_charges.get(name, 0) * len(given_up)) for name, n in held.charges.items()}
    return replace(held, ranks=ranks, charges=charges)


class Replica:
    def __init__(self) -> None:
        self.version = 0
        self._cache = ViewCache(Fleet())

    @property
    def size(self) -> int:
        return len(self._cache.fleet.names)

    def apply(self, change: FleetChange) -> None:
        """A change that is refused changes nothing."""
        if change.version != self.version + 1:
            message = f"got version {change.version} after {self.version}. Open a new stream and send the whole fleet."
            raise MoorageError(Reason.REPLICA_OUT_OF_STEP, message, field="change.version")
        for node in change.nodes:
            check_node(node)
        for allocation in change.allocations:
            check_allocation(allocation)
        if change.accelerators:
            check_accelerators(change.accelerators.worths)
            if change.accelerators.worths != self._cache.fleet.accelerators.configured:
                self._rebuild(Accelerators(change.accelerators.worths))
        self.version = change.version
        self._store(change)
        fleet = self._cache.fleet
        # Nodes that have left keep their ids until the fleet is built anew.
        if fleet.departures > max(1_000, len(fleet.names) // 2):
            self._rebuild(fleet.accelerators)

    def _rebuild(self, accelerators: Accelerators) -> None:
        old, self._cache = self._cache.fleet, ViewCache(Fleet(accelerators))
        allocations = tuple(allocation.spec for allocation in old.allocations.values())
        self._store(FleetChange(nodes=tuple(node for node in old.nodes if node.name), allocations=allocations))

    def _store(self, change: FleetChange) -> None:
        fleet = self._cache.fleet
        for name in change.removed_nodes:
            fleet.remove_node(name)
        for node in change.nodes:
            fleet.set_node(node.name, node)
        for name in change.removed_allocations:
            fleet.remove(name)
        for allocation in change.allocations:
            fleet.add(fleet.resolve(allocation))

    def propose(self, request: ProposeRequest) -> ProposeResponse:
        return ProposeResponse(answers=tuple(self.answers(request)), version=self.version)

    def answers(self, request: ProposeRequest) -> Iterator[Answer]:
        """Each plan sees the ones before it, and none stays once the iterator is exhausted or closed."""
        at_most(len(request.requests), MAX_REQUESTS, "requests", "requests")
        check_time(request.now_ms, "now_ms")
        if request.change:
            self.apply(request.change)
        caps, carryover = BatchCaps(), Carryover()
        with ExitStack() as plans:
            for number, gang in enumerate(request.requests, 1):
                result = self._answer(gang, request.now_ms, caps, carryover)
                yield result
                if result.plan and number < len(request.requests):
                    allocations = self._cache.fleet.allocations
                    victims = [allocations[victim.id].spec for victim in result.plan.victims]
                    caps.count(gang, victims, [(allocations[each.id].spec, each) for each in result.plan.shrinks])
                    self._assume(plans, f"\0plan {number}", gang, result.plan)
                elif request.stop_at_refusal:
                    return

    def _answer(self, request: GangRequest, now_ms: int, caps: BatchCaps, carryover: Carryover) -> Answer:
        try:
            check_request(request)
            return answer(self._cache, caps.narrowed(request), now_ms, carryover)
        except MoorageError as error:
            return Answer(refusal=Refusal(RefusalCause.INVALID, str(error)))

    def _assume(self, plans: ExitStack, name: str, request: GangRequest, plan: Plan) -> None:
        fleet = self._cache.fleet
        removed = [fleet.allocations[victim.id] for victim in plan.victims]
        added = [
            Allocation(f"{name} {victim.id}", allocation.spec.pod_sets, victim.moved_to)
            for victim, allocation in zip(plan.victims, removed, strict=True)
            if victim.moved_to
        ]
        changed = {each.id: fleet.allocations[each.id].spec for each in plan.shrinks}
        if request.repair:
            repaired = fleet.allocations[request.repair.allocation].spec
            changed[repaired.id] = replace(repaired, ranks=plan.ranks)
        else:
            added.append(Allocation(name, request.pod_sets, plan.ranks))
        changed |= {each.id: _shrunk(changed[each.id], each.ranks) for each in plan.shrinks}
        removed += map(fleet.allocations.__getitem__, changed)
        added += changed.values()
        plans.enter_context(fleet.assuming(removed, list(map(fleet.resolve, added))))


def as_proposal(request: PlaceRequest) -> ProposeRequest:
    """What a new replica must be sent to answer a self-contained call."""
    check_distinct((node.name for node in request.nodes), "nodes")
    check_distinct((allocation.id for allocation in request.allocations), "allocations")
    change = FleetChange(1, request.nodes, (), request.allocations, (), AcceleratorWorths(request.accelerators))
    return ProposeRequest(change, request.requests, request.now_ms)


def place(request: PlaceRequest) -> PlaceResponse:
    return PlaceResponse(Replica().propose(as_proposal(request)).answers)
