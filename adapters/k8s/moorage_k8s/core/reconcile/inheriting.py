"""Gives seats to the pods that another scheduler started, so that they can be found running like any others."""

import dataclasses

from moorage.model.value import replace
from moorage.model.workload import WorkloadState
from moorage_k8s.core.model.job_objects import POD_GROUP, Owner, Squad
from moorage_k8s.core.model.objects import Pod, Seat
from moorage_k8s.core.reconcile.actions import Adopt, ClaimParts
from moorage_k8s.core.reconcile.inputs import Situation, Step
from moorage_k8s.core.reconcile.ranks import arrivals_in

_UNDER_WAY = (WorkloadState.ADMITTED, WorkloadState.RUNNING)
# With no policies in force, a claim does nothing.
_CLAIM_AGAIN_MS = 60_000


def with_unclaimed_pods(now: Situation) -> Situation:
    """Takes the pods of a Job that ran before Moorage came for inherited, and so its later ones until it is stopped.

    A Job that comes to run unclaimed while Moorage watches has passed the line, and is not adopted.
    """
    owner = now.owner
    if not (owner and any(part.unclaimed for part in owner.parts)):
        return now
    found_at_the_start = now.catching_up and now.workload is None
    if not (found_at_the_start or any(each.attempt for _, each in owner.switched)):
        return now
    pods = [replace(pod, inherited=True) if pod.by_parent and pod.node and not pod.seat else pod for pod in now.pods]
    return dataclasses.replace(now, pods=pods)


def claim(now: Situation, owner: Owner) -> Step | None:
    """Once an unclaimed Job is at rest, its template can change, and its next pods can be Moorage's."""
    parts = tuple(part for part, each in owner.switched if part.unclaimed and each.suspended and each.at_rest)
    if not parts or now.status.state is not WorkloadState.PENDING or now.occupants():
        return None
    if now.claimed_at_ms and now.at_ms < (again_at_ms := now.claimed_at_ms + _CLAIM_AGAIN_MS):
        return Step(again_at_ms=again_at_ms)
    return Step(ClaimParts(parts))


def _attempt(now: Situation, running: list[Pod]) -> int:
    """One that has been begun, or else one that admission has never had. 0 if the workload is being stopped."""
    status, begun = now.status, max((pod.seat.attempt for pod in running if pod.seat), default=0)
    if begun > status.attempt or (begun and begun == status.attempt and status.state in _UNDER_WAY):
        return begun
    return 0 if begun else status.attempt + 1


def _ranks(squad: Squad, pods: list[Pod]) -> dict[int, Pod]:
    mine, ranks = [pod for pod in pods if pod.home in squad.homes], range(squad.first, squad.first + squad.size)
    taken = {pod.seat.rank for pod in mine if pod.seat}
    indexed = [(pod.index if (hint := squad.homes[pod.home]) is None else hint, pod) for pod in mine if pod.inherited]
    return arrivals_in(squad.demand, indexed, [rank for rank in ranks if rank not in taken], ranks)


def _pod_sets(owner: Owner, running: list[Pod]) -> list[list[Squad]]:
    assert owner.spec
    pod_sets = [[squad for squad in owner.squads if squad.pod_set == each.name] for each in owner.spec.pod_sets]
    if owner.spec.kind == POD_GROUP:
        # A group's pod sets are read back from its seats, whose numbers must then have no gap.
        homes = {pod.home for pod in running}
        pod_sets.sort(key=lambda squads: all(homes.isdisjoint(each.homes) for each in squads))
    return pod_sets


def adoption(now: Situation) -> Adopt | None:
    owner = now.owner
    if not (any(pod.inherited for pod in now.pods) and owner and owner.spec) or now.status.state.finished:
        return None
    running = [pod for pod in now.occupants() if not pod.terminating]
    attempt = _attempt(now, running)
    if not attempt or owner.deleted or owner.outcome or any(each.suspended for _, each in owner.switched):
        return None
    seats = tuple(
        tuple(
            (pod, Seat(attempt, rank, number, owner.spec.uid))
            for squad in squads
            for rank, pod in _ranks(squad, running).items()
        )
        for number, squads in enumerate(_pod_sets(owner, running))
    )
    unmarked = tuple(part for part, each in owner.switched if each.attempt != attempt)
    return Adopt(attempt, unmarked, seats) if any(seats) else None
