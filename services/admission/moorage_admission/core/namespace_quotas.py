"""Keeps work out of line while a quota of its namespace would refuse its pods.

Such a quota counts pods that exist, so it is checked twice: when a workload is filed, against what no eviction could
free, and again once its plan is known, with that plan's victims gone.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator
from itertools import islice
from typing import NamedTuple

from sortedcontainers import SortedList

from moorage.deciding.tree import Ticket
from moorage.model.admission import NamespaceQuota
from moorage.model.quantities import shown
from moorage.model.value import Resources, fingerprint
from moorage.model.workload import Wait, WaitCause, Workload, WorkloadState

# In these states, a quota's `used` may not have all of the workload's pods yet.
_STARTING = (WorkloadState.CLAIMED, WorkloadState.ADMITTED)


class _Holder(NamedTuple):
    amounts: Resources
    starting: bool


class _Parked(NamedTuple):
    quota: str
    # Equal for workloads that would start in the same places, so that only the first few of each need to be woken.
    likeness: Hashable
    ticket: Ticket
    amounts: Resources
    wait: Wait


class _Account:
    """One quota's workloads."""

    def __init__(self) -> None:
        self.holders: dict[str, _Holder] = {}
        self.held: Counter[str] = Counter()
        self.starting: Counter[str] = Counter()
        self.parked: dict[Hashable, SortedList[Ticket]] = {}

    def count(self, holder: _Holder, sign: int) -> None:
        for key, amount in holder.amounts.items():
            self.held[key] += sign * amount
            self.starting[key] += sign * amount if holder.starting else 0


def _wait(quota: NamespaceQuota, key: str, needed: int, left: int) -> Wait:
    resource = key.removeprefix("requests.").removeprefix("limits.")
    hard = shown(quota.hard[key], resource)
    has = (
        f"allows only {hard}" if needed > quota.hard[key] else f"has {shown(max(0, left), resource)} of its {hard} left"
    )
    return Wait(WaitCause.OVER_QUOTA, f"Its pods need {shown(needed, resource)} {key}, and {quota.name} {has}.")


class NamespaceQuotas:
    def __init__(self) -> None:
        self.quotas: dict[str, NamespaceQuota] = {}
        self._accounts: dict[str, _Account] = {}
        self._parked: dict[str, _Parked] = {}
        # The quotas that may have room for parked work, and whether their limits have changed.
        self._changed: dict[str, bool] = {}

    def set(self, name: str, quota: NamespaceQuota | None) -> None:
        before = self.quotas.pop(name, None)
        if quota:
            self.quotas[name] = quota
        new_limits = not (before and quota and before.hard == quota.hard)
        self._changed[name] = new_limits or self._changed.get(name, False)

    def follow(self, before: Workload | None, after: Workload) -> None:
        """Counts a change to a workload."""
        uid, state = after.spec.uid, after.status.state
        parked = self._parked.get(uid)
        if parked and (state is not WorkloadState.PENDING or (before and before.spec != after.spec)):
            self._unpark(uid)
        for use in before.spec.namespace_quotas if before else ():
            self._changed.setdefault(use.name, False)
            if (account := self._accounts.get(use.name)) and (holder := account.holders.pop(uid, None)):
                account.count(holder, -1)
        for use in after.spec.namespace_quotas if state.holds_nodes else ():
            account = self._accounts.setdefault(use.name, _Account())
            account.holders[uid] = _Holder(use.amounts, state in _STARTING)
            account.count(account.holders[uid], +1)

    def _left(self, quota: NamespaceQuota, key: str, gone: Collection[str] = ()) -> int:
        account = self._accounts.get(quota.name) or _Account()
        leaving = [account.holders[uid] for uid in gone if uid in account.holders]
        freed = sum(each.amounts.get(key, 0) for each in leaving)
        starting = account.starting[key] - sum(each.amounts.get(key, 0) for each in leaving if each.starting)
        return quota.hard[key] - max(quota.used.get(key, 0) + starting, account.held[key]) + freed

    def _left_if_all_were_evicted(self, quota: NamespaceQuota, key: str) -> int:
        account = self._accounts.get(quota.name) or _Account()
        return quota.hard[key] - max(0, quota.used.get(key, 0) - account.held[key])

    def _park(self, workload: Workload, ticket: Ticket, victims: Collection[str] | None) -> Wait | None:
        """With None for the victims, any admitted work might be evicted."""
        spec = workload.spec
        for use in spec.namespace_quotas:
            quota = self.quotas.get(use.name) or NamespaceQuota()
            for key in sorted(use.amounts.keys() & quota.hard.keys()):
                left = (
                    self._left_if_all_were_evicted(quota, key) if victims is None else self._left(quota, key, victims)
                )
                if use.amounts[key] > max(0, left):
                    wait = _wait(quota, key, use.amounts[key], left)
                    likeness = spec.queue, spec.route, fingerprint((spec.pod_sets, use.amounts))
                    self._parked[spec.uid] = _Parked(use.name, likeness, ticket, use.amounts, wait)
                    account = self._accounts.setdefault(use.name, _Account())
                    account.parked.setdefault(likeness, SortedList()).add(ticket)
                    return wait
        return None

    def wait_of(self, workload: Workload, ticket: Ticket) -> Wait | None:
        """Why a workload that is being filed stays out of line."""
        parked = self._parked.get(workload.spec.uid)
        return parked.wait if parked else self._park(workload, ticket, None)

    def park_unless_it_fits(self, workload: Workload, ticket: Ticket, victims: Collection[str]) -> bool:
        """Says whether it did. The workload must then be filed again."""
        return self._park(workload, ticket, victims) is not None

    def _unpark(self, uid: str) -> None:
        parked = self._parked.pop(uid)
        lines = self._accounts[parked.quota].parked
        lines[parked.likeness].remove(parked.ticket)
        if not lines[parked.likeness]:
            del lines[parked.likeness]

    def _first_that_fit(self, name: str, line: "SortedList[Ticket]") -> list[Ticket]:
        quota, amounts = self.quotas.get(name) or NamespaceQuota(), self._parked[line[0].uid].amounts
        counts = (
            max(0, self._left(quota, key)) // amount for key, amount in amounts.items() if amount and key in quota.hard
        )
        return list(islice(line, min(counts, default=len(line))))

    def take_woken(self) -> Iterator[str]:
        """The parked workloads that there is room for now. Each must be filed again."""
        changed, self._changed = self._changed, {}
        for name, new_limits in changed.items():
            account = self._accounts.get(name)
            for line in list(account.parked.values()) if account else ():
                for ticket in list(line) if new_limits else self._first_that_fit(name, line):
                    self._unpark(ticket.uid)
                    yield ticket.uid
            if account and not (account.holders or account.parked):
                del self._accounts[name]
