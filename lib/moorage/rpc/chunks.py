"""Sends a streamed response of any size in messages that fit gRPC's default limit."""

from collections.abc import AsyncIterable, AsyncIterator, Iterator
from typing import TypeVar

from moorage.v1.ledger_pb2 import LoadResponse
from moorage.v1.placement_pb2 import ProposeResponse

M = TypeVar("M", LoadResponse, ProposeResponse)

PART_BYTES = 3 << 20


def split(response: M) -> Iterator[M]:
    if response.ByteSize() <= PART_BYTES:
        yield response
        return
    whole = response.SerializeToString()
    for start in range(0, len(whole), PART_BYTES):
        yield type(response)(part=whole[start : start + PART_BYTES], more=start + PART_BYTES < len(whole))


async def joined(messages: AsyncIterable[M]) -> AsyncIterator[M]:
    parts: list[bytes] = []
    async for message in messages:
        if not message.part:
            yield message
            continue
        parts.append(message.part)
        if not message.more:
            whole, parts = b"".join(parts), []
            yield type(message).FromString(whole)
