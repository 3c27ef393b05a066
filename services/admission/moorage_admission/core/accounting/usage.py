"""What each queue uses: its quota now, and its GPU time in the past."""

from collections.abc import Iterable, Iterator, Mapping

from moorage.model.accelerators import MILLI_PER_GPU
from moorage.model.federation import HeldQuota
from moorage.model.value import count
from moorage.model.workload import Funding, Interval, Workload, WorkloadState
from moorage.store import quota
from moorage.store.catalog import Catalog
from moorage.store.queue_tree import FlavorResource, QueueNode
from moorage.store.remote_usage import RemoteUsage
from moorage_admission.core.accounting import accounts
from moorage_admission.core.accounting.accounts import Account
from moorage_admission.core.accounting.decayed_usage import DecayedUsage
from moorage_admission.core.accounting.protected_quota import ProtectedQuota
from moorage_admission.core.accounting.unusable import UnusableGpus
from moorage_admission.core.accounting.usage_windows import Series, UsageWindows
from moorage_admission.core.cluster.disruption_budgets import Guarantee
from moorage_admission.core.cluster.fleet import Fleet

REMOTE_USAGE_NOTE = "elsewhere"


def _use_elsewhere(quota_queue: QueueNode, held: Mapping[FlavorResource, HeldQuota], sign: int) -> None:
    for what, each in held.items():
        quota.use(quota_queue, {what: each.amount - each.extra}, sign)
        quota.use(quota_queue, {what: each.extra}, sign, leaving=True)
        count(quota_queue.usage.elsewhere, what, sign * (each.amount - each.extra))
        for queue in quota_queue.path if each.extra else ():
            count(queue.usage.extra_elsewhere, what, sign * each.extra)


class Usage:
    def __init__(self, notes: Mapping[str, bytes], fleet: Fleet, workloads: Mapping[str, Workload]) -> None:
        self._fleet, self._workloads = fleet, workloads
        self.decayed = DecayedUsage(notes)
        self.windows = UsageWindows(notes)
        # What budgets have been charged in the other clusters of a federation.
        self.remote = RemoteUsage(REMOTE_USAGE_NOTE, notes)
        # Rises whenever budgets' scores are worked out.
        self.scorings = 0
        self.start_count({})

    def start_count(self, tree: Mapping[str, QueueNode]) -> None:
        """Starts from nothing in a new tree. Every workload must then be counted."""
        self.follow_tree(tree)
        self.accounts: dict[str, Account] = {}
        self._elsewhere: dict[QueueNode, dict[FlavorResource, HeldQuota]] = {}
        # By quota queue: what is held by work that did not come through a hub, and the part above its minimums.
        self.held_locally: dict[tuple[str, FlavorResource], int] = {}
        self.extra_locally: dict[tuple[str, FlavorResource], int] = {}
        self.unusable = UnusableGpus(self._fleet)
        self.protected = ProtectedQuota()
        # The same runs, each until it could have left its nodes.
        self.protected_or_leaving = ProtectedQuota()
        # How many attempts outside budgets have a protection or a time limit, which a forecast needs.
        self.known_ends = 0
        # By quota queue: the runs that have pods above their minimum. The flag stays once it is set.
        self.shrinkable: dict[QueueNode, dict[str, Account]] = {}
        self.extra_milli_gpus = 0
        self.has_had_extra_pods = False

    def follow_tree(self, tree: Mapping[str, QueueNode]) -> None:
        self._tree = tree
        # By quota queue with budgets: when all its scores were last worked out, and its leaves that have changed since.
        self.scored: dict[QueueNode, tuple[int, dict[QueueNode, None]]] = {}
        self._demand_changed = {
            each: None for each in tree.values() if each.quota_queue and each.quota_queue.has_budgets
        }

    def configure(self, catalog: Catalog, now_ms: int) -> None:
        self.windows.configure(catalog.settings, now_ms)
        self.decayed.configure(catalog.settings.usage, catalog.accelerators)

    def update_account(self, workload: Workload) -> tuple[Account | None, Account | None]:
        """Charges the workload's quota as it now is. Returns its account before and after."""
        account = accounts.account_of(workload, self._tree, self.windows, self._fleet)
        if account and account.frees_quota_soon and (why := workload.status.stop) and why.by in self._workloads:
            account = accounts.offset_by_claim(account, workload.spec.uid, self._workloads[why.by], self._tree)
        return self.set_account(workload, account), account

    def set_account(self, workload: Workload, after: Account | None) -> Account | None:
        """Returns the one that it had."""
        uid = workload.spec.uid
        before = self.accounts.pop(uid, None)
        if after:
            self.accounts[uid] = after
        until_ms = workload.status.protected_until_ms
        leaving_ms = after.queue.run_terms.leaving_ms(workload.spec) if after and until_ms else 0
        self.protected.follow(uid, after, until_ms)
        self.protected_or_leaving.follow(uid, after, until_ms + leaving_ms)
        for account, sign in ((before, -1), (after, +1)) if after != before else ():
            if account:
                accounts.charge(uid, account, sign)
                self.known_ends += sign * account.timed
                for what, amount in () if workload.spec.origin else account.held.items():
                    count(self.held_locally, (account.quota_queue.name, what), sign * amount)
                for what, amount in () if workload.spec.origin else account.extra.items():
                    count(self.extra_locally, (account.quota_queue.name, what), sign * amount)
                if account.stranded_milli_gpus or account.scattered:
                    self.unusable.count(account, sign)
                if account.extra:
                    self._count_extra_pods(uid, account, sign)
        return before

    def _count_extra_pods(self, uid: str, account: Account, sign: int) -> None:
        self.extra_milli_gpus += sign * account.extra_milli_gpus
        self.has_had_extra_pods = True
        of_queue = self.shrinkable.setdefault(account.quota_queue, {})
        if sign > 0:
            of_queue[uid] = account
        elif of_queue.pop(uid) and not of_queue:
            del self.shrinkable[account.quota_queue]

    def is_within_quota(self, guarantee: Guarantee) -> bool:
        quota_queue = self._tree[guarantee.quota_queue]
        return not (quota_queue.share[0] or self.unusable.is_above_quota(quota_queue, guarantee.scattered))

    def may_veto(self, uid: str) -> bool:
        """Whether a disruption budget can forbid its eviction, and not just delay it."""
        account = self.accounts.get(uid)
        return bool(account and account.guarantee and self.is_within_quota(account.guarantee))

    def count_elsewhere(self, held: Iterable[HeldQuota]) -> list[QueueNode]:
        """Sets the quota that is held in a hub's other members. Returns the queues for which that has changed."""
        before, self._elsewhere = self._elsewhere, {}
        for each in held:
            queue, what = self._tree.get(each.queue), FlavorResource(each.flavor, each.resource)
            if queue and what in queue.nominal and each.amount > 0:
                self._elsewhere.setdefault(queue, {})[what] = each
        changed = [queue for queue in before | self._elsewhere if before.get(queue) != self._elsewhere.get(queue)]
        for queue in changed:
            _use_elsewhere(queue, before.get(queue, {}), -1)
            _use_elsewhere(queue, self._elsewhere.get(queue, {}), +1)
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
            if scored := self.scored.get(leaf.quota_queue):
                scored[1][leaf] = None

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
