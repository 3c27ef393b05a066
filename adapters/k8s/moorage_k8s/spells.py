"""Runs work that needs a current view of a cluster and a stream from admission, and says why it ended."""

import asyncio
from collections.abc import Coroutine
from typing import Any

import grpc

from moorage.model.errors import MoorageError, Reason
from moorage.statuses import error_of
from moorage_k8s.api import ApiError
from moorage_k8s.watches import Freshness


async def until_it_ends(session: Coroutine[Any, Any, None], freshness: Freshness) -> MoorageError:
    cause = MoorageError(Reason.UNAVAILABLE, "the view of the cluster is out of date.")
    # Not a TaskGroup, which drops a cancellation that comes together with a failure. The adapter would never stop.
    work, stale = asyncio.create_task(session), asyncio.create_task(freshness.stale.wait())
    try:
        await asyncio.wait((work, stale), return_when=asyncio.FIRST_COMPLETED)
    finally:
        work.cancel()
        stale.cancel()
        await asyncio.gather(work, stale, return_exceptions=True)
    try:
        if not work.cancelled():
            work.result()
    # A write to a call that has already ended raises InvalidStateError.
    except* (grpc.RpcError, MoorageError, ApiError, TimeoutError, asyncio.InvalidStateError) as failures:
        cause = _first_cause(failures)
    return cause


def _first_cause(failure: BaseException) -> MoorageError:
    match failure:
        case BaseExceptionGroup():
            return _first_cause(failure.exceptions[0])
        case grpc.RpcError():
            return error_of(failure)
        case MoorageError():
            return failure
    return MoorageError(Reason.UNAVAILABLE, str(failure) or "admission did not answer in time.")
