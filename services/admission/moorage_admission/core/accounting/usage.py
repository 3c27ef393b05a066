"""What each queue uses: its quota now, and its GPU time in the past."""

from collections.abc import Iterable, Iterator, Mapping

from moorage.model.accelerators import DEFAULT_ACCELERATORS, MILLI_PER_GPU
from moorage.model.federation import HeldQuota
from moorage.model.fleet import PodSet
from moorage.model.value import count
from moorage.model.workload import Funding, Interval, Workload, WorkloadState
from moorage.store import quota
from moorage.store.catalog import Catalog
from moorage.store.queue_tree import FlavorResource, QueueNode
from moorage.store.remote_usage import RemoteUsage
from moorage_admission.core.accounting import accounts
from moorage_admission.core.accounting.accounts import Account, Stranders
from moorage_admission.core.accounting.decayed_usage import DecayedUsage
from moorage_admission.core.accounting.scattering import Scattering, scattered_by
from moorage_admission.core.accounting.usage_windows import Series, UsageWindows
from moorage_admission.core.cluster.stranding import HOST_RESOURCES, NodeShape, least_and_most_stranded_by

REMOTE_USAGE_NOTE = "elsewhere"
# The part of its cohort's GPUs that a queue may scatter pods over at no cost, so that a few replicas stay guaranteed.
_FREE_SCATTERING = 0.02


class Usage:
    def __init__(self, notes: Mapping[str, bytes], shape_of: Mapping[str, NodeShape]) -> None:
        self._shape_of = shape_of
        self.decayed = DecayedUsage(notes)
        self.windows = UsageWindows(notes)
        # What budgets have been charged in the other clusters of a federation.
        self.remote = RemoteUsage(REMOTE_USAGE_NOTE, notes)
        self._accelerators = DEFAULT_ACCELERATORS
        self.start_count({})

    def start_count(self, tree: Mapping[str, QueueNode]) -> None:
        """Starts from nothing in a new tree. Every workload must then be counted."""
        self._tree = tree
        self.accounts: dict[str, Account] = {}
        self._used_elsewhere: list[QueueNode] = []
        # The thousandths of a GPU that each queue's runs leave unusable.
        self.stranded: dict[Stranders, int] = {}
        self.scattering: dict[QueueNode, Scattering] = {}
        # The thousandths of a GPU that a queue's scattering counts for, where that is any.
        self.scattered: dict[QueueNode, int] = {}
        # How many attempts outside budgets have a protection or a time limit, which a forecast needs.
        self.known_ends = 0
        self._demand_changed = {
            each: None for each in tree.values() if each.quota_queue and each.quota_queue.has_budgets
        }

    def configure(self, catalog: Catalog, now_ms: int) -> None:
        self._accelerators = catalog.accelerators
        self.windows.configure(catalog.settings, now_ms)
        self.decayed.configure(catalog.settings.usage, catalog.accelerators)

    def update_account(self, workload: Workload) -> tuple[Account | None, Account | None]:
        """Charges the workload's quota as it now is. Returns its account before and after."""
        uid = workload.spec.uid
        before = self.accounts.pop(uid, None)
        after = accounts.account_of(workload, self._tree, self.windows, self._accelerators)
        if after:
            in_cohort = after.quota_queue.parent and not after.frees_quota_soon
            if in_cohort and (scattered := scattered_by(workload, self._shape_of, self._accelerators)):
                after = after._replace(scattered=scattered)
            self.accounts[uid] = after
        for account, sign in ((before, -1), (after, +1)) if after != before else ():
            if account:
                accounts.charge(uid, account, sign)
                self.known_ends += sign * account.timed
                if stranders := account.stranders:
                    count(self.stranded, stranders, sign * account.stranded_milli_gpus)
                if account.scattered:
                    self._count_scattered(account, sign)
        return before, after

    def _count_scattered(self, account: Account, sign: int) -> None:
        quota_queue, worth = account.quota_queue, self._accelerators.worth
        scattering = self.scattering.setdefault(quota_queue, Scattering())
        scattering.count(account.scattered, self._shape_of, sign)
        in_cohort = sum([amount * worth(each.resource) for each, amount in quota_queue.path[-1].quota.items()])
        self.scattered[quota_queue] = scattering.rest_milli_gpus - int(in_cohort * _FREE_SCATTERING)
        if self.scattered[quota_queue] <= 0:
            del self.scattered[quota_queue]

    @property
    def some_runs_make_way(self) -> bool:
        """Whether any run could be evicted for the GPUs that it keeps from others without holding them."""
        return bool(self.stranded or self.scattered)

    def scattered_above_quota(self, quota_queue: QueueNode) -> int:
        """The thousandths of a GPU by which scattering its pods takes a queue above its quota, or 0."""
        if not (scattered := self.scattered.get(quota_queue, 0)):
            return 0
        return max(0, min(scattered, scattered + self.milli_gpus_above_quota(quota_queue)))

    def milli_gpus_above_quota(self, quota_queue: QueueNode) -> int:
        """With the GPUs that its runs strand counted as held. Below zero if it has quota left."""
        worth, staying = self._accelerators.worth, quota_queue.usage.staying
        above = sum([(staying.get(each, 0) - own) * worth(each.resource) for each, own in quota_queue.quota.items()])
        return above + self.stranded.get(Stranders(quota_queue, True), 0)

    def strands_past_quota(
        self, shapes: Iterable[NodeShape], quota_queue: QueueNode, pod_sets: tuple[PodSet, ...]
    ) -> bool:
        """Whether a gang would borrow on any nodes, counting what it and the queue's runs strand or scatter over."""
        if quota_queue in self.scattered and self.scattered_above_quota(quota_queue):
            return self._accelerators.of_gang(pod_sets) > 0
        least, _ = least_and_most_stranded_by(pod_sets, shapes, self._accelerators)
        if not (least or Stranders(quota_queue, True) in self.stranded):
            return False
        has_quota_for_hosts = {each.resource for each in quota_queue.quota}.issuperset(HOST_RESOURCES)
        held = self._accelerators.of_gang(pod_sets)
        return held > 0 and not has_quota_for_hosts and self.milli_gpus_above_quota(quota_queue) + held + least > 0

    def is_within_quota(self, name: str) -> bool:
        quota_queue = self._tree[name]
        strands = quota_queue.parent and Stranders(quota_queue, True) in self.stranded
        strands_past_quota = strands and self.milli_gpus_above_quota(quota_queue) > 0
        return not (quota_queue.share[0] or strands_past_quota or self.scattered_above_quota(quota_queue))

    def may_veto(self, uid: str) -> bool:
        """Whether a disruption budget can forbid its eviction, and not just delay it."""
        account = self.accounts.get(uid)
        return bool(account and account.vetoing_queue and self.is_within_quota(account.vetoing_queue))

    def count_elsewhere(self, held: Iterable[HeldQuota]) -> list[QueueNode]:
        """Sets the quota that is held in a hub's other members. Returns the queues for which that has changed."""
        after: dict[QueueNode, dict[FlavorResource, int]] = {each: {} for each in self._used_elsewhere}
        for each in held:
            queue, what = self._tree.get(each.queue), FlavorResource(each.flavor, each.resource)
            if queue and what in queue.nominal and each.amount > 0:
                after.setdefault(queue, {})[what] = each.amount
        self._used_elsewhere = [queue for queue, amounts in after.items() if amounts]
        changed = [queue for queue, amounts in after.items() if amounts != queue.usage.elsewhere]
        for queue in changed:
            quota.use(queue, queue.usage.elsewhere, -1)
            quota.use(queue, after[queue], +1)
            queue.usage.elsewhere = after[queue]
        return changed

    def count_workload(self, workload: Workload, sign: int) -> None:
        """Adds it to its queues' numbers of workloads and to their demand, or takes it out."""
        state = workload.status.state
        if state.finished or not (leaf := accounts.queue_of(workload, self._tree)):
            return
        for queue in leaf.path:
            if state is WorkloadState.PENDING:
                queue.usage.pending += sign
            else:
                queue.usage.admitted += sign
        if leaf.quota_queue and leaf.quota_queue.has_budgets:
            path = leaf.path[: leaf.path.index(leaf.quota_queue) + 1]
            accounts.count_demand(workload, path, sign, self.windows)
            for queue in path:
                self._demand_changed[queue] = None

    def take_changed_demand(self, quota_queue: QueueNode) -> list[QueueNode]:
        """Those of its queues whose demand has changed since the last call."""
        changed = [each for each in self._demand_changed if each.quota_queue is quota_queue]
        for queue in changed:
            del self._demand_changed[queue]
        return changed

    def charge(
        self, interval: Interval, sign: int, since_ms: int, now_ms: int, is_admission: bool
    ) -> Iterator[tuple[str, bytes]]:
        """Opens or closes an interval of GPU time. Yields the notes to store."""
        self.decayed.add(interval.queue, interval.resources, sign, since_ms, now_ms, is_admission)
        milli_gpus = interval.milli_gpus + interval.stranded_milli_gpus
        if interval.funding and interval.funding is not Funding.UNFUNDED and milli_gpus:
            gpus = {interval.flavor: sign * milli_gpus / MILLI_PER_GPU}
            for series in (Series.USED, Series.FAST) if interval.funding is Funding.FAST else (Series.USED,):
                yield self.windows.add(series, interval.queue, gpus, since_ms, now_ms)
