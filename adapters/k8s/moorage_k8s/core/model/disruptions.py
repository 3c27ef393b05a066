"""Counts a workload's pods against the PodDisruptionBudgets of their namespace."""

from collections.abc import Iterable

from moorage.model.matching import selects
from moorage_k8s.core.model.objects import Phase, Pod
from moorage_k8s.core.model.related_objects import RelatedObjects, find


def covered(related: RelatedObjects, pods: Iterable[Pod]) -> dict[str, set[str]]:
    """The uids of those pods that each budget covers, by NAMESPACE/NAME. A budget protects only pods that run."""
    uids: dict[str, set[str]] = {}
    for pod in pods if related.budgets else ():
        if counts(pod) and (budgets := related.budgets.get(pod.namespace)):
            labels = dict(pod.labels)
            for name in (name for name, each in budgets.items() if each.selector and selects(each.selector, labels)):
                uids.setdefault(f"{pod.namespace}/{name}", set()).add(pod.uid)
    return uids


def counts(pod: Pod | None) -> bool:
    return pod is not None and pod.phase is Phase.RUNNING and not pod.terminating


def forbidding(related: RelatedObjects, going: dict[str, set[str]]) -> str:
    """The first budget that does not allow these pods to go."""
    budgets = ((key, find(related.budgets, *key.split("/"))) for key in going)
    return next((key for key, budget in budgets if budget and budget.allowed < len(budget.spent | going[key])), "")
