"""The stored configuration objects, by kind and name."""

from collections.abc import Iterable, Iterator
from typing import Any

from moorage.model.accelerators import DEFAULT_ACCELERATORS, Accelerators
from moorage.model.config import (
    KINDS,
    NAMESPACE_NAME_LABEL,
    SETTINGS_NAME,
    AdmissionCheck,
    Brake,
    Budget,
    BudgetChange,
    Config,
    ConfigObject,
    Drain,
    Flavor,
    Namespace,
    ObjectRef,
    PriorityClass,
    Provisioner,
    Queue,
    Route,
    Settings,
    Topology,
    ref_of,
)
from moorage.model.errors import MoorageError, Reason
from moorage.model.fleet import DEFAULT_LEVELS
from moorage.model.workload import WorkloadSpec


class Catalog:
    def __init__(self) -> None:
        self._by_kind: dict[str, dict[str, Any]] = {kind: {} for kind in KINDS.values()}
        self.topologies: dict[str, Topology] = self._by_kind[KINDS[Topology]]
        self.flavors: dict[str, Flavor] = self._by_kind[KINDS[Flavor]]
        self.queues: dict[str, Queue] = self._by_kind[KINDS[Queue]]
        self.priority_classes: dict[str, PriorityClass] = self._by_kind[KINDS[PriorityClass]]
        self.namespaces: dict[str, Namespace] = self._by_kind[KINDS[Namespace]]
        self.routes: dict[str, Route] = self._by_kind[KINDS[Route]]
        self.budget_changes: dict[str, BudgetChange] = self._by_kind[KINDS[BudgetChange]]
        self.drains: dict[str, Drain] = self._by_kind[KINDS[Drain]]
        self.provisioners: dict[str, Provisioner] = self._by_kind[KINDS[Provisioner]]
        self.admission_checks: dict[str, AdmissionCheck] = self._by_kind[KINDS[AdmissionCheck]]
        self.brakes: dict[str, Brake] = self._by_kind[KINDS[Brake]]
        self.settings = Settings()
        self.accelerators = DEFAULT_ACCELERATORS
        self._classes_that_never_preempt: set[str] = set()

    def get(self, ref: ObjectRef) -> ConfigObject | None:
        return self._by_kind.get(ref.kind, {}).get(ref.name)

    def set(self, ref: ObjectRef, item: ConfigObject | None) -> None:
        if item is None:
            del self._by_kind[ref.kind][ref.name]
        else:
            self._by_kind[ref.kind][ref.name] = item
        self.settings = self._by_kind[KINDS[Settings]].get(SETTINGS_NAME) or Settings()
        if self.settings.accelerators != self.accelerators.configured:
            self.accelerators = Accelerators(self.settings.accelerators)
        if isinstance(item, PriorityClass) and item.never_preempts:
            self._classes_that_never_preempt.add(ref.name)
        elif ref.kind == KINDS[PriorityClass]:
            self._classes_that_never_preempt.discard(ref.name)

    def objects(self) -> Iterator[ConfigObject]:
        for objects in self._by_kind.values():
            yield from objects.values()

    def after(self, config: Config, removed: Iterable[ObjectRef]) -> "Catalog":
        """A copy with these changes made."""
        copy = Catalog()
        for item in (*self.objects(), *config.objects()):
            copy.set(ref_of(item), item)
        for ref in removed:
            if copy.get(ref):
                copy.set(ref, None)
        return copy

    def budget_of(self, queue: Queue) -> Budget | None:
        change = self.budget_changes.get(queue.name)
        return change.budget if change and queue.parent and not queue.resource_groups else queue.budget

    def overspent(self, changed: Iterable[str]) -> Iterator[MoorageError]:
        """One error for each of these queues that has a percentage among siblings whose percentages pass 100."""
        percents = {name: budget.percent for name, queue in self.queues.items() if (budget := self.budget_of(queue))}
        totals: dict[str, float] = {}
        for name, percent in percents.items():
            totals[self.queues[name].parent] = totals.get(self.queues[name].parent, 0) + percent
        for name in changed:
            if percents.get(name) and (total := totals[parent := self.queues[name].parent]) > 100 + 1e-6:
                message = (
                    f"the budgets under {parent} add up to {total:g}%. Lower some, so that they come to 100% at most."
                )
                yield MoorageError(Reason.INVALID_FIELD, message, field="budget", subject=name)

    def levels_of(self, flavor: Flavor) -> tuple[str, ...]:
        return self.topologies[flavor.topology].levels if flavor.topology else DEFAULT_LEVELS

    def check_for(self, queue: Queue, flavor: str) -> AdmissionCheck | None:
        """The first of a queue's checks that orders nodes for a flavor."""
        checks = (self.admission_checks.get(r.check) for r in queue.checks if not r.flavors or flavor in r.flavors)
        return next((check for check in checks if check and check.provisioner), None)

    def provisioner_for(self, queue: Queue, flavor: Flavor) -> Provisioner | None:
        if check := self.check_for(queue, flavor.name):
            return self.provisioners.get(check.provisioner)
        return Provisioner(flavor.name, flavor.provisioning_class) if flavor.provisioning_class else None

    def namespace_labels(self, name: str) -> dict[str, str]:
        known = self.namespaces.get(name)
        return {NAMESPACE_NAME_LABEL: name, **(known.labels if known else {})}

    def priority_of(self, priority_class: str, priority: int) -> int | None:
        """None if the class does not exist."""
        if priority_class:
            named = self.priority_classes.get(priority_class)
            return named.value if named else None
        if priority:
            return priority
        return min((each.value for each in self.priority_classes.values() if each.global_default), default=0)

    def may_preempt(self, spec: WorkloadSpec, routed_class: str) -> bool:
        """Any of its classes can forbid it. Pods that name no class have the default one."""
        if spec.never_preempts or not self._classes_that_never_preempt:
            return not spec.never_preempts
        names = [routed_class, spec.priority_class, *spec.pod_priority_classes]
        defaults = [each for each in self.priority_classes.values() if each.global_default]
        if defaults and not any(name.startswith("PriorityClass/") for name in names):
            names.append(min(defaults, key=lambda each: each.value).name)
        return self._classes_that_never_preempt.isdisjoint(names)
