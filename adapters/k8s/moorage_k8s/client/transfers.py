"""Runs libcurl's transfers on the event loop. While many are under way, their sockets are read in rounds."""

import asyncio
import selectors

import pycurl

_KEPT_CONNECTIONS = 128
# Waking for each packet costs more than reading it does.
_ROUND_S = 0.04
# Rounds begin when so many calls are under way, and go on for a while, as such calls come in waves.
_MANY, _WAVE_S = 8, 0.5
_INTEREST = {
    pycurl.POLL_IN: selectors.EVENT_READ,
    pycurl.POLL_OUT: selectors.EVENT_WRITE,
    pycurl.POLL_INOUT: selectors.EVENT_READ | selectors.EVENT_WRITE,
}


class NoAnswer(Exception):
    """The request may have reached the server, or not."""


class Transfers:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._sockets = selectors.DefaultSelector()
        self._futures: dict[pycurl.Curl, asyncio.Future[None]] = {}
        self._timer: asyncio.Handle | None = None
        self._next_round: asyncio.Handle | None = None
        self._busy_until = 0.0
        # Those that are soon over, unlike a watch.
        self._calls: set[pycurl.Curl] = set()
        self._multi = pycurl.CurlMulti()
        self._multi.setopt(pycurl.M_MAXCONNECTS, _KEPT_CONNECTIONS)
        self._multi.setopt(pycurl.M_SOCKETFUNCTION, self._follow_socket)
        self._multi.setopt(pycurl.M_TIMERFUNCTION, self._set_timer)
        self._listen()

    def add(self, handle: pycurl.Curl, lasting: bool) -> "asyncio.Future[None]":
        if not lasting:
            self._calls.add(handle)
        future = self._futures[handle] = self._loop.create_future()
        self._multi.add_handle(handle)
        return future

    def abandon(self, handle: pycurl.Curl) -> None:
        if handle in self._futures:
            self._remove(handle).cancel()

    def _remove(self, handle: pycurl.Curl) -> "asyncio.Future[None]":
        self._calls.discard(handle)
        self._multi.remove_handle(handle)
        return self._futures.pop(handle)

    def close(self) -> None:
        for handle in list(self._futures):
            self.abandon(handle)
        self._multi.close()
        for pending in filter(None, (self._timer, self._next_round)):
            pending.cancel()
        self._loop.remove_reader(self._sockets.fileno())
        self._sockets.close()

    def _follow_socket(self, what: int, socket: int, *_: object) -> None:
        known = socket in self._sockets.get_map()
        if interest := _INTEREST.get(what):
            (self._sockets.modify if known else self._sockets.register)(socket, interest)
        elif known:
            self._sockets.unregister(socket)

    def _set_timer(self, after_ms: int) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(after_ms / 1000, self._time_out) if after_ms >= 0 else None

    def _time_out(self) -> None:
        self._multi.socket_action(pycurl.SOCKET_TIMEOUT, 0)
        self._settle()

    def _listen(self) -> None:
        self._next_round = None
        self._loop.add_reader(self._sockets.fileno(), self._round)

    def _round(self) -> None:
        for key, _ in self._sockets.select(0):
            self._multi.socket_action(key.fd, 0)
        self._settle()
        if len(self._calls) >= _MANY:
            self._busy_until = self._loop.time() + _WAVE_S
        if self._loop.time() < self._busy_until:
            if not self._next_round:
                self._loop.remove_reader(self._sockets.fileno())
            self._next_round = self._loop.call_later(_ROUND_S, self._round)
        elif self._next_round:
            self._listen()

    def _settle(self) -> None:
        _, done, failed = self._multi.info_read()
        for handle in done:
            if not (future := self._remove(handle)).cancelled():
                future.set_result(None)
        for handle, _, why in failed:
            if not (future := self._remove(handle)).cancelled():
                future.set_exception(NoAnswer(why))
