"""What the planner needs to know of how a quota queue is shared. `policy/` has one for quota and one for budgets."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from moorage.model.placement import Plan
from moorage_admission.core.planning.exclusions import with_exclusions
from moorage_admission.core.planning.nomination import Nomination
from moorage_admission.core.planning.refusal_cache import RefusalCache
from moorage_admission.core.queue.backlog import QueueEntry
from moorage_admission.core.queue.flavors import FlavorOption
from moorage_admission.core.state.state import State


class Policy(ABC):
    def __init__(self, state: State, refusals: RefusalCache) -> None:
        self.state, self.refusals = state, refusals

    @abstractmethod
    def next_preemption(self, entry: QueueEntry, option: FlavorOption) -> Nomination | None:
        """How it could evict when its turn comes in queue order, of the ways that have not been refused."""

    @abstractmethod
    def further_nominations(self, entry: QueueEntry, promising: bool) -> Iterator[Nomination]:
        """What the policy's own passes would ask for an entry that is not in the backlog, if it joined now."""

    @abstractmethod
    def pays_for_scattering(self, entry: QueueEntry, option: FlavorOption) -> bool:
        """Whether it could cost the queue anything if the gang's pods were kept apart."""

    def renew(self, nomination: Nomination, plan: Plan, state_moved: bool) -> Nomination:
        """The nomination under the rules of this moment, to check its plan against. By default it may evict nobody."""
        entry, chosen = nomination.entry, nomination.option
        options = (*entry.options, *(each.whole for each in entry.options if each.whole))
        plain = next(e for e in options if e.assignments is chosen.assignments and e.order is chosen.order)
        *_, loosest = with_exclusions(self.state, entry, plain)
        return nomination._replace(request=loosest.gang, within_own_quota=False)
