"""The adapter's copy of a cluster, and the dirty sets that say what in it has changed."""

import asyncio
from collections.abc import Callable, Iterable
from functools import partial

from moorage.manifests.labels import labels_used_by
from moorage.manifests.pod_terms import PodTerm
from moorage.model.admission import PastUsage
from moorage.model.config import KINDS, SETTINGS_NAME, ConfigObject, Namespace, ObjectRef, Route, Settings
from moorage.model.fleet import Node
from moorage.model.topologies import CLIQUE
from moorage.model.value import count, replace
from moorage_k8s.cache.companions import Companions
from moorage_k8s.cache.device_inventory import DeviceInventory
from moorage_k8s.cache.pod_index import Pods
from moorage_k8s.client.events import Events
from moorage_k8s.core.model import attachments
from moorage_k8s.core.model.job_objects import JobObject
from moorage_k8s.core.model.neighbours import Neighbours
from moorage_k8s.core.model.objects import Subject
from moorage_k8s.core.model.related_objects import RelatedObjects
from moorage_k8s.core.workloads import constraints
from moorage_k8s.core.workloads.owner_index import JobObjectIndex

ObjectFilter = Callable[[JobObject], object]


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
        # Without their devices from DRA.
        self.nodes_as_read: dict[str, Node] = {}
        self.nodes_with_kubelet: set[str] = set()
        # By node: its annotations about being scaled down.
        self.scale_down_marks: dict[str, dict[str, str]] = {}
        self.config: dict[ObjectRef, ConfigObject] = {}
        # Kueue's fair-sharing history, by queue.
        self.past_usage: dict[str, PastUsage] = {}
        self.related = RelatedObjects(neighbours=Neighbours(self.nodes))
        self.inventory = DeviceInventory(self.related.devices)
        # How many nodes have each resource from DRA alone, and which ones each has so. And those in an NVLink clique.
        self._only_claimed: dict[str, int] = {}
        self._only_claimed_on: dict[str, list[str]] = {}
        self._in_cliques: set[str] = set()
        self._claims_are_stale = False
        # By Route, the labels that it goes by.
        self.route_labels: dict[str, frozenset[str]] = {}
        self.objects = JobObjectIndex()
        self.companions = Companions()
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

    def set_node(self, name: str, as_read: Node | None) -> None:
        for resource in self._only_claimed_on.pop(name, ()):
            count(self._only_claimed, resource, -1)
        (self._in_cliques.add if as_read and CLIQUE in as_read.labels else self._in_cliques.discard)(name)
        before, node = self.nodes.get(name), None
        if as_read:
            self.nodes_as_read[name], (node, only_claimed) = as_read, self.inventory.with_devices(as_read)
            for resource in only_claimed:
                count(self._only_claimed, resource, +1)
                self._only_claimed_on[name] = only_claimed
        if node == before:
            return
        if node:
            self.nodes[name] = node
        else:
            del self.nodes[name], self.nodes_as_read[name]
        if not (before and node) or before.labels != node.labels:
            self.related.neighbours.follow_node(self.pods.on(name))
        self.changes.node(name)
        self.changes.keys |= {pod.key: None for pod in self.pods.on(name) if pod.key}

    def set_delegated_resources(self, resources: Iterable[str]) -> None:
        if (delegated := frozenset(resources)) != self.related.devices.delegated:
            self.related.devices.delegated, self._claims_are_stale = delegated, True
            self.changes.any.set()

    def count_devices(self) -> None:
        """Brings nodes and pods up to date with the objects of DRA."""
        devices, everything, self._claims_are_stale = self.related.devices, self._claims_are_stale, False
        if self.inventory.is_stale:
            nodes, classes_changed = self.inventory.refresh()
            everything |= classes_changed
            for name in nodes & self.nodes_as_read.keys():
                self.set_node(name, self.nodes_as_read[name])
        fleet = frozenset(self._only_claimed), bool(self._in_cliques)
        if everything or fleet != (devices.only_claimed, devices.has_cliques):
            devices.only_claimed, devices.has_cliques = fleet
            self.pods.note_every_claim()
            self.changes.concern("", has_not_started)
        self.pods.count_devices()

    def set_config(self, ref: ObjectRef, value: ConfigObject | None) -> None:
        if value is None:
            self.config.pop(ref, None)
        else:
            self.config[ref] = value
        self.changes.config_object(ref)
        if ref.kind == KINDS[Namespace]:
            self.related.neighbours.namespace_relabelled(ref.name, value.labels if isinstance(value, Namespace) else {})
        elif ref == ObjectRef(KINDS[Settings], SETTINGS_NAME):
            self.inventory.set_mapping(value.device_classes if isinstance(value, Settings) else {})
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
        self.count_devices()
        self.mark_neighbours()
        concerns, self.changes.concerns = self.changes.concerns, set()
        for namespace, test in concerns:
            for obj in self.objects.by_key.values():
                if namespace in ("", obj.subject.namespace) and not obj.ended and test(obj):
                    self.changes.key(obj.key)
