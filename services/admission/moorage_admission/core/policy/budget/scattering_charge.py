"""While other queues wait for the nodes, charges a budget for the GPUs that stand idle beside its scattered pods.

It also pays for its unfunded work on those nodes. Or it could break every node into gaps, and fill them at no cost.
"""

from collections.abc import Iterator

from moorage.model.accelerators import MILLI_PER_GPU
from moorage.model.workload import WaitCause
from moorage.store.queue_tree import QueueNode
from moorage_admission.core.accounting.unusable import FREE_PART
from moorage_admission.core.accounting.usage_windows import SCATTERED, Series
from moorage_admission.core.cluster.scattering import most_beside
from moorage_admission.core.policy.budget.budget_scores import milli_capacity
from moorage_admission.core.queue.backlog import QueueEntry
from moorage_admission.core.queue.flavors import FlavorOption
from moorage_admission.core.queue.reach import NodeReach, compete
from moorage_admission.core.state.state import State

# How far down each queue to look for work that waits for some nodes.
_DEPTH = 8


def _wanted_by_others(state: State, leaf: QueueNode, quota_queue: QueueNode) -> Iterator[NodeReach]:
    for other, (_, heads) in state.backlog.everyone.lines.get(quota_queue, {}).items():
        for *_, entry in heads[:_DEPTH] if other is not leaf else ():
            if not (entry.wait and entry.wait.cause is WaitCause.NEVER_FITS):
                yield from (reach for option in entry.options if option.fleet_milli_gpus for reach in option.reaches)


def _beyond_free_part(state: State, quota_queue: QueueNode, milli_gpus: int) -> float:
    return max(0, milli_gpus - int(milli_capacity(state, quota_queue) * FREE_PART)) / MILLI_PER_GPU


def could_be_charged(state: State, entry: QueueEntry, option: FlavorOption) -> bool:
    """If the gang's pods were kept apart."""
    wanted = _wanted_by_others(state, entry.queue, entry.quota_queue)
    if not any(compete(option.reaches, frozenset((each,))) for each in wanted):
        return False
    idle = state.usage.unusable.scattered_under_budgets.beside.get(entry.queue, 0)
    more = most_beside(option.gang.pod_sets, state.fleet, with_preferences=True)
    return _beyond_free_part(state, entry.quota_queue, idle + more) > 0


def _chargeable_gpus(state: State, leaf: QueueNode) -> float:
    fleet, quota_queue = state.fleet, leaf.quota_queue or leaf
    scattering = state.usage.unusable.scattered_under_budgets
    if not (most := _beyond_free_part(state, quota_queue, scattering.beside[leaf])):
        return 0
    reaches = set()
    for reach in _wanted_by_others(state, leaf, quota_queue):
        if not reach.labels and reach.accelerators.issuperset(fleet.accelerator_nodes):
            return most
        reaches.add(reach)
    nodes = filter(None, map(fleet.nodes.get, scattering.held_on[leaf])) if reaches else ()
    wanted = (node.name for node in nodes if any(each.includes(node) for each in reaches))
    return _beyond_free_part(state, quota_queue, sum(scattering.beside_on[name][leaf] for name in wanted))


class ScatteringCharge:
    def __init__(self, state: State) -> None:
        self._state = state
        # In GPUs, by the queue's name.
        self._charged = state.usage.windows.held_as(Series.USED, SCATTERED)

    def record(self) -> None:
        state, leaves = self._state, self._state.usage.unusable.scattered_under_budgets.held_on
        if not (leaves or self._charged):
            return
        due = {leaf.name: gpus for leaf in leaves if (gpus := _chargeable_gpus(state, leaf))}
        for name in self._charged | due:
            if change := round(due.get(name, 0) - self._charged.get(name, 0), 6):
                note = state.usage.windows.add(Series.USED, name, {SCATTERED: change}, state.now_ms, state.now_ms)
                state.set_note(*note)
        self._charged = due
