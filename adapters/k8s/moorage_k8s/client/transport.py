"""HTTP through libcurl, whose calls cost a third of the CPU of a client written in Python."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import pycurl

from moorage_k8s.client.transfers import Transfers

_CONNECT_S = 5
_OPTIONS = {
    # A stream of its own for each call costs the API server less, and no call waits behind a watch.
    pycurl.HTTP_VERSION: pycurl.CURL_HTTP_VERSION_1_1,
    pycurl.CONNECTTIMEOUT: _CONNECT_S,
    pycurl.NOSIGNAL: True,
    pycurl.PROTOCOLS: pycurl.PROTO_HTTP | pycurl.PROTO_HTTPS,
    # The credentials say which, if any.
    pycurl.PROXY: "",
}


class Request(NamedTuple):
    method: str
    url: str
    headers: list[str]
    body: bytes | None
    limit_s: float
    # libcurl's, by which it reaches the server and proves who calls.
    options: Mapping[int, Any]
    lasting: bool = False


class Transfer(NamedTuple):
    handle: pycurl.Curl
    over: "asyncio.Future[None]"

    @property
    def status(self) -> int:
        """0 until the answer's headers have come."""
        return int(self.handle.getinfo(pycurl.RESPONSE_CODE))

    @property
    def retry_after_s(self) -> int:
        return int(self.handle.getinfo(pycurl.RETRY_AFTER))


class Transport:
    def __init__(self) -> None:
        # Those that the idle handles were made with.
        self._options: Mapping[int, Any] = {}
        self._transfers = Transfers()
        self._idle: list[pycurl.Curl] = []

    async def aclose(self) -> None:
        self._transfers.close()

    @contextmanager
    def sending(self, request: Request, take: Callable[[bytes], None]) -> Iterator[Transfer]:
        """`take` gets the body of the answer as it comes. The request ends with the block, at the latest."""
        if request.options != self._options:
            self._options, self._idle = request.options, []
        handle = self._idle.pop() if self._idle else self._new_handle()
        if request.body is None:
            handle.setopt(pycurl.HTTPGET, True)
        else:
            handle.setopt(pycurl.POSTFIELDS, request.body)
        handle.setopt(pycurl.CUSTOMREQUEST, request.method)
        handle.setopt(pycurl.URL, request.url)
        handle.setopt(pycurl.HTTPHEADER, request.headers)
        handle.setopt(pycurl.TIMEOUT_MS, round(request.limit_s * 1000))
        handle.setopt(pycurl.WRITEFUNCTION, take)
        over = self._transfers.add(handle, request.lasting)
        try:
            yield Transfer(handle, over)
        finally:
            self._transfers.abandon(handle)
            # Looking at a failure keeps asyncio from logging it.
            if not (over.cancelled() or over.exception()) and request.options == self._options:
                self._idle.append(handle)

    def _new_handle(self) -> pycurl.Curl:
        handle = pycurl.Curl()
        for option, value in {**_OPTIONS, **self._options}.items():
            handle.setopt(option, value)
        return handle
