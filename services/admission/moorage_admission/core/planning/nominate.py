"""Decides what to ask placement for a lane's first workload, or what the lane must wait for."""

from moorage.model.placement import Refusal, RefusalCause
from moorage.model.quantities import shown
from moorage.model.value import Value, replace
from moorage.model.workload import Shortfall, Wait, WaitCause
from moorage.store.queue_tree import FlavorResource, OrderKey, QueueNode
from moorage_admission.core.accounting import quota
from moorage_admission.core.accounting.quota import Shortage
from moorage_admission.core.cluster.disruption_budgets import budgets_in_the_way
from moorage_admission.core.planning.exclusions import defers, shortages_for, with_exclusions
from moorage_admission.core.policy.quota.preemption import PreemptionStrategy, preemption_strategies
from moorage_admission.core.queue.backlog import FleetEvent, QueueEntry, QueueingHint
from moorage_admission.core.queue.flavors import FlavorOption
from moorage_admission.core.state.reservations import ActiveReservation
from moorage_admission.core.state.state import State

# A gang that used up the solver's time would stall every cycle if it were tried at each change.
SOLVER_RETRY_MS = 30_000

_CAUSES = {
    RefusalCause.NEVER_FITS: WaitCause.NEVER_FITS,
    RefusalCause.FULL_NOW: WaitCause.FULL_NOW,
    RefusalCause.OUT_OF_TIME: WaitCause.SOLVER_OUT_OF_TIME,
    RefusalCause.INVALID: WaitCause.MISCONFIGURED,
}
_NEARNESS = (
    WaitCause.PAUSED,
    WaitCause.FULL_NOW,
    WaitCause.SOLVER_OUT_OF_TIME,
    WaitCause.BEHIND,
    WaitCause.OVER_QUOTA,
    WaitCause.NEVER_FITS,
)


class Inadmissible(Value, frozen=True):
    waits: tuple[Wait, ...]
    hints: tuple[QueueingHint, ...]


class Nomination(Value, frozen=True):
    option: FlavorOption
    strategy: PreemptionStrategy | None = None


def wait_for(refusal: Refusal) -> Wait:
    return Wait(_CAUSES[refusal.cause], refusal.message, refusal)


def about_quota(refusal: Refusal) -> Refusal:
    """The refusal of victims for an order, which says nothing about nodes."""
    return Refusal(RefusalCause.FULL_NOW, refusal.message, asked=1, largest_gang=1, caps=refusal.caps)


def _lacks_room(wait: Wait) -> bool:
    return not wait.refusal or wait.refusal.largest_gang < max(wait.refusal.asked, 1)


def nearest_to_start(state: State, waits: list[Wait] | tuple[Wait, ...]) -> Wait:
    """Of several reasons, the one that is nearest to a start."""

    def distance(wait: Wait) -> tuple[int, bool]:
        short = wait.shortfall
        never = short and short.needed > state.tree[short.queue].potential[FlavorResource(short.flavor, short.resource)]
        return _NEARNESS.index(wait.cause) if wait.cause in _NEARNESS else len(_NEARNESS), bool(never)

    return min(waits, key=distance) if len(waits) > 1 else waits[0]


class RefusalCache:
    """Placement's refusals by shape. Each stands until something changes that could help."""

    def __init__(self) -> None:
        self._by_event: dict[FleetEvent, dict[bytes, Inadmissible]] = {event: {} for event in FleetEvent}
        # The shapes that are known to fit the empty fleet.
        self.possible: set[bytes] = set()

    def add(self, option: FlavorOption, refusal: Refusal, now_ms: int) -> None:
        match refusal.cause:
            case RefusalCause.FULL_NOW:
                event, level = FleetEvent.ROOM, option.gpus
            case RefusalCause.OUT_OF_TIME:
                event, level = FleetEvent.CLOCK, now_ms + SOLVER_RETRY_MS
            case _:
                event, level = FleetEvent.NODES, 0
        # What can never fit is the same gang whichever nodes are barred to it.
        shape = option.shape if event is FleetEvent.NODES else option.shape_with_exclusions
        self._by_event[event][shape] = Inadmissible((wait_for(refusal),), (QueueingHint(event, level, shape),))

    def get(self, option: FlavorOption) -> Inadmissible | None:
        known, shape = self._by_event, option.shape_with_exclusions
        return (
            known[FleetEvent.NODES].get(option.shape)
            or known[FleetEvent.ROOM].get(shape)
            or known[FleetEvent.CLOCK].get(shape)
        )

    def allows_eviction(self, option: FlavorOption) -> bool:
        refused = self.get(option)
        return refused is None or refused.waits[0].cause is WaitCause.FULL_NOW

    def expire(self, event: FleetEvent, level: int) -> None:
        known = self._by_event[event]
        if event is FleetEvent.NODES:
            self.possible.clear()
        if event is FleetEvent.CLOCK and known:
            self._by_event[event] = {shape: each for shape, each in known.items() if each.hints[0].level > level}
        else:
            known.clear()


def over_quota(quota_queue: QueueNode, shortage: Shortage, needed: int, deferring: bool) -> Inadmissible:
    flavor_resource = shortage.flavor_resource
    available, most = quota.available(quota_queue, flavor_resource), quota_queue.potential[flavor_resource]
    left, whole = (
        shown(available, flavor_resource.resource),
        shown(quota_queue.nominal[flavor_resource], flavor_resource.resource),
    )
    has = f"has {left} of its {whole} left"
    if most > quota_queue.nominal[flavor_resource] or available < quota_queue.nominal[
        flavor_resource
    ] - quota_queue.usage.used.get(flavor_resource, 0):
        has = f"can get {left} now, within its quota of {whole} or by borrowing"
    if needed > most:
        has = f"can never hold more than {shown(most, flavor_resource.resource)}"
    flavor, resource = flavor_resource
    message = f'It needs {shown(needed, resource)} {resource} of flavor "{flavor}", and {quota_queue.name} {has}.'
    hints = [
        QueueingHint(
            (shortage.queue, flavor_resource, deferring), shortage.amount - shortage.queue.ceiling[flavor_resource]
        )
    ]
    # Less reaches the short queue once a queue below it has more of its private quota free.
    for queue in quota_queue.path[: quota_queue.path.index(shortage.queue)]:
        if kept := min(queue.private.get(flavor_resource, 0), queue.usage.used.get(flavor_resource, 0)):
            hints.append(QueueingHint((queue, flavor_resource, False), 1 - kept))
    shortfall = Shortfall(quota_queue.name, flavor_resource.flavor, flavor_resource.resource, needed, available)
    return Inadmissible((Wait(WaitCause.OVER_QUOTA, message, shortfall=shortfall),), tuple(hints))


def behind(state: State, quota_queue: QueueNode, order_key: OrderKey) -> Wait | None:
    """Under strict order, who goes first."""
    if not (quota_queue.config.strict_fifo and quota_queue in state.backlog.everyone.lines):
        return None
    first = state.backlog.everyone.first_of(quota_queue)[1][0]
    # One that is only asked about is in no line.
    if first == order_key or (order_key < first and not state.backlog.class_of(order_key.uid)):
        return None
    if (reserved := state.reservations.by_uid.get(order_key.uid)) and reserved.promised:
        return None
    spec = state.workloads[first.uid].spec
    message = f"It is behind {spec.namespace}/{spec.name}, and {quota_queue.name} keeps strict order."
    return Wait(WaitCause.BEHIND, message, workloads=(first.uid,))


def _untried_strategy(
    state: State, entry: QueueEntry, option: FlavorOption, refusals: RefusalCache
) -> PreemptionStrategy | None:
    if not refusals.allows_eviction(option):
        return None
    return next(
        (strategy for strategy in preemption_strategies(state, entry, option) if strategy.key not in entry.refused),
        None,
    )


def can_ever_start(entry: QueueEntry, option: FlavorOption, refusals: RefusalCache) -> bool:
    potential, refused = entry.quota_queue.potential, refusals.get(option)
    if refused and refused.waits[0].cause in (WaitCause.NEVER_FITS, WaitCause.MISCONFIGURED):
        return False
    return all(amount <= potential[flavor_resource] for flavor_resource, amount in option.demand.items())


def _behind_reservation(state: State, reserved: ActiveReservation, what: str) -> Wait:
    spec = state.workloads[reserved.order_key.uid].spec
    message = f"It is behind {spec.namespace}/{spec.name}, for which {what} reserved."
    return Wait(WaitCause.BEHIND, message, workloads=(spec.uid,))


def _block(state: State, entry: QueueEntry, option: FlavorOption, refusals: RefusalCache) -> Inadmissible | None:
    shortages, reserved = shortages_for(state, entry, option)
    if shortages:
        blocked = over_quota(
            entry.quota_queue, shortages[0], option.demand[shortages[0].flavor_resource], defers(state, entry, option)
        )
        return replace(blocked, waits=(_behind_reservation(state, reserved, "quota is"),)) if reserved else blocked
    refused = refusals.get(option)
    refusal = refused.waits[0].refusal if refused and option.gang.held_nodes else None
    standing = state.reservations.in_pool(option.pool) if refusal else None
    if (
        refused
        and standing
        and standing.terms.nodes
        and option.gpus <= state.fleet.free_gpus
        and refusal
        and refusal.cause is RefusalCause.FULL_NOW
    ):
        return replace(refused, waits=(replace(_behind_reservation(state, standing, "nodes are"), refusal=refusal),))
    return refused


def nominate(state: State, entry: QueueEntry, refusals: RefusalCache) -> Nomination | Inadmissible:
    """Looks through the flavors as the queue's fungibility says, and takes the best that it saw."""
    quota_queue, policy = entry.quota_queue, entry.quota_queue.config.fungibility
    if wait := behind(state, quota_queue, entry.first):
        return Inadmissible((wait,), (QueueingHint(quota_queue),))
    blocks: list[Inadmissible] = []
    seen: list[tuple[tuple[bool, bool], Nomination]] = []
    for option in (each for plain in entry.options for each in with_exclusions(state, entry, plain)):
        block = _block(state, entry, option, refusals)
        strategy = _untried_strategy(state, entry, option, refusals) if block else None
        if block and not strategy:
            blocks.append(block)
            continue
        if len(entry.options) == 1:
            return Nomination(option, strategy)
        evicts, borrows = (
            strategy is not None,
            strategy.borrows if strategy else quota.height(quota_queue, option.demand) > 0,
        )
        seen.append(
            ((borrows, evicts) if policy.prefer_preemption else (evicts, borrows), Nomination(option, strategy))
        )
        if not (borrows and policy.look_past_borrowing) and (policy.stop_at_preemption or not evicts):
            break
    if seen:
        return min(seen, key=lambda each: each[0])[1]
    # Where a brake or a disruption budget bars the evictions, or they could free the quota but not the nodes, that is
    # the reason.
    refused = entry.refused.values()
    barred = [w for w in refused if w.cause is WaitCause.PAUSED or budgets_in_the_way(w.refusal)]
    no_room = barred or [w for w in refused if _lacks_room(w)]
    waits = (*no_room[:1], *(wait for block in blocks for wait in block.waits))
    return Inadmissible(waits, tuple(hint for block in blocks for hint in block.hints))
