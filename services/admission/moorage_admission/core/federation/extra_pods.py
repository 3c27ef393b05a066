"""Lets minimums take quota from extra pods in other members: says what is wanted, and keeps to the hub's limits."""

from collections.abc import Iterator
from itertools import islice

from moorage.model.federation import HeldQuota, WantedQuota
from moorage.model.sizes import extra_ranks, leaving_ranks
from moorage.model.workload import Shrinking, WaitCause
from moorage.store import quota
from moorage.store.queue_tree import FlavorResource, QueueNode
from moorage_admission.core.planning.refusal_cache import RefusalCache
from moorage_admission.core.policy.quota.preemption import may_preempt
from moorage_admission.core.queue.backlog import QueueEntry
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import shrinking

# How far down each queue's line to look.
_DEPTH = 8


def _wanted_by(state: State, entry: QueueEntry, refusals: RefusalCache) -> WantedQuota | None:
    """Quota is wanted only for workloads that could then have nodes."""
    quota_queue, fleet = entry.quota_queue, state.fleet
    waits_for_quota = entry.wait and entry.wait.cause is WaitCause.OVER_QUOTA
    could_evict = entry.equivalents.preempts and may_preempt(state, quota_queue)
    for option in entry.options:
        is_short = waits_for_quota or any(quota.shortages(quota_queue, option.demand))
        is_of_hub = not option.demand.keys().isdisjoint(quota_queue.path[-1].usage.extra_elsewhere)
        if not (is_short and (is_of_hub or state.extra_limits)) or refusals.get(option):
            continue
        workloads = len(entry.equivalents.members)
        if option.fleet_milli_gpus:
            workloads = min(workloads, max(fleet.free_milli_gpus // option.fleet_milli_gpus, int(could_evict)))
        if workloads:
            demand = (HeldQuota(quota_queue.name, *what, amount) for what, amount in option.demand.items())
            return WantedQuota(tuple(demand), workloads)
    return None


def wanted_quota(state: State, refusals: RefusalCache) -> Iterator[WantedQuota]:
    if state.brakes.admissions_paused:
        return
    for quota_queue, lines in state.backlog.everyone.lines.items():
        if state.extra_limits or quota_queue.path[-1].usage.extra_elsewhere:
            depth = 1 if quota_queue.config.strict_fifo else _DEPTH
            heads = (head for line in sorted(lines.values()) for head in line.heads[:depth])
            yield from filter(None, (_wanted_by(state, head.entry, refusals) for head in islice(heads, depth)))


def _shrink_to(state: State, quota_queue: QueueNode, what: FlavorResource, limit: int) -> None:
    """The lowest priority goes first, and then the run with the most extra pods."""
    accounts = {uid: each for uid, each in state.usage.shrinkable.get(quota_queue, {}).items() if what in each.extra}
    staying: list[tuple[str, list[int], int]] = []
    for uid in sorted(accounts, key=lambda uid: (accounts[uid].priority, -accounts[uid].extra[what], uid)):
        status = state.workloads[uid].status
        extra = {rank for each in status.assignments for rank, _ in extra_ranks(each)}
        staying.append((uid, sorted(extra - leaving_ranks(status)), accounts[uid].extra[what] // len(extra)))
    excess = sum(len(ranks) * per_pod for _, ranks, per_pod in staying) - limit
    for uid, ranks, per_pod in staying:
        if excess > 0 and ranks and per_pod:
            highest = ranks[-excess // per_pod :]
            excess -= len(highest) * per_pod
            shrinking.shrink(state, uid, highest, Shrinking(message="Work in another cluster needs their quota."))


def keep_to_limits(state: State) -> None:
    for each in () if state.brakes.evictions_paused else state.extra_limits:
        if quota_queue := state.tree.get(each.queue):
            _shrink_to(state, quota_queue, FlavorResource(each.flavor, each.resource), each.amount)
