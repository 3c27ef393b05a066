"""Failures that a caller can tell apart by machine."""

from enum import StrEnum


class Reason(StrEnum):
    INVALID_FIELD = "INVALID_FIELD"
    LIMIT_EXCEEDED = "LIMIT_EXCEEDED"
    NOT_FOUND = "NOT_FOUND"
    ALREADY_EXISTS = "ALREADY_EXISTS"
    CONFLICT = "CONFLICT"
    REQUEST_ID_REUSED = "REQUEST_ID_REUSED"
    OWNED_BY_SOURCE = "OWNED_BY_SOURCE"
    STALE_ATTEMPT = "STALE_ATTEMPT"
    STALE_EPOCH = "STALE_EPOCH"
    COMMIT_OUT_OF_STEP = "COMMIT_OUT_OF_STEP"
    REPLICA_OUT_OF_STEP = "REPLICA_OUT_OF_STEP"
    REVISION_EXPIRED = "REVISION_EXPIRED"
    SUPERSEDED = "SUPERSEDED"
    UNAUTHENTICATED = "UNAUTHENTICATED"
    FORBIDDEN = "FORBIDDEN"
    OVERLOADED = "OVERLOADED"
    UNAVAILABLE = "UNAVAILABLE"
    INTERNAL = "INTERNAL"
    # Only in warnings.
    INACTIVE = "INACTIVE"


class MoorageError(Exception):
    """A refused request. `reason` is one of `Reason`, or a reason that a later server has added."""

    def __init__(
        self, reason: str, message: str, *, field: str = "", subject: str = "", retry_after_ms: int = 0
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message
        self.field = field
        self.subject = subject
        self.retry_after_ms = retry_after_ms

    def __str__(self) -> str:
        return ": ".join(part for part in (self.subject, self.field, self.message) if part)
