"""Which nodes a gang could use, as far as its selectors and its accelerators show without a look at the fleet."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from moorage.model.accelerators import Accelerators
from moorage.model.fleet import Node, PodSet
from moorage.model.value import Value
from moorage.store.queue_tree import FlavorResource


class NodeReach(Value, frozen=True):
    """Of one pod set. What it leaves open is taken to be allowed."""

    accelerators: frozenset[str]
    # The values that each label key must have one of.
    labels: tuple[tuple[str, frozenset[str]], ...]

    def overlaps(self, other: "NodeReach") -> bool:
        if self.accelerators and other.accelerators and self.accelerators.isdisjoint(other.accelerators):
            return False
        theirs = dict(other.labels)
        return not any(key in theirs and values.isdisjoint(theirs[key]) for key, values in self.labels)

    def includes(self, node: Node) -> bool:
        has_accelerators = all(map(node.allocatable.get, self.accelerators))
        return has_accelerators and all(node.labels.get(key) in values for key, values in self.labels)


def _reach_of(pod_set: PodSet, accelerators: Accelerators) -> NodeReach:
    # A node must match one of the terms, so only a key that every term limits is limited.
    terms = [{r.key: r.values for r in term.requirements if r.operator == "In"} for term in pod_set.node_affinity]
    limited = [key for key in terms[0] if all(key in term for term in terms)] if terms else []
    labels = {key: frozenset(value for term in terms for value in term[key]) for key in limited}
    labels |= {key: frozenset((value,)) for key, value in pod_set.node_selector.items()}
    return NodeReach(frozenset(accelerators.among(pod_set.footprint())), tuple(sorted(labels.items())))


def reaches_of(pod_sets: Iterable[PodSet], accelerators: Accelerators) -> frozenset[NodeReach]:
    """A pod set with no accelerator, such as a launcher, is left out if the gang has any."""
    reaches = frozenset(_reach_of(each, accelerators) for each in pod_sets)
    return frozenset(each for each in reaches if each.accelerators) or reaches


class Pool(NamedTuple):
    """All the nodes and the quota that some workloads could use."""

    reaches: frozenset[NodeReach]
    quota: frozenset[FlavorResource]

    def meets(self, other: "Pool") -> bool:
        return compete(self.reaches, other.reaches) or not self.quota.isdisjoint(other.quota)


@lru_cache(maxsize=4_096)
def compete(one: frozenset[NodeReach], other: frozenset[NodeReach]) -> bool:
    return any(mine.overlaps(theirs) for mine, theirs in product(one, other))
