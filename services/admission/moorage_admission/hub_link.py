"""Serves a hub: answers each request of its stream, nudges it when workloads change, and reads history for it."""

import asyncio
from collections.abc import AsyncIterator

from moorage.model.federation import FederateRequest
from moorage.rpc.statuses import as_moorage_errors
from moorage.rpc.wire import decode, encode
from moorage.v1 import federation_pb2 as pb
from moorage.v1 import ledger_pb2
from moorage_admission.engine import Engine

# Changes that come within this time of an answer share one nudge.
_DEBOUNCE_S = 0.05
_PAGE, _READ_S = 1_000, 30


async def _wait_for_change(engine: Engine, revision: int) -> None:
    await asyncio.sleep(_DEBOUNCE_S)
    await engine.read_cache.wait_past(revision)


async def federate(engine: Engine, requests: AsyncIterator[pb.FederateRequest]) -> AsyncIterator[pb.FederateResponse]:
    request = await anext(requests, None)
    while request is not None:
        response = await engine.federate(decode(request, FederateRequest))
        revision = engine.read_cache.revision
        yield encode(response, pb.FederateResponse)
        reading = asyncio.ensure_future(anext(requests, None))
        change = asyncio.create_task(_wait_for_change(engine, revision))
        try:
            await asyncio.wait((reading, change), return_when=asyncio.FIRST_COMPLETED)
            if not reading.done():
                yield pb.FederateResponse(nudge=True)
            request = await reading
        finally:
            reading.cancel()
            change.cancel()


async def read_history(engine: Engine, request: pb.RecountRequest) -> pb.RecountResponse:
    asked = ledger_pb2.ListHistoryRequest(page_size=_PAGE, after_sequence=request.after_sequence, with_intervals=True)
    with as_moorage_errors():
        page = await engine.ledger.ListHistory(asked, timeout=_READ_S)
    more = bool(page.next_page_token)
    return pb.RecountResponse(entries=page.entries, intervals=page.intervals, sequence=page.sequence, more=more)
