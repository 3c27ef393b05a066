"""Keeps autoscalers from removing the nodes that are being held for a workload, and so look unused."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial

from moorage.model.workload import Workload, WorkloadState
from moorage_k8s.cache.cluster import Cluster
from moorage_k8s.client.api import NODES, Api, ApiError
from moorage_k8s.client.tasks import for_each
from moorage_k8s.core.label_names import KEPT_NODE, NO_SCALE_DOWN
from moorage_k8s.reconciler.context import ControllerContext

# Autoscalers wait minutes before they remove a node, and most claims are over sooner than this.
_EVERY_S = 5
_WRITES_AT_ONCE = 8


def _held_nodes(workload: Workload) -> Iterator[str]:
    status = workload.status
    yield from status.reservation.nodes if status.reservation else ()
    # Until its pods are bound, nothing else shows that an admitted gang needs its nodes.
    unbound = status.assignments if status.state in (WorkloadState.CLAIMED, WorkloadState.ADMITTED) else ()
    yield from (name for each in (*unbound, *status.moving_to) for name in each.nodes if name)


def marks_to_remove(annotations: Mapping[str, str]) -> list[str]:
    """Those that were there before Moorage held the node stay."""
    added = annotations.get(KEPT_NODE)
    return [] if added is None else [KEPT_NODE, *(key for key in NO_SCALE_DOWN if key in added and key in annotations)]


class ScaleDownGuard:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    async def __call__(self, context: ControllerContext) -> None:
        holders = {uid: None for uid, each in context.workloads.items() if any(_held_nodes(each))}
        context.on_decision(lambda workload: holders.setdefault(workload.spec.uid))
        held_before: set[str] = set()
        while True:
            await asyncio.sleep(_EVERY_S)
            held: set[str] = set()
            for uid in list(holders):
                nodes = list(_held_nodes(context.workloads[uid])) if uid in context.workloads else []
                held.update(nodes)
                if not nodes:
                    del holders[uid]
            marked = {name for name, marks in self._cluster.scale_down_marks.items() if KEPT_NODE in marks}
            to_mark = (held & held_before & self._cluster.nodes.keys()) - marked
            await for_each(sorted(to_mark | (marked - held)), partial(self._toggle, context.api), _WRITES_AT_ONCE)
            held_before = held

    async def _toggle(self, api: Api, name: str) -> None:
        marks = self._cluster.scale_down_marks.get(name, {})
        added = {key: value for key, value in NO_SCALE_DOWN.items() if key not in marks}
        change = dict.fromkeys(marks_to_remove(marks)) or added | {KEPT_NODE: ",".join(added)}
        # The next pass tries again.
        with suppress(ApiError):
            await api.patch(NODES.path(name=name), {"metadata": {"annotations": change}})
