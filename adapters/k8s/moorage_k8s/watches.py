"""Keeps a copy of one resource current: list, then watch, and list again after any gap."""

import asyncio
import logging
import time
from collections.abc import Iterable
from contextlib import aclosing
from http import HTTPStatus
from typing import Protocol

from moorage_k8s import metrics
from moorage_k8s.api import Api, ApiError, Resource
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


class Watcher:
    def __init__(self, api: Api, resource: Resource, store: Store, freshness: Freshness) -> None:
        self._api = api
        self._resource = resource
        self._store = store
        self._freshness = freshness
        freshness.set(resource, False)

    async def run(self) -> None:
        failures = 0
        while True:
            try:
                listed = await self._list()
                self._freshness.set(self._resource, True)
                failures = 0
                await (self._follow(*listed) if listed else asyncio.sleep(_ABSENT_POLL_S))
            except ApiError as error:
                self._freshness.set(self._resource, False)
                if failures % 20 == 0:
                    log.warning("Cannot follow %s, and will list them again: %s", self._resource.plural, error)
                failures += 1
                await asyncio.sleep(max(error.retry_after_s, _RETRY_S))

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
            page = await self._api.get(path, **query)
            # A resource that has just been installed is not current until its last page.
            self._freshness.set(self._resource, False)
            for item in page["items"]:
                item |= {"apiVersion": page["apiVersion"], "kind": self._resource.kind}
                seen.add(self._store.key(item))
                self._put(item)
            if not page["metadata"].get("continue"):
                metrics.LISTS.labels(self._resource.plural).inc()
                return str(page["metadata"]["resourceVersion"])
            query["continue"] = page["metadata"]["continue"]

    async def _follow(self, path: str, version: str) -> None:
        query = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(WATCH_S)}
        while True:
            began = time.monotonic()
            stream = self._api.watch(path, query | {"resourceVersion": version}, WATCH_S + SILENCE_S)
            async with aclosing(stream):
                async for events in stream:
                    for event in events:
                        version = self._take(event["type"], event["object"])
            # A server that closes every watch at once must not be called in a tight loop.
            await asyncio.sleep(began + _RETRY_S - time.monotonic())

    def _take(self, change: str, item: Json) -> str:
        if change == "ERROR":
            raise ApiError(item.get("code", 0), item.get("message", "the watch failed"))
        if change != "BOOKMARK":
            # A deletion carries the object's last state, which may be news too.
            self._put(item)
        if change == "DELETED":
            self._store.drop(self._store.key(item))
        return str(item["metadata"]["resourceVersion"])

    def _put(self, item: Json) -> None:
        try:
            self._store.put(item)
        except Exception:
            # One object that trips a reader must not stop the watch of all the others.
            log.exception("Skipped %s %s", self._resource.kind, item["metadata"].get("name"))
