"""Keeps work out of line while a quota of its namespace would refuse its pods.

Such a quota counts pods that exist, so it is checked twice: when a workload is filed, against what no eviction could
free, and again once its plan is known, with that plan's victims gone. Work that fails either is parked.
"""

from collections import Counter
from collections.abc import Collection, Hashable
from itertools import islice
from typing import NamedTuple

from sortedcontainers import SortedList

from moorage.model.admission import NamespaceQuota
from moorage.model.placement import GangRequest, Need, VictimSet
from moorage.model.quantities import shown
from moorage.model.validation import MAX_TEXT
from moorage.model.value import Resources, fingerprint, replace
from moorage.model.workload import NamespaceQuotaUse, Wait, WaitCause, Workload, WorkloadState
from moorage.store.queue_tree import OrderKey

# In these states, a quota's `used` may not have all of the workload's pods yet.
_STARTING = (WorkloadState.CLAIMED, WorkloadState.ADMITTED)
# After this long in line, the first parked workload keeps its part of the quota from those behind it.
_RESERVE_AFTER_MS = 600_000


def holders_group(name: str) -> str:
    """Names, for placement, the allocations that count against a quota."""
    return f"namespace quota:{name}"[:MAX_TEXT]


def use_charge(name: str, key: str) -> str:
    return f"{key} of {name}"[:MAX_TEXT]


class _Use(NamedTuple):
    amounts: Resources
    starting: bool


class _Parked(NamedTuple):
    quota: str
    # Equal for workloads that would start in the same places, so that only the first few of each need to be woken.
    class_key: Hashable
    order_key: OrderKey
    amounts: Resources
    wait: Wait


class _Account:
    """One quota's workloads."""

    def __init__(self) -> None:
        self.uses: dict[str, _Use] = {}
        self.held: Counter[str] = Counter()
        self.starting: Counter[str] = Counter()
        self.parked: dict[Hashable, SortedList[OrderKey]] = {}

    def count(self, held: _Use, sign: int) -> None:
        for key, amount in held.amounts.items():
            self.held[key] += sign * amount
            self.starting[key] += sign * amount if held.starting else 0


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
        # By pods that no eviction would remove. It is worked out with each report, since a report lags behind a finish.
        self._used_by_others: dict[str, Counter[str]] = {}
        self._accounts: dict[str, _Account] = {}
        self._parked: dict[str, _Parked] = {}
        # The quotas that may have room for parked work, and whether their limits have changed.
        self._changed: dict[str, bool] = {}

    def set(self, name: str, quota: NamespaceQuota | None) -> None:
        before = self.quotas.pop(name, None)
        self._used_by_others.pop(name, None)
        if quota:
            self.quotas[name] = quota
            held = self._accounts[name].held if name in self._accounts else Counter()
            self._used_by_others[name] = Counter(quota.used) - held
        new_limits = not (before and quota and before.hard == quota.hard)
        self._changed[name] = new_limits or self._changed.get(name, False)

    def follow(self, before: Workload | None, after: Workload) -> None:
        """Counts a change to a workload."""
        uid, state = after.spec.uid, after.status.state
        still_waits = state is WorkloadState.PENDING and not after.status.held
        if uid in self._parked and not (still_waits and before and before.spec == after.spec):
            self._unpark(uid)
        for use in before.spec.namespace_quotas if before else ():
            self._changed.setdefault(use.name, False)
            if (account := self._accounts.get(use.name)) and (held := account.uses.pop(uid, None)):
                account.count(held, -1)
        for use in after.spec.namespace_quotas if state.holds_nodes else ():
            account = self._accounts.setdefault(use.name, _Account())
            account.uses[uid] = _Use(use.amounts, state in _STARTING and not use.created)
            account.count(account.uses[uid], +1)

    def totals(self) -> dict[str, dict[str, Counter[str]]]:
        return {name: {"held": each.held, "starting": each.starting} for name, each in self._accounts.items()}

    def _left(self, quota: NamespaceQuota, key: str, gone: Collection[str] = ()) -> int:
        account = self._accounts.get(quota.name) or _Account()
        leaving = [account.uses[uid] for uid in gone if uid in account.uses]
        freed = sum(each.amounts.get(key, 0) for each in leaving)
        starting = account.starting[key] - sum(each.amounts.get(key, 0) for each in leaving if each.starting)
        return quota.hard[key] - max(quota.used.get(key, 0) + starting, account.held[key]) + freed

    def _left_if_all_were_evicted(self, quota: NamespaceQuota, key: str) -> int:
        return quota.hard[key] - self._used_by_others[quota.name][key]

    def _kept_from(self, quota: NamespaceQuota, order_key: OrderKey, now_ms: int) -> Resources:
        """What the first parked workload needs, if it is ahead of this one. Small work would otherwise starve it."""
        account = self._accounts.get(quota.name) or _Account()
        for first in sorted(line[0] for line in account.parked.values() if line[0] < order_key):
            amounts = self._parked[first.uid].amounts
            keys = amounts.keys() & quota.hard.keys()
            could_fit = all(amounts[key] <= self._left_if_all_were_evicted(quota, key) for key in keys)
            if could_fit and now_ms >= first.queued_at_ms + _RESERVE_AFTER_MS:
                return amounts
        return {}

    def _limits(self, workload: Workload) -> list[tuple[NamespaceQuotaUse, NamespaceQuota, str]]:
        pairs = ((use, self.quotas[use.name]) for use in workload.spec.namespace_quotas if use.name in self.quotas)
        return [(use, quota, key) for use, quota in pairs for key in sorted(use.amounts.keys() & quota.hard.keys())]

    def shortfall(self, workload: Workload) -> Wait | None:
        """What its pods would be refused for, if nobody left."""
        limits = ((use.amounts[key], quota, key, self._left(quota, key)) for use, quota, key in self._limits(workload))
        return next((_wait(quota, key, needed, left) for needed, quota, key, left in limits if needed > left), None)

    def freeing_room(self, workload: Workload, request: GangRequest) -> GangRequest:
        """A request that may evict, with its victims made to free what the workload's quotas lack."""
        needs = tuple(
            Need(use_charge(use.name, key), excess, VictimSet((holders_group(use.name),)))
            for use, quota, key in self._limits(workload)
            if (excess := use.amounts[key] - self._left(quota, key)) > 0
        )
        return replace(request, needs=request.needs + needs) if needs else request

    def _park(self, workload: Workload, order_key: OrderKey, use: NamespaceQuotaUse, wait: Wait) -> Wait:
        spec = workload.spec
        class_key = spec.queue, spec.route, fingerprint((spec.pod_sets, use.amounts))
        self._parked[spec.uid] = _Parked(use.name, class_key, order_key, use.amounts, wait)
        self._accounts.setdefault(use.name, _Account()).parked.setdefault(class_key, SortedList()).add(order_key)
        return wait

    def wait_of(self, workload: Workload, order_key: OrderKey) -> Wait | None:
        """Why a workload that is being filed stays out of line."""
        if parked := self._parked.get(workload.spec.uid):
            return parked.wait
        for use, quota, key in self._limits(workload):
            if use.amounts[key] > (left := self._left_if_all_were_evicted(quota, key)):
                return self._park(workload, order_key, use, _wait(quota, key, use.amounts[key], left))
        return None

    def park_unless_it_fits(
        self, workload: Workload, order_key: OrderKey, victims: Collection[str], now_ms: int
    ) -> bool:
        """Says whether it did. The workload must then be filed again."""
        for use, quota, key in self._limits(workload):
            left = self._left(quota, key, victims) - self._kept_from(quota, order_key, now_ms).get(key, 0)
            if use.amounts[key] > left:
                self._park(workload, order_key, use, _wait(quota, key, use.amounts[key], left))
                return True
        return False

    def _unpark(self, uid: str) -> None:
        parked = self._parked.pop(uid)
        lines = self._accounts[parked.quota].parked
        lines[parked.class_key].remove(parked.order_key)
        if not lines[parked.class_key]:
            del lines[parked.class_key]

    def _first_that_fit(self, name: str, line: "SortedList[OrderKey]", now_ms: int) -> list[OrderKey]:
        quota, amounts = self.quotas.get(name) or NamespaceQuota(), self._parked[line[0].uid].amounts
        kept = self._kept_from(quota, line[0], now_ms)
        limited = ((key, amount) for key, amount in amounts.items() if amount and key in quota.hard)
        counts = (max(0, self._left(quota, key) - kept.get(key, 0)) // amount for key, amount in limited)
        return list(islice(line, min(counts, default=len(line))))

    def take_woken(self, now_ms: int) -> list[str]:
        """The parked workloads that there is room for now. Each must be filed again."""
        changed, self._changed, woken = self._changed, {}, list[OrderKey]()
        for name, new_limits in changed.items():
            account = self._accounts.get(name)
            for line in account.parked.values() if account else ():
                woken += line if new_limits else self._first_that_fit(name, line, now_ms)
            if account and not (account.uses or account.parked):
                del self._accounts[name]
        for order_key in woken:
            self._unpark(order_key.uid)
        return [order_key.uid for order_key in woken]
