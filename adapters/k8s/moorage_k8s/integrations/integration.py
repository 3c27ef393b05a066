"""What the adapter needs to know about a kind of workload."""

from abc import ABC, abstractmethod

from moorage.manifests.parsing.fields import Field, Reading
from moorage.model.workload import WorkloadSpec
from moorage_k8s.client.api import Resource
from moorage_k8s.client.metadata import Json, group_of_objects
from moorage_k8s.core.model.job_objects import Membership, Part
from moorage_k8s.integrations.pod_json import Metadata, Owner


class Kind(ABC):
    resource: Resource

    def key(self, item: Json) -> str:
        """What its pods know it by."""
        return str(item["metadata"]["uid"])

    @abstractmethod
    def is_queued(self, item: Json) -> bool: ...

    @abstractmethod
    def workload(self, root: Field) -> Reading[WorkloadSpec] | None:
        """None if its parent speaks for it."""

    @abstractmethod
    def templates(self, item: Json) -> list[Json]:
        """The pod template of each pod set."""

    def membership(self, root: Field, templates: list[Json]) -> Membership | None:
        return group_of_objects([root, *map(Field, templates)])

    @abstractmethod
    def with_state(self, item: Json, part: Part) -> Part:
        """Adds what changes as it runs: its squads, its switch if it can be suspended, and its outcome."""

    def has_ended(self, item: Json) -> bool:
        return self.with_state(item, Part()).outcome is not None

    def home_of(self, pod: Metadata, controller: Owner) -> tuple[str, int | None] | None:
        """The key of the object of this kind that a pod is queued as, and the pod's index there."""
        return None
