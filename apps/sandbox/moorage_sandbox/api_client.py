"""The pretend kubelets' connection to the API server, which rides out closed watches and restarts."""

import asyncio
import base64
import logging
import ssl
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import aiohttp
import msgspec

Json = dict[str, Any]

_RETRY_S = 0.2
_CONCURRENT_WRITES = 16
_LARGEST_EVENT_BYTES = 4 << 20
_log = logging.getLogger(__name__)


class ApiClient:
    def __init__(self, kubeconfig: Json) -> None:
        cluster = kubeconfig["clusters"][0]["cluster"]
        authority = base64.b64decode(cluster["certificate-authority-data"]).decode()
        self._session = aiohttp.ClientSession(
            cluster["server"],
            connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cadata=authority)),
            headers={"Authorization": f"Bearer {kubeconfig['users'][0]['user']['token']}"},
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=120),
            read_bufsize=_LARGEST_EVENT_BYTES,
        )
        self._writers = asyncio.Semaphore(_CONCURRENT_WRITES)

    async def follow(
        self, path: str, selector: str, changed: Callable[[Json], None], removed: Callable[[str], None]
    ) -> None:
        """Reports every object, and the UID of every one that goes, for ever."""
        known: set[str] = set()
        query = {"fieldSelector": selector}
        while True:
            try:
                async with self._session.get(path, params=query, raise_for_status=True) as response:
                    listing = msgspec.json.decode(await response.read())
                present = {item["metadata"]["uid"] for item in listing["items"]}
                for uid in known - present:
                    removed(uid)
                known = present
                for item in listing["items"]:
                    changed(item)
                since = {"watch": "1", "resourceVersion": listing["metadata"]["resourceVersion"]}
                await self._watch(path, query | since | {"allowWatchBookmarks": "1"}, known, changed, removed)
            except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
                _log.warning("Listing %s again: %s", path, error)
            await asyncio.sleep(_RETRY_S)

    async def _watch(
        self,
        path: str,
        query: dict[str, str],
        known: set[str],
        changed: Callable[[Json], None],
        removed: Callable[[str], None],
    ) -> None:
        async with self._session.get(path, params=query, raise_for_status=True) as response:
            async for line in response.content:
                match msgspec.json.decode(line):
                    case {"type": "ADDED" | "MODIFIED", "object": item}:
                        known.add(item["metadata"]["uid"])
                        changed(item)
                    case {"type": "DELETED", "object": item}:
                        known.discard(item["metadata"]["uid"])
                        removed(item["metadata"]["uid"])
                    case {"type": "ERROR"}:
                        return

    async def set_status(self, pod: Json, status: Json) -> None:
        # A strategic merge keeps the conditions that others have set. The UID spares a namesake.
        patch = {"metadata": {"uid": pod["metadata"]["uid"]}, "status": status}
        await self._write("PATCH", f"{_path(pod)}/status", patch, "application/strategic-merge-patch+json")

    async def remove(self, pod: Json) -> None:
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": pod["metadata"]["uid"]}}
        await self._write("DELETE", _path(pod), options, "application/json")

    async def _write(self, method: str, path: str, body: Json, content_type: str) -> None:
        """Tries until it works. The caller is cancelled if the pod goes meanwhile."""
        data, headers = msgspec.json.encode(body), {"Content-Type": content_type}
        while True:
            try:
                async with self._writers, self._session.request(method, path, data=data, headers=headers) as reply:
                    answer = await reply.text()
                if reply.ok or reply.status == HTTPStatus.NOT_FOUND:
                    return
                _log.warning("%s %s: %s", method, path, answer)
            except (aiohttp.ClientError, TimeoutError) as error:
                _log.warning("%s %s: %s", method, path, error)
            await asyncio.sleep(_RETRY_S)


def _path(pod: Json) -> str:
    return f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods/{pod['metadata']['name']}"
