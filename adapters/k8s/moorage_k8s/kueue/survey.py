"""Reads all that a takeover, or its undoing, goes by."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from moorage.manifests import keys
from moorage.manifests.configuration.config import read_config
from moorage.model.config import ConfigObject
from moorage.model.errors import MoorageError
from moorage_k8s.cache import definitions
from moorage_k8s.cache.companions import joined
from moorage_k8s.cache.definitions import stored_version
from moorage_k8s.client.api import DEFINITIONS, PODS, Api, Resource
from moorage_k8s.client.metadata import Json, annotations_of, controller_of, full_name, labels_of
from moorage_k8s.install.policies.policy import MADE_BY
from moorage_k8s.kinds import INTEGRATIONS
from moorage_k8s.kinds.declared import declared, key_by_marks
from moorage_k8s.kinds.integration import SuspendableIntegration, evictable, suspendable, value_at
from moorage_k8s.kueue import workloads


def kueues_own_flag(job: Json) -> tuple[str, ...]:
    """Where Kueue suspends such an object, if Moorage does that elsewhere."""
    kind = declared().get(job["kind"])
    return kind.declaration.suspended_by_kueue if kind else ()


def is_suspended(job: Json) -> bool:
    by_kueue = bool(kueues_own_flag(job) and value_at(job, kueues_own_flag(job)))
    return job["kind"] in INTEGRATIONS and (by_kueue or INTEGRATIONS[job["kind"]].is_suspended(job))


def templates_of(job: Json) -> list[Json]:
    return INTEGRATIONS[job["kind"]].templates(job)


def open_templates_of(job: Json) -> list[Json]:
    return INTEGRATIONS[job["kind"]].open_templates(job)


def _key_of(pod: Json) -> str:
    """Its controller key, if it is stopped by suspending an object."""
    by_marks = key_by_marks(pod["metadata"]["namespace"], labels_of(pod), annotations_of(pod))
    return by_marks or (controller_of(pod)["uid"] if controller_of(pod).get("kind") == "Job" else "")


def is_of_a_job(pod: Json) -> bool:
    return bool(_key_of(pod))


def is_moorages(item: Json) -> bool:
    return labels_of(item).get(MADE_BY) == "moorage"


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
    # The queued objects that cannot be suspended.
    sets: list[Json]
    # By the uid of a job: the object that it made, and in which its pods are counted.
    companions: dict[str, Json]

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
        """Those that have not finished, by the uid of each owner. Of an elastic job's two, it is the admitted one."""
        unfinished = (each for each in self.of_kind("Workload") if not workloads.is_finished(each))
        admitted_last = sorted(unfinished, key=lambda each: bool(workloads.assignments_of(each)))
        return {owner["uid"]: each for each in admitted_last for owner in workloads.owners_of(each)}

    def workload_of(self, owner: Json) -> Json | None:
        """That of a StatefulSet or a LeaderWorkerSet may not list its pods. It has the name of their group."""
        group = (labels_of(owner) | annotations_of(owner)).get(keys.GROUP_NAME)
        named = self._workloads_by_name.get(f"{owner['metadata']['namespace']}/{group}")
        return self.workloads.get(owner["metadata"]["uid"], named)

    @cached_property
    def _workloads_by_name(self) -> dict[str, Json]:
        return {full_name(each): each for each in self.workloads.values()}

    @cached_property
    def pods_of(self) -> dict[str, list[Json]]:
        """Those that have not exited, by the uid of their Job, or of its parent."""
        parents = {each["metadata"]["uid"]: controller_of(each)["uid"] for each in self.children}
        for job in self.jobs:
            parents |= dict.fromkeys(suspendable()[job["kind"]].pod_keys(job), job["metadata"]["uid"])
        owned: dict[str, list[Json]] = {}
        for pod in self.pods:
            if is_of_a_job(pod) and not has_exited(pod):
                owner = _key_of(pod)
                owned.setdefault(parents.get(owner) or owner, []).append(pod)
        return owned


async def kueues_definitions(api: Api) -> list[Json]:
    return [each for each in await api.items(DEFINITIONS) if each["spec"]["group"] == definitions.KUEUE]


async def objects_of(api: Api, definition: Json) -> list[Json]:
    names = definition["spec"]["names"]
    return await api.items(Resource(definitions.KUEUE, (stored_version(definition),), names["plural"], names["kind"]))


def _is_queued(kind: SuspendableIntegration, item: Json) -> bool:
    with suppress(MoorageError):
        return kind.is_queued(kind.with_suspend(item, True) if is_suspended(item) else item)
    return False


async def survey(api: Api) -> Survey:
    """It leaves out the Workload objects that Moorage made."""
    found = await kueues_definitions(api)
    listed = [item for each in found for item in await objects_of(api, each)]
    objects = [each for each in listed if not (each["kind"] == "Workload" and is_moorages(each))]
    by_kind = {name: await api.items(kind.resource) for name, kind in suspendable().items()}
    jobs, children, made = [], [], {}
    for name, kind in suspendable().items():
        companions = {controller_of(each).get("uid"): each for each in by_kind.get(kind.companion, ())}
        for item in (joined(kind, each, companions.get(each["metadata"]["uid"])) for each in by_kind[name]):
            if not _is_queued(kind, item):
                continue
            if kind.parent_of(item):
                children.append(item)
            elif not (kind.has_ended(item) or "deletionTimestamp" in item["metadata"]):
                jobs.append(item)
                if kind.companion_key in item:
                    made[item["metadata"]["uid"]] = companions[item["metadata"]["uid"]]
    sets = [item for kind in evictable() for item in await api.items(kind.resource) if kind.is_queued(item)]
    return Survey(found, objects, jobs, children, await api.items(PODS), sets, made)
