"""Each queue's score: the GPU time that it has used, against its budget."""

from collections.abc import Mapping
from math import inf

from moorage.model.accelerators import MILLI_PER_GPU
from moorage.model.config import Sharing
from moorage.model.federation import Tally
from moorage.store.queue_tree import QueueNode
from moorage_admission.core.accounting.usage_windows import Series
from moorage_admission.core.cluster.allocations import in_gpus, milli_gpus_by_flavor
from moorage_admission.core.state.state import State

# Of a queue's budget, the part that the fast lane may spend.
FAST_SHARE = 0.05
_SMALL_TREE, _STALE_MS = 100, 1_000


def milli_capacity(state: State, quota_queue: QueueNode) -> int:
    """The thousandths of a GPU that the budgets share."""
    worth, in_fleet = state.catalog.accelerators.worth, state.fleet.total_milli_gpus
    quota = sum([amount * worth(each.resource) for each, amount in quota_queue.nominal.items()])
    return min(quota or in_fleet, in_fleet)


def weighted_capacity(state: State, quota_queue: QueueNode) -> float:
    """In GPUs."""
    quota = in_gpus(milli_gpus_by_flavor(quota_queue.nominal, state.catalog.accelerators))
    mean_weight = state.usage.windows.weighed(quota) / sum(quota.values()) if any(quota.values()) else 1
    return milli_capacity(state, quota_queue) / MILLI_PER_GPU * mean_weight


def used(state: State, queue: QueueNode, series: Series = Series.USED) -> float:
    return sum([state.usage.windows.total_of(series, leaf.names, state.now_ms) for leaf in queue.subtree()])


def _set_scores(state: State, queue: QueueNode, elsewhere: Mapping[str, float], left: float) -> None:
    charged = queue.scored_use + queue.usage.running_charge + elsewhere.get(queue.name, 0) * left
    unfunded = state.usage.windows.total_of(Series.UNFUNDED, queue.names, state.now_ms)
    queue.budget_score[0] = charged / queue.fraction if queue.fraction else inf
    queue.backfill_score[0] = (charged + unfunded) / queue.fraction if queue.fraction else inf


def _rescore(state: State, queue: QueueNode, elsewhere: Mapping[str, float], left: float) -> float:
    total = state.usage.windows.total_of(Series.USED, queue.names, state.now_ms)
    for child in queue.children:
        if child.quota_queue is queue.quota_queue:
            total += _rescore(state, child, elsewhere, left)
    queue.scored_use = total
    _set_scores(state, queue, elsewhere, left)
    return total


def set_running_charge(state: State, queue: QueueNode, charge: float) -> None:
    """For starts that are only assumed. The scores must have been worked out at this moment."""
    queue.usage.running_charge = charge
    _set_scores(state, queue, state.usage.remote.tally.gpu_ms, _left_elsewhere(state))


def _rescore_path(state: State, leaf: QueueNode, elsewhere: Mapping[str, float], left: float) -> None:
    children = (each.scored_use for each in leaf.children if each.quota_queue is leaf.quota_queue)
    change = state.usage.windows.total_of(Series.USED, leaf.names, state.now_ms) + sum(children) - leaf.scored_use
    for queue in leaf.path:
        if queue.quota_queue is leaf.quota_queue:
            queue.scored_use += change
            _set_scores(state, queue, elsewhere, left)


def rescore(state: State, quota_queue: QueueNode) -> None:
    """Scores are in GPU-milliseconds of the whole pool, so any two can be compared.

    In a large tree, those of the queues in which nothing has happened may be a second old.
    """
    elsewhere, left = state.usage.remote.tally.gpu_ms, _left_elsewhere(state)
    at_ms, changed = state.usage.scored.get(quota_queue, (0, {}))
    if len(state.tree) <= _SMALL_TREE or state.now_ms >= at_ms + _STALE_MS:
        _rescore(state, quota_queue, elsewhere, left)
        at_ms, changed = state.now_ms, {}
    for leaf in changed:
        _rescore_path(state, leaf, elsewhere, left)
    state.usage.scored[quota_queue] = at_ms, {}
    state.usage.scorings += 1
    state.backlog.reorder(quota_queue)


def _left_elsewhere(state: State) -> float:
    return state.usage.remote.left(state.now_ms, state.usage.windows.span_ms)


def _charged_here(state: State, queue: QueueNode) -> float:
    return used(state, queue) + queue.usage.running_charge


def shown_score(state: State, queue: QueueNode, quota_queue: QueueNode) -> float:
    """1 is on budget, over all the clusters of a federation."""
    away, left = state.usage.remote.tally, _left_elsewhere(state)
    charged = _charged_here(state, queue) + away.gpu_ms.get(queue.name, 0) * left
    due = on_budget(state, quota_queue) + away.gpus.get(quota_queue.name, 0) * left * state.usage.windows.span_ms
    return charged / queue.fraction / due if queue.fraction else inf


def tally(state: State) -> Tally:
    queues = (each for quota_queue in state.queues_with_budgets for each in quota_queue.subtree())
    gpu_ms = {each.name: charged for each in queues if (charged := _charged_here(state, each))}
    return Tally(gpu_ms, {each.name: weighted_capacity(state, each) for each in state.queues_with_budgets})


def on_budget(state: State, quota_queue: QueueNode) -> float:
    """The score of a queue that has used exactly its budget for a whole window."""
    return max(1.0, weighted_capacity(state, quota_queue) * state.usage.windows.span_ms)


def fast_lane_is_open(state: State, leaf: QueueNode) -> bool:
    payer = next(each for each in leaf.path if each.parent and each.parent.sharing is Sharing.BUDGET)
    assert leaf.quota_queue
    return used(state, payer, Series.FAST) < FAST_SHARE * payer.fraction * on_budget(state, leaf.quota_queue)


def _hold_at(state: State, series: Series, queue: QueueNode, gpus: float) -> None:
    if change := round(round(gpus, 6) - state.usage.windows.held(series, queue.name), 6):
        state.set_note(*state.usage.windows.add(series, queue.name, {"": change}, state.now_ms, state.now_ms))


def record_owed(state: State, quota_queue: QueueNode) -> None:
    """A queue is owed the lesser of its budget and its demand. GPUs that wait have the pool's mean weight."""
    if not (changed := state.usage.take_changed_demand(quota_queue)):
        return
    gpus, weighted = milli_capacity(state, quota_queue) / MILLI_PER_GPU, weighted_capacity(state, quota_queue)
    for queue in changed:
        waiting = queue.usage.waiting_milli_gpus / MILLI_PER_GPU
        demand = queue.usage.weighted_running_gpus + waiting * weighted / (gpus or 1)
        _hold_at(state, Series.OWED, queue, min(queue.fraction * weighted, demand))
        _hold_at(state, Series.UNFUNDED, queue, queue.usage.weighted_unfunded_gpus)


def delivered_and_owed(state: State) -> tuple[float, float]:
    """Over the window, for the budgets that are divided no further. Unfunded time counts as delivered."""
    delivered = owed = 0.0
    for queue in state.tree.values():
        if queue.parent and queue.parent.sharing is Sharing.BUDGET and queue.sharing is not Sharing.BUDGET:
            due = state.usage.windows.total_of(Series.OWED, queue.names, state.now_ms)
            unfunded = state.usage.windows.total_of(Series.UNFUNDED, queue.names, state.now_ms)
            delivered, owed = delivered + min(due, used(state, queue) + unfunded), owed + due
    return delivered, owed
