"""Answers the calls that list and watch, in pages that fit gRPC's default message size."""

import asyncio
import time
from bisect import bisect_right
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import TypeVar

from google.protobuf.message import Message

from moorage import paging
from moorage.model.admission import WorkloadRef
from moorage.model.errors import MoorageError, Reason
from moorage.model.validation import require
from moorage.model.workload import Workload
from moorage.v1 import admission_pb2 as pb
from moorage.v1 import workload_pb2
from moorage.wire import encode
from moorage_admission import metrics
from moorage_admission.core import views
from moorage_admission.core.explain import explain
from moorage_admission.core.history import MAX_INLINE_RANKS
from moorage_admission.core.intake import find
from moorage_admission.engine import Engine

HEARTBEAT_S = 10
SLOW_WATCHER_S = 30

M = TypeVar("M", bound=Message)


def _start(token: str) -> str:
    return paging.position_in(token, str) if token else ""


def _named_page(names: list[str], size: int, token: str, message_for: Callable[[str], M]) -> tuple[list[M], str]:
    """`names` are in order."""
    first, size = bisect_right(names, _start(token)), paging.page_size(size)
    messages, last = paging.page_of(names[first : first + size + 1], size, message_for)
    return messages, paging.token_for(last) if last else ""


class Reads:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._scheduler = engine, engine.scheduler
        self._state = engine.scheduler.state
        self._published = engine.published

    def message(self, workload: Workload) -> workload_pb2.Workload:
        view = views.abridged(workload) if self._engine.deciding else views.workload_view(self._scheduler, workload)
        encoded = self._published.messages.get(workload.status.revision) if view is workload else None
        return encode(view, workload_pb2.Workload) if encoded is None else encoded

    def _committed(self, ref: WorkloadRef) -> Workload:
        workload = self._published.by_uid.get(find(self._state, ref).spec.uid)
        if workload is None:
            raise MoorageError(Reason.NOT_FOUND, "the workload is not stored yet.")
        return workload

    def workload(self, ref: WorkloadRef) -> pb.GetWorkloadResponse:
        return pb.GetWorkloadResponse(workload=self.message(self._committed(ref)))

    def explanation(self, ref: WorkloadRef) -> pb.ExplainResponse:
        return encode(explain(self._scheduler, find(self._state, ref)), pb.ExplainResponse)

    def workloads(self, request: pb.ListWorkloadsRequest) -> pb.ListWorkloadsResponse:
        by_uid, namespace, queue = self._published.by_uid, request.namespace, request.queue
        states = set(map(int, request.states))
        candidates = (by_uid[uid] for uid in by_uid.irange(_start(request.page_token), inclusive=(False, True)))
        matches = (
            each
            for each in candidates
            if namespace in ("", each.spec.namespace)
            and queue in ("", each.spec.queue, each.status.queue)
            and (not states or each.status.state in states)
        )
        messages, last = paging.page_of(matches, paging.page_size(request.page_size), self.message)
        token = paging.token_for(last.spec.uid) if last else ""
        return pb.ListWorkloadsResponse(workloads=messages, next_page_token=token, revision=self._published.revision)

    def ranks(self, request: pb.ListRanksRequest) -> pb.ListRanksResponse:
        status = self._committed(WorkloadRef(request.uid)).status
        assignments = (request.moving and status.moving_to) or status.assignments
        if request.attempt != status.attempt or not assignments:
            raise MoorageError(Reason.STALE_ATTEMPT, "is not an attempt that has nodes.", field="attempt")
        require(0 <= request.pod_set < len(assignments), "pod_set", "is not the index of a pod set.")
        require(status.moving_to or not request.moving, "moving", "is set, but the workload is not being moved.")
        nodes = assignments[request.pod_set].nodes
        first = max(0, paging.position_in(request.page_token, int)) if request.page_token else 0
        end = first + MAX_INLINE_RANKS
        token = paging.token_for(end) if end < len(nodes) else ""
        return pb.ListRanksResponse(nodes=nodes[first:end], next_page_token=token)

    def nodes(self, request: pb.ListNodesRequest) -> pb.ListNodesResponse:
        nodes, token = _named_page(
            self._state.fleet.names_in_order(),
            request.page_size,
            request.page_token,
            lambda name: encode(views.node_view(self._state, name), pb.NodeStatus),
        )
        return pb.ListNodesResponse(nodes=nodes, next_page_token=token)

    def queues(self, request: pb.ListQueuesRequest) -> pb.ListQueuesResponse:
        queues, token = _named_page(
            sorted(self._state.tree),
            request.page_size,
            request.page_token,
            lambda name: encode(views.queue_view(self._state, name), pb.QueueStatus),
        )
        return pb.ListQueuesResponse(queues=queues, next_page_token=token)

    async def watch(self, request: pb.WatchRequest) -> AsyncIterator[pb.WatchResponse]:
        published, revision, source = self._published, request.revision, request.source
        if not 0 <= revision <= published.revision:
            raise MoorageError(Reason.REVISION_EXPIRED, "is not known here. Start again from 0.", field="revision")
        if 0 < revision < published.forgotten:
            raise MoorageError(Reason.REVISION_EXPIRED, "is too old. Start again from 0.", field="revision")
        # One that starts from nothing cannot miss an end that came before it did.
        began = revision or published.revision
        while True:
            if published.forgotten > max(revision, began):
                raise MoorageError(
                    Reason.REVISION_EXPIRED, "has fallen too far behind. Start again from 0.", field="revision"
                )
            changes = (each for each in published.after(revision) if source in ("", each.spec.source))
            messages, last = paging.page_of(changes, paging.DEFAULT_PAGE_SIZE, self.message)
            revision = last.status.revision if last else published.revision
            offered_at = time.monotonic()
            yield pb.WatchResponse(workloads=messages, revision=revision, caught_up=last is None)
            if time.monotonic() - offered_at > SLOW_WATCHER_S:
                metrics.SLOW_WATCHERS.inc()
                message = f"this watcher read nothing for {SLOW_WATCHER_S} s. Resume from its last revision."
                raise MoorageError(Reason.UNAVAILABLE, message)
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_S):
                    await published.wait_past(revision)
