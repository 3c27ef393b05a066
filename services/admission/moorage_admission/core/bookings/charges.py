"""Charges a booking for the GPUs that its own work leaves idle, and holds their quota. Its runs pay for the rest."""

from collections import Counter

from moorage.model.accelerators import bounded, whole_gpus
from moorage.model.calendar import BOOKING_LABEL
from moorage.model.sizes import minimum_nodes
from moorage.model.value import Resources, replace
from moorage.model.workload import Funding, Interval
from moorage.store.queue_tree import Demand, FlavorResource, QueueNode
from moorage_admission.core.bookings.supply import Setting
from moorage_admission.core.cluster.allocations import stranded_milli_gpus
from moorage_admission.core.state.bookings import NOTE_PREFIX, ActiveBooking
from moorage_admission.core.state.state import State

# Usage shows a booking's idle GPUs under this and its name, in place of a uid and of a submitter.
ACCOUNT_PREFIX = "booking/"
# Counts all bookings' intervals, so that one that takes an earlier one's name repeats none of its keys.
_PARTS_NOTE = f"{NOTE_PREFIX}parts"


def _idle(state: State, booking: ActiveBooking, for_charge: bool) -> Counter[FlavorResource]:
    """A claim holds quota and pays nothing yet. Under budgets, neither do pods above a minimum.

    A drained node is not charged, but its quota is held for when it opens again.
    """
    setting, queue = Setting.of(state), state.tree.get(booking.config.queue)
    idle, taken = Counter[FlavorResource](), dict[str, Counter[str]]()
    for workload in (state.workloads[uid] for uid in booking.runs):
        status = workload.status
        counts = status.usage if for_charge else workload.spec.uid in state.usage.accounts
        for pod_set, assignment in zip(workload.spec.pod_sets, status.assignments, strict=True) if counts else ():
            for name in minimum_nodes(assignment) if for_charge and status.funding else assignment.nodes:
                taken.setdefault(name, Counter()).update(pod_set.requests)
    for node in filter(None, map(state.fleet.nodes.get, booking.config.nodes)):
        if for_charge and state.drains.is_closed(node.name):
            continue
        for what, amount in setting.supply_of(queue.quota_queue if queue else None, node).items():
            idle[what] += amount - taken.get(node.name, Counter())[what.resource]
    return +idle


def idle_intervals(state: State, booking: ActiveBooking) -> tuple[Interval, ...]:
    """What it should be charged at this moment, with no times or part numbers."""
    queue, account = state.tree.get(booking.config.queue), ACCOUNT_PREFIX + booking.name
    by_flavor: dict[str, Resources] = {}
    for (flavor, resource), amount in sorted(_idle(state, booking, for_charge=True).items()):
        by_flavor.setdefault(flavor, {})[resource] = amount
    # Its runs pay for the GPUs that they strand.
    stranded = sum(stranded_milli_gpus(state.workloads[uid].status) for uid in booking.runs)
    has_budgets = queue and queue.quota_queue and queue.quota_queue.has_budgets
    intervals = []
    for flavor, resources in by_flavor.items():
        whole = bounded(state.catalog.accelerators.milli_gpus(resources))
        milli_gpus, stranded = max(0, whole - stranded), max(0, stranded - whole)
        interval = Interval(
            uid=account,
            queue=booking.config.queue,
            submitter=account,
            flavor=flavor,
            gpus=whole_gpus(milli_gpus),
            milli_gpus=milli_gpus,
            resources=resources,
            funding=Funding.FUNDED if has_budgets else Funding.UNSPECIFIED,
            ancestors=queue.ancestors if queue else (),
            labels={BOOKING_LABEL: booking.name},
        )
        intervals += [interval] if milli_gpus else []
    return tuple(intervals)


def close(state: State, booking: ActiveBooking, at_ms: int) -> None:
    for interval in booking.usage:
        # It may have been opened while the clock was ahead.
        start_at_ms = min(interval.start_at_ms, state.now_ms)
        end_at_ms = max(start_at_ms, at_ms)
        state.charge(replace(interval, start_at_ms=start_at_ms, end_at_ms=end_at_ms), -1, end_at_ms)


def charge_idle_gpus(state: State, booking: ActiveBooking) -> None:
    wanted = idle_intervals(state, booking)
    if booking.has_begun and wanted == tuple(replace(each, part=0, start_at_ms=0) for each in booking.usage):
        return
    close(state, booking, state.now_ms)
    first_part = int(state.notes.get(_PARTS_NOTE, b"0"))
    state.set_note(_PARTS_NOTE, b"%d" % (first_part + len(wanted)))
    usage = tuple(replace(each, part=part, start_at_ms=state.now_ms) for part, each in enumerate(wanted, first_part))
    for interval in usage:
        state.charge(interval, +1, state.now_ms)
    state.bookings.set_usage(booking, usage)


def quota_needed(state: State, booking: ActiveBooking) -> Demand:
    """None is held where the queue has quota for all the flavor's nodes, so that its other work can use idle ones."""
    setting, queue = Setting.of(state), state.tree.get(booking.config.queue)
    nominal, needed = queue.quota_queue.nominal if queue and queue.quota_queue else {}, {}
    for what, amount in setting.supply_on(booking.config, booking.config.nodes).items():
        if what in nominal:
            nodes = (each for each in state.fleet.nodes.values() if setting.has(what.flavor, each))
            if nominal[what] < sum(each.allocatable.get(what.resource, 0) for each in nodes):
                needed[what] = amount
    return needed


def set_held(state: State, booking: ActiveBooking, held: tuple[QueueNode, Demand] | None) -> None:
    if (before := booking.held) == held:
        return
    state.bookings.set_held(booking, held)
    state.fleet.note_change()
    for quota_queue, amounts in filter(None, (before, held)):
        state.backlog.reorder(quota_queue)
        state.wakeups.add_changed_queue(quota_queue)
        state.wakeups.add_freed_quota(quota_queue, amounts)
    if before and any(before[1].values()):
        # They may have been kept from borrowing.
        state.wake_entries_of(before[0])


def hold_idle_quota(state: State, booking: ActiveBooking, quota_queue: QueueNode) -> None:
    idle = _idle(state, booking, for_charge=False) if booking.quota_needed else Counter()
    set_held(state, booking, (quota_queue, {what: idle[what] for what in booking.quota_needed}))
