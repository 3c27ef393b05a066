"""Puts an edit of queues, drains or brakes into effect, so that only the workloads it concerns are filed again."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from moorage.model.config import Fungibility, Preemption, Queue
from moorage.model.value import replace
from moorage.model.workload import Workload
from moorage.store import quota
from moorage.store.queue_tree import Demand, QueueNode, build_tree

if TYPE_CHECKING:
    from moorage_admission.core.state.state import State


class _Limits(NamedTuple):
    """What a queue had before the edit."""

    config: Queue
    quota: Demand
    private: Demand
    ceiling: Demand

    @classmethod
    def of(cls, queue: QueueNode) -> "_Limits":
        return cls(queue.config, queue.quota, queue.private, queue.ceiling)


def _structure(queue: QueueNode) -> object:
    """Its configuration without what is read anew at each decision: amounts, shares and the rules of preemption."""
    groups = [
        [(each.flavor, [q.resource for q in each.quotas]) for each in g.flavors] for g in queue.config.resource_groups
    ]
    rest = replace(
        queue.config,
        resource_groups=(),
        strict_fifo=False,
        preemption=Preemption(),
        fungibility=Fungibility(),
        weight=None,
        budget=None,
        reserve_gpus=0,
    )
    return groups, rest, queue.sharing, queue.has_budgets, queue.has_rivals


def _affected_queues(before: Mapping[str, QueueNode], after: Mapping[str, QueueNode]) -> set[str]:
    """Those whose workloads may now have another account, equivalence class or deadline."""
    come_or_gone, both = before.keys() ^ after.keys(), before.keys() & after.keys()
    restructured = come_or_gone | {name for name in both if _structure(before[name]) != _structure(after[name])}

    def differs(old: QueueNode, new: QueueNode) -> bool:
        if old.ancestors != new.ancestors or not restructured.isdisjoint((new.name, *new.ancestors)):
            return True
        return (old.run_terms, old.inactive, old.funded) != (new.run_terms, new.inactive, new.funded)

    return come_or_gone | {name for name in both if differs(before[name], after[name])}


def edit_in_place(state: "State") -> list[str]:
    """Keeps the tree's nodes and what is counted in them, but for the workloads that the edit concerns.

    Returns their uids. They are yet to be counted again.
    """
    edited = build_tree(state.catalog)
    queues, come_or_gone = _affected_queues(state.tree, edited), state.tree.keys() ^ edited.keys()
    concerned = state.by_queue.concerned_by(queues, come_or_gone, state.catalog.routes.values())
    # These few depend on quotas and brakes, whatever their queue.
    concerned.update(state.reservations.by_uid, state.claims, state.claims.claimants_of, state.brakes.line)
    if brakes_changed := state.brakes.differ_from(state.catalog):
        concerned.update(each.spec.uid for each in state.workloads_on(state.drains.nodes))
    uids = sorted(concerned & state.workloads.keys(), key=lambda uid: state.workloads[uid].status.arrival)
    for uid in uids:
        _withdraw(state, state.workloads[uid])
    state.usage.count_elsewhere(())
    before = {queue: _Limits.of(queue) for name, queue in state.tree.items() if name in edited}
    state.tree = build_tree(state.catalog, kept=state.tree)
    state.usage.follow_tree(state.tree)
    quota.follow_edit({queue: limits.private for queue, limits in before.items()})
    state.backlog.follow_edit({queue for queue, limits in before.items() if limits != _Limits.of(queue)})
    # What reaches the queues above depends on private quota, and so do the hints of those that wait there.
    other_private = {queue for queue, limits in before.items() if limits.private != queue.private}
    for queue, limits in before.items():
        if limits.config != queue.config or not other_private.isdisjoint(queue.path):
            state.wake_entries_of(queue)
    if brakes_changed:
        state.backlog.wake_refused()
    return uids


def _withdraw(state: "State", workload: Workload) -> None:
    """Takes it out of all that is counted in the tree."""
    uid = workload.spec.uid
    state.usage.count_workload(workload, -1)
    if reserved := state.reservations.by_uid.get(uid):
        state.wake_entries_of(reserved.entry.quota_queue)
    state.reservations.refile(uid, None, None, state.fleet)
    state.backlog.discard(uid)
    if account := state.usage.set_account(workload, None):
        state.follow_account(uid, account, None)
