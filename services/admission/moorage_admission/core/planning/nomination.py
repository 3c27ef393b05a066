"""What comes of looking at a queue entry: a way to start that is worth asking placement about, or why it must wait."""

from collections.abc import Hashable
from typing import NamedTuple

from moorage.model.placement import GangRequest, Refusal, RefusalCause
from moorage.model.value import Value
from moorage.model.workload import Funding, Wait, WaitCause
from moorage.store.queue_tree import FlavorResource, OrderKey
from moorage_admission.core.queue.backlog import QueueEntry, QueueingHint
from moorage_admission.core.queue.flavors import FlavorOption
from moorage_admission.core.state.state import State

_CAUSES = {
    RefusalCause.NEVER_FITS: WaitCause.NEVER_FITS,
    RefusalCause.FULL_NOW: WaitCause.FULL_NOW,
    RefusalCause.OUT_OF_TIME: WaitCause.SOLVER_OUT_OF_TIME,
    RefusalCause.INVALID: WaitCause.MISCONFIGURED,
}
_NEARNESS = (
    WaitCause.PAUSED,
    WaitCause.FULL_NOW,
    WaitCause.SOLVER_OUT_OF_TIME,
    WaitCause.BEHIND,
    WaitCause.OVER_QUOTA,
    WaitCause.NEVER_FITS,
)


class Nomination(NamedTuple):
    entry: QueueEntry
    # The workload that was first in the entry.
    order_key: OrderKey
    option: FlavorOption
    # The gang, with whom it may evict and the nodes that it must leave alone.
    request: GangRequest
    funding: Funding = Funding.UNSPECIFIED
    # Tells its victim rules from others of the same entry, so that a refusal can be remembered.
    key: Hashable = None
    # Ends the sentence that its victims are told: "It was evicted for NAME of QUEUE, ...".
    why: str = ""
    # Under quota: whether it must end up within its queue's own quota, and whether it would borrow after all.
    within_own_quota: bool = False
    borrows: bool = False
    # Under budgets: no fewer than the GPUs that it could get.
    most_milli_gpus: int = 0

    @property
    def evicts(self) -> bool:
        return bool(self.request.victims)


class Inadmissible(Value, frozen=True):
    waits: tuple[Wait, ...]
    # What must happen before it is worth another try. Any one will do.
    hints: tuple[QueueingHint, ...]


def wait_for(refusal: Refusal) -> Wait:
    return Wait(_CAUSES[refusal.cause], refusal.message, refusal)


def nearest_to_start(state: State, waits: list[Wait] | tuple[Wait, ...]) -> Wait:
    """Of several reasons, the one that is nearest to a start."""

    def distance(wait: Wait) -> tuple[int, bool]:
        short = wait.shortfall
        never = short and short.needed > state.tree[short.queue].potential[FlavorResource(short.flavor, short.resource)]
        return _NEARNESS.index(wait.cause) if wait.cause in _NEARNESS else len(_NEARNESS), bool(never)

    return min(waits, key=distance) if len(waits) > 1 else waits[0]
