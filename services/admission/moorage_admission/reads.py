"""Answers the calls that read one cluster's workloads, nodes, queues and bookings."""

from concurrent.futures import Future
from functools import partial

from moorage.leadership.listings import named_page
from moorage.model.access import Caller
from moorage.model.admission import ExplainResponse, WorkloadRef
from moorage.model.config import Booking
from moorage.model.errors import MoorageError, Reason
from moorage.model.validation import require
from moorage.model.workload import WorkloadStatus
from moorage.rpc import paging
from moorage.rpc.wire import encode
from moorage.store.history import MAX_INLINE_RANKS
from moorage.v1 import admission_pb2 as pb
from moorage.v1 import calendar_pb2
from moorage_admission.core.queries import views
from moorage_admission.core.queries.bookings import booking_view, preview
from moorage_admission.core.queries.explain import explain
from moorage_admission.core.queries.tried_advice import try_advice
from moorage_admission.core.scheduler import Scheduler


def explanation(scheduler: Scheduler, ref: WorkloadRef) -> tuple[ExplainResponse, Future[ExplainResponse] | None]:
    """What can be said at once, and the same with the advice that placement has yet to confirm."""
    explained = explain(scheduler, scheduler.state.find(ref))
    return explained, try_advice(scheduler, explained)


def ranks(status: WorkloadStatus, request: pb.ListRanksRequest) -> pb.ListRanksResponse:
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


def nodes(scheduler: Scheduler, request: pb.ListNodesRequest) -> pb.ListNodesResponse:
    state = scheduler.state
    names = sorted(state.fleet.nodes.keys() & request.names) if request.names else state.fleet.names_in_order()
    if request.only_troubled:
        names = [name for name in names if views.is_troubled(state, name)]
    page, token = named_page(names, request, partial(views.node_view, state), pb.NodeStatus)
    return pb.ListNodesResponse(nodes=page, next_page_token=token)


def queues(scheduler: Scheduler, request: pb.ListQueuesRequest) -> pb.ListQueuesResponse:
    state = scheduler.state
    page, token = named_page(sorted(state.tree), request, partial(views.queue_view, state), pb.QueueStatus)
    return pb.ListQueuesResponse(queues=page, next_page_token=token)


def bookings(scheduler: Scheduler, request: calendar_pb2.ListBookingsRequest) -> calendar_pb2.ListBookingsResponse:
    state, after = scheduler.state, paging.position_in(request.page_token, str) if request.page_token else ""
    later = (each for name, each in sorted(state.catalog.bookings.items()) if name > after)
    page, last = paging.page_of(
        later,
        paging.page_size(request.page_size),
        lambda each: encode(booking_view(state, each), calendar_pb2.BookingStatus),
    )
    return calendar_pb2.ListBookingsResponse(bookings=page, next_page_token=paging.token_for(last.name) if last else "")


def booking_preview(
    caller: Caller | None, scheduler: Scheduler, booking: Booking
) -> calendar_pb2.PreviewBookingResponse:
    status = preview(scheduler.state, caller, booking)
    return calendar_pb2.PreviewBookingResponse(booking=encode(status, calendar_pb2.BookingStatus))
