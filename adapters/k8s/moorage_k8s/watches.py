"""Keeps a copy of one resource current: list, then watch, and list again after any gap."""

import asyncio
import logging
import time
from collections.abc import Iterable
from contextlib import aclosing
from http import HTTPStatus
from typing import Protocol

import msgspec

from moorage_k8s import metrics
from moorage_k8s.api import NO_ANSWER, Api, ApiError, Resource
from moorage_k8s.fields import Json

log = logging.getLogger(__name__)

# The server ends each watch after this long. One that runs well past it has gone silent.
WATCH_S = 20
SILENCE_S = 10
_PAGE = "500"
_RETRY_S = 0.5
_ABSENT_POLL_S = 2


class Store(Protocol):
    def key(self, item: Json) -> str: ...

    def stored(self) -> Iterable[str]: ...

    def put(self, item: Json) -> None: ...

    def drop(self, key: str) -> None: ...


class RawStore(Protocol):
    """A store that reads JSON itself, so that it can skip most of it."""

    def stored(self) -> Iterable[str]: ...

    def take(self, raw: msgspec.Raw, api_version: str) -> str:
        """Returns the object's key."""

    def drop(self, key: str) -> None: ...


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


class RawWatcher:
    def __init__(self, api: Api, resource: Resource, store: RawStore, freshness: Freshness) -> None:
        self._api = api
        self._resource = resource
        self._store = store
        self._freshness = freshness
        self._api_version = ""
        freshness.set(resource, False)

    async def run(self) -> None:
        failures = 0
        while True:
            try:
                listed = await self._list()
                self._freshness.set(self._resource, True)
                failures = 0
                await (self._follow(*listed) if listed else asyncio.sleep(_ABSENT_POLL_S))
            except (ApiError, msgspec.DecodeError) as error:
                self._freshness.set(self._resource, False)
                if failures % 20 == 0:
                    log.warning("Cannot follow %s, and will list them again: %s", self._resource.plural, error)
                failures += 1
                await asyncio.sleep(max(error.retry_after_s if isinstance(error, ApiError) else 0, _RETRY_S))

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
        query = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(WATCH_S)}
        while True:
            began, last = time.monotonic(), None
            stream = self._api.watch(path, query | {"resourceVersion": version}, WATCH_S + SILENCE_S)
            async with aclosing(stream):
                async for lines in stream:
                    for line in lines:
                        self._take(last := _event(line))
            version = _object(last.object).metadata.version if last else version
            # A server that closes every watch at once must not be called in a tight loop.
            await asyncio.sleep(began + _RETRY_S - time.monotonic())

    def _take(self, event: _Event) -> None:
        if event.type == "ERROR":
            status = msgspec.json.decode(event.object)
            raise ApiError(status.get("code", NO_ANSWER), status.get("message", "the watch failed"))
        if event.type != "BOOKMARK":
            # A deletion carries the object's last state, which may be news too.
            key = self._put(event.object)
            if event.type == "DELETED":
                self._store.drop(key)

    def _put(self, raw: msgspec.Raw) -> str:
        try:
            return self._store.take(raw, self._api_version)
        except Exception:
            # One object that trips a reader must not stop the watch of all the others.
            log.exception("Skipped %s %s", self._resource.kind, _object(raw).metadata.name)
            return ""


class _Decoding:
    def __init__(self, store: Store, kind: str) -> None:
        self._store, self._kind = store, kind

    def stored(self) -> Iterable[str]:
        return self._store.stored()

    def take(self, raw: msgspec.Raw, api_version: str) -> str:
        item = msgspec.json.decode(raw) | {"apiVersion": api_version, "kind": self._kind}
        try:
            self._store.put(item)
        except Exception:
            # Its last form that could be read stays.
            log.exception("Skipped %s %s", self._kind, item["metadata"].get("name"))
        return self._store.key(item)

    def drop(self, key: str) -> None:
        self._store.drop(key)


class Watcher(RawWatcher):
    def __init__(self, api: Api, resource: Resource, store: Store, freshness: Freshness) -> None:
        super().__init__(api, resource, _Decoding(store, resource.kind), freshness)
