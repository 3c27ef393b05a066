"""Each queue's score: the GPU time that it has used, against its budget."""

from collections.abc import Mapping
from math import inf

from moorage.model.config import Sharing
from moorage.model.federation import Tally
from moorage.model.fleet import GPU
from moorage.store.queue_tree import Branch
from moorage_admission.core.accounting.usage_windows import Series
from moorage_admission.core.state.state import State

# Of a queue's budget, the part that the fast lane may spend.
FAST_SHARE = 0.05


def capacity(state: State, holder: Branch) -> int:
    """The GPUs that the budgets share."""
    quota = sum([amount for slot, amount in holder.nominal.items() if slot.resource == GPU])
    return min(quota or state.fleet.total_gpus, state.fleet.total_gpus)


def weighted_capacity(state: State, holder: Branch) -> float:
    quota = {slot.flavor: float(amount) for slot, amount in holder.nominal.items() if slot.resource == GPU and amount}
    return capacity(state, holder) * (state.windows.weighed(quota) / sum(quota.values()) if quota else 1)


def used(state: State, branch: Branch, series: Series = Series.USED) -> float:
    return sum([state.windows.read(series, line.name, state.now_ms) for line in branch.lines()])


def _rescore(state: State, branch: Branch, elsewhere: Mapping[str, float], left: float) -> float:
    total = state.windows.read(Series.USED, branch.name, state.now_ms)
    for child in branch.children:
        if child.holder is branch.holder:
            total += _rescore(state, child, elsewhere, left)
    charged = total + branch.running_charge + elsewhere.get(branch.name, 0) * left
    branch.score[0] = charged / branch.fraction if branch.fraction else inf
    return total


def rescore(state: State, holder: Branch) -> None:
    """Scores are in GPU-milliseconds of the whole pool, so any two can be compared."""
    _rescore(state, holder, state.elsewhere.tally.gpu_ms, _left_elsewhere(state))
    state.backlog.reorder(holder)


def _left_elsewhere(state: State) -> float:
    return state.elsewhere.left(state.now_ms, state.windows.span_ms)


def _charged_here(state: State, branch: Branch) -> float:
    return used(state, branch) + branch.running_charge


def shown_score(state: State, branch: Branch, holder: Branch) -> float:
    """1 is on budget, over all the clusters of a federation."""
    away, left = state.elsewhere.tally, _left_elsewhere(state)
    charged = _charged_here(state, branch) + away.gpu_ms.get(branch.name, 0) * left
    due = on_budget(state, holder) + away.gpus.get(holder.name, 0) * left * state.windows.span_ms
    return charged / branch.fraction / due if branch.fraction else inf


def tally(state: State) -> Tally:
    holders = [each for each in state.tree.values() if each.sliced]
    return Tally(
        {
            line.name: charged
            for holder in holders
            for line in holder.lines()
            if (charged := _charged_here(state, line))
        },
        {holder.name: weighted_capacity(state, holder) for holder in holders},
    )


def on_budget(state: State, holder: Branch) -> float:
    """The score of a queue that has used exactly its budget for a whole window."""
    return max(1.0, weighted_capacity(state, holder) * state.windows.span_ms)


def fast_lane_is_open(state: State, line: Branch) -> bool:
    payer = next(each for each in line.path if each.parent and each.parent.sharing is Sharing.BUDGET)
    assert line.holder
    return used(state, payer, Series.FAST) < FAST_SHARE * payer.fraction * on_budget(state, line.holder)


def _hold_at(state: State, series: Series, branch: Branch, gpus: float) -> None:
    if change := round(round(gpus, 6) - state.windows.held(series, branch.name), 6):
        state.set_note(*state.windows.add(series, branch.name, {"": change}, state.now_ms, state.now_ms))


def record_owed(state: State, holder: Branch) -> None:
    """A queue is owed the lesser of its budget and its demand. GPUs that wait have the pool's mean weight."""
    if not state.demand_changed:
        return
    gpus, weighted = capacity(state, holder), weighted_capacity(state, holder)
    for branch in [each for each in state.demand_changed if each.holder is holder]:
        del state.demand_changed[branch]
        demand = branch.weighed_demand + branch.demand * weighted / (gpus or 1)
        _hold_at(state, Series.OWED, branch, min(branch.fraction * weighted, demand))
        _hold_at(state, Series.UNFUNDED, branch, branch.weighed_unfunded)


def delivered_and_owed(state: State) -> tuple[float, float]:
    """Over the window, for the budgets that are divided no further. Unfunded time counts as delivered."""
    delivered = owed = 0.0
    for branch in state.tree.values():
        if branch.parent and branch.parent.sharing is Sharing.BUDGET and branch.sharing is not Sharing.BUDGET:
            due, unfunded = (
                state.windows.read(each, branch.name, state.now_ms) for each in (Series.OWED, Series.UNFUNDED)
            )
            delivered, owed = delivered + min(due, used(state, branch) + unfunded), owed + due
    return delivered, owed
