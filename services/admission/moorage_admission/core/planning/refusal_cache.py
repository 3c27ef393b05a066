"""Remembers what placement has refused, so that it is not asked again until something could help."""

from moorage.model.placement import Refusal, RefusalCause
from moorage.model.workload import WaitCause
from moorage.store.quota import could_ever_hold
from moorage_admission.core.planning.nomination import Inadmissible, Nomination
from moorage_admission.core.queue.backlog import FleetEvent, QueueEntry, QueueingHint
from moorage_admission.core.queue.flavors import FlavorOption
from moorage_admission.core.wait_reasons.in_backlog import wait_for

# A gang that used up the solver's time would stall every cycle if it were tried at each change.
SOLVER_RETRY_MS = 30_000


def stands_until_nodes_change(refusal: Refusal) -> bool:
    return refusal.awaits_nodes or refusal.cause in (RefusalCause.NEVER_FITS, RefusalCause.INVALID)


class RefusalCache:
    """Placement's refusals by shape. Each stands until something changes that could help."""

    def __init__(self) -> None:
        self._by_event: dict[FleetEvent, dict[bytes, Inadmissible]] = {event: {} for event in FleetEvent}
        # The shapes that are known to fit the empty fleet.
        self.possible: set[bytes] = set()

    def add(self, option: FlavorOption, refusal: Refusal, now_ms: int) -> None:
        match refusal.cause:
            case RefusalCause.FULL_NOW if not refusal.awaits_nodes:
                event, level = FleetEvent.ROOM, option.milli_gpus
            case RefusalCause.OUT_OF_TIME:
                event, level = FleetEvent.CLOCK, now_ms + SOLVER_RETRY_MS
            case _:
                event, level = FleetEvent.NODES, 0
        # What can never fit is the same gang whichever nodes are excluded.
        shape = option.shape if event is FleetEvent.NODES else option.shape_with_exclusions
        self._by_event[event][shape] = Inadmissible((wait_for(refusal),), (QueueingHint(event, level, shape),))

    def remember(self, nomination: Nomination, refusal: Refusal, now_ms: int) -> None:
        """A refusal of victims holds for one entry alone. Any other holds for the shape, in every queue."""
        if not stands_until_nodes_change(refusal):
            self.possible.add(nomination.option.shape)
        if nomination.evicts and refusal.cause is not RefusalCause.NEVER_FITS and not refusal.awaits_nodes:
            nomination.entry.refused[nomination.key] = wait_for(refusal)
        else:
            self.add(nomination.option, refusal, now_ms)

    def get(self, option: FlavorOption) -> Inadmissible | None:
        known, shape = self._by_event, option.shape_with_exclusions
        return (
            known[FleetEvent.NODES].get(option.shape)
            or known[FleetEvent.ROOM].get(shape)
            or known[FleetEvent.CLOCK].get(shape)
        )

    def for_want_of_nodes(self, option: FlavorOption) -> Inadmissible | None:
        """Set if it would not fit even with every pod gone."""
        return self._by_event[FleetEvent.NODES].get(option.shape)

    def is_untried(self, option: FlavorOption) -> bool:
        return not (option.order or option.shape in self.possible or self.for_want_of_nodes(option))

    def allows_eviction(self, option: FlavorOption) -> bool:
        refused = self.get(option)
        return refused is None or (refused.waits[0].cause is WaitCause.FULL_NOW and not self.for_want_of_nodes(option))

    def expire(self, event: FleetEvent, level: int) -> None:
        known = self._by_event[event]
        if event is FleetEvent.NODES:
            self.possible.clear()
        if event is FleetEvent.CLOCK and known:
            self._by_event[event] = {shape: each for shape, each in known.items() if each.hints[0].level > level}
        else:
            known.clear()


def can_ever_start(entry: QueueEntry, option: FlavorOption, refusals: RefusalCache) -> bool:
    return not refusals.for_want_of_nodes(option) and could_ever_hold(entry.quota_queue, option.demand)
