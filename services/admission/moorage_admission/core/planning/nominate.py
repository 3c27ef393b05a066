"""Finds how a queue entry's first workload could start when its turn comes in queue order, or what it must wait for."""

from collections.abc import Iterator, Sequence

from moorage.model.placement import RefusalCause
from moorage.model.value import replace
from moorage.model.workload import Wait, WaitCause
from moorage.store import quota
from moorage.store.queue_tree import FlavorResource, OrderKey, QueueNode
from moorage.store.quota import Shortage
from moorage_admission.core.cluster.disruption_budgets import budgets_in_the_way
from moorage_admission.core.planning.exclusions import (
    defers,
    funding_of_plain_start,
    other_borrower,
    short_before_booking,
    short_beside_idle_booking,
    shortages_for,
    with_exclusions,
)
from moorage_admission.core.planning.nomination import Inadmissible, Nomination
from moorage_admission.core.planning.policy import Policy
from moorage_admission.core.planning.refusal_cache import RefusalCache
from moorage_admission.core.queue.backlog import QueueEntry, QueueingHint, until_a_reservation_changes
from moorage_admission.core.queue.flavors import FlavorOption
from moorage_admission.core.state.state import State
from moorage_admission.core.wait_reasons.in_backlog import (
    before_booking,
    behind_first,
    behind_reservation,
    beside_idle_booking,
    over_quota,
)


def _until_use_is(at_most: int, queue: QueueNode, wanted: FlavorResource, deferring: bool = False) -> QueueingHint:
    """Its level is what must be left below the ceiling, so that it still holds when that is edited."""
    return QueueingHint((queue, wanted, deferring), queue.ceiling.get(wanted, 0) - at_most)


def _short_of_quota(quota_queue: QueueNode, shortage: Shortage, needed: int, deferring: bool) -> Inadmissible:
    short_queue, wanted = shortage.queue, shortage.flavor_resource
    hints = [_until_use_is(shortage.limit - shortage.amount, short_queue, wanted, deferring)]
    # Less reaches the short queue once a queue below it has more of its private quota free.
    for queue in quota_queue.path[: quota_queue.path.index(short_queue)]:
        if private_in_use := min(queue.private.get(wanted, 0), queue.usage.used.get(wanted, 0)):
            hints.append(_until_use_is(private_in_use - 1, queue, wanted))
    if shortage.limit != short_queue.ceiling.get(wanted) and (borrower := other_borrower(quota_queue, wanted)):
        # It is kept from borrowing only while there is something to reclaim.
        hints.append(_until_use_is(borrower.quota.get(wanted, 0), borrower, wanted))
    return Inadmissible((over_quota(quota_queue, wanted, needed),), tuple(hints))


def _is_in_backlog(state: State, order_key: OrderKey) -> bool:
    return bool(state.backlog.class_of(order_key.uid)) and state.backlog.order_key_of(order_key.uid) == order_key


def behind(state: State, quota_queue: QueueNode, order_key: OrderKey) -> Wait | None:
    """Under strict order, who goes first."""
    if not (quota_queue.config.strict_fifo and quota_queue in state.backlog.everyone.lines):
        return None
    first = state.backlog.everyone.first_of(quota_queue).order_key
    # A workload that is only asked about is not in the backlog, or is there with another priority.
    if first == order_key or (order_key < first and not _is_in_backlog(state, order_key)):
        return None
    if (reserved := state.reservations.by_uid.get(order_key.uid)) and reserved.promised:
        return None
    return behind_first(state.workloads[first.uid], quota_queue)


def _until_it_stops_borrowing(quota_queue: QueueNode, option: FlavorOption) -> Iterator[QueueingHint]:
    for wanted, _ in quota.above_own_quota(quota_queue, option.demand):
        yield _until_use_is(quota_queue.quota[wanted] - option.demand[wanted], quota_queue, wanted)


def _obstacle(state: State, entry: QueueEntry, option: FlavorOption, refusals: RefusalCache) -> Inadmissible | None:
    """Why it cannot start without victims: it lacks quota, or placement has refused its shape."""
    if never := refusals.for_want_of_nodes(option):
        return never
    shortages, reserved = shortages_for(state, entry, option)
    if shortages:
        needed = option.demand[shortages[0].flavor_resource]
        deferring = defers(state, entry, option)
        short = _short_of_quota(entry.quota_queue, shortages[0], needed, deferring)
        if state.bookings.by_name and short_before_booking(state, entry, option.demand):
            return replace(short, waits=(before_booking(entry.quota_queue),))
        if state.bookings.by_name and short_beside_idle_booking(state, entry.quota_queue, option.demand):
            return replace(short, waits=(beside_idle_booking(entry.quota_queue),))
        if deferring or reserved:
            short = replace(short, hints=(*short.hints, *_until_it_stops_borrowing(entry.quota_queue, option)))
        if not reserved:
            return short
        wait = behind_reservation(state.workloads[reserved.order_key.uid], "quota is")
        return Inadmissible((wait,), (*short.hints, until_a_reservation_changes(entry.quota_queue)))
    refused = refusals.get(option)
    if refused and option.gang.held_nodes and option.milli_gpus <= state.fleet.free_milli_gpus:
        refusal, rivals = refused.waits[0].refusal, state.reservations.holding_nodes.values()
        others = (each for each in rivals if each.entry is not entry)
        reserved = next((each for each in others if not each.node_set.isdisjoint(option.gang.held_nodes)), None)
        if refusal and refusal.cause is RefusalCause.FULL_NOW and reserved:
            wait = replace(behind_reservation(state.workloads[reserved.order_key.uid], "nodes are"), refusal=refusal)
            return replace(refused, waits=(wait,))
    return refused


def _lacks_room(wait: Wait) -> bool:
    return not wait.refusal or wait.refusal.largest_gang < max(wait.refusal.asked, 1)


def _why_it_cannot_evict(entry: QueueEntry) -> list[Wait]:
    """A brake or a disruption budget forbids the evictions, or they could free the quota but not the nodes."""
    refused = entry.refused.values()
    forbidden = [each for each in refused if each.cause is WaitCause.PAUSED or budgets_in_the_way(each.refusal)]
    return (forbidden or [each for each in refused if _lacks_room(each)])[:1]


def _grows_a_funded_run(state: State, entry: QueueEntry) -> bool:
    """If it started unfunded, its pods would have that run's protection out of turn."""
    # What a hub only offers is not among the workloads.
    workload = state.workloads.get(entry.first.uid) if state.growing.request_of else None
    growth = workload.spec.growth if workload and entry.quota_queue.has_budgets else None
    account = state.usage.accounts.get(growth.uid) if growth else None
    return bool(account and account.funded)


def nominate(policy: Policy, entry: QueueEntry) -> Nomination | Inadmissible:
    if wait := behind(policy.state, entry.quota_queue, entry.first):
        return Inadmissible((wait,), (QueueingHint(entry.quota_queue),))
    if _grows_a_funded_run(policy.state, entry):
        wait = Wait(WaitCause.BEHIND, "It adds to a funded run, and so waits for its queue's turn under the budget.")
        return Inadmissible((wait,), (QueueingHint(entry.quota_queue),))
    wholes = [each.whole for each in entry.options if each.whole]
    if wholes and isinstance(outcome := _best_among(policy, entry, wholes), Nomination):
        return outcome
    return _best_among(policy, entry, entry.options)


def _in_flavor(policy: Policy, entry: QueueEntry, plain: FlavorOption) -> Nomination | list[Inadmissible]:
    """It evicts only if it cannot start on any idle nodes to which it has a right."""
    state, refusals = policy.state, policy.refusals
    obstacles: list[tuple[FlavorOption, Inadmissible]] = []
    for option in with_exclusions(state, entry, plain):
        if not (obstacle := _obstacle(state, entry, option, refusals)):
            borrows = len(entry.options) > 1 and quota.height(entry.quota_queue, option.demand) > 0
            return Nomination(entry, entry.first, option, option.gang, funding_of_plain_start(entry), borrows=borrows)
        obstacles.append((option, obstacle))
    for option, _ in obstacles:
        if refusals.allows_eviction(option) and (preemption := policy.next_preemption(entry, option)):
            return preemption
    return [obstacle for _, obstacle in obstacles]


def _best_among(policy: Policy, entry: QueueEntry, options: Sequence[FlavorOption]) -> Nomination | Inadmissible:
    """Looks through the flavors as the queue's fungibility says, and takes the best that it saw."""
    fungibility = entry.quota_queue.config.fungibility
    obstacles: list[Inadmissible] = []
    seen: list[Nomination] = []
    for option in options:
        if not isinstance(found := _in_flavor(policy, entry, option), Nomination):
            obstacles += found
            continue
        if len(entry.options) == 1:
            return found
        seen.append(found)
        looks_further = (found.borrows and fungibility.look_past_borrowing) or (
            found.evicts and not fungibility.stop_at_preemption
        )
        if not looks_further:
            break
    if seen and fungibility.prefer_preemption:
        return min(seen, key=lambda each: (each.borrows, each.evicts))
    if seen:
        return min(seen, key=lambda each: (each.evicts, each.borrows))
    waits = (*_why_it_cannot_evict(entry), *(wait for each in obstacles for wait in each.waits))
    return Inadmissible(waits, tuple(hint for each in obstacles for hint in each.hints))
