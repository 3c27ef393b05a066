"""The copy of a cluster that shadow mode keeps: nodes, pods, configuration and Kueue's Workloads."""

from collections.abc import Iterable, Sequence

import msgspec

from moorage.model.shadow import MAX_IGNORED, IgnoredSetting, IgnoredSettings
from moorage.model.value import replace
from moorage_k8s.cache.cluster import Cluster
from moorage_k8s.cache.definitions import WORKLOADS
from moorage_k8s.cache.pods import read_pod
from moorage_k8s.cache.stores import PodStore, fleet_stores
from moorage_k8s.client.api import PODS, Api, Resource
from moorage_k8s.client.events import Events
from moorage_k8s.client.informer import RawStore, Store
from moorage_k8s.client.metadata import Json, now_ms
from moorage_k8s.core import label_names
from moorage_k8s.core.model.indexes import unindex
from moorage_k8s.core.model.objects import NO_RULES, EventMessage, Pod, Subject
from moorage_k8s.core.reconcile.owner_events import MAX_MESSAGE
from moorage_k8s.kinds import pod_json
from moorage_k8s.shadow.records import Eviction, Record, read_record


class WarningCollector(Events):
    """Keeps for the report the warnings that would otherwise be written as events."""

    def __init__(self, api: Api) -> None:
        super().__init__(api)
        self._said: dict[Subject, Sequence[str]] = {}
        self._subjects: dict[str, dict[Subject, None]] = {}
        self.changed = True

    def post(self, subject: Subject, topic: str, event: EventMessage | None) -> None:
        self.set(subject, [event.message] if event else [])

    def forget(self, subject: Subject) -> None:
        self.set(subject, [])

    def set(self, subject: Subject, messages: Sequence[str]) -> None:
        messages = list(dict.fromkeys(each[:MAX_MESSAGE] for each in messages))
        if messages == (before := self._said.get(subject, [])):
            return
        for message in before:
            unindex(self._subjects, message, subject)
        for message in messages:
            self._subjects.setdefault(message, {})[subject] = None
        self._said[subject], self.changed = messages, True
        if not messages:
            del self._said[subject]

    def take(self) -> IgnoredSettings:
        self.changed = False
        listed = ((next(iter(each)), message, len(each)) for message, each in self._subjects.items())
        settings = [IgnoredSetting(first.title, message, count) for first, message, count in listed]
        return IgnoredSettings(tuple(sorted(settings, key=lambda each: each.subject)[:MAX_IGNORED]))


class _PodStore(PodStore):
    def take(self, raw: msgspec.Raw, api_version: str, kind: str = PODS.kind) -> str:
        item = pod_json.decode(raw)
        meta = item.metadata
        # Kueue names a pod's Workload only with topology-aware scheduling on. The Workload always names its owners.
        owner = next((each.uid for each in meta.owner_references if each.controller), meta.uid)
        named = meta.annotations.get(label_names.KUEUE_WORKLOAD)
        key = f"{meta.namespace}/{named}" if named else meta.uid if label_names.KUEUE_MANAGED in meta.labels else owner
        pod_set = (label_names.KUEUE_POD_SET, meta.labels.get(label_names.KUEUE_POD_SET, ""))
        pod = replace(read_pod(item), controller_key=key, assignment=None, labels=(pod_set,), claims=(), rules=NO_RULES)
        self._cluster.pods.put(pod)
        return meta.uid


class View(Store):
    """It is also the Store of Workloads."""

    def __init__(self, api: Api) -> None:
        self.warnings = WarningCollector(api)
        self.cluster = Cluster(self.warnings)
        self.records: dict[str, Record] = {}
        self._generations: dict[str, int] = {}
        self._by_controller_key: dict[str, str] = {}
        # Preemptions that admission has yet to hear of, and since when. A victim may run again before it does.
        self.preempted: dict[str, Eviction] = {}
        self.preempted_at_ms = 0
        # The admissions that came before those.
        self.admitted_first: set[str] = set()

    def stores(self) -> dict[Resource, RawStore]:
        return {PODS: _PodStore(self.cluster), WORKLOADS: self, **fleet_stores(self.cluster)}

    def resolve(self, key: str) -> str:
        return self._by_controller_key.get(key, key)

    def pods_of(self, record: Record) -> list[Pod]:
        return self.cluster.pods.of(record.controller_keys)

    def is_followed(self, pod: Pod) -> bool:
        record = self.records.get(self.resolve(pod.controller_key))
        return bool(record and record.spec)

    def stored(self) -> Iterable[str]:
        return self.records

    def put(self, item: Json) -> None:
        uid, generation = self.key(item), item["metadata"].get("generation", 0)
        old = self.records.get(uid)
        new = read_record(item, old if self._generations.get(uid) == generation else None)
        if new.outcome and not old:
            return
        self._generations[uid] = generation
        if old and old.admitted_at_ms and not old.eviction and new.eviction and new.eviction.by:
            self.preempted[uid] = new.eviction
            self.preempted_at_ms = self.preempted_at_ms or now_ms()
        if new.admitted_at_ms and not self.preempted:
            self.admitted_first.add(uid)
        elif not new.admitted_at_ms:
            self.admitted_first.discard(uid)
        self._swap(old, new)

    def drop(self, key: str) -> None:
        if old := self.records.get(key):
            self._swap(old, replace(old, deleted=True))

    def forget(self, uid: str) -> None:
        self._swap(self.records.pop(uid), None)
        self.admitted_first.discard(uid)
        del self._generations[uid]

    def _swap(self, old: Record | None, new: Record | None) -> None:
        changes, either = self.cluster.changes, new or old
        assert either
        uid = either.subject.uid
        for controller_key in old.controller_keys if old else ():
            if self._by_controller_key.get(controller_key) == uid:
                del self._by_controller_key[controller_key]
        if new:
            self.records[uid] = new
            self._by_controller_key |= dict.fromkeys(new.controller_keys, uid)
            changes.key(uid)
        if not (old and new and old.controller_keys == new.controller_keys):
            for pod in self.pods_of(either):
                changes.node(pod.node)
        self.warnings.set(either.subject, new.ignored if new else ())
