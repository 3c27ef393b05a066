"""The GPUs that each queue keeps from others without holding them, and whether they take it above its quota.

They are stranded by its pods' use of CPU and memory, or lie beside its scattered pods. Against quota all of
those count, as small work of other queues that fills them would only make the nodes harder to empty.
A budget pays only for the idle ones.
"""

from collections.abc import Sequence

from moorage.model.fleet import PodSet
from moorage.model.value import count
from moorage.store.queue_tree import FlavorResource, Preemptibility, QueueNode
from moorage_admission.core.accounting.accounts import Account, Owner, direct_group
from moorage_admission.core.cluster.fleet import Fleet
from moorage_admission.core.cluster.scattering import Scattering, most_beside
from moorage_admission.core.cluster.stranding import HOST_RESOURCES, least_and_most_stranded_by

# The part of its cohort's or its budgets' GPUs that a queue may leave so at no cost, as a few replicas or launchers do.
FREE_PART = 0.02


class UnusableGpus:
    """Amounts are in thousandths of a GPU."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.stranded: dict[Owner, int] = {}
        self.scattered_in_cohorts = Scattering[Owner](self._not_held_by)
        # By leaf queue.
        self.scattered_in_budgets = Scattering[QueueNode](lambda _, name: fleet.usable_milli_gpus(name))
        self.scattered_unfunded: dict[QueueNode, int] = {}

    def _not_held_by(self, owner: Owner, name: str) -> int:
        fleet, group = self._fleet, direct_group(owner.queue)
        if not (name in fleet.shape_of and fleet.takes_pods(name)):
            return 0
        own = (
            each
            for each in map(fleet.allocations.__getitem__, fleet.allocations_on.get(name, ()))
            if group in each.groups
        )
        pods = (
            (pod_set, ranks.nodes.count(name))
            for each in own
            for pod_set, ranks in zip(each.pod_sets, each.ranks, strict=True)
        )
        held = sum(number * fleet.accelerators.milli_gpus(pod_set.requests) for pod_set, number in pods)
        return max(0, fleet.shape_of[name].milli_gpus - held)

    @property
    def has_scattered_pods(self) -> bool:
        return bool(self.scattered_in_cohorts.held_on or self.scattered_in_budgets.held_on)

    @property
    def some_runs_make_way(self) -> bool:
        """False if no run could be evicted for them."""
        return bool(self.stranded or self.scattered_in_cohorts.held_on)

    def count(self, account: Account, sign: int) -> None:
        if owner := account.strands_as:
            count(self.stranded, owner, sign * account.stranded_milli_gpus)
        if owner := account.scatters_as:
            self.scattered_in_cohorts.count(owner, account.scattered, sign)
        if account.scattered and account.quota_queue.has_budgets:
            self.scattered_in_budgets.count(account.queue, account.scattered, sign)
        if account.scattered and account.preemptibility is Preemptibility.UNFUNDED:
            count(self.scattered_unfunded, account.queue, sign * sum(held for _, held in account.scattered))

    def follow(self, names: Sequence[str]) -> None:
        """Call it when these nodes have changed, or what runs on them."""
        self.scattered_in_cohorts.follow(names)
        self.scattered_in_budgets.follow(names)

    def strands_by_right(self, quota_queue: QueueNode) -> bool:
        """Whether its quota limits its CPU and memory. One of all that the GPU nodes have is no limit."""
        for index, resource in enumerate(HOST_RESOURCES):
            limits = [amount for each, amount in quota_queue.quota.items() if each.resource == resource]
            if not limits or sum(limits) >= sum(each.host[index] * n for each, n in self._fleet.shapes.items()):
                return False
        return True

    def _counted(self, owner: Owner, more_stranded: int, more_beside: int) -> int:
        queue, accelerator = owner
        stranded = self.stranded.get(owner, 0) + more_stranded
        beside = max(0, self.scattered_in_cohorts.beside.get(owner, 0) + more_beside)
        if not (accelerator and (stranded or beside)):
            return 0
        in_cohort = queue.path[-1].quota.get(accelerator, 0) * self._fleet.accelerators.worth(accelerator.resource)
        free = int(in_cohort * FREE_PART)
        if stranded + beside > free and self.strands_by_right(queue):
            stranded = 0
        return max(0, stranded + beside - free)

    def _held_above_quota(self, queue: QueueNode, accelerator: FlavorResource) -> int:
        above = queue.usage.staying.get(accelerator, 0) - queue.quota.get(accelerator, 0)
        return above * self._fleet.accelerators.worth(accelerator.resource)

    def above_quota(self, owner: Owner, more_held: int = 0, more_stranded: int = 0, more_beside: int = 0) -> int:
        """How far it is above its quota with them counted as held. 0 if it is not, or if none count."""
        if not (owner.accelerator and (counted := self._counted(owner, more_stranded, more_beside))):
            return 0
        return max(0, self._held_above_quota(owner.queue, owner.accelerator) + more_held + counted)

    def is_above_quota(self, quota_queue: QueueNode) -> bool:
        """With any accelerator."""
        if not (quota_queue.parent and self.some_runs_make_way):
            return False
        return any(self.above_quota(Owner(quota_queue, each)) for each in quota_queue.usage.staying)

    def would_pass_quota(self, owner: Owner, pod_sets: tuple[PodSet, ...], held: int, was_evicted: bool) -> bool:
        """Whether a gang would borrow on any nodes, even beside its queue's scattered pods.

        One that was evicted is taken to scatter all that it could, or it would reclaim the nodes that it has just lost.
        """
        least, _ = least_and_most_stranded_by(pod_sets, self._fleet.shapes, self._fleet.accelerators)
        beside = most_beside(pod_sets, self._fleet) if was_evicted else 0
        return self.above_quota(owner, held, least, beside or -held) > 0

    def could_pass_quota(self, owner: Owner, pod_sets: tuple[PodSet, ...], held: int) -> bool:
        """Whether a gang would borrow on some nodes."""
        _, most = least_and_most_stranded_by(pod_sets, self._fleet.shapes, self._fleet.accelerators)
        return self.above_quota(owner, held, most, most_beside(pod_sets, self._fleet)) > 0
