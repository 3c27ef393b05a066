"""Joins an object with the one that it creates and that has its pod templates, as a TrainJob's JobSet does."""

from moorage_k8s.client.metadata import Json, annotations_of
from moorage_k8s.core.model.indexes import unindex
from moorage_k8s.kinds.integration import Integration


def joined(integration: Integration, item: Json, companion: Json | None) -> Json:
    if not (companion and integration.is_companion(item, companion)):
        return item
    meta = {"name": companion["metadata"]["name"], "annotations": annotations_of(companion)}
    return item | {integration.companion_key: {"metadata": meta, "spec": companion["spec"] | {"suspend": None}}}


class Companions:
    def __init__(self) -> None:
        # By their uid: the objects that have a companion.
        self.owners: dict[str, Json] = {}
        # By the uid of their owner, and then by their own.
        self._of: dict[str, dict[str, Json]] = {}
        self._owner_of: dict[str, str] = {}

    def put(self, owner_uid: str, item: Json) -> None:
        self._of.setdefault(owner_uid, {})[item["metadata"]["uid"]] = item
        self._owner_of[item["metadata"]["uid"]] = owner_uid

    def drop(self, uid: str) -> Json | None:
        """Of an owner or of a companion. Returns the owner that has lost a companion."""
        self.owners.pop(uid, None)
        if owner_uid := self._owner_of.pop(uid, ""):
            unindex(self._of, owner_uid, uid)
        return self.owners.get(owner_uid)

    def joined(self, integration: Integration, item: Json) -> Json:
        for each in self._of.get(item["metadata"]["uid"], {}).values():
            item = joined(integration, item, each)
        return item
