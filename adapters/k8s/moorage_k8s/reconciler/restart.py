"""Runs work that needs a current view of a cluster and a stream from admission, and says why it ended."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any

import grpc

from moorage.model.errors import MoorageError, Reason
from moorage.rpc.statuses import error_of
from moorage_k8s.client.api import Api, ApiError
from moorage_k8s.client.informer import Freshness

_RETRY_S = 0.5
# Long enough for an adapter that is being replaced to be shut down, where no lease says which of the two leads.
_SUPERSEDED_S = 30


def syncing_with(admission: str) -> str:
    """The name of the operation, for `Failures`."""
    return f"keep in step with admission at {admission}"


async def run_with_restarts(
    reconciler: Callable[[], Coroutine[Any, Any, None]], api: Api, freshness: Freshness, admission: str
) -> None:
    """Raises only if admission will never take this kind of adapter."""
    while True:
        await freshness.fresh.wait()
        if time.monotonic() > api.may_write_until:
            # A new Sync stream would end that of the adapter that may lead by now.
            await asyncio.sleep(_RETRY_S)
            continue
        cause = await run_until_stale(reconciler(), freshness)
        if cause.field == "shadow":
            raise cause
        report_end(api, cause, syncing_with(admission), freshness)
        disputed = cause.reason == Reason.SUPERSEDED and not api.has_lease
        await asyncio.sleep(_SUPERSEDED_S if disputed else _RETRY_S)


def report_end(api: Api, cause: MoorageError, operation: str, freshness: Freshness) -> None:
    """A watch that has failed reports that itself."""
    if freshness.fresh.is_set():
        api.failures.failed(operation, str(cause), (operation, cause.reason))


async def run_until_stale(reconciler: Coroutine[Any, Any, None], freshness: Freshness) -> MoorageError:
    cause = MoorageError(Reason.UNAVAILABLE, "the view of the cluster is out of date.")
    # Not a TaskGroup, which drops a cancellation that comes together with a failure. The adapter would never stop.
    work, stale = asyncio.create_task(reconciler), asyncio.create_task(freshness.stale.wait())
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
