"""Matches the pods of one pod set to the ranks that it was given."""

from collections.abc import Collection, Sequence

from moorage.model.value import Value
from moorage_k8s.core.objects import Demand, Pod


class Seating(Value, frozen=True):
    # Waiting pods, each with the rank that it takes.
    arrivals: tuple[tuple[Pod, int], ...] = ()
    # Ranks that no pod will need again.
    finished: tuple[int, ...] = ()
    # How many ranks are still needed.
    needed: int = 0
    # How many of those have neither a pod nor an arrival.
    empty: int = 0


def seat_pods(demand: Demand, ranks: Collection[int], count: int, pods: Sequence[Pod]) -> Seating:
    """Seats waiting pods in those `ranks`, of `count` in all, that no pod occupies."""
    taken = {pod.seat.rank for pod in pods if pod.seat and pod.occupies}
    waiting = [pod for pod in pods if not (pod.node or pod.exited or pod.terminating) and pod.bindable]
    waiting.sort(key=lambda pod: (pod.member.index or 0, pod.name))
    free = sorted(rank for rank in ranks if rank not in taken)
    finished = _finished(demand, free, len(taken), len(waiting))
    free = sorted(set(free) - finished)
    arrivals = _arrivals(demand, waiting, free, count)
    return Seating(
        arrivals=tuple(arrivals),
        finished=tuple(sorted(finished)),
        needed=len(ranks) - len(finished),
        empty=len(free) - len(arrivals),
    )


def _finished(demand: Demand, free: list[int], running: int, waiting: int) -> set[int]:
    if demand.pinned:
        done = {index for first, last in demand.done for index in range(first, last + 1)}
        return done.intersection(free)
    still_to_come = waiting if demand.at_once is None else max(demand.at_once - running, 0)
    return set(free[still_to_come:])


def _arrivals(demand: Demand, waiting: list[Pod], free: list[int], count: int) -> list[tuple[Pod, int]]:
    left = dict.fromkeys(free)
    arrivals, others = [], []
    for pod in waiting:
        if pod.member.index is not None and (rank := pod.member.index % count) in left:
            del left[rank]
            arrivals.append((pod, rank))
        elif not demand.pinned:
            others.append(pod)
    return arrivals + list(zip(others, left, strict=False))
