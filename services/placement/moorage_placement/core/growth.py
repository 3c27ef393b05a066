"""Finds by how many slices a running gang can grow."""

from collections.abc import Callable

from moorage.model.errors import MoorageError, Reason
from moorage.model.placement import Allocation, Answer, GangRequest
from moorage.model.sizes import index_with_minimum, step_of
from moorage.model.validation import require
from moorage.model.value import replace

_FIELD = "repair.new_ranks"


def largest_growth(held: Allocation | None, request: GangRequest, search: Callable[[GangRequest], Answer]) -> Answer:
    """What fits still does with a slice less, so the most is found by bisection. Often all or none of it fits."""
    assert request.repair
    if not held or (index := index_with_minimum(held.pod_sets)) is None:
        raise MoorageError(Reason.INVALID_FIELD, "needs an allocation that has a min_count.", field=_FIELD)
    repair, nodes, step = request.repair, held.ranks[index].nodes, step_of(held.pod_sets[index])
    ranks = repair.new_ranks
    require(all(0 <= rank < len(nodes) and not nodes[rank] for rank in ranks), _FIELD, "must be ranks with no node.")
    whole = tuple(rank for first in ranks[::step] for rank in range(first - first % step, first - first % step + step))
    require(ranks == whole and len(set(ranks)) == len(ranks), _FIELD, f"must be whole slices of {step}, each once.")

    def with_slices(count: int) -> Answer:
        return search(replace(request, repair=replace(repair, new_ranks=ranks[: count * step])))

    fits, too_many = 1, len(ranks) // step
    if (best := with_slices(too_many)).plan or too_many == 1 or not (best := with_slices(fits)).plan:
        return best
    while too_many - fits > 1:
        middle = (fits + too_many) // 2
        if (answer := with_slices(middle)).plan:
            fits, best = middle, answer
        else:
            too_many = middle
    return best
