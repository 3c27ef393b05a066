"""Decides what to ask placement for a lane's first workload, or what the lane must wait for."""

from moorage.model.placement import Refusal, RefusalCause
from moorage.model.quantities import shown
from moorage.model.value import Value, replace
from moorage.model.workload import Shortfall, Wait, WaitCause
from moorage.store.queue_tree import Branch, Slot, Ticket
from moorage_admission.core.accounting import quota
from moorage_admission.core.accounting.quota import Shortage
from moorage_admission.core.cluster.disruption_budgets import budgets_in_the_way
from moorage_admission.core.planning.exclusions import defers, fenced, shortages_for
from moorage_admission.core.policy.quota.preemption import Way, ways_for
from moorage_admission.core.queue.backlog import Lane, Obstacle, Signal
from moorage_admission.core.queue.flavors import Option
from moorage_admission.core.state.reservations import Reserved
from moorage_admission.core.state.state import State

# A gang that used up the solver's time would stall every cycle if it were tried at each change.
SOLVER_RETRY_MS = 30_000

_CAUSES = {
    RefusalCause.NEVER_FITS: WaitCause.NEVER_FITS,
    RefusalCause.FULL_NOW: WaitCause.FULL_NOW,
    RefusalCause.OUT_OF_TIME: WaitCause.SOLVER_OUT_OF_TIME,
    RefusalCause.INVALID: WaitCause.MISCONFIGURED,
}
_HOPE = (
    WaitCause.PAUSED,
    WaitCause.FULL_NOW,
    WaitCause.SOLVER_OUT_OF_TIME,
    WaitCause.BEHIND,
    WaitCause.OVER_QUOTA,
    WaitCause.NEVER_FITS,
)


class Blocked(Value, frozen=True):
    waits: tuple[Wait, ...]
    obstacles: tuple[Obstacle, ...]


class Attempt(Value, frozen=True):
    option: Option
    way: Way | None = None


def wait_for(refusal: Refusal) -> Wait:
    return Wait(_CAUSES[refusal.cause], refusal.message, refusal)


def about_quota(refusal: Refusal) -> Refusal:
    """The refusal of victims for an order, which says nothing about nodes."""
    return Refusal(RefusalCause.FULL_NOW, refusal.message, asked=1, largest_gang=1, caps=refusal.caps)


def _lacks_room(wait: Wait) -> bool:
    return not wait.refusal or wait.refusal.largest_gang < max(wait.refusal.asked, 1)


def most_hopeful(state: State, waits: list[Wait] | tuple[Wait, ...]) -> Wait:
    """Of several reasons, the one that is nearest to a start."""

    def distance(wait: Wait) -> tuple[int, bool]:
        short = wait.shortfall
        never = short and short.needed > state.tree[short.queue].potential[Slot(short.flavor, short.resource)]
        return _HOPE.index(wait.cause) if wait.cause in _HOPE else len(_HOPE), bool(never)

    return min(waits, key=distance) if len(waits) > 1 else waits[0]


class Refusals:
    """Placement's refusals by shape. Each stands until something changes that could help."""

    def __init__(self) -> None:
        self._by_signal: dict[Signal, dict[bytes, Blocked]] = {signal: {} for signal in Signal}
        # The shapes that are known to fit the empty fleet.
        self.possible: set[bytes] = set()

    def add(self, option: Option, refusal: Refusal, now_ms: int) -> None:
        match refusal.cause:
            case RefusalCause.FULL_NOW:
                signal, level = Signal.ROOM, option.gpus
            case RefusalCause.OUT_OF_TIME:
                signal, level = Signal.CLOCK, now_ms + SOLVER_RETRY_MS
            case _:
                signal, level = Signal.NODES, 0
        # What can never fit is the same gang whichever nodes are barred to it.
        shape = option.shape if signal is Signal.NODES else option.fenced_shape
        self._by_signal[signal][shape] = Blocked((wait_for(refusal),), (Obstacle(signal, level, shape),))

    def get(self, option: Option) -> Blocked | None:
        known, shape = self._by_signal, option.fenced_shape
        return known[Signal.NODES].get(option.shape) or known[Signal.ROOM].get(shape) or known[Signal.CLOCK].get(shape)

    def allows_eviction(self, option: Option) -> bool:
        refused = self.get(option)
        return refused is None or refused.waits[0].cause is WaitCause.FULL_NOW

    def expire(self, signal: Signal, level: int) -> None:
        known = self._by_signal[signal]
        if signal is Signal.NODES:
            self.possible.clear()
        if signal is Signal.CLOCK and known:
            self._by_signal[signal] = {shape: each for shape, each in known.items() if each.obstacles[0].level > level}
        else:
            known.clear()


def over_quota(holder: Branch, shortage: Shortage, needed: int, deferring: bool) -> Blocked:
    slot = shortage.slot
    available, most = quota.available(holder, slot), holder.potential[slot]
    left, whole = shown(available, slot.resource), shown(holder.nominal[slot], slot.resource)
    has = f"has {left} of its {whole} left"
    if most > holder.nominal[slot] or available < holder.nominal[slot] - holder.used.get(slot, 0):
        has = f"can get {left} now, within its quota of {whole} or by borrowing"
    if needed > most:
        has = f"can never hold more than {shown(most, slot.resource)}"
    message = (
        f'It needs {shown(needed, slot.resource)} {slot.resource} of flavor "{slot.flavor}", and {holder.name} {has}.'
    )
    obstacles = [Obstacle((shortage.branch, slot, deferring), shortage.amount - shortage.branch.ceiling[slot])]
    # Less reaches the short queue once a queue below it has more of its private quota free.
    for branch in holder.path[: holder.path.index(shortage.branch)]:
        if kept := min(branch.private.get(slot, 0), branch.used.get(slot, 0)):
            obstacles.append(Obstacle((branch, slot, False), 1 - kept))
    shortfall = Shortfall(holder.name, slot.flavor, slot.resource, needed, available)
    return Blocked((Wait(WaitCause.OVER_QUOTA, message, shortfall=shortfall),), tuple(obstacles))


def behind(state: State, holder: Branch, ticket: Ticket) -> Wait | None:
    """Under strict order, who goes first."""
    if not (holder.queue.strict_fifo and holder in state.backlog.everyone.lines):
        return None
    first = state.backlog.everyone.first_of(holder)[1][0]
    # One that is only asked about is in no line.
    if first == ticket or (ticket < first and not state.backlog.bucket_of(ticket.uid)):
        return None
    if (reserved := state.reservations.by_uid.get(ticket.uid)) and reserved.promised:
        return None
    spec = state.workloads[first.uid].spec
    message = f"It is behind {spec.namespace}/{spec.name}, and {holder.name} keeps strict order."
    return Wait(WaitCause.BEHIND, message, workloads=(first.uid,))


def _untried_way(state: State, lane: Lane, option: Option, refusals: Refusals) -> Way | None:
    if not refusals.allows_eviction(option):
        return None
    return next((way for way in ways_for(state, lane, option) if way.key not in lane.refused), None)


def can_ever_start(lane: Lane, option: Option, refusals: Refusals) -> bool:
    potential, refused = lane.holder.potential, refusals.get(option)
    if refused and refused.waits[0].cause in (WaitCause.NEVER_FITS, WaitCause.MISCONFIGURED):
        return False
    return all(amount <= potential[slot] for slot, amount in option.demand.items())


def _behind_reservation(state: State, reserved: Reserved, what: str) -> Wait:
    spec = state.workloads[reserved.ticket.uid].spec
    message = f"It is behind {spec.namespace}/{spec.name}, for which {what} reserved."
    return Wait(WaitCause.BEHIND, message, workloads=(spec.uid,))


def _block(state: State, lane: Lane, option: Option, refusals: Refusals) -> Blocked | None:
    shortages, reserved = shortages_for(state, lane, option)
    if shortages:
        blocked = over_quota(lane.holder, shortages[0], option.demand[shortages[0].slot], defers(state, lane, option))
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


def verdict(state: State, lane: Lane, refusals: Refusals) -> Attempt | Blocked:
    """Looks through the flavors as the queue's fungibility says, and takes the best that it saw."""
    holder, policy = lane.holder, lane.holder.queue.fungibility
    if wait := behind(state, holder, lane.bucket.tickets[0]):
        return Blocked((wait,), (Obstacle(holder),))
    blocks: list[Blocked] = []
    seen: list[tuple[tuple[bool, bool], Attempt]] = []
    for option in (each for plain in lane.options for each in fenced(state, lane, plain)):
        block = _block(state, lane, option, refusals)
        way = _untried_way(state, lane, option, refusals) if block else None
        if block and not way:
            blocks.append(block)
            continue
        if len(lane.options) == 1:
            return Attempt(option, way)
        evicts, borrows = way is not None, way.borrows if way else quota.height(holder, option.demand) > 0
        seen.append(((borrows, evicts) if policy.prefer_preemption else (evicts, borrows), Attempt(option, way)))
        if not (borrows and policy.look_past_borrowing) and (policy.stop_at_preemption or not evicts):
            break
    if seen:
        return min(seen, key=lambda each: each[0])[1]
    # Where a brake or a disruption budget bars the evictions, or they could free the quota but not the nodes, that is
    # the reason.
    refused = lane.refused.values()
    barred = [w for w in refused if w.cause is WaitCause.PAUSED or budgets_in_the_way(w.refusal)]
    no_room = barred or [w for w in refused if _lacks_room(w)]
    waits = (*no_room[:1], *(wait for block in blocks for wait in block.waits))
    return Blocked(waits, tuple(obstacle for block in blocks for obstacle in block.obstacles))
