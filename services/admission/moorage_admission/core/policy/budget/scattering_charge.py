"""While other queues wait, charges a budget for the GPUs that stand idle beside its scattered pods.

It also pays for such pods if they run unfunded. Or it could keep the lowest score, and a pod on every node, at no cost.
"""

from moorage.model.accelerators import MILLI_PER_GPU
from moorage.store.queue_tree import QueueNode
from moorage_admission.core.accounting.unusable import FREE_PART
from moorage_admission.core.accounting.usage_windows import SCATTERED, Series
from moorage_admission.core.policy.budget.budget_scores import milli_capacity
from moorage_admission.core.state.state import State


def chargeable_gpus(state: State, leaf: QueueNode, more_idle_milli_gpus: int = 0) -> float:
    quota_queue = leaf.quota_queue
    if not quota_queue or quota_queue.usage.waiting_milli_gpus <= leaf.usage.waiting_milli_gpus:
        return 0
    unusable = state.usage.unusable
    idle = unusable.scattered_in_budgets.beside.get(leaf, 0) + more_idle_milli_gpus
    free = int(milli_capacity(state, quota_queue) * FREE_PART)
    return max(0, idle + unusable.scattered_unfunded.get(leaf, 0) - free) / MILLI_PER_GPU


class ScatteringCharge:
    def __init__(self, state: State) -> None:
        self._state = state
        # In GPUs, by the queue's name.
        self._charged = state.usage.windows.held_as(Series.USED, SCATTERED)

    def record(self) -> None:
        state, leaves = self._state, self._state.usage.unusable.scattered_in_budgets.held_on
        if not (leaves or self._charged):
            return
        due = {leaf.name: gpus for leaf in leaves if (gpus := chargeable_gpus(state, leaf))}
        for name in self._charged | due:
            if change := round(due.get(name, 0) - self._charged.get(name, 0), 6):
                note = state.usage.windows.add(Series.USED, name, {SCATTERED: change}, state.now_ms, state.now_ms)
                state.set_note(*note)
        self._charged = due
