"""Says what each GPU of a node is doing."""

from moorage.model.fleet import GPU, Node
from moorage.model.overview import Census

HELD, RESERVED, STRANDED, FREE, DRAINED, CORDONED, NOT_READY, QUARANTINED = range(len(Census.__struct_fields__))


def count(totals: list[int], node: Node, used: int, closed: bool, quarantined: bool, reserved: bool) -> int:
    """Adds the node to totals that have the order of a Census. Returns its held GPUs."""
    gpus = node.allocatable.get(GPU, 0)
    held = min(gpus, used + node.unmanaged.get(GPU, 0))
    totals[HELD] += held
    if held < gpus:
        closure = QUARANTINED if quarantined else DRAINED if closed else 0
        shut = NOT_READY if node.not_ready else CORDONED if node.cordoned else closure
        totals[shut or (RESERVED if reserved else STRANDED if held else FREE)] += gpus - held
    return held


def no_gpus() -> list[int]:
    return [0] * len(Census.__struct_fields__)
