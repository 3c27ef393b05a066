"""Watches the management cluster, the hub and the members, and looks at each Job that any of them has news of."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path

import grpc

from moorage.model.errors import Reason
from moorage.model.federation import COPIED
from moorage.rpc.channels import channel
from moorage.rpc.statuses import error_of
from moorage.rpc.tls import Tls
from moorage.v1 import admission_pb2_grpc
from moorage_k8s.client.api import Api, ApiError, connect
from moorage_k8s.client.events import Events
from moorage_k8s.client.informer import Freshness, Watcher
from moorage_k8s.client.leader_election import lead
from moorage_k8s.client.metadata import Json
from moorage_k8s.multicluster.copies import origin_of
from moorage_k8s.multicluster.job_cache import Shelf
from moorage_k8s.multicluster.reconcile import JOBS, Desk, Errand, Site
from moorage_k8s.reconciler.decisions import Decisions
from moorage_k8s.reconciler.restart import report_end, until_it_ends

log = logging.getLogger(__name__)

LEASE = "moorage-hub"
_TELLING = "pass a change on to the hub"
_RETRY_S = 1
# Errands that wait for one slow member must leave room for the others.
_AT_ONCE_PER_MEMBER = 16
_FIRST_LIST_S = 5


def _as_job(item: Json) -> str:
    return str(item["metadata"]["uid"]) if item["spec"].get("managedBy") == COPIED else ""


def _as_copy(item: Json) -> str:
    origin = origin_of(item)
    return origin.uid if origin and not _as_job(item) else ""


class _Round:
    """Lasts while the management cluster and the hub are both in full view."""

    def __init__(self, desk: Desk, changed: asyncio.Queue[str]) -> None:
        self._desk, self._changed = desk, changed
        self._decisions = Decisions(
            desk.hub, lambda _, workload: changed.put_nowait(workload.spec.uid), COPIED, ranks=False
        )
        self._errands: dict[str, Errand] = {}
        # The errands that are under way, and whether there has been news for each since it began.
        self._busy: dict[str, bool] = {}
        self._alarms: dict[str, asyncio.TimerHandle] = {}
        self._turns = defaultdict[str, asyncio.Semaphore](partial(asyncio.Semaphore, _AT_ONCE_PER_MEMBER))

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._decisions.follow())
                await self._decisions.caught_up.wait()
                for site in (self._desk.home, *self._desk.members.values()):
                    group.create_task(self._look_again_whenever_fresh(site))
                while True:
                    uid = await self._changed.get()
                    if uid not in self._busy:
                        group.create_task(self._attend_to(uid))
                    self._busy[uid] = True
        finally:
            for alarm in self._alarms.values():
                alarm.cancel()

    async def _look_again_whenever_fresh(self, site: Site) -> None:
        while True:
            await site.freshness.fresh.wait()
            for uid in {*site.shelf.jobs, *self._errands}:
                self._changed.put_nowait(uid)
            await site.freshness.stale.wait()

    async def _attend_to(self, uid: str) -> None:
        errand, workloads = self._errands.setdefault(uid, Errand(self._desk, uid)), self._decisions.workloads
        again_s: float | None = None
        while self._busy[uid]:
            async with self._turns[workloads[uid].status.cluster if uid in workloads else ""]:
                self._busy[uid] = False
                again_s = await self._look(uid, errand)
        del self._busy[uid]
        if alarm := self._alarms.pop(uid, None):
            alarm.cancel()
        if again_s is not None:
            self._alarms[uid] = asyncio.get_running_loop().call_later(again_s, self._changed.put_nowait, uid)
        elif not self._desk.home.shelf.of(uid) and (uid not in workloads or workloads[uid].status.state.finished):
            del self._errands[uid]
            workloads.pop(uid, None)

    async def _look(self, uid: str, errand: Errand) -> float | None:
        try:
            return await errand.look(self._decisions.workloads.get(uid))
        except ApiError as error:
            # The call has reported those that are about more than this Job.
            if not (error.passing or error.lacks_a_right):
                log.warning("A write for the hub's Job %s failed, and will be tried again: %s", uid, error)
        except grpc.RpcError as failure:
            if (refusal := error_of(failure)).reason != Reason.NOT_FOUND:
                self._desk.home.api.failures.failed(_TELLING, f"Job {uid}: {refusal}", (_TELLING, refusal.reason))
                return max(_RETRY_S, refusal.retry_after_ms / 1000)
            self._decisions.workloads.pop(uid, None)
        except Exception:
            # One Job that trips a reader must not stop all the others.
            log.exception("Left the hub's Job %s as it is", uid)
            return None
        return _RETRY_S


class Courier:
    def __init__(self, kubeconfig: Path | None, hub: str, members: Mapping[str, Path], tls: Tls | None = None) -> None:
        self._kubeconfig, self._hub, self._members, self._tls = kubeconfig, hub, members, tls
        self._home: Api | None = None

    @property
    def ready(self) -> bool:
        """Whether no call to the management cluster or the hub keeps failing. A member may be away."""
        return self._home is not None and not self._home.failures.lasting

    async def run(self) -> None:
        """Works until cancelled, through any outage of an API server or of the hub."""
        async with AsyncExitStack() as stack:
            home = await stack.enter_async_context(connect(self._kubeconfig))
            members = {name: await stack.enter_async_context(connect(file)) for name, file in self._members.items()}
            hub = admission_pb2_grpc.AdmissionStub(await stack.enter_async_context(channel(self._hub, self._tls)))
            self._home = home
            await lead(home, partial(self._work, home, members, hub), lease=LEASE)

    async def _work(self, api: Api, apis: Mapping[str, Api], hub: "admission_pb2_grpc.AdmissionAsyncStub") -> None:
        changed: asyncio.Queue[str] = asyncio.Queue()
        home = Site(api, Shelf(_as_job, changed.put_nowait), Freshness())
        members = {name: Site(each, Shelf(_as_copy, changed.put_nowait), Freshness()) for name, each in apis.items()}
        desk = Desk(home, members, hub, Events(api))
        async with asyncio.TaskGroup() as group:
            group.create_task(desk.events.run())
            for site in (home, *members.values()):
                group.create_task(Watcher(site.api, JOBS, site.shelf, site.freshness).run())
            with suppress(TimeoutError):
                async with asyncio.timeout(_FIRST_LIST_S):
                    await asyncio.gather(*(each.freshness.fresh.wait() for each in members.values()))
            while True:
                await home.freshness.fresh.wait()
                cause = await until_it_ends(_Round(desk, changed).run(), home.freshness)
                report_end(api, cause, f"keep in step with the hub at {self._hub}", home.freshness)
                await asyncio.sleep(_RETRY_S)
                # The next round looks at every Job in any case.
                while not changed.empty():
                    changed.get_nowait()
