"""The loop that tells admission what Kueue does. It runs while the informers and the Sync stream are healthy."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import closing

from moorage.model.admission import ObservationKind, Problem, SyncRequest
from moorage.model.value import replace
from moorage.v1 import admission_pb2_grpc
from moorage_k8s import metrics
from moorage_k8s.client.debounce import Debouncer
from moorage_k8s.client.metadata import now_ms
from moorage_k8s.core.model.unmanaged import with_unmanaged
from moorage_k8s.reconciler.decisions import WatchClient
from moorage_k8s.reconciler.sync import SyncClient
from moorage_k8s.reconciler.workqueue import RateLimiter
from moorage_k8s.shadow.records import SOURCE, Record
from moorage_k8s.shadow.runs import AttemptTracker
from moorage_k8s.shadow.view import View

log = logging.getLogger(__name__)

# Kueue marks the victims of one preemption side by side, and they are compared as a whole.
_VICTIMS_MS = 1_000


class ShadowReconciler:
    def __init__(self, view: View, admission: "admission_pb2_grpc.AdmissionAsyncStub") -> None:
        self._view, self._cluster, self._changes = view, view.cluster, view.cluster.changes
        self._watch = WatchClient(admission, lambda *_: None, SOURCE)
        self._sync = SyncClient(admission, SOURCE)
        self._rate_limiter = RateLimiter(self._changes.key)
        self._trackers: dict[str, AttemptTracker] = {}

    async def run(self) -> None:
        with closing(self._sync), closing(self._rate_limiter):
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._sync.listen())
                # Its first answer comes once admission has taken in all that an earlier stream left with it.
                await self._sync.flush(SyncRequest())
                following = tasks.create_task(self._watch.follow())
                await self._watch.caught_up.wait()
                following.cancel()
                await self._catch_up()
                with metrics.SYNCED.track_inprogress():
                    await self._keep_up()

    async def _catch_up(self) -> None:
        cluster, changes = self._cluster, self._changes
        changes.config, changes.nodes = set(cluster.config), set(cluster.nodes)
        self._view.warnings.changed = True
        self._report(list(self._view.records), catching_up=True)
        self._watch.workloads.clear()
        self._log(await self._sync.complete(cluster.past_usage.values()))
        changes.any.set()

    async def _keep_up(self) -> None:
        view, changes, debouncer = self._view, self._changes, Debouncer()
        while True:
            await changes.any.wait()
            if view.preempted:
                await asyncio.sleep((view.preempted_at_ms + _VICTIMS_MS - now_ms()) / 1000)
            changes.any.clear()
            keys, changes.keys = changes.keys, {}
            # Every admission that came before a preemption bears on what it is compared with.
            self._report(map(view.resolve, (*keys, *(view.admitted_first if view.preempted else ()))))
            ignored = [SyncRequest(ignored=view.warnings.take())] if view.warnings.changed else []
            self._log(await self._sync.flush(*ignored))
            await debouncer.pause()

    def _report(self, uids: Iterable[str], *, catching_up: bool = False) -> None:
        view = self._view
        records = [view.records[uid] for uid in dict.fromkeys(uids) if uid in view.records]
        for record in records:
            uid, known = record.subject.uid, self._watch.workloads.get(record.subject.uid)
            if not record.spec or (known and known.status.state.finished):
                self._forget_if_over(record, ended=True)
                continue
            if uid not in self._trackers:
                self._trackers[uid] = AttemptTracker(known, record)
            self._sync.workload(record.spec)
        records = [each for each in records if each.subject.uid in self._trackers]
        if view.preempted:
            self._progress([each for each in records if each.subject.uid in view.admitted_first], at_once=True)
            self._report_victims()
        for record in records:
            self._end(record)
        self._progress([each for each in records if each.subject.uid in self._trackers], at_once=catching_up)
        self._sync_fleet()

    def _report_victims(self) -> None:
        view = self._view
        for uid, eviction in sorted(view.preempted.items(), key=lambda each: each[1].by):
            if run := self._trackers.get(uid):
                self._sync.send(replace(run.observation(ObservationKind.EVICTED, eviction.message), by=eviction.by))
        view.preempted, view.preempted_at_ms = {}, 0

    def _end(self, record: Record) -> None:
        for observation in self._trackers[record.subject.uid].endings(record, self._view.pods_of(record)):
            self._sync.send(observation)
            self._forget_if_over(record, ended=not observation.attempt)

    def _forget_if_over(self, record: Record, *, ended: bool) -> None:
        if ended and (record.outcome or record.deleted):
            self._trackers.pop(record.subject.uid, None)
            self._sync.forget(record.subject.uid)
            self._view.forget(record.subject.uid)

    def _progress(self, records: list[Record], *, at_once: bool) -> None:
        for record in sorted(records, key=lambda each: each.admitted_at_ms):
            uid, run = record.subject.uid, self._trackers[record.subject.uid]
            for observation in run.progress(record, self._view.pods_of(record), now_ms(), at_once=at_once):
                self._sync.send(observation)
            self._rate_limiter.reconciled(uid, 0, run.requeue_at_ms)
            if not run.requeue_at_ms:
                self._view.admitted_first.discard(uid)

    def _sync_fleet(self) -> None:
        cluster, changes = self._cluster, self._changes
        for ref in changes.config:
            self._sync.config.unsent[ref] = cluster.config.get(ref)
        for name in changes.nodes:
            node = cluster.nodes.get(name)
            others = (pod for pod in cluster.pods.on(name) if not self._view.is_followed(pod))
            self._sync.nodes.set(name, node and with_unmanaged(node, others, {}))
        changes.config, changes.nodes = set(), set()

    @staticmethod
    def _log(problems: list[Problem]) -> None:
        for each in problems:
            log.warning("Admission left out %s: %s", each.subject, ": ".join(filter(None, (each.field, each.message))))
