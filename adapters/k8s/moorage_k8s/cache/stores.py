"""Takes what each watch brings into the adapter's copy of the cluster."""

from collections.abc import Iterable

import msgspec

from moorage.manifests.configuration.config import config_ref, read_config
from moorage.manifests.nodes import read_node
from moorage.manifests.parsing.fields import Field
from moorage.manifests.parsing.quantities import exact_quantity
from moorage.manifests.parsing.times import read_time_ms
from moorage.model.admission import PastUsage
from moorage.model.config import ObjectRef
from moorage.model.errors import MoorageError
from moorage.model.fleet import Node
from moorage.model.value import replace
from moorage_k8s.cache import definitions, device_stores, related
from moorage_k8s.cache.cluster import Cluster
from moorage_k8s.cache.job_object_store import JobObjectStore
from moorage_k8s.cache.pods import read_pod
from moorage_k8s.client.api import NODES, PODS, PRIORITY_CLASSES, Resource
from moorage_k8s.client.informer import RawStore, Store
from moorage_k8s.client.metadata import Json, annotations_of, full_name, labels_of, subject_of
from moorage_k8s.core import label_names
from moorage_k8s.core.reconcile.owner_events import ignored, invalid
from moorage_k8s.kinds import INTEGRATIONS, pod_json
from moorage_k8s.kinds.pod import POD, as_asked, with_pod_state
from moorage_k8s.kinds.reading import read_object

_CONFIG = (Resource("", ("v1",), "namespaces", "Namespace"), PRIORITY_CLASSES, *definitions.RESOURCES)
_SCALE_DOWN_KEYS = frozenset((*label_names.NO_SCALE_DOWN, label_names.KEPT_NODE))


def fleet_stores(cluster: Cluster) -> dict[Resource, RawStore]:
    """Those of nodes and configuration, which shadow mode keeps too."""
    return {NODES: NodeStore(cluster), **{resource: ConfigStore(cluster) for resource in _CONFIG}}


def all_stores(cluster: Cluster) -> dict[Resource, RawStore]:
    objects = {each.resource: JobObjectStore(cluster, each) for each in INTEGRATIONS.values()}
    return {
        PODS: PodStore(cluster),
        **fleet_stores(cluster),
        **related.stores(cluster),
        **device_stores.stores(cluster),
        **objects,
    }


class PodStore:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def stored(self) -> Iterable[str]:
        return self._cluster.pods.by_uid

    def take(self, raw: msgspec.Raw, api_version: str, kind: str = PODS.kind) -> str:
        cluster, pod = self._cluster, read_pod(pod_json.decode(raw))
        if pod.controller_key == pod.uid:
            item = as_asked(msgspec.json.decode(raw) | {"apiVersion": api_version, "kind": kind})
            # A pod's generation says nothing of its status, so the watch's order is all there is to go by.
            obj = replace(read_object(POD, item, cluster.objects.by_key.get(pod.uid)), generation=0)
            cluster.put_object(with_pod_state(obj, cluster.pods.by_uid.get(pod.uid, pod)))
        cluster.pods.put(pod)
        return pod.uid

    def drop(self, key: str) -> None:
        self._cluster.pods.drop(key)


class NodeStore(Store):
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
            node = replace(cluster.nodes_as_read.get(subject.name, Node(subject.name)), cordoned=True)
        cluster.subjects[node.name] = subject
        if item.get("status", {}).get("nodeInfo", {}).get("kubeletVersion"):
            cluster.nodes_with_kubelet.add(node.name)
        cluster.scale_down_marks.pop(node.name, None)
        if marks := {key: value for key, value in annotations_of(item).items() if key in _SCALE_DOWN_KEYS}:
            cluster.scale_down_marks[node.name] = marks
        cluster.set_node(node.name, node)

    def drop(self, key: str) -> None:
        if key in self._cluster.nodes:
            self._cluster.nodes_with_kubelet.discard(key)
            self._cluster.scale_down_marks.pop(key, None)
            self._cluster.events.forget(self._cluster.subjects.pop(key))
            self._cluster.set_node(key, None)


class ConfigStore(Store):
    """One kind of configuration. An edit that makes an object invalid leaves its last valid form in force."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._refs: dict[str, ObjectRef] = {}

    def key(self, item: Json) -> str:
        return full_name(item)

    def stored(self) -> Iterable[str]:
        return self._refs

    def put(self, item: Json) -> None:
        cluster, subject = self._cluster, subject_of(item)
        ref = self._refs[self.key(item)] = config_ref(item)
        cluster.subjects[ref] = subject
        is_kube_system = (subject.kind, subject.name) == ("Namespace", "kube-system")
        if is_kube_system and labels_of(item) != cluster.related.cluster_labels:
            cluster.related.cluster_labels.clear()
            cluster.related.cluster_labels.update(labels_of(item))
            cluster.changes.concern("", bool)
        if is_kube_system:
            cluster.set_delegated_resources(annotations_of(item).get(label_names.DRA_RESOURCES, "").split())
        if past := past_usage(ref.name, item):
            cluster.past_usage[ref.name] = past
        try:
            value, warnings = read_config(item)
        except MoorageError as error:
            cluster.events.post(subject, "object", invalid(str(error)))
            return
        cluster.events.post(subject, "object", ignored(warnings))
        if value != cluster.config.get(ref):
            cluster.set_config(ref, value)

    def drop(self, key: str) -> None:
        if ref := self._refs.pop(key, None):
            self._cluster.past_usage.pop(ref.name, None)
            self._cluster.events.forget(self._cluster.subjects.pop(ref))
            self._cluster.set_config(ref, None)


def past_usage(queue: str, item: Json) -> PastUsage | None:
    """The history that Kueue's admission fair sharing keeps in a LocalQueue's status, if any can be read."""
    try:
        kept = Field(item)["status"]["fairSharing"]["admissionFairSharingStatus"]
        amounts = kept["consumedResources"].entries().items()
        average = {name: float(exact_quantity(each) * (1000 if name == "cpu" else 1)) for name, each in amounts}
        return PastUsage(queue, read_time_ms(kept["lastUpdate"]), average) if any(average.values()) else None
    except MoorageError:
        return None
