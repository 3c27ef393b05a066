"""Cuts a pod's JSON down to what the adapter keeps."""

import logging
import sys
from functools import lru_cache

from moorage.manifests.pods import host_ports, pod_requests
from moorage.model.errors import MoorageError
from moorage.model.fleet import Toleration
from moorage.model.value import Resources, replace
from moorage_k8s import marks
from moorage_k8s.core.objects import Member, Phase, Pod, Seat
from moorage_k8s.fields import Json, annotations_of, conditions_of, number, time_ms
from moorage_k8s.kinds import KINDS

log = logging.getLogger(__name__)

_PHASES = {"Running": Phase.RUNNING, "Succeeded": Phase.SUCCEEDED, "Failed": Phase.FAILED}


def read_pod(item: Json) -> Pod:
    meta, spec, status = item["metadata"], item["spec"], item.get("status", {})
    node, annotations = spec.get("nodeName", ""), annotations_of(item)
    member = next(filter(None, (kind.member(item) for kind in KINDS.values())), Member())
    seat = _seat(annotations) if node else None
    # A pod that its owner has orphaned still holds its workload's node.
    owner = member.owner or (annotations.get(marks.WORKLOAD, "") if seat else "")
    pod = Pod(
        uid=meta["uid"],
        namespace=sys.intern(meta["namespace"]),
        name=meta["name"],
        member=replace(member, owner=sys.intern(owner)),
        tolerations=() if node else _shared(tuple(_toleration(each) for each in spec.get("tolerations", ()))),
        node=sys.intern(node),
        seat=seat,
        phase=_PHASES.get(status.get("phase"), Phase.PENDING),
        bindable=spec.get("schedulerName") == marks.SCHEDULER and not spec.get("schedulingGates"),
        terminating="deletionTimestamp" in meta,
        preempted=marks.PREEMPTED in conditions_of(item),
        leave_at=annotations.get(marks.LEAVE_AT, ""),
        started_at_ms=time_ms(status.get("startTime")),
        exited_at_ms=_exited_at_ms(status),
    )
    if pod.exited:
        return pod
    try:
        requests = _shared_requests(tuple(pod_requests(spec).items()))
        return replace(pod, requests=requests, host_ports=tuple(host_ports(spec)))
    except MoorageError as error:
        log.warning("The size of pod %s/%s cannot be read: %s", pod.namespace, pod.name, error)
        return replace(pod, bindable=False)


def _seat(annotations: dict[str, str]) -> Seat | None:
    attempt, rank = number(annotations.get(marks.ATTEMPT)), number(annotations.get(marks.RANK))
    return None if attempt is None or rank is None else Seat(attempt, rank)


def _toleration(item: Json) -> Toleration:
    return Toleration(*(item.get(field, "") for field in ("key", "operator", "value", "effect")))


def _exited_at_ms(status: Json) -> int:
    ends = (each.get("state", {}).get("terminated", {}) for each in status.get("containerStatuses", ()))
    return max((time_ms(end.get("finishedAt")) for end in ends), default=0)


# Most pods are alike, so these two let them share one copy.
@lru_cache(maxsize=1024)
def _shared(tolerations: tuple[Toleration, ...]) -> tuple[Toleration, ...]:
    return tolerations


@lru_cache(maxsize=1024)
def _shared_requests(requests: tuple[tuple[str, int], ...]) -> Resources:
    return dict(requests)
