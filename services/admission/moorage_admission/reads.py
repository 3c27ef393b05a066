"""Answers the calls that read one cluster's workloads, nodes and queues."""

from moorage.leadership.listings import Listings, named_page
from moorage.model.admission import WorkloadRef
from moorage.model.errors import MoorageError, Reason
from moorage.model.validation import require
from moorage.model.workload import Workload
from moorage.rpc import paging
from moorage.rpc.wire import encode
from moorage.store.history import MAX_INLINE_RANKS
from moorage.v1 import admission_pb2 as pb
from moorage_admission import metrics
from moorage_admission.core.federation.truncation import truncated
from moorage_admission.core.queries import views
from moorage_admission.core.queries.explain import explain
from moorage_admission.engine import Engine


class Reads(Listings):
    def __init__(self, engine: Engine) -> None:
        self._engine, self._scheduler = engine, engine.scheduler
        self._state = engine.scheduler.state
        super().__init__(self._state, engine.read_cache, metrics.SLOW_WATCHERS)

    def _view(self, workload: Workload) -> Workload:
        return truncated(workload) if self._engine.deciding else views.workload_view(self._scheduler, workload)

    def explanation(self, ref: WorkloadRef) -> pb.ExplainResponse:
        return encode(explain(self._scheduler, self._state.find(ref)), pb.ExplainResponse)

    def ranks(self, request: pb.ListRanksRequest) -> pb.ListRanksResponse:
        status = self._committed(WorkloadRef(request.uid)).status
        assignments = (request.moving and status.moving_to) or status.assignments
        if request.attempt != status.attempt or not assignments:
            raise MoorageError(Reason.STALE_ATTEMPT, "is not an attempt that has nodes.", field="attempt")
        require(0 <= request.pod_set < len(assignments), "pod_set", "is not the index of a pod set.")
        require(status.moving_to or not request.moving, "moving", "is set, but the workload is not being moved.")
        nodes = assignments[request.pod_set].nodes
        first = paging.skipped(request.page_token)
        end = first + MAX_INLINE_RANKS
        token = paging.token_for(end) if end < len(nodes) else ""
        return pb.ListRanksResponse(nodes=nodes[first:end], next_page_token=token)

    def nodes(self, request: pb.ListNodesRequest) -> pb.ListNodesResponse:
        nodes, token = named_page(
            self._state.fleet.names_in_order(),
            request.page_size,
            request.page_token,
            lambda name: encode(views.node_view(self._state, name), pb.NodeStatus),
        )
        return pb.ListNodesResponse(nodes=nodes, next_page_token=token)

    def queues(self, request: pb.ListQueuesRequest) -> pb.ListQueuesResponse:
        queues, token = named_page(
            sorted(self._state.tree),
            request.page_size,
            request.page_token,
            lambda name: encode(views.queue_view(self._state, name), pb.QueueStatus),
        )
        return pb.ListQueuesResponse(queues=queues, next_page_token=token)
