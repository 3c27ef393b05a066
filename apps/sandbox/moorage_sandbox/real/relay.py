"""Carries TCP connections to servers in the private network."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial

Address = tuple[str, int]
_CHUNK_BYTES = 1 << 16


async def relay(listener: socket.socket, host: str, port: int) -> None:
    """A socket stays in the network where it was made, so the listener is the only way in, and there is none out."""

    async def find_server() -> Address:
        return host, port

    server = await asyncio.start_server(partial(carry, find_server), sock=listener, backlog=socket.SOMAXCONN)
    await server.serve_forever()


async def carry(
    find_server: Callable[[], Awaitable[Address]], from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter
) -> None:
    with closing(to_client), suppress(OSError):
        from_server, to_server = await asyncio.open_connection(*await find_server())
        await asyncio.gather(_copy(from_client, to_server), _copy(from_server, to_client))


async def _copy(source: asyncio.StreamReader, destination: asyncio.StreamWriter) -> None:
    with closing(destination), suppress(OSError):
        while chunk := await source.read(_CHUNK_BYTES):
            destination.write(chunk)
            await destination.drain()
