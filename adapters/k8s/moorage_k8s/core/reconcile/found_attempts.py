"""Finds an attempt that runs although admission does not have it, as after a restore or an adoption."""

from moorage.model.admission import Observation
from moorage.model.admission import ObservationKind as Seen
from moorage.model.fleet import Ranks
from moorage.model.value import replace
from moorage.model.workload import Assignment, Workload, WorkloadSpec, WorkloadState, WorkloadStatus
from moorage_k8s.core.model.job_objects import Owner
from moorage_k8s.core.model.objects import Seat
from moorage_k8s.core.reconcile.inputs import Situation
from moorage_k8s.core.reconcile.ranks import Seating
from moorage_k8s.core.reconcile.room import Room


def _seats(now: Situation, owner: Owner, spec: WorkloadSpec) -> tuple[int, dict[Seat, str]]:
    """The latest attempt that has pods, and their nodes. Only the owner's own pods count."""
    homes = {home for squad in owner.squads for home in squad.homes}
    seats = {
        seat: pod.node
        for pod in now.occupants()
        if (seat := pod.seat) and seat.workload == spec.uid and pod.home in homes and not pod.terminating
        if seat.pod_set < len(spec.pod_sets) and seat.rank < spec.pod_sets[seat.pod_set].count
    }
    attempt = max((seat.attempt for seat in seats), default=0)
    return attempt, {seat: node for seat, node in seats.items() if seat.attempt == attempt}


def _is_news(status: WorkloadStatus, attempt: int, seats: dict[Seat, str]) -> bool:
    if attempt != status.attempt or status.state not in (WorkloadState.ADMITTED, WorkloadState.RUNNING):
        return attempt > status.attempt
    given = [each.nodes for each in status.assignments]
    return any(
        seat.pod_set < len(given) and given[seat.pod_set][seat.rank : seat.rank + 1] not in ((node,), ())
        for seat, node in seats.items()
    )


def found(now: Situation) -> tuple[Observation, ...]:
    """FOUND, and then the ranks of that attempt that have finished."""
    owner, status = now.owner, now.status
    if not ((now.catching_up or now.adopting) and owner and owner.spec):
        return ()
    if owner.deleted or owner.outcome or status.state.finished:
        return ()
    spec = owner.spec
    attempt, seats = _seats(now, owner, spec)
    resumed = all(each.attempt == attempt and not each.suspended for _, each in owner.switched)
    if not (seats and resumed and _is_news(status, attempt, seats)):
        return ()
    nodes = [[""] * each.count for each in spec.pod_sets]
    for seat, node in seats.items():
        nodes[seat.pod_set][seat.rank] = node
    given = tuple(Assignment(tuple(each), vacant=tuple(n for n, name in enumerate(each) if not name)) for each in nodes)
    as_found = Workload(spec, replace(status, attempt=attempt, assignments=given))
    news = [Observation(spec.uid, attempt, Seen.FOUND, found=tuple(Ranks(each.nodes) for each in given))]
    for index, pod_set in enumerate(spec.pod_sets):
        squads = [each for each in owner.squads if each.pod_set == pod_set.name]
        if finished := Seating(now, as_found, index, squads, Room(now.pods_on)).finished:
            news.append(Observation(spec.uid, attempt, Seen.RANKS_FINISHED, pod_set=index, ranks=tuple(finished)))
    return tuple(news)
