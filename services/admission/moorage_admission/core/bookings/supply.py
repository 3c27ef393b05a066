"""Which nodes a booking could have, when each is taken, and which of them lie close together."""

import json
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from math import inf
from typing import NamedTuple

from moorage.model.calendar import CalendarKind
from moorage.model.config import Booking
from moorage.model.fleet import HOSTNAME, Node, labels_needed_for
from moorage.model.topologies import levels_with
from moorage.model.workload import WorkloadState
from moorage.store.catalog import Catalog
from moorage.store.queue_tree import Demand, FlavorResource, QueueNode
from moorage_admission.core.planning.slow_victims import claims_gone_by_ms, gone_by_ms
from moorage_admission.core.state.bookings import turnover_ms
from moorage_admission.core.state.state import State

# Nodes that differ in these have different accelerators, whatever their resource is called.
_MODEL_LABELS = ("nvidia.com/gpu.product", "node.kubernetes.io/instance-type")


class Setting(NamedTuple):
    """The configuration and the nodes: as they are, or as they will be once a request has been applied."""

    catalog: Catalog
    tree: Mapping[str, QueueNode]
    nodes: Mapping[str, Node]
    bookings: dict[str, Booking]

    @classmethod
    def of(cls, state: State) -> "Setting":
        return cls(state.catalog, state.tree, state.fleet.nodes, state.catalog.bookings)

    def queue_of(self, booking: Booking) -> QueueNode | None:
        return self.tree.get(self.catalog.present_name(booking.queue))

    def supply_of(self, quota_queue: QueueNode | None, node: Node) -> dict[FlavorResource, int]:
        """The node's accelerators, each in the queue's first flavor that has the node, or else in the empty one."""
        supply = {}
        for resource in self.catalog.accelerators.among([name for name, n in node.allocatable.items() if n]):
            listed = (each for each in (quota_queue.nominal if quota_queue else ()) if each.resource == resource)
            what = next((each for each in listed if self.has(each.flavor, node)), FlavorResource("", resource))
            supply[what] = node.allocatable[resource]
        return supply

    def has(self, flavor: str, node: Node) -> bool:
        known = self.catalog.flavors.get(flavor)
        return known is not None and known.node_labels.items() <= node.labels.items()

    def supply_on(self, booking: Booking, names: Iterable[str]) -> Counter[FlavorResource]:
        queue, total = self.queue_of(booking), Counter[FlavorResource]()
        for node in filter(None, map(self.nodes.get, names)):
            total.update(self.supply_of(queue.quota_queue if queue else None, node))
        return total

    def milli_gpus(self, amounts: Demand) -> int:
        return sum(amount * self.catalog.accelerators.worth(what.resource) for what, amount in amounts.items())


class Group(NamedTuple):
    """Nodes of which any would do: they have one shape, and are in one domain of the required level."""

    names: list[str]
    levels: tuple[str, ...]
    # Of the largest that the booking could take.
    demand: Demand


def kind_of(setting: Setting, booking: Booking, name: str) -> str:
    """It is the same for nodes with as many accelerators of the same flavor and model."""
    supply = sorted((*what, amount) for what, amount in setting.supply_on(booking, [name]).items())
    return json.dumps([supply, [setting.nodes[name].labels.get(key) for key in _MODEL_LABELS]])


def _can_be_booked(state: State, setting: Setting, node: Node, booking: Booking) -> bool:
    """Drains are left to the calendar, as they may end."""
    is_broken = node.cordoned or node.not_ready or node.name in state.health.quarantined
    is_shared = setting.catalog.accelerators.milli_gpus(node.unmanaged) > 0
    return not (is_broken or is_shared) and booking.node_labels.items() <= node.labels.items()


def _levels_for(setting: Setting, supply: Demand, required: str) -> tuple[str, ...]:
    catalog, named = setting.catalog, (required,) if required else ()
    flavor = catalog.flavors.get(next(iter(supply)).flavor)
    return catalog.levels_of(flavor, named) if flavor else levels_with(named, catalog.fleet_levels)


def _is_under_quota(setting: Setting, quota_queue: QueueNode, supply: Demand) -> bool:
    """Whether the queue's work could use the node as it stands, with no order for it."""
    catalog, worth = setting.catalog, setting.catalog.accelerators.worth
    if not any(worth(each.resource) for each in quota_queue.nominal):
        return True
    flavors = [catalog.flavors[each.flavor] for each in supply if each.flavor]
    provisioners = filter(None, (catalog.provisioner_for(quota_queue.config, each) for each in flavors))
    return len(flavors) == len(supply) and all(each.is_autoscaler for each in provisioners)


def groups_for(state: State, setting: Setting, booking: Booking, mixed: bool) -> list[Group]:
    """With `mixed`, nodes need only have the same kinds of accelerators, and not the same model or number."""
    queue, required = setting.queue_of(booking), booking.required_level
    if not (queue and queue.quota_queue):
        return []
    members: dict[tuple[Hashable, tuple[str, ...]], list[str]] = {}
    for name, node in sorted(setting.nodes.items()):
        supply = setting.supply_of(queue.quota_queue, node) if _can_be_booked(state, setting, node, booking) else {}
        if not (supply and _is_under_quota(setting, queue.quota_queue, supply)):
            continue
        levels = _levels_for(setting, supply, required)
        if required and required not in levels:
            continue
        domain = tuple(map(node.labels.get, labels_needed_for(required, levels))) if required else ()
        taints = frozenset(each for each in node.taints if each.effect != "PreferNoSchedule")
        shape = () if mixed else (tuple(supply.values()), tuple(map(node.labels.get, _MODEL_LABELS)))
        if None not in domain:
            members.setdefault(((tuple(supply), shape, taints, domain), levels), []).append(name)

    def size(name: str) -> int:
        return setting.catalog.accelerators.milli_gpus(setting.nodes[name].allocatable)

    return [
        Group(names, levels, setting.supply_on(booking, sorted(names, key=size)[-booking.node_count :]))
        for (_, levels), names in members.items()
    ]


def gone_by(state: State, uid: str, told_at_ms: int) -> int:
    """When a run can be off its nodes, with its protection, notice, grace and any delay by a disruption budget."""
    workload = state.workloads[uid]
    status = workload.status
    if status.state is WorkloadState.CLAIMED and status.protected_until_ms:
        nodes = tuple(name for each in status.assignments for name in each.nodes)
        admitted_and_gone_ms = max(claims_gone_by_ms(state, nodes), default=told_at_ms)
        return admitted_and_gone_ms + max(0, status.protected_until_ms - status.admitted_at_ms)
    return gone_by_ms(state, workload, max(told_at_ms, status.protected_until_ms))


class Timetable:
    """For each node, the starts that it rules out for a booking of this queue and length."""

    def __init__(self, state: State, setting: Setting, booking: Booking, told_at_ms: int | None) -> None:
        """Runs are told to leave no sooner than `told_at_ms`. With None, those that are not protected may stay."""
        self._state, self._setting, self._told_at_ms = state, setting, told_at_ms
        self._own = state.bookings.by_name.get(booking.name)
        self._length_ms = booking.end_at_ms - booking.start_at_ms + turnover_ms(setting.queue_of(booking))
        # As (from, until), with `until` 0 for no end.
        self._taken: dict[str, list[tuple[int, int]]] = {}
        self._gone_by: dict[tuple[str, bool], float] = {}
        self.on_hold: set[str] = set()
        entries = list(state.calendar.entries())
        self._windows = [each for each in entries if each.kind is CalendarKind.WINDOW]
        for entry in entries:
            if entry.kind is CalendarKind.HOLD:
                self.on_hold |= entry.nodes
            elif entry.kind is not CalendarKind.BOOKING:
                self._take(entry.nodes, entry.start_at_ms, entry.end_at_ms)
        for other in setting.bookings.values():
            if other.name != booking.name:
                self._take(other.nodes, other.start_at_ms, other.end_at_ms + turnover_ms(setting.queue_of(other)))

    def _take(self, names: Iterable[str], from_ms: int, until_ms: int) -> None:
        for name in names:
            self._taken.setdefault(name, []).append((from_ms, until_ms))

    def _run_gone_by(self, uid: str, can_shrink: bool) -> float:
        """With `can_shrink`, only its pods above the minimum must leave, and those have no protection."""
        state, workload = self._state, self._state.workloads.get(uid)
        if not workload or (self._own and uid in self._own.runs):
            return 0
        if workload.status.stop and workload.status.stop.stuck and workload.status.state is WorkloadState.STOPPING:
            return inf
        if self._told_at_ms is None:
            return 0 if can_shrink else workload.status.protected_until_ms
        return gone_by_ms(state, workload, self._told_at_ms) if can_shrink else gone_by(state, uid, self._told_at_ms)

    def empty_by(self, name: str) -> float:
        minimums = set(self._state.fleet.minimums_on(name))
        runs = [(uid, uid not in minimums) for uid in self._state.fleet.allocations_on.get(name, ())]
        for run in runs:
            if run not in self._gone_by:
                self._gone_by[run] = self._run_gone_by(*run)
        return max((self._gone_by[run] for run in runs), default=0)

    def _ruled_out(self, name: str) -> Iterator[tuple[float, float]]:
        """Starts from the first time on, and before the second."""
        yield -inf, self.empty_by(name)
        for from_ms, until_ms in self._taken.get(name, ()):
            yield from_ms - self._length_ms + 1, until_ms or inf

    def is_free(self, name: str, start_at_ms: int) -> bool:
        return not any(first <= start_at_ms < until for first, until in self._ruled_out(name))

    def drained_in(self, from_ms: int, until_ms: int) -> set[str]:
        return {name for each in self._windows if each.overlaps(from_ms, until_ms) for name in each.nodes}

    def drained_throughout(self, from_ms: int, until_ms: int) -> set[str]:
        first = (each for each in self._windows if each.overlaps(from_ms, from_ms + 1))
        return {name for each in first if each.overlaps(until_ms - 1, until_ms) for name in each.nodes}

    def free_periods(self, names: Iterable[str], count: int, from_ms: int) -> Iterator[tuple[int, float]]:
        """The starts at which so many of these nodes are free, in order, each period as (first, until)."""
        changes = Counter[float]()
        for name in names:
            free_from: float = from_ms
            for first, until in (*sorted(self._ruled_out(name)), (inf, inf)):
                if first > free_from:
                    changes[free_from] += 1
                    changes[first] -= 1
                free_from = max(free_from, until)
        free, since = 0, None
        for at_ms, change in sorted(changes.items()):
            free += change
            if since is None and free >= count:
                since = int(at_ms)
            elif since is not None and free < count:
                yield since, at_ms
                since = None


class Cost(NamedTuple):
    """Of taking some nodes. The lowest is best."""

    on_hold: int
    taints: int
    # What other quota queues run there, and what anyone does.
    others_runs: int
    runs: int


def cost_of(state: State, setting: Setting, timetable: Timetable, booking: Booking, names: Sequence[str]) -> Cost:
    queue = setting.queue_of(booking)
    own = queue.quota_queue.name if queue and queue.quota_queue else ""
    accounts = [state.usage.accounts.get(uid) for name in names for uid in state.fleet.allocations_on.get(name, ())]
    others = [each for each in accounts if each and each.quota_queue.name != own]
    taints = sum(len(setting.nodes[name].taints) for name in names)
    return Cost(len(timetable.on_hold.intersection(names)), taints, len(others), len(accounts))


def _domains(setting: Setting, names: Iterable[str], keys: tuple[str, ...]) -> list[list[str]]:
    domains: dict[Hashable, list[str]] = {}
    for name in names:
        domains.setdefault(tuple(map(setting.nodes[name].labels.get, keys)), []).append(name)
    return list(domains.values())


def _in_fewest_domains(setting: Setting, names: list[str], levels: tuple[str, ...], depth: int) -> list[str]:
    """In an order whose every beginning spans few domains below this depth. Ties keep their order."""
    if depth >= len(levels):
        return names
    domains = sorted(_domains(setting, names, levels[: depth + 1]), key=len, reverse=True)
    return [name for each in domains for name in _in_fewest_domains(setting, each, levels, depth + 1)]


def close_together(setting: Setting, group: Group, names: list[str], count: int) -> list[list[str]]:
    """One choice for each domain of the narrowest level that has enough of these nodes, which come best first."""
    levels = tuple(each for each in group.levels if each != HOSTNAME)
    for depth in range(len(levels), -1, -1):
        if large := [each for each in _domains(setting, names, levels[:depth]) if len(each) >= count]:
            return [_in_fewest_domains(setting, each, levels, depth)[:count] for each in large]
    return []


def nearest_to(setting: Setting, group: Group, names: list[str], kept: Collection[str]) -> list[str]:
    """Those that share the narrowest domain with a kept node come first. Ties keep their order."""

    def paths(name: str) -> list[tuple[str | None, ...]]:
        values = tuple(map(setting.nodes[name].labels.get, group.levels))
        return [values[:depth] for depth in range(1, len(values) + 1)]

    used = {path for name in kept for path in paths(name)}
    return sorted(names, key=lambda name: -len(used.intersection(paths(name))))
