"""Lets one of several adapters work at a time, by a Lease."""

import asyncio
import logging
import socket
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from http import HTTPStatus
from uuid import uuid4

from moorage_k8s import metrics
from moorage_k8s.client.api import LEASES, NO_ANSWER, Api, ApiError
from moorage_k8s.client.metadata import Json
from moorage_k8s.client.tasks import run_until

log = logging.getLogger(__name__)

LEASE = "moorage-adapter"
# The holder from `moorage uninstall` until the next install.
UNINSTALLED = "uninstalled"
TAKEOVER_S = 7
# Fractions of the takeover time. A leader gives up early enough for its writes in flight to land before another's.
_GIVE_UP, _RENEW, _POLL = 0.7, 0.2, 0.05
_RELEASE_S = 2
_CLAIMING = "read or renew the Lease"


class _Candidate:
    def __init__(self, api: Api, takeover_s: int, lease: str) -> None:
        self._api, self._takeover_s, self._lease = api, takeover_s, lease
        self._name = f"{socket.gethostname()}_{uuid4().hex[:8]}"
        self._path = LEASES.path(api.namespace, lease)
        # Clocks differ, so a lease's age counts from when this process first saw its present version.
        self._seen_version, self._seen_at = "", 0.0
        self._warned = False
        self._held_until = 0.0

    async def win(self) -> None:
        while True:
            with self._reporting():
                async with asyncio.timeout(self._takeover_s * _GIVE_UP):
                    if await self._claim():
                        return
            await asyncio.sleep(self._takeover_s * _POLL)

    async def hold(self) -> None:
        """Returns once the lease is another's, or might soon be."""
        while (left_s := self._held_until - time.monotonic()) > 0:
            with self._reporting():
                async with asyncio.timeout(left_s):
                    await asyncio.sleep(min(self._takeover_s * _RENEW, left_s / 2))
                    if not await self._claim():
                        return

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            self._api.report(_CLAIMING, ApiError(NO_ANSWER, "a call for the Lease timed out."))
        except ApiError as error:
            # In a conflict, another adapter was first.
            if error.status != HTTPStatus.CONFLICT:
                self._api.report(_CLAIMING, error)
        else:
            self._api.failures.succeeded(_CLAIMING)

    async def release(self) -> None:
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_RELEASE_S):
                lease = await self._api.get(self._path)
                if lease["spec"].get("holderIdentity") == self._name:
                    await self._api.call("PUT", self._path, lease | {"spec": lease["spec"] | {"holderIdentity": ""}})

    async def _claim(self) -> bool:
        began = time.monotonic()
        try:
            if not await self._write():
                self._api.stands_by = True
                return False
            self._api.has_lease = True
        except ApiError as error:
            # An API server that is starting may refuse for a moment, while the lease that was seen still has a holder.
            if self._seen_version or error.status not in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
                raise
            if not self._warned:
                log.warning("Leading without the Lease %s, so run only one adapter: %s", self._path, error)
            self._warned = True
        self._api.stands_by = False
        self._held_until = self._api.may_write_until = began + self._takeover_s * _GIVE_UP
        return True

    async def _write(self) -> bool:
        if not (lease := await self._api.find(self._path)):
            new = {"metadata": {"name": self._lease}, "spec": self._spec({})}
            self._see(await self._api.post(LEASES.path(self._api.namespace), new))
            return True
        spec = lease.get("spec", {})
        if spec.get("holderIdentity") == UNINSTALLED and lease["metadata"]["resourceVersion"] != self._seen_version:
            log.warning("Moorage was uninstalled from this cluster. This adapter stands by until `moorage install`.")
        self._see(lease)
        expired = time.monotonic() - self._seen_at >= spec.get("leaseDurationSeconds", self._takeover_s)
        if spec.get("holderIdentity") not in (None, "", self._name) and not expired:
            return False
        self._see(await self._api.call("PUT", self._path, lease | {"spec": self._spec(spec)}))
        return True

    def _see(self, lease: Json) -> None:
        if (version := lease["metadata"]["resourceVersion"]) != self._seen_version:
            self._seen_version, self._seen_at = version, time.monotonic()

    def _spec(self, old: Json) -> Json:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = old | {"holderIdentity": self._name, "leaseDurationSeconds": self._takeover_s, "renewTime": now}
        if old.get("holderIdentity") != self._name:
            spec |= {"acquireTime": now, "leaseTransitions": old.get("leaseTransitions", -1) + 1}
        return spec


async def lead(api: Api, work: Callable[[], Awaitable[None]], takeover_s: int = TAKEOVER_S, lease: str = LEASE) -> None:
    """Runs the work anew each time that this process wins the lease, until the work ends or this is cancelled."""
    candidate = _Candidate(api, takeover_s, lease)
    try:
        while True:
            await candidate.win()
            log.info("This adapter leads.")
            with metrics.LEADER.track_inprogress():
                if await run_until(work(), candidate.hold()):
                    return
            log.warning("This adapter could not renew its lease, and stands by.")
    finally:
        await candidate.release()
