"""Carries a MoorageError across gRPC as a standard rich status, in both directions."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import grpc
from google.protobuf.any_pb2 import Any
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from moorage.model.errors import MoorageError, Reason

DOMAIN = "moorage.dev"
_DETAILS_KEY = "grpc-status-details-bin"
# A status travels in trailers, which clients cap at 8 KiB.
_MAX_TEXT_BYTES = 500

_CODES: dict[str, grpc.StatusCode] = {
    Reason.INVALID_FIELD: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.LIMIT_EXCEEDED: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.REQUEST_ID_REUSED: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Reason.ALREADY_EXISTS: grpc.StatusCode.ALREADY_EXISTS,
    Reason.CONFLICT: grpc.StatusCode.ABORTED,
    Reason.REVISION_EXPIRED: grpc.StatusCode.OUT_OF_RANGE,
    Reason.SUPERSEDED: grpc.StatusCode.ABORTED,
    Reason.UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    Reason.FORBIDDEN: grpc.StatusCode.PERMISSION_DENIED,
    Reason.OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Reason.INTERNAL: grpc.StatusCode.INTERNAL,
}
_BARE_REASONS = {
    grpc.StatusCode.UNAVAILABLE: Reason.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED: Reason.UNAVAILABLE,
    grpc.StatusCode.CANCELLED: Reason.UNAVAILABLE,
    # A server's own failures carry a reason. This is gRPC's word for a write to a connection that is just breaking.
    grpc.StatusCode.INTERNAL: Reason.UNAVAILABLE,
    grpc.StatusCode.RESOURCE_EXHAUSTED: Reason.LIMIT_EXCEEDED,
}
_ADVICE = {
    grpc.StatusCode.UNAVAILABLE: (
        "cannot reach Moorage at {}. Check the address, and that it is running. If it has TLS, check MOORAGE_CA too."
    ),
    grpc.StatusCode.DEADLINE_EXCEEDED: "Moorage at {} did not answer in time. A change may still take effect.",
    grpc.StatusCode.UNIMPLEMENTED: "{} does not serve this call. Use the address of the service that does.",
}


def _clipped(text: str) -> str:
    return text.encode()[:_MAX_TEXT_BYTES].decode(errors="ignore")


def status_of(error: MoorageError) -> grpc.Status:
    parts = {"subject": error.subject, "field": error.field, "message": error.message}
    parts = {key: _clipped(text) for key, text in parts.items() if text}
    details = [error_details_pb2.ErrorInfo(reason=error.reason, domain=DOMAIN, metadata=parts)]
    if error.field:
        violation = {"field": parts["field"], "description": parts.get("message", "")}
        details.append(error_details_pb2.BadRequest(field_violations=[violation]))
    if error.retry_after_ms:
        details.append(error_details_pb2.RetryInfo(retry_delay=timedelta(milliseconds=error.retry_after_ms)))
    code = _CODES.get(error.reason, grpc.StatusCode.FAILED_PRECONDITION)
    status = status_pb2.Status(code=code.value[0], message=_clipped(str(error)))
    for detail in details:
        packed = Any()
        packed.Pack(detail)
        status.details.append(packed)
    return rpc_status.to_status(status)


def error_of(failure: grpc.RpcError, address: str = "") -> MoorageError:
    """The error behind a failed call, from a blocking or an asyncio stub. With an address, it is worded for a user."""
    for key, content in tuple(failure.trailing_metadata() or ()):  # type: ignore[misc]
        if key != _DETAILS_KEY:  # type: ignore[has-type]
            continue
        info, retry = error_details_pb2.ErrorInfo(), error_details_pb2.RetryInfo()
        for detail in status_pb2.Status.FromString(content).details:  # type: ignore[has-type]
            _ = detail.Unpack(info) or detail.Unpack(retry)
        if info.domain == DOMAIN:
            parts, wait_ms = info.metadata, retry.retry_delay.ToMilliseconds()
            where = {"field": parts["field"], "subject": parts["subject"]}
            return MoorageError(info.reason, parts["message"], **where, retry_after_ms=wait_ms)
    code, message = failure.code(), failure.details() or ""
    if address and code in _ADVICE:
        message = _ADVICE[code].format(address)
    return MoorageError(_BARE_REASONS.get(code, Reason.INTERNAL), message)


@contextmanager
def as_moorage_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as failure:
        raise error_of(failure) from None
