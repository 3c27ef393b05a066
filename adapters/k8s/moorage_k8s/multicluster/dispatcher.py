"""Watches the management cluster, the hub and the members, and reconciles each Job that changes in any of them."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AsyncExitStack, closing, suppress
from functools import partial
from pathlib import Path

import grpc

from moorage.model.errors import Reason
from moorage.model.federation import COPIED
from moorage.rpc.channels import channel
from moorage.rpc.statuses import error_of
from moorage.rpc.tls import Tls
from moorage.v1 import admission_pb2_grpc
from moorage_k8s.client.api import JOBS, Api, ApiError, connect
from moorage_k8s.client.events import Events
from moorage_k8s.client.informer import Freshness, Informer
from moorage_k8s.client.leader_election import lead
from moorage_k8s.client.metadata import Json
from moorage_k8s.multicluster.copies import origin_of
from moorage_k8s.multicluster.job_cache import JobCache
from moorage_k8s.multicluster.reconcile import DispatchContext, JobReconciler, WatchedCluster
from moorage_k8s.reconciler.decisions import WatchClient
from moorage_k8s.reconciler.restart import run_with_restarts
from moorage_k8s.reconciler.workqueue import Timers

log = logging.getLogger(__name__)

LEASE = "moorage-hub"
_TELLING = "pass a change on to the hub"
_RETRY_S = 1
# Reconciles that wait for one slow member must leave room for the others.
_AT_ONCE_PER_MEMBER = 16
_FIRST_LIST_S = 5


def _as_job(item: Json) -> str:
    return str(item["metadata"]["uid"]) if item["spec"].get("managedBy") == COPIED else ""


def _as_copy(item: Json) -> str:
    origin = origin_of(item)
    return origin.uid if origin and not _as_job(item) else ""


class _DispatchRun:
    """Runs while the management cluster's informer and the hub's stream are both healthy."""

    def __init__(self, context: DispatchContext, changed: asyncio.Queue[str]) -> None:
        self._context, self._changed = context, changed
        self._watch = WatchClient(
            context.hub, lambda _, workload: changed.put_nowait(workload.spec.uid), COPIED, ranks=False
        )
        self._reconcilers: dict[str, JobReconciler] = {}
        # The Jobs that are being reconciled, and whether each has changed again since that began.
        self._busy: dict[str, bool] = {}
        self._timers = Timers(changed.put_nowait)
        self._turns = defaultdict[str, asyncio.Semaphore](partial(asyncio.Semaphore, _AT_ONCE_PER_MEMBER))

    async def run(self) -> None:
        # Every Job is about to be reconciled in any case.
        while not self._changed.empty():
            self._changed.get_nowait()
        with closing(self._timers):
            async with asyncio.TaskGroup() as group:
                group.create_task(self._watch.follow())
                await self._watch.caught_up.wait()
                for watched in (self._context.management, *self._context.members.values()):
                    group.create_task(self._requeue_all_when_fresh(watched))
                while True:
                    uid = await self._changed.get()
                    if uid not in self._busy:
                        group.create_task(self._work_on(uid))
                    self._busy[uid] = True

    async def _requeue_all_when_fresh(self, watched: WatchedCluster) -> None:
        while True:
            await watched.freshness.fresh.wait()
            for uid in {*watched.cache.jobs, *self._reconcilers}:
                self._changed.put_nowait(uid)
            await watched.freshness.stale.wait()

    async def _work_on(self, uid: str) -> None:
        reconciler = self._reconcilers.setdefault(uid, JobReconciler(self._context, uid))
        workloads = self._watch.workloads
        requeue_s: float | None = None
        while self._busy[uid]:
            async with self._turns[workloads[uid].status.cluster if uid in workloads else ""]:
                self._busy[uid] = False
                requeue_s = await self._reconcile(uid, reconciler)
        del self._busy[uid]
        self._timers.wake_after(uid, requeue_s)
        is_over = uid not in workloads or workloads[uid].status.state.finished
        if requeue_s is None and is_over and not self._context.management.cache.of(uid):
            del self._reconcilers[uid]
            workloads.pop(uid, None)

    async def _reconcile(self, uid: str, reconciler: JobReconciler) -> float | None:
        try:
            return await reconciler.reconcile(self._watch.workloads.get(uid))
        except ApiError as error:
            # The call has reported those that are about more than this Job.
            if not (error.retryable or error.lacks_a_right):
                log.warning("A write for the hub's Job %s failed, and will be tried again: %s", uid, error)
        except grpc.RpcError as failure:
            if (refusal := error_of(failure)).reason != Reason.NOT_FOUND:
                failures = self._context.management.api.failures
                failures.failed(_TELLING, f"Job {uid}: {refusal}", (_TELLING, refusal.reason))
                return max(_RETRY_S, refusal.retry_after_ms / 1000)
            self._watch.workloads.pop(uid, None)
        except Exception:
            # One Job that trips a reader must not stop all the others.
            log.exception("Left the hub's Job %s as it is", uid)
            return None
        return _RETRY_S


class Dispatcher:
    def __init__(self, kubeconfig: Path | None, hub: str, members: Mapping[str, Path], tls: Tls | None = None) -> None:
        self._kubeconfig, self._hub, self._members, self._tls = kubeconfig, hub, members, tls
        self._management: Api | None = None

    @property
    def ready(self) -> bool:
        """Whether no call to the management cluster or the hub keeps failing. A member may be away."""
        return self._management is not None and not self._management.failures.lasting

    async def run(self) -> None:
        """Works until cancelled, through any outage of an API server or of the hub."""
        async with AsyncExitStack() as stack:
            management = await stack.enter_async_context(connect(self._kubeconfig))
            members = {name: await stack.enter_async_context(connect(file)) for name, file in self._members.items()}
            hub = admission_pb2_grpc.AdmissionStub(await stack.enter_async_context(channel(self._hub, self._tls)))
            self._management = management
            await lead(management, partial(self._work, management, members, hub), lease=LEASE)

    async def _work(self, api: Api, apis: Mapping[str, Api], hub: "admission_pb2_grpc.AdmissionAsyncStub") -> None:
        changed: asyncio.Queue[str] = asyncio.Queue()
        management = WatchedCluster(api, JobCache(_as_job, changed.put_nowait), Freshness())
        members = {
            name: WatchedCluster(each, JobCache(_as_copy, changed.put_nowait), Freshness())
            for name, each in apis.items()
        }
        context = DispatchContext(management, members, hub, Events(api))
        async with asyncio.TaskGroup() as group:
            group.create_task(context.events.run())
            for watched in (management, *members.values()):
                group.create_task(Informer(watched.api, JOBS, watched.cache, watched.freshness).run())
            with suppress(TimeoutError):
                async with asyncio.timeout(_FIRST_LIST_S):
                    await asyncio.gather(*(each.freshness.fresh.wait() for each in members.values()))
            operation = f"keep in step with the hub at {self._hub}"
            await run_with_restarts(lambda: _DispatchRun(context, changed).run(), api, management.freshness, operation)
