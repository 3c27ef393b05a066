"""Page sizes and opaque page tokens, the same for every List call."""

import base64
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

import msgspec
from google.protobuf.message import Message

from moorage.model.errors import MoorageError, Reason
from moorage.model.validation import require
from moorage.rpc.wire import V, decode

DEFAULT_PAGE_SIZE = 500
MAX_PAGE_SIZE = 5_000
# A page ends once it passes this, which keeps it under the 4 MiB that gRPC clients accept by default.
MAX_PAGE_BYTES = 1 << 20

T = TypeVar("T")
M = TypeVar("M", bound=Message)


def page_size(asked: int) -> int:
    require(asked >= 0, "page_size", f"{asked} is negative. Give 0 for the default.")
    return min(asked or DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE)


def page_of(items: Iterable[T], size: int, message_for: Callable[[T], M]) -> tuple[list[M], T | None]:
    """The first items as messages, and the last of them if more remain."""
    messages: list[M] = []
    size_bytes, last = 0, None
    for item in items:
        if len(messages) == size or size_bytes > MAX_PAGE_BYTES:
            return messages, last
        messages.append(message_for(item))
        size_bytes += messages[-1].ByteSize()
        last = item
    return messages, None


def token_for(position: object) -> str:
    return base64.urlsafe_b64encode(msgspec.msgpack.encode(position)).decode()


def position_in(token: str, position_type: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(base64.urlsafe_b64decode(token), type=position_type)
    except (ValueError, msgspec.MsgspecError):
        message = "is not a token that this call returned. Leave it empty to start again."
        raise MoorageError(Reason.INVALID_FIELD, message, field="page_token") from None


def skipped(token: str) -> int:
    """For a list that is paged by counting."""
    return max(0, position_in(token, int)) if token else 0


async def all_pages(call: Callable[[Any], Awaitable[Any]], request: Any, field: str, value_type: type[V]) -> list[V]:
    """What a List call has in `field`, over all its pages."""
    found: list[V] = []
    while True:
        page = await call(request)
        found += (decode(each, value_type) for each in getattr(page, field))
        if not page.next_page_token:
            return found
        request.page_token = page.next_page_token
