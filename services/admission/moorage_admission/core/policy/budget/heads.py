"""Who is first in a budgeted queue. Work that waits holds back only the work behind it that wants the same nodes."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import NamedTuple

from moorage_admission.core.cluster.fleet import Fleet
from moorage_admission.core.queue.backlog import QueueEntry
from moorage_admission.core.queue.flavors import FlavorOption
from moorage_admission.core.queue.reach import compete

# How many entries behind the first are looked at.
_DEPTH = 64


class Head(NamedTuple):
    entry: QueueEntry
    # Those for which no entry ahead of it competes.
    options: tuple[FlavorOption, ...]

    def wants_every_node(self, fleet: Fleet) -> bool:
        reaches = (reach for option in self.options for reach in option.reaches)
        return any(not each.labels and each.accelerators.issuperset(fleet.accelerator_nodes) for each in reaches)

    def wants_any_of(self, names: Iterable[str], fleet: Fleet) -> bool:
        reaches = {reach for option in self.options for reach in option.reaches}
        return any(reach.includes(node) for node in filter(None, map(fleet.nodes.get, names)) for reach in reaches)


def heads_among(
    in_order: Iterable[QueueEntry], can_be_funded: Callable[[QueueEntry], bool], fleet: Fleet
) -> list[Head]:
    entries = iter(in_order)
    if not (first := next(filter(can_be_funded, entries), None)):
        return []
    heads = [Head(first, first.options)]
    if heads[0].wants_every_node(fleet):
        return heads
    taken = {option.reaches for option in first.options}
    for entry in islice(entries, _DEPTH):
        free = tuple([each for each in entry.options if not any(compete(each.reaches, other) for other in taken)])
        if free and can_be_funded(entry):
            heads.append(Head(entry, free))
            taken.update(each.reaches for each in free)
    return heads
