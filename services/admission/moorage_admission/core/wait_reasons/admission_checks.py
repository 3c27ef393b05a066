"""Finds the admission checks of a queue that no work can pass, since nothing here would answer them."""

from collections.abc import Collection
from difflib import get_close_matches

from moorage.model.config import CheckRule, Queue
from moorage.model.workload import Wait
from moorage.store.catalog import Catalog
from moorage.store.queue_tree import misconfigured


def _unanswerable(rule: CheckRule, queue: Queue, catalog: Catalog) -> Wait | None:
    check, subject = catalog.admission_checks.get(rule.check), f'The admission check "{rule.check}" of {queue.name}'
    if check is None:
        similar = get_close_matches(rule.check, catalog.admission_checks, n=1)
        advice = f'Did you mean "{similar[0]}"?' if similar else "Create it, or take it off the queue."
        return misconfigured("admission_checks", rule.check, f"{subject} does not exist. {advice}")
    if check.provisioner or check.active:
        return None
    controller = f'the controller "{check.controller}"' if check.controller else "another controller"
    message = f"{subject} is for {controller}, which has not given it the condition Active."
    return misconfigured("admission_checks", rule.check, message)


def _misspelt_flavor(rule: CheckRule, queue: Queue, flavor: str, catalog: Catalog) -> Wait | None:
    """A rule may list a flavor that has been retired, so only an unknown name that is like this one counts."""
    similar = get_close_matches(flavor, [name for name in rule.flavors if name not in catalog.flavors], n=1)
    if not similar:
        return None
    subject = f'The admission check "{rule.check}" of {queue.name}'
    message = f'{subject} is for the flavor "{similar[0]}", which does not exist. Did you mean "{flavor}"?'
    return misconfigured("queues", queue.name, message)


def check_blocking_queue(queue: Queue, catalog: Catalog) -> Wait | None:
    """A rule that lists no flavors covers all work, even work that takes no quota."""
    waits = (_unanswerable(rule, queue, catalog) for rule in queue.checks if not rule.flavors)
    return next(filter(None, waits), None)


def check_blocking_flavor(queue: Queue, flavor: str, catalog: Catalog) -> Wait | None:
    first = catalog.check_for(queue, flavor)
    for rule in queue.checks:
        if rule.flavors and flavor not in rule.flavors:
            if wait := _misspelt_flavor(rule, queue, flavor, catalog):
                return wait
        elif wait := _unanswerable(rule, queue, catalog):
            return wait
        elif first and catalog.admission_checks[rule.check].provisioner not in ("", first.provisioner):
            both = f'The admission checks "{first.name}" and "{rule.check}" of {queue.name}'
            return misconfigured("queues", queue.name, f"{both} both order nodes for it. Keep one.")
    return None


def outside_checks(queue: Queue, flavors: Collection[str], catalog: Catalog) -> tuple[str, ...]:
    """Those that other controllers answer, for work in these flavors."""
    rules = (each for each in queue.checks if not each.flavors or any(name in flavors for name in each.flavors))
    checks = (catalog.admission_checks.get(each.check) for each in rules)
    return tuple(sorted({each.name for each in checks if each and not each.provisioner}))


def unanswered_outside_a_cluster(queue: Queue, check: str) -> Wait:
    message = f'The admission check "{check}" of {queue.name} is answered only for objects of its Kubernetes cluster.'
    return misconfigured("admission_checks", check, message)
