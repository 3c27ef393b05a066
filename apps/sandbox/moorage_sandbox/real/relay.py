"""Carries connections from a socket on the machine's loopback to the API server in the private network."""

import asyncio
import socket
from contextlib import closing, suppress

_CHUNK_BYTES = 1 << 16


async def relay(listener: socket.socket, host: str, port: int) -> None:
    """A socket stays in the network where it was made, so the listener is the only way in, and there is none out."""

    async def serve(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        with closing(to_client), suppress(OSError):
            from_server, to_server = await asyncio.open_connection(host, port)
            await asyncio.gather(_copy(from_client, to_server), _copy(from_server, to_client))

    server = await asyncio.start_server(serve, sock=listener, backlog=socket.SOMAXCONN)
    await server.serve_forever()


async def _copy(source: asyncio.StreamReader, destination: asyncio.StreamWriter) -> None:
    with closing(destination), suppress(OSError):
        while chunk := await source.read(_CHUNK_BYTES):
            destination.write(chunk)
            await destination.drain()
