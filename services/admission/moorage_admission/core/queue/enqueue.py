"""Finds the bucket in which a waiting workload belongs, or why it belongs in none."""

from collections.abc import Container, Hashable, Iterator, Mapping
from typing import NamedTuple

from moorage.model.config import ObjectRef
from moorage.model.matching import selects
from moorage.model.quantities import shown_duration
from moorage.model.value import fingerprint
from moorage.model.workload import StopCause, Wait, WaitCause, Workload, WorkloadSpec
from moorage.store.catalog import Catalog
from moorage.store.queue_tree import Branch, misconfigured
from moorage.store.routes import Itinerary, itinerary
from moorage_admission.core.accounting.accounts import ticket_for
from moorage_admission.core.queue import avoidance
from moorage_admission.core.queue.backlog import Backlog, Bucket, Lane
from moorage_admission.core.queue.flavors import Option, options_for

_KEPT_SHAPES = 20_000
_FAST_LANE_MS = 900_000

# A queue, the one whose quota it uses, and the choices of flavors there.
_WayIn = tuple[Branch, Branch, tuple[Option, ...]]


class Filed(NamedTuple):
    queue: str
    priority: int
    where: Bucket | Wait


def _held_back(workload: Workload) -> Wait | None:
    spec, status = workload.spec, workload.status
    if spec.origin and not status.cluster:
        return Wait(WaitCause.INCOMPLETE, "It is a copy of a hub's Job, and the hub has not given it to this cluster.")
    if status.held and status.held_for:
        return Wait(WaitCause.HELD, f"{status.held_for} It is held until `moorage release` puts it back in line.")
    if status.held and status.failures and status.retry_at_ms:
        last = f" {status.stop.message}" if status.stop else ""
        return Wait(WaitCause.HELD, f"It is held after {status.failures} failed attempts in a row.{last}")
    if spec.held or status.held:
        return Wait(WaitCause.HELD, "It is held.")
    if spec.awaits:
        return Wait(WaitCause.INCOMPLETE, spec.awaits)
    if status.moving_to:
        return Wait(WaitCause.VICTIMS_LEAVING, "It is being moved, and waits for its new nodes to come free.")
    if spec.unsupported:
        return Wait(WaitCause.UNSUPPORTED, f"Moorage cannot honour {', '.join(spec.unsupported)}.")
    if status.retry_at_ms and status.stop:
        return Wait(WaitCause.BACKING_OFF, f"It is backing off after attempt {status.attempt}. {status.stop.message}")
    return None


def above_cap(spec: WorkloadSpec, branch: Branch) -> Wait | None:
    asked_ms, cap_ms = spec.min_runtime_ms or 0, branch.contract.max_min_runtime_ms
    if asked_ms <= cap_ms or not cap_ms:
        return None
    asked, cap = shown_duration(asked_ms), shown_duration(cap_ms)
    message = f"A minimum runtime of {asked} is above the cap of {cap} in {branch.name}. Ask for less."
    return Wait(WaitCause.NOT_ALLOWED, message, object=ObjectRef("queues", branch.name))


def _is_for_people_only(branch: Branch) -> bool:
    """A cluster's work is let in by its namespace. A queue that names members and no namespace would take anyone's."""
    for queue in (each.queue for each in branch.path):
        if queue.kind == "LocalQueue" or queue.namespace_selector is not None:
            return False
        if queue.members:
            return True
    return False


def _without_setbacks(way_in: _WayIn | Wait, workload: Workload) -> _WayIn | Wait:
    """Leaves out the flavors that are backing off after a failed order."""
    if isinstance(way_in, Wait):
        return way_in
    (branch, holder, options), status = way_in, workload.status
    resting = [each.flavor for each in status.setbacks if each.retry_at_ms]
    if usable := tuple(each for each in options if not (each.order and set(each.order.flavors).intersection(resting))):
        return branch, holder, usable
    message = f"It is backing off before it orders nodes of {' or '.join(resting)} again."
    return Wait(WaitCause.BACKING_OFF, f"{message} {status.stop.message}" if status.stop else message)


class Filer:
    """Lives as long as one configuration does."""

    def __init__(
        self, tree: Mapping[str, Branch], catalog: Catalog, backlog: Backlog, on_trial: Container[str]
    ) -> None:
        self._tree, self._catalog, self._backlog, self._on_trial = tree, catalog, backlog, on_trial
        self._options: dict[tuple[Branch, bytes], tuple[Option, ...] | Wait] = {}
        self._known_ways: dict[Hashable, list[_WayIn | Wait]] = {}

    def _forbidden(self, namespace: str, branch: Branch) -> Wait | None:
        for each in branch.path:
            selector, kind = each.queue.namespace_selector, each.queue.kind
            if kind == "LocalQueue" and each.name.split("/")[1] != namespace:
                why = "it belongs to another namespace."
            elif selector is None and kind == "ClusterQueue":
                why = "it has no namespaceSelector. Set it to {} to allow every namespace."
            elif (
                selector and selector.requirements and not selects(selector, self._catalog.namespace_labels(namespace))
            ):
                why = "its namespaceSelector does not match."
            else:
                continue
            message = f'Namespace "{namespace}" may not use {each.name}: {why}'
            return Wait(WaitCause.NOT_ALLOWED, message, object=ObjectRef("queues", each.name))
        return None

    def _way_in(self, spec: WorkloadSpec, name: str, shape: bytes) -> _WayIn | Wait:
        branch = self._tree.get(name)
        if branch is None:
            advice = "Create it." if spec.queue or spec.route else "Create it, or name a queue."
            return misconfigured("queues", name, f"{name} does not exist. {advice}")
        if wait := branch.inactive or self._forbidden(spec.namespace, branch):
            return wait
        if spec.source and _is_for_people_only(branch):
            message = f'Namespace "{spec.namespace}" may not use {name}: it has members. List its namespaces too.'
            return Wait(WaitCause.NOT_ALLOWED, message, object=ObjectRef("queues", name))
        holder = branch.holder
        if holder is None or branch.queue.kind == "Cohort" or (holder.queue.kind != "Queue" and not holder.nominal):
            return misconfigured("queues", name, f"{name} has no quota to admit work with.")
        if wait := above_cap(spec, branch):
            return wait
        if (holder, shape) not in self._options:
            if len(self._options) > _KEPT_SHAPES:
                self._options.clear()
            self._options[holder, shape] = options_for(spec.pod_sets, holder, self._catalog)
        options = self._options[holder, shape]
        return options if isinstance(options, Wait) else (branch, holder, options)

    def _ways_in(self, spec: WorkloadSpec, queues: tuple[str, ...], shape: bytes) -> list[_WayIn | Wait]:
        key = queues, shape, spec.namespace, spec.min_runtime_ms, bool(spec.queue or spec.route), bool(spec.source)
        if key not in self._known_ways:
            if len(self._known_ways) > _KEPT_SHAPES:
                self._known_ways.clear()
            self._known_ways[key] = [self._way_in(spec, name, shape) for name in queues]
        return self._known_ways[key]

    def _bucket(self, workload: Workload, route: Itinerary, priority: int) -> Bucket | Wait:
        spec, stop = workload.spec, workload.status.stop
        lost_claim = bool(spec.route and stop and stop.cause is StopCause.PREEMPTED)
        evicted_before = workload.status.preemptions > 0 or lost_claim
        shape = fingerprint(spec.pod_sets)
        ways_in = self._ways_in(spec, route.queues, shape)
        setbacks = workload.status.setbacks
        resting = tuple([each.flavor for each in setbacks if each.retry_at_ms]) if setbacks else ()
        if resting:
            ways_in = [_without_setbacks(each, workload) for each in ways_in]
        usable = [each for each in ways_in if not isinstance(each, Wait)]
        if not usable:
            return next(each for each in ways_in if isinstance(each, Wait))
        status = workload.status
        limit_ms = max(1, spec.max_exec_ms - status.executed_ms) if spec.max_exec_ms else 0
        small_and_new = not status.attempt and spec.gpus == 1
        on_trial = spec.uid in self._on_trial
        # One that has reserved has rights that the others lack.
        terms = spec.min_runtime_ms, limit_ms, spec.grace_ms, spec.once, small_and_new, status.reservation and spec.uid
        preempts = self._catalog.may_preempt(spec, route.priority_class)
        limits = fingerprint(spec.namespace_quotas) if spec.namespace_quotas else b""
        branches = tuple([branch for branch, _, _ in usable])
        excluded = avoidance.excluded(status) if status.failed_nodes else ()
        key = branches, priority, evicted_before, shape, terms, resting, on_trial, preempts, excluded, limits
        if key in self._backlog.buckets:
            return self._backlog.buckets[key]
        bucket = Bucket(key, evicted_before, limit_ms)
        bucket.on_trial, bucket.preempts, bucket.excluded_nodes = on_trial, preempts, excluded
        for branch, holder, options in usable:
            if excluded:
                options = tuple(avoidance.without_nodes(each, excluded) for each in options)
            lane = Lane(bucket, branch, holder, options)
            lane.protection_ms = branch.contract.protection_ms(spec)
            lane.leaving_ms = branch.contract.leaving_ms(spec)
            lane.fast = small_and_new and branch.funded and lane.protection_ms <= _FAST_LANE_MS
            bucket.lanes.append(lane)
        return bucket

    def file_apart(self, workload: Workload) -> Bucket | Wait:
        """Where it would wait, in a bucket of its own that is in no line."""
        _, priority, found = self.file(workload)
        if isinstance(found, Wait):
            return found
        bucket = Bucket(found.key, found.evicted_before, found.limit_ms)
        bucket.preempts = found.preempts
        bucket.tickets.append(ticket_for(workload, priority))
        for each in found.lanes:
            lane = Lane(bucket, each.branch, each.holder, each.options)
            lane.protection_ms, lane.leaving_ms, lane.fast = each.protection_ms, each.leaving_ms, each.fast
            bucket.lanes.append(lane)
        return bucket

    def ways_in(self, spec: WorkloadSpec) -> Iterator[_WayIn]:
        route, shape = itinerary(spec, self._catalog), fingerprint(spec.pod_sets)
        ways = () if isinstance(route, Wait) else (self._way_in(spec, name, shape) for name in route.queues)
        return (each for each in ways if not isinstance(each, Wait))

    def options_within_quota(self, spec: WorkloadSpec) -> Iterator[Option]:
        """Every choice of flavors, in every queue of its route, for which it could ever have the quota."""
        for _, holder, options in self.ways_in(spec):
            most = holder.potential
            yield from (each for each in options if all(n <= most[slot] for slot, n in each.demand.items()))

    def priority_of(self, spec: WorkloadSpec) -> int | None:
        route = itinerary(spec, self._catalog)
        return None if isinstance(route, Wait) else self._catalog.priority_of(route.priority_class, spec.priority)

    def file(self, workload: Workload) -> Filed:
        spec = workload.spec
        route = itinerary(spec, self._catalog)
        if isinstance(route, Wait):
            return Filed("", 0, _held_back(workload) or route)
        priority = self._catalog.priority_of(route.priority_class, spec.priority)
        where = _held_back(workload) or self._bucket(workload, route, priority or 0)
        if priority is None and isinstance(where, Bucket):
            where = misconfigured("priority_classes", route.priority_class, f"{route.priority_class} does not exist.")
        return Filed(route.queues[0] if isinstance(where, Wait) else where.lanes[0].branch.name, priority or 0, where)
