"""Checks a change of configuration, by itself and against what is stored."""

from moorage.model.admission import ApplyRequest, Problem
from moorage.model.config import KINDS, ObjectRef, ref_of
from moorage.model.config_rules import check_config_object
from moorage.model.errors import Reason
from moorage.model.validation import about, check_distinct, require
from moorage.store.catalog import Catalog
from moorage.store.store import Store


def checked_refs(request: ApplyRequest) -> list[ObjectRef]:
    """The objects that it sets or removes."""
    for item in request.config.objects():
        check_config_object(item)
    for ref in request.removed_config:
        require(ref.kind in KINDS.values(), "removed_config", f"the kinds are {', '.join(KINDS.values())}.")
    refs = [*map(ref_of, request.config.objects()), *request.removed_config]
    check_distinct((f"{ref.kind}/{ref.name}" for ref in refs), "config")
    check_distinct((spec.uid for spec in request.workloads if spec.uid), "workloads")
    return refs


def catalog_after(store: Store, request: ApplyRequest) -> Catalog:
    """Refuses budgets that would not add up."""
    catalog = store.catalog.after(request.config, request.removed_config)
    for change in request.config.budget_changes:
        with about(change.name):
            queue = catalog.queues.get(change.name)
            require(queue, "name", "no queue has this name.")
            message = "only a queue with a parent and no quota of its own can have a budget."
            require(queue and queue.can_have_budget, "name", message)
            require(not 0 < change.expires_at_ms <= store.now_ms, "expires_at_ms", "is in the past.")
    changed = [ref.name for ref in (*map(ref_of, request.config.objects()), *request.removed_config)]
    for error in catalog.overspent(changed):
        raise error
    return catalog


def needless_removals(store: Store, request: ApplyRequest) -> tuple[Problem, ...]:
    absent = (ref for ref in request.removed_config if not store.catalog.get(ref))
    return tuple(Problem(Reason.NOT_FOUND.value, ref.name, ref.kind, "was not there to be removed.") for ref in absent)
