"""Remembers what placement has refused, so that it is not asked again until something could help."""

from collections.abc import Callable
from operator import ge, le
from typing import Generic, TypeVar

from moorage.model.placement import GangRequest, Refusal, RefusalCause
from moorage.model.value import fingerprint, replace
from moorage.model.workload import Wait, WaitCause
from moorage.store.quota import could_ever_hold
from moorage_admission.core.planning.nomination import Inadmissible, Nomination
from moorage_admission.core.queue.backlog import FleetEvent, QueueEntry, QueueingHint
from moorage_admission.core.queue.flavors import FlavorOption
from moorage_admission.core.wait_reasons.in_backlog import wait_for

K = TypeVar("K")
V = TypeVar("V")

# A gang that used up the solver's time would stall every cycle if it were tried at each change.
SOLVER_RETRY_MS = 30_000


def stands_until_nodes_change(refusal: Refusal) -> bool:
    return refusal.awaits_nodes or refusal.cause in (RefusalCause.NEVER_FITS, RefusalCause.INVALID)


_Amounts = tuple[int, ...]


class _Bounds(Generic[K, V]):
    """Facts that hold for a key with some host requests, and so with all that are larger, or all that are smaller."""

    def __init__(self, implies: Callable[[int, int], bool]) -> None:
        self._implies = implies
        self._known: dict[K, list[tuple[_Amounts, V]]] = {}

    def get(self, key: K, amounts: _Amounts) -> V | None:
        for bound, fact in self._known.get(key, ()):
            if all(map(self._implies, bound, amounts)):
                return fact
        return None

    def add(self, key: K, bound: _Amounts, fact: V) -> None:
        others = [each for each in self._known.get(key, ()) if not all(map(self._implies, bound, each[0]))]
        self._known[key] = [(bound, fact), *others]

    def clear(self) -> None:
        self._known.clear()

    def keep_only(self, holds: Callable[[V], bool]) -> None:
        """It must be the same for all the facts of a key."""
        self._known = {key: facts for key, facts in self._known.items() if holds(facts[0][1])}


class RefusalCache:
    """Placement's refusals by shape. Each stands until something changes that could help.

    A gang that finds no room stands for all that are like it and ask for more, and they wait on one wait list.
    """

    def __init__(self) -> None:
        self._by_event: dict[FleetEvent, dict[bytes, Inadmissible]] = {FleetEvent.NODES: {}, FleetEvent.CLOCK: {}}
        self._no_room = _Bounds[bytes, Inadmissible](le)
        # By all else that was asked, as of one count of the fleet's changes.
        self._no_victims, self._no_victims_at = _Bounds[bytes, Wait](le), -1
        self._fit_empty_fleet = _Bounds[bytes, bool](ge)

    def add(self, option: FlavorOption, refusal: Refusal, now_ms: int) -> None:
        waits = (wait_for(refusal),)
        if refusal.cause is RefusalCause.FULL_NOW and not refusal.awaits_nodes:
            family, least = option.family + option.exclusion, option.host_requests
            least = (0,) * len(least) if refusal.lacks_accelerators else least
            hint = QueueingHint(FleetEvent.ROOM, option.milli_gpus, family + fingerprint(least))
            self._no_room.add(family, least, Inadmissible(waits, (hint,)))
            return
        if refusal.cause is RefusalCause.OUT_OF_TIME:
            hint = QueueingHint(FleetEvent.CLOCK, now_ms + SOLVER_RETRY_MS, option.shape_with_exclusions)
            self._by_event[FleetEvent.CLOCK][hint.tag] = Inadmissible(waits, (hint,))
        else:
            # What can never fit is the same gang whichever nodes are excluded.
            hint = QueueingHint(FleetEvent.NODES, 0, option.shape)
            self._by_event[FleetEvent.NODES][hint.tag] = Inadmissible(waits, (hint,))

    def note_possible(self, option: FlavorOption) -> None:
        """It would fit the empty fleet."""
        if not self._fit_empty_fleet.get(option.family, option.host_requests):
            self._fit_empty_fleet.add(option.family, option.host_requests, True)

    def remember(self, nomination: Nomination, refusal: Refusal, now_ms: int) -> None:
        """A refusal of victims holds for one entry alone. Any other holds for the shape, in every queue."""
        if not stands_until_nodes_change(refusal):
            self.note_possible(nomination.option)
        if nomination.evicts and refusal.cause is not RefusalCause.NEVER_FITS and not refusal.awaits_nodes:
            nomination.entry.refused[nomination.key] = wait_for(refusal)
        else:
            self.add(nomination.option, refusal, now_ms)

    def share_refusal_of_victims(
        self, option: FlavorOption, asked: GangRequest, refusal: Refusal, changes: int
    ) -> None:
        if self._no_victims_at != changes:
            self._no_victims.clear()
        if refusal.cause is RefusalCause.FULL_NOW and not refusal.awaits_nodes:
            self._no_victims_at = changes
            self._no_victims.add(_apart_from_requests(option, asked), option.host_requests, wait_for(refusal))

    def shared_refusal_of_victims(self, option: FlavorOption, asked: GangRequest, changes: int) -> Wait | None:
        if self._no_victims_at != changes:
            return None
        return self._no_victims.get(_apart_from_requests(option, asked), option.host_requests)

    def get(self, option: FlavorOption) -> Inadmissible | None:
        return (
            self.for_want_of_nodes(option)
            or self._no_room.get(option.family + option.exclusion, option.host_requests)
            or self._by_event[FleetEvent.CLOCK].get(option.shape_with_exclusions)
        )

    def for_want_of_nodes(self, option: FlavorOption) -> Inadmissible | None:
        """Set if it would not fit even with every pod gone."""
        return self._by_event[FleetEvent.NODES].get(option.shape)

    def is_untried(self, option: FlavorOption) -> bool:
        is_possible = self._fit_empty_fleet.get(option.family, option.host_requests)
        return not (option.order or is_possible or self.for_want_of_nodes(option))

    def allows_eviction(self, option: FlavorOption) -> bool:
        refused = self.get(option)
        return refused is None or (refused.waits[0].cause is WaitCause.FULL_NOW and not self.for_want_of_nodes(option))

    def expire(self, event: FleetEvent, level: int) -> None:
        if event is FleetEvent.ROOM:
            self._no_room.keep_only(lambda refused: refused.hints[0].level > level)
        elif event is FleetEvent.NODES:
            self._no_room.clear()
            self._fit_empty_fleet.clear()
            self._by_event[event].clear()
        elif known := self._by_event.get(event):
            self._by_event[event] = {shape: each for shape, each in known.items() if each.hints[0].level > level}


def _apart_from_requests(option: FlavorOption, asked: GangRequest) -> bytes:
    return option.family + fingerprint(replace(asked, pod_sets=()))


def can_ever_start(entry: QueueEntry, option: FlavorOption, refusals: RefusalCache) -> bool:
    return not refusals.for_want_of_nodes(option) and could_ever_hold(entry.quota_queue, option.demand)
