"""Makes up for two gaps in gRPC's asyncio calls."""

import asyncio
from collections.abc import AsyncIterable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc


def raise_if_cancelled() -> None:
    """A call that fails just as its task is cancelled raises only the failure, so a loop of retries would not end."""
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError


async def _write(call: Any, requests: AsyncIterable[object]) -> None:
    try:
        async for request in requests:
            await call.write(request)
        await call.done_writing()
    except (grpc.RpcError, asyncio.InvalidStateError):
        # The reader of the call gets the cause.
        return
    except Exception:
        call.cancel()


@contextmanager
def feeding(call: Any, requests: AsyncIterable[object]) -> Iterator[None]:
    """Writes the requests to a call. gRPC's own writer would wait for the next request even after the call failed."""
    writing = asyncio.create_task(_write(call, requests))
    call.add_done_callback(lambda _: writing.cancel())
    try:
        yield
    finally:
        writing.cancel()
        call.cancel()
