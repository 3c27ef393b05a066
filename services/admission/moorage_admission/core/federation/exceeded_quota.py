"""Takes back the starts that passed a queue's quota because another member had just taken it too."""

from moorage.model.workload import Workload
from moorage.store import quota
from moorage_admission.core.accounting.accounts import Account
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import lifecycle

# A hub hears of a start within seconds. An older run is above the quota for another reason, such as a lowered one.
_RECENT_MS = 60_000


def _is_above_limit(account: Account) -> bool:
    """Whether its stop would bring a queue nearer to a limit that it has passed. Runs that are leaving are left out."""
    return any(
        queue.usage.staying.get(what, 0) > queue.ceiling[what]
        for what, amount in account.held.items()
        for queue, _ in quota.reaching(account.quota_queue, what, -amount, staying=True)
        if what in queue.ceiling
    )


def _recent_local_runs(state: State) -> list[Workload]:
    runs = (state.workloads[uid] for uid, account in state.usage.accounts.items() if not account.leaving)
    return [each for each in runs if not each.spec.origin and each.status.admitted_at_ms > state.now_ms - _RECENT_MS]


def revoke_latest_starts(state: State) -> None:
    for workload in sorted(_recent_local_runs(state), key=lambda each: -each.status.admitted_at_ms):
        account = state.usage.accounts.get(workload.spec.uid)
        if account and _is_above_limit(account):
            message = f"Work in another cluster had just taken the quota of {account.quota_queue.name}."
            lifecycle.revoke(state, state.workloads[workload.spec.uid], message)
