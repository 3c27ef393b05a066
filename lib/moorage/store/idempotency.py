"""Makes a repeated request act once, by keeping its response for a while."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from hashlib import blake2b
from typing import TypeVar

import msgspec

from moorage.model.errors import MoorageError, Reason
from moorage.model.federation import DeclareLostRequest
from moorage.model.ledger import Receipt
from moorage.model.validation import at_most, check_text
from moorage.model.value import Value, fingerprint
from moorage.store.authorization import Request
from moorage.store.store import Store

KEPT_MS = 3_600_000
MAX_REQUEST_ID = 128
_DIGEST_BYTES = 16
_OVERHEAD_BYTES = 350

R = TypeVar("R", bound=Value)


def _size(record: Receipt) -> int:
    return len(record.response) + _OVERHEAD_BYTES


class IdempotencyRecords:
    def __init__(self, store: Store, stored: Iterable[Receipt]) -> None:
        self._store = store
        self._records = OrderedDict((each.request_id, each) for each in sorted(stored, key=lambda each: each.at_ms))
        self._bytes = sum(map(_size, self._records.values()))
        self._oldest_at_ms = min((each.at_ms for each in self._records.values()), default=0)

    def lasting_bytes(self, now_ms: int) -> int:
        """The memory that the records take, or 0 if the next request will expire some of them."""
        return self._bytes if self._oldest_at_ms + KEPT_MS >= now_ms else 0

    def has(self, request_id: str) -> bool:
        return request_id in self._records

    def once(self, request: Request | DeclareLostRequest, response_type: type[R], act: Callable[[], R]) -> R:
        key = request.request_id
        if not key:
            return act()
        at_most(len(key), MAX_REQUEST_ID, "request_id", "characters")
        check_text(key, "request_id")
        self._expire()
        digest = blake2b(fingerprint((response_type.__name__, request)), digest_size=_DIGEST_BYTES).digest()
        if record := self._records.get(key):
            if not record.response.startswith(digest):
                message = "was already used for a different request. Give each request its own."
                raise MoorageError(Reason.REQUEST_ID_REUSED, message, field="request_id")
            return msgspec.msgpack.decode(record.response[_DIGEST_BYTES:], type=response_type)
        response = act()
        record = Receipt(key, self._store.now_ms, digest + msgspec.msgpack.encode(response))
        self._records[key] = self._store.journal.receipts[key] = record
        self._bytes += _size(record)
        self._oldest_at_ms = next(iter(self._records.values())).at_ms
        return response

    def _expire(self) -> None:
        while self._records and next(iter(self._records.values())).at_ms + KEPT_MS < self._store.now_ms:
            key, record = self._records.popitem(last=False)
            self._bytes -= _size(record)
            self._store.journal.receipts[key] = None
