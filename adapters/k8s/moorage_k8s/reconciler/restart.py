"""Runs work that needs a current view of a cluster and a stream from admission, and says why it ended."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

import grpc

from moorage.model.errors import MoorageError, Reason
from moorage.rpc.statuses import error_of
from moorage_k8s.client.api import Api, ApiError, Resource
from moorage_k8s.client.informer import Freshness, Informer, RawStore
from moorage_k8s.client.tasks import run_until

Work = Coroutine[Any, Any, None]

_RETRY_S = 0.5
# Long enough for an adapter that is being replaced to be shut down, where no lease says which of the two leads.
_SUPERSEDED_S = 30


def syncing_with(admission: str) -> str:
    """The name of the operation, for `Failures`."""
    return f"keep in step with admission at {admission}"


async def follow_cluster(api: Api, stores: Mapping[Resource, RawStore], freshness: Freshness, *work: Work) -> None:
    """Keeps the stores current beside the work. A MoorageError ends it all, and is raised by itself."""
    try:
        async with asyncio.TaskGroup() as group:
            for each in (*(Informer(api, *pair, freshness).run() for pair in stores.items()), *work):
                group.create_task(each)
    except* MoorageError as refusals:
        raise refusals.exceptions[0] from None


async def run_with_restarts(reconciler: Callable[[], Work], api: Api, freshness: Freshness, operation: str) -> None:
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
        # A watch that has failed reports that itself.
        if freshness.fresh.is_set():
            api.failures.failed(operation, str(cause), (operation, cause.reason))
        disputed = cause.reason == Reason.SUPERSEDED and not api.has_lease
        await asyncio.sleep(_SUPERSEDED_S if disputed else _RETRY_S)


async def run_until_stale(reconciler: Work, freshness: Freshness) -> MoorageError:
    cause = MoorageError(Reason.UNAVAILABLE, "the view of the cluster is out of date.")
    try:
        await run_until(reconciler, freshness.stale.wait())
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
