"""What comes of looking at a queue entry: a way to start that is worth asking placement about, or why it must wait."""

from collections.abc import Hashable
from typing import NamedTuple

from moorage.model.placement import GangRequest
from moorage.model.value import Value
from moorage.model.workload import Funding, Wait
from moorage.store.queue_tree import OrderKey
from moorage_admission.core.queue.backlog import QueueEntry, QueueingHint
from moorage_admission.core.queue.flavors import FlavorOption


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
