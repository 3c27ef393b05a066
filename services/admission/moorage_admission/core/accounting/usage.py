"""What each queue uses: its quota now, and its GPU time in the past."""

from collections.abc import Iterator, Mapping

from moorage.model.accelerators import DEFAULT_ACCELERATORS, MILLI_PER_GPU
from moorage.model.workload import Funding, Interval, Workload, WorkloadState
from moorage.store.catalog import Catalog
from moorage.store.queue_tree import QueueNode
from moorage.store.remote_usage import RemoteUsage
from moorage_admission.core.accounting import accounts
from moorage_admission.core.accounting.accounts import Account
from moorage_admission.core.accounting.decayed_usage import DecayedUsage
from moorage_admission.core.accounting.usage_windows import Series, UsageWindows

REMOTE_USAGE_NOTE = "elsewhere"


class Usage:
    def __init__(self, notes: Mapping[str, bytes]) -> None:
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
            self.accounts[uid] = after
        for account, sign in ((before, -1), (after, +1)) if after != before else ():
            if account:
                accounts.charge(uid, account, sign)
                self.known_ends += sign * account.timed
        return before, after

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
        if interval.funding and interval.funding is not Funding.UNFUNDED and interval.milli_gpus:
            gpus = {interval.flavor: sign * interval.milli_gpus / MILLI_PER_GPU}
            for series in (Series.USED, Series.FAST) if interval.funding is Funding.FAST else (Series.USED,):
                yield self.windows.add(series, interval.queue, gpus, since_ms, now_ms)
