"""The GPUs that each queue keeps from others without holding them, and whether they take it above its quota.

They are stranded by its pods' use of CPU and memory, or lie beside its scattered pods. Against quota all of
those count, as small work of other queues that fills them would only make the nodes harder to empty.
A budget pays only for the idle ones, and for those on which its own work runs unfunded.
"""

from collections.abc import Sequence

from moorage.model.fleet import PodSet
from moorage.model.value import count
from moorage.store.queue_tree import QueueNode
from moorage_admission.core.accounting.accounts import Account, QueueRuns, budget_group_name, direct_group
from moorage_admission.core.cluster.fleet import Fleet
from moorage_admission.core.cluster.scattering import Scattering, most_beside, scatters_as_it_shrinks
from moorage_admission.core.cluster.stranding import HOST_RESOURCES, least_and_most_stranded_by

# A queue may keep this part of the shared GPUs from others at no cost, which covers a few replicas or launchers.
FREE_PART = 0.02


class UnusableGpus:
    """Amounts are in thousandths of a GPU."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.stranded: dict[QueueRuns, int] = {}
        self.scattered_under_quota = Scattering[QueueRuns](self._not_held_by)
        # By leaf queue.
        self.scattered_under_budgets = Scattering[QueueNode](self._idle_or_unfunded)

    def _held_on(self, name: str, group: str) -> int:
        fleet, held = self._fleet, 0
        for uid in fleet.allocations_on.get(name, ()):
            if group in (allocation := fleet.allocations[uid]).groups:
                for pod_set, ranks in zip(allocation.pod_sets, allocation.ranks, strict=True):
                    held += ranks.nodes.count(name) * fleet.accelerators.milli_gpus(pod_set.requests)
        return held

    def _not_held_by(self, owner: QueueRuns, name: str) -> int:
        shape = self._fleet.shape_of.get(name) if self._fleet.takes_pods(name) else None
        return max(0, shape.milli_gpus - self._held_on(name, direct_group(owner.queue))) if shape else 0

    def _idle_or_unfunded(self, leaf: QueueNode, name: str) -> int:
        own_unfunded = budget_group_name(leaf, funded=False, single=False, direct=True)
        return self._fleet.usable_milli_gpus(name) + self._held_on(name, own_unfunded)

    @property
    def has_scattered_pods(self) -> bool:
        return bool(self.scattered_under_quota.held_on or self.scattered_under_budgets.held_on)

    @property
    def some_runs_make_way(self) -> bool:
        """False if no run could be evicted for them."""
        return bool(self.stranded or self.scattered_under_quota.held_on)

    def count(self, account: Account, sign: int) -> None:
        if owner := account.strands_as:
            count(self.stranded, owner, sign * account.stranded_milli_gpus)
        if owner := account.scatters_as:
            self.scattered_under_quota.count(owner, account.scattered, sign)
        if account.scattered and account.quota_queue.has_budgets:
            self.scattered_under_budgets.count(account.queue, account.scattered, sign)

    def follow(self, names: Sequence[str]) -> None:
        """Call it when these nodes have changed, or what runs on them."""
        self.scattered_under_quota.follow(names)
        self.scattered_under_budgets.follow(names)

    def strands_by_right(self, quota_queue: QueueNode) -> bool:
        """Whether it has quotas of CPU and memory, each below the total of the GPU nodes."""
        for index, resource in enumerate(HOST_RESOURCES):
            limits = [amount for each, amount in quota_queue.quota.items() if each.resource == resource]
            if not limits or sum(limits) >= sum(each.host[index] * n for each, n in self._fleet.shapes.items()):
                return False
        return True

    def _beside(self, owner: QueueRuns) -> int:
        return self.scattered_under_quota.beside.get(owner, 0)

    def _above_quota(self, owner: QueueRuns, more_held: int, more_stranded: int, beside: int) -> int:
        queue, accelerator = owner
        stranded = self.stranded.get(owner, 0) + more_stranded
        if not (accelerator and (stranded or beside) and (queue.parent or accelerator in queue.quota)):
            return 0
        worth = self._fleet.accelerators.worth(accelerator.resource)
        shared = queue.path[-1].quota.get(accelerator, 0) * worth if queue.parent else self._fleet.total_milli_gpus
        free = int(shared * FREE_PART)
        if stranded and stranded + beside > free and self.strands_by_right(queue):
            stranded = 0
        if stranded + beside <= free:
            return 0
        held_above = (queue.usage.staying.get(accelerator, 0) - queue.quota.get(accelerator, 0)) * worth + more_held
        return max(0, held_above + stranded + beside - free)

    def above_quota(self, owner: QueueRuns) -> int:
        """How far it is above its quota with them counted as held. 0 if it is not, or if none count."""
        return self._above_quota(owner, 0, 0, self._beside(owner))

    def above_borrowing_limit(self, owner: QueueRuns) -> int:
        """As `above_quota`, but from the most that it could hold if it borrowed all that it may."""
        queue, accelerator = owner
        if not accelerator:
            return 0
        may_borrow = queue.potential.get(accelerator, 0) - queue.quota.get(accelerator, 0)
        return max(0, self.above_quota(owner) - may_borrow * self._fleet.accelerators.worth(accelerator.resource))

    def is_above_quota(self, quota_queue: QueueNode, with_scattered: bool) -> bool:
        """With any accelerator."""
        owners = (QueueRuns(quota_queue, each) for each in quota_queue.usage.staying)
        could_be = quota_queue.has_rivals and self.some_runs_make_way
        return could_be and any(
            self._above_quota(each, 0, 0, self._beside(each) if with_scattered else 0) for each in owners
        )

    def would_pass_quota(self, owner: QueueRuns, pod_sets: tuple[PodSet, ...], held: int, was_evicted: bool) -> bool:
        """Whether a gang would borrow on any nodes. Scattered pods count only if it cannot be packed either.

        One that was evicted is taken to scatter all that it could, or it would reclaim the nodes that it has just lost.
        """
        least, _ = least_and_most_stranded_by(pod_sets, self._fleet.shapes, self._fleet.accelerators)
        beside = 0
        if most := most_beside(pod_sets, self._fleet, with_preferences=False):
            beside = max(0, self._beside(owner) + (most if was_evicted else -held))
        elif self._beside(owner) and scatters_as_it_shrinks(pod_sets, self._fleet):
            beside = self._beside(owner)
        return self._above_quota(owner, held, least, beside) > 0

    def could_pass_quota(
        self, owner: QueueRuns, pod_sets: tuple[PodSet, ...], held: int, with_preferences: bool
    ) -> bool:
        """Whether its queue would be above its quota with the gang on some nodes."""
        _, most = least_and_most_stranded_by(pod_sets, self._fleet.shapes, self._fleet.accelerators)
        beside = self._beside(owner) + most_beside(pod_sets, self._fleet, with_preferences)
        return self._above_quota(owner, held, most, beside) > 0
