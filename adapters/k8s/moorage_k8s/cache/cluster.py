"""The adapter's copy of a cluster, and the dirty sets that say what in it has changed."""

import asyncio
import time
from collections.abc import Callable, Iterable
from functools import partial

from moorage.manifests.labels import labels_used_by
from moorage.manifests.pod_terms import PodTerm
from moorage.model.admission import PastUsage
from moorage.model.config import KINDS, ConfigObject, Namespace, ObjectRef, Route
from moorage.model.fleet import Node
from moorage.model.value import replace
from moorage_k8s.client.events import Events
from moorage_k8s.core.model import attachments
from moorage_k8s.core.model.indexes import unindex
from moorage_k8s.core.model.job_objects import JobObject
from moorage_k8s.core.model.neighbours import Neighbours
from moorage_k8s.core.model.objects import Pod, Subject
from moorage_k8s.core.model.related_objects import RelatedObjects
from moorage_k8s.core.reconcile.room import asks_for_more
from moorage_k8s.core.workloads import constraints
from moorage_k8s.core.workloads.owner_index import JobObjectIndex
from moorage_k8s.kinds.pod import with_pod_state

ObjectFilter = Callable[[JobObject], object]


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def has_not_started(obj: JobObject) -> bool:
    return not (obj.assignment or (obj.suspend_state and obj.suspend_state.attempt))


def may_wait_for_a_volume(obj: JobObject) -> bool:
    """Outside a Job, the claims are those of pods that exist already."""
    return has_not_started(obj) and (not obj.suspend_state or any(each.claims for each in obj.templates))


class Changes:
    """What must be reconciled, or sent to admission, again."""

    def __init__(self) -> None:
        self.any = asyncio.Event()
        # Job object keys and workload uids in the order of their changes, which for new ones is that of creation.
        self.keys: dict[str, None] = {}
        self.nodes: set[str] = set()
        self.config: set[ObjectRef] = set()
        self.budgets: set[str] = set()
        self.resource_quotas: set[str] = set()
        # A namespace, or "" for all, and a filter for the job objects that a change there may affect.
        self.concerns: set[tuple[str, ObjectFilter]] = set()

    def key(self, key: str) -> None:
        self.keys[key] = None
        self.any.set()

    def node(self, name: str) -> None:
        self.nodes.add(name)
        self.any.set()

    def config_object(self, ref: ObjectRef) -> None:
        self.config.add(ref)
        self.any.set()

    def budget(self, name: str) -> None:
        self.budgets.add(name)
        self.any.set()

    def resource_quota(self, name: str) -> None:
        self.resource_quotas.add(name)
        self.any.set()

    def concern(self, namespace: str, test: ObjectFilter) -> None:
        self.concerns.add((namespace, test))
        self.any.set()


class Cluster:
    def __init__(self, events: Events) -> None:
        self.events = events
        self.changes = Changes()
        self.nodes: dict[str, Node] = {}
        self.nodes_with_kubelet: set[str] = set()
        self.config: dict[ObjectRef, ConfigObject] = {}
        # Kueue's fair-sharing history, by queue.
        self.past_usage: dict[str, PastUsage] = {}
        self.related = RelatedObjects(neighbours=Neighbours(self.nodes))
        # By Route, the labels that it goes by.
        self.route_labels: dict[str, frozenset[str]] = {}
        self.objects = JobObjectIndex()
        self.pods = Pods(self)
        # Nodes and configuration, by the names that admission knows them by.
        self.subjects: dict[str | ObjectRef, Subject] = {}

    def put_object(self, new: JobObject) -> None:
        old = self.objects.by_key.get(new.key)
        # The answer to a write can be ahead of the watch.
        if new == old or (old and old.subject == new.subject and new.generation < old.generation):
            return
        if old and old.membership != new.membership:
            self._group_changed(old)
        self.objects.put(new)
        self.events.post(new.subject, "object", None if new.outcome else new.event)
        self.changes.key(new.key)

    def _group_changed(self, obj: JobObject) -> None:
        for member in self.objects.under(obj.membership.group) if obj.membership else ():
            self.changes.key(member.key)

    def retire(self, key: str) -> None:
        if obj := self.objects.by_key.get(key):
            self.put_object(replace(obj, deleted=True))

    def forget(self, obj: JobObject) -> None:
        self.objects.drop(obj.key)
        self.events.forget(obj.subject)

    def set_config(self, ref: ObjectRef, value: ConfigObject | None) -> None:
        if value is None:
            self.config.pop(ref, None)
        else:
            self.config[ref] = value
        self.changes.config_object(ref)
        if ref.kind == KINDS[Namespace]:
            self.related.neighbours.namespace_relabelled(ref.name, value.labels if isinstance(value, Namespace) else {})
        elif isinstance(value, Route):
            self.route_labels[ref.name] = labels_used_by(value)
        elif ref.kind == KINDS[Route]:
            self.route_labels.pop(ref.name, None)

    def mark_neighbours(self) -> None:
        """Marks as changed the nodes and job objects that the arrival or exit of other pods affects."""
        neighbours = self.related.neighbours
        self.changes.nodes |= neighbours.take_changed_nodes()
        if terms := frozenset(term for term in neighbours.new_terms if not term.soft):
            self.changes.concern("", partial(self._is_selected, terms))
        for namespace, name in neighbours.changed_claims:
            if attachments.is_for_one_pod(self.related, namespace, name):
                self.changes.concern(namespace, may_wait_for_a_volume)
        neighbours.new_terms.clear()
        neighbours.changed_claims.clear()

    def _is_selected(self, terms: frozenset[PodTerm], obj: JobObject) -> bool:
        subject, pod = obj.subject, self.pods.by_uid.get(obj.key)
        templates = (constraints.template_labels(subject.kind, subject.name, each) for each in obj.templates)
        selecting = partial(self.related.neighbours.terms_selecting, subject.namespace)
        return any(not terms.isdisjoint(selecting(labels)) for labels in ((pod.labels,) if pod else templates))

    def mark_affected(self) -> None:
        self.mark_neighbours()
        concerns, self.changes.concerns = self.changes.concerns, set()
        for namespace, test in concerns:
            for obj in self.objects.by_key.values():
                if namespace in ("", obj.subject.namespace) and not obj.ended and test(obj):
                    self.changes.key(obj.key)


class Pods:
    """Every pod that is on a node, is nominated for one or is queued, indexed by node and by key."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._changes = cluster, cluster.changes
        self.by_uid: dict[str, Pod] = {}
        self._by_key: dict[str, dict[str, Pod]] = {}
        self._by_node: dict[str, dict[str, Pod]] = {}
        # By node: the pods whose binds have been sent and not answered.
        self._assumed: dict[str, dict[str, Pod]] = {}
        # By workload.
        self.vacated_at_ms: dict[str, int] = {}

    def of(self, keys: Iterable[str]) -> list[Pod]:
        return [pod for key in keys if key in self._by_key for pod in self._by_key[key].values()]

    def on(self, node: str) -> Iterable[Pod]:
        return self._by_node.get(node, {}).values()

    def expected_on(self, node: str) -> Iterable[Pod]:
        """With those that are being bound there."""
        return (self._assumed[node] | self._by_node.get(node, {})).values() if node in self._assumed else self.on(node)

    def assume(self, pod: Pod, node: str) -> None:
        self._assumed.setdefault(node, {})[pod.uid] = pod
        self._cluster.related.neighbours.assume(pod, node)

    def stop_assuming(self, pod: Pod, node: str) -> None:
        unindex(self._assumed, node, pod.uid)
        self._cluster.related.neighbours.stop_assuming(pod.uid)

    def put(self, pod: Pod) -> None:
        old = self.by_uid.get(pod.uid)
        # The watch has yet to reach our own bind or eviction, which nothing can undo.
        if old and old.node and not pod.node:
            pod = replace(pod, node=old.node, assignment=old.assignment)
        if old and old.terminating and not pod.terminating:
            pod = replace(pod, terminating=True)
        bound = old if old and old.assignment else None
        if bound and (bound.grew or (bound.requests != pod.requests and asks_for_more(pod.needs, bound.needs))):
            pod = replace(pod, grew=True)
        if pod != old:
            # A bound pod keeps only its requests and ports. Dropping the rest needs no reconcile.
            same_size = old and old.node and old.requests == pod.requests
            quiet = bool(old and same_size and replace(old, needs=pod.needs, created_at_ms=0) == pod)
            self._swap(old, pod if pod.key or pod.counts_on else None, quiet=quiet)
        if pod.controller_key == pod.uid and (obj := self._cluster.objects.by_key.get(pod.uid)):
            self._cluster.put_object(with_pod_state(obj, pod))

    def drop(self, uid: str) -> None:
        self._swap(self.by_uid.get(uid), None)
        self._cluster.retire(uid)

    def assume_written(self, uid: str, **written: object) -> None:
        """Takes in a write ahead of the watch."""
        if old := self.by_uid.get(uid):
            self.put(replace(old, **written))

    def _swap(self, old: Pod | None, new: Pod | None, *, quiet: bool = False) -> None:
        if old:
            del self.by_uid[old.uid]
            unindex(self._by_key, old.key, old.uid)
            unindex(self._by_node, old.counts_on, old.uid)
            if old.assignment and old.occupies and not (new and new.occupies):
                self.vacated_at_ms[old.key] = now_ms()
        if new:
            self.by_uid[new.uid] = new
            if new.key:
                self._by_key.setdefault(new.key, {})[new.uid] = new
            if node := new.counts_on:
                self._by_node.setdefault(node, {})[new.uid] = new
        if either := new or old:
            self._cluster.related.neighbours.follow(either.uid, new)
        for pod in () if quiet else filter(None, (old, new)):
            if pod.key:
                self._changes.key(pod.key)
            if node := pod.counts_on:
                self._changes.node(node)
