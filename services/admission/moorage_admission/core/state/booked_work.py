"""What bookings mean for one workload: where it waits, which nodes it may use, and how long it is protected."""

from collections import Counter
from typing import TYPE_CHECKING

from moorage.model.sizes import at_minimum
from moorage.model.workload import Funding, Wait, Workload
from moorage.store.queue_tree import FlavorResource, QueueNode
from moorage.store.transitions import changed
from moorage_admission.core.accounting.accounts import order_key_for
from moorage_admission.core.cluster.allocations import held_above_minimum, held_by, less, nodes_of_minimum
from moorage_admission.core.queue.backlog import EquivalenceClass, QueueEntry
from moorage_admission.core.state.bookings import ActiveBooking, turnover_ms
from moorage_admission.core.wait_reasons import bookings as reasons

if TYPE_CHECKING:
    from moorage_admission.core.state.state import State


def entries_in(state: "State", booking: ActiveBooking, equivalents: EquivalenceClass) -> list[QueueEntry]:
    """Those in the booking's queue, or below it."""
    owner = state.tree.get(state.catalog.present_name(booking.config.queue))
    return [each for each in equivalents.entries if owner in each.queue.path]


def hindrance(state: "State", booking: ActiveBooking, workload: Workload, found: EquivalenceClass) -> Wait | None:
    config = booking.config
    if not entries_in(state, booking, found):
        return reasons.of_another_queue(config, found.entries[0].queue.name)
    needed = state.catalog.accelerators.of_gang(at_minimum(workload.spec.pod_sets))
    if 0 < booking.milli_gpus < needed and len(config.nodes) == config.node_count:
        return reasons.too_small(config, needed, booking.milli_gpus)
    return None if booking.has_begun else reasons.not_begun(config)


def enqueue(state: "State", workload: Workload, name: str) -> Workload:
    """Puts it in its booking's line, unless something keeps it out."""
    queue, priority, found = state.classifier.classify(workload, apart=True)
    booking, order_key = state.bookings.by_name.get(name), order_key_for(workload, priority)
    if isinstance(found, Wait) or not booking:
        wait = found if isinstance(found, Wait) else reasons.unknown(name)
    elif obstacle := hindrance(state, booking, workload, found) or state.namespace_quotas.wait_of(workload, order_key):
        wait = obstacle
    else:
        state.bookings.file(booking, found, order_key)
        queue, wait = entries_in(state, booking, found)[0].queue.name, found.wait or reasons.no_room(booking.config)
    return changed(workload, queue=queue, priority=priority, wait=wait)


def outside(state: "State", booking: ActiveBooking) -> tuple[str, ...]:
    return tuple([name for name in state.fleet.names_in_order() if name not in booking.node_set])


def closed_to_start(
    state: "State", leaf: QueueNode, protection_ms: int, funding: Funding, entry: QueueEntry | None
) -> tuple[str, ...]:
    """`entry` is None for a run that is promoted or extended where it stands.

    A promise keeps its own nodes against the bookings that come after it.
    """
    limit_ms, leaving_ms = (entry.equivalents.limit_ms, entry.leaving_ms) if entry else (0, turnover_ms(leaf))
    is_funded = funding in (Funding.FUNDED, Funding.FAST)
    nodes = state.bookings.closed_to(state.now_ms, min(protection_ms, limit_ms or protection_ms), leaving_ms, is_funded)
    own = state.reservations.by_uid.get(entry.first.uid) if entry and nodes else None
    if not (own and own.promised):
        return nodes
    ahead = (each for each in state.bookings.on(own.node_set) if each.config.start_at_ms < own.terms.evict_at_ms)
    not_yet = {name for each in ahead for name in each.config.nodes}
    return tuple([n for n in nodes if n not in own.node_set or n in not_yet or state.bookings.is_in_use(n)])


def takes_booked_quota(state: "State", workload: Workload, booking: ActiveBooking) -> bool:
    """Whether its queue's quota would not cover the booking, this run, and the others that cannot be gone by then."""
    queue = state.tree.get(booking.config.queue)
    own = queue.quota_queue if queue else None
    if booking.has_begun or not (own and booking.quota_needed and own.name == workload.status.quota_queue):
        return False
    # Those that stand at its start. The runs in them are counted here, and not among the protected ones.
    booked, at_ms = Counter[FlavorResource](), booking.config.start_at_ms
    for each in state.bookings.by_name.values():
        theirs = state.tree.get(each.config.queue)
        if theirs and theirs.quota_queue is own and each.config.start_at_ms <= at_ms < each.config.end_at_ms:
            booked.update(each.quota_needed)
    held = less(held_by(workload), held_above_minimum(workload))
    others = state.usage.protected_or_leaving.at(own, at_ms, without={workload.spec.uid, *state.bookings.of_run})
    return any(
        what in held and held[what] + others.get(what, 0) + amount > own.quota.get(what, 0)
        for what, amount in booked.items()
    )


def protected_until_ms(state: "State", workload: Workload) -> int:
    """No longer than its own booking lasts, and never against another that needs its nodes or its quota."""
    bookings, until_ms = state.bookings, workload.status.protected_until_ms
    own, nodes = bookings.of_run.get(workload.spec.uid), nodes_of_minimum(workload)
    until_ms = own.config.end_at_ms if own else until_ms
    leaving_ms = state.terms_of(workload).leaving_ms(workload.spec)
    for booking in bookings.by_name.values():
        told_at_ms = max(state.now_ms, booking.config.start_at_ms - leaving_ms)
        if booking is not own and told_at_ms < until_ms:
            needs_nodes = not booking.node_set.isdisjoint(nodes)
            if needs_nodes or (not own and takes_booked_quota(state, workload, booking)):
                until_ms = told_at_ms
    return until_ms


def closed_to_more_ranks(state: "State", workload: Workload, protected_until_ms: int) -> tuple[str, ...]:
    """A run in a booking stays on its nodes. Others may use booked nodes as a start could."""
    if booking := state.bookings.of_run.get(workload.spec.uid):
        return outside(state, booking)
    leaving_ms = state.terms_of(workload).leaving_ms(workload.spec)
    return state.bookings.closed_to(state.now_ms, max(0, protected_until_ms - state.now_ms), leaving_ms)
