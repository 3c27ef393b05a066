"""A gRPC channel that presents its service's latest certificate. gRPC's own keeps the one that it was opened with."""

from collections.abc import Callable, Sequence
from functools import cache, partialmethod
from typing import Any, Self

import grpc

from moorage.rpc.tls import Certificates, Tls


class RenewingChannel:
    """After a renewal, new calls go over a new channel. The earlier one stays open for the streams that it has."""

    def __init__(self, target: str, tls: Tls, options: Sequence[tuple[str, Any]]) -> None:
        self._target, self._tls, self._options = target, tls, options
        self._opened_with: Certificates | None = None
        self._channels: list[grpc.aio.Channel] = []

    def _current(self) -> grpc.aio.Channel:
        if (certificates := self._tls.current()) is not self._opened_with:
            self._opened_with = certificates
            self._channels.append(grpc.aio.secure_channel(self._target, certificates.for_channel(), self._options))
        return self._channels[-1]

    def _method(self, shape: str, *args: object, **options: object) -> Callable[..., Any]:
        @cache
        def method_of(channel: grpc.aio.Channel) -> Any:
            return getattr(channel, shape)(*args, **options)

        return lambda *call, **call_options: method_of(self._current())(*call, **call_options)

    unary_unary = partialmethod(_method, "unary_unary")
    unary_stream = partialmethod(_method, "unary_stream")
    stream_unary = partialmethod(_method, "stream_unary")
    stream_stream = partialmethod(_method, "stream_stream")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._current(), name)

    async def close(self, grace: float | None = None) -> None:
        for each in self._channels:
            await each.close(grace)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
