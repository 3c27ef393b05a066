"""Reads all that a takeover, or its undoing, goes by."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from moorage.manifests.configuration.config import read_config
from moorage.model.config import ConfigObject
from moorage.model.errors import MoorageError
from moorage_k8s.cache import definitions
from moorage_k8s.cache.definitions import DEFINITIONS, stored_version
from moorage_k8s.client.api import PODS, Api, Resource
from moorage_k8s.client.metadata import Json, controller_of
from moorage_k8s.kinds import INTEGRATIONS
from moorage_k8s.kinds.integration import suspendable, suspendable_pod_owners
from moorage_k8s.kueue import workloads


def is_suspended(job: Json) -> bool:
    return job["kind"] in INTEGRATIONS and INTEGRATIONS[job["kind"]].is_suspended(job)


def templates_of(job: Json) -> list[Json]:
    return INTEGRATIONS[job["kind"]].templates(job)


def is_of_a_job(pod: Json) -> bool:
    return controller_of(pod).get("kind") in suspendable_pod_owners()


def has_exited(pod: Json) -> bool:
    return pod["status"].get("phase") in ("Succeeded", "Failed") or "deletionTimestamp" in pod["metadata"]


def is_bound(pod: Json) -> bool:
    return bool(pod["spec"].get("nodeName"))


@dataclass(frozen=True)
class Survey:
    # Those of Kueue's API group, and their objects in the version that is stored.
    definitions: list[Json]
    objects: list[Json]
    # Queued objects of the suspendable kinds that have not finished, and the Jobs that such objects created.
    jobs: list[Json]
    children: list[Json]
    pods: list[Json]

    def of_kind(self, kind: str) -> list[Json]:
        return [each for each in self.objects if each["kind"] == kind]

    def config(self, others: list[Json]) -> list[ConfigObject]:
        """Kueue's configuration and these other objects, less those that cannot be read."""
        values = []
        for item in (*(item for each in definitions.RESOURCES for item in self.of_kind(each.kind)), *others):
            with suppress(MoorageError):
                values.append(read_config(item)[0])
        return values

    @cached_property
    def workloads(self) -> dict[str, Json]:
        """Those that have not finished, by the uid of each owner."""
        unfinished = (each for each in self.of_kind("Workload") if not workloads.is_finished(each))
        return {owner["uid"]: each for each in unfinished for owner in workloads.owners_of(each)}

    @cached_property
    def pods_of(self) -> dict[str, list[Json]]:
        """Those that have not exited, by the uid of their Job, or of its parent."""
        parents = {each["metadata"]["uid"]: controller_of(each)["uid"] for each in self.children}
        owned: dict[str, list[Json]] = {}
        for pod in self.pods:
            if is_of_a_job(pod) and not has_exited(pod):
                owner = controller_of(pod)["uid"]
                owned.setdefault(parents.get(owner) or owner, []).append(pod)
        return owned


async def kueues_definitions(api: Api) -> list[Json]:
    return [each for each in await api.items(DEFINITIONS) if each["spec"]["group"] == definitions.KUEUE]


async def objects_of(api: Api, definition: Json) -> list[Json]:
    names = definition["spec"]["names"]
    return await api.items(Resource(definitions.KUEUE, (stored_version(definition),), names["plural"], names["kind"]))


async def survey(api: Api) -> Survey:
    found = await kueues_definitions(api)
    objects = [item for each in found for item in await objects_of(api, each)]
    jobs, children = [], []
    for kind in suspendable().values():
        for item in filter(kind.is_queued, await api.items(kind.resource)):
            if kind.parent_of(item):
                children.append(item)
            elif not (kind.has_ended(item) or "deletionTimestamp" in item["metadata"]):
                jobs.append(item)
    return Survey(found, objects, jobs, children, await api.items(PODS))
