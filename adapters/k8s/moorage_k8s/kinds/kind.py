"""What the adapter needs to know about a kind of workload."""

from typing import Protocol

from moorage_k8s.api import Api, Resource
from moorage_k8s.core.actions import Suspend
from moorage_k8s.core.objects import Member, Owner
from moorage_k8s.fields import Json


class Kind(Protocol):
    resource: Resource

    def read(self, item: Json) -> Owner | None:
        """None if the object is not queued."""

    def member(self, pod: Json) -> Member | None:
        """None if the pod belongs to no object of this kind."""

    async def resume(self, api: Api, owner: Owner, attempt: int) -> Json:
        """Lets the object make its pods, and returns it as it then is."""

    async def suspend(self, api: Api, owner: Owner, action: Suspend) -> Json:
        """Has the object's pods removed at no cost to its retries, and returns it as it then is."""
