"""The little that the adapter keeps of each Workload object."""

from collections.abc import Callable, Iterable

from moorage.manifests import keys
from moorage.model.value import Value
from moorage_k8s.client.informer import Store
from moorage_k8s.client.metadata import Json, annotations_of, subject_of
from moorage_k8s.core import label_names
from moorage_k8s.core.model.check_answers import PENDING, CheckAnswer, CheckAnswers, PodSetUpdate
from moorage_k8s.core.model.indexes import unindex
from moorage_k8s.core.model.objects import Subject
from moorage_k8s.kueue import workloads

_GROUP_INDEX = f"{keys.KUEUE}component-workload-index"


class StoredWorkload(Value, frozen=True):
    subject: Subject = Subject()
    version: int = 0
    # The uid of Moorage's workload. It is empty on one of Kueue's that has yet to be matched.
    uid: str = ""
    # By which one of Kueue's is matched.
    alias: str = ""
    # Empty unless Moorage made it.
    spec_digest: str = ""
    pod_sets: tuple[str, ...] = ()
    active: bool = True
    known_active: bool | None = None
    conditions: dict[str, Json] = {}
    has_admission: bool = False
    answers: CheckAnswers = CheckAnswers()

    @property
    def key(self) -> str:
        """It counts only for a workload of its own namespace."""
        return f"{self.subject.namespace}/{self.uid or self.alias}"


def _alias(item: Json) -> str:
    """KIND/NAME of a gang of pods, or else its owner's uid."""
    owners = workloads.owners_of(item)
    parent = next((each for each in owners if each["kind"] != "Pod"), None)
    if parent and parent["kind"] == "LeaderWorkerSet":
        index = annotations_of(item).get(_GROUP_INDEX) or item["metadata"]["name"].split("-")[-2]
        return f"LeaderWorkerSet/{parent['name']}-{index}"
    if parent and parent["kind"] == "StatefulSet":
        return f"StatefulSet/{parent['name']}"
    return f"PodGroup/{item['metadata']['name']}" if workloads.is_group(item) or not owners else owners[0]["uid"]


def _answer(state: Json, pod_sets: tuple[str, ...]) -> CheckAnswer:
    updates = (
        PodSetUpdate(
            pod_sets.index(each["name"]), *(each.get(key, {}) for key in ("annotations", "labels", "nodeSelector"))
        )
        for each in state.get("podSetUpdates", ())
        if each["name"] in pod_sets
    )
    pause_ms = max(0, int(state.get("requeueAfterSeconds", 0))) * 1_000
    return CheckAnswer(state.get("state", PENDING), state.get("message", ""), pause_ms, tuple(updates))


def read_stored(item: Json) -> StoredWorkload:
    annotations, status = annotations_of(item), item.get("status", {})
    pod_sets = tuple(str(each.get("name", "main")) for each in item["spec"]["podSets"])
    conditions = {each["type"]: each for each in status.get("conditions") or ()}
    reserved = conditions.get("QuotaReserved", {})
    by_check = {each["name"]: _answer(each, pod_sets) for each in status.get("admissionChecks") or ()}
    known_active = annotations.get(label_names.KNOWN_ACTIVE)
    return StoredWorkload(
        subject=subject_of(item),
        version=int(item["metadata"]["resourceVersion"]),
        uid=annotations.get(label_names.WORKLOAD, ""),
        alias=_alias(item),
        spec_digest=annotations.get(label_names.SPEC_DIGEST, ""),
        pod_sets=pod_sets,
        active=workloads.is_active(item),
        known_active=None if known_active is None else known_active == "true",
        conditions=conditions,
        has_admission=bool(status.get("admission")),
        answers=CheckAnswers(reserved["lastTransitionTime"] if reserved.get("status") == "True" else "", by_check),
    )


class StoredWorkloads(Store):
    def __init__(self, changed: Callable[[StoredWorkload], None]) -> None:
        self._changed = changed
        self._by_uid: dict[str, StoredWorkload] = {}
        self._by_key: dict[str, dict[str, StoredWorkload]] = {}

    def find(self, namespace: str, *names: str) -> StoredWorkload | None:
        """By a workload's uid or alias. Kueue keeps the finished Workloads of earlier runs beside the current one."""
        found = (each for name in names for each in self._by_key.get(f"{namespace}/{name}", {}).values())
        return next((each for each in found if each.uid or "Finished" not in each.conditions), None)

    def stored(self) -> Iterable[str]:
        return self._by_uid

    def put(self, item: Json) -> None:
        new = read_stored(item)
        # The answer to a write can be ahead of the watch.
        if (old := self._by_uid.get(new.subject.uid)) and old.version >= new.version:
            return
        if old:
            unindex(self._by_key, old.key, old.subject.uid)
        self._by_uid[new.subject.uid] = self._by_key.setdefault(new.key, {})[new.subject.uid] = new
        self._changed(new)

    def drop(self, key: str) -> None:
        if old := self._by_uid.pop(key, None):
            unindex(self._by_key, old.key, key)
            self._changed(old)
