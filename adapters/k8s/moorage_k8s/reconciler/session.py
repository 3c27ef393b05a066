"""One spell of keeping a cluster and admission in step. It lasts while both are in full view."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from typing import Any
from uuid import uuid4

from moorage.manifests.labels import unused_labels
from moorage.model.admission import Observation, ObservationKind, Problem
from moorage.model.errors import Reason
from moorage.model.fleet import Node
from moorage.model.workload import Workload, WorkloadState, WorkloadStatus
from moorage.v1 import admission_pb2_grpc
from moorage_k8s import metrics
from moorage_k8s.cache import warning_events
from moorage_k8s.cache.cluster import Cluster, now_ms
from moorage_k8s.client.api import Api, ApiError
from moorage_k8s.client.debounce import Gathering
from moorage_k8s.core.model.job_objects import Owner
from moorage_k8s.core.model.objects import Notice, Pod, Subject
from moorage_k8s.core.model.related_objects import find, full_names
from moorage_k8s.core.model.unmanaged import counted_on, with_unmanaged
from moorage_k8s.core.reconcile import owner_events
from moorage_k8s.core.reconcile.actions import Adopt, ClaimParts
from moorage_k8s.core.reconcile.found_attempts import found
from moorage_k8s.core.reconcile.inheriting import adoption, with_unclaimed_pods
from moorage_k8s.core.reconcile.inputs import Situation
from moorage_k8s.core.reconcile.steps import next_step
from moorage_k8s.core.reconcile.stopping import spared
from moorage_k8s.core.workloads import constraints, resource_quotas
from moorage_k8s.core.workloads.owner_index import Roster
from moorage_k8s.core.workloads.specs import spec_to_send
from moorage_k8s.reconciler.binder import BindRefused, Overtaken
from moorage_k8s.reconciler.context import Chore
from moorage_k8s.reconciler.decisions import Decisions
from moorage_k8s.reconciler.sync import Mirror
from moorage_k8s.reconciler.workqueue import Pacing
from moorage_k8s.reconciler.writes import EvictionRefused, Writer

log = logging.getLogger(__name__)

_RETRY_S = 1
# Each member of a group is told, up to so many.
_MOST_TOLD = 16


class Session:
    def __init__(
        self,
        api: Api,
        cluster: Cluster,
        writer: Writer,
        admission: "admission_pb2_grpc.AdmissionAsyncStub",
        chores: Sequence[Chore] = (),
    ) -> None:
        self.api, self.admission = api, admission
        self._cluster, self._changes, self._writer, self._chores = cluster, cluster.changes, writer, chores
        self._decisions = Decisions(admission, self._decided)
        self._roster = Roster(cluster.parts, cluster.around, self.workloads, lambda: str(uuid4()))
        self._mirror = Mirror(admission)
        self._pacing = Pacing(cluster.changes.key)
        self._tasks = asyncio.TaskGroup()
        self._listeners: list[Callable[[Workload], None]] = []
        # Workloads with a write under way. Each is looked at again when its write is done.
        self._busy: set[str] = set()
        # Those whose pods have been given seats, until admission shows that it knows.
        self._adopting: set[str] = set()
        self._claimed_at_ms: dict[str, int] = {}

    async def run(self) -> None:
        try:
            async with self._tasks:
                self._tasks.create_task(self._decisions.follow())
                self._tasks.create_task(self._mirror.listen())
                self._tasks.create_task(warning_events.follow(self.api, self._cluster))
                await self._decisions.caught_up.wait()
                await self._catch_up()
                metrics.SYNCED.set(1)
                for chore in self._chores:
                    self._tasks.create_task(chore(self))
                await self._keep_up()
        finally:
            metrics.SYNCED.set(0)
            self._mirror.close()
            self._pacing.close()

    async def _catch_up(self) -> None:
        cluster, changes = self._cluster, self._changes
        for uid in filter(self._writer.in_doubt, list(self.workloads)):
            await self._writer.settle(uid)
        # Before admission decides anything, so that it gives nobody the quota of work that runs.
        homes = dict.fromkeys(pod.home for pod in cluster.pods.by_uid.values() if pod.inherited and pod.home)
        homes |= {key: None for key, part in cluster.parts.by_key.items() if part.unclaimed}
        situations = (self._situation(uid, catching_up=True) for uid in dict.fromkeys(map(self._roster.resolve, homes)))
        await self._writer.adopt_all([each for each in map(adoption, situations) if each])
        changes.config, changes.nodes = set(cluster.config), set(cluster.nodes)
        changes.budgets = set(full_names(cluster.around.budgets))
        changes.resource_quotas = set(full_names(cluster.around.resource_quotas))
        self._mirror_fleet()
        # Admission must know that a node is gone before it hears of the ranks that were lost there.
        holders = (each.status for each in self.workloads.values() if each.status.state.holds_nodes)
        held = {name for status in holders for each in status.assignments for name in each.nodes}
        self._mirror.nodes_gone(held - cluster.nodes.keys() - {""})
        for uid in dict.fromkeys((*map(self._roster.resolve, cluster.parts.by_key), *self.workloads)):
            self._reconcile(uid, catching_up=True)
            changes.key(uid)
        self._mirror_fleet()
        self._tell_of(await self._mirror.complete(cluster.past_usage.values()))
        # What admission has just been told may have ended the attempts that are known here.
        await self._decisions.reach(self._mirror.revision)

    async def _keep_up(self) -> None:
        changes, gathering = self._changes, Gathering()
        while True:
            await changes.any.wait()
            self._cluster.note_concerned()
            changes.any.clear()
            self._mirror_fleet()
            keys, changes.keys = changes.keys, {}
            for uid in dict.fromkeys(map(self._roster.resolve, keys)):
                if uid not in self._busy and self._pacing.is_due(uid):
                    began_s = time.thread_time()
                    again_at_ms = self._reconcile(uid)
                    self._pacing.looked_at(uid, time.thread_time() - began_s, again_at_ms)
            # A workload's anti-affinity marks nodes, and admission must hear of both together.
            self._mirror_fleet()
            self._tell_of(await self._mirror.flush())
            await gathering.rest()

    def _mirror_fleet(self) -> None:
        cluster, changes = self._cluster, self._changes
        cluster.note_neighbours()
        for ref in changes.config:
            self._mirror.config(ref, cluster.config.get(ref))
        for name in changes.nodes:
            node = cluster.nodes.get(name)
            self._mirror.node(name, node and self._as_occupied(node))
        for name in changes.budgets:
            budget = find(cluster.around.budgets, *name.split("/"))
            self._mirror.budget(name, budget.allowed if budget else None)
        for namespace, name in (each.split("/") for each in changes.resource_quotas):
            quota = resource_quotas.for_admission(
                namespace, name, find(cluster.around.resource_quotas, namespace, name)
            )
            self._mirror.namespace_quota(resource_quotas.name_of(namespace, name), quota)
        changes.config, changes.nodes, changes.budgets, changes.resource_quotas = set(), set(), set(), set()

    def _as_occupied(self, node: Node) -> Node:
        around, pods = self._cluster.around, self._cluster.pods.on(node.name)
        node = with_unmanaged(node, pods, self.workloads)
        if around.neighbours.by_token or around.limited_drivers:
            return constraints.with_neighbours(node, around, counted_on(node, pods, self.workloads))
        return node

    def _situation(self, uid: str, catching_up: bool = False) -> Situation:
        workload, owner, pods = self.workloads.get(uid), self._roster.owner(uid), self._cluster.pods
        now = Situation(
            workload=workload,
            owner=owner,
            pods=pods.of(self._roster.homes(uid, owner)),
            nodes=self._cluster.nodes,
            around=self._cluster.around,
            released=self._mirror.released(uid, workload.status.attempt if workload else 0),
            catching_up=catching_up,
            vacated_at_ms=pods.vacated_at_ms.get(uid, 0),
            at_ms=now_ms(),
            adopting=uid in self._adopting,
            pods_on=pods.expected_on,
            claimed_at_ms=self._claimed_at_ms.get(uid, 0),
        )
        return with_unclaimed_pods(now)

    def _reconcile(self, uid: str, *, catching_up: bool = False) -> int:
        """Returns when to look again, even if nothing changes."""
        try:
            return self._look_at(uid, catching_up)
        except Exception:
            # One workload that trips the adapter must not stop all the others.
            log.exception("Left workload %s as it is", uid)
            if catching_up and (known := self.workloads.get(uid)) and not known.status.state.finished:
                # Or else admission would take it to have left the cluster.
                self._mirror.workload(known.status.next_spec or known.spec)
            return 0

    def _look_at(self, uid: str, catching_up: bool) -> int:
        if self._writer.in_doubt(uid):
            self._begin(uid, 0, self._writer.settle(uid))
            return 0
        now = self._situation(uid, catching_up)
        self._declare_terms(uid, now)
        step, status = next_step(now), now.status
        if isinstance(step.action, Adopt):
            self._adopting.add(uid)
        elif now.adopting and not found(now):
            self._adopting.discard(uid)
        if spec := spec_to_send(now, step.misfit):
            self._mirror.workload(spec)
            self._tell_of_unused_labels(now.owner, spec.labels)
        for observation in step.observations:
            self._mirror.observe(observation)
            if observation.kind is ObservationKind.POD_REJECTED:
                self._tell(now.owner, "rejection", Notice("PodRejected", observation.message, warning=True))
        self._tell(now.owner, "obstacle", step.notice or (now.owner.notice if now.owner else None))
        for subject in now.owner.surplus if now.owner else ():
            self._cluster.events.post(subject, "wait", owner_events.SURPLUS)
        if self._tidy(uid, now):
            return 0
        doomed = status.state is WorkloadState.ADMITTED and self._mirror.called_broken(uid, status.attempt)
        ended = status.state.holds_nodes and self._mirror.called_ended(uid)
        if step.action and not (catching_up or doomed or ended):
            if isinstance(step.action, ClaimParts):
                self._claimed_at_ms[uid] = now.at_ms
            self._begin(uid, status.attempt, self._writer.carry_out(step.action, partial(self._stands, uid, status)))
        for key in self._roster.free_extras(uid):
            self._changes.key(key)
        return step.again_at_ms

    def _declare_terms(self, uid: str, now: Situation) -> None:
        if now.gone or now.status.state.finished:
            now.around.neighbours.forget(uid)
        else:
            now.around.neighbours.declare(uid, constraints.terms_of(now))

    def _tell_of_unused_labels(self, owner: Owner | None, labels: Mapping[str, str]) -> None:
        if labels:
            used = frozenset().union(*self._cluster.route_labels.values())
            self._tell(owner, "labels", owner_events.unused_labels(unused_labels(labels, used)))

    def _stands(self, uid: str, planned: WorkloadStatus) -> bool:
        """Whether the attempt goes on, on the nodes that it had when a write was planned."""
        status = self.workloads[uid].status if uid in self.workloads else WorkloadStatus()
        goes_on = status.state in (WorkloadState.ADMITTED, WorkloadState.RUNNING)
        return goes_on and (status.attempt, status.repairs) == (planned.attempt, planned.repairs)

    def _tidy(self, uid: str, now: Situation) -> bool:
        """Forgets what is no longer needed, and says whether that was everything."""
        unknown = now.workload is None and not self._mirror.has_sent(uid)
        over = now.gone and (unknown or now.status.state.finished)
        for part in self._roster.needless(uid, over=over):
            self._cluster.forget(part)
        if over:
            self._decisions.workloads.pop(uid, None)
            self._cluster.pods.vacated_at_ms.pop(uid, None)
            self._claimed_at_ms.pop(uid, None)
            self._mirror.forget(uid)
            self._roster.forget(uid)
        return over

    def _begin(self, uid: str, attempt: int, write: Coroutine[Any, Any, None]) -> None:
        self._busy.add(uid)
        task = self._tasks.create_task(self._write(uid, attempt, write))
        # A task that is cancelled before it starts never awaits its write.
        task.add_done_callback(lambda _: write.close())

    async def _write(self, uid: str, attempt: int, write: Coroutine[Any, Any, None]) -> None:
        try:
            await write
        except Overtaken:
            pass
        except BindRefused as refusal:
            self.notify(uid, "write", Notice("BindRefused", str(refusal), warning=True))
            await self._report([Observation(uid, attempt, ObservationKind.BROKEN, message=str(refusal)[:300])])
        except EvictionRefused as refusal:
            self.notify(uid, "write", owner_events.blocked(str(refusal)))
            await self._report(spared(self._situation(uid), str(refusal)[:300]))
        except ApiError as error:
            log.debug("A write for workload %s failed, and will be planned again: %s", uid, error)
            if not error.passing:
                self.notify(uid, "write", Notice("WriteRefused", str(error), warning=True))
            await asyncio.sleep(max(error.retry_after_s, _RETRY_S))
        self._busy.discard(uid)
        self._changes.key(uid)

    async def _report(self, refusals: Sequence[Observation]) -> None:
        for each in refusals:
            self._mirror.observe(each)
        self._changes.any.set()
        await asyncio.sleep(_RETRY_S)

    def _decided(self, before: Workload | None, after: Workload) -> None:
        uid, old, new = after.spec.uid, (before or Workload()).status, after.status
        for key in (uid, *self._roster.hear(after)):
            self._changes.key(key)
        self._mirror.heard(uid)
        if (old.state, old.attempt, old.assignments) != (new.state, new.attempt, new.assignments):
            self._pacing.hurry(uid)
        reshaped = before is not None and before.spec.pod_sets != after.spec.pod_sets
        if reshaped or (old.state.holds_nodes, old.attempt, old.assignments) != (
            new.state.holds_nodes,
            new.attempt,
            new.assignments,
        ):
            self._changes.nodes |= {pod.node for pod in self._cluster.pods.of([uid]) if pod.occupies}
        owner = self._roster.owner(uid)
        self._tell(owner, "wait", owner_events.wait_notice(new))
        self._tell(owner, "idle", owner_events.idle_notice(new))
        if notice := owner_events.leave_notice(new):
            self._tell(owner, "notice", notice)
        if self._decisions.caught_up.is_set() and (notice := owner_events.move_notice(old, new)):
            self._tell(owner, notice.reason, notice)
        for listener in self._listeners:
            listener(after)

    def _tell(self, owner: Owner | None, topic: str, notice: Notice | None) -> None:
        for part in owner.parts[:_MOST_TOLD] if owner else ():
            # A pod that has been deleted may linger.
            if not part.deleted or (notice and notice.warning):
                self._cluster.events.post(part.subject, topic, notice)

    def _tell_of(self, problems: list[Problem]) -> None:
        while self._mirror.quarantined:
            name, why = self._mirror.quarantined.popitem()
            if node := self._cluster.subjects.get(name):
                self._cluster.events.post(node, "health", Notice("Quarantined", why, warning=True))
        # An observation may be about a workload that admission has just forgotten.
        problems = [each for each in problems if each.reason != Reason.NOT_FOUND]
        if not problems:
            return
        subjects = {
            key if isinstance(key, str) else key.name: subject for key, subject in self._cluster.subjects.items()
        }
        for problem in problems:
            notice = owner_events.invalid(": ".join(filter(None, (problem.field, problem.message))))
            log.warning("Admission left out %s: %s", problem.subject, notice.message)
            self.notify(problem.subject, "admission", notice)
            if problem.subject not in self.workloads:
                self._mirror.refused(problem.subject)
            if subject := subjects.get(problem.subject):
                self._cluster.events.post(subject, "admission", notice)

    # What follows is the Desk that chores work at.

    @property
    def workloads(self) -> Mapping[str, Workload]:
        return self._decisions.workloads

    def pods_of(self, uid: str) -> Sequence[Pod]:
        return self._situation(uid).pods

    def subject_of(self, uid: str) -> Subject | None:
        owner = self._roster.owner(uid)
        return owner.parts[0].subject if owner and owner.parts else None

    def observe(self, news: Observation) -> None:
        self._mirror.pass_on(news)
        self._changes.any.set()

    def notify(self, uid: str, topic: str, notice: Notice | None) -> None:
        self._tell(self._roster.owner(uid), topic, notice)

    def on_decision(self, callback: Callable[[Workload], None]) -> None:
        self._listeners.append(callback)
