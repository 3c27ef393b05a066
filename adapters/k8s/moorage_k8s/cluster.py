"""The adapter's copy of a cluster, and which parts of it have changed."""

import asyncio
import time
from collections.abc import Iterable

from moorage.manifests.config import config_ref, read_config
from moorage.manifests.nodes import read_node
from moorage.model.config import ConfigObject, ObjectRef
from moorage.model.errors import MoorageError
from moorage.model.fleet import Node
from moorage.model.value import replace
from moorage_k8s import definitions
from moorage_k8s.api import NODES, PODS, Resource
from moorage_k8s.core.notices import ignored, invalid
from moorage_k8s.core.objects import Owner, Pod, Subject
from moorage_k8s.events import Events
from moorage_k8s.fields import Json, subject_of
from moorage_k8s.kinds import KINDS
from moorage_k8s.kinds.kind import Kind
from moorage_k8s.pods import read_pod
from moorage_k8s.watches import Store

_CONFIG = (
    Resource("", ("v1",), "namespaces", "Namespace"),
    Resource("scheduling.k8s.io", ("v1",), "priorityclasses", "PriorityClass"),
    *definitions.RESOURCES,
)


def now_ms() -> int:
    return time.time_ns() // 1_000_000


class Changes:
    """What needs another look."""

    def __init__(self) -> None:
        self.any = asyncio.Event()
        # In the order in which they changed, which for new ones is that of their creation.
        self.workloads: dict[str, None] = {}
        self.nodes: set[str] = set()
        self.config: set[ObjectRef] = set()

    def workload(self, uid: str) -> None:
        self.workloads[uid] = None
        self.any.set()

    def node(self, name: str) -> None:
        self.nodes.add(name)
        self.any.set()

    def config_object(self, ref: ObjectRef) -> None:
        self.config.add(ref)
        self.any.set()


class Cluster:
    def __init__(self, events: Events) -> None:
        self.events = events
        self.changes = Changes()
        self.nodes: dict[str, Node] = {}
        self.config: dict[ObjectRef, ConfigObject] = {}
        # A deleted owner stays until admission has heard how it ended.
        self.owners: dict[str, Owner] = {}
        self.pods = Pods(self)
        # Nodes and configuration, by the names that admission knows them by.
        self.subjects: dict[str | ObjectRef, Subject] = {}

    def stores(self) -> dict[Resource, Store]:
        stores: dict[Resource, Store] = {NODES: _Nodes(self), PODS: self.pods}
        stores |= {resource: _Config(self) for resource in _CONFIG}
        return stores | {kind.resource: _Owners(self, kind) for kind in KINDS.values()}

    def put_owner(self, kind: Kind, item: Json) -> None:
        uid = item["metadata"]["uid"]
        old, new = self.owners.get(uid), kind.read(item)
        if new is None:
            self.retire(uid)
        # The answer to a write can be ahead of the watch.
        elif old is None or (new != old and new.generation >= old.generation):
            self.owners[uid] = new
            self.events.post(new.subject, "object", None if new.outcome else new.notice)
            self.changes.workload(uid)

    def retire(self, uid: str) -> None:
        if owner := self.owners.get(uid):
            self.owners[uid] = replace(owner, deleted=True)
            self.changes.workload(uid)

    def forget(self, uid: str) -> None:
        self.pods.vacated_at_ms.pop(uid, None)
        if owner := self.owners.pop(uid, None):
            self.events.forget(owner.subject)


class Pods:
    """Every pod that is on a node or belongs to a workload, indexed by both."""

    def __init__(self, cluster: Cluster) -> None:
        self._changes = cluster.changes
        self._pods: dict[str, Pod] = {}
        self._by_owner: dict[str, dict[str, Pod]] = {}
        self._by_node: dict[str, dict[str, Pod]] = {}
        self.vacated_at_ms: dict[str, int] = {}

    def get(self, uid: str) -> Pod | None:
        return self._pods.get(uid)

    def of(self, owner: str) -> list[Pod]:
        return list(self._by_owner.get(owner, {}).values())

    def on(self, node: str) -> Iterable[Pod]:
        return self._by_node.get(node, {}).values()

    def key(self, item: Json) -> str:
        return str(item["metadata"]["uid"])

    def stored(self) -> Iterable[str]:
        return self._pods

    def put(self, item: Json) -> None:
        pod = read_pod(item)
        old = self._pods.get(pod.uid)
        if old and old.node and not pod.node:
            # The watch has yet to reach our own bind, which nothing can undo.
            pod = replace(pod, node=old.node, seat=old.seat)
        if pod != old:
            self._swap(old, pod if pod.occupies or pod.member.owner else None)

    def drop(self, key: str) -> None:
        self._swap(self._pods.get(key), None)

    def bound(self, pod: Pod) -> None:
        """Takes in a bind ahead of the watch."""
        if (old := self._pods.get(pod.uid)) and not old.node:
            self._swap(old, replace(old, node=pod.node, seat=pod.seat, tolerations=()))

    def warned(self, uid: str, leave_at: str) -> None:
        """Takes in a notice ahead of the watch."""
        if old := self._pods.get(uid):
            self._swap(old, replace(old, leave_at=leave_at))

    def _swap(self, old: Pod | None, new: Pod | None) -> None:
        if old:
            del self._pods[old.uid]
            _unindex(self._by_owner, old.member.owner, old)
            _unindex(self._by_node, old.node, old)
            if old.seat and old.occupies and not (new and new.occupies):
                self.vacated_at_ms[old.member.owner] = now_ms()
        if new:
            self._pods[new.uid] = new
            if new.member.owner:
                self._by_owner.setdefault(new.member.owner, {})[new.uid] = new
            if new.occupies:
                self._by_node.setdefault(new.node, {})[new.uid] = new
        for pod in filter(None, (old, new)):
            if pod.member.owner:
                self._changes.workload(pod.member.owner)
            if pod.occupies:
                self._changes.node(pod.node)


def _unindex(index: dict[str, dict[str, Pod]], key: str, pod: Pod) -> None:
    if key in index:
        index[key].pop(pod.uid, None)
        if not index[key]:
            del index[key]


class _Owners:
    def __init__(self, cluster: Cluster, kind: Kind) -> None:
        self._cluster = cluster
        self._kind = kind

    def key(self, item: Json) -> str:
        return str(item["metadata"]["uid"])

    def stored(self) -> Iterable[str]:
        kind = self._kind.resource.kind
        return [uid for uid, owner in self._cluster.owners.items() if owner.subject.kind == kind]

    def put(self, item: Json) -> None:
        self._cluster.put_owner(self._kind, item)

    def drop(self, key: str) -> None:
        self._cluster.retire(key)


class _Nodes:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def key(self, item: Json) -> str:
        return str(item["metadata"]["name"])

    def stored(self) -> Iterable[str]:
        return self._cluster.nodes

    def put(self, item: Json) -> None:
        cluster, subject = self._cluster, subject_of(item)
        try:
            node = read_node(item)
        except MoorageError as error:
            cluster.events.post(subject, "object", invalid(str(error)))
            # The node is still there for the pods that it has, and takes no more.
            node = replace(cluster.nodes.get(subject.name, Node(subject.name)), cordoned=True)
        cluster.subjects[node.name] = subject
        if node != cluster.nodes.get(node.name):
            cluster.nodes[node.name] = node
            cluster.changes.node(node.name)

    def drop(self, key: str) -> None:
        if self._cluster.nodes.pop(key, None):
            self._cluster.events.forget(self._cluster.subjects.pop(key))
            self._cluster.changes.node(key)


class _Config:
    """One kind of configuration. An edit that makes an object invalid leaves its last valid form in force."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._refs: dict[str, ObjectRef] = {}

    def key(self, item: Json) -> str:
        return f"{item['metadata'].get('namespace', '')}/{item['metadata']['name']}"

    def stored(self) -> Iterable[str]:
        return self._refs

    def put(self, item: Json) -> None:
        cluster, subject = self._cluster, subject_of(item)
        ref = self._refs[self.key(item)] = config_ref(item)
        cluster.subjects[ref] = subject
        try:
            value, warnings = read_config(item)
        except MoorageError as error:
            cluster.events.post(subject, "object", invalid(str(error)))
            return
        cluster.events.post(subject, "object", ignored(warnings))
        if value != cluster.config.get(ref):
            cluster.config[ref] = value
            cluster.changes.config_object(ref)

    def drop(self, key: str) -> None:
        if ref := self._refs.pop(key, None):
            self._cluster.config.pop(ref, None)
            self._cluster.events.forget(self._cluster.subjects.pop(ref))
            self._cluster.changes.config_object(ref)
