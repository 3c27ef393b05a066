"""One spell of telling admission what Kueue does. It lasts while both are in full view."""

import asyncio
import logging
from collections.abc import Iterable

from moorage.model.admission import ObservationKind, Problem, SyncRequest
from moorage.model.value import replace
from moorage.v1 import admission_pb2_grpc
from moorage_k8s import metrics
from moorage_k8s.cache.cluster import now_ms
from moorage_k8s.client.debounce import Gathering
from moorage_k8s.core.model.unmanaged import with_unmanaged
from moorage_k8s.reconciler.decisions import Decisions
from moorage_k8s.reconciler.sync import Mirror
from moorage_k8s.reconciler.workqueue import Pacing
from moorage_k8s.shadow.records import SOURCE, Record
from moorage_k8s.shadow.runs import Run
from moorage_k8s.shadow.view import View

log = logging.getLogger(__name__)

# Kueue marks the victims of one preemption side by side, and they are compared as a whole.
_VICTIMS_MS = 1_000


class ShadowSession:
    def __init__(self, view: View, admission: "admission_pb2_grpc.AdmissionAsyncStub") -> None:
        self._view, self._cluster, self._changes = view, view.cluster, view.cluster.changes
        self._decisions = Decisions(admission, lambda *_: None, SOURCE)
        self._mirror = Mirror(admission, SOURCE)
        self._pacing = Pacing(self._changes.key)
        self._runs: dict[str, Run] = {}

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._mirror.listen())
                # Its first answer comes once admission has taken in all that an earlier stream left with it.
                await self._mirror.flush(SyncRequest())
                following = tasks.create_task(self._decisions.follow())
                await self._decisions.caught_up.wait()
                following.cancel()
                await self._catch_up()
                metrics.SYNCED.set(1)
                await self._keep_up()
        finally:
            metrics.SYNCED.set(0)
            self._mirror.close()
            self._pacing.close()

    async def _catch_up(self) -> None:
        cluster, changes = self._cluster, self._changes
        changes.config, changes.nodes = set(cluster.config), set(cluster.nodes)
        self._view.remarks.changed = True
        self._tell(list(self._view.records), catching_up=True)
        self._decisions.workloads.clear()
        self._log(await self._mirror.complete(cluster.past_usage.values()))
        changes.any.set()

    async def _keep_up(self) -> None:
        view, changes, gathering = self._view, self._changes, Gathering()
        while True:
            await changes.any.wait()
            if view.preempted:
                await asyncio.sleep((view.preempted_at_ms + _VICTIMS_MS - now_ms()) / 1000)
            changes.any.clear()
            keys, changes.keys = changes.keys, {}
            # Every admission that came before a preemption bears on what it is compared with.
            self._tell(map(view.resolve, (*keys, *(view.admitted_first if view.preempted else ()))))
            ignored = [SyncRequest(ignored=view.remarks.take())] if view.remarks.changed else []
            self._log(await self._mirror.flush(*ignored))
            await gathering.rest()

    def _tell(self, uids: Iterable[str], *, catching_up: bool = False) -> None:
        view = self._view
        records = [view.records[uid] for uid in dict.fromkeys(uids) if uid in view.records]
        for record in records:
            uid, known = record.subject.uid, self._decisions.workloads.get(record.subject.uid)
            if not record.spec or (known and known.status.state.finished):
                self._forget_if_over(record, ended=True)
                continue
            if uid not in self._runs:
                self._runs[uid] = Run(known, record)
            self._mirror.workload(record.spec)
        records = [each for each in records if each.subject.uid in self._runs]
        if view.preempted:
            self._progress([each for each in records if each.subject.uid in view.admitted_first], at_once=True)
            self._tell_of_victims()
        for record in records:
            self._end(record)
        self._progress([each for each in records if each.subject.uid in self._runs], at_once=catching_up)
        self._mirror_fleet()

    def _tell_of_victims(self) -> None:
        view = self._view
        for uid, eviction in sorted(view.preempted.items(), key=lambda each: each[1].by):
            if run := self._runs.get(uid):
                self._mirror.pass_on(replace(run.news(ObservationKind.EVICTED, eviction.message), by=eviction.by))
        view.preempted, view.preempted_at_ms = {}, 0

    def _end(self, record: Record) -> None:
        for news in self._runs[record.subject.uid].endings(record, self._view.pods_of(record)):
            self._mirror.pass_on(news)
            self._forget_if_over(record, ended=not news.attempt)

    def _forget_if_over(self, record: Record, *, ended: bool) -> None:
        if ended and (record.outcome or record.deleted):
            self._runs.pop(record.subject.uid, None)
            self._mirror.forget(record.subject.uid)
            self._view.forget(record.subject.uid)

    def _progress(self, records: list[Record], *, at_once: bool) -> None:
        for record in sorted(records, key=lambda each: each.admitted_at_ms):
            uid, run = record.subject.uid, self._runs[record.subject.uid]
            for news in run.progress(record, self._view.pods_of(record), now_ms(), at_once=at_once):
                self._mirror.pass_on(news)
            self._pacing.looked_at(uid, 0, run.again_at_ms)
            if not run.again_at_ms:
                self._view.admitted_first.discard(uid)

    def _mirror_fleet(self) -> None:
        cluster, changes = self._cluster, self._changes
        for ref in changes.config:
            self._mirror.config(ref, cluster.config.get(ref))
        for name in changes.nodes:
            node = cluster.nodes.get(name)
            others = (pod for pod in cluster.pods.on(name) if not self._view.is_followed(pod))
            self._mirror.node(name, node and with_unmanaged(node, others, {}))
        changes.config, changes.nodes = set(), set()

    @staticmethod
    def _log(problems: list[Problem]) -> None:
        for each in problems:
            log.warning("Admission left out %s: %s", each.subject, ": ".join(filter(None, (each.field, each.message))))
