"""One spell of keeping a cluster and admission in step. It lasts while both are in full view."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from typing import Any

from moorage.model.admission import Observation, ObservationKind, Problem
from moorage.model.errors import Reason
from moorage.model.workload import Workload, WorkloadState
from moorage.v1 import admission_pb2_grpc
from moorage_k8s import metrics
from moorage_k8s.api import ApiError
from moorage_k8s.cluster import Cluster, now_ms
from moorage_k8s.core.notices import Notice, invalid, leave_notice, move_notice, wait_notice
from moorage_k8s.core.specs import spec_to_send
from moorage_k8s.core.steps import Situation, next_step
from moorage_k8s.core.unmanaged import with_unmanaged
from moorage_k8s.decisions import Decisions
from moorage_k8s.mirror import Mirror
from moorage_k8s.writes import BindRefused, Writer

log = logging.getLogger(__name__)

_RETRY_S = 1
# A pass rereads each changed gang whole. Resting in proportion lets a large gang's changes gather.
_REST_PER_WORK = 3


class Session:
    def __init__(self, cluster: Cluster, writer: Writer, admission: "admission_pb2_grpc.AdmissionAsyncStub") -> None:
        self._cluster = cluster
        self._changes = cluster.changes
        self._writer = writer
        self._decisions = Decisions(admission, self._decided)
        self._mirror = Mirror(admission)
        self._tasks = asyncio.TaskGroup()
        # Workloads with a write under way. Each is looked at again when its write is done.
        self._busy: set[str] = set()
        self._alarms: dict[str, asyncio.TimerHandle] = {}

    async def run(self) -> None:
        try:
            async with self._tasks:
                self._tasks.create_task(self._decisions.follow())
                self._tasks.create_task(self._mirror.listen())
                await self._decisions.caught_up.wait()
                await self._catch_up()
                metrics.SYNCED.set(1)
                await self._keep_up()
        finally:
            metrics.SYNCED.set(0)
            self._mirror.close()
            for alarm in self._alarms.values():
                alarm.cancel()

    async def _catch_up(self) -> None:
        everything = dict.fromkeys((*self._cluster.owners, *self._decisions.workloads))
        for uid in everything:
            if self._writer.in_doubt(uid):
                await self._writer.settle(uid)
        self._changes.config = set(self._cluster.config)
        self._changes.nodes = set(self._cluster.nodes)
        self._mirror_fleet()
        for uid in everything:
            self._reconcile(uid, catching_up=True)
            self._changes.workload(uid)
        self._tell_of(await self._mirror.flush(complete=True))

    async def _keep_up(self) -> None:
        while True:
            await self._changes.any.wait()
            self._changes.any.clear()
            began = time.perf_counter()
            self._mirror_fleet()
            changed, self._changes.workloads = self._changes.workloads, {}
            for uid in changed:
                if uid not in self._busy:
                    self._reconcile(uid)
            rest_until = time.perf_counter() + (time.perf_counter() - began) * _REST_PER_WORK
            self._tell_of(await self._mirror.flush())
            await asyncio.sleep(rest_until - time.perf_counter())

    def _mirror_fleet(self) -> None:
        cluster, workloads = self._cluster, self._decisions.workloads
        for ref in self._changes.config:
            self._mirror.config(ref, cluster.config.get(ref))
        for name in self._changes.nodes:
            node = cluster.nodes.get(name)
            self._mirror.node(name, node and with_unmanaged(node, cluster.pods.on(name), workloads))
        if any(name not in cluster.nodes for name in self._changes.nodes):
            self._changes.workloads |= {uid: None for uid, w in workloads.items() if w.status.state.holds_nodes}
        self._changes.config, self._changes.nodes = set(), set()

    def _reconcile(self, uid: str, *, catching_up: bool = False) -> None:
        if self._writer.in_doubt(uid):
            self._begin(uid, 0, self._writer.settle(uid))
            return
        workload, owner = self._decisions.workloads.get(uid), self._cluster.owners.get(uid)
        attempt = workload.status.attempt if workload else 0
        situation = Situation(
            workload=workload,
            owner=owner,
            pods=self._cluster.pods.of(uid),
            nodes=self._cluster.nodes,
            released=self._mirror.released(uid, attempt),
            catching_up=catching_up,
            vacated_at_ms=self._cluster.pods.vacated_at_ms.get(uid, 0),
            at_ms=now_ms(),
        )
        if spec := spec_to_send(situation):
            self._mirror.workload(spec)
        step = next_step(situation)
        self._look_again(uid, step.again_at_ms)
        for observation in step.observations:
            self._mirror.observe(observation)
        if situation.gone and (workload is None or workload.status.state.finished):
            self._forget(uid)
            return
        doomed = situation.status.state is WorkloadState.ADMITTED and self._mirror.called_broken(uid, attempt)
        if owner and step.action and not (catching_up or doomed):
            self._begin(uid, attempt, self._writer.carry_out(owner, step.action))

    def _look_again(self, uid: str, at_ms: int) -> None:
        if alarm := self._alarms.pop(uid, None):
            alarm.cancel()
        if at_ms:
            delay_s = (at_ms - now_ms()) / 1000
            self._alarms[uid] = asyncio.get_running_loop().call_later(delay_s, self._changes.workload, uid)

    def _forget(self, uid: str) -> None:
        self._decisions.workloads.pop(uid, None)
        self._mirror.forget(uid)
        self._cluster.forget(uid)

    def _begin(self, uid: str, attempt: int, write: Coroutine[Any, Any, None]) -> None:
        self._busy.add(uid)
        task = self._tasks.create_task(self._write(uid, attempt, write))
        # A task that is cancelled before it starts never awaits its write.
        task.add_done_callback(lambda _: write.close())

    async def _write(self, uid: str, attempt: int, write: Coroutine[Any, Any, None]) -> None:
        try:
            await write
        except BindRefused as refusal:
            self._notify(uid, "write", Notice("BindRefused", str(refusal), warning=True))
            self._mirror.observe(Observation(uid, attempt, ObservationKind.BROKEN, message=str(refusal)[:300]))
            await asyncio.sleep(_RETRY_S)
        except ApiError as error:
            log.warning("A write for workload %s failed, and will be planned again: %s", uid, error)
            if not error.passing:
                self._notify(uid, "write", Notice("WriteRefused", str(error), warning=True))
            await asyncio.sleep(max(error.retry_after_s, _RETRY_S))
        self._busy.discard(uid)
        self._changes.workload(uid)

    def _decided(self, before: Workload | None, after: Workload) -> None:
        uid, old, new = after.spec.uid, (before or Workload()).status, after.status
        self._changes.workload(uid)
        if (old.state.holds_nodes, old.attempt) != (new.state.holds_nodes, new.attempt):
            self._changes.nodes |= {pod.node for pod in self._cluster.pods.of(uid) if pod.occupies}
        self._notify(uid, "wait", wait_notice(new))
        if notice := leave_notice(new):
            self._notify(uid, "notice", notice)
        if self._decisions.caught_up.is_set() and (notice := move_notice(old, new)):
            self._notify(uid, notice.reason, notice)

    def _notify(self, uid: str, topic: str, notice: Notice | None) -> None:
        if (owner := self._cluster.owners.get(uid)) and not owner.deleted:
            self._cluster.events.post(owner.subject, topic, notice)

    def _tell_of(self, problems: list[Problem]) -> None:
        # An observation may be about a workload that admission has just forgotten.
        problems = [each for each in problems if each.reason != Reason.NOT_FOUND]
        if not problems:
            return
        subjects = {
            key if isinstance(key, str) else key.name: subject for key, subject in self._cluster.subjects.items()
        }
        for problem in problems:
            notice = invalid(": ".join(filter(None, (problem.field, problem.message))))
            log.warning("Admission left out %s: %s", problem.subject, notice.message)
            self._notify(problem.subject, "admission", notice)
            if subject := subjects.get(problem.subject):
                self._cluster.events.post(subject, "admission", notice)
