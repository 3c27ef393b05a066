"""Counts a workload's pods against the PodDisruptionBudgets of their namespace."""

from collections import Counter
from collections.abc import Iterable

from moorage.model.matching import selects
from moorage_k8s.core.objects import Phase, Pod
from moorage_k8s.core.surroundings import Surroundings, find


def covered(around: Surroundings, pods: Iterable[Pod]) -> dict[str, int]:
    """How many of the pods each budget covers, by NAMESPACE/NAME. A budget protects only pods that run."""
    counts: Counter[str] = Counter()
    for pod in pods if around.budgets else ():
        if pod.phase is Phase.RUNNING and not pod.terminating and (budgets := around.budgets.get(pod.namespace)):
            labels = dict(pod.labels)
            names = (name for name, each in budgets.items() if each.selector and selects(each.selector, labels))
            counts.update(f"{pod.namespace}/{name}" for name in names)
    return dict(counts)


def forbidding(around: Surroundings, counts: dict[str, int]) -> str:
    """The first budget that does not allow so many pods to go."""
    budgets = ((key, find(around.budgets, *key.split("/"))) for key in counts)
    return next((key for key, budget in budgets if budget and budget.allowed - budget.spent < counts[key]), "")
