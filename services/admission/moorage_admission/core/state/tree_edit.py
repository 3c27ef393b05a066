"""Finds what an edit of queues affects, so that only those workloads are counted and filed again."""

from collections.abc import Mapping
from typing import NamedTuple

from moorage.model.config import Fungibility, Preemption, Queue
from moorage.model.value import replace
from moorage.store.queue_tree import Demand, QueueNode


class Limits(NamedTuple):
    """What a queue had before the edit."""

    config: Queue
    quota: Demand
    private: Demand
    ceiling: Demand

    @classmethod
    def of(cls, queue: QueueNode) -> "Limits":
        return cls(queue.config, queue.quota, queue.private, queue.ceiling)


def _structure(queue: QueueNode) -> object:
    """Its configuration without what is read anew at each decision: amounts, shares and the rules of preemption."""
    groups = [
        [(each.flavor, [q.resource for q in each.quotas]) for each in g.flavors] for g in queue.config.resource_groups
    ]
    rest = replace(
        queue.config,
        resource_groups=(),
        strict_fifo=False,
        preemption=Preemption(),
        fungibility=Fungibility(),
        weight=None,
        budget=None,
        reserve_gpus=0,
    )
    return groups, rest, queue.sharing, queue.has_budgets, queue.has_rivals


def affected_queues(before: Mapping[str, QueueNode], after: Mapping[str, QueueNode]) -> set[str]:
    """Those whose workloads may now have another account, equivalence class or deadline."""
    come_or_gone, both = before.keys() ^ after.keys(), before.keys() & after.keys()
    restructured = come_or_gone | {name for name in both if _structure(before[name]) != _structure(after[name])}

    def differs(old: QueueNode, new: QueueNode) -> bool:
        if old.ancestors != new.ancestors or not restructured.isdisjoint((new.name, *new.ancestors)):
            return True
        return (old.run_terms, old.inactive, old.funded) != (new.run_terms, new.inactive, new.funded)

    return come_or_gone | {name for name in both if differs(before[name], after[name])}
