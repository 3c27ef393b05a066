"""Splits an allocation that can shrink into candidates: its minimum, and each slice of pods above that.

The parts share no pod, so every search treats them as it does whole allocations. The minimum stands for the eviction
of the whole gang, and has its cost.
"""

from moorage.model.fleet import Ranks
from moorage.model.placement import Allocation
from moorage.model.sizes import index_with_minimum, step_of
from moorage.model.value import replace
from moorage_placement.core.index.allocations import AllocationInfo
from moorage_placement.core.index.fleet import Fleet


def _slice(fleet: Fleet, whole: AllocationInfo, index: int, ranks: list[int], is_leaving: bool) -> AllocationInfo:
    spec = whole.spec
    part = fleet.resolve(
        Allocation(
            spec.id,
            (spec.pod_sets[index],),
            (Ranks(tuple([spec.ranks[index].nodes[rank] for rank in ranks])),),
            groups=spec.groups,
            charges={name: amount * len(ranks) for name, amount in spec.pod_charges.items()},
            leaving=is_leaving,
        )
    )
    part.whole, part.extra_ranks = whole, ranks
    return part


def _minimum(fleet: Fleet, whole: AllocationInfo, index: int, extra_pods: int) -> AllocationInfo:
    spec = whole.spec
    ranks = list(spec.ranks)
    ranks[index] = Ranks(ranks[index].nodes[: spec.pod_sets[index].min_count])
    charges = {name: max(0, n - spec.pod_charges.get(name, 0) * extra_pods) for name, n in spec.charges.items()}
    part = fleet.resolve(replace(spec, ranks=tuple(ranks), charges=charges))
    part.whole = whole
    part.take_cost_of(whole)
    return part


def parts_of(fleet: Fleet, whole: AllocationInfo) -> list[AllocationInfo]:
    """The minimum comes first. Highest ranks come next, so that they go first among equals."""
    if not whole.parts:
        index = index_with_minimum(whole.spec.pod_sets)
        assert index is not None
        pod_set, nodes, leaving = whole.spec.pod_sets[index], whole.spec.ranks[index].nodes, {*whole.spec.leaving_ranks}
        slices: dict[tuple[int, bool], list[int]] = {}
        for rank in range(pod_set.min_count, len(nodes)):
            if nodes[rank]:
                slices.setdefault((rank // step_of(pod_set), rank in leaving), []).append(rank)
        extras = [_slice(fleet, whole, index, ranks, is_leaving) for (_, is_leaving), ranks in reversed(slices.items())]
        whole.parts = [_minimum(fleet, whole, index, sum(map(len, slices.values()))), *extras]
    return whole.parts
