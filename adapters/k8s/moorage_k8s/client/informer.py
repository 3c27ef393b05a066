"""Keeps a copy of one resource current: list, then watch, and list again only if the watch cannot resume."""

import asyncio
import logging
import time
from abc import abstractmethod
from collections.abc import Iterable
from contextlib import aclosing, suppress
from http import HTTPStatus
from typing import Protocol

import msgspec

from moorage_k8s import metrics
from moorage_k8s.client.api import DEFINITIONS, NO_ANSWER, Api, ApiError, Resource
from moorage_k8s.client.metadata import Json

log = logging.getLogger(__name__)

# The server ends each watch after this long. One that runs well past it has gone silent.
WATCH_S = 20
SILENCE_S = 10
_PAGE = "500"
_RETRY_S = 0.5
_REFUSED_RETRY_S = 2
# The server queues a bookmark 2 s before a watch ends, behind all earlier events. So a watch this short soon shows
# that it has caught up.
_CATCH_UP_S = 3
# A server error that lasts this long may be about the version that the watch resumes from.
_RESUME_FOR_S = 60
_ABSENT_POLL_S = 2
_ABSENT_S = 300


class RawStore(Protocol):
    """What an informer fills. One that reads the JSON itself can skip most of it."""

    def stored(self) -> Iterable[str]: ...

    def take(self, raw: msgspec.Raw, api_version: str, kind: str) -> str:
        """Returns the object's key."""

    def drop(self, key: str) -> None: ...


class Store(RawStore):
    """A store of objects that are decoded whole."""

    def key(self, item: Json) -> str:
        return str(item["metadata"]["uid"])

    @abstractmethod
    def put(self, item: Json) -> None: ...

    def take(self, raw: msgspec.Raw, api_version: str, kind: str) -> str:
        item = msgspec.json.decode(raw) | {"apiVersion": api_version, "kind": kind}
        try:
            self.put(item)
        except Exception:
            # Its last form that could be read stays.
            log.exception("Skipped %s %s", kind, item["metadata"].get("name"))
        return self.key(item)


class _Metadata(msgspec.Struct, rename={"version": "resourceVersion", "more": "continue"}):
    version: str = ""
    more: str = ""
    name: str = ""


class _Object(msgspec.Struct, rename="camel"):
    """A page of a list, an item, or the status of an error."""

    api_version: str = ""
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)
    items: list[msgspec.Raw] = []


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


_object, _event = msgspec.json.Decoder(_Object).decode, msgspec.json.Decoder(_Event).decode


class Freshness:
    """Whether every watched resource is current."""

    def __init__(self) -> None:
        self.fresh, self.stale = asyncio.Event(), asyncio.Event()
        self._behind: set[Resource] = set()

    def set(self, resource: Resource, current: bool) -> None:
        (self._behind.discard if current else self._behind.add)(resource)
        now, other = (self.stale, self.fresh) if self._behind else (self.fresh, self.stale)
        now.set()
        other.clear()


def can_resume(error: ApiError) -> bool:
    """Whether a watch that failed so may go on from its last version.

    A server that gave no answer, or has not reached that version, may have been restored from a backup.
    """
    return error.retryable and error.status != NO_ANSWER and "too large resource version" not in str(error).lower()


class Informer:
    def __init__(self, api: Api, resource: Resource, store: RawStore, freshness: Freshness) -> None:
        self._api = api
        self._resource = resource
        self._store = store
        self._freshness = freshness
        self._api_version = ""
        # The resource version up to which the store has every change.
        self._version = ""
        self._listing, self._watching = f"list {resource.plural}", f"watch {resource.plural}"
        freshness.set(resource, False)

    @property
    def version(self) -> str:
        """The API version that is served. It is empty until the resource has been listed."""
        return self._api_version.rpartition("/")[2]

    async def run(self) -> None:
        while True:
            operation = self._listing
            try:
                listed = await self._list()
                self._api.failures.succeeded(operation)
                self._freshness.set(self._resource, True)
                operation = self._watching
                await (self._follow(*listed) if listed else self._await_definition())
            except msgspec.DecodeError as error:
                await self._pause_after(operation, ApiError(NO_ANSWER, f"its answer cannot be read: {error}"))
            except ApiError as error:
                await self._pause_after(operation, error)

    async def _pause_after(self, operation: str, error: ApiError) -> None:
        self._freshness.set(self._resource, False)
        expired = error.status == HTTPStatus.GONE
        if expired:
            log.info("Listing %s again: %s", self._resource.plural, error)
        else:
            self._api.report(operation, error)
        await asyncio.sleep(max(error.asked_pause_s, _RETRY_S if error.retryable or expired else _REFUSED_RETRY_S))

    async def _await_definition(self) -> None:
        """Returns when the resource may have been installed. Until then it makes no calls but one idle watch."""
        selector = f"metadata.name={self._resource.plural}.{self._resource.group}"
        # With no version, a server whose cache cannot show that it is current would end the watch at once.
        query = {"watch": "true", "resourceVersion": "0", "fieldSelector": selector, "timeoutSeconds": str(_ABSENT_S)}
        began = time.monotonic()
        # Listing the resource again says what is wrong, if anything is.
        with suppress(ApiError):
            async with aclosing(self._api.watch(DEFINITIONS.path(), query, _ABSENT_S + SILENCE_S)) as stream:
                async for lines in stream:
                    if lines:
                        break
        # A definition is served a moment after it is created, and perhaps never in the version that is wanted.
        await asyncio.sleep(max(_RETRY_S, began + _ABSENT_POLL_S - time.monotonic()))

    async def _list(self) -> tuple[str, str] | None:
        """Returns the path and the resource version to watch, or None if the resource is not installed."""
        seen: set[str] = set()
        listed = None
        for version in self._resource.versions:
            path = self._resource.path(version=version)
            try:
                listed = path, await self._read_pages(path, seen)
                break
            except ApiError as error:
                if error.status != HTTPStatus.NOT_FOUND or not self._resource.optional:
                    raise
        for key in set(self._store.stored()) - seen:
            self._store.drop(key)
        return listed

    async def _read_pages(self, path: str, seen: set[str]) -> str:
        query = {"limit": _PAGE}
        while True:
            page = _object(await self._api.call_raw("GET", path, query=query))
            # A resource that has just been installed is not current until its last page.
            self._freshness.set(self._resource, False)
            self._api_version = page.api_version
            seen.update(map(self._put, page.items))
            if not page.metadata.more:
                metrics.LISTS.labels(self._resource.plural).inc()
                return page.metadata.version
            query["continue"] = page.metadata.more

    async def _follow(self, path: str, version: str) -> None:
        """Raises when the resource must be listed again."""
        self._version, failing_since = version, None
        while True:
            began = time.monotonic()
            try:
                await self._watch_once(path, WATCH_S if failing_since is None else _CATCH_UP_S)
            except ApiError as error:
                failing_since = failing_since or time.monotonic()
                hopeless = time.monotonic() - failing_since > _RESUME_FOR_S
                if not can_resume(error) or (hopeless and error.status >= HTTPStatus.INTERNAL_SERVER_ERROR):
                    raise
                await self._pause_after(self._watching, error)
            else:
                failing_since = None
                # A server that closes every watch at once must not be called in a tight loop.
                await asyncio.sleep(began + _RETRY_S - time.monotonic())

    async def _watch_once(self, path: str, length_s: int) -> None:
        query = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(length_s)}
        stream = self._api.watch(path, query | {"resourceVersion": self._version}, length_s + SILENCE_S)
        last = None
        try:
            async with aclosing(stream):
                async for lines in stream:
                    for event in map(_event, lines):
                        self._take(event)
                        last = event
        finally:
            if last:
                self._version = _object(last.object).metadata.version
        self._caught_up()

    def _caught_up(self) -> None:
        self._api.failures.succeeded(self._watching)
        self._freshness.set(self._resource, True)

    def _take(self, event: _Event) -> None:
        if event.type == "ERROR":
            status = msgspec.json.decode(event.object)
            pause_s = (status.get("details") or {}).get("retryAfterSeconds", 0)
            raise ApiError(status.get("code", NO_ANSWER), status.get("message", "the watch failed"), pause_s)
        if event.type == "BOOKMARK":
            self._caught_up()
        else:
            # A deletion carries the object's last state, which the store may not have seen.
            key = self._put(event.object)
            if event.type == "DELETED":
                self._store.drop(key)

    def _put(self, raw: msgspec.Raw) -> str:
        try:
            return self._store.take(raw, self._api_version, self._resource.kind)
        except Exception:
            # One object that trips a reader must not stop the watch of all the others.
            log.exception("Skipped %s %s", self._resource.kind, _object(raw).metadata.name)
            return ""
