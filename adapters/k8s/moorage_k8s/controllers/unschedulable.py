"""Marks as unschedulable the pods that have quota and no node, so that an autoscaler makes nodes for them.

Each waiting workload has quota by itself. Only as many are shown as have it together, or the nodes would stand idle.
"""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from moorage.model.admission import QueueStatus
from moorage.model.value import Resources, fingerprint
from moorage.model.workload import WaitCause, Workload, WorkloadState
from moorage_k8s.client.api import ApiError
from moorage_k8s.client.tasks import for_each
from moorage_k8s.controllers.queue_status import list_queues
from moorage_k8s.core.model.job_objects import POD_GROUP
from moorage_k8s.reconciler.context import ControllerContext
from moorage_k8s.reconciler.writes import Writer

_EVERY_S = 2
_WRITES_AT_ONCE = 16
_FOR_NODES = (WaitCause.FULL_NOW, WaitCause.NEVER_FITS)
_IN_LINE = (*_FOR_NODES, WaitCause.OVER_QUOTA)
_KINDS = ("Pod", POD_GROUP)
# About fifty times what a pass takes for each workload.
_PAUSE_S_PER_WORKLOAD = 0.0005


def _is_in_line(workload: Workload) -> bool:
    """With pods that exist. Other kinds have none while they wait."""
    status, has_pods = workload.status, workload.spec.kind in _KINDS
    return has_pods and status.state is WorkloadState.PENDING and bool(status.wait and status.wait.cause in _IN_LINE)


def _lacking_nodes(waiting: list[Workload]) -> Iterator[tuple[Workload, str]]:
    """Each with the reason. Of workloads that are alike, admission keeps only the first one's reason up to date."""
    reasons = {
        fingerprint((each.status.queue, each.spec.pod_sets)): wait.message
        for each in waiting
        if (wait := each.status.wait) and wait.cause in _FOR_NODES
    }
    for each in waiting if reasons else ():
        if why := reasons.get(fingerprint((each.status.queue, each.spec.pod_sets))):
            yield each, why


def _quota_queue(name: str, queues: Mapping[str, QueueStatus]) -> QueueStatus | None:
    seen = set()
    while (status := queues.get(name)) and not status.queue.resource_groups and name not in seen:
        seen.add(name)
        name = status.queue.parent
    return status


def _available(status: QueueStatus | None) -> Resources:
    left: Resources = {}
    for each in status.usage if status else ():
        if each.flavor:
            left[each.resource] = left.get(each.resource, 0) + each.available
    return left


def _within_quota(waiting: Iterable[Workload], queues: Mapping[str, QueueStatus]) -> Iterator[Workload]:
    left_in: dict[str, Resources] = {}
    for workload in sorted(waiting, key=lambda each: (-each.status.priority, each.spec.created_at_ms, each.spec.uid)):
        owner = _quota_queue(workload.status.queue, queues)
        name = owner.queue.name if owner else ""
        left = left_in[name] if name in left_in else left_in.setdefault(name, _available(owner))
        asked: Counter[str] = Counter()
        for pod_set in workload.spec.pod_sets:
            asked.update({key: amount * pod_set.count for key, amount in pod_set.footprint().items() if key in left})
        if all(amount <= left[resource] for resource, amount in asked.items()):
            left |= {resource: left[resource] - amount for resource, amount in asked.items()}
            yield workload


class UnschedulablePods:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    async def __call__(self, context: ControllerContext) -> None:
        in_line: dict[str, Workload] = {}

        def follow(workload: Workload) -> None:
            in_line.pop(workload.spec.uid, None)
            if _is_in_line(workload):
                in_line[workload.spec.uid] = workload
            if workload.spec.kind in _KINDS and workload.status.orders:
                # Its pods were shown while it had quota in an autoscaled flavor.
                marked.add(workload.spec.uid)

        # An earlier adapter may have marked the pods of any.
        marked = {uid for uid, each in context.workloads.items() if each.spec.kind in _KINDS}
        for each in context.workloads.values():
            follow(each)
        context.on_decision(follow)
        while True:
            await asyncio.sleep(_EVERY_S + len(in_line) * _PAUSE_S_PER_WORKLOAD)
            shown = await self._to_show(context, list(in_line.values()))
            marked |= shown.keys()
            # The next pass tries again.
            with suppress(ApiError):
                reasons = {uid: shown.get(uid, "") for uid in marked}
                await self._mark(context, reasons)
                marked -= reasons.keys() - shown.keys()

    async def _to_show(self, context: ControllerContext, waiting: list[Workload]) -> dict[str, str]:
        """By uid, with the reason."""
        if not (lacking := list(_lacking_nodes(waiting))):
            return {}
        chosen = {each.spec.uid for each in _within_quota((each for each, _ in lacking), await list_queues(context))}
        return {each.spec.uid: why for each, why in lacking if each.spec.uid in chosen}

    async def _mark(self, context: ControllerContext, reasons: dict[str, str]) -> None:
        """An empty reason takes the mark back."""
        writes = [
            (why, pod)
            for uid, why in reasons.items()
            if uid in context.workloads and context.workloads[uid].status.state is WorkloadState.PENDING
            for pod in context.pods_of(uid)
            if pod.waiting and pod.unschedulable != bool(why)
        ]
        await for_each(writes, lambda each: self._writer.mark_unschedulable(*each), _WRITES_AT_ONCE)
