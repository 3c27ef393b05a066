"""Exclusive topology: who has a domain to itself."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from moorage.model.accelerators import Accelerators
from moorage.model.fleet import PodSet, Ranks


class ExclusiveClaim(NamedTuple):
    """Pods that have the domain of these nodes to themselves."""

    level: str
    pod_set: int
    # Equal for the claims of one gang that share their domain.
    holder: tuple[str | int, int]
    nodes: Sequence[str]


def is_exclusive(pod_sets: Iterable[PodSet]) -> bool:
    return any(each.topology.exclusive for each in pod_sets)


def keeps_out(holder: Sequence[PodSet], gang: Sequence[PodSet], accelerators: Accelerators) -> bool:
    """Work with no accelerator pays nothing, so it may keep no domain from work that has some."""
    return is_exclusive(holder) and bool(accelerators.of_gang(tuple(holder)) or not accelerators.of_gang(tuple(gang)))


def exclusive_claims(pod_sets: Sequence[PodSet], ranks: Sequence[Ranks]) -> Iterator[ExclusiveClaim]:
    for index, (pod_set, placed) in enumerate(zip(pod_sets, ranks, strict=True)):
        topology = pod_set.topology
        for level in topology.exclusive:
            size = next((each.size for each in topology.slices if each.level == level), 0)
            if not size:
                yield ExclusiveClaim(level, index, (topology.group or index, 0), placed.nodes)
            for first in range(0, len(placed.nodes), size) if size else ():
                yield ExclusiveClaim(level, index, (index, first), placed.nodes[first : first + size])
