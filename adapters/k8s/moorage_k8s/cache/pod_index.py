"""The adapter's copy of the pods."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from moorage.model.fleet import PodSet
from moorage.model.value import replace
from moorage_k8s.client.metadata import now_ms
from moorage_k8s.core.model import devices
from moorage_k8s.core.model.indexes import unindex
from moorage_k8s.core.model.objects import Pod
from moorage_k8s.core.reconcile.room import asks_for_more
from moorage_k8s.kinds.pod import with_pod_state

if TYPE_CHECKING:
    from moorage_k8s.cache.cluster import Cluster


class Pods:
    """Every pod that is on a node, is nominated for one or is queued, indexed by node and by key."""

    def __init__(self, cluster: "Cluster") -> None:
        self._cluster, self._changes = cluster, cluster.changes
        self.by_uid: dict[str, Pod] = {}
        self._by_key: dict[str, dict[str, Pod]] = {}
        self._by_node: dict[str, dict[str, Pod]] = {}
        # By node: the pods whose binds have been sent and not answered.
        self._assumed: dict[str, dict[str, Pod]] = {}
        # By workload.
        self.vacated_at_ms: dict[str, int] = {}
        # By the namespace and name of a claim or a template: the pods that name it. And the pods to count again.
        self._by_claim: dict[str, dict[str, Pod]] = {}
        self._uncounted: set[str] = set()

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
        pod = self._with_devices(pod)
        if bound and (bound.grew or (bound.requests != pod.requests and _has_grown(bound, pod))):
            pod = replace(pod, grew=True)
        if pod != old:
            # A bound pod keeps only its requests and ports. Dropping the rest needs no reconcile.
            same_size = old and old.node and old.requests == pod.requests
            quiet = bool(old and same_size and replace(old, **_while_waiting(pod)) == pod)
            self._swap(old, pod if pod.key or pod.counts_on else None, quiet=quiet)
        if pod.controller_key == pod.uid and (obj := self._cluster.objects.by_key.get(pod.uid)):
            self._cluster.put_object(with_pod_state(obj, pod))

    def _with_devices(self, pod: Pod) -> Pod:
        known, own = self._cluster.related.devices, pod.own_needs or pod.needs
        if not (known.classes or pod.device_claims or pod.own_needs):
            return pod
        if pod.node:
            needs, uncounted = devices.with_held_devices(known, pod.namespace, own, pod.device_claims), None
        else:
            needs, uncounted = devices.with_claims(known, pod.namespace, own, pod.device_claims, pod.delegated)
        return replace(pod, needs=needs, own_needs=None if needs is own else own, uncounted=uncounted)

    def note_claim(self, namespace: str, name: str) -> None:
        self._uncounted.update(self._by_claim.get(f"{namespace}/{name}", ()))

    def note_every_claim(self) -> None:
        self._uncounted.update(self.by_uid)

    def count_devices(self) -> None:
        uids, self._uncounted = self._uncounted, set()
        for pod in filter(None, map(self.by_uid.get, uids)):
            self.put(pod)

    def assume_needs(self, uid: str, needs: PodSet) -> None:
        self.assume_written(uid, needs=needs, own_needs=None)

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
            for key in _claim_keys(old):
                unindex(self._by_claim, key, old.uid)
            if old.assignment and old.occupies and not (new and new.occupies):
                self.vacated_at_ms[old.key] = now_ms()
        if new:
            self.by_uid[new.uid] = new
            if new.key:
                self._by_key.setdefault(new.key, {})[new.uid] = new
            if node := new.counts_on:
                self._by_node.setdefault(node, {})[new.uid] = new
            for key in _claim_keys(new):
                self._by_claim.setdefault(key, {})[new.uid] = new
        if either := new or old:
            self._cluster.related.neighbours.follow(either.uid, new)
        for pod in () if quiet else filter(None, (old, new)):
            if pod.key:
                self._changes.key(pod.key)
            if node := pod.counts_on:
                self._changes.node(node)


def _has_grown(before: Pod, after: Pod) -> bool:
    """Devices that are counted late are no growth. Until its pod is bound, a claim can be replaced by a larger one."""
    claim_was_replaced = bool(before.own_needs) and before.delegated
    return claim_was_replaced or asks_for_more(after.own_needs or after.needs, before.own_needs or before.needs)


def _while_waiting(pod: Pod) -> dict[str, object]:
    """The fields that a pod has in full only until it is bound."""
    names = ("needs", "own_needs", "created_at_ms", "passing_selectors", "unschedulable")
    return {name: getattr(pod, name) for name in names}


def _claim_keys(pod: Pod) -> Iterable[str]:
    if not pod.device_claims:
        return ()
    return {f"{pod.namespace}/{name}" for ref in pod.device_claims for name in (ref.claim, ref.template) if name}
