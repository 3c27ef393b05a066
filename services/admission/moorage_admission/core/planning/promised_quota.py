"""Whether every promise would still have its quota if more of it were protected."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from moorage.model.config import Reach
from moorage.model.workload import Funding
from moorage.store import quota
from moorage.store.queue_tree import Demand, FlavorResource, QueueNode
from moorage_admission.core.queue.backlog import QueueEntry
from moorage_admission.core.state.reservations import ActiveReservation, needed_until_ms
from moorage_admission.core.state.state import State


class Period(NamedTuple):
    """In which some quota cannot be taken back."""

    from_ms: int
    until_ms: int
    demand: Demand


def _period_of(reserved: ActiveReservation) -> Period:
    until_ms = needed_until_ms(reserved.entry, reserved.terms.promised_at_ms)
    return Period(reserved.terms.evict_at_ms, until_ms, reserved.option.demand)


def _booked(state: State, quota_queue: QueueNode) -> Iterator[Period]:
    for each in state.bookings.by_name.values():
        queue = state.tree.get(state.catalog.present_name(each.config.queue))
        if queue and queue.quota_queue is quota_queue:
            yield Period(each.config.start_at_ms, each.config.end_at_ms, each.quota_needed)


def _has_quota(state: State, quota_queue: QueueNode, promise: Period, others: Iterable[Period]) -> bool:
    """Once it is due, a promise that lacks quota may evict any unprotected run of its quota queue."""
    at_ms = promise.from_ms
    taken = [state.usage.protected.at(quota_queue, at_ms, without=state.bookings.of_run)]
    # One that is due later may start as early as this one.
    taken += [
        each.demand
        for each in (*others, *_booked(state, quota_queue))
        if each.from_ms < promise.until_ms and each.until_ms > at_ms
    ]
    # What it could borrow may be in use when the promise is due.
    return all(
        amount + sum(each.get(wanted, 0) for each in taken) <= quota_queue.quota[wanted]
        for wanted, amount in promise.demand.items()
    )


def _has_quota_beside(
    state: State, reserved: ActiveReservation, promises: list[ActiveReservation], protected: Demand
) -> bool:
    promise, others = _period_of(reserved), (_period_of(each) for each in promises if each is not reserved)
    return _has_quota(state, reserved.entry.quota_queue, promise, [*others, promise._replace(demand=protected)])


def _others_promises(state: State, quota_queue: QueueNode, entry: QueueEntry | None) -> list[ActiveReservation]:
    promises = state.reservations.promises_of(quota_queue) if quota_queue.nominal else ()
    return [each for each in promises if not (entry and each.entry.equivalents is entry.equivalents)]


def promises_in_cohort(state: State, quota_queue: QueueNode) -> list[ActiveReservation]:
    """Those of the other quota queues with which it shares quota."""
    return [
        each
        for each in state.reservations.keeping_quota.values()
        if each.promised
        and each.entry.quota_queue is not quota_queue
        and each.entry.quota_queue.path[-1] is quota_queue.path[-1]
    ]


class Handover(NamedTuple):
    """When a promise is due, some runs give up their quota and the promised one takes its own."""

    at_ms: int
    leaving: set[str]
    # In each queue above its own.
    taken: list[tuple[QueueNode, FlavorResource, int]]


def is_under_quota(reserved: ActiveReservation) -> bool:
    return not reserved.entry.quota_queue.has_budgets


def handover_of(state: State, reserved: ActiveReservation) -> Handover:
    """Any plan may count on the runs that are stopping already, so those are left out."""
    accounts = state.usage.accounts
    staying = {uid for uid in reserved.in_the_way(state.fleet) if uid in accounts and not accounts[uid].leaving}
    return Handover(reserved.terms.evict_at_ms, staying, reserved.kept)


def taken_by_promises(state: State, handovers: Iterable[Handover]) -> Counter[tuple[QueueNode, FlavorResource]]:
    """The most by which these will at any time have raised the use of each shared quota."""
    change, most = Counter[tuple[QueueNode, FlavorResource]](), Counter[tuple[QueueNode, FlavorResource]]()
    gone: set[str] = set()
    for _, leaving, taken in sorted(handovers, key=lambda each: each.at_ms):
        for account in filter(None, map(state.usage.accounts.get, leaving - gone)):
            for queue in account.quota_queue.path[1:]:
                change.subtract({(queue, wanted): amount for wanted, amount in account.held.items()})
        gone |= leaving
        change.update({(queue, wanted): amount for queue, wanted, amount in taken})
        most |= change
    return most


def fits_beside_promises(state: State, entry: QueueEntry, new: Period, leaving: Iterable[str]) -> bool:
    """Where there are more nodes than quota, two promises on different nodes could count on the same run's quota."""
    quota_queue = entry.quota_queue
    if not (others := promises_in_cohort(state, quota_queue)):
        return True
    reaching = [
        (queue, wanted, amount)
        for wanted, asked in new.demand.items()
        for queue, amount in quota.reaching(quota_queue, wanted, asked)
        if queue is not quota_queue
    ]
    handovers = [Handover(each.terms.evict_at_ms, each.in_the_way(state.fleet), each.kept) for each in others]
    taken = taken_by_promises(state, [*handovers, Handover(new.from_ms, set(leaving), reaching)])
    return all(
        queue.usage.used.get(wanted, 0) + taken[queue, wanted] <= queue.ceiling[wanted]
        for queue, wanted, _ in reaching
        if wanted in queue.ceiling and taken[queue, wanted]
    )


def _keeps_lent_quota(
    state: State, pool: QueueNode, owner: QueueNode, promise: Period, more: Iterable[Demand], beside: Demand
) -> bool:
    """Whether a pool with budgets, if it protected `more`, would keep borrowed quota that the owner's promise needs.

    `beside` is what the owner would take that is neither used nor set aside yet.
    """
    protected = Counter(state.usage.protected.at(pool, promise.from_ms))
    for demand in more:
        protected.update(demand)
    for wanted in promise.demand:
        if protected[wanted] <= pool.quota.get(wanted, 0):
            continue
        change = protected[wanted] - pool.usage.used.get(wanted, 0) + beside.get(wanted, 0)
        for above in (each for each in pool.path if each in owner.path and wanted in each.ceiling):
            spoken_for = above.usage.used.get(wanted, 0) + above.usage.reserved.get(wanted, 0)
            if spoken_for + change > above.ceiling[wanted]:
                return True
    return False


def _promised_during(state: State, pool: QueueNode, period: Period, but: QueueEntry | None = None) -> list[Demand]:
    periods = map(_period_of, _others_promises(state, pool, but))
    return [each.demand for each in periods if each.from_ms < period.until_ms and each.until_ms > period.from_ms]


def _takes_quota_of(
    state: State, reserved: ActiveReservation, pool: QueueNode, demand: Demand, entry: QueueEntry | None
) -> bool:
    """For a promise to another quota queue, if the pool's protection of this demand outlasted it."""
    promise = _period_of(reserved)
    promise = promise._replace(demand={each: n for each, n in promise.demand.items() if demand.get(each)})
    more = [demand, *_promised_during(state, pool, promise, but=entry)]
    return _keeps_lent_quota(state, pool, reserved.entry.quota_queue, promise, more, {})


def endangers_own_promise(state: State, own: ActiveReservation, demand: Demand) -> bool:
    """Beside a pool with budgets: whether more work of its queue would leave a promise without quota to take back."""
    owner = own.entry.quota_queue
    pools = [each for each in state.queues_with_budgets if each.path[-1] is owner.path[-1]]
    if not (own.promised and pools):
        return False
    promise = _period_of(own)
    blockers = [
        each for each in map(state.usage.accounts.get, own.terms.blockers) if each and each.quota_queue is owner
    ]
    both = {wanted: amount + promise.demand[wanted] for wanted, amount in demand.items() if wanted in promise.demand}
    would_borrow = any(
        excess > sum(each.firmly_held.get(wanted, 0) for each in blockers)
        for wanted, excess in quota.above_own_quota_firmly(owner, both)
    )
    return would_borrow or any(
        _keeps_lent_quota(state, pool, owner, promise, _promised_during(state, pool, promise), demand) for pool in pools
    )


def spares_promised_quota(
    state: State, leaf: QueueNode, demand: Demand, protection_ms: int, entry: QueueEntry | None = None
) -> bool:
    """For a funded start or a promotion now."""
    if not leaf.quota_queue or (entry and state.reservations.is_due(entry.first.uid, state.now_ms)):
        return True
    for each in promises_in_cohort(state, leaf.quota_queue):
        outlasts = not each.clear_in_time(entry, protection_ms, state.now_ms)
        if outlasts and _takes_quota_of(state, each, leaf.quota_queue, demand, entry):
            return False
    promises = _others_promises(state, leaf.quota_queue, entry)
    binding = (each for each in promises if each.binds(leaf, protection_ms, Funding.FUNDED, entry, state.now_ms))
    return all(_has_quota_beside(state, each, promises, demand) for each in binding)


def promises_short_of_quota(
    state: State, quota_queue: QueueNode, held: Demand, from_ms: int, until_ms: int
) -> Iterator[ActiveReservation]:
    """If a run's protection ended at `until_ms` in place of `from_ms`. A promise that is overdue may evict now."""
    promises = _others_promises(state, quota_queue, None)

    def is_affected(reserved: ActiveReservation) -> bool:
        return from_ms <= max(reserved.terms.evict_at_ms, state.now_ms) < until_ms

    for reserved in filter(is_affected, promises):
        if not _has_quota_beside(state, reserved, promises, held):
            yield reserved
    for reserved in filter(is_affected, promises_in_cohort(state, quota_queue) if quota_queue.has_budgets else ()):
        if _takes_quota_of(state, reserved, quota_queue, held, None):
            yield reserved


def _agrees_with_cohort(state: State, entry: QueueEntry, new: Period) -> bool:
    """A pool's promised run is protected, and the pool may have come to borrow by the time that it starts."""
    quota_queue, in_cohort = entry.quota_queue, promises_in_cohort(state, entry.quota_queue)
    for pool in {each.entry.quota_queue for each in in_cohort if each.entry.quota_queue.has_budgets}:
        beside = {} if entry.first.uid in state.reservations.keeping_quota else new.demand
        if _keeps_lent_quota(state, pool, quota_queue, new, _promised_during(state, pool, new), beside):
            return False
    return not quota_queue.has_budgets or not any(
        _takes_quota_of(state, each, quota_queue, new.demand, entry)
        for each in in_cohort
        if new.from_ms < _period_of(each).until_ms and new.until_ms > each.terms.evict_at_ms
    )


def awaits_lent_quota(state: State, entry: QueueEntry, new: Period, blockers: Iterable[str]) -> bool:
    """Whether a pool with budgets would need quota that it lent, cannot take back, and has from no blocker."""
    pool = entry.quota_queue
    if not (pool.has_budgets and pool.parent) or pool.config.preemption.reclaim is Reach.ANY:
        return False
    needed = Counter(state.usage.protected.at(pool, new.from_ms))
    for demand in (new.demand, *_promised_during(state, pool, new, but=entry)):
        needed.update(demand)
    others = [each for each in map(state.usage.accounts.get, blockers) if each and each.quota_queue is not pool]
    for wanted in new.demand:
        change = needed[wanted] - pool.usage.used.get(wanted, 0)
        for above, amount in quota.reaching(pool, wanted, change):
            freed = sum(each.held.get(wanted, 0) for each in others if above in each.quota_queue.path)
            if wanted in above.ceiling and above.usage.used.get(wanted, 0) + amount - freed > above.ceiling[wanted]:
                return True
    return False


def can_promise_quota(state: State, entry: QueueEntry, new: Period) -> bool:
    quota_queue = entry.quota_queue
    if not quota_queue.nominal:
        return True
    if not _agrees_with_cohort(state, entry, new):
        return False
    if not quota_queue.has_budgets:
        is_booked = any(
            each.until_ms > new.from_ms and each.from_ms < new.until_ms for each in _booked(state, quota_queue)
        )
        return not is_booked or _has_quota(state, quota_queue, new, ())
    periods = [*map(_period_of, _others_promises(state, quota_queue, entry)), new]
    affected = (each for each in periods if each.from_ms < new.until_ms and each.until_ms > new.from_ms)
    return all(
        _has_quota(state, quota_queue, promise, (each for each in periods if each is not promise))
        for promise in (new, *affected)
    )
