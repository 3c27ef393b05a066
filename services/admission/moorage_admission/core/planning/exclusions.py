"""What reservations and drains keep from a start: some nodes, and some quota."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

from moorage.model.exclusivity import is_exclusive
from moorage.model.value import replace
from moorage.model.workload import Funding
from moorage.store import quota
from moorage.store.queue_tree import Demand, FlavorResource, QueueNode
from moorage.store.quota import Shortage
from moorage_admission.core.planning.promised_quota import (
    endangers_own_promise,
    handover_of,
    is_under_quota,
    promises_in_cohort,
    taken_by_promises,
)
from moorage_admission.core.queue.backlog import QueueEntry
from moorage_admission.core.queue.flavors import FlavorOption
from moorage_admission.core.state import booked_work
from moorage_admission.core.state.reservations import ActiveReservation
from moorage_admission.core.state.state import State


def funding_of_plain_start(entry: QueueEntry) -> Funding:
    """How a workload starts when it simply fits."""
    return Funding.UNFUNDED if entry.quota_queue.has_budgets else Funding.UNSPECIFIED


def _protection_ms(entry: QueueEntry) -> int:
    return 0 if entry.quota_queue.has_budgets else entry.protection_ms


def _closing_too_soon(state: State, leaf: QueueNode, protection_ms: int, entry: QueueEntry | None) -> tuple[str, ...]:
    """Protection starts only once the run's own victims have left."""
    claim_ms = entry.leaving_ms if entry and protection_ms else 0
    return state.drains.due_by(state.now_ms + max(claim_ms + protection_ms, leaf.run_terms.notice_ms))


def _rest_of_its_domains(state: State, reserved: ActiveReservation) -> tuple[str, ...]:
    """Exclusive work on any node of those would keep an exclusive gang from its reserved nodes."""
    fleet, names = state.fleet, list[str]()
    for level in {level for each in reserved.option.gang.pod_sets for level in each.topology.exclusive}:
        values = fleet.label_values(level, reserved.terms.nodes)
        names += (name for name, node in fleet.nodes.items() if node.labels.get(level) in values)
    return tuple(sorted(names))


def excluded_nodes(
    state: State,
    leaf: QueueNode,
    protection_ms: int,
    funding: Funding,
    entry: QueueEntry | None = None,
    demand: Demand | None = None,
) -> tuple[str, ...]:
    nodes = _closing_too_soon(state, leaf, protection_ms, entry)
    nodes += booked_work.closed_to_start(state, leaf, protection_ms, funding, entry) if state.bookings.by_name else ()
    for reserved in state.reservations.holding_nodes.values():
        if reserved.binds(leaf, protection_ms, funding, entry, state.now_ms, demand):
            nodes += kept_from(state, reserved, entry)
    own = state.reservations.by_uid.get(entry.first.uid) if entry and nodes else None
    if own and own.is_due(state.now_ms):
        # If it is late, it has less protection, and those after it are still on time.
        return tuple([name for name in nodes if name not in own.node_set])
    return nodes


def kept_from(state: State, reserved: ActiveReservation, entry: QueueEntry | None) -> tuple[str, ...]:
    if entry and is_exclusive(entry.options[0].gang.pod_sets):
        return reserved.terms.nodes + _rest_of_its_domains(state, reserved)
    return reserved.terms.nodes


def _in_cohort(quota_queue: QueueNode, reservations: dict[str, ActiveReservation]) -> Iterator[ActiveReservation]:
    return (each for each in reservations.values() if each.entry.quota_queue.path[-1] is quota_queue.path[-1])


def _takes_back_its_own(state: State, entry: QueueEntry, option: FlavorOption) -> bool:
    """A queue within its quota goes before an untimed reservation for borrowed quota, if no other node is idle."""
    quota_queue = entry.quota_queue
    if not option.demand or entry.borrows(option):
        return False
    rivals = _in_cohort(quota_queue, state.reservations.holding_nodes)
    return any(
        each.entry.quota_queue is not quota_queue and not each.promised and each.entry.borrows(each.option)
        for each in rivals
    )


def with_exclusions(state: State, entry: QueueEntry, option: FlavorOption) -> Iterator[FlavorOption]:
    """The option with the nodes that it may not use, and then with fewer of them if it has a right to that."""
    if option.order or not (state.reservations.holding_nodes or state.drains.timed or state.bookings.by_name):
        yield option
        return
    protection_ms = _protection_ms(entry)
    nodes = excluded_nodes(state, entry.queue, protection_ms, funding_of_plain_start(entry), entry, option.demand)
    draining = _closing_too_soon(state, entry.queue, protection_ms, entry)
    draining += booked_work.closed_to_start(state, entry.queue, protection_ms, funding_of_plain_start(entry), entry)
    for excluded in (nodes, draining) if nodes != draining and _takes_back_its_own(state, entry, option) else (nodes,):
        tag = b"%d %d" % (len(excluded), hash(excluded))
        yield replace(option, gang=replace(option.gang, held_nodes=excluded), exclusion=tag) if excluded else option


def _binds(state: State, reserved: ActiveReservation, entry: QueueEntry, option: FlavorOption) -> bool:
    funding = funding_of_plain_start(entry)
    return reserved.binds(entry.queue, _protection_ms(entry), funding, entry, state.now_ms, option.demand)


def defers(state: State, entry: QueueEntry, option: FlavorOption) -> bool:
    """Whether it leaves alone what the queues above keep for a reservation."""
    quota_queue = entry.quota_queue
    rivals = list(_in_cohort(quota_queue, state.reservations.keeping_quota))
    if not (rivals and entry.borrows(option)) or entry.first.uid in state.reservations.by_uid:
        return False
    return all(each.entry.quota_queue is not quota_queue and _binds(state, each, entry, option) for each in rivals)


def other_borrower(quota_queue: QueueNode, wanted: FlavorResource) -> QueueNode | None:
    rivals = (each for above in quota_queue.path[1:] for each in above.usage.borrowers if each not in quota_queue.path)
    return next((each for each in rivals if each.usage.used.get(wanted, 0) > each.quota.get(wanted, 0)), None)


def _short_to_stay_an_owner(own: ActiveReservation, both: Demand) -> list[Shortage]:
    """Later work that borrowed would keep the reserving workload a borrower, which can take no lent nodes back."""
    quota_queue, kept = own.entry.quota_queue, own.option.demand
    could_reclaim = quota_queue.parent and quota_queue.config.preemption.reclaim and not quota_queue.share[0]
    if not could_reclaim or any(amount > quota_queue.quota[wanted] for wanted, amount in kept.items()):
        return []
    return [
        Shortage(quota_queue, wanted, both[wanted], excess, quota_queue.quota[wanted])
        for wanted, excess in quota.above_own_quota(quota_queue, both)
        if wanted in kept and other_borrower(quota_queue, wanted)
    ]


def _leaving_for(state: State, reserved: ActiveReservation) -> Counter[FlavorResource]:
    """What a promise's blockers are giving up. Any plan may count on work that is leaving, but this is spoken for."""
    blockers = map(state.usage.accounts.get, reserved.terms.blockers if reserved.promised else ())
    return sum((Counter(each.held) for each in blockers if each and each.leaving), Counter[FlavorResource]())


def short_beside_idle_booking(state: State, quota_queue: QueueNode, demand: Demand) -> list[Shortage]:
    """A queue borrows nothing while its booked GPUs are idle, or it could keep those and take a borrower's share."""
    held = (each.held for each in state.bookings.by_name.values() if each.held)
    idle = {wanted for queue, amounts in held if queue is quota_queue for wanted, amount in amounts.items() if amount}
    return [
        Shortage(quota_queue, wanted, demand[wanted], excess, quota_queue.quota[wanted])
        for wanted, excess in (quota.above_own_quota(quota_queue, demand) if idle and quota_queue.parent else ())
        if wanted in idle
    ]


def short_before_booking(state: State, entry: QueueEntry, demand: Demand) -> list[Shortage]:
    """GPUs that stand idle for its queue's next bookings count against that queue's quota, unless a promise is due."""
    quota_queue = entry.quota_queue
    counted = filter(None, (each.idle_before_start for each in state.bookings.by_name.values()))
    idle = sum((Counter(amounts) for queue, amounts in counted if queue is quota_queue), Counter[FlavorResource]())
    if not idle or state.reservations.is_due(entry.first.uid, state.now_ms):
        return []
    both = {wanted: amount + idle[wanted] for wanted, amount in demand.items() if idle[wanted]}
    return [
        Shortage(quota_queue, wanted, demand[wanted], excess, quota_queue.quota[wanted] - idle[wanted])
        for wanted, excess in quota.above_own_quota(quota_queue, both)
    ]


def short_beside_bookings(state: State, entry: QueueEntry, demand: Demand) -> list[Shortage]:
    if not state.bookings.by_name:
        return []
    return short_before_booking(state, entry, demand) or short_beside_idle_booking(state, entry.quota_queue, demand)


def short_beside_promises(
    state: State, entry: QueueEntry, option: FlavorOption
) -> tuple[list[Shortage], ActiveReservation | None]:
    """It borrows nothing that is set aside for another quota queue's promise, and takes nothing that one will lack."""
    quota_queue = entry.quota_queue
    binding = [each for each in promises_in_cohort(state, quota_queue) if _binds(state, each, entry, option)]
    if not binding:
        return [], None
    kept, short = Counter[tuple[QueueNode, FlavorResource]](), []
    for queue, wanted, amount in (each for reserved in binding for each in reserved.kept):
        kept[queue, wanted] += amount
    taken = taken_by_promises(state, map(partial(handover_of, state), filter(is_under_quota, binding)))
    # By evicting, it need free only what it takes itself, and what the promises expect from the runs that it counts on.
    blockers = filter(None, (state.usage.accounts.get(uid) for each in binding for uid in each.terms.blockers))
    counted_on = (each for each in blockers if each.quota_queue is quota_queue or each.leaving)
    most = sum((Counter(each.held) for each in counted_on), Counter(option.demand))
    is_due = state.reservations.is_due(entry.first.uid, state.now_ms)
    borrowed = {} if is_due else dict(quota.above_own_quota(quota_queue, option.demand))
    for wanted, asked in option.demand.items():
        for queue, amount in quota.reaching(quota_queue, wanted, asked):
            if kept[queue, wanted] and wanted in queue.ceiling:
                free = queue.ceiling[wanted] - queue.usage.used.get(wanted, 0)
                as_borrower = min(amount + kept[queue, wanted] - free, borrowed.get(wanted, 0))
                if (excess := max(as_borrower, amount + taken[queue, wanted] - free)) > 0:
                    limit = queue.ceiling[wanted]
                    short.append(Shortage(queue, wanted, free + excess, min(excess, most[wanted]), limit))
    return short, binding[0] if short else None


def shortages_for(
    state: State, entry: QueueEntry, option: FlavorOption
) -> tuple[list[Shortage], ActiveReservation | None]:
    """What it is short of, and the reservation to blame if it would otherwise fit."""
    short, reserved = _short_beside_reservations(state, entry, option)
    if not state.reservations.keeping_quota:
        return short, reserved
    more, promised = short_beside_promises(state, entry, option)
    return [*short, *more], reserved if short else promised


def _short_beside_reservations(
    state: State, entry: QueueEntry, option: FlavorOption
) -> tuple[list[Shortage], ActiveReservation | None]:
    quota_queue, demand = entry.quota_queue, option.demand
    plain = list(quota.shortages(quota_queue, demand))
    if short := short_beside_bookings(state, entry, demand):
        return [*short, *plain], None
    own = state.reservations.by_quota_queue.get(quota_queue)
    if own and _binds(state, own, entry, option):
        both = {wanted: amount + own.option.demand.get(wanted, 0) for wanted, amount in demand.items()}
        short, reserved = list(quota.shortages(quota_queue, both)) or _short_to_stay_an_owner(own, both), own
        if short and endangers_own_promise(state, own, demand):
            return short, None if plain else own
    elif state.reservations.keeping_quota and defers(state, entry, option):
        short = list(quota.shortages(quota_queue, demand, deferring=True))
        reserved = next(iter(state.reservations.keeping_quota.values()))
    else:
        return plain, None
    # By evicting, it need free only what it takes itself, and not what the reservation still lacks.
    least, most = {each[:2]: each.excess for each in plain}, _leaving_for(state, reserved) + Counter(demand)
    short = [
        each._replace(excess=max(least.get(each[:2], 0), min(each.excess, most[each.flavor_resource])))
        for each in short
    ]
    return short, reserved if short and not plain else None
