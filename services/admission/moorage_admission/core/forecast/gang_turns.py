"""A coarse model of the promises that multi-node gangs get in turn under budgets.

It keeps no nodes for them. At its turn a gang evicts the runs that its promise would have kept off its nodes.
"""

from itertools import chain
from math import inf
from typing import NamedTuple

from moorage.store.queue_tree import OrderKey, QueueNode
from moorage_admission.core.forecast import starts
from moorage_admission.core.forecast.future import Future, Leaf
from moorage_admission.core.forecast.scenario import Job, Kind, Run
from moorage_admission.core.policy.budget.budget_scores import weighted_capacity
from moorage_admission.core.policy.budget.promises_in_turn import MOST_PER_QUEUE, shares_its_nodes
from moorage_admission.core.policy.budget.turns import Share

# Turns are worked out again after this time, or after this part of the time since the play began.
_RENEW_MS, _RENEW_PART = 3_600_000, 0.1


class _Turn(NamedTuple):
    at_ms: float
    promised_ms: float
    job: Job
    leaf: Leaf


def _takes_turns(kind: Kind) -> bool:
    return kind.gang.pods > 1 and kind.preempts and not kind.booking and kind.reserves_after_ms < inf


def _start_charge(kind: Kind) -> float:
    return kind.gang.gpus * kind.queue.run_terms.min_runtime_ms / 2


def _shares(leaves: list[Leaf], fractions: dict[QueueNode, float], capacity: float, at_ms: float) -> dict[Leaf, Share]:
    """Weighted max-min fairness, as if the leaves were siblings."""
    wanted = {
        leaf: sum([run.gpus for run in chain(leaf.funded, leaf.unfunded)])
        + sum([kind.gang.gpus * len(line) for kind, line in leaf.lines.items()])
        for leaf in leaves
    }
    gpus, fraction_left = dict[Leaf, float](), sum(fractions[each.queue] for each in leaves)
    for leaf in sorted(leaves, key=lambda each: wanted[each] / fractions[each.queue]):
        fraction = fractions[leaf.queue]
        gpus[leaf] = min(wanted[leaf], capacity * fraction / max(fraction_left, fraction))
        capacity, fraction_left = capacity - gpus[leaf], fraction_left - fraction
    scores = {leaf: leaf.accounts[-1].score(at_ms) if leaf.accounts else 0.0 for leaf in leaves}
    level = min((scores[each] for each in leaves if gpus[each] < wanted[each]), default=inf)
    return {
        leaf: Share(gpus[leaf], max(0.0, scores[leaf] - level) * fractions[leaf.queue] / gpus[leaf])
        for leaf in leaves
        if gpus[leaf] > 0
    }


class GangTurns:
    def __init__(self, future: Future) -> None:
        self._future = future
        self._turns: dict[OrderKey, _Turn] = {}
        self._renew_at_ms = 0.0

    def run(self) -> None:
        future = self._future
        for turn in [each for each in self._turns.values() if each.at_ms <= future.now_ms]:
            if not self._still_waits(turn) or self._start(turn):
                del self._turns[turn.job.order]
        if future.now_ms >= self._renew_at_ms:
            self._renew_at_ms = future.now_ms + max(_RENEW_MS, future.now_ms * _RENEW_PART)
            self._renew()

    def _still_waits(self, turn: _Turn) -> bool:
        assert turn.job.kind
        return any(each is turn.job for each in turn.leaf.lines.get(turn.job.kind, ()))

    def _renew(self) -> None:
        future, state, by_quota_queue = self._future, self._future.scenario.state, dict[QueueNode, list[Leaf]]()
        for leaf in future.leaves.values():
            quota_queue = leaf.queue.quota_queue
            if quota_queue and leaf.queue in future.budgets.funded:
                by_quota_queue.setdefault(quota_queue, []).append(leaf)
        for quota_queue, leaves in by_quota_queue.items():
            with_gangs = [each for each in leaves if any(map(_takes_turns, each.lines))]
            if not with_gangs or quota_queue.config.strict_fifo:
                continue
            future.effort += len(leaves) + len(future.runs) // 32
            shares = _shares(leaves, future.budgets.fractions, weighted_capacity(state, quota_queue), future.now_ms)
            is_shared = shares_its_nodes(state, quota_queue)
            for leaf in filter(shares.__contains__, with_gangs):
                horizon_ms = leaf.queue.run_terms.min_runtime_ms if is_shared else state.usage.windows.span_ms
                self._promise_first_gangs(leaf, shares[leaf], horizon_ms)

    def _promise_first_gangs(self, leaf: Leaf, share: Share, horizon_ms: float) -> None:
        future, gpu_ms, gangs = self._future, 0.0, 0
        line = sorted(chain(*leaf.lines.values()))
        future.effort += 1 + len(line) // 16
        for job in line:
            assert job.kind
            gpu_ms += _start_charge(job.kind)
            wait_ms = share.repaid_in_ms + gpu_ms / share.gpus
            if gangs == MOST_PER_QUEUE or wait_ms > horizon_ms:
                return
            if _takes_turns(job.kind):
                gangs += 1
                joined_ms = job.order.queued_at_ms - future.scenario.now_ms if job.left_ms is None else future.now_ms
                soonest_ms = joined_ms + max(leaf.queue.run_terms.min_runtime_ms, job.kind.reserves_after_ms)
                self._promise(_Turn(max(future.now_ms + wait_ms, soonest_ms), future.now_ms, job, leaf))

    def _promise(self, turn: _Turn) -> None:
        """As a real promise, it is moved forward only by a third or more of the time that is left."""
        own, now_ms = self._turns.get(turn.job.order), self._future.now_ms
        if not own or own.job is not turn.job or turn.at_ms < own.at_ms - (own.at_ms - now_ms) / 3:
            self._turns[turn.job.order] = turn
            self._future.expect(turn.at_ms)

    def _start(self, turn: _Turn) -> bool:
        future, job, kind = self._future, turn.job, turn.job.kind
        assert kind
        barred = future.barred(job, kind.protection_ms)
        if starts.start_in_free_room(future, job, kind.choices, barred, True):
            return True

        def gives_way(run: Run) -> bool:
            other = run.job.kind
            would_be_kept_off = run.start_ms > turn.promised_ms and other and not (_takes_turns(other) or other.booking)
            is_unprotected = run.protected_until_ms <= future.now_ms
            return run.quota_queue is kind.quota_queue and bool(is_unprotected or would_be_kept_off)

        future.effort += len(future.runs) // 16
        victims = starts.cheapest_first(filter(gives_way, future.runs), kind.choices[0])
        victims.sort(key=lambda run: (run.funded, run.protected_until_ms > future.now_ms))
        return starts.start_over(future, job, kind.choices[0], victims, barred)
