"""Reads the state, history and intervals back, in messages that fit gRPC's default size."""

from collections.abc import AsyncIterator, Sequence
from operator import attrgetter
from typing import Annotated

import asyncpg
from msgspec import Meta

from moorage import paging
from moorage.v1 import ledger_pb2 as pb
from moorage_ledger import objects
from moorage_ledger.keys import key_of
from moorage_ledger.usage import GROUPS

_Int32 = Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)]
_Sequence = Annotated[int, Meta(ge=0, le=2**63 - 1)]
# A field's tag and length.
_FRAMING_BYTES = 8
# One index look-up per kind, where DISTINCT would read every row.
_STORED_KINDS = """
WITH RECURSIVE kinds (kind) AS (
    SELECT min(kind) FROM objects
    UNION ALL
    SELECT (SELECT min(kind) FROM objects WHERE kind > kinds.kind) FROM kinds WHERE kind IS NOT NULL
)
SELECT kind FROM kinds WHERE kind IS NOT NULL
"""


async def load(connection: asyncpg.Connection) -> AsyncIterator[pb.Record]:
    """The caller holds a transaction with one snapshot. An object that is larger than a chunk goes alone."""
    stored = {kind for (kind,) in await connection.fetch(_STORED_KINDS)}
    for kind in stored:
        objects.check_known(kind)
    for kind in (each for each in objects.KINDS if each in stored):
        bodies: list[bytes] = []
        weight = 0
        async for (body,) in connection.cursor(
            "SELECT body FROM objects WHERE kind = $1 ORDER BY key", kind, prefetch=1_000
        ):
            if bodies and weight + len(body) > paging.MAX_PAGE_BYTES:
                yield objects.record_of(kind, bodies)
                bodies, weight = [], 0
            bodies.append(body)
            weight += len(body) + _FRAMING_BYTES
        yield objects.record_of(kind, bodies)


async def _page(
    connection: asyncpg.Connection, table: str, order: str, after: Sequence[object], uid: str, asked: int
) -> tuple[list[asyncpg.Record], bool]:
    """Rows of a body and then the `order` columns, and whether more follow. Postgres sends no body past the page."""
    size = paging.page_size(asked)
    arguments = [*after, *([key_of(uid)] if uid else [])]
    position = ", ".join(f"${number + 1}" for number in range(len(after)))
    matches = f"({order}) > ({position})" + (f" AND uid = ${len(arguments)}" if uid else "")
    query = f"""
        SELECT
            CASE WHEN sum(length(body)) OVER (ORDER BY {order}) - length(body) <= {paging.MAX_PAGE_BYTES} THEN body END,
            {order}
        FROM (SELECT {order}, body FROM {table} WHERE {matches} ORDER BY {order} LIMIT {size + 1}) AS candidates
        ORDER BY {order}
    """
    rows = await connection.fetch(query, *arguments)
    page = [row for row in rows[:size] if row[0] is not None]
    return page, len(page) < len(rows)


async def history(connection: asyncpg.Connection, request: pb.ListHistoryRequest) -> pb.ListHistoryResponse:
    after = paging.position_in(request.page_token, tuple[_Sequence]) if request.page_token else (0,)
    rows, more = await _page(connection, "history", "sequence", after, request.uid, request.page_size)
    response = pb.ListHistoryResponse(next_page_token=paging.token_for(rows[-1][1:]) if more else "")
    for body, sequence in rows:
        entry = response.entries.add()
        entry.MergeFromString(body)
        entry.sequence = sequence
    return response


async def intervals(connection: asyncpg.Connection, request: pb.ListIntervalsRequest) -> pb.ListIntervalsResponse:
    token = request.page_token
    after = paging.position_in(token, tuple[bytes, _Int32, _Int32]) if token else (b"", -(2**31), -(2**31))
    rows, more = await _page(connection, "intervals", "uid, attempt, part", after, request.uid, request.page_size)
    response = pb.ListIntervalsResponse(next_page_token=paging.token_for(rows[-1][1:]) if more else "")
    for row in rows:
        response.intervals.add().MergeFromString(row[0])
    return response


def usage_page(groups: list[pb.Usage], request: pb.GetUsageRequest) -> pb.GetUsageResponse:
    if not (request.page_size or request.page_token):
        return pb.GetUsageResponse(usage=groups)
    name_of = attrgetter(*GROUPS)
    if request.page_token:
        after = paging.position_in(request.page_token, tuple[str, str, str])
        groups = [each for each in groups if name_of(each) > after]
    paged = paging.page_of(groups, paging.page_size(request.page_size), lambda each: each)
    page, last = paged
    return pb.GetUsageResponse(usage=page, next_page_token=paging.token_for(name_of(last)) if last else "")
