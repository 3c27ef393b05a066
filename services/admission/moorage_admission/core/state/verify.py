"""Recounts every cached total from the workloads and nodes alone. It takes time in proportion to both."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import combinations
from math import isclose
from operator import attrgetter

from moorage.model.accelerators import MILLI_PER_GPU
from moorage.model.calendar import BOOKING_LABEL
from moorage.model.workload import Funding, WorkloadState
from moorage.store import quota
from moorage.store.queue_tree import PriorityGroup, QueueNode, build_tree
from moorage_admission.core.accounting import for_placement
from moorage_admission.core.accounting.namespace_quotas import NamespaceQuotas
from moorage_admission.core.accounting.unusable import UnusableGpus
from moorage_admission.core.accounting.usage import Usage
from moorage_admission.core.accounting.usage_windows import SCATTERED, Series
from moorage_admission.core.cluster.disruption_budgets import DisruptionBudgets
from moorage_admission.core.cluster.fleet import Fleet
from moorage_admission.core.state.bookings import hold_quota
from moorage_admission.core.state.indexes import Growing, Migrations, Vacancies
from moorage_admission.core.state.state import State

# What a total is called, its cached value, and its recount.
_Comparisons = Iterator[tuple[str, object, object]]


def _plain(value: object) -> object:
    """Queues as their names, and no counts of zero, which a cache may keep."""
    if isinstance(value, QueueNode):
        return value.name
    if isinstance(value, PriorityGroup):
        return _plain({"members": value.members, "held": value.held})
    if isinstance(value, Mapping):
        return {_plain(key): plain for key, each in value.items() if (plain := _plain(each)) not in (0, {})}
    return value


def _queues(state: State) -> _Comparisons:
    tree, usage = build_tree(state.catalog), Usage({}, state.fleet, state.workloads)
    usage.configure(state.catalog, state.now_ms)
    usage.start_count(tree)
    usage.count_elsewhere(state.quota_elsewhere.held)
    for workload in state.workloads.values():
        usage.update_account(workload)
        usage.count_workload(workload, +1)
    for reserved in state.reservations.by_uid.values():
        quota.reserve(((tree[queue.name], what, amount) for queue, what, amount in reserved.kept), +1)
    for quota_queue, amounts in filter(None, (each.held for each in state.bookings.by_name.values())):
        hold_quota(tree[quota_queue.name], amounts, +1)
    yield "the attempts that are charged", set(state.usage.accounts), set(usage.accounts)
    yield "the quota that local work holds", state.usage.held_locally, usage.held_locally
    yield "the part of that above minimums", state.usage.extra_locally, usage.extra_locally
    yield "the GPUs above minimums", state.usage.extra_milli_gpus, usage.extra_milli_gpus
    shrinkable = ({uid for of_queue in each.shrinkable.values() for uid in of_queue} for each in (state.usage, usage))
    yield "the runs that can shrink", next(shrinkable), next(shrinkable)
    yield "the number of known ends", state.usage.known_ends, usage.known_ends
    for name, queue in state.tree.items():
        recounted = tree[name]
        for at_ms, total in state.usage.protected.totals.get(queue, {}).items():
            yield f"the quota of {name} that is protected at {at_ms}", total, usage.protected.at(recounted, at_ms)
        for at_ms, total in state.usage.protected_or_leaving.totals.get(queue, {}).items():
            yield (
                f"the quota of {name} not given back by {at_ms}",
                total,
                usage.protected_or_leaving.at(recounted, at_ms),
            )
        if queue.usage.top_share is not None:
            quota.top_share(recounted)
        for field, cached in vars(queue.usage).items():
            yield f"{field} of {name}", cached, getattr(recounted.usage, field)
        yield f"the share of {name}", queue.share[0], recounted.share[0]


def _unusable(state: State) -> _Comparisons:
    cached, recounted = state.usage.unusable, UnusableGpus(state.fleet)
    for account in state.usage.accounts.values():
        recounted.count(account, +1)
    yield "the stranded GPUs", cached.stranded, recounted.stranded
    for table in ("scattered_under_quota", "scattered_under_budgets"):
        for field in ("held_on", "beside", "beside_on"):
            read = attrgetter(f"{table}.{field}")
            yield f"{table}.{field}", read(cached), read(recounted)


def _budgets(state: State) -> _Comparisons:
    """Each budget must be charged at the rate of its open, funded intervals, and for its scattered pods."""
    windows, rates = state.usage.windows, defaultdict[tuple[Series, str], float](float)
    of_runs = (each for workload in state.workloads.values() for each in workload.status.usage)
    for interval in (*of_runs, *(each for booking in state.bookings.by_name.values() for each in booking.usage)):
        gpus = windows.weighed({interval.flavor: (interval.milli_gpus + interval.stranded_milli_gpus) / MILLI_PER_GPU})
        rates[Series.USED, interval.queue] += gpus * (interval.funding in (Funding.FUNDED, Funding.FAST))
        rates[Series.FAST, interval.queue] += gpus * (interval.funding is Funding.FAST)
    for name, gpus in windows.held_as(Series.USED, SCATTERED).items():
        rates[Series.USED, name] += gpus
    for name in state.tree:
        for series in (Series.USED, Series.FAST):
            yield f"the {series} rate of {name}", windows.held(series, name), rates[series, name]


def _worths(state: State) -> _Comparisons:
    accelerators = state.catalog.accelerators
    miscounted = [
        uid
        for uid, each in state.workloads.items()
        if each.status.milli_gpus != accelerators.of_gang(each.spec.pod_sets)
        or any(part.milli_gpus != accelerators.milli_gpus(part.resources) for part in each.status.usage)
    ]
    yield "the workloads that count at a wrong worth", miscounted, []


def _fleet(state: State) -> _Comparisons:
    fleet = Fleet()
    fleet.set_accelerators(state.catalog.accelerators)
    for name, node in state.fleet.nodes.items():
        fleet.set_node(name, node, state.drains.is_closed(name) or name in state.health.quarantined)
    for uid, workload in state.workloads.items():
        if workload.status.state.holds_nodes:
            fleet.set_allocation(uid, for_placement.allocation_with_account(workload, state.usage.accounts.get(uid)))
        fleet.set_allocation(for_placement.move_id(uid), for_placement.new_place(workload))
    for field in ("allocations", "used", "allocations_on", "closed", "free_milli_gpus", "total_milli_gpus"):
        yield f"the fleet's {field}", getattr(state.fleet, field), getattr(fleet, field)
    ports = ({name: sorted(held) for name, held in each.ports.items()} for each in (state.fleet, fleet))
    yield "the host ports", next(ports), next(ports)


def _limits(state: State) -> _Comparisons:
    disruption_budgets, namespace_quotas = DisruptionBudgets(), NamespaceQuotas()
    for name, pods in state.disruption_budgets.allowed.items():
        disruption_budgets.allow(name, pods)
    for uid, account in state.usage.accounts.items():
        disruption_budgets.count(uid, account.budgets, account.leaving, account.guarantee, account.spared, +1)
    for workload in state.workloads.values():
        namespace_quotas.follow(None, workload)
    caps = (each.caps(state.usage.is_within_quota) for each in (state.disruption_budgets, disruption_budgets))
    cached, recounted = ({(cap.name, cap.at_most, frozenset(cap.groups)) for cap in each} for each in caps)
    yield "the disruption budgets' caps", cached, recounted
    yield "the use of namespace quotas", state.namespace_quotas.totals(), namespace_quotas.totals()


def _indexes(state: State) -> _Comparisons:
    migrations, vacancies, growing, workloads = Migrations(), Vacancies(), Growing(), state.workloads
    for workload in workloads.values():
        growing.update(workload)
        migrations.update(workload)
        vacancies.update(workload, state.brakes.admissions_paused)
    yield "the migrations", vars(state.migrations), vars(migrations)
    yield "the pods that runs could grow by", state.growing.room_for, growing.room_for
    yield "the requests to grow", state.growing.request_of, growing.request_of
    yield "the vacancies", state.vacancies.uids, vacancies.uids
    claimed = {uid for uid, each in workloads.items() if each.status.state is WorkloadState.CLAIMED}
    yield "the claims", {uid for uid in workloads if uid in state.claims}, claimed
    reservations = {uid: each.status.reservation for uid, each in workloads.items() if each.status.reservation}
    yield "the reservations", {uid: each.terms for uid, each in state.reservations.by_uid.items()}, reservations
    with_nodes = {uid for uid, each in reservations.items() if each.nodes}
    yield "the reservations of nodes", set(state.reservations.holding_nodes), with_nodes
    queued = [workloads[member.uid].status for each in state.backlog.classes.values() for member in each.members]
    yield "the backlog's length", len(state.backlog), sum(each.state is WorkloadState.PENDING for each in queued)
    yield "the backlog's priorities", state.backlog.priorities, Counter(each.priority for each in queued)


def _bookings(state: State) -> _Comparisons:
    bookings, workloads = state.bookings, state.workloads
    yield "the bookings", {name: each.config for name, each in bookings.by_name.items()}, state.catalog.bookings
    labelled = defaultdict[str, dict[str, None]](dict)
    for uid, each in workloads.items():
        if (name := each.spec.labels.get(BOOKING_LABEL)) and not each.status.state.finished:
            labelled[name][uid] = None
    yield "the work with a booking's label", bookings.labelled, labelled
    runs = {uid: each.name for each in bookings.by_name.values() for uid in each.runs}
    holding = {uid: each.name for uid, each in bookings.of_run.items() if workloads[uid].status.state.holds_nodes}
    yield "the runs in bookings", runs, holding
    waiting = [key.uid for each in bookings.by_name.values() for line in each.lines.values() for key in line.members]
    pending = [uid for uid in waiting if workloads[uid].status.state is WorkloadState.PENDING]
    yield "the work in bookings' lines", waiting, [uid for uid in pending if not state.backlog.class_of(uid)]
    doubled = [
        (one.name, other.name)
        for one, other in combinations(state.catalog.bookings.values(), 2)
        if one.start_at_ms < other.end_at_ms and other.start_at_ms < one.end_at_ms and set(one.nodes) & set(other.nodes)
    ]
    yield "the bookings that have a node at the same time", doubled, []


def _agree(cached: object, recounted: object) -> bool:
    if isinstance(cached, float) and isinstance(recounted, float):
        # A sum that has been added to and taken from keeps some rounding error.
        return isclose(cached, recounted, rel_tol=1e-9, abs_tol=1e-3)
    return _plain(cached) == _plain(recounted)


def verify(state: State) -> None:
    """Raises AssertionError for the first total that is wrong. Call it between steps."""
    for comparisons in (_worths, _queues, _unusable, _budgets, _fleet, _limits, _indexes, _bookings):
        for name, cached, recounted in comparisons(state):
            if not _agree(cached, recounted):
                raise AssertionError(f"{name}: {_plain(cached)} is cached, but the recount is {_plain(recounted)}")
