"""Finds the equivalence class in which a waiting workload belongs, or why it belongs in none."""

from collections.abc import Container, Hashable, Iterator, Mapping
from typing import NamedTuple

from moorage.model.accelerators import MILLI_PER_GPU
from moorage.model.value import fingerprint
from moorage.model.workload import KUBERNETES, Stop, StopCause, Wait, WaitCause, Workload, WorkloadSpec
from moorage.store.catalog import Catalog
from moorage.store.queue_tree import QueueNode, misconfigured
from moorage.store.routes import ResolvedRoute, resolve_route
from moorage_admission.core.accounting.accounts import order_key_for
from moorage_admission.core.accounting.unusable import UnusableGpus
from moorage_admission.core.queue import avoidance
from moorage_admission.core.queue.backlog import Backlog, EquivalenceClass, QueueEntry
from moorage_admission.core.queue.flavors import FlavorOption, options_for
from moorage_admission.core.queue.reach import Pool
from moorage_admission.core.wait_reasons.admission_checks import unanswered_outside_a_cluster
from moorage_admission.core.wait_reasons.outside_backlog import (
    above_max_grace,
    above_min_runtime_cap,
    held_back,
    not_allowed_in,
)

_KEPT_SHAPES = 20_000
# After so many evictions a workload no longer evicts in order to borrow. It could lose the loan each time to a reclaim
# by its victim, or by its victim's victim, for ever. With a route, two queues are enough for that, so one is.
_MANY_EVICTIONS = 8
_FAST_LANE_MS = 900_000

# A queue, the one whose quota it uses, and the choices of flavors there.
_Candidacy = tuple[QueueNode, QueueNode, tuple[FlavorOption, ...]]


class Classification(NamedTuple):
    queue: str
    priority: int
    where: EquivalenceClass | Wait


def _shape_of(spec: WorkloadSpec) -> bytes:
    """Equal for specs that have the same flavor options."""
    is_plain = not (spec.partial_admission or spec.growth)
    return fingerprint(spec.pod_sets if is_plain else (spec.pod_sets, spec.partial_admission, spec.growth))


def _pool_of(candidacies: list[_Candidacy]) -> Pool:
    first, *others = (option for _, _, options in candidacies for option in options)
    if not others:
        return Pool(first.reaches, frozenset(first.demand))
    reaches = first.reaches.union(*(each.reaches for each in others))
    return Pool(reaches, frozenset(first.demand).union(*(each.demand for each in others)))


def _without_setbacks(
    candidacy: _Candidacy | Wait, backing_off: tuple[str, ...], stop: Stop | None
) -> _Candidacy | Wait:
    """Leaves out the flavors that are backing off after a failed order."""
    if isinstance(candidacy, Wait):
        return candidacy
    queue, quota_queue, options = candidacy
    if usable := tuple(each for each in options if not each.order or set(each.order.flavors).isdisjoint(backing_off)):
        return queue, quota_queue, usable
    message = f"It is backing off before it orders nodes of {' or '.join(backing_off)} again."
    return Wait(WaitCause.BACKING_OFF, f"{message} {stop.message}" if stop else message)


class Classifier:
    """Lives as long as one configuration does."""

    def __init__(
        self,
        tree: Mapping[str, QueueNode],
        catalog: Catalog,
        backlog: Backlog,
        on_trial: Container[str],
        unusable: UnusableGpus,
    ) -> None:
        self._tree, self._catalog, self._backlog, self._on_trial = tree, catalog, backlog, on_trial
        self._unusable = unusable
        self._options: dict[tuple[QueueNode, bytes], tuple[FlavorOption, ...] | Wait] = {}
        self._known_candidacies: dict[Hashable, list[_Candidacy | Wait]] = {}

    def _candidacy(self, spec: WorkloadSpec, name: str, shape: bytes) -> _Candidacy | Wait:
        queue = self._tree.get(name)
        if queue is None:
            advice = "Create it." if spec.queue or spec.route else "Create it, or name a queue."
            return misconfigured("queues", name, f"{name} does not exist. {advice}")
        if wait := queue.inactive or not_allowed_in(spec, queue, self._catalog):
            return wait
        quota_queue = queue.quota_queue
        if (
            quota_queue is None
            or queue.config.kind == "Cohort"
            or (quota_queue.config.kind != "Queue" and not quota_queue.nominal)
        ):
            return misconfigured("queues", name, f"{name} has no quota to admit work with.")
        if wait := above_min_runtime_cap(spec, queue) or above_max_grace(spec, queue):
            return wait
        if (quota_queue, shape) not in self._options:
            if len(self._options) > _KEPT_SHAPES:
                self._options.clear()
            self._options[quota_queue, shape] = options_for(spec, quota_queue, self._catalog)
        options = self._options[quota_queue, shape]
        if isinstance(options, Wait):
            return options
        if spec.source != KUBERNETES and (checked := next((each for each in options if each.checks), None)):
            options = tuple(each for each in options if not each.checks)
            if not options:
                return unanswered_outside_a_cluster(quota_queue.config, checked.checks[0])
        return queue, quota_queue, options

    def _candidacies(self, spec: WorkloadSpec, queues: tuple[str, ...], shape: bytes) -> list[_Candidacy | Wait]:
        key = (
            queues,
            shape,
            spec.namespace,
            spec.min_runtime_ms,
            spec.grace_ms,
            bool(spec.queue or spec.route),
            spec.source,
        )
        if key not in self._known_candidacies:
            if len(self._known_candidacies) > _KEPT_SHAPES:
                self._known_candidacies.clear()
            self._known_candidacies[key] = [self._candidacy(spec, name, shape) for name in queues]
        return self._known_candidacies[key]

    def _class_for(
        self, workload: Workload, route: ResolvedRoute, priority: int, apart: bool
    ) -> EquivalenceClass | Wait:
        spec, status, stop = workload.spec, workload.status, workload.status.stop
        # Only the stop of an attempt with pods has a limit on their grace.
        lost_claim = bool(stop and stop.cause is StopCause.PREEMPTED and stop.grace_limit_ms is None)
        evicted_before = status.preemptions > 0 or lost_claim
        shape = _shape_of(spec)
        candidacies = self._candidacies(spec, route.queues, shape)
        backing_off = tuple([each.flavor for each in status.setbacks if each.retry_at_ms]) if status.setbacks else ()
        if backing_off:
            candidacies = [_without_setbacks(each, backing_off, stop) for each in candidacies]
        usable = [each for each in candidacies if not isinstance(each, Wait)]
        if not usable:
            return next(each for each in candidacies if isinstance(each, Wait))
        limit_ms = max(1, spec.max_exec_ms - status.executed_ms) if spec.max_exec_ms else 0
        is_new = not (status.attempt or spec.growth)
        small_and_new = is_new and 0 < self._catalog.accelerators.of_gang(spec.pod_sets) <= MILLI_PER_GPU
        on_trial = spec.uid in self._on_trial
        # One that has reserved has rights that the others lack.
        leaving = spec.grace_ms, spec.once, bool(spec.disruption_budgets)
        terms = spec.min_runtime_ms, limit_ms, leaving, small_and_new, status.reservation and spec.uid
        preempts = self._catalog.may_preempt(spec, route.priority_class)
        limits = fingerprint(spec.namespace_quotas) if spec.namespace_quotas else b""
        queues = tuple([queue for queue, _, _ in usable])
        excluded = avoidance.excluded(status) if status.failed_nodes else ()
        can_borrow = any(quota_queue.parent for _, quota_queue, _ in usable)
        has_rivals = any(quota_queue.has_rivals for _, quota_queue, _ in usable)
        often_evicted = has_rivals and status.preemptions >= _MANY_EVICTIONS
        lost_loan = can_borrow and (lost_claim or (status.preemptions > 0 and len(usable) > 1))
        past = evicted_before, not (lost_loan or (can_borrow and often_evicted)), often_evicted
        checked = any(each.checks for _, _, options in usable for each in options)
        key = queues, priority, past, shape, terms, backing_off, on_trial, preempts, excluded, limits, checked
        if not apart and key in self._backlog.classes:
            return self._backlog.classes[key]
        equivalents = EquivalenceClass(key, *past, limit_ms, on_trial, preempts, excluded, _pool_of(usable))
        for index, (queue, quota_queue, options) in enumerate(usable):
            if excluded:
                options = tuple(avoidance.without_nodes(each, excluded) for each in options)
            protection_ms, leaving_ms = queue.run_terms.protection_ms(spec), queue.run_terms.leaving_ms(spec)
            fast = small_and_new and queue.funded and protection_ms <= _FAST_LANE_MS
            entry = QueueEntry(
                equivalents,
                index,
                queue,
                quota_queue,
                options,
                protection_ms,
                leaving_ms,
                fast,
                self._unusable,
            )
            equivalents.entries.append(entry)
        return equivalents

    def classify_apart(self, workload: Workload) -> EquivalenceClass | Wait:
        """Where it would wait, in an equivalence class of its own that is not in the backlog."""
        _, priority, found = self.classify(workload, apart=True)
        if isinstance(found, EquivalenceClass):
            found.members.append(order_key_for(workload, priority))
        return found

    def options(self, spec: WorkloadSpec) -> Iterator[tuple[QueueNode, QueueNode, FlavorOption]]:
        """Every choice of flavors in every queue of its route, after that queue and the one whose quota it uses."""
        route, shape = resolve_route(spec, self._catalog), _shape_of(spec)
        for name in () if isinstance(route, Wait) else route.queues:
            if not isinstance(found := self._candidacy(spec, name, shape), Wait):
                queue, quota_queue, options = found
                yield from ((queue, quota_queue, each) for each in options)

    def priority_of(self, spec: WorkloadSpec) -> int | None:
        route = resolve_route(spec, self._catalog)
        return None if isinstance(route, Wait) else self._catalog.priority_of(route.priority_class, spec.priority)

    def classify(self, workload: Workload, apart: bool = False) -> Classification:
        spec = workload.spec
        route = resolve_route(spec, self._catalog)
        if isinstance(route, Wait):
            return Classification("", 0, held_back(workload) or route)
        priority = self._catalog.priority_of(route.priority_class, spec.priority)
        where = held_back(workload) or self._class_for(workload, route, priority or 0, apart)
        if priority is None and isinstance(where, EquivalenceClass):
            where = misconfigured("priority_classes", route.priority_class, f"{route.priority_class} does not exist.")
        queue = route.queues[0] if isinstance(where, Wait) else where.entries[0].queue.name
        return Classification(queue, priority or 0, where)
